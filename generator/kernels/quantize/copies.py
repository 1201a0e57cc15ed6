"""Writing one output of a tile from the threads' slots: as it is, in FP8, and in FP8 transposed.

The tile has 256 lines: its rows, and then its columns. Thread t works out the scale of line t.
Shared memory starts with a work area, and then has a factor for each line. All threads meet:

    1. when the work area holds their maxima, 16 for each line;
    2. when the factors are there, and so the maxima are read;
    3. for a transposed copy, when the work area holds that;
    4. and when it is read, as the next output writes its maxima there.

The next output's factors come after its first barrier, when all have read these.
"""

from collections.abc import Sequence
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from quack_aot.core.quantize import BLOCK, SLOT_BYTES, TILE_BYTES, TILE_WORK_BYTES
from quack_aot.core.rows import UNIT

from ...spaces.args import Lookup, prefixed
from ...spaces.quantize import QuantizeGeometry, StridedArgs, TilesArgs
from ..common import ptx
from ..common.floats import fold, maximum
from ..common.flow import either, select, when
from . import scales, units
from .grid import SIDE, Tile, thread_across, thread_down
from .units import Floats


def slot(tensor: Any, row: Any) -> Int32:
    """For one of the thread's 8 rows of an input or an output."""
    own = 16 * cute.arch.thread_idx()[0] + tensor * TILE_BYTES + row * SLOT_BYTES
    return ptx.shared_base() + TILE_WORK_BYTES + own


def maximum_at(line: Int32, part: Any) -> Int32:
    return ptx.shared_base() + 4 * (2 * BLOCK * part + (line ^ part))


def factor_at(line: Int32) -> Int32:
    return ptx.shared_base() + BLOCK * BLOCK + 4 * line


def transposed_at(column: Int32, unit: Int32) -> Int32:
    return ptx.shared_base() + BLOCK * column + UNIT * (unit ^ column >> 3)


def chosen(number: Int32, records: Sequence[Any]) -> Any:
    """A record whose fields are those of `records[number]`."""

    def field(name: str) -> Any:
        value = getattr(records[0], name)
        for i, record in enumerate(records[1:], 1):
            value = select(number == i, getattr(record, name), value)
        return value

    return Lookup(field)


def outputs(args: TilesArgs, form: str) -> list[Any]:
    """One form of each output: `out` or its first half, its second half, and `postact`."""
    first, postact = (StridedArgs.of(args, f"{name}_{form}") for name in ("out", "postact"))
    half = Lookup(lambda name: getattr(args, prefixed(f"half_{form}", name), getattr(first, name)))
    return [first, half, postact]


