"""Hopper's MMA: each consumer warpgroup multiplies straight out of the `ring`."""

from collections.abc import Callable
from typing import Any

import cutlass
import cutlass.cute as cute
import cutlass.utils.hopper_helpers as hopper
from cutlass import Constexpr, Float32, Int32
from cutlass.cute.nvgpu import warpgroup

from ...spaces.tiled import Geometry
from ..tiled import ring, scheduler, skew
from ..tiled.persistent import Engine
from ..tiled.ring import ELEMENT, Slab, advance, full, release, stage_and_lap, staged
from . import fp8


def tiled_mma(g: Geometry) -> cute.TiledMma:
    """Warpgroup w of the team takes rows 64 * w of every 64 * team."""
    kind, (a, b) = ELEMENT[g.dtype], ring.major_modes(g)
    return hopper.make_trivial_tiled_mma(
        kind, kind, a, b, Float32, (g.team, 1, 1), tiler_mn=(64, g.b.rows)
    )


@cute.jit
def multiply(
    g: Constexpr, args: Any, member: Int32, slab: Slab, meanwhile: Constexpr, issued: Any = None
) -> Any:
    """The slab's product, as warpgroup `member` of the team holds it.

    Element `8 * j + i` of a thread, with `per_row = tile_n // 16` and `half = i // 2`, is at
        row     64 * (j // per_row * team + member) + 16 * warp + lane // 4 + 8 * (half % 2)
        column  16 * (j % per_row) + 8 * (half // 2) + 2 * (lane % 4) + i % 2
    Each warp calls `meanwhile(step)` once a step is on its way, and after the last it signals the
    barrier `issued`, if given.
    """
    mma = tiled_mma(g)
    mine = mma.get_slice(128 * (member & 3) if cutlass.const_expr(g.team > 1) else 0)
    a = mma.make_fragment_A(mine.partition_A(staged(g, g.a, 0, warpgroup)))
    b = mma.make_fragment_B(mine.partition_B(staged(g, g.b, g.stages * g.a.size_bytes, warpgroup)))
    acc = cute.make_rmem_tensor(mma.partition_shape_C((g.a.rows, g.b.rows)), Float32)

    stage, lap = stage_and_lap(g, slab.position)
    previous, span = stage, skew.span_of(g, args, slab.batch, slab.first_step)
    mma.set(warpgroup.Field.ACCUMULATE, False)
    for step in cutlass.range(slab.steps, unroll=1):
        cute.arch.mbarrier_wait(full(g, stage), lap)
        if cutlass.const_expr(g.cut is not None):  # noqa: SIM102
            if args.index != 0:  # A came by `cp.async`, and WGMMA reads as TMA writes
                cute.arch.fence_proxy("async.shared", space="cta")
        if cutlass.const_expr(g.skews):
            skew.clear_ends(g, span, step, ring.starts(g, stage))
        warpgroup.fence()
        for k in cutlass.range_constexpr(g.a.depth // 16):
            cute.gemm(mma, acc, a[None, None, k, stage], b[None, None, k, stage], acc)
            mma.set(warpgroup.Field.ACCUMULATE, True)
        warpgroup.commit_group()
        if cutlass.const_expr(g.overlap_steps):
            warpgroup.wait_group(1)
            if step > 0:
                release(g, previous)
            previous = stage
        else:
            warpgroup.wait_group(0)
            release(g, stage)
        meanwhile(step)
        stage, lap = advance(g, stage, lap)
    if cutlass.const_expr(issued is not None):  # noqa: SIM102
        if cute.arch.lane_idx() == 0:
            cute.arch.mbarrier_arrive(issued)
    if cutlass.const_expr(g.overlap_steps):
        warpgroup.wait_group(0)
        release(g, previous)
    return acc


def multiply_together(
    g: Geometry, args: Any, member: Int32, slab: Slab, meanwhile: Callable = lambda step: None
) -> Any:
    if g.scaled:
        return fp8.multiply(g, args, member, slab)
    return multiply(g, args, member, slab, meanwhile)


@cute.jit
def multiply_job(
    g: Constexpr,
    args: Any,
    team: Int32,
    in_team: Int32,
    slab: Slab,
    count: Int32,
    meanwhile: Constexpr,
) -> Any:
    if cutlass.const_expr(g.config.pingpong):
        # Job `count` follows job `count - 1` through the ring; job 0 passes at once.
        cute.arch.mbarrier_wait(scheduler.turn(g, team), (count - 1) >> 1 & 1)
        return multiply(g, args, Int32(0), slab, meanwhile, scheduler.turn(g, 1 - team))
    return multiply_together(g, args, in_team // 4, slab, meanwhile)


ENGINE = Engine(multiply_job)
