"""Sums over rows that are ordered by expert, in fp32. A row that is out of range is never read.

A kernel's forms all sum in one order, so strides and alignment do not change a result's bits.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32

from quack_aot.core.rows import UNIT

from ...spaces.routing import ChoiceGradientArgs, GroupSumArgs, RoutingGeometry, SumChoicesArgs
from ..common import ptx
from ..common.floats import instruction
from ..common.flow import Registers, either, least, loop, select, when
from ..common.target import start_next, wait_for_previous
from .lanes import WARP, lane_index, summed, warp_in_grid
from .matrix import Matrix, Place, is_below


@cute.kernel
def sum_choices(args: SumChoicesArgs, g: Constexpr) -> None:
    """out[t] = the sum of weights[t, j] * y[rows[t, j]] in order of j, and then of plus[t].

    A warp takes a piece of one token's columns. There is no barrier.
    """
    ptx.keep(*args)
    sum_token(g, args)


@cute.kernel
def group_sums(args: GroupSumArgs, g: Constexpr) -> None:
    """out[e] = the sum of scales[r] * y[tokens[r]], for r from offsets[e] up to offsets[e + 1].

    With no offsets, all the rows are one group. A block takes a piece of one group's columns, and
    teams of its lanes take the rows in turn. The teams' sums meet in shared memory, across one
    block barrier.
    """
    ptx.keep(*args)
    sum_group(g, args)


@cute.kernel
def choice_gradients(args: ChoiceGradientArgs, g: Constexpr) -> None:
    """out[t, j] = row_sums[rows[t, j]] + dout[t] . bias[index[t, j]], or 0 if it has no row.

    A choice takes a thread, or with a bias a warp. There is no barrier.
    """
    ptx.keep(*args)
    gather_gradient(g, args)


def add_rows(
    g: RoutingGeometry,
    args: Any,
    totals: Registers,
    cols: Sequence[Int32],
    rows: Sequence[Int32],
    factors: Matrix,
    factor_places: Sequence[Place],
    once: bool = False,
) -> None:
    """Adds the units at `cols` of some rows of y to `totals`, each row times its factor."""
    y, exist = Matrix(args, "y"), [is_below(x, args.y_rows) for x in rows]
    places = [
        Place(row, col, exists & (col < args.width))
        for row, exists in zip(rows, exist, strict=True)
        for col in cols
    ]
    held = y.load(places) if g.unit == 1 else y.load_vectors(places, once=once)
    wanted = [x._replace(wanted=y) for x, y in zip(factor_places, exist, strict=True)]
    scales = either(
        factors.is_present,
        lambda: factors.floats(factors.load(wanted)),
        lambda: [1.0] * len(rows),
        [Float32] * len(rows),
    )

    def add(units: Iterator[list[Float32]]) -> None:
        for scale in scales:
            terms = zip(itertools.chain(*(next(units) for _ in cols)), totals.get(), strict=True)
            totals.set(*(instruction("fma.rn", scale, x, total) for x, total in terms))

    y.use(held, add)


def sum_token(g: RoutingGeometry, args: SumChoicesArgs) -> None:
    token, piece = ptx.divide(warp_in_grid(g), args.pieces, args.per_pieces)
    cols = [((piece * g.units + i) * WARP + lane_index()) * g.unit for i in range(g.units)]
    own, plus = [Place(token, x, x < args.width) for x in cols], Matrix(args, "plus")
    wait_for_previous()
    start_next()
    with when(token < args.token_count):
        addends = plus.load([x._replace(wanted=x.wanted & plus.is_present) for x in own], g.unit)
        totals = Registers(*[0.0] * (g.units * g.unit))
        for first in loop(0, args.k, g.batch):
            choices = [Place(token, first + i, first + i < args.k) for i in range(g.batch)]
            rows = Matrix(args, "rows").read_integers(choices)
            add_rows(g, args, totals, cols, rows, Matrix(args, "weights"), choices, once=True)
        totals.add(*plus.floats(addends))
        for i, place in enumerate(own):
            Matrix(args, "out").write(place, totals.get()[i * g.unit : (i + 1) * g.unit])


def sum_group(g: RoutingGeometry, args: GroupSumArgs) -> None:
    expert, piece = ptx.divide(cute.arch.block_idx()[0], args.pieces, args.per_pieces)
    thread, tokens = cute.arch.thread_idx()[0], Matrix(args, "tokens")
    lanes, teams = g.lanes, g.threads // g.lanes
    first_col, totals = piece * lanes * g.unit, Registers(*[0.0] * g.unit)
    wait_for_previous()
    start_next()
    offsets = Matrix(args, "offsets")
    bounds = offsets.read_integers([Place(expert + i, 0, offsets.is_present) for i in range(2)])
    start, end = (least(select(x > 0, x, 0), args.row_count) for x in bounds)
    end = select(offsets.is_present, end, args.row_count)

    def rows_of_y(places: list[Place]) -> list[Int32]:
        return either(
            tokens.is_present,
            lambda: tokens.read_integers(places),
            lambda: [select(x.wanted, x.row, -1) for x in places],
            [Int32] * g.batch,
        )

    col = first_col + (thread & lanes - 1) * g.unit
    for first in loop(start + thread // lanes, end, teams * g.batch):
        places = [Place(row := first + i * teams, 0, row < end) for i in range(g.batch)]
        add_rows(g, args, totals, [col], rows_of_y(places), Matrix(args, "scales"), places)

    for i in range(0, g.unit, 4):
        own = ptx.shared_base() + 4 * (thread * g.unit + i)
        ptx.store("st.shared.f32", own, totals.get()[i : i + 4])
    cute.arch.sync_threads()
    with when((thread < lanes * g.unit) & (first_col + thread < args.width)):
        total = Registers(0.0)
        for word in loop(thread, g.threads * g.unit, lanes * g.unit):
            total.add(*ptx.load("ld.shared.f32", ptx.shared_base() + 4 * word, Float32))
        Matrix(args, "out").write(Place(expert, first_col + thread), total.get())


def gather_gradient(g: RoutingGeometry, args: ChoiceGradientArgs) -> None:
    warp, lane, has_bias = warp_in_grid(g), lane_index(), args.width > 0
    number = select(has_bias, warp, warp * WARP + lane)
    choice = Place(*ptx.divide(number, args.k, args.per_k), number < args.choices)
    wait_for_previous()
    start_next()
    (row,) = Matrix(args, "rows").read_integers([choice])
    has_row = is_below(row, args.row_count)
    total = Registers(Matrix(args, "row_sums").read(Place(row, 0, has_row)))
    with when(has_bias):
        (expert,) = Matrix(args, "index").read_integers([choice], may_be_int64=True)
        width = select(has_row & is_below(expert, args.experts), args.width, 0)
        (part,) = either(
            args.wide != 0,
            lambda: lanes_product(args, choice.row, expert, width, UNIT),
            lambda: lanes_product(args, choice.row, expert, width, 1),
            [Float32],
        )
        total.add(summed(part))
    writes = choice.wanted & (select(has_bias, lane, 0) == 0)
    Matrix(args, "out").write(choice._replace(wanted=writes), total.get())


def lanes_product(
    args: ChoiceGradientArgs, token: Int32, expert: Int32, width: Int32, unit: int
) -> list[Float32]:
    """This lane's part of dout[token] . bias[expert]."""
    dout, bias, total = Matrix(args, "dout"), Matrix(args, "bias"), Registers(0.0)
    for first in loop(UNIT * lane_index(), width, UNIT * WARP):
        cols = [first + i for i in range(0, UNIT, unit)]
        left = dout.load([Place(token, x, x < width) for x in cols], unit)
        right = bias.load([Place(expert, x, x < width) for x in cols], unit)
        for x, y in zip(dout.floats(left), bias.floats(right), strict=True):
            total.set(instruction("fma.rn", x, y, *total.get()))
    return total.get()
