"""FP8 with fast accumulation: an epilogue of (A @ B) * scale_a * scale_b, scaled by row and column.

All of K is summed in the tensor cores' own accumulator, so the main loop, the warp roles and the
barriers are those of a 16-bit `persistent` kernel. Each consumer thread loads its rows' scales and
two columns' before it multiplies. While its last WGMMAs run, a warpgroup puts the columns' in
shared memory, between two meetings at a named barrier of its own.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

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
from ..scheduler import jobs
from . import plain, wgmma

ELEMENT = {"e4m3": Float8E4M3FN, "e5m2": Float8E5M2}
SLICES = 4
"""The WGMMAs of a k-tile."""
FIRST_BARRIER = pipeline.RELEASE_BARRIER + 1


def staged(g: Geometry, tile: OperandTile, offset: int, kind: Any) -> cute.Tensor:
    """As `pipeline.staged`, in FP8 elements."""
    atom = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind.K_SW128, kind)
    layout = cute.tile_to_shape(atom, (tile.rows, 2 * tile.depth, g.stages), (0, 1, 2))
    start = cute.arch.get_dyn_smem(kind, alignment=1024) + offset
    return cute.make_tensor(cute.recast_ptr(start, layout.inner, kind), layout.outer)


class Scales(NamedTuple):
    rows: list[Float32]
    """Of the thread's two rows in each band."""
    columns: list[Float32]
    """In each half of the tile, of the column with the thread's number in its warpgroup."""


def load_scales(
    g: Geometry, args: PersistentGemmArgs, in_team: Int32, work_tile: WorkTile
) -> Scales:
    def load(rows: scale_places.Rows, down: Int32) -> Float32:
        return ptx.load("ld.global.f32", rows.address(down), Float32)[0]

    row, thread = 16 * in_team + (cute.arch.lane_idx() >> 2), cute.arch.thread_idx()[0]
    downs = [top + x for top in range(0, g.a.rows, 64 * g.team) for x in (0, 8)]
    rows = [load(scale_places.of_a(args, work_tile), row + x) for x in downs]
    return Scales(rows, [load(x, thread & 127) for x in scale_places.of_halves(g, args, work_tile)])


def columns_start(g: Geometry) -> Int32:
    return ptx.shared_base() + g.scales_offset + 4 * g.b.rows * (ptx.warp_index() >> 2)


def share_columns(g: Geometry, scales: Scales) -> None:
    """Of each 16 columns, the four that a thread's sums are in come to lie side by side."""
    column, width = cute.arch.thread_idx()[0] & 127, g.b.rows // 2
    first = columns_start(g) + 4 * (column & ~14 | (column & 6) << 1 | (column & 8) >> 2)
    barrier = FIRST_BARRIER + (ptx.warp_index() >> 2)
    cute.arch.barrier(barrier_id=barrier, number_of_threads=128)
    for half, scale in enumerate(scales.columns):
        ptx.store("st.shared.f32", first + 4 * width * half, [scale], column < width)
    cute.arch.barrier(barrier_id=barrier, number_of_threads=128)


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


def apply_scales(g: Geometry, acc: cute.Tensor, scales: Scales) -> None:
    first = columns_start(g) + 16 * (cute.arch.lane_idx() & 3)
    for col in range(0, g.b.rows, 16):
        four = ptx.load("ld.shared.f32", first + 4 * col, Float32, 4)
        for band, i in itertools.product(range(len(scales.rows) // 2), range(8)):
            row, column = scales.rows[2 * band + i // 2 % 2], four[i // 4 * 2 + i % 2]
            acc[(band * g.b.rows + col) // 2 + i] *= row * column


@cute.jit
def issue_any(
    g: Constexpr, types: Int32, member: Int32, acc: cute.Tensor, stage: Int32, k_tile: Int32
) -> cute.Tensor:
    if types == 0:
        issue(g, 0, acc, member, stage, k_tile > 0)
    elif types == 1:
        issue(g, 1, acc, member, stage, k_tile > 0)
    else:
        issue(g, 2, acc, member, stage, k_tile > 0)
    return acc


def multiply(
    g: Geometry,
    args: PersistentGemmArgs,
    team: Int32,
    in_team: Int32,
    work_tile: WorkTile,
    count: Int32,
    meanwhile: Callable[[Int32], None],
) -> cute.Tensor:
    """As `wgmma.multiply_job`."""
    acc, member = cute.make_rmem_tensor(g.accumulators, Float32), in_team // 4
    scales = load_scales(g, args, in_team, work_tile)

    def after_last() -> None:
        if g.config.pingpong:
            wgmma.signal(jobs.turn(g, 1 - team))
        share_columns(g, scales)

    if g.config.pingpong:
        wgmma.await_turn(g, team, count)
    hooks = wgmma.LoopHooks(after_each=meanwhile, after_last=after_last)
    wgmma.run_k_tiles(g, work_tile, functools.partial(issue_any, g, args.types, member), acc, hooks)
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
