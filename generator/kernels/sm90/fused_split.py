"""`split` with a fused epilogue, which runs on the whole sum; `common.fused` has the formulas."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, GridConstant, Int32
from cutlass.experimental.cuda import TensorMap

from ..common import fused, output, ptx
from . import cluster_sum, ring, split


@cute.kernel
def kernel(
    up: GridConstant[TensorMap],
    a: GridConstant[TensorMap],
    b: GridConstant[TensorMap],
    args: Any,
    g: Constexpr,
) -> None:
    ptx.keep(up, *args)
    split.run(g, (a, b, up), args, consume)


@cute.jit
def consume(g: Constexpr, args: Any, slab: ring.Slab, tile: Int32, group: Int32) -> None:
    warp, rank = ptx.warp_index(), cute.arch.block_idx_in_cluster()
    share, spacing = split.share_of(g, args, slab, group, rank), cluster_sum.spacing(g)
    cute.arch.griddepcontrol_wait()
    alpha = output.load_scales(args).alpha
    bias = fused.load_bias(g.dtype, g.epilogue, args, share.first)
    if (args.c != 0) & (cute.arch.thread_idx()[0] % (g.out_tile[1] // 4) == 0):
        for down in cutlass.range(0, share.rows, spacing, unroll=1):
            at = share.first._replace(row=share.first.row + down)
            fused.prefetch_c(g.epilogue, args, at, g.out_tile[1])
    split.multiply_and_publish(g, args, slab, warp)

    slot, finished = tile * g.multicast + rank % g.multicast, Boolean(True)
    if args.counters != 0:
        finished = split.meet_in_scratch(g, args, share, tile, group, slot, rank, warp)
    if finished:
        height = cluster_sum.rows_in_flight(g)
        for done in cutlass.range(0, share.rows, height * spacing, unroll=1):
            sums = fused.zeros(4, height)
            if args.counters == 0:
                sums.store(cluster_sum.gather(g, args, share, done).load())
            else:
                first, copies = cluster_sum.deposits(g, args, share, slot)
                sums.store(cluster_sum.gather_deposits(g, share, first, copies, done).load())
            here, rows = share.first._replace(row=share.first.row + done), share.rows - done
            fused.finish(g.dtype, g.epilogue, args, alpha, bias, sums, here, spacing, rows)
    if args.counters == 0:
        split.finish_reading(args)
