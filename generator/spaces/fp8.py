"""The kernels of the fp8 op: large FP8 GEMMs, each made for one kind of scale.

All have the tile of the largest 16-bit kernel. Its 256 columns are two blocks of a weight's scales,
or one of the gate's and one of up's. With fast accumulation, a ping-pong kernel also hides the
scaling and the store, which pays where K is short.
"""

from dataclasses import dataclass, replace
from typing import Any

from quack_aot.core.config import GemmConfig
from quack_aot.core.formats import FP8_FAST, FP8_LINES
from quack_aot.core.problem import Variant

from . import sm90, tiled
from .args import maps
from .gemm_args import OperandScaleArgs, ScaleArgs
from .joined import GatedGemmArgs
from .spec import KernelSpec, Pruned
from .tiled import STORE_COLUMNS, Geometry

TILE, PINGPONG_TILE = (128, 256, 64), (128, 192, 64)
CONSUMERS = 2
LATE_WORDS = 64


@dataclass(frozen=True)
class FastGeometry(Geometry):
    @property
    def scaled(self) -> bool:
        """No scale passes through the pipeline."""
        return False

    @property
    def smem_bytes(self) -> int:
        """Each consumer has the scales of a tile's columns."""
        return self.scales_offset + self.consumers * 4 * self.b.rows


@dataclass(frozen=True)
class BlocksGeometry(Geometry):
    @property
    def scales_columns(self) -> bool:
        """Whether each row of `b` has a scale of its own, and not each half of them."""
        return self.form is FP8_LINES

    @property
    def scale_bytes(self) -> int:
        """Those of `a`, then those of `b`, in whole 16-byte units."""
        return 4 * self.a.rows + (4 * self.b.rows if self.scales_columns else 16)

    @property
    def job_readers(self) -> int:
        """The warp that copies scales is one more."""
        return super().job_readers + 1


def derive(variant: Variant, config: GemmConfig) -> Geometry:
    tile, is_fast = (config.tile_m, config.tile_n, config.tile_k), variant.operands is FP8_FAST
    if config.family != "persistent" or config.swap_ab or config.pair:
        raise Pruned("fp8: its kernels are persistent, and not swapped")
    registers = (sm90.REGISTER_SPLIT if is_fast else sm90.BUSY_PRODUCERS)[CONSUMERS]
    roles: Any = {"consumers": CONSUMERS, "registers": registers}
    if config.pingpong and tile == PINGPONG_TILE and is_fast and not variant.epilogue:
        return FastGeometry.of(variant, config, **roles, team=1, store_buffers=1)
    if config.pingpong or tile != TILE:
        raise Pruned("fp8: the tile is 128x256x64, or for fp8_fast, 128x192x64 in ping-pong")
    roles |= {"team": CONSUMERS, "late_words": LATE_WORDS}
    buffers = 1 if variant.operands is FP8_LINES else 2
    kind = FastGeometry if is_fast else BlocksGeometry
    return kind.of(variant, config, **roles, store_buffers=buffers)


def spec(name: str, arch: str, variant: Variant, config: GemmConfig) -> KernelSpec:
    g = derive(variant, config)
    tiled.check_boxes(g)
    tiled.check_smem(g, arch)
    found = tiled.spec(name, arch, "sm90", g, 128 * (CONSUMERS + 1))
    params, metadata = found.params + (() if g.scaled else ScaleArgs.params()), found.metadata
    if variant.epilogue:
        params = maps("preact", "postact") + params + GatedGemmArgs.params()
        params += OperandScaleArgs.params("up_scale")
        metadata = {**metadata, "store_box": (STORE_COLUMNS, 16)}
    return replace(
        found,
        module="gemm.sm90.fp8_blocks" if g.scaled else "gemm.sm90.fp8_fast",
        function=f"{variant.epilogue or 'plain'}_kernel",
        params=params,
        metadata=metadata,
    )
