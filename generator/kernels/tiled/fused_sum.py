"""`split.consume` with a fused epilogue, on the whole sum; `common.fused` has the formulas."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32

from ..common import fused, output, packed, ptx, target
from ..common.packed import Rows
from . import cluster_sum, split
from .cluster_sum import Share


@cute.jit
def consume(g: Constexpr, operands: Any, args: Any, work: Any, multiply: Constexpr) -> None:
    (slab, tile, group), warp, rank = work, ptx.warp_index(), target.rank_in_cluster()
    share, spacing = split.share_of(g, args, slab, group, rank), cluster_sum.spacing(g)
    quick = (args.packed != 0) & (args.counters == 0)
    target.wait_for_previous()
    alpha = output.load_scales(args).alpha
    words = packed.make_inputs(g.epilogue, cluster_sum.rows_in_flight(g))
    packed.fetch(g.epilogue, args, Rows(share.first, share.rows * Int32(quick)), spacing, words)
    if (args.c != 0) & (cute.arch.thread_idx()[0] % (g.out_tile[1] // 4) == 0):
        for down in cutlass.range(0, share.rows, spacing, unroll=1):
            fused.prefetch_c(g.epilogue, args, rows_after(share, down).first, g.out_tile[1])
    multiply(g, operands, args, slab, warp)
    split.publish(g, args)

    slot, finished = tile * g.multicast + rank % g.multicast, Boolean(True)
    if args.counters != 0:
        finished = split.meet_in_scratch(g, args, share, tile, group, slot, rank, warp)
    if quick:
        store_packed(g, args, alpha, share, words)
    elif finished:
        store_any(g, args, alpha, share, slot)
    if args.counters == 0:
        split.finish_reading(args)


def rows_after(share: Share, done: Int32) -> Rows:
    return Rows(share.first._replace(row=share.first.row + done), share.rows - done)


@cute.jit
def store_packed(g: Constexpr, args: Any, alpha: Float32, share: Any, words: cute.Tensor) -> None:
    spacing = cluster_sum.spacing(g)
    step = cluster_sum.rows_in_flight(g) * spacing
    for done in cutlass.range(0, share.rows, step, unroll=1):
        sums, inputs = cluster_sum.gather(g, args, share, done), packed.widened(g.dtype, words)
        if cutlass.const_expr(fused.is_backward(g.epilogue)):
            packed.fetch(g.epilogue, args, rows_after(share, done + step), spacing, words)
        rows = rows_after(share, done)
        packed.finish(g.dtype, g.epilogue, args, alpha, inputs, sums, rows, spacing)


@cute.jit
def store_any(g: Constexpr, args: Any, alpha: Float32, share: Any, slot: Int32) -> None:
    """From the cluster's shared memory, or from scratch."""
    height, spacing = cluster_sum.rows_in_flight(g), cluster_sum.spacing(g)
    bias = fused.load_bias(g.dtype, g.epilogue, args, share.first)
    for done in cutlass.range(0, share.rows, height * spacing, unroll=1):
        sums = fused.zeros(4, height)
        if args.counters == 0:
            sums.store(cluster_sum.gather(g, args, share, done).load())
        else:
            first, copies = cluster_sum.deposits(g, args, share, slot)
            sums.store(cluster_sum.gather_deposits(g, share, first, copies, done).load())
        here, rows = rows_after(share, done)
        fused.finish(g.dtype, g.epilogue, args, alpha, bias, sums, here, spacing, rows)
