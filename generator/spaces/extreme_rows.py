"""The kernels for rows that are too short or too long for a team of `rows/team.py`."""

from collections.abc import Iterator
from dataclasses import dataclass

from quack_aot.core.extreme_rows import THREADS, columns_kernel, short_kernel
from quack_aot.core.problem import DTYPES

from .args import I32, I64, Args, Ptr
from .row_args import RowInputArgs
from .spec import KernelSpec


class ExtremeArgs(Args):
    """Beside a `RowInputArgs` for `x` and for `dy`. The fields are those of `TeamArgs`."""

    per_inner: I64
    inner: I32
    rows: I32
    n: I32


class ShortArgs(ExtremeArgs):
    out: Ptr  # in x's type, with contiguous rows
    pitch: I64
    lanes_log2: I32


class ColumnsArgs(ExtremeArgs):
    """`SumColumnsArgs` has the fields that describe `partials`."""

    statistics: Ptr
    partials: Ptr
    sums: I32
    sums_pitch: I32
    parts: I32
    column_blocks: I32  # the blocks that cover one part
    centred: I32


@dataclass(frozen=True)
class ExtremeGeometry:
    dtype: str
    backward: bool = True


def specs(arch: str) -> Iterator[KernelSpec]:
    shared = RowInputArgs.params("x") + RowInputArgs.params("dy") + ExtremeArgs.params()
    for dtype in DTYPES:
        for backward in False, True:
            name, g = short_kernel(backward, dtype), ExtremeGeometry(dtype, backward)
            params = shared + ShortArgs.params()
            yield KernelSpec(name, arch, "rows.short_softmax", g, params, THREADS, blocks_per_sm=5)
        name, params = columns_kernel(dtype), shared + ColumnsArgs.params()
        g = ExtremeGeometry(dtype)
        yield KernelSpec(name, arch, "rows.long_columns", g, params, THREADS, blocks_per_sm=3)
