"""The formulas of `softmax.py`, on rows so short that a few lanes hold one in their registers.

The lanes of a row join their values by shuffles. There is no barrier.
"""

import operator
from collections.abc import Callable, Sequence

import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64

from quack_aot.core.extreme_rows import COLUMNS, SHORT_ROWS, THREADS

from ...spaces.extreme_rows import ExtremeGeometry, ShortArgs
from ...spaces.row_args import RowInputArgs
from ..common import ptx
from ..common.floats import exp, fold, instruction, maximum, reciprocal
from ..common.flow import Registers, loop, select
from ..common.target import start_next, wait_for_previous
from .elements import Elements
from .units import by_size

Rows = list[list[Float32]]


@cute.kernel
def kernel(args: ShortArgs, g: Constexpr) -> None:
    ptx.keep(*args)
    run(g, args)


def run(g: ExtremeGeometry, args: ShortArgs) -> None:
    thread, lanes = cute.arch.thread_idx()[0], 1 << args.lanes_log2
    teams = THREADS >> args.lanes_log2
    first = cute.arch.block_idx()[0] * SHORT_ROWS * teams + (thread >> args.lanes_log2)
    rows = [first + i * teams for i in range(SHORT_ROWS)]
    columns = [(thread & lanes - 1) + i * lanes for i in range(COLUMNS)]
    exists = [x < args.n for x in columns]
    wait_for_previous()
    start_next()
    loaded = [Elements(args, x, rows, columns) for x in ("x", "dy")[: 1 + g.backward]]
    inputs = [[x.row(g.dtype, i) for i in range(SHORT_ROWS)] for x in loaded]
    results = (backward if g.backward else forward)(args, exists, *inputs)

    def store(size: int) -> None:
        for row, values in zip(rows, results, strict=True):
            start = args.out + size * Int64(row) * args.pitch
            for col, wanted, x in zip(columns, exists, values, strict=True):
                bits = x.bitcast(Int32) if size == 4 else ptx.pack(g.dtype, x, x)
                address = ptx.offset(start, col, size)
                ptx.store(f"st.global.b{8 * size}", address, [bits], wanted & (row < args.rows))

    by_size(RowInputArgs.of(args, "x").fp32, store)


def joined(args: ShortArgs, rows: Rows, step: Callable[..., Float32]) -> list[Float32]:
    """Each row's values, folded over all its lanes."""
    own = Registers(*(fold(x, step) for x in rows))
    for level in loop(0, args.lanes_log2, 1):
        own.set(*(step(x, cute.arch.shuffle_sync_bfly(x, 1 << level)) for x in own.get()))
    return own.get()


def totals(args: ShortArgs, exists: Sequence[Boolean], rows: Rows) -> list[Float32]:
    kept = [[select(y, x, 0.0) for x, y in zip(row, exists, strict=True)] for row in rows]
    return joined(args, kept, operator.add)


def forward(args: ShortArgs, exists: Sequence[Boolean], rows: Rows) -> Rows:
    tops = joined(args, rows, maximum)
    rows = [[exp(x - top) for x in row] for row, top in zip(rows, tops, strict=True)]
    scales = map(reciprocal, totals(args, exists, rows))
    return [[x * scale for x in row] for row, scale in zip(rows, scales, strict=True)]


def backward(args: ShortArgs, exists: Sequence[Boolean], rows: Rows, gradients: Rows) -> Rows:
    products = [list(map(operator.mul, *pair)) for pair in zip(rows, gradients, strict=True)]
    return [
        [instruction("fma.rn", y, -dot, x) for y, x in zip(row, own, strict=True)]
        for row, own, dot in zip(rows, products, totals(args, exists, products), strict=True)
    ]
