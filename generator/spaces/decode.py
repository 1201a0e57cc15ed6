"""The two kernels of a layer of experts on a few tokens. `args.py` has the conventions."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from quack_aot.core.archs import ARCHS
from quack_aot.core.decode import (
    BATCH_ROWS,
    MAX_SUMS_BYTES,
    TABLE_BYTES,
    THREADS,
    WARPS,
    decode_kernel,
)
from quack_aot.core.formats import NIBBLE_FORMATS
from quack_aot.core.problem import DTYPES

from .args import F32, I32, I64, Args, Ptr
from .groups import GroupArgs
from .spec import KernelSpec

LOAD_DEPTH = 32
"""The elements along K that four lanes take at once."""


class ProductArgs(Args):
    """The routing, and the experts' weights of (n, k)."""

    index: Ptr
    index_token: I64
    index_choice: I64
    weight: Ptr
    weight_expert: I64
    weight_pitch: I64  # the stride that is not 1
    bias: Ptr
    bias_expert: I64
    bias_col: I64
    postact: Ptr  # dense, with a row for each choice, in order by expert
    per_top_k: I64
    top_k: I32
    choices: I32
    experts: I32
    index_int64: I32
    bias_fp32: I32
    n: I32
    k: I32


class ScaledProductArgs(ProductArgs):
    """The scales of FP8 or 4-bit weights."""

    scale: Ptr
    up_scale: Ptr
    scale_expert: I64
    scale_row: I64
    scale_k: I64
    scale_shift: I32  # from a row of the weight to its row of scales
    up_first_row: I32  # among the rows that `up_scale` is for


class NibbleProductArgs(ScaledProductArgs, GroupArgs):
    part_depth: I32  # the run of K that a warp takes


class UpArgs(ProductArgs):
    x: Ptr
    x_token: I64
    up: Ptr  # up's weight, which has the gate's strides; or 0 if their rows are interleaved
    preact: Ptr
    next_weight: Ptr
    next_weight_expert: I64
    expert_chunks: I32  # those of one expert's second weight
    prefetch_chunks: I32
    tiles: I32
    blocks: I32
    activation: I32
    alpha: F32
    limit: F32


class DownArgs(ProductArgs):
    scales: Ptr  # the router's weights
    scales_token: I64
    scales_choice: I64
    plus: Ptr
    plus_token: I64
    plus_col: I64
    out: Ptr  # dense
    per_parts: I64
    parts: I32  # so many warps share a batch's K
    tokens: I32
    cluster_warps: I32
    share_log2: I32  # the columns of a tile that each block of its cluster sums
    scales_fp32: I32
    scales_bf16: I32
    out_fp32: I32  # and `plus` too


@dataclass(frozen=True)
class DecodeGeometry:
    dtype: str
    k_major: bool
    tile_n: int
    tile_k: int
    """A warp loads so much of a weight at once."""


@dataclass(frozen=True)
class NibbleGeometry(DecodeGeometry):
    values: str
    """The weights' format."""


class WarpTile(NamedTuple):
    n: int
    k: int
    blocks_per_sm: int


TILES = {"nt": WarpTile(16, 128, 2), "nn": WarpTile(64, 64, 2)}
"""Each keeps at least 64 KiB an SM on its way from memory, in runs of at least 128 bytes."""
FP8_TILE = WarpTile(16, 256, 2)
NIBBLE_TILE = WarpTile(16, 384, 2)


def specs(arch: str) -> Iterator[KernelSpec]:
    if "persistent" not in ARCHS[arch].families:
        return
    for product in "up", "down":
        for layout, tile in TILES.items():
            bf16 = spec(arch, product, layout, tile)
            yield bf16
            name, geometry = decode_kernel(product, layout, "fp16"), bf16.geometry
            yield replace(bf16, name=name, geometry=replace(geometry, dtype="fp16"), bf16_twin=bf16)
        yield from (with_fp8_weights(arch, product, dtype) for dtype in DTYPES)
        for values in NIBBLE_FORMATS:
            yield from (with_nibbles(arch, product, values, dtype) for dtype in DTYPES)


def with_fp8_weights(arch: str, product: str, dtype: str) -> KernelSpec:
    plain = spec(arch, product, "nt", FP8_TILE)
    return replace(
        plain,
        name=decode_kernel(product, "fp8", dtype),
        module="experts.decode_fp8",
        function=product,
        geometry=replace(plain.geometry, dtype=dtype),
        params=plain.params + ScaledProductArgs.params(),
    )


def with_nibbles(arch: str, product: str, values: str, dtype: str) -> KernelSpec:
    plain = spec(arch, product, "nt", NIBBLE_TILE)
    scales = ScaledProductArgs.params() + GroupArgs.params() + NibbleProductArgs.params()
    return replace(
        plain,
        name=decode_kernel(product, values, dtype),
        module="experts.decode_nibbles",
        function=product,
        geometry=NibbleGeometry(dtype, True, NIBBLE_TILE.n, NIBBLE_TILE.k, values),
        params=plain.params + scales,
    )


def spec(arch: str, product: str, layout: str, tile: WarpTile) -> KernelSpec:
    is_up = product == "up"
    sums_bytes = 2 * 4 * WARPS * BATCH_ROWS * tile.n if is_up else MAX_SUMS_BYTES
    return KernelSpec(
        name=decode_kernel(product, layout, "bf16"),
        arch=arch,
        module=f"experts.decode_{product}",
        geometry=DecodeGeometry("bf16", layout == "nt", tile.n, tile.k),
        params=ProductArgs.params() + (UpArgs if is_up else DownArgs).params(),
        threads=THREADS,
        smem_bytes=TABLE_BYTES + sums_bytes,
        blocks_per_sm=tile.blocks_per_sm,
        metadata={"tile_n": tile.n, "tile_k": tile.k}
        | ({} if is_up else {"sized_at_launch": True}),
    )
