"""Hopper's split GEMM: out = alpha * A @ B + bias + beta * C, for shapes with few tiles.

Each block multiplies one tile over one part of K; `tiled.split` adds the parts up.

    consumers   one to three warpgroups multiply, then sum and store.
    loader      the last warp fills the ring (see `ring` for its barriers).

With `swap_ab` the weight fills the MMA's 64 rows and a few tokens are its narrow side.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32

from ...spaces.tiled import Geometry
from ..common import ptx
from ..tiled import cluster_sum, ring, split
from . import wgmma


@cute.jit
def run(g: Constexpr, operands: Any, args: Any, consume: Constexpr) -> None:
    warp, rank = ptx.warp_index(), cute.arch.block_idx_in_cluster()
    loader = 4 * g.consumers
    if warp == 1:
        ring.initialise(g, operands)
        cute.arch.mbarrier_init_fence()
    work = split.find_work(g, args, rank)
    slab = work.slab
    ring.synchronise(g)

    if warp == loader:
        ring.load(g, operands, args, slab, cutlass.max(slab.steps - 1 - args.lead_steps, 0))
        cute.arch.sync_warp()
        if args.cluster_k > 1:
            split.meet_cluster()
        split.finish_reading(args)
        ring.drain(g, slab.steps % (2 * g.stages))
    else:
        if warp == 0:
            ring.prefetch(g, operands, args, slab)
        consume(g, operands, args, work, multiply)
    split.leave(args)


def multiply(g: Geometry, operands: Any, args: Any, slab: ring.Slab, warp: Int32) -> None:
    acc = wgmma.multiply_together(g, args, warp // 4, slab)
    # The sum takes the ring's place, so every warp must have finished with that.
    split.meet_consumers(g)
    lane = cute.arch.lane_idx()
    row, col = 16 * warp + lane // 4, 2 * (lane % 4)
    corners = [(0, right) for right in range(0, g.b.rows, 8)]
    cluster_sum.stage(g, acc, cluster_sum.interleaved(g.a, row), col * (1 + g.b.halves), corners)
