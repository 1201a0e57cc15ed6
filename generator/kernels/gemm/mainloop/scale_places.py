"""Where the scales of a work tile's rows lie in global memory, for the kernels of the fp8 op."""

from typing import NamedTuple

import cutlass
from cutlass import Int32, Int64, Uint32

from ....spaces.gemm_args import OperandScaleArgs, ScaleArgs
from ....spaces.tiled import Geometry
from .pipeline import WorkTile


class Rows(NamedTuple):
    """The rows of an operand from `first` on, in one batch entry."""

    scale: OperandScaleArgs
    batch: Int32
    first: Int32

    def address(self, down: Int32 | int) -> Int64:
        """Of a row's first scale. Rows past the last take the last one's."""
        x = self.scale
        row = cutlass.min(self.first + down, x.last) >> x.shift
        return x.address + Int64(Uint32(self.batch)) * x.batch + Int64(Uint32(row)) * x.row


def of_a(args: ScaleArgs, work_tile: WorkTile) -> Rows:
    return Rows(OperandScaleArgs.of(args, "a_scale"), work_tile.batch, work_tile.a_row)


def of_halves(g: Geometry, args: ScaleArgs, work_tile: WorkTile) -> list[Rows]:
    """For each half of `b`'s tile. With a gated weight, those are the gate's and up's."""
    starts = [("b_scale", work_tile.b_row + x) for x in (0, g.b.rows // 2)]
    if g.b.halves:
        starts = [(x, work_tile.b_row >> 1) for x in ("b_scale", "up_scale")]
    return [Rows(OperandScaleArgs.of(args, name), work_tile.batch, row) for name, row in starts]
