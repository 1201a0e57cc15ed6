"""All that a decode step needs before its first layer:

    hidden = embedding[ids] * scale        cos, sin = scaling * (cos, sin)(position * inv_freq)

The grid's first threads each take 8 elements of a row, and the next ones each an angle of the
first table or of the second. There is no barrier.
"""

import math

import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from ...spaces.attention import PrologueArgs, SmallGeometry, TableArgs
from ..common import floats, ptx
from ..common.flow import select, when
from ..common.target import start_next, wait_for_previous
from .elements import load_element, packed, unpacked, whole

QUARTER_TURN = (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15)
"""pi / 2 as a sum of floats."""
SERIES_TERMS = 7
"""Enough for a remainder of up to pi / 2, which an angle of 2^23 can leave."""


@cute.kernel
def kernel(args: PrologueArgs, g: Constexpr) -> None:
    ptx.keep(*args)
    wait_for_previous()
    start_next()
    begin_step(g, args)


def begin_step(g: SmallGeometry, args: PrologueArgs) -> None:
    index = cute.arch.block_idx()[0] * g.threads + cute.arch.thread_idx()[0]
    with when(index < args.row_threads):
        copy_unit(g, args, index)
    index -= args.row_threads
    for table in TableArgs.of(args, "first"), TableArgs.of(args, "second"):
        with when((index >= 0) & (index < table.threads)):
            write_angle(g, args, table, index)
        index -= table.threads


def copy_unit(g: SmallGeometry, args: PrologueArgs, index: Int32) -> None:
    token, unit = ptx.divide(index, args.units, args.per_units)
    row = load_element(args.ids + args.ids_step * token, args.ids_bytes).integer(args.ids_bytes)
    inside = (row >= 0) & (row < args.vocabulary)
    address = ptx.offset(args.embedding + row * args.embedding_step, unit, 16)
    values = unpacked(g.dtype, ptx.load("ld.global.b32", address, Int32, 4, inside))
    scale = ptx.widen(g.dtype, ptx.pack(g.dtype, args.embedding_scale, args.embedding_scale))
    words = packed(g.dtype, [select(inside, x * scale, math.nan) for x in values])
    ptx.store("st.global.b32", ptx.offset(args.out, index, 16), words)


def write_angle(g: SmallGeometry, args: PrologueArgs, table: TableArgs, index: Int32) -> None:
    row, pair = ptx.divide(index, table.pairs, table.per_pairs)
    own = load_element(args.position_ids + args.position_ids_step * row, args.position_ids_bytes)
    length = load_element(args.length, args.length_bytes)
    address = table.inv_freq + table.inv_freq_step * pair
    frequency = load_element(address, table.inv_freq_bytes)
    position = own.integer(args.position_ids_bytes) + length.integer(args.length_bytes)
    position += Int64(whole(args.position))
    inv_freq = frequency.number(g.dtype, address, table.inv_freq_bytes)
    angle = floats.instruction("mul.rn", Float32(position), inv_freq)
    for base, value in zip((table.cos, table.sin), cos_and_sin(angle), strict=True):
        result, start = value * table.scaling, base + table.cos_step * row
        for column, wanted in (pair, True), (pair + table.pairs, table.repeats != 0):
            address = ptx.offset(start, column, table.cos_bytes)
            ptx.store("st.global.f32", address, [result], (table.cos_bytes == 4) & wanted)
            word = ptx.pack(g.dtype, result, result)
            ptx.store("st.global.u16", address, [word], (table.cos_bytes == 2) & wanted)


def cos_and_sin(angle: Float32) -> list[Float32]:
    """The hardware's own are good only near 0. These take off whole quarter turns, exactly."""
    turns = floats.instruction("cvt.rni.f32", angle * (2 / math.pi))
    for part in QUARTER_TURN:
        angle = floats.instruction("fma.rn", turns, -part, angle)
    square, cos, sin = angle * angle, Float32(0), Float32(0)
    for i in reversed(range(SERIES_TERMS)):
        cos = cos * square + (-1) ** i / math.factorial(2 * i)
        sin = sin * square + (-1) ** i / math.factorial(2 * i + 1)
    sin, quadrant = sin * angle, whole(turns)
    cos, sin = select(quadrant & 1 == 0, cos, -sin), select(quadrant & 1 == 0, sin, cos)
    return [select(quadrant & 2 == 0, x, -x) for x in (cos, sin)]
