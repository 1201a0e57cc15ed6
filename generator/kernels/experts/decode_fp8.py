"""`decode_up.py`'s and `decode_down.py`'s products on row-major e4m3 weights with fp32 scales.

The rows stay in 16 bits, and the barriers stay. A lane's load holds 16 elements along K, which it
widens in registers. The product of each 128 along K is scaled, and then added to the sums.
"""

from collections.abc import Sequence
from typing import Any

import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from quack_aot.core.quantize import BLOCK

from ...spaces.decode import LOAD_DEPTH, DecodeGeometry, DownArgs, ScaledProductArgs, UpArgs
from ..common import ptx
from ..common.flow import Registers, loop, select
from ..common.fp8 import widened
from ..gemm.warp_mma.fragments import mma
from . import decode_down, decode_up
from .decode_product import STREAM, Operands

DEPTH = 2 * LOAD_DEPTH


@cute.kernel
def up(args: UpArgs, g: Constexpr) -> None:
    ptx.keep(*args)
    decode_up.run(g, args, multiply)


@cute.kernel
def down(args: DownArgs, g: Constexpr) -> None:
    ptx.keep(*args)
    decode_down.run(g, args, multiply)


def first_scales(args: ScaledProductArgs, operands: Operands) -> list[Int64]:
    """The address of each loaded column's scale at the start of K."""
    found = []
    for column, is_up in zip(operands.columns, operands.are_up, strict=True):
        row = select(is_up, column + args.up_first_row, column) >> args.scale_shift
        start = select(is_up, args.up_scale, args.scale) + Int64(row) * args.scale_row
        found.append(start + Int64(operands.expert) * args.scale_expert)
    return found


def multiply(
    g: DecodeGeometry,
    args: ScaledProductArgs,
    operands: Operands,
    part: Int32,
    parts: Any,
    addends: Sequence[Any],
) -> list[list[Float32]]:
    """As `decode_product.multiply`."""
    sums, scale_rows = (
        Registers(*(x for x in addends for _ in range(2))),
        first_scales(args, operands),
    )
    for start in loop(part * g.tile_k, args.k, parts * g.tile_k):
        k = start + 16 * (cute.arch.lane_idx() & 3)
        depths, left, row = range(0, g.tile_k, DEPTH), args.k - k, operands.row + 2 * Int64(k)
        weights = {
            x: [ptx.load(STREAM, y + Int64(k) + x, Int32, 4, left > x) for y in operands.weights]
            for x in depths
        }
        inputs = {
            x: [
                word
                for half in (0, 16)
                for word in ptx.load("ld.global.b32", row + 2 * x + half, Int32, 4, left > x)
            ]
            for x in depths
        }
        scales = {x: load_scales(args, scale_rows, start + x) for x in range(0, g.tile_k, BLOCK)}
        for first, factors in scales.items():
            product = [Float32(0)] * 4
            for x in range(first, first + BLOCK, DEPTH):
                for i, words in enumerate(zip(*weights[x], strict=True)):
                    upper, lower = (widened(g.dtype, word) for word in words)
                    fragments = (
                        upper[0],
                        lower[0],
                        upper[1],
                        lower[1],
                        *inputs[x][2 * i : 2 * i + 2],
                    )
                    product = mma(g.dtype, fragments, product)
            sums.add(*(y * factors[i // 2] for i, y in enumerate(product)))
    values = sums.get()
    return [values[:2], values[2:]]


def load_scales(args: ScaledProductArgs, rows: Sequence[Int64], k: Int32) -> list[Float32]:
    places = (x + Int64(k >> BLOCK.bit_length() - 1) * args.scale_k for x in rows)
    return [ptx.load("ld.global.f32", x, Float32, when=k < args.k)[0] for x in places]
