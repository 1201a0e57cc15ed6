"""The second product of a layer of experts on a few tokens, with e the expert of choice (t, j):

    out[t] = plus[t] + sum over j of scales[t, j] * (postact[row] @ weight[e].T + bias[e])

A cluster owns one tile of columns, for all experts. Each of its warps takes jobs of its own: one
part of K, times one batch. Each block sums a share of the tile's columns, and the warps send their
scaled sums to its shared memory, as [choice][part][column]. It adds a token's in that order.

The cluster's barrier is used twice: all blocks have started, and all sums have been sent.
"""

import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from quack_aot.core.decode import TABLE_BYTES, THREADS, WARPS

from ...spaces.decode import DecodeGeometry, DownArgs
from ..common import floats, ptx
from ..common.flow import Registers, loop, select, when
from ..common.target import cluster_index, rank_in_cluster, start_next, wait_for_previous
from . import decode_product as product
from .decode_batches import SCALES, Batch, batch_at, order_choices, own_element, read, write
from .decode_product import Multiply

TERMS_AT_ONCE = 8


@cute.kernel
def kernel(args: DownArgs, g: Constexpr) -> None:
    ptx.keep(*args)
    run(g, args, product.multiply)


def run(g: DecodeGeometry, args: DownArgs, multiply: Multiply) -> None:
    cute.arch.cluster_arrive_relaxed()
    cute.arch.cluster_wait()
    wait_for_previous()
    start_next()
    run_jobs(g, args, prepare(args), multiply)
    cute.arch.cluster_arrive()
    cute.arch.cluster_wait()
    store_totals(g, args)


def place(args: DownArgs, term: Int32, column: Int32 | int) -> Int32:
    """`term` counts the parts through all choices, and `column` is one of the block's share."""
    return ptx.shared_base() + TABLE_BYTES + 4 * ((term << args.share_log2) + column)


def prepare(args: DownArgs) -> Int32:
    """Order the choices, keep their scales, and clear the sums of those that have no expert."""
    choice = cute.arch.thread_idx()[0]
    present = choice < args.choices
    address = own_element(args, args.scales, args.scales_token, args.scales_choice)
    bits = product.load_float(address, args.scales_fp32, present)
    batches, has_row = order_choices(args)
    # The scales' 16-bit type need not be the kernel's.
    scale = ptx.either_value("fp16", args.scales_fp32, bits)
    write(SCALES, choice, select(args.scales_bf16 != 0, (bits << 16).bitcast(Float32), scale))
    with when(present & ~has_row):
        start, end = (place(args, x * args.parts, 0) for x in (choice, choice + 1))
        for address in loop(start, end, 16):
            ptx.store("st.shared.b32", address, [Int32(0)] * 4)
    cute.arch.sync_threads()
    return batches


def run_jobs(g: DecodeGeometry, args: DownArgs, batches: Int32, multiply: Multiply) -> None:
    first = rank_in_cluster() * WARPS + ptx.warp_index()
    for job in loop(first, batches * args.parts, args.cluster_warps):
        number, part = ptx.divide(job, args.parts, args.per_parts)
        batch = batch_at(number)
        addends = biases(g, args, batch, part)
        sums = multiply(g, args, operands(g, args, batch), part, args.parts, addends)
        send(g, args, batch, part, sums)


def operands(g: DecodeGeometry, args: DownArgs, batch: Batch) -> product.Operands:
    """A column past the weight's end loads its first, and nothing uses the sums."""
    weights, columns = [], []
    for column in (cluster_index() * g.tile_n + x for x in product.loaded_columns(g)):
        columns.append(select(column < args.n, column, 0))
        weights.append(product.weight_address(g, args, args.weight, batch.expert, columns[-1]))
    row = batch.first_row + product.loaded_row(batch.rows)
    start = args.postact + 2 * Int64(row) * Int64(args.k)
    return product.Operands(weights, start, batch.expert, columns, [False] * len(columns))


def biases(g: DecodeGeometry, args: DownArgs, batch: Batch, part: Int32) -> list[Float32]:
    """The first part's sums start from them."""
    columns = [cluster_index() * g.tile_n + x for x in product.summed_columns(g)]
    values = Registers(*(0 for _ in columns))
    with when((args.bias != 0) & (part == 0)):
        bits = [product.load_bias(args, batch.expert, x, x < args.n) for x in columns]
        values.set(*(ptx.either_value(g.dtype, args.bias_fp32, x) for x in bits))
    return values.get()


def send(
    g: DecodeGeometry, args: DownArgs, batch: Batch, part: Int32, sums: list[list[Float32]]
) -> None:
    for i, row in enumerate(product.summed_rows()):
        with when(row < batch.rows):
            choice = batch.choice(row)
            scale = read(SCALES, choice, kind=Float32)
            for column, values in zip(product.summed_columns(g), sums, strict=True):
                rank = column >> args.share_log2
                local = place(args, choice * args.parts + part, column - (rank << args.share_log2))
                ptx.store("st.shared::cluster.f32", ptx.in_block(local, rank), [scale * values[i]])


def store_totals(g: DecodeGeometry, args: DownArgs) -> None:
    first_column = cluster_index() * g.tile_n + (rank_in_cluster() << args.share_log2)
    for element in loop(cute.arch.thread_idx()[0], args.tokens << args.share_log2, THREADS):
        token = element >> args.share_log2
        own = element - (token << args.share_log2)
        with when((column := first_column + own) < args.n):
            address = args.plus + Int64(token) * args.plus_token + Int64(column) * args.plus_col
            plus = product.load_float(address, args.out_fp32, args.plus != 0)
            result = total_of(args, token, own) + ptx.either_value(g.dtype, args.out_fp32, plus)
            index = Int64(token) * Int64(args.n) + Int64(column)
            ptx.store("st.global.f32", args.out + 4 * index, [result], args.out_fp32 != 0)
            product.store_16bit(g, args.out + 2 * index, result, args.out_fp32 == 0)


def total_of(args: DownArgs, token: Int32, column: Int32) -> Float32:
    total, terms = Registers(0), args.top_k * args.parts
    for first in loop(0, terms, TERMS_AT_ONCE):
        values = total.get()
        for term in (first + i for i in range(TERMS_AT_ONCE)):
            address = place(args, token * terms + term, column)
            values += ptx.load("ld.shared.f32", address, Float32, when=term < terms)
        total.set(floats.fold(values))
    return total.get()[0]
