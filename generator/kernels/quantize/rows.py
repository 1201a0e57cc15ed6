"""Quantises whole rows in one pass, by row or by 1x128. With a weight, it normalises them first:

    total = x + residual
    values = total / sqrt(mean(total^2) + eps) * (weight + weight_offset), rounded to 16 bits

A team of 16 to 256 threads takes a row, and each thread keeps its units in its own slots. The only
barriers are those of `Exchange`: one for the sum of squares, and one for the row's maximum.
"""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from quack_aot.core.quantize import BLOCK, SLOT_BYTES, THREADS
from quack_aot.core.rows import EXCHANGE_BYTES, UNIT

from ...spaces.quantize import QuantizeGeometry, RowsArgs, StridedArgs
from ..common import ptx
from ..common.floats import fold, maximum, rsqrt
from ..common.flow import Registers, either, loop, select, when
from ..common.target import start_next, wait_for_previous
from ..rows.exchange import Exchange, butterfly
from ..rows.units import FLOATS, by_size
from . import scales, units
from .units import Floats

BLOCK_LANES_LOG2 = (BLOCK // UNIT).bit_length() - 1


@cute.kernel
def kernel(args: RowsArgs, g: Constexpr) -> None:
    ptx.keep(*args)
    wait_for_previous()
    start_next()
    run(g, args)


def run(g: QuantizeGeometry, args: RowsArgs) -> None:
    units.branch(g, args.wide, lambda own: Row(own, args).run())


def maxima(values: Sequence[Float32], width_log2: Int32) -> Floats:
    return [butterfly(x, width_log2, maximum) for x in values]


class Row:
    def __init__(self, g: QuantizeGeometry, args: RowsArgs) -> None:
        self.g, self.args, thread = g, args, cute.arch.thread_idx()[0]
        teams = Int32(THREADS) >> args.threads_log2
        self.number = cute.arch.block_idx()[0] * teams + (thread >> args.threads_log2)
        self.exists = self.number < args.rows
        self.member = thread & (Int32(1) << args.threads_log2) - 1
        self.exchange = Exchange(args.threads_log2, Int32(0))
        self.x, self.residual, self.weight, self.total, self.values = (
            StridedArgs.of(args, name)
            for name in ("x", "residual", "weight", "total", "out_values")
        )
        self.target: Any = StridedArgs.of(args, "out_rows")
        self.second = args.units * SLOT_BYTES

    def sweep(self) -> Iterator[tuple[Int32, Int32]]:
        """The first column of each of the thread's units, and x's slot for it."""
        first = ptx.shared_base() + EXCHANGE_BYTES + 16 * cute.arch.thread_idx()[0]
        for i in loop(0, self.args.units, 1):
            yield UNIT * ((i << self.args.threads_log2) + self.member), first + i * SLOT_BYTES

    def run(self) -> None:
        args = self.args
        for col, slot in self.sweep():
            places = 0, args.residual_at, args.weight_at
            for x, at in zip((self.x, self.residual, self.weight), places, strict=True):
                with when(x is self.x or x.address != 0):
                    start = units.row_of(x, 0, self.number)
                    units.request(self.g, x, start, col, self.exists, slot + at, self.second, False)
        units.wait_for_slots()
        with when(args.weight_at != 0):
            self.normalise()
        with when(self.target.scale != 0):
            self.quantize(select(args.weight_at != 0, Int32(0), self.x.fp32))

    def read(self, slot: Int32, fp32: Int32) -> Floats:
        return units.read(self.g, slot, fp32, self.second)

    def store(self, matrix: StridedArgs, col: Int32, words: list[Int32]) -> None:
        units.store(self.g, matrix, units.row_of(matrix, 0, self.number), col, self.exists, words)

    def read_total(self, slot: Int32) -> Floats:
        x, residual = self.read(slot, self.x.fp32), self.residual

        def added() -> Floats:
            return list(
                map(operator.add, x, self.read(slot + self.args.residual_at, residual.fp32))
            )

        return either(residual.address != 0, added, lambda: x, FLOATS)

    def store_total(self, col: Int32, total: Floats) -> None:
        def words(size: int) -> list[Int32]:
            is_rounded = size == 2
            return (
                units.rounded(self.g.dtype, total)
                if is_rounded
                else [x.bitcast(Int32) for x in total]
            )

        by_size(
            0 if self.g.is_wide else self.total.fp32,
            lambda size: self.store(self.total, col, words(size)),
        )

    def normalise(self) -> None:
        """The values take x's slots. Past the row's end they are zeros, or NaN."""
        args, squares = self.args, Registers(0)
        for col, slot in self.sweep():
            total = self.read_total(slot)
            squares.add(fold([x * x for x in total]))
            with when(self.total.address != 0):
                self.store_total(col, total)
        rstd = rsqrt(self.exchange.join(squares.get())[0] * args.per_columns + args.eps)
        place = args.statistics + Int64(self.number) * args.statistics_row
        is_wanted = (args.statistics != 0) & self.exists & (self.member == 0)
        ptx.store("st.global.f32", place, [Float32(0)], is_wanted)
        ptx.store("st.global.f32", place + args.statistics_col, [rstd], is_wanted)
        for col, slot in self.sweep():
            weights = self.read(slot + args.weight_at, self.weight.fp32)
            pairs = zip(self.read_total(slot), weights, strict=True)
            values = [x * rstd * (w + args.weight_offset) for x, w in pairs]
            words = units.rounded(self.g.dtype, values)
            ptx.store("st.shared.b32", slot, words)
            with when(self.values.address != 0):
                self.store(self.values, col, words)

    def quantize(self, fp32: Int32) -> None:
        args, target, factor = self.args, self.target, Registers(0)
        first_scale = target.scale + Int64(self.number) * target.scale_row

        def set_scale(greatest: Float32, place: Int64, is_owner: Any) -> None:
            scale = scales.scale_of(greatest, target.e5m2)
            ptx.store("st.global.f32", place, [scale], self.exists & is_owner)
            factor.set(scales.factor_of(scale))

        with when(args.by_blocks == 0):
            own = scales.Maxima(self.g)
            for _, slot in self.sweep():
                own.add(slot, fp32, self.second)
            set_scale(
                self.exchange.join([own.greatest()], maxima)[0], first_scale, self.member == 0
            )
        for col, slot in self.sweep():
            with when(args.by_blocks != 0):
                greatest = scales.Maxima(self.g).add(slot, fp32, self.second)
                place = first_scale + Int64(col >> BLOCK.bit_length() - 1) * target.scale_along
                is_owner = (col & BLOCK - 1 == 0) & (col < target.columns)
                set_scale(butterfly(greatest, Int32(BLOCK_LANES_LOG2), maximum), place, is_owner)
            values = scales.read_finite(self.g, slot, fp32, self.second)
            scaled = [x * factor.get()[0] for x in values]
            self.store(target, col, scales.encoded(scaled, target.e5m2))
