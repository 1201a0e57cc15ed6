"""Hopper's split GEMM: out = alpha * A @ B + bias + beta * C, for shapes with few tiles.

Each block multiplies one tile over one part of K. `cluster_k` blocks of a cluster hold parts of
the same tile, and add them up through shared memory (`cluster_sum`). With more parts than a
cluster holds, the clusters' sums meet through `partials`.

    consumers   one to three warpgroups multiply, then sum and store.
    loader      the last warp fills the ring (see `ring` for its barriers).

Three barriers span the block, or the cluster: the ring is set up; the sums are in shared memory;
they have all been read. With `swap_ab` the weight fills the MMA's 64 rows and a few tokens are
its narrow side.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, GridConstant, Int32
from cutlass.experimental.cuda import TensorMap

from ...spaces.sm90 import Geometry
from ..common import partials, ptx
from ..common.output import Place, is_plain
from ..common.raster import k_range, locate
from . import cluster_sum, ring
from .cluster_sum import Share


@cute.kernel
def kernel(a: GridConstant[TensorMap], b: GridConstant[TensorMap], args: Any, g: Constexpr) -> None:
    ptx.keep(*args)
    run(g, (a, b), args, consume)


@cute.jit
def run(g: Constexpr, operands: Any, args: Any, consume: Constexpr) -> None:
    warp, rank = ptx.warp_index(), cute.arch.block_idx_in_cluster()
    loader = 4 * g.consumers
    if warp == 1:
        ring.initialise(g, operands)
        cute.arch.mbarrier_init_fence()
    group, tile = ptx.divide(cute.arch.cluster_idx()[0], args.tiles, args.per_tiles)
    batch, a_row, b_row = locate(g.config, args, tile, rank)
    first_step, steps = k_range(args, group * args.cluster_k + rank // g.multicast)
    slab = ring.Slab(batch, a_row, b_row, first_step, steps, Int32(0))
    ring.synchronise(g)

    if warp == loader:
        ring.load(g, operands, args, slab, cutlass.max(steps - 1 - args.lead_steps, 0))
        publish(args)
        finish_reading(args)
        ring.drain(g, steps % (2 * g.stages))
    else:
        if warp == 0:
            ring.prefetch(g, operands, args, slab)
        consume(g, args, slab, tile, group)
    if args.cluster_k > 1:
        cute.arch.cluster_wait()


@cute.jit
def consume(g: Constexpr, args: Any, slab: ring.Slab, tile: Int32, group: Int32) -> None:
    warp, rank = ptx.warp_index(), cute.arch.block_idx_in_cluster()
    share = share_of(g, args, slab, group, rank)
    cute.arch.griddepcontrol_wait()
    finish = cluster_sum.load_finish(g, args, share.first)
    plain = ptx.pin(Int32(is_plain(args, finish.scales) & (args.counters == 0)))
    multiply_and_publish(g, args, slab, warp)

    if plain != 0:
        cluster_sum.store_plain(g, args, finish, share)
        finish_reading(args)
    elif args.counters == 0:
        cluster_sum.store_any(g, args, finish, share)
        finish_reading(args)
    else:
        slot = tile * g.multicast + rank % g.multicast
        if meet_in_scratch(g, args, share, tile, group, slot, rank, warp):
            cluster_sum.sum_deposits(g, args, finish, share, slot)


def share_of(g: Geometry, args: Any, slab: ring.Slab, group: Int32, rank: Int32) -> Share:
    origin = (slab.b_row, slab.a_row) if g.config.swap_ab else slab[1:3]
    corner = Place(slab.batch + group * args.part_batches, *origin)
    return cluster_sum.divide_tile(g, args, corner, rank // g.multicast)


def multiply_and_publish(g: Geometry, args: Any, slab: ring.Slab, warp: Int32) -> None:
    acc = ring.multiply(g, warp // 4, slab)
    # The sum takes the ring's place, so every warp must have finished with that.
    cute.arch.barrier(barrier_id=1, number_of_threads=128 * g.consumers)
    cluster_sum.stage(g, acc, warp)
    publish(args)


def meet_in_scratch(
    g: Geometry, args: Any, share: Share, tile: Any, group: Any, slot: Any, rank: Any, warp: Any
) -> Boolean:
    """Deposit the cluster's sum. True in the warp that is the last to do so for its rows."""
    cluster_sum.deposit(g, args, share, slot, group)
    finish_reading(args)
    counter = (tile * g.multicast * args.cluster_k + rank) * 4 * g.consumers + warp
    return partials.arrive(args, counter, args.groups)


@cute.jit
def publish(args: Any) -> None:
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
def finish_reading(args: Any) -> None:
    """No block may leave while another can still read its sum."""
    cute.arch.sync_warp()
    if args.cluster_k > 1:
        cute.arch.cluster_arrive_relaxed()
