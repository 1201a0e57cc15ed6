"""A norm's column sums in a pass of their own, for rows whose sums do not fit shared memory.

The sums are of dy * (x - mean) * rstd, and of dy. A thread keeps those of a few columns in its
registers, over one part of the rows, and stores them for `sum_columns`. There is no barrier.
"""

import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int64

from quack_aot.core.extreme_rows import COLUMNS, LONG_ROWS, THREADS
from quack_aot.core.rows import NORM_STATISTICS

from ...spaces.extreme_rows import ColumnsArgs, ExtremeGeometry
from ..common import ptx
from ..common.flow import Registers, least, loop, select, when
from ..common.target import start_next, wait_for_previous
from .elements import Elements


@cute.kernel
def kernel(args: ColumnsArgs, g: Constexpr) -> None:
    ptx.keep(*args)
    run(g, args)


def run(g: ExtremeGeometry, args: ColumnsArgs) -> None:
    part, block = ptx.divide(cute.arch.block_idx()[0], args.column_blocks)
    first = block * COLUMNS * THREADS + cute.arch.thread_idx()[0]
    columns = [first + i * THREADS for i in range(COLUMNS)]
    of_weight, of_bias = Registers(*[0.0] * COLUMNS), Registers(*[0.0] * COLUMNS)
    wait_for_previous()
    start_next()
    for start in loop(part * LONG_ROWS, args.rows, args.parts * LONG_ROWS):
        rows = [start + i for i in range(LONG_ROWS)]
        xs, dys = (Elements(args, name, rows, columns) for name in ("x", "dy"))
        saved = (
            ptx.offset(args.statistics, least(x, args.rows - 1), 4 * NORM_STATISTICS) for x in rows
        )
        statistics = [ptx.load("ld.global.f32", x, Float32, NORM_STATISTICS) for x in saved]
        for i, (mean, rstd) in enumerate(statistics):
            centre = select(args.centred != 0, mean, 0.0)
            with when(rows[i] < args.rows):
                dy = dys.row(g.dtype, i)
                pairs = zip(xs.row(g.dtype, i), dy, strict=True)
                of_weight.add(*((x - centre) * rstd * y for x, y in pairs))
                of_bias.add(*dy)
    for which, sums in enumerate((of_weight, of_bias)):
        line = args.partials + 4 * Int64(part * args.sums + which) * Int64(args.sums_pitch)
        for col, total in zip(columns, sums.get(), strict=True):
            wanted = (col < args.n) & (args.sums > which)
            ptx.store("st.global.f32", ptx.offset(line, col, 4), [total], wanted)
