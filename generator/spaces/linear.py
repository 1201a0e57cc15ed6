"""The kernels of a decode layer's GEMMs. `args.py` has the conventions."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from quack_aot.core.archs import ARCHS
from quack_aot.core.linear import (
    DECODE_FORMATS,
    MAX_WEIGHTS,
    THREADS,
    TOKEN_TILES,
    DecodeFormat,
    linear_kernel,
)
from quack_aot.core.problem import DTYPES

from .args import F32, I32, I64, Args, Ptr
from .groups import GroupArgs
from .prefetch import PrefetchArgs
from .spec import KernelSpec


class NormArgs(Args):
    weight: Ptr
    weight_at: I32
    eps: F32
    offset: F32


class ScaleArgs(Args):
    """The scales of one weight."""

    address: Ptr
    row: I64
    shift: I32  # from a row of the weight to its row of scales, in FP8
    k: I32  # from one block of K to the next, in FP8


class LinearArgs(Args):
    """A field that ends in `_at` is an offset in shared memory."""

    x: Ptr
    x_row: I64
    branch: Ptr
    branch_row: I64
    weight0: Ptr
    weight0_row: I64
    weight1: Ptr
    weight1_row: I64
    weight2: Ptr
    weight2_row: I64
    bias0: Ptr
    bias1: Ptr
    bias2: Ptr
    residual: Ptr
    residual_row: I64
    out: Ptr
    out_row: I64
    hidden: Ptr  # dense, as is `normed`
    normed: Ptr
    advance: Ptr
    per_blocks: I64
    blocks: I32  # those that share the same tokens
    tokens: I32
    block_tokens: I32
    k: I32
    first_row1: I32  # where each weight starts if all are stacked
    first_row2: I32
    waves: I32  # the tiles of each block
    k_tiles: I32
    tile_columns: I32
    wider_tiles: I32  # so many of the first tiles have one more
    parts_log2: I32  # the warps that share a k-tile of the same rows
    stages: I32
    stage_bytes: I32
    line_bytes: I32  # of one token in shared memory: its whole row under a norm, or else a k-tile
    rows_at: I32
    branch_at: I32
    squares_at: I32
    start_step: I32  # at which k-tile the next kernel starts, counting through the block's tiles
    bias_fp32: I32
    residual_fp32: I32
    out_fp32: I32
    advance_int64: I32
    activation: I32
    limit: F32
    inverse_k: F32


@dataclass(frozen=True)
class LinearGeometry:
    dtype: str
    tokens: int


@dataclass(frozen=True)
class NibbleGeometry(LinearGeometry):
    stored: str
    """The name of its `DecodeFormat`."""


def specs(arch: str) -> Iterator[KernelSpec]:
    if "persistent" not in ARCHS[arch].families:
        return
    norms = NormArgs.params("norm") + NormArgs.params("branch")
    for tokens in TOKEN_TILES:
        bf16 = KernelSpec(
            name=linear_kernel(tokens, "bf16"),
            arch=arch,
            module="decoding.linear",
            geometry=LinearGeometry("bf16", tokens),
            params=LinearArgs.params() + norms + PrefetchArgs.params("own"),
            threads=THREADS,
            smem_bytes=ARCHS[arch].block_smem_bytes,
            blocks_per_sm=2,
            metadata={"sized_at_launch": True},
        )
        yield bf16
        name, geometry = linear_kernel(tokens, "fp16"), LinearGeometry("fp16", tokens)
        yield replace(bf16, name=name, geometry=geometry, bf16_twin=bf16)
        for stored in DECODE_FORMATS.values():
            if stored.values and tokens in stored.token_tiles:
                yield from (with_scales(bf16, stored, tokens, dtype) for dtype in DTYPES)


def with_scales(plain: KernelSpec, stored: DecodeFormat, tokens: int, dtype: str) -> KernelSpec:
    scales = (x for i in range(MAX_WEIGHTS) for x in ScaleArgs.params(f"scale{i}"))
    fp8 = replace(
        plain,
        name=linear_kernel(tokens, dtype, stored),
        module="decoding.linear_fp8",
        geometry=LinearGeometry(dtype, tokens),
        params=(*plain.params, *scales),
    )
    if stored.values == "fp8":
        return fp8
    return replace(
        fp8,
        module="decoding.linear_nibbles",
        geometry=NibbleGeometry(dtype, tokens, stored.name),
        params=fp8.params + GroupArgs.params(),
    )
