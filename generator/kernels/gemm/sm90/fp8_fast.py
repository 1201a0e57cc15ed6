"""FP8 with fast accumulation: an epilogue of (A @ B) * scale_a * scale_b, scaled by row and column.

All of K is summed in the tensor cores' own accumulator, so the main loop, the warp roles and the
barriers are those of a 16-bit `persistent` kernel. Each consumer thread loads its scales from
global memory while its last WGMMAs run.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
import cutlass.utils.hopper_helpers as hopper
from cutlass import Boolean, Constexpr, Float8E4M3FN, Float8E5M2, Float32, Int32
from cutlass.cute.nvgpu import warpgroup

from ....spaces.gemm_args import PersistentGemmArgs
from ....spaces.joined import GatedGemmArgs
from ....spaces.tiled import Geometry, OperandTile
from ...common import ptx
from .. import persistent
from ..epilogue import gated_store, late_store
from ..mainloop import pipeline, scale_places
from ..mainloop.pipeline import Map, WorkTile
from . import plain

ELEMENT = {"e4m3": Float8E4M3FN, "e5m2": Float8E5M2}
SLICES = 4
"""The WGMMAs of a k-tile."""


def staged(g: Geometry, tile: OperandTile, offset: int, kind: Any) -> cute.Tensor:
    """As `pipeline.staged`, in FP8 elements."""
    atom = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind.K_SW128, kind)
    layout = cute.tile_to_shape(atom, (tile.rows, 2 * tile.depth, g.stages), (0, 1, 2))
    start = cute.arch.get_dyn_smem(kind, alignment=1024) + offset
    return cute.make_tensor(cute.recast_ptr(start, layout.inner, kind), layout.outer)


def load_scales(g: Geometry, args: PersistentGemmArgs, work_tile: WorkTile) -> list[Float32]:
    """Those of the thread's two rows, and then of the columns `lane`, `lane` + 32, ..."""
    lane = cute.arch.lane_idx()
    row, rows = 16 * ptx.warp_index() + (lane >> 2), scale_places.of_a(args, work_tile)
    addresses = [rows.address(row + x) for x in (0, 8)]
    for half in scale_places.of_halves(g, args, work_tile):
        addresses += [half.address(lane + x) for x in range(0, g.b.rows // 2, 32)]
    return [ptx.load("ld.global.f32", x, Float32)[0] for x in addresses]


def issue(g: Geometry, types: int, acc: Any, member: Int32, stage: Int32, adds: Boolean) -> None:
    """A k-tile's WGMMAs, for a place in the form's `type_pairs`."""
    a_kind, b_kind = (ELEMENT[x] for x in g.form.type_pairs[types])
    mma = hopper.make_trivial_tiled_mma(
        a_kind, b_kind, *pipeline.major_modes(g), Float32, (g.team, 1, 1), tiler_mn=(64, g.b.rows)
    )
    mine = mma.get_slice(128 * (member & 3))
    a = mma.make_fragment_A(mine.partition_A(staged(g, g.a, 0, a_kind)))
    b = mma.make_fragment_B(mine.partition_B(staged(g, g.b, g.stages * g.a.size_bytes, b_kind)))
    sums = cute.make_tensor(acc.iterator, mma.partition_shape_C((g.a.rows, g.b.rows)))
    warpgroup.fence()
    for k in range(SLICES):
        mma.set(warpgroup.Field.ACCUMULATE, True if k else adds)
        cute.gemm(mma, sums, a[None, None, k, stage], b[None, None, k, stage], sums)
    warpgroup.commit_group()


def apply_scales(g: Geometry, acc: cute.Tensor, scales: list[Float32]) -> None:
    first = 2 * (cute.arch.lane_idx() % 4)
    for col in range(0, g.b.rows, 8):
        for odd in (0, 1):
            column = cute.arch.shuffle_sync(scales[2 + col // 32], first + (col % 32 + odd))
            for lower in (0, 1):
                acc[col // 2 + 2 * lower + odd] *= scales[lower] * column


@cute.jit
def multiply(
    g: Constexpr,
    args: PersistentGemmArgs,
    team: Int32,
    in_team: Int32,
    work_tile: WorkTile,
    count: Int32,
    meanwhile: Constexpr,
) -> cute.Tensor:
    """As `wgmma.multiply`."""
    acc, member = cute.make_rmem_tensor(g.accumulators, Float32), in_team // 4
    stage, phase = pipeline.stage_and_phase(g, work_tile.position)
    previous = stage
    for k_tile in cutlass.range(work_tile.k_tiles, unroll=1):
        cute.arch.mbarrier_wait(pipeline.full(g, stage), phase)
        if args.types == 0:
            issue(g, 0, acc, member, stage, k_tile > 0)
        elif args.types == 1:
            issue(g, 1, acc, member, stage, k_tile > 0)
        else:
            issue(g, 2, acc, member, stage, k_tile > 0)
        warpgroup.wait_group(1)
        if k_tile > 0:
            pipeline.release(g, previous)
        meanwhile(k_tile)
        previous = stage
        stage, phase = pipeline.advance(g, stage, phase)
    scales = load_scales(g, args, work_tile)
    warpgroup.wait_group(0)
    pipeline.release(g, previous)
    apply_scales(g, acc, scales)
    return acc


ENGINE = persistent.Engine(multiply)


@cute.kernel
def plain_kernel(
    d: Map, d_edge: Map, a: Map, b: Map, args: PersistentGemmArgs, g: Constexpr
) -> None:
    plain.run_persistent(g, (a, b), d, d_edge, args, ENGINE)


@cute.kernel
def gated_kernel(
    preact: Map, postact: Map, up: Map, a: Map, b: Map, args: GatedGemmArgs, g: Constexpr
) -> None:
    ptx.keep(preact, postact, up, *args)
    targets = gated_store.Targets(preact, postact, late_store.nothing_held(g))
    persistent.run(g, (a, b, up), targets, args, ENGINE, gated_store.HOOKS)
