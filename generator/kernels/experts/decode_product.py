"""One warp's product of a tile of an expert's weight and a batch of up to 8 rows.

The weight is the 16-row operand of `mma.sync`, and comes by 16-byte loads straight into its
fragments. Each four lanes take 32 elements along K, 8 a lane. So the MMAs see K out of order, but
both operands in the same order. A row's sums never depend on the batch's other rows.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from ...spaces.decode import LOAD_DEPTH, DecodeGeometry, ProductArgs
from ..common import ptx
from ..common.flow import Registers, least, loop, select
from ..gemm.warp_mma.fragments import mma

STREAM = "ld.global.L1::no_allocate.L2::128B.b32"
LOW_HALVES, HIGH_HALVES = 0x5410, 0x7632


class Operands(NamedTuple):
    """Where a lane's operands start."""

    weights: Sequence[Int64]
    """For each of its `loaded_columns`."""
    row: Int64
    """For its `loaded_row` of the batch."""
    expert: Int32
    columns: Sequence[Int32]
    are_up: Sequence[Any]
    """Which rows of which weights those are, by which a format finds its scales."""


Multiply = Callable[..., list[list[Float32]]]
"""`multiply`, or its like for another format of the weights."""


def loaded_row(rows: Int32) -> Int32:
    """A short batch's last row is repeated, and nothing uses those sums."""
    return least(cute.arch.lane_idx() >> 2, rows - 1)


def summed_rows() -> list[Int32]:
    """The two rows of the batch whose sums a lane holds."""
    return [2 * (cute.arch.lane_idx() & 3) + i for i in range(2)]


def summed_columns(g: DecodeGeometry) -> list[Int32]:
    """The columns of the tile whose sums a lane holds. Those are rows of the weight."""
    quad = cute.arch.lane_idx() >> 2
    return [quad, quad + 8] if g.k_major else [8 * quad + i for i in range(8)]


def loaded_columns(g: DecodeGeometry) -> list[Int32]:
    """Those at which its loads start."""
    return summed_columns(g)[: 2 if g.k_major else 1]


def weight_address(
    g: DecodeGeometry, args: ProductArgs, base: Int64, expert: Int32, column: Int32
) -> Int64:
    stride = args.weight_pitch if g.k_major else 2
    return base + Int64(expert) * args.weight_expert + Int64(column) * stride


def load_bias(args: ProductArgs, expert: Int32, column: Int32, wanted: Any) -> Int32:
    """Its bits, or 0."""
    address = args.bias + Int64(expert) * args.bias_expert + Int64(column) * args.bias_col
    return load_float(address, args.bias_fp32, wanted & (args.bias != 0))


def load_float(address: Int64, is_fp32: Int32, wanted: Any) -> Int32:
    """The bits of an fp32 or 16-bit element, or 0."""
    return ptx.load_either(address, select(wanted, is_fp32, 0), select(wanted, 1 - is_fp32, 0))


def store_16bit(g: DecodeGeometry, address: Int64, value: Float32, wanted: Any = True) -> None:
    ptx.store("st.global.u16", address, [ptx.pack(g.dtype, value, value)], wanted)


def multiply(
    g: DecodeGeometry,
    args: ProductArgs,
    operands: Operands,
    part: Int32,
    parts: Any,
    addends: Sequence[Any],
) -> list[list[Float32]]:
    """Of the k-tiles `part`, `part + parts`, ... Each of `summed_columns` gets its addend.

    The sums come as [column][row].
    """
    sums = Registers(*(x for x in addends for _ in range(2)))
    for start in loop(part * g.tile_k, args.k, parts * g.tile_k):
        k = start + 8 * (cute.arch.lane_idx() & 3)
        depths, left = range(0, g.tile_k, LOAD_DEPTH), args.k - k
        row = operands.row + 2 * Int64(k)
        inputs = [ptx.load("ld.global.b32", row + 2 * x, Int32, 4, left > x) for x in depths]
        weights = [load_weights(g, args, operands, k, x, left > x) for x in depths]
        values = sums.get()
        for loads, words in zip(weights, inputs, strict=True):
            for pair, (upper, lower) in enumerate(column_pairs(g, loads)):
                own = slice(4 * pair, 4 * pair + 4)
                for i in 0, 2:
                    fragments = upper[i], lower[i], upper[i + 1], lower[i + 1], *words[i : i + 2]
                    values[own] = mma(g.dtype, fragments, values[own])
        sums.set(*values)
    values = sums.get()
    return [values[i : i + 2] for i in range(0, len(values), 2)]


def load_weights(
    g: DecodeGeometry, args: ProductArgs, operands: Operands, k: Int32, depth: int, inside: Any
) -> list[list[Int32]]:
    """A lane's columns at the 8 elements from `k + depth`. Past K they are zeros."""
    if g.k_major:
        addresses = [x + 2 * Int64(k) + 2 * depth for x in operands.weights]
    else:
        first = operands.weights[0] + Int64(k) * args.weight_pitch
        addresses = [first + (depth + i) * args.weight_pitch for i in range(8)]
    return [ptx.load(STREAM, x, Int32, 4, inside) for x in addresses]


def column_pairs(g: DecodeGeometry, loads: list[list[Int32]]) -> Iterator[list[list[Int32]]]:
    """Two columns at a time, each as four words of neighbours along K."""
    if g.k_major:
        yield loads
        return
    for word in range(4):
        yield [
            [halves(loads[i][word], loads[i + 1][word], which) for i in range(0, 8, 2)]
            for which in (LOW_HALVES, HIGH_HALVES)
        ]


def halves(first: Int32, second: Int32, which: int) -> Int32:
    return ptx.asm(f"prmt.b32 $0, $1, $2, {which};", first, second, out=[Int32], pure=True)[0]
