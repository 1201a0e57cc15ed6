"""The first product of a layer of experts on a few tokens, for each choice (t, j) of an expert e:

    preact[row] = alpha * x[t] @ weight[e].T + bias[e]        postact[row] = activation(preact[row])

A block orders the choices, and then takes jobs: one tile of the weight, times one batch. Its warps
take turns along K, and their sums meet in shared memory at one barrier a job. Two buffers
alternate, so no second barrier is needed. A thread then finishes two columns, such as a gate and
its up. At its end, a block draws a share of the second weights into the L2, which keeps the memory
busy until the next kernel runs.
"""

from typing import Any

import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from quack_aot.core.activations import GATED, activate
from quack_aot.core.decode import ACTIVATIONS, BATCH_ROWS, PREFETCH_CHUNK_BYTES, TABLE_BYTES, WARPS

from ...spaces.decode import DecodeGeometry, UpArgs
from ..common import floats, ptx
from ..common.flow import Registers, loop, select, when
from ..common.target import start_next, wait_for_previous
from ..gemm.epilogue.dual import Dual
from . import decode_product as product
from .decode_batches import Batch, batch_at, order_choices
from .decode_product import Multiply


@cute.kernel
def kernel(args: UpArgs, g: Constexpr) -> None:
    ptx.keep(*args)
    run(g, args, product.multiply)


def run(g: DecodeGeometry, args: UpArgs, multiply: Multiply) -> None:
    wait_for_previous()
    start_next()
    batches, _ = order_choices(args)
    run_jobs(g, args, batches, multiply)
    prefetch_next_weights(args, batches)


def run_jobs(g: DecodeGeometry, args: UpArgs, batches: Int32, multiply: Multiply) -> None:
    """All batches take a tile at about one time, so those of one expert share it in the L2."""
    offset = Registers(0, kind=Int32)
    for job in loop(cute.arch.block_idx()[0], args.tiles * batches, args.blocks):
        tile, number = ptx.divide(job, batches)
        (own,) = offset.get()
        run_job(g, args, tile, batch_at(number), ptx.shared_base() + TABLE_BYTES + own, multiply)
        offset.set(own ^ 4 * WARPS * BATCH_ROWS * g.tile_n)


def run_job(
    g: DecodeGeometry, args: UpArgs, tile: Int32, batch: Batch, buffer: Int32, multiply: Multiply
) -> None:
    """If gate and up lie apart, the tile's first half is the gate's. Else it lies as the weight."""

    def place(warp: Int32 | int, row: Int32, column: Int32) -> Int32:
        return buffer + 4 * ((warp * BATCH_ROWS + row) * g.tile_n + column)

    apart, half = args.up != 0, g.tile_n // 2
    row, own_pair = cute.arch.thread_idx()[0] // half, cute.arch.thread_idx()[0] % half
    pair, pairs = tile * half + own_pair, args.n >> 1
    finishes = (row < batch.rows) & (pair < pairs)
    biases = load_biases(args, batch, pair, finishes)

    columns, warp = product.summed_columns(g), ptx.warp_index()
    zeros = [0] * len(columns)
    loaded = operands(g, args, tile, batch, product.loaded_columns(g))
    sums = multiply(g, args, loaded, warp, WARPS, zeros)
    for column, values in zip(columns, sums, strict=True):
        for summed, value in zip(product.summed_rows(), values, strict=True):
            ptx.store("st.shared.f32", place(warp, summed, column), [value], summed < batch.rows)
    cute.arch.sync_threads()

    with when(finishes):
        preact = []
        for i, bias in enumerate(biases):
            column = select(apart, own_pair + i * half, 2 * own_pair + i)
            places = (place(x, row, column) for x in range(WARPS))
            total = floats.fold([ptx.load("ld.shared.f32", x, Float32)[0] for x in places])
            preact.append(args.alpha * total + ptx.either_value(g.dtype, args.bias_fp32, bias))
        store_pair(g, args, Int64(batch.first_row + row) * Int64(pairs) + Int64(pair), preact)


def load_biases(args: UpArgs, batch: Batch, pair: Int32, wanted: Any) -> list[Int32]:
    """The bits of those of a pair of columns."""
    columns = [select(args.up != 0, pair + i * (args.n >> 1), 2 * pair + i) for i in range(2)]
    return [product.load_bias(args, batch.expert, x, wanted) for x in columns]


def operands(
    g: DecodeGeometry, args: UpArgs, tile: Int32, batch: Batch, loaded: list[Int32]
) -> product.Operands:
    """Of these columns of the tile. One past the weight's end loads its first, to no effect."""
    apart, half, weights, columns, are_up = args.up != 0, g.tile_n // 2, [], [], []
    for own in loaded:
        column = select(apart, tile * half + (own & half - 1), tile * g.tile_n + own)
        column = select(column < select(apart, args.n >> 1, args.n), column, 0)
        columns.append(column)
        are_up.append(apart & (own >= half))
        base = select(are_up[-1], args.up, args.weight)
        weights.append(product.weight_address(g, args, base, batch.expert, column))
    token, _ = ptx.divide(batch.choice(product.loaded_row(batch.rows)), args.top_k, args.per_top_k)
    row = args.x + Int64(token) * args.x_token
    return product.Operands(weights, row, batch.expert, columns, are_up)


def store_pair(g: DecodeGeometry, args: UpArgs, pair: Int64, preact: list[Float32]) -> None:
    """`pair` counts the pairs of columns through all rows."""
    word = ptx.pack(g.dtype, *preact)
    ptx.store("st.global.b32", args.preact + 4 * pair, [word], args.preact != 0)
    inputs = [Dual(x) for x in preact]
    for number, name in enumerate(ACTIVATIONS):
        with when(args.activation == number):
            if name in GATED:
                result = activate(name, inputs, args.limit)
                product.store_16bit(g, args.postact + 2 * pair, result.value)
            else:
                results = (activate(name, [x]).value for x in inputs)
                ptx.store("st.global.b32", args.postact + 4 * pair, [ptx.pack(g.dtype, *results)])


def prefetch_next_weights(args: UpArgs, batches: Int32) -> None:
    """Those of the first batches, with which the next kernel starts."""
    chunk = cute.arch.thread_idx()[0] * args.blocks + cute.arch.block_idx()[0]
    with when(chunk < args.prefetch_chunks):
        number, own = ptx.divide(chunk, args.expert_chunks)
        with when(number < batches):
            start = args.next_weight + Int64(batch_at(number).expert) * args.next_weight_expert
            ptx.prefetch(start + Int64(own) * PREFETCH_CHUNK_BYTES, Int32(PREFETCH_CHUNK_BYTES))
