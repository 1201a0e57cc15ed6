"""How the kernels of this folder read each format of `NIBBLE_FORMATS`."""

from typing import Any

from cutlass import Float32, Int32, Int64

from ...spaces.unpack import GroupArgs
from ..common import nibbles, ptx
from ..common.flow import select


class Int4:
    """A group's `bits` are those of its scale, and above them those of any zero point."""

    width_logs = 0, 1, 2
    """Of the units that may share a scale, up to four."""

    def __init__(self, args: GroupArgs) -> None:
        self.args, self.group_shift = args, args.group_shift
        self.scale_bytes = 2 + 2 * args.has_zero_points

    def load(self, address: Int64, is_wanted: Any) -> Int32:
        wide = self.args.has_zero_points
        return ptx.load_either(address, select(is_wanted, wide, 0), select(is_wanted, 1 - wide, 0))

    def scale(self, bits: Int32) -> Float32:
        return nibbles.int4_scale(bits, self.args.scales_bf16 != 0)

    def offset(self, dtype: str, bits: Int32) -> Float32:
        """What `pairs` takes, once it is in both halves of a register."""
        zero_point = select(self.args.has_zero_points != 0, self.scale(bits >> 16), 8.0)
        return zero_point + nibbles.INT4_BIAS[dtype]

    def pairs(self, dtype: str, word: Int32, offset: Int32) -> list[Int32]:
        return nibbles.int4_pairs(dtype, word, offset)


class Mxfp4:
    group_shift, scale_bytes, width_logs = 0, 1, (0,)

    def __init__(self, args: GroupArgs) -> None:
        ptx.keep(args.group_shift, args.scales_bf16, args.has_zero_points)

    def load(self, address: Int64, is_wanted: Any) -> Int32:
        return ptx.load("ld.global.u8", address, Int32, when=is_wanted)[0]

    def scale(self, bits: Int32) -> Float32:
        return nibbles.mxfp4_scale(bits)

    def offset(self, dtype: str, bits: Int32) -> Float32:
        return Float32(0)

    def pairs(self, dtype: str, word: Int32, offset: Int32) -> list[Int32]:
        return nibbles.mxfp4_pairs(dtype, word)


Reader = Int4 | Mxfp4
READERS: dict[str, type[Reader]] = {"int4": Int4, "mxfp4": Mxfp4}
