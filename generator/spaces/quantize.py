"""The kernels that quantise to FP8, and the one that undoes that. `args.py` has the conventions."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from quack_aot.core.archs import ARCHS
from quack_aot.core.quantize import THREADS, TILE_BLOCKS_PER_SM, quantize_kernel

from .args import F32, I32, I64, Args, Params, Ptr
from .spec import KernelSpec


class StridedArgs(Args):
    """A batch of matrices."""

    address: Ptr
    batch: I64
    row: I64
    col: I64
    columns: I32
    fp32: I32
    wide: I32  # its rows are contiguous, and start on a whole unit


class TargetArgs(Args):
    """What an FP8 copy has beside its `StridedArgs`, in terms of its own rows."""

    e5m2: I32
    scale: Ptr
    scale_batch: I64
    scale_row: I64
    scale_down: I64  # from a block of rows to the next
    scale_along: I64
    maxima: Ptr  # of scales that span tiles
    maxima_batch: I64
    maxima_row: I64


class HalfArgs(Args):
    """Where the second half of `out` starts. Its other arguments are the first half's."""

    values: Ptr
    rows: Ptr
    rows_scale: Ptr
    rows_maxima: Ptr
    transposed: Ptr
    transposed_scale: Ptr
    transposed_maxima: Ptr


class GridArgs(Args):
    per_tiles_across: I64
    per_tiles_down: I64
    tiles_across: I32
    tiles_down: I32
    rows: I32
    columns: I32


class TilesArgs(GridArgs):
    index: Ptr
    index_row: I64
    source_rows: I32
    tiles: I32
    outputs: I32
    activation: I32  # or -1
    limit: F32
    interleaved: I32
    one_scale: I32  # for all of a tile: a bit for each output
    prefetch_blocks: I32  # the first so many prefetch x while the previous kernel ends
    measures: I32  # it writes only the maxima
    is_measured: I32
    wide_inputs: I32  # they take the quick branch
    wide_outputs: I32


class RowsArgs(Args):
    statistics: Ptr
    statistics_row: I64
    statistics_col: I64
    rows: I32
    threads_log2: I32  # of a row
    units: I32  # of a thread
    residual_at: I32  # in shared memory
    weight_at: I32
    by_blocks: I32
    wide: I32  # it takes the quick branch
    eps: F32
    weight_offset: F32
    per_columns: F32


class InverseArgs(GridArgs):
    e5m2: I32
    row_shift: I32  # from an element's row to its scale's
    col_shift: I32
    by_units: I32


@dataclass(frozen=True)
class QuantizeGeometry:
    dtype: str
    is_wide: bool = False
    """Inside a kernel's quick branch: its units are whole and aligned, and none is in fp32."""


def strided(*names: str) -> Params:
    return tuple(x for name in names for x in StridedArgs.params(name))


def target(name: str) -> Params:
    return strided(name) + TargetArgs.params(name)


def specs(arch: str) -> Iterator[KernelSpec]:
    if "scaled" not in ARCHS[arch].ops:
        return
    tiles = GridArgs.params() + TilesArgs.params() + strided("x", "up", "grad")
    tiles += HalfArgs.params("half")
    for name in "out", "postact":
        tiles += strided(f"{name}_values") + target(f"{name}_rows") + target(f"{name}_transposed")
    rows = RowsArgs.params() + strided("x", "residual", "weight", "total", "out_values")
    inverse = GridArgs.params() + InverseArgs.params() + strided("data", "scale", "out")
    kinds = {"tiles": tiles, "rows": rows + target("out_rows"), "inverse": inverse}
    for kind, params in kinds.items():
        bf16 = KernelSpec(
            name=quantize_kernel(kind, "bf16"),
            arch=arch,
            module=f"quantize.{kind}",
            geometry=QuantizeGeometry("bf16"),
            params=params,
            threads=THREADS,
            smem_bytes=0 if kind == "inverse" else ARCHS[arch].block_smem_bytes,
            blocks_per_sm=5 if kind == "rows" else TILE_BLOCKS_PER_SM,
            metadata={"sized_at_launch": True},
        )
        yield bf16
        name, geometry = quantize_kernel(kind, "fp16"), QuantizeGeometry("fp16")
        yield replace(bf16, name=name, geometry=geometry, bf16_twin=bf16)
