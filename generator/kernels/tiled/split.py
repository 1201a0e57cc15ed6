"""A block that multiplies one tile over one part of K: where it is, and what follows its MMAs.

`cluster_k` blocks of a cluster hold parts of the same tile, and add them up through shared memory
(`cluster_sum`). With more parts than a cluster holds, the clusters' sums meet through `partials`.

Two barriers span the block, or the cluster: the sums are in shared memory; they have all been read.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int32

from ...spaces.tiled import Geometry
from ..common import partials, ptx, target
from ..common.output import Place, is_plain
from ..common.raster import k_range, locate
from . import cluster_sum
from .cluster_sum import Share
from .ring import Slab


class Work(NamedTuple):
    slab: Slab
    tile: Int32
    group: Int32
    """Which of the tile's clusters this is."""


def find_work(g: Geometry, args: Any, rank: Int32) -> Work:
    group, tile = ptx.divide(target.cluster_index(), args.tiles, args.per_tiles)
    batch, a_row, b_row = locate(g.config, args, tile, rank)
    first_step, steps = k_range(args, group * args.cluster_k + rank // g.multicast)
    return Work(Slab(batch, a_row, b_row, first_step, steps, Int32(0)), tile, group)


@cute.jit
def consume(g: Constexpr, operands: Any, args: Any, work: Work, multiply: Constexpr) -> None:
    """`multiply` leaves the block's sum in shared memory, through `cluster_sum.stage`."""
    (slab, tile, group), warp, rank = work, ptx.warp_index(), target.rank_in_cluster()
    share = share_of(g, args, slab, group, rank)
    target.wait_for_previous()
    finish = cluster_sum.load_finish(g, args, share.first)
    plain = ptx.pin(Int32(is_plain(args, finish.scales) & (args.counters == 0)))
    multiply(g, operands, args, slab, warp)
    publish(g, args)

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


def share_of(g: Geometry, args: Any, slab: Slab, group: Int32, rank: Int32) -> Share:
    origin = (slab.b_row, slab.a_row) if g.config.swap_ab else slab[1:3]
    corner = Place(slab.batch + group * args.part_batches, *origin)
    return cluster_sum.divide_tile(g, args, corner, rank // g.multicast)


def meet_in_scratch(
    g: Geometry, args: Any, share: Share, tile: Any, group: Any, slot: Any, rank: Any, warp: Any
) -> Boolean:
    """Deposit the cluster's sum. True in the warp that is the last to do so for its rows."""
    cluster_sum.deposit(g, args, share, slot, group)
    finish_reading(args)
    counter = (tile * g.multicast * args.cluster_k + rank) * 4 * g.consumers + warp
    return partials.arrive(args, counter, args.groups)


@cute.jit
def publish(g: Constexpr, args: Any) -> None:
    """The consumers wait until every block's sum is in its shared memory, and visible."""
    cute.arch.sync_warp()
    if cutlass.const_expr(not target.has_clusters()):
        meet_consumers(g)
    elif args.cluster_k > 1:
        meet_cluster()
    else:
        meet_consumers(g)


def meet_consumers(g: Geometry) -> None:
    if g.config.family == "split":  # its loader stays out
        cute.arch.barrier(barrier_id=1, number_of_threads=128 * g.consumers)
    else:
        cute.arch.sync_threads()


def meet_cluster() -> None:
    # A plain releasing arrival would also wait for global memory, which nobody here needs.
    ptx.asm("fence.release.sync_restrict::shared::cta.cluster;")
    cute.arch.cluster_arrive_relaxed()
    cute.arch.cluster_wait()


@cute.jit
def finish_reading(args: Any) -> None:
    """No block may leave while another can still read its sum."""
    cute.arch.sync_warp()
    if cutlass.const_expr(target.has_clusters()):  # noqa: SIM102
        if args.cluster_k > 1:
            cute.arch.cluster_arrive_relaxed()


@cute.jit
def leave(args: Any) -> None:
    if cutlass.const_expr(target.has_clusters()):  # noqa: SIM102
        if args.cluster_k > 1:
            cute.arch.cluster_wait()
