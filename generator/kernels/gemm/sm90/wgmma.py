"""Hopper's MMA: each consumer warpgroup multiplies straight out of the `pipeline`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
import cutlass.utils.hopper_helpers as hopper
from cutlass import Constexpr, Float32, Int32
from cutlass.cute.nvgpu import warpgroup

from ....spaces.gemm_args import TiledArgs
from ....spaces.tiled import Geometry
from ..mainloop import pipeline, skew
from ..mainloop.pipeline import ELEMENT, WorkTile, advance, full, release, stage_and_phase, staged
from ..persistent import Engine
from ..scheduler import jobs


def tiled_mma(g: Geometry) -> cute.TiledMma:
    """Warpgroup w of the team takes rows 64 * w of every 64 * team."""
    kind, (a, b) = ELEMENT[g.dtype], pipeline.major_modes(g)
    return hopper.make_trivial_tiled_mma(
        kind, kind, a, b, Float32, (g.team, 1, 1), tiler_mn=(64, g.b.rows)
    )


def nothing(*_: Any) -> None:
    pass


class LoopHooks(NamedTuple):
    """What else each warp does in the main loop."""

    before_first: Callable[[], None] = nothing
    before_each: Callable[[], None] = nothing
    """Once a stage is full, and before it is read."""
    after_each: Callable[[Int32], None] = nothing
    """Once that k-tile is issued."""
    after_last: Callable[[], Any] = nothing
    """Before the wait for the last WGMMAs."""


@cute.jit
def run_k_tiles(
    g: Constexpr, work_tile: WorkTile, issue: Constexpr, carried: Any, hooks: Constexpr
) -> Any:
    """The main loop: await each of the work tile's stages, multiply, and release it.

    `issue(carried, stage, k_tile)` commits a k-tile's WGMMAs as one group, and returns what the
    next call is given as `carried`. The result is that of `after_last`.
    """
    before_each, after_each = hooks.before_each, hooks.after_each
    stage, phase = stage_and_phase(g, work_tile.position)
    previous = stage
    hooks.before_first()
    for k_tile in cutlass.range(work_tile.k_tiles, unroll=1):
        cute.arch.mbarrier_wait(full(g, stage), phase)
        before_each()
        following = issue(carried, stage, k_tile)
        if cutlass.const_expr(g.overlap_k_tiles):
            warpgroup.wait_group(1)
            if k_tile > 0:
                release(g, previous)
            previous = stage
        else:
            warpgroup.wait_group(0)
            release(g, stage)
        after_each(k_tile)
        stage, phase = advance(g, stage, phase)
        carried = following
    result = hooks.after_last()
    if cutlass.const_expr(g.overlap_k_tiles):
        warpgroup.wait_group(0)
        release(g, previous)
    return result


def multiply(
    g: Geometry, args: TiledArgs, member: Int32, work_tile: WorkTile, hooks: LoopHooks
) -> cute.Tensor:
    """The work tile's product, as warpgroup `member` of the team holds it.

    Element `8 * j + i` of a thread, with `per_row = tile_n // 16` and `half = i // 2`, is at
        row     64 * (j // per_row * team + member) + 16 * warp + lane // 4 + 8 * (half % 2)
        column  16 * (j % per_row) + 8 * (half // 2) + 2 * (lane % 4) + i % 2
    """
    mma = tiled_mma(g)
    mine = mma.get_slice(128 * (member & 3) if g.team > 1 else 0)
    a = mma.make_fragment_A(mine.partition_A(staged(g, g.a, 0, warpgroup)))
    b = mma.make_fragment_B(mine.partition_B(staged(g, g.b, g.stages * g.a.size_bytes, warpgroup)))
    acc = cute.make_rmem_tensor(mma.partition_shape_C((g.a.rows, g.b.rows)), Float32)
    span = skew.span_of(g, args, work_tile.batch, work_tile.first_k_tile)

    def issue(mma: cute.TiledMma, stage: Int32, k_tile: Int32) -> cute.TiledMma:
        if g.skews:
            skew.clear_ends(g, span, k_tile, pipeline.starts(g, stage))
        warpgroup.fence()
        for k in range(g.a.depth // 16):
            cute.gemm(mma, acc, a[None, None, k, stage], b[None, None, k, stage], acc)
            mma.set(warpgroup.Field.ACCUMULATE, True)
        warpgroup.commit_group()
        return mma

    mma.set(warpgroup.Field.ACCUMULATE, False)
    run_k_tiles(g, work_tile, issue, mma, hooks)
    return acc


@cute.jit
def acquire_if_gathered(g: Constexpr, args: TiledArgs) -> None:
    if cutlass.const_expr(g.varlen is not None):  # noqa: SIM102
        if args.index != 0:  # A came by `cp.async`, and WGMMA reads as TMA writes
            cute.arch.fence_proxy("async.shared", space="cta")


def await_turn(g: Geometry, team: Int32, count: Int32) -> None:
    """In ping-pong, job `count` follows job `count - 1` through the pipeline. Job 0 passes."""
    cute.arch.mbarrier_wait(jobs.turn(g, team), (count - 1) >> 1 & 1)


@cute.jit
def signal(barrier: Any) -> None:
    if cute.arch.lane_idx() == 0:
        cute.arch.mbarrier_arrive(barrier)


def multiply_job(
    g: Geometry,
    args: TiledArgs,
    team: Int32,
    in_team: Int32,
    work_tile: WorkTile,
    count: Int32,
    meanwhile: Callable[[Int32], None],
) -> cute.Tensor:
    acquire = functools.partial(acquire_if_gathered, g, args)
    hooks = LoopHooks(before_each=acquire, after_each=meanwhile)
    if not g.config.pingpong:
        return multiply(g, args, in_team // 4, work_tile, hooks)
    await_turn(g, team, count)
    hooks = hooks._replace(after_last=functools.partial(signal, jobs.turn(g, 1 - team)))
    return multiply(g, args, Int32(0), work_tile, hooks)


ENGINE = Engine(multiply_job)
