"""Hopper's split GEMM: out = alpha * A @ B + bias + beta * C, for shapes with few tiles.

Each block multiplies one tile over one part of K. `cluster_k` blocks of a cluster hold parts of
the same tile. Each leaves its sum in its own shared memory, then adds up every `cluster_k`-th
row from all of them, in order, and stores those rows. With more parts than a cluster holds, the
clusters' sums meet through `partials`.

    consumers   one to three warpgroups multiply, then sum and store.
    loader      the last warp fills the ring (see `ring` for its barriers).

Three barriers span the block, or the cluster: the ring is set up; the sums are in shared memory;
they have all been read. With `swap_ab` the weight fills the MMA's 64 rows and a few tokens are
its narrow side. Only the write to shared memory knows that.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, GridConstant, Int32, Int64
from cutlass.experimental.cuda import TensorMap

from ...spaces.sm90 import Geometry
from ..common import output, partials, ptx
from ..common.output import Place, Scales
from ..common.raster import k_range, locate
from . import ring

LOADS_IN_FLIGHT = 8


class Share(NamedTuple):
    """The part of the tile that one thread sums and stores: four columns of some rows."""

    corner: Place
    """The tile's first element in the output."""
    col: Int32
    first_row: Int32
    row_stride: Int32
    end_row: Int32


