"""The scales of a consumer warp's 16 rows. They go from global memory straight to its registers.

The lanes of a quad share two rows. Between them they hold a window of four groups, and have the
next window on its way. A register has a factor of both rows, and a shuffle hands it to the quad.
"""

import cutlass.cute as cute
from cutlass import Int32, Int64

from ...spaces.w4 import W4Args, W4Geometry
from ..common import ptx
from ..common.flow import Registers, least, loop, select, when
from .formats import Reader
from .tiles import Half, Work, row_of

CHUNK = 4
"""The units that are handed out at a time."""
SECTOR_BYTES = 32


def scale_rows(g: W4Geometry, args: W4Args, work: Work, first_row: Int32) -> list[Int64]:
    """Where those of a lane's two rows start. A row past the weight's end repeats the last."""
    is_second, (first, second) = first_row >= g.rows // 2, work.halves
    half = Half(
        select(is_second, second.number, first.number),
        select(is_second, second.first_row - g.rows // 2, first.first_row),
    )
    row, last = half.first_row + first_row + (cute.arch.lane_idx() >> 2), half.weight(args).rows - 1
    stack = half.stack(args, "scale")
    return [ptx.pin(row_of(stack, work.tokens.expert, least(row + x, last))) for x in (0, 8)]


def prefetch(g: W4Geometry, args: W4Args, work: Work, reader: Reader, rows: list[Int64]) -> None:
    """Draw all that the block will read of them into the L2."""
    units = (x * g.units for x in (work.first_step, work.first_step + work.steps))
    start, end = (
        least(x >> reader.group_shift, args.groups - 1) * reader.scale_bytes for x in units
    )
    first = start + SECTOR_BYTES * (cute.arch.lane_idx() & 3)
    for place in loop(first, end + SECTOR_BYTES, 4 * SECTOR_BYTES):
        for row in rows:
            ptx.asm("prefetch.global.L2 [$0];", row + Int64(least(place, end)))


def from_lane(x: Int32, lane: Int32 | int) -> Int32:
    """Of the quad, modulo 4."""
    return ptx.asm("shfl.sync.idx.b32 $0, $1, $2, 0x1c1f, -1;", x, Int32(lane), out=[Int32])[0]


def spread_halves(word: Int32) -> list[Int32]:
    """Each half of a word as a pair. The instructions that take them do that for nothing."""
    text = (
        "{ .reg .b16 low, high; mov.b32 {low, high}, $2;"
        " mov.b32 $0, {low, low}; mov.b32 $1, {high, high}; }"
    )
    return ptx.asm(text, word, out=[Int32] * 2, pure=True)


class Scales:
    """Past the last group it repeats that one: x is zero there."""

    def __init__(self, args: W4Args, reader: Reader, rows: list[Int64], first_chunk: Int32) -> None:
        self.args, self.reader, self.rows = args, reader, rows
        first = self.load(first_chunk >> reader.group_shift)
        self.coming = [Registers(*bits, kind=Int32) for bits in first]
        self.held = Registers(*(0 for _ in reader.factors(first[0])), kind=Int32)

    def load(self, window: Int32) -> list[list[Int32]]:
        group = least(4 * window + (cute.arch.lane_idx() & 3), self.args.groups - 1)
        return [self.reader.load(ptx.offset(x, group, self.reader.scale_bytes)) for x in self.rows]

    def slide(self, window: Int32) -> None:
        upper, lower = (self.reader.factors(x.get()) for x in self.coming)
        self.held.set(*(ptx.pack(self.reader.dtype, *x) for x in zip(upper, lower, strict=True)))
        for x, bits in zip(self.coming, self.load(window + 1), strict=True):
            x.set(*bits)

    def of_chunk(self, chunk: Int32) -> list[list[tuple[Int32, ...]]]:
        """For each of its units, and each of the lane's rows: the factors."""
        shift, words = self.reader.group_shift, self.held.get()
        if self.reader.is_coarse:
            units = [[from_lane(x, CHUNK * chunk >> shift) for x in words]] * CHUNK
        else:
            if not isinstance(shift, int):  # first, lane t gets those of unit t
                unit = CHUNK * chunk + (cute.arch.lane_idx() & 3)
                words = [from_lane(x, unit >> shift) for x in words]
            units = [[from_lane(x, i) for x in words] for i in range(CHUNK)]
        return [list(zip(*map(spread_halves, x), strict=True)) for x in units]


def slide_if_due(windows: list[Scales], chunk: Int32, end: Registers) -> None:
    """`end` is the first chunk that the windows do not hold."""
    shift = windows[0].reader.group_shift
    with when(isinstance(shift, int) or chunk >= end.get()[0]):
        for x in windows:
            x.slide(chunk >> shift)
        end.set((chunk >> shift) + 1 << shift)
