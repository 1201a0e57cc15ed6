"""Hopper's GEMMs over operands in several tensors.

Each is an ordinary persistent kernel with another loader. They are not tuned: dispatch prices one
as that ordinary kernel, so the tables must have its config.
"""

from collections.abc import Iterator
from dataclasses import replace

from quack_aot.core.archs import ARCHS
from quack_aot.core.config import parse_config
from quack_aot.core.joined import (
    K_TILE,
    PREFIX,
    WIDE_GATED,
    most_pieces,
    operand_names,
    piece_param,
)
from quack_aot.core.problem import DTYPES, Variant

from . import fused, sm90, tiled
from .args import I32, Args, maps
from .gemm_args import PersistentGemmArgs
from .spec import KernelSpec

CONFIGS = {
    Variant("bf16", "nt"): (
        "persistent_128x128x64_c2x1_s6_pingpong",
        "persistent_128x256x64_c2x1_s4",
        "persistent_192x128x64_c1x2_s5_pingpong",
    ),
    Variant("bf16", "nn"): (
        "persistent_128x128x64_c2x1_s6_pingpong",
        "persistent_128x192x64_c1x1_s5_pingpong",
        "persistent_128x256x64_c2x1_s4",
    ),
    Variant("bf16", "nt", "gated"): (
        "persistent_128x160x64_c1x1_s5_pingpong",
        "persistent_128x192x64_c2x1_s5_pingpong",
        WIDE_GATED,
    ),
    Variant("bf16", "nn", "dgated"): (
        "persistent_128x128x64_c2x1_s6_pingpong",
        "persistent_128x128x64_c2x2_s6_pingpong",
    ),
}
"""The sets that the H100's cost model likes best for 512 to 16,384 tokens of 0.5B to 9B models."""


class PieceArgs(Args):
    """Where a piece lies in the whole product. It has tensor maps under the same prefix."""

    first_k_tile: I32  # of a piece that is absent, more than any
    end_k_tile: I32
    first_row: I32  # of B, which is a column of the result


class GatedGemmArgs(PersistentGemmArgs):
    by_tma: I32  # there is no bias, and the maps `preact` and `postact` address the outputs


def specs(arch: str) -> Iterator[KernelSpec]:
    if "persistent" not in ARCHS[arch].families:
        return
    for variant, configs in CONFIGS.items():
        for config in configs:
            original = spec(arch, variant, config)
            yield original
            for dtype in (x for x in DTYPES if x != variant.dtype):
                twin = spec(arch, variant._replace(dtype=dtype), config)
                yield replace(twin, bf16_twin=original)


def spec(arch: str, variant: Variant, config: str) -> KernelSpec:
    ordinary = sm90.spec(PREFIX + variant.kernel(config), arch, variant, parse_config(config))
    assert ordinary.geometry.a.depth == K_TILE and not ordinary.geometry.config.swap_ab
    geometry, pieces = replace(ordinary.geometry, skews=False), range(most_pieces(variant))
    targets = () if variant.epilogue else ("d", "d_edge")
    sources = (piece_param(i, name) for i in pieces for name in operand_names(variant))
    params = maps(*targets, *sources)
    params += tuple(x for x in tiled.signature(geometry) if x[1] != "map")
    params += tuple(x for i in pieces for x in PieceArgs.params(piece_param(i)))
    activations = fused.metadata(variant.epilogue) if variant.epilogue else {}
    joined = replace(
        ordinary,
        module="gemm.sm90.joined",
        function=f"{variant.epilogue or 'plain'}_kernel",
        geometry=geometry,
        params=params,
        metadata={**ordinary.metadata, **activations},
    )
    return (
        storing_by_tma(joined) if variant.fusion.gated_weight and config == WIDE_GATED else joined
    )


def storing_by_tma(gated: KernelSpec) -> KernelSpec:
    geometry = replace(gated.geometry, store_buffers=2)
    tiled.check_smem(geometry, gated.arch)
    return replace(
        gated,
        module="gemm.sm90.joined_gated",
        geometry=geometry,
        params=maps("preact", "postact") + gated.params + GatedGemmArgs.params(),
        smem_bytes=geometry.smem_bytes,
        metadata={**gated.metadata, "store_box": (tiled.STORE_COLUMNS, 16)},
    )
