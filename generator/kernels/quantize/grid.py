"""A block's tile of 128 x 128 elements, of which a thread has 8 x 8."""

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Int32

from quack_aot.core.quantize import BLOCK
from quack_aot.core.rows import UNIT

from ...spaces.quantize import GridArgs
from ..common import ptx

SIDE = BLOCK // UNIT
"""The threads along each side."""


class Tile(NamedTuple):
    batch: Int32
    down: Int32
    across: Int32

    @property
    def first_row(self) -> Int32:
        """The thread's."""
        return BLOCK * self.down + UNIT * thread_down()

    @property
    def first_column(self) -> Int32:
        return BLOCK * self.across + UNIT * thread_across()


def tile_at(args: GridArgs, number: Int32) -> Tile:
    rest, across = ptx.divide(number, args.tiles_across, args.per_tiles_across)
    return Tile(*ptx.divide(rest, args.tiles_down, args.per_tiles_down), across)


def thread_down() -> Int32:
    return cute.arch.thread_idx()[0] >> SIDE.bit_length() - 1


def thread_across() -> Int32:
    return cute.arch.thread_idx()[0] & SIDE - 1
