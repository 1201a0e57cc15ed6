"""The decoding of 4-bit weights into pairs of 16-bit values. `core/nibbles.py` has the layout.

A word gives four pairs, in the order of their k. Without its scale, each value is exact.
"""

from typing import Any

from cutlass import Float32, Int32

from . import ptx
from .flow import select

PAIR = 0x000F000F
PAIR_TYPES = {"bf16": "bf16x2", "fp16": "f16x2"}
INT4_BIAS = {"bf16": 128.0, "fp16": 1024.0}
"""From this number on, the lowest bit of a value counts 1."""
INT4_BIAS_BITS = {"bf16": 0x43004300, "fp16": 0x64006400}
LARGEST_POWER = {"bf16": 2.0**127, "fp16": 2.0**15}
INT4_FACTOR = {"bf16": 2.0**6, "fp16": 2.0**9}
"""The least subnormal number times `LARGEST_POWER` is one over it."""
MXFP4_FACTOR = {"bf16": 2.0**126, "fp16": 2.0**14}
"""What an e2m1 value loses when its exponent is read as one of `dtype`."""


def on_pairs(operation: str, dtype: str, a: Int32, b: Int32) -> Int32:
    text = f"{operation}.rn.{PAIR_TYPES[dtype]} $0, $1, $2;"
    return ptx.asm(text, a, b, out=[Int32], pure=True)[0]


def twice(dtype: str, x: Any) -> Int32:
    """A number in both halves of a register."""
    return ptx.pack(dtype, Float32(x), Float32(x))


def masked_or(x: Int32, mask: int, bits: Any) -> Int32:
    """x & mask | bits, in one instruction."""
    text = "lop3.b32 $0, $1, $2, $3, 0xea;"
    return ptx.asm(text, x, Int32(mask), Int32(bits), out=[Int32], pure=True)[0]


def int4_offset(dtype: str, zero_point: Any = 8.0) -> Int32:
    """What `int4_pairs` takes for a zero point."""
    return twice(dtype, zero_point + INT4_BIAS[dtype])


def int4_pairs(dtype: str, word: Int32, offset: Int32) -> list[Int32]:
    """Each code minus the zero point."""
    biased = (masked_or(word >> 4 * j, PAIR, INT4_BIAS_BITS[dtype]) for j in range(4))
    return [on_pairs("sub", dtype, x, offset) for x in biased]


def small_int4_offset(dtype: str, zero_point: Any) -> Int32:
    """What `small_int4_pairs` takes for a zero point."""
    return twice(dtype, -zero_point / INT4_FACTOR[dtype])


def small_int4_pairs(dtype: str, word: Int32, offset: Int32) -> list[Int32]:
    """`int4_pairs` over `INT4_FACTOR`, with one shift and not three.

    A number with no bits above its lowest eight is a multiple of the least subnormal one.
    """
    text = f"fma.rn.{PAIR_TYPES[dtype]} $0, $1, $2, $3;"
    operands = [
        (x & PAIR << shift, twice(dtype, LARGEST_POWER[dtype] / 2**shift), offset)
        for x in (word, word >> 8)
        for shift in (0, 4)
    ]
    return [ptx.asm(text, *x, out=[Int32], pure=True)[0] for x in operands]


def mxfp4_pairs(dtype: str, word: Int32) -> list[Int32]:
    return scaled(dtype, small_mxfp4_pairs(dtype, word), twice(dtype, MXFP4_FACTOR[dtype]))


def small_mxfp4_pairs(dtype: str, word: Int32) -> list[Int32]:
    """The values over `MXFP4_FACTOR`.

    A code's sign goes to the top of its half, and its other bits to the exponent's low end.
    """
    if dtype == "bf16":  # two codes' signs move together, and so do their other bits
        text, signs = "lop3.b32 $0, $1, $2, $3, 0xe4;", Int32(as_signed(0x88008800))
        parts = (word << 8, word << 2), (word, word >> 6)
        both = [ptx.asm(text, *x, signs, out=[Int32], pure=True)[0] for x in parts]
        return [x << shift & as_signed(0x81C081C0) for x in both for shift in (4, 0)]
    return [
        masked_or(
            word << 9 - 4 * j if j < 3 else word >> 3,
            0x0E000E00,
            word << 12 - 4 * j & as_signed(0x80008000),
        )
        for j in range(4)
    ]


def as_signed(bits: int) -> int:
    return bits - (bits >> 31 << 32)


def scaled(dtype: str, pairs: list[Int32], scale: Int32) -> list[Int32]:
    """`scale` is a pair too."""
    return [on_pairs("mul", dtype, x, scale) for x in pairs]


def int4_scale(bits: Int32, is_bf16: Any) -> Float32:
    """The low half of `bits`. The high half holds the zero point, if there is one."""
    return select(is_bf16, (bits << 16).bitcast(Float32), ptx.widen("fp16", bits))


def mxfp4_scale(byte: Int32) -> Float32:
    """The least one, 2^-127, is subnormal."""
    return select(byte == 0, Int32(1 << 22), byte << 23).bitcast(Float32)
