"""Loading single elements of rows that have any strides."""

from collections.abc import Sequence

from cutlass import Float32, Int32, Int64

from ...spaces.extreme_rows import ExtremeArgs
from ...spaces.row_args import RowInputArgs
from ..common import ptx
from ..common.flow import least
from .units import WORD_LOADS, by_size


class Elements:
    """A thread's elements of one input. Those past an edge repeat the last row or column."""

    def __init__(
        self, args: ExtremeArgs, name: str, rows: Sequence[Int32], columns: Sequence[Int32]
    ) -> None:
        x = RowInputArgs.of(args, name)
        places = (ptx.divide(least(y, args.rows - 1), args.inner, args.per_inner) for y in rows)
        starts = [x.address + Int64(i) * x.outer + Int64(j) * x.row for i, j in places]
        offsets = [Int64(least(y, args.n - 1)) * x.col for y in columns]

        def load(size: int) -> list[Int32]:
            return [ptx.load(WORD_LOADS[size], y + z, Int32)[0] for y in starts for z in offsets]

        self.fp32, self.width = x.fp32, len(columns)
        self.bits = by_size(x.fp32, load, [Int32] * (len(rows) * len(columns)))

    def row(self, dtype: str, index: int) -> list[Float32]:
        """Nothing waits for the loads until this."""
        own = self.bits[index * self.width : (index + 1) * self.width]
        return [ptx.either_value(dtype, self.fp32, x) for x in own]
