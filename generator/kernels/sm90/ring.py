"""The ring of operand tiles in shared memory: one warp fills it by TMA, WGMMA empties it.

    barrier    waited on by   signalled by
    full[s]    consumers      the loader's arrival, and the bytes of stage s from every sharer
    empty[s]   the loader     each consumer warp on that tile, in every block of the multicast

A position in the ring counts from 0 to 2 * stages: the stage, and the parity of the lap.

`operands` are the tensor maps of the MMA's two operands. A gated kernel has a third: the first half
of its weight's tile comes from the gate's map, and the second from this one.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
import cutlass.utils.hopper_helpers as hopper
from cutlass import BFloat16, Constexpr, Float16, Float32, Int32
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.experimental import primitives as prims

from ...spaces.sm90 import MAX_STAGES, Geometry, OperandTile
from ..common import ptx
from ..common.raster import choose

ELEMENT = {"bf16": BFloat16, "fp16": Float16}
RING_BARRIER_BYTES = 16 * MAX_STAGES


class Slab(NamedTuple):
    """What one block multiplies in one go: a tile of the output, over a range of K."""

    batch: Int32
    a_row: Int32
    b_row: Int32
    first_step: Int32
    steps: Int32
    position: Int32
    """Where in the ring its first K tile goes."""


def full(g: Geometry, stage: Any) -> cute.Pointer:
    return ptx.shared(ptx.shared_base() + g.barriers_offset + 8 * stage)


def empty(g: Geometry, stage: Any) -> cute.Pointer:
    return full(g, stage + MAX_STAGES)


def stage_and_lap(g: Geometry, position: Int32) -> tuple[Int32, Int32]:
    lap = Int32(position >= g.stages)
    return position - lap * g.stages, lap


def advance(g: Geometry, stage: Int32, lap: Int32) -> tuple[Int32, Int32]:
    wraps = stage == g.stages - 1
    return choose(wraps, 0, stage + 1), choose(wraps, lap ^ 1, lap)


@cute.jit
def initialise(g: Constexpr, operands: Any) -> None:
    """Run by one warp, before the barrier that starts the block."""
    with cute.arch.elect_one():
        for i in cutlass.range_constexpr(2 + g.a.halves + g.b.halves):
            prims.prefetch_tensormap(pointers(operands[i : i + 1])[0])
        for stage in cutlass.range_constexpr(g.stages):
            cute.arch.mbarrier_init(full(g, stage), 1)
            cute.arch.mbarrier_init(empty(g, stage), 4 * g.team * g.multicast)


def synchronise(g: Geometry) -> None:
    """A barrier over the blocks that signal each other's rings. It orders no data across them."""
    cute.arch.sync_warp()
    if g.multicast > 1:
        cute.arch.cluster_arrive_relaxed()
        cute.arch.cluster_wait()
    else:
        cute.arch.sync_threads()


def boxes(tile: OperandTile, sources: list, row: Int32, k: Int32, share: Any) -> list:
    """(map, offset in the stage, TMA coordinates) of each box that this block loads.

    `sources` are the operand's map and batch entry, then those of the up weight.
    """
    width, height = tile.box
    inner, outer = (k, row) if tile.k_major else (row, k)
    slices = [(share, *sources[0])]
    if tile.halves and tile.sharers == 1:
        slices = [(half, *source) for half, source in enumerate(sources)]
    elif tile.halves:
        (gate, gate_batch), (up, up_batch) = sources
        source = ptx.choose_pointer(share == 0, gate, up)
        slices = [(share, source, choose(share == 0, gate_batch, up_batch))]
    return [
        (
            source,
            2 * width * height * (panel * tile.slices + i),
            [inner + panel * width, outer >> 1 if tile.halves else outer + i * height, batch],
        )
        for panel in range(tile.panels)
        for i, source, batch in slices
    ]


def copies(g: Geometry, maps: tuple, args: Any, slab: Slab, stage: Any, step: Int32) -> tuple:
    """For each operand: (map, destination, coordinates, multicast mask, L2 hint) of its boxes."""
    rows, cols = g.config.cluster_m, g.config.cluster_n
    rank = cute.arch.block_idx_in_cluster() if g.multicast > 1 else 0
    row, col = rank % rows, rank // rows % cols
    same_row = sum(1 << (rows * i) for i in range(cols)) << (rank - rows * col)
    same_col = (2**rows - 1) << (rank - row)
    k = (slab.first_step + step) * g.a.depth
    a_start = ptx.shared_base() + stage * g.a.size_bytes
    b_start = ptx.shared_base() + g.stages * g.a.size_bytes + stage * g.b.size_bytes
    up = [(x, slab.batch * args.up_batched) for x in maps[2:]]
    return [
        (x, a_start + offset, at, same_row if cols > 1 else None, args.a_hint)
        for x, offset, at in boxes(
            g.a, [(maps[0], slab.batch * args.a_batched), *up], slab.a_row, k, col
        )
    ], [
        (x, b_start + offset, at, same_col if rows > 1 else None, args.b_hint)
        for x, offset, at in boxes(
            g.b, [(maps[1], slab.batch * args.b_batched), *up], slab.b_row, k, row
        )
    ]


def pointers(maps: tuple) -> tuple:
    return tuple(x.get_ptr() for x in maps)


def issue_prefetches(planned: list) -> None:
    for source, _, at, _, _ in planned:
        prims.cp_async_bulk_tensor_prefetch(source, at, [])


def issue_loads(planned: list, barrier: cute.Pointer) -> None:
    for source, start, at, mask, hint in planned:
        prims.cp_async_bulk_tensor_shared_cluster_global(
            ptx.shared(start).llvm_ptr, source, at, barrier.llvm_ptr, [],
            multicast_mask=mask, l2_cache_hint=hint,
        )  # fmt: skip


