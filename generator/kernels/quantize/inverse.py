"""out = data * scale, from FP8 to 16 bits. A block takes a tile, and there is no barrier."""

from collections.abc import Sequence

import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from quack_aot.core.rows import UNIT

from ...spaces.quantize import InverseArgs, QuantizeGeometry, StridedArgs
from ..common import ptx
from ..common.flow import either, loop
from ..common.fp8 import as_fp16
from ..common.target import start_next, wait_for_previous
from .grid import tile_at
from .units import row_of


@cute.kernel
def kernel(args: InverseArgs, g: Constexpr) -> None:
    ptx.keep(*args)
    run(g, args)


def run(g: QuantizeGeometry, args: InverseArgs) -> None:
    tile = tile_at(args, cute.arch.block_idx()[0])
    data, scale, out = (StridedArgs.of(args, name) for name in ("data", "scale", "out"))

    def at(matrix: StridedArgs, row: Int32, col: Int32) -> Int64:
        return row_of(matrix, tile.batch, row) + Int64(col) * matrix.col

    def convert(col: Int32, is_unit: bool) -> None:
        """A unit or an element of each of the thread's rows. All loads come first."""
        loaded = []
        for row in (tile.first_row + i for i in range(UNIT)):
            is_inside = (row < args.rows) & (col < args.columns)
            opcode, count = ("ld.global.b32", 2) if is_unit else ("ld.global.u8", 1)
            words = ptx.load(opcode, at(data, row, col), Int32, count, is_inside)
            place = at(scale, row >> args.row_shift, col >> args.col_shift)
            factor = ptx.load("ld.global.f32", place, Float32, when=is_inside)[0]
            loaded.append((row, is_inside, words, factor))
        for row, is_inside, words, factor in loaded:
            pairs = (ptx.unpack("fp16", x) for x in decoded(words, args.e5m2))
            results = [ptx.pack(g.dtype, low * factor, high * factor) for low, high in pairs]
            opcode, count = ("st.global.b32", 4) if is_unit else ("st.global.b16", 1)
            ptx.store(opcode, at(out, row, col), results[:count], is_inside)

    def by_elements() -> None:
        for j in loop(0, UNIT, 1):
            convert(tile.first_column + j, False)

    wait_for_previous()
    start_next()
    either(args.by_units != 0, lambda: convert(tile.first_column, True), by_elements)


def decoded(words: Sequence[Int32], e5m2: Int32) -> list[Int32]:
    def pairs(kind: str) -> list[Int32]:
        return [x for word in words for x in as_fp16(kind, word)]

    return either(e5m2 != 0, lambda: pairs("e5m2"), lambda: pairs("e4m3"), [Int32] * 2 * len(words))
