"""The kernels of the w4 op: 16-bit activations times 4-bit weights, on Hopper.

A config is of the `split` family, and swapped: `tile_m` counts weights' rows, `tile_n` tokens.
"""

from dataclasses import dataclass, replace

from quack_aot.core.activations import GATED
from quack_aot.core.archs import ARCHS, RESERVED_SMEM_BYTES, SM_SMEM_BYTES
from quack_aot.core.config import GemmConfig
from quack_aot.core.gpu import MAX_BLOCKS_PER_SM
from quack_aot.core.nibbles import MAX_WEIGHTS, UNIT
from quack_aot.core.problem import Variant
from quack_aot.core.rounding import ceil_div

from .args import F32, I32, I64, Args, Ptr, maps
from .spec import KernelSpec, Pruned
from .unpack import GroupArgs, StackArgs

PANEL = 64
"""The elements of K in one box of x, which are the 128 bytes of a swizzle."""
SM_REGISTERS, LOADER_REGISTERS = 512, 32
"""Of a lane, over all the warps of one of an SM's four schedulers; and of the loader."""
LOOP_REGISTERS, EPILOGUE_REGISTERS = 64, 24
"""What a consumer needs beside its sums. With fewer, the compiler waits after each WGMMA."""
ACTIVATIONS = [None, *GATED]
"""An activation's number is its place in this list."""


class WeightArgs(Args):
    """One of the weights that lie side by side, and its own part of the other tensors."""

    rows: I32
    first_tile: I32
    bias_fp32: I32
    c: Ptr
    c_row: I64
    out: Ptr
    out_row: I64


class W4Args(GroupArgs):
    m: I32
    weight_tiles: I32
    per_weight_tiles: I64
    parts: I32
    """Of K. They are the blocks of a cluster."""
    part_steps: I32
    longer_parts: I32
    """So many parts have one k-tile more."""
    groups: I32
    """Of a row's scales."""
    stage_bytes: I32
    prefetch_steps: I32
    lead_steps: I32
    """The k-tiles that are left to load when the next kernel may start."""
    offsets: Ptr
    experts: I32
    c_col: I64
    c_fp32: I32
    out_col: I64
    out_fp32: I32
    activation: I32
    """With one, the first two weights are the gate's and up's, and each fills half of a tile."""
    limit: F32
    post: Ptr
    post_row: I64


@dataclass(frozen=True, kw_only=True)
class W4Geometry:
    """Shared memory holds the stages of x and of the weights, then the barriers.
    In the end the sums take the stages' place."""

    format: str
    dtype: str
    grouped: bool
    rows: int
    tokens: int
    depth: int
    stages: int
    consumers: int
    """The warpgroups that multiply."""
    registers: int = 0
    """A consumer's, if it takes some from the loader's warpgroup."""
    has_spare_registers: bool = False
    """The epilogue is then prepared while the first k-tile is on its way."""

    @property
    def slices(self) -> int:
        """A consumer's MMAs of 64 rows."""
        return self.rows // (64 * self.consumers)

    @property
    def units(self) -> int:
        return self.depth // UNIT

    @property
    def x_bytes(self) -> int:
        return 2 * self.tokens * self.depth

    @property
    def data_bytes(self) -> int:
        return self.rows * self.depth // 2

    @property
    def sums_pitch(self) -> int:
        """The bytes of four tokens' sums, padded so that their writers meet in no bank."""
        return 16 * self.rows + 64

    @property
    def barriers_offset(self) -> int:
        stage_bytes = self.x_bytes + self.data_bytes
        return max(self.stages * stage_bytes, self.tokens // 4 * self.sums_pitch)

    @property
    def smem_bytes(self) -> int:
        return self.barriers_offset + 16 * self.stages


def share_registers(g: W4Geometry) -> tuple[int, W4Geometry]:
    """The most blocks that fit an SM, and the geometry with the registers of so many."""
    needed = g.slices * g.tokens // 2 + LOOP_REGISTERS + 16 * (g.slices - 1)
    most = min(MAX_BLOCKS_PER_SM, SM_SMEM_BYTES // (g.smem_bytes + RESERVED_SMEM_BYTES))
    for blocks in range(most, 0, -1):
        own = SM_REGISTERS // ceil_div(blocks * (4 * g.consumers + 1), 4) // 8 * 8
        even = SM_REGISTERS // (blocks * (g.consumers + 1)) // 8 * 8
        shifted = min(240, (even * (g.consumers + 1) - LOADER_REGISTERS) // g.consumers // 8 * 8)
        for count, registers in (own, 0), (shifted, shifted):
            if count >= needed:
                has_spare = count >= needed + EPILOGUE_REGISTERS
                return blocks, replace(g, registers=registers, has_spare_registers=has_spare)
    raise Pruned(f"registers: a consumer needs {needed}")


def spec(name: str, arch: str, variant: Variant, config: GemmConfig) -> KernelSpec:
    rows, tokens, depth, stages = config.tile_m, config.tile_n, config.tile_k, config.stages or 0
    if config != GemmConfig.parse(f"split_{rows}x{tokens}x{depth}_c1x1_s{stages}_swap"):
        raise Pruned("family: 4-bit weights take a swapped split config, with no multicast")
    if "split" not in ARCHS[arch].families:
        raise Pruned(f"family: {arch} has no WGMMA")
    if rows not in (64, 128, 192, 256) or tokens % 8 or tokens > 256 or depth not in (128, 256):
        raise Pruned("tile: it has 64 to 256 rows, up to 256 tokens, and 128 or 256 of K")
    if stages < 2:
        raise Pruned("stages: a stage is released only once the next has come")
    consumers = 2 if rows == 256 and tokens > 64 else rows // 64
    (weights_format,) = variant.operands.b.types
    g = W4Geometry(
        format=weights_format,
        dtype=variant.dtype,
        grouped=variant.operands.grouped,
        rows=rows,
        tokens=tokens,
        depth=depth,
        stages=stages,
        consumers=consumers,
    )
    if g.smem_bytes > ARCHS[arch].block_smem_bytes:
        raise Pruned(f"shared memory: it takes {g.smem_bytes} bytes")
    blocks, g = share_registers(g)

    weights = [f"weight{i}" for i in range(MAX_WEIGHTS)]
    params = maps("x", *weights) + GroupArgs.params() + W4Args.params()
    for weight in weights:
        params += WeightArgs.params(weight)
        params += StackArgs.params(f"{weight}_scale") + StackArgs.params(f"{weight}_bias")
    metadata = {"activations": ACTIVATIONS, "panel": PANEL}
    threads = 128 * consumers + (128 if g.registers else 32)
    return KernelSpec(name, arch, "w4.gemm", g, params, threads, g.smem_bytes, blocks, metadata)
