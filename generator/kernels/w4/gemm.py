"""out = x @ cat(weights).T + bias + C on 4-bit weights, and a gated activation of that.

A block multiplies some rows of the weights by some tokens, over one part of K. The blocks of a
cluster hold the parts of one tile. In groups, the tokens are all of one expert.

    consumers   one to four warpgroups decode and multiply (`product`), then sum and store.
    loaders     the warps of the last warpgroup fill the pipeline (`loads`).

    barrier     waited on by    signalled by
    full[s]     the consumers   its loader: with TMA's bytes, and again after storing the scales
    empty[s]    its next loader each consumer warp, once its WGMMAs on stage s have ended

The consumers then meet, as their sums overwrite the pipeline. Two barriers span the cluster: the
sums are in shared memory; they have all been read.
"""

from typing import Any

import cutlass.cute as cute
from cutlass import Constexpr

from ...spaces.w4 import LOADER_REGISTERS, W4Args, W4Geometry
from ..common import ptx, target
from ..common.flow import either, when
from ..gemm.mainloop.pipeline import Map
from ..gemm.split import meet_cluster
from . import loads
from .epilogue import Epilogue, stage_sums
from .product import multiply
from .tiles import Work, find_work, stage_at


@cute.kernel
def kernel(x: Map, weight0: Map, weight1: Map, weight2: Map, args: W4Args, g: Constexpr) -> None:
    run(g, x, (weight0, weight1, weight2), args)


def run(g: W4Geometry, x_map: Any, maps: Any, args: W4Args) -> None:
    warp = ptx.warp_index()
    with when(warp == 1), cute.arch.elect_one():
        for stage in (stage_at(g, i) for i in range(g.stages)):
            cute.arch.mbarrier_init(stage.full, 2)
            cute.arch.mbarrier_init(stage.empty, 4 * g.consumers)
        cute.arch.mbarrier_init_fence()
    cute.arch.sync_warp()
    work = find_work(g, args)
    cute.arch.sync_threads()

    def load() -> None:
        if g.registers:
            cute.arch.setmaxregister_decrease(LOADER_REGISTERS)
        loads.load(g, x_map, maps, args, work, warp - 4 * g.consumers)
        cute.arch.sync_warp()
        with when(args.parts > 1):
            meet_cluster()
            leave_cluster()

    either(warp < 4 * g.consumers, lambda: consume(g, maps, args, work), load)


def consume(g: W4Geometry, maps: Any, args: W4Args, work: Work) -> None:
    def meet() -> None:
        cute.arch.barrier(barrier_id=1, number_of_threads=128 * g.consumers)

    if g.registers:
        cute.arch.setmaxregister_increase(g.registers)
    loads.prefetch(g, maps, args, work)
    cute.arch.sync_warp()
    target.wait_for_previous()
    slices = multiply(g, args, work)
    meet()
    stage_sums(g, slices)
    epilogue = Epilogue(g, args, work)
    either(args.parts > 1, meet_cluster, meet)
    epilogue.finish()
    cute.arch.sync_warp()
    with when(args.parts > 1):
        leave_cluster()


def leave_cluster() -> None:
    """No block may leave while another can still read its sums."""
    cute.arch.cluster_arrive_relaxed()
    cute.arch.cluster_wait()
