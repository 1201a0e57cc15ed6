"""Hopper's grouped GEMMs that always gather A: A[index] @ B, then an epilogue.

The consumers, the loader and the scheduler are those of `persistent`, with its barriers. The loader
asks TMA only for B. The other two warps of the producers copy A; see `row_copies`.
"""

import functools
from typing import Any

import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64

from ....spaces.gemm_args import PersistentGemmArgs
from ....spaces.tiled import Geometry
from ...common import ptx
from .. import persistent
from ..epilogue import grouped_store, swapped_store, tile_store
from ..mainloop import pipeline, row_copies
from ..mainloop.pipeline import Map, WorkTile
from ..scheduler import jobs
from . import wgmma

ACQUIRE_COPIES = "fence.proxy.async::generic.acquire.sync_restrict::shared::cluster.cluster;"
"""WGMMA reads through the async proxy what `cp.async` wrote. The two-way proxy fence would also
wait for the warp's own stores, in every k-tile."""


@cute.kernel
def fused_kernel(up: Map, a: Map, b: Map, args: PersistentGemmArgs, g: Constexpr) -> None:
    ptx.keep(up, *args)
    run(g, (a, b, up), (), args, grouped_store.hooks(g))


@cute.kernel
def plain_kernel(
    d: Map, d_edge: Map, a: Map, b: Map, args: PersistentGemmArgs, g: Constexpr
) -> None:
    ptx.keep(d, d_edge, *args)
    run(g, (a, b), (d, d_edge), args, tile_store.HOOKS)


@cute.kernel
def transposing_kernel(
    d: Map, d_edge: Map, a: Map, b: Map, args: PersistentGemmArgs, g: Constexpr
) -> None:
    """The epilogue's arguments describe the transposed result."""
    ptx.keep(d, d_edge, *args)
    run(g, (a, b), (d, d_edge), args, swapped_store.HOOKS)


@cute.jit
def run(
    g: Constexpr, operands: Any, targets: Any, args: PersistentGemmArgs, hooks: Constexpr
) -> None:
    warp, loader = ptx.warp_index(), 4 * g.consumers
    if warp == loader:
        pipeline.initialise(g, operands, 32 * g.gather_warps)
        jobs.initialise(g, g.gather_warps)
        cute.arch.mbarrier_init_fence()
    pipeline.synchronise(g)

    if warp >= loader:
        cute.arch.setmaxregister_decrease(g.registers[1])
        if warp == loader:
            persistent.load(g, operands, without_a(args), ENGINE.load)
        elif warp >= loader + 2:
            row_copies.run(g, args, loader + 3 - warp)
        elif cute.arch.block_idx_in_cluster() == 0:
            jobs.run(g, args, jobs.no_job(), ENGINE.steal)
    else:
        cute.arch.setmaxregister_increase(g.registers[0])
        persistent.consume(g, targets, args, ENGINE, hooks, warp)


def without_a(args: PersistentGemmArgs) -> PersistentGemmArgs:
    """The loader leaves A alone if there is an index."""
    return args._replace(index=Int64(1))


def multiply(
    g: Geometry,
    args: PersistentGemmArgs,
    team: Int32,
    in_team: Int32,
    work_tile: WorkTile,
    count: Int32,
    meanwhile: Any,
) -> cute.Tensor:
    """As `wgmma.multiply_job`, with `ACQUIRE_COPIES`. No store here runs between k-tiles."""
    hooks = wgmma.LoopHooks(before_each=acquire_copies)
    if g.config.pingpong:
        hooks = hooks._replace(
            before_first=functools.partial(wgmma.await_turn, g, team, count),
            after_last=functools.partial(pass_turn, g, team),
        )
    return wgmma.multiply(g, args, in_team // 4, work_tile, hooks)


def acquire_copies() -> None:
    ptx.asm(ACQUIRE_COPIES)


@cute.jit
def pass_turn(g: Constexpr, team: Int32) -> None:
    if cute.arch.lane_idx() == 0:
        cute.arch.mbarrier_arrive(jobs.turn(g, 1 - team))


ENGINE = persistent.Engine(multiply)
