"""out = x @ cat(weights).T + bias + C on 4-bit weights, and a gated activation of that.

A block multiplies some rows of the weights by some tokens, over one part of K. The blocks of a
cluster hold the parts of one tile. In groups, the tokens are all of one expert.

    consumers   one to four warpgroups decode and multiply (`product`), then sum and store.
    loader      the next warp fills the pipeline (`loads`). The rest of its warpgroup exists only
                where it has registers to give to the consumers.

    barrier     waited on by    signalled by
    full[s]     the consumers   the loader, and TMA's bytes
    empty[s]    the loader      each consumer warp, once its WGMMAs on stage s have ended

The consumers then meet, as their sums overwrite the pipeline. Two barriers span the cluster: the
sums are in shared memory; they have all been read.
"""

import functools
from typing import Any

import cutlass.cute as cute
from cutlass import Constexpr, Float32

from ...spaces.w4 import LOADER_REGISTERS, W4Args, W4Geometry
from ..common import ptx, target
from ..common.flow import either, when
from ..gemm.mainloop.pipeline import Map
from ..gemm.split import meet_cluster
from . import loads, scales
from .epilogue import Epilogue, stage_sums
from .formats import QUICKER, READERS
from .product import multiply, slices_of
from .tiles import Work, find_work, stage_at


@cute.kernel
def kernel(x: Map, weight0: Map, weight1: Map, weight2: Map, args: W4Args, g: Constexpr) -> None:
    run(g, x, (weight0, weight1, weight2), args)


def run(g: W4Geometry, x_map: Any, maps: Any, args: W4Args) -> None:
    warp = ptx.warp_index()
    with when(warp == 1), cute.arch.elect_one():
        for stage in (stage_at(g, i) for i in range(g.stages)):
            cute.arch.mbarrier_init(stage.full, 1)
            cute.arch.mbarrier_init(stage.empty, 4 * g.consumers)
        cute.arch.mbarrier_init_fence()
    cute.arch.sync_warp()
    work = find_work(g, args)
    cute.arch.sync_threads()

    def load() -> None:
        if g.registers:
            cute.arch.setmaxregister_decrease(LOADER_REGISTERS)
        with when(warp == 4 * g.consumers):
            loads.load(g, x_map, maps, args, work)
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
    if not g.grouped:
        with when(ptx.warp_index() == 0):
            loads.prefetch(g, maps, args, work)
    slices, reader = slices_of(g, args, work), READERS[g.format](args, g.dtype)
    for x in slices:
        scales.prefetch(g, args, work, reader, x.scale_rows)
    cute.arch.sync_warp()
    target.wait_for_previous()
    early = Epilogue(g, args, work) if g.has_spare_registers else None
    run_with = functools.partial(multiply, g, args, work, slices)
    if kind := QUICKER.get((g.format, g.dtype)):
        quicker = kind(args)
        (gain,) = either(
            quicker.applies, lambda: run_with(quicker), lambda: run_with(reader), [Float32]
        )
    else:
        (gain,) = run_with(reader)
    meet()
    stage_sums(g, slices)
    epilogue = early or Epilogue(g, args, work)
    either(args.parts > 1, meet_cluster, meet)
    epilogue.finish(gain)
    cute.arch.sync_warp()
    with when(args.parts > 1):
        leave_cluster()


def leave_cluster() -> None:
    """No block may leave while another can still read its sums."""
    cute.arch.cluster_arrive_relaxed()
    cute.arch.cluster_wait()
