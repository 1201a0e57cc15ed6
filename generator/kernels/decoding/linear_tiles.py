"""Which tokens, columns and rows of the weights a block of a decode GEMM takes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Int32, Int64

from quack_aot.core.linear import WARP_DEPTH, WARP_ROWS

from ...spaces.linear import LinearArgs
from ..common import ptx
from ..common.flow import least, select


class Share(NamedTuple):
    block: Int32
    """Its place among those that take the same tokens."""
    first_token: Int32
    tokens: Int32

    def row(self, matrix: Int64, pitch: Any, token: Int32) -> Int64:
        return matrix + Int64(self.first_token + token) * pitch


class WeightRow(NamedTuple):
    column: Int32
    """Of the result."""
    is_inside: Any
    stacked: Int32
    """Its number if the weights are stacked; 0 if it is not inside the tile."""

    def choose(self, args: LinearArgs, values: Sequence[Any]) -> Any:
        """Of a value for each weight, that for this row's."""
        later = select(self.stacked < args.first_row2, values[1], values[2])
        return select(self.stacked < args.first_row1, values[0], later)

    def number(self, args: LinearArgs) -> Int64:
        """In its own weight."""
        return Int64(self.stacked - self.choose(args, (Int32(0), args.first_row1, args.first_row2)))


def held(value: Any) -> Any:
    """The value, computed here and kept in a register. Whole warps call it.

    The assembler would work it out anew at each use, in the main loop or after the wait for the
    previous kernel. It cannot see through a shuffle.
    """
    if isinstance(value, Int64):
        return Int64(held(Int32(value >> 32))) << 32 | Int64(held(Int32(value))) & 0xFFFFFFFF
    return ptx.asm("shfl.sync.bfly.b32 $0, $1, 0, 31, -1;", Int32(value), out=[Int32])[0]


def share_of_block(args: LinearArgs) -> Share:
    group, block = ptx.divide(cute.arch.block_idx()[0], args.blocks, args.per_blocks)
    first = group * args.block_tokens
    return Share(block, first, least(args.tokens - first, args.block_tokens))


def parts(args: LinearArgs) -> Int32:
    return Int32(1) << args.parts_log2


def own_part(args: LinearArgs) -> Int32:
    return ptx.warp_index() & parts(args) - 1


def tile_depth(args: LinearArgs) -> Int32:
    return parts(args) * WARP_DEPTH


def weight_row(args: LinearArgs, share: Share, wave: Int32, row: Int32) -> WeightRow:
    """A row of the warp's 16. Under an activation, 8 of the gate's are followed by up's."""
    tile, is_gated = wave * args.blocks + share.block, args.activation != 0
    warp_columns = select(is_gated, Int32(WARP_ROWS // 2), WARP_ROWS)
    own = (ptx.warp_index() >> args.parts_log2) * warp_columns + (row & warp_columns - 1)
    column = tile * args.tile_columns + least(tile, args.wider_tiles) + own
    is_inside = own < args.tile_columns + Int32(tile < args.wider_tiles)
    stacked = column + select(row >= warp_columns, args.first_row1, 0)
    return WeightRow(column, is_inside, select(is_inside, stacked, 0))
