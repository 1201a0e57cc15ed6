"""`decode_up.py`'s and `decode_down.py`'s products on 4-bit weights.

The rows stay in 16 bits, and the barriers stay. A lane's load is a unit of 32 values along K, so
the four lanes of a row may have four groups. Each therefore scales its values before the MMAs, in
16 bits. It takes the rows' elements in the order in which the unit has its own.
"""

from collections.abc import Sequence
from typing import Any

import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from quack_aot.core.decode import NIBBLE_DEPTH
from quack_aot.core.nibbles import UNIT

from ...spaces.decode import DownArgs, NibbleGeometry, NibbleProductArgs, UpArgs
from ..common import nibbles, ptx
from ..common.flow import Registers, least, loop, when
from ..decoding.groups import group_of, scale_address
from ..gemm.warp_mma.fragments import mma
from . import decode_down, decode_up
from .decode_fp8 import first_scales
from .decode_product import STREAM, Operands, load_float


@cute.kernel
def up(args: UpArgs, g: Constexpr) -> None:
    ptx.keep(*args)
    decode_up.run(g, args, multiply)


@cute.kernel
def down(args: DownArgs, g: Constexpr) -> None:
    ptx.keep(*args)
    decode_down.run(g, args, multiply)


def multiply(
    g: NibbleGeometry,
    args: NibbleProductArgs,
    operands: Operands,
    part: Int32,
    parts: Any,
    addends: Sequence[Any],
) -> list[list[Float32]]:
    """As `decode_product.multiply`, but a part is one run of K, as a row has few k-tiles."""
    sums = Registers(*(x for x in addends for _ in range(2)))
    scale_rows, end = first_scales(args, operands), least((part + 1) * args.part_depth, args.k)
    for start in loop(part * args.part_depth, end, g.tile_k):
        k = start + UNIT * (cute.arch.lane_idx() & 3)
        depths, left = range(0, g.tile_k, NIBBLE_DEPTH), end - k
        rows, row = [y + Int64(k >> 1) for y in operands.weights], ptx.offset(operands.row, k, 2)
        weights = [[ptx.load(STREAM, y + x // 2, Int32, 4, left > x) for y in rows] for x in depths]
        scales = [[load_scale(g, args, y, k, x, left > x) for y in scale_rows] for x in depths]
        inputs = [
            [ptx.load("ld.global.b32", row + 2 * x + 16 * j, Int32, 4, left > x) for j in range(4)]
            for x in depths
        ]
        for x, units, bits, words in zip(depths, weights, scales, inputs, strict=True):
            with when(start + x < end if x else True):
                sums.set(*add_units(g, args, units, bits, words, sums.get()))
    values = sums.get()
    return [values[:2], values[2:]]


def load_scale(
    g: NibbleGeometry, args: NibbleProductArgs, row: Int64, k: Int32, depth: int, is_inside: Any
) -> Int32:
    """At `k + depth`: its bits and its zero point's, or 0."""
    if g.values == "mxfp4":
        address = row + Int64(k >> UNIT.bit_length() - 1) + depth // UNIT
        return ptx.load("ld.global.u8", address, Int32, when=is_inside)[0]
    return load_float(scale_address(args, row, k + depth), args.group_bytes >> 2, is_inside)


def add_units(
    g: NibbleGeometry,
    args: NibbleProductArgs,
    units: list[list[Int32]],
    scale_bits: list[Int32],
    inputs: list[list[Int32]],
    sums: list[Float32],
) -> list[Float32]:
    """Pair j of a unit's word t belongs to `inputs[j][t]`."""
    groups = [group_of(g.values, g.dtype, args, x) for x in scale_bits]
    scales = [nibbles.twice(g.dtype, x.scale) for x in groups]
    for t in 0, 2:
        weights = [
            nibbles.scaled(g.dtype, group.pairs(g.dtype, unit[word]), scale)
            for word in (t, t + 1)
            for group, unit, scale in zip(groups, units, scales, strict=True)
        ]
        for *fragments, row in zip(*weights, inputs, strict=True):
            sums = mma(g.dtype, [*fragments, *row[t : t + 2]], sums)
    return sums
