"""`decode_up.py`'s and `decode_down.py`'s products on 4-bit weights.

The rows stay in 16 bits. A lane's load is a unit of 32 values along K, so the four lanes of a row
may have four groups. Each therefore scales its values before the MMAs, in 16 bits. It takes the
rows' elements in the order in which the unit has its own.

A tile of the first product has too few bytes to pay for a barrier. So each warp takes jobs of its
own, and a lane's two columns are a pair that it can finish alone. The other barriers stay.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from quack_aot.core.decode import NIBBLE_DEPTH, WARPS
from quack_aot.core.nibbles import UNIT

from ...spaces.decode import DownArgs, NibbleGeometry, NibbleProductArgs, UpArgs
from ..common import nibbles, ptx
from ..common.flow import Registers, either, least, loop, select, when
from ..common.target import start_next, wait_for_previous
from ..decoding.groups import int4_group, scale_address
from ..gemm.warp_mma.fragments import mma
from . import decode_down, decode_up
from .decode_batches import Batch, batch_at, order_choices
from .decode_fp8 import first_scales
from .decode_product import STREAM, Operands, load_float, summed_rows
from .lanes import ballot

E8M0_TWO = 128
Words = list[list[Int32]]


@cute.kernel
def up(args: UpArgs, g: Constexpr) -> None:
    ptx.keep(*args)
    wait_for_previous()
    start_next()
    batches, _ = order_choices(args)
    first = ptx.warp_index() * args.blocks + cute.arch.block_idx()[0]
    for job in loop(first, args.tiles * batches, WARPS * args.blocks):
        tile, number = ptx.divide(job, batches)
        run_up_job(g, args, tile, batch_at(number))
    decode_up.prefetch_next_weights(args, batches)


def run_up_job(g: NibbleGeometry, args: Any, tile: Int32, batch: Batch) -> None:
    """The arguments are `UpArgs` and `NibbleProductArgs`."""
    own, half, pairs = cute.arch.lane_idx() >> 2, g.tile_n // 2, args.n >> 1
    pair = tile * half + own
    biases = decode_up.load_biases(args, batch, pair, pair < pairs)
    columns = [select(args.up != 0, own + i * half, 2 * own + i) for i in range(2)]
    operands = decode_up.operands(g, args, tile, batch, columns)
    sums = multiply(g, args, operands, Int32(0), 1, [0, 0])
    first = summed_rows()[0]
    for row in loop(first, select(pair < pairs, least(first + 2, batch.rows), 0), 1):
        preact = [
            args.alpha * select(row == first, *values)
            + ptx.either_value(g.dtype, args.bias_fp32, bias)
            for values, bias in zip(sums, biases, strict=True)
        ]
        decode_up.store_pair(
            g, args, Int64(batch.first_row + row) * Int64(pairs) + Int64(pair), preact
        )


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
                add = add_mxfp4 if g.values == "mxfp4" else add_int4
                add(g.dtype, args, units, bits, words, sums)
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


def add_int4(
    dtype: str,
    args: NibbleProductArgs,
    units: Words,
    bits: list[Int32],
    inputs: Words,
    sums: Registers,
) -> None:
    groups = [int4_group(args, x) for x in bits]
    offsets = [nibbles.int4_offset(dtype, x.zero_point) for x in groups]
    scales = [nibbles.twice(dtype, x.scale) for x in groups]

    def decode(row: int, word: Int32) -> list[Int32]:
        return nibbles.scaled(dtype, nibbles.int4_pairs(dtype, word, offsets[row]), scales[row])

    add_units(dtype, decode, units, inputs, sums)


def add_mxfp4(
    dtype: str,
    args: NibbleProductArgs,
    units: Words,
    bits: list[Int32],
    inputs: Words,
    sums: Registers,
) -> None:
    """Scales of up to 2, as a model's are, can take in the decoding's factor."""
    exponent = int(math.log2(nibbles.MXFP4_FACTOR[dtype]))

    def in_one_product(row: int, word: Int32) -> list[Int32]:
        scale = nibbles.twice(dtype, (bits[row] + exponent << 23).bitcast(Float32))
        return nibbles.scaled(dtype, nibbles.small_mxfp4_pairs(dtype, word), scale)

    def in_two(row: int, word: Int32) -> list[Int32]:
        scale = nibbles.twice(dtype, nibbles.mxfp4_scale(bits[row]))
        return nibbles.scaled(dtype, nibbles.mxfp4_pairs(dtype, word), scale)

    either(
        ballot((bits[0] > E8M0_TWO) | (bits[1] > E8M0_TWO)) == 0,
        lambda: add_units(dtype, in_one_product, units, inputs, sums),
        lambda: add_units(dtype, in_two, units, inputs, sums),
    )


def add_units(
    dtype: str,
    decode: Callable[[int, Int32], list[Int32]],
    units: Words,
    inputs: Words,
    sums: Registers,
) -> None:
    """A unit of each of the lane's two rows. Pair j of its word t belongs to `inputs[j][t]`."""
    values = sums.get()
    for t in 0, 2:
        weights = [decode(row, units[row][word]) for word in (t, t + 1) for row in range(2)]
        for *fragments, own in zip(*weights, inputs, strict=True):
            values = mma(dtype, [*fragments, *own[t : t + 2]], values)
    sums.set(*values)
