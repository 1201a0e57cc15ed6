"""A group of 4-bit weights, whose size and kind of scale a decode kernel learns at launch."""

from typing import NamedTuple

from cutlass import Float32, Int32, Int64

from quack_aot.core.nibbles import UNIT

from ...spaces.groups import GroupArgs
from ..common import nibbles, ptx
from ..common.flow import select


class Int4Group(NamedTuple):
    scale: Float32
    zero_point: Float32


def scale_address(args: GroupArgs, row: Int64, k: Int32) -> Int64:
    """Of the group that has element k of a row."""
    return ptx.offset(row, k >> UNIT.bit_length() - 1 >> args.group_shift, args.group_bytes)


def int4_group(args: GroupArgs, bits: Int32) -> Int4Group:
    """Only the lowest `group_bytes` of `bits` count."""
    scale, zero_point = (nibbles.int4_scale(x, args.group_bf16 != 0) for x in (bits, bits >> 16))
    return Int4Group(scale, select(args.group_bytes == 4, zero_point, 8))
