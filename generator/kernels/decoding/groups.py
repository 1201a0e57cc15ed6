"""A group of 4-bit weights, whose size and kind of scale a decode kernel learns at launch."""

from typing import NamedTuple

from cutlass import Float32, Int32, Int64

from quack_aot.core.nibbles import UNIT

from ...spaces.groups import GroupArgs
from ..common import nibbles, ptx
from ..common.flow import select


class Group(NamedTuple):
    scale: Float32
    offset: Int32 | None
    """As `nibbles.int4_offset`. MXFP4 has none."""

    def pairs(self, dtype: str, word: Int32) -> list[Int32]:
        """The values of a word, without the scale."""
        if self.offset is None:
            return nibbles.mxfp4_pairs(dtype, word)
        return nibbles.int4_pairs(dtype, word, self.offset)


def scale_address(args: GroupArgs, row: Int64, k: Int32) -> Int64:
    """Of the group that has element k of a row."""
    return ptx.offset(row, k >> UNIT.bit_length() - 1 >> args.group_shift, args.group_bytes)


def group_of(format: str, dtype: str, args: GroupArgs, bits: Int32) -> Group:
    """Only the lowest `group_bytes` of `bits` count."""
    if format == "mxfp4":
        return Group(nibbles.mxfp4_scale(bits & 0xFF), None)
    scale, zero_point = (nibbles.int4_scale(x, args.group_bf16 != 0) for x in (bits, bits >> 16))
    return Group(scale, nibbles.int4_offset(dtype, select(args.group_bytes == 4, zero_point, 8)))
