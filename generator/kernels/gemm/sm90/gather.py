"""Hopper's grouped GEMMs that always gather A: A[index] @ B, then an epilogue.

The consumers, the loader and the scheduler are those of `persistent`, with its barriers. The loader
asks TMA only for B. The other two warps of the producers copy A; see `row_copies`.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64
from cutlass.cute.nvgpu import warpgroup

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


@cute.jit
def multiply(
    g: Constexpr,
    args: PersistentGemmArgs,
    team: Int32,
    in_team: Int32,
    work_tile: WorkTile,
    count: Int32,
    meanwhile: Constexpr,
) -> Any:
    """As `wgmma.multiply_job`, with `ACQUIRE_COPIES`. No store here runs between k-tiles."""
    mma = wgmma.tiled_mma(g)
    mine = mma.get_slice(128 * (in_team // 4 & 3) if cutlass.const_expr(g.team > 1) else 0)
    a = mma.make_fragment_A(mine.partition_A(stages_of(g, "a")))
    b = mma.make_fragment_B(mine.partition_B(stages_of(g, "b")))
    acc = cute.make_rmem_tensor(mma.partition_shape_C((g.a.rows, g.b.rows)), Float32)

    stage, phase = pipeline.stage_and_phase(g, work_tile.position)
    previous = stage
    if cutlass.const_expr(g.config.pingpong):
        cute.arch.mbarrier_wait(jobs.turn(g, team), (count - 1) >> 1 & 1)
    mma.set(warpgroup.Field.ACCUMULATE, False)
    for k_tile in cutlass.range(work_tile.k_tiles, unroll=1):
        cute.arch.mbarrier_wait(pipeline.full(g, stage), phase)
        ptx.asm(ACQUIRE_COPIES)
        warpgroup.fence()
        for k in cutlass.range_constexpr(g.a.depth // 16):
            cute.gemm(mma, acc, a[None, None, k, stage], b[None, None, k, stage], acc)
            mma.set(warpgroup.Field.ACCUMULATE, True)
        warpgroup.commit_group()
        warpgroup.wait_group(1)
        if k_tile > 0:
            pipeline.release(g, previous)
        previous = stage
        stage, phase = pipeline.advance(g, stage, phase)
    if cutlass.const_expr(g.config.pingpong):  # noqa: SIM102
        if cute.arch.lane_idx() == 0:
            cute.arch.mbarrier_arrive(jobs.turn(g, 1 - team))
    warpgroup.wait_group(0)
    pipeline.release(g, previous)
    return acc


def stages_of(g: Geometry, operand: str) -> cute.Tensor:
    tile, offset = (g.a, 0) if operand == "a" else (g.b, g.stages * g.a.size_bytes)
    return pipeline.staged(g, tile, offset, warpgroup)


ENGINE = persistent.Engine(multiply)