class Output:
    def __init__(self, g: QuantizeGeometry, args: TilesArgs, tile: Tile, number: Int32) -> None:
        self.g, self.args, self.tile, self.number = g, args, tile, number
        self.fp32 = StridedArgs.of(args, "x").fp32
        self.one_scale = args.one_scale >> number & 1
        self.values, self.rows, self.transposed = (
            chosen(number, outputs(args, form)) for form in ("values", "rows", "transposed")
        )

    def read(self, row: Any) -> Floats:
        return scales.read_finite(self.g, slot(self.number, row), self.fp32, TILE_BYTES)

    def write(self) -> None:
        args = self.args
        with when(args.is_measured == 0):
            self.share_maxima()
        cute.arch.sync_threads()
        self.share_factor()
        cute.arch.sync_threads()
        with when(args.measures == 0):
            with when(self.values.address != 0):
                self.write_values()
            with when(self.rows.address != 0):
                self.write_rows()
            with when(self.transposed.address != 0):
                self.write_transposed()

    def share_maxima(self) -> None:
        """With one scale for the tile, every column gets the maximum of the warp."""
        down, across, of_columns = thread_down(), thread_across(), scales.Maxima(self.g)
        for i in units.each(self.g, UNIT):
            of_row = of_columns.add(slot(self.number, i), self.fp32, TILE_BYTES)
            ptx.store("st.shared.f32", maximum_at(UNIT * down + i, across), [of_row])
        own = of_columns.greatest().bitcast(Int32)
        (of_warp,) = ptx.asm("redux.sync.max.u32 $0, $1, -1;", own, out=[Int32])
        for j, x in enumerate(of_columns.by_place()):
            value = select(self.one_scale != 0, of_warp.bitcast(Float32), x)
            ptx.store("st.shared.f32", maximum_at(BLOCK + UNIT * across + j, down), [value])

    def share_factor(self) -> None:
        """Floats that are not negative are ordered as their bits, so the atomic is on integers."""
        args, tile, thread = self.args, self.tile, cute.arch.thread_idx()[0]
        is_column, own = thread >= BLOCK, thread & BLOCK - 1
        target = chosen(Int32(is_column), [self.rows, self.transposed])
        down = select(is_column, tile.across, tile.down)
        along = select(is_column, tile.down, tile.across)
        row, batch = Int64(BLOCK * down + own), Int64(tile.batch)
        is_inside = BLOCK * down + own < select(is_column, args.columns, args.rows)
        is_inside = (target.scale != 0) & ((own == 0) | is_inside)
        is_owner = is_inside & ((own == 0) | (self.one_scale == 0))
        measured = target.maxima + batch * target.maxima_batch + row * target.maxima_row

        def of_tile() -> Floats:
            line = select(self.one_scale != 0, BLOCK + own, thread)
            parts = [
                ptx.load("ld.shared.f32", maximum_at(line, i), Float32)[0] for i in range(SIDE)
            ]
            return [fold(parts, maximum)]

        def of_all_tiles() -> Floats:
            return ptx.load("ld.global.f32", measured, Float32, when=is_inside)

        def measure() -> None:
            ptx.store("red.global.max.u32", measured, [greatest.bitcast(Int32)], is_owner)

        def finish() -> None:
            scale = scales.scale_of(greatest, target.e5m2)
            place = target.scale + batch * target.scale_batch + row * target.scale_row
            place += Int64(down) * target.scale_down + Int64(along) * target.scale_along
            ptx.store("st.global.f32", place, [scale], is_owner)
            ptx.store("st.shared.f32", factor_at(thread), [scales.factor_of(scale)])

        (greatest,) = either(args.is_measured != 0, of_all_tiles, of_tile, [Float32])
        either(args.measures != 0, measure, finish)

    def store(self, matrix: StridedArgs, i: Int32, words: list[Int32]) -> None:
        tile, is_row = self.tile, self.args.rows - self.tile.first_row > i
        start = units.row_of(matrix, tile.batch, tile.first_row) + Int64(i) * matrix.row
        units.store(self.g, matrix, start, tile.first_column, is_row, words)

    def write_values(self) -> None:
        for i in units.each(self.g, UNIT):
            self.store(self.values, i, units.read_words(slot(self.number, i)))

    def write_rows(self) -> None:
        for i in units.each(self.g, UNIT):
            (factor,) = ptx.load("ld.shared.f32", factor_at(UNIT * thread_down() + i), Float32)
            scaled = [x * factor for x in self.read(i)]
            self.store(self.rows, i, scales.encoded(scaled, self.rows.e5m2))

    def write_transposed(self) -> None:
        tile, target, down, across = self.tile, self.transposed, thread_down(), thread_across()
        first = factor_at(BLOCK + UNIT * across)
        factors = [x for at in (0, 16) for x in ptx.load("ld.shared.f32", first + at, Float32, 4)]
        for i in units.each(self.g, UNIT, 4):
            rows = [self.read(i + x) for x in range(4)]
            scaled = [row[j] * factors[j] for j in range(UNIT) for row in rows]
            for j, word in enumerate(scales.encoded(scaled, target.e5m2)):
                place = transposed_at(UNIT * across, down) + j * BLOCK + i
                ptx.store("st.shared.b32", place, [word])
        cute.arch.sync_threads()
        row, col = BLOCK * tile.across + UNIT * down, BLOCK * tile.down + UNIT * across
        for i in units.each(self.g, UNIT):
            place = transposed_at(UNIT * down, across) + i * BLOCK
            start = units.row_of(target, tile.batch, row) + Int64(i) * target.row
            words = ptx.load("ld.shared.b32", place, Int32, 2)
            units.store(self.g, target, start, col, self.args.columns - row > i, words)
        cute.arch.sync_threads()
