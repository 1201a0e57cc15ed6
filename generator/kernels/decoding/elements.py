"""Loads of elements whose size is known only at launch.

A load gives bits, and a later call converts them, so that many loads are on their way at once.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Float32, Int32, Int64

from quack_aot.core.rows import UNIT

from ..common import ptx
from ..common.flow import select


class Element(NamedTuple):
    """The aligned word that holds an element, and for one of 8 bytes the next."""

    low: Int32
    high: Int32

    def integer(self, size_bytes: Int32) -> Int64:
        """Of a signed one of 4 or 8 bytes."""
        wide = Int64(self.high) << 32 | Int64(self.low) & 0xFFFFFFFF
        return select(size_bytes == 8, wide, Int64(self.low))

    def bits(self, address: Int64, size_bytes: Int32) -> Int32:
        """Of one of up to 4 bytes."""
        own = self.low >> 8 * (Int32(address) & 3) & select(size_bytes == 1, Int32(0xFF), 0xFFFF)
        return select(size_bytes < 4, own, self.low)

    def number(self, dtype: str, address: Int64, size_bytes: Int32) -> Float32:
        bits = self.bits(address, size_bytes)
        return select(size_bytes == 4, bits.bitcast(Float32), ptx.widen(dtype, bits))


def load_element(address: Int64, size_bytes: Int32) -> Element:
    """With a size of 0 nothing is read, and the bits are zeros."""
    word = address & -4
    (low,) = ptx.load("ld.global.b32", word, Int32, when=size_bytes != 0)
    (high,) = ptx.load("ld.global.b32", word + 4, Int32, when=size_bytes == 8)
    return Element(low, high)


def load_unit(row: Int64, column: Int32, size_bytes: Int32, wanted: Any) -> list[Int32]:
    """8 aligned floats of 2 or 4 bytes."""
    address = ptx.offset(row, column, size_bytes)
    first = ptx.load("ld.global.b32", address, Int32, 4, wanted)
    return first + ptx.load("ld.global.b32", address + 16, Int32, 4, wanted & (size_bytes == 4))


def unit_values(dtype: str, words: Sequence[Int32], size_bytes: Int32) -> list[Float32]:
    both = zip(words, unpacked(dtype, words[: UNIT // 2]), strict=True)
    return [select(size_bytes == 4, word.bitcast(Float32), narrow) for word, narrow in both]


def unpacked(dtype: str, words: Sequence[Int32]) -> list[Float32]:
    return [x for word in words for x in ptx.unpack(dtype, word)]


def packed(dtype: str, values: Sequence[Float32]) -> list[Int32]:
    return [ptx.pack(dtype, *pair) for pair in zip(values[::2], values[1::2], strict=True)]


def whole(x: Float32) -> Int32:
    """An integer that the host passed as a float."""
    return ptx.asm("cvt.rzi.s32.f32 $0, $1;", x, out=[Int32], pure=True)[0]


def clamp(x: Any, low: Any, high: Any) -> Any:
    x = select(x < high, x, high)
    return select(x > low, x, low)