@cute.kernel
def kernel(a: GridConstant[TensorMap], b: GridConstant[TensorMap], args: Any, g: Constexpr) -> None:
    ptx.keep(*args)
    warp, rank = ptx.warp_index(), cute.arch.block_idx_in_cluster()
    loader = 4 * g.consumers
    if warp == loader:
        ring.initialise(g, a, b)
        cute.arch.mbarrier_init_fence()
    group, tile = ptx.divide(cute.arch.cluster_idx()[0], args.tiles)
    batch, a_row, b_row = locate(g.config, args, tile, rank)
    first_step, steps = k_range(args, group * args.cluster_k + rank // g.multicast)
    slab = ring.Slab(batch, a_row, b_row, first_step, steps, Int32(0))
    ring.synchronise(g)

    if warp == loader:
        ring.prefetch(g, a, b, args, slab)
        cute.arch.griddepcontrol_wait()
        ring.load(g, a, b, args, slab, cutlass.max(steps - 1 - args.lead_steps, 0))
        publish(g, args)
        finish_reading(g, args)
    else:
        share = divide_tile(g, args, slab, group, rank // g.multicast)
        cute.arch.griddepcontrol_wait()
        scales = output.load_scales(args)
        bias = tuple(
            output.load_bias(args, batch, share.corner.col + share.col + i) for i in range(4)
        )
        acc = ring.multiply(g, warp // 4, slab)
        # The sum takes the ring's place, so every warp must have finished with that.
        cute.arch.barrier(barrier_id=1, number_of_threads=128 * g.consumers)
        stage_sum(g, acc, warp)
        publish(g, args)
        slot = tile * g.multicast + rank % g.multicast
        sum_cluster(g, args, scales, bias, share, slot, group)
        finish_reading(g, args)
        if args.counters != 0:
            counter = (tile * g.multicast * args.cluster_k + rank) * loader + warp
            sum_groups(g, args, scales, bias, share, slot, counter)
    if args.cluster_k * g.multicast > 1:
        cute.arch.cluster_wait()


@cute.jit
def publish(g: Constexpr, args: Any) -> None:
    """Wait until every block's sum is in its shared memory, and visible."""
    cute.arch.sync_warp()
    if args.cluster_k > 1:
        # A plain releasing arrival would also wait for global memory, which nobody here needs.
        ptx.asm("fence.release.sync_restrict::shared::cta.cluster;")
        cute.arch.cluster_arrive_relaxed()
        cute.arch.cluster_wait()
    else:
        cute.arch.sync_threads()


@cute.jit
def finish_reading(g: Constexpr, args: Any) -> None:
    """No block may leave while another can still read its sum or signal its barriers."""
    cute.arch.sync_warp()
    if args.cluster_k * g.multicast > 1:
        cute.arch.cluster_arrive_relaxed()


def divide_tile(g: Geometry, args: Any, slab: ring.Slab, group: Int32, depth: Int32) -> Share:
    rows, cols = g.out_tile
    origin = (slab.b_row, slab.a_row) if g.config.swap_ab else (slab.a_row, slab.b_row)
    corner = Place(slab.batch + group * args.part_batches, *origin)
    thread = cute.arch.thread_idx()[0]
    line, col = thread // (cols // 4), thread % (cols // 4) * 4
    lines = 128 * g.consumers // (cols // 4)
    busy = (line < lines) & (corner.col + col < args.n)
    end_row = Int32(busy) * cutlass.min(args.m - corner.row, rows)
    return Share(corner, col, depth + line * args.cluster_k, lines * args.cluster_k, end_row)


def stage_sum(g: Geometry, acc: cute.Tensor, warp: Int32) -> None:
    """Write the accumulators to shared memory, the way round that the output has them."""
    lane = cute.arch.lane_idx()
    row, col = 16 * warp + lane // 4, 2 * (lane % 4)
    row_bytes, col_bytes = (4, 4 * g.sum_pitch) if g.config.swap_ab else (4 * g.sum_pitch, 4)
    start = ptx.shared_base() + row * row_bytes + col * col_bytes
    for i in range(0, g.accumulators, 2):
        band, inside = divmod(i, g.b.rows // 2)
        down, right = 64 * g.team * band + 4 * (inside % 4), 8 * (inside // 4)
        address = start + (down * row_bytes + right * col_bytes)
        if g.config.swap_ab:
            ptx.store("st.shared.f32", address, [acc[i]])
            ptx.store("st.shared.f32", address + col_bytes, [acc[i + 1]])
        else:
            ptx.store("st.shared.f32", address, [acc[i], acc[i + 1]])


def rows_in_flight(g: Geometry) -> int:
    """How many of its rows a thread sums at once. Few rows leave room for more parts at once."""
    return min(4, max(1, g.accumulators // 16))


def parts_in_flight(g: Geometry) -> int:
    return LOADS_IN_FLIGHT // rows_in_flight(g)


def accumulate(sums: Any, loaded: list) -> None:
    """`loaded` holds (row, four columns). Issuing all the loads first hides their latency."""
    for i, four in loaded:
        for j in range(4):
            sums[j, i] += four[j]


def add_parts(g: Geometry, args: Any, share: Share, top: Int32, start: Int32, sums: Any) -> None:
    """Add the next few parts, from `start`, to the sums of the rows from `top`."""
    first = cute.arch.block_idx_in_cluster() % g.multicast
    local = ptx.shared_base() + 4 * (top * g.sum_pitch + share.col)
    loaded = []
    for part in (start + i for i in range(parts_in_flight(g))):
        remote = ptx.in_block(local, first + g.multicast * cutlass.min(part, args.cluster_k - 1))
        for i in range(rows_in_flight(g)):
            address = remote + 4 * g.sum_pitch * i * share.row_stride
            wanted = (part < args.cluster_k) & (top + i * share.row_stride < share.end_row)
            loaded.append((i, ptx.load("ld.shared::cluster.f32", address, Float32, 4, wanted)))
    accumulate(sums, loaded)


def scratch_offset(g: Geometry, share: Share, row: Int32) -> Int64:
    return Int64(4 * (row * g.out_tile[1] + share.col))


def add_copies(
    g: Geometry, share: Share, first: Int64, top: Int32, start: Int32, copies: Int32, sums: Any
) -> None:
    """As `add_parts`, from the clusters' copies of the tile in scratch."""
    loaded = []
    for copy in (start + i for i in range(parts_in_flight(g))):
        for i in range(rows_in_flight(g)):
            row = top + i * share.row_stride
            address = (
                first + Int64(copy) * (4 * g.a.rows * g.b.rows) + scratch_offset(g, share, row)
            )
            loaded.append((i, partials.read(address, (copy < copies) & (row < share.end_row))))
    accumulate(sums, loaded)


@cute.jit
def emit(
    g: Constexpr, args: Any, scales: Scales, bias: Any, share: Share, top: Int32, sums: Any
) -> None:
    """Finish and store the sums, which are (column, row) for the rows from `top`."""
    count = cute.size(sums, mode=[1])
    for j in cutlass.range_constexpr(4):
        shift = output.bias_value(g.dtype, args, bias[j])
        for i in cutlass.range_constexpr(count):
            sums[j, i] = scales.alpha * sums[j, i] + shift
    at = Place(share.corner.batch, share.corner.row + top, share.corner.col + share.col)
    left = share.end_row - top
    if args.out_wide != 0:
        output.add_aligned_rows(g.dtype, args, scales.beta, sums, at, share.row_stride, left)
        output.store_aligned_rows(g.dtype, args, sums, at, share.row_stride, left)
    else:
        for i in cutlass.range_constexpr(count):
            if i * share.row_stride < left:
                here = Place(at.batch, at.row + i * share.row_stride, at.col)
                output.add_c(
                    g.dtype, args, scales.beta, sums[None, i], here, args.n - at.col, False
                )
                output.store_run(g.dtype, args, sums[None, i], here, args.n - at.col, False)


@cute.jit
def sum_cluster(
    g: Constexpr, args: Any, scales: Scales, bias: Any, share: Share, slot: Int32, group: Int32
) -> None:
    """Sum this thread's rows over the cluster. Store them, or deposit them if K has more parts."""
    top = share.first_row
    while top < share.end_row:
        sums = cute.make_rmem_tensor((4, rows_in_flight(g)), Float32)
        sums.fill(0.0)
        for part in cutlass.range(0, args.cluster_k, parts_in_flight(g), unroll=1):
            add_parts(g, args, share, top, part, sums)
        if args.counters == 0:
            emit(g, args, scales, bias, share, top, sums)
        else:
            mine = partials.copy_address(args, slot, group, args.groups, 4 * g.a.rows * g.b.rows)
            for i in cutlass.range_constexpr(rows_in_flight(g)):
                row = top + i * share.row_stride
                address, four = mine + scratch_offset(g, share, row), [sums[j, i] for j in range(4)]
                partials.add(address, four, (row < share.end_row) & (args.atomic != 0))
                partials.write(address, four, (row < share.end_row) & (args.atomic == 0))
        top += rows_in_flight(g) * share.row_stride


@cute.jit
def sum_groups(
    g: Constexpr, args: Any, scales: Scales, bias: Any, share: Share, slot: Int32, counter: Int32
) -> None:
    """If this warp is the last to have deposited its rows, sum them over the clusters."""
    tile_bytes = 4 * g.a.rows * g.b.rows
    if partials.arrive(args, counter, args.groups):
        first = partials.copy_address(args, slot, Int32(0), args.groups, tile_bytes)
        copies = partials.copies(args, args.groups)
        top = share.first_row
        while top < share.end_row:
            sums = cute.make_rmem_tensor((4, rows_in_flight(g)), Float32)
            sums.fill(0.0)
            for copy in cutlass.range(0, copies, parts_in_flight(g), unroll=1):
                add_copies(g, share, first, top, copy, copies, sums)
            emit(g, args, scales, bias, share, top, sums)
            top += rows_in_flight(g) * share.row_stride
