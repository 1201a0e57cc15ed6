"""How the kernels of this folder read each format of `NIBBLE_FORMATS`.

A reader loads a group's `bits`, and turns them into a few `factors`. With each of those in both
halves of a register, it can `decode` a word. The sums of those values lack its `gain`.
"""

from typing import Any

from cutlass import Float32, Int32, Int64

from ...spaces.unpack import GroupArgs
from ..common import nibbles, ptx
from ..common.flow import select

HEADROOM = 2.0**32
"""In bf16, codes are read as subnormal numbers, and their scales are made that much larger. That
fits the type if the values stay too small by this factor."""


class Int4:
    gain, is_coarse = 1.0, False

    def __init__(self, args: GroupArgs, dtype: str) -> None:
        self.args, self.dtype, self.group_shift = args, dtype, args.group_shift
        self.scale_bytes = 2 + 2 * args.has_zero_points

    def load(self, address: Int64, is_wanted: Any = True) -> list[Int32]:
        """The scale, and any zero point."""
        wanted = is_wanted, (self.args.has_zero_points != 0) & is_wanted
        return [
            ptx.load("ld.global.u16", address + 2 * i, Int32, 1, wanted[i])[0] for i in range(2)
        ]

    def scale(self, bits: list[Int32]) -> Float32:
        return nibbles.int4_scale(bits[0], self.args.scales_bf16 != 0)

    def factors(self, bits: list[Int32]) -> list[Float32]:
        zero_point = select(self.args.has_zero_points != 0, self.scale(bits[1:]), 8.0)
        return [self.scale(bits), zero_point + nibbles.INT4_BIAS[self.dtype]]

    def unscaled(self, word: Int32, factors: list[Int32]) -> list[Int32]:
        return nibbles.int4_pairs(self.dtype, word, factors[1])

    def decode(self, word: Int32, factors: list[Int32]) -> list[Int32]:
        return nibbles.scaled(self.dtype, self.unscaled(word, factors), factors[0])


class CoarseInt4(Int4):
    """In bf16, for groups of 128 or more with no zero points. It takes 9 instructions, not 15.

    A nibble in a half's lowest 8 bits is its code times 2^-133, or times 16 of that. As 8 times a
    scale is exact, one multiply-add then rounds as the subtraction and the product do.
    """

    gain, is_coarse = HEADROOM, True

    def __init__(self, args: GroupArgs) -> None:
        super().__init__(args, "bf16")
        self.scale_bytes = 2
        self.applies = (args.group_shift >= 2) & (args.has_zero_points == 0)

    def load(self, address: Int64, is_wanted: Any = True) -> list[Int32]:
        return ptx.load("ld.global.u16", address, Int32, when=is_wanted)

    def factors(self, bits: list[Int32]) -> list[Float32]:
        return [self.scale(bits) * (x / HEADROOM) for x in (2.0**133, 2.0**129, -8.0)]

    def decode(self, word: Int32, factors: list[Int32]) -> list[Int32]:
        codes = (x & nibbles.PAIR << shift for x in (word, word >> 8) for shift in (0, 4))
        text = "fma.rn.bf16x2 $0, $1, $2, $3;"
        return [
            ptx.asm(text, x, factors[j % 2], factors[2], out=[Int32], pure=True)[0]
            for j, x in enumerate(codes)
        ]


class Mxfp4:
    group_shift, scale_bytes, is_coarse = 0, 1, False

    def __init__(self, args: GroupArgs, dtype: str) -> None:
        ptx.keep(args.group_shift, args.scales_bf16, args.has_zero_points)
        self.dtype, self.gain = dtype, HEADROOM if dtype == "bf16" else 1.0

    def load(self, address: Int64, is_wanted: Any = True) -> list[Int32]:
        return ptx.load("ld.global.u8", address, Int32, when=is_wanted)

    def scale(self, bits: list[Int32]) -> Float32:
        return nibbles.mxfp4_scale(bits[0])

    def factors(self, bits: list[Int32]) -> list[Float32]:
        lost = nibbles.MXFP4_FACTOR["bf16"] / HEADROOM if self.dtype == "bf16" else 1.0
        return [self.scale(bits) * lost]

    def unscaled(self, word: Int32, factors: list[Int32]) -> list[Int32]:
        return nibbles.mxfp4_pairs(self.dtype, word)

    def decode(self, word: Int32, factors: list[Int32]) -> list[Int32]:
        read = nibbles.small_mxfp4_pairs if self.dtype == "bf16" else nibbles.mxfp4_pairs
        return nibbles.scaled(self.dtype, read(self.dtype, word), factors[0])


Reader = Int4 | Mxfp4
READERS: dict[str, type[Reader]] = {"int4": Int4, "mxfp4": Mxfp4}
QUICKER = {("int4", "bf16"): CoarseInt4}
"""By format and dtype: a reader that replaces the other in the launches that it `applies` to."""