@cute.jit
def prefetch(g: Constexpr, operands: Any, args: Any, slab: Slab) -> None:
    """Draw a slab's first tiles into the L2. Unlike a load, this is safe before the PDL wait."""
    maps, end = pointers(operands), cutlass.min(args.prefetch_steps, slab.steps)
    # TMA takes as long over a prefetch as over a load, so the readers of a tile take turns.
    row = slab.a_row // (g.a.rows * g.config.cluster_m)
    col = slab.b_row // (g.b.rows * g.config.cluster_n)
    for step in cutlass.range(col, end, args.a_readers, unroll=1):
        with cute.arch.elect_one():
            issue_prefetches(copies(g, maps, args, slab, 0, step)[0])
    for step in cutlass.range(row, end, args.b_readers, unroll=1):
        with cute.arch.elect_one():
            issue_prefetches(copies(g, maps, args, slab, 0, step)[1])


@cute.jit
def load(g: Constexpr, operands: Any, args: Any, slab: Slab, signal_step: Int32) -> None:
    """Fill the ring with a slab's tiles. At `signal_step`, let the next kernel start."""
    maps = pointers(operands)
    stage, lap = stage_and_lap(g, slab.position)
    for step in cutlass.range(slab.steps, unroll=1):
        cute.arch.mbarrier_wait(empty(g, stage), lap ^ 1)
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(full(g, stage), args.stage_bytes)
            a_boxes, b_boxes = copies(g, maps, args, slab, stage, step)
            if step == 0:  # here, so that all else is ready when the previous kernel ends
                cute.arch.griddepcontrol_wait()
            issue_loads(a_boxes + b_boxes, full(g, stage))
        if step == signal_step:
            cute.arch.griddepcontrol_launch_dependents()
        stage, lap = advance(g, stage, lap)


@cute.jit
def drain(g: Constexpr, position: Int32) -> None:
    """Wait for the last releases: a signal to a block that has left is a fault.

    A cluster barrier would not do, because it overtakes signals that are queued behind loads.
    """
    if cutlass.const_expr(g.multicast > 1):
        stage, lap = stage_and_lap(g, position)
        for _ in cutlass.range(g.stages, unroll=1):
            cute.arch.mbarrier_wait(empty(g, stage), lap ^ 1)
            stage, lap = advance(g, stage, lap)


def staged(g: Geometry, tile: OperandTile, offset: int) -> cute.Tensor:
    """An operand's stages as (row, k, stage), laid out as `boxes` fills them."""
    kind = f"{'K' if tile.k_major else 'MN'}_SW{2 * tile.width}"
    atom = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind[kind], ELEMENT[g.dtype])
    order = (0, 1, 2) if tile.k_major else (1, 0, 2)
    layout = cute.tile_to_shape(atom, (tile.rows, tile.depth, g.stages), order)
    start = cute.arch.get_dyn_smem(ELEMENT[g.dtype], alignment=1024) + offset // 2
    return cute.make_tensor(cute.recast_ptr(start, layout.inner, ELEMENT[g.dtype]), layout.outer)


def tiled_mma(g: Geometry) -> cute.TiledMma:
    """Warpgroup w of the team takes rows 64 * w of every 64 * team."""
    a, b = (OperandMajorMode.K if x.k_major else OperandMajorMode.MN for x in (g.a, g.b))
    kind = ELEMENT[g.dtype]
    return hopper.make_trivial_tiled_mma(
        kind, kind, a, b, Float32, (g.team, 1, 1), tiler_mn=(64, g.b.rows)
    )


@cute.jit
def release(g: Constexpr, stage: Int32) -> None:
    """Tell every loader that writes to this block that this warp has finished with `stage`."""
    lane = cute.arch.lane_idx()
    if lane < g.multicast:
        if cutlass.const_expr(g.multicast == 1):
            cute.arch.mbarrier_arrive(empty(g, stage))
        else:
            first = cute.arch.block_idx_in_cluster() & -g.multicast
            cute.arch.mbarrier_arrive(empty(g, stage), first + lane)


@cute.jit
def multiply(g: Constexpr, member: Int32, slab: Slab, issued: Any = None) -> cute.Tensor:
    """The slab's product, as warpgroup `member` of the team holds it.

    Element `8 * j + i` of a thread, with `per_row = tile_n // 16` and `half = i // 2`, is at
        row     64 * (j // per_row * team + member) + 16 * warp + lane // 4 + 8 * (half % 2)
        column  16 * (j % per_row) + 8 * (half // 2) + 2 * (lane % 4) + i % 2
    Each warp signals the barrier `issued`, if given, when its last WGMMA is on its way.
    """
    mma = tiled_mma(g)
    mine = mma.get_slice(128 * (member & 3) if cutlass.const_expr(g.team > 1) else 0)
    a = mma.make_fragment_A(mine.partition_A(staged(g, g.a, 0)))
    b = mma.make_fragment_B(mine.partition_B(staged(g, g.b, g.stages * g.a.size_bytes)))
    acc = cute.make_rmem_tensor(mma.partition_shape_C((g.a.rows, g.b.rows)), Float32)

    stage, lap = stage_and_lap(g, slab.position)
    previous = stage
    mma.set(warpgroup.Field.ACCUMULATE, False)
    for step in cutlass.range(slab.steps, unroll=1):
        cute.arch.mbarrier_wait(full(g, stage), lap)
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
        stage, lap = advance(g, stage, lap)
    if cutlass.const_expr(issued is not None):  # noqa: SIM102
        if cute.arch.lane_idx() == 0:
            cute.arch.mbarrier_arrive(issued)
    if cutlass.const_expr(g.overlap_steps):
        warpgroup.wait_group(0)
        release(g, previous)
    return acc
