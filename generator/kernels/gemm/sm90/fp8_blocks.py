"""FP8 with scales by blocks: an epilogue of the sum over k-tiles of scale_a * scale_b * A @ B.

A warpgroup makes a product for each half of `b`'s tile, and adds it to its total in the order and
with the bits of `fp8`. With a weight in blocks, a half has one scale, so that takes one FFMA an
accumulator. `lines_kernel` has a scale for each column, and takes an FMUL too.

The tensor cores stay busy only if one warpgroup gets from the end of a product to the start of its
next while the other's product runs. So little but those instructions lies between the two. Scales
are loaded, and the next stage is awaited, while the WGMMAs run.

The warp roles and the barriers are those of `persistent`. The loader's lanes copy the scales into
the stage by `cp.async`, and each arrives at `full`. A consumer waits for the next stage before it
releases its own, so the pipeline needs two stages.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint32

from ....spaces.fp8 import BlocksGeometry
from ....spaces.gemm_args import PersistentGemmArgs
from ....spaces.joined import GatedGemmArgs
from ....spaces.tiled import Geometry
from ...common import ptx
from ...common.flow import either, select, when
from .. import persistent
from ..epilogue import fused_store, gated_store, late_store
from ..epilogue.output import AlphaBeta, Place
from ..mainloop import pipeline, scale_places, scales
from ..mainloop.pipeline import Map, WorkTile
from . import fp8, plain

HALF_COLUMNS = 128
HALF_SUMS = HALF_COLUMNS // 2
"""A thread's share of a product."""
EARLY_PAIRS = 8
"""With a scale for each column: the pairs of them that there are registers to load early."""
LOW_WORD = fp8.DESCRIPTOR % 2**32


class ScaleSources(NamedTuple):
    """What one lane of the loader copies for a work tile, at the start of K."""

    rows: list[Int64]
    """For every 32nd row of `a`, from the lane's own."""
    half: Int64
    """For the half of `b` that has the lane's number."""
    half_k: Int64


def locate_scales(g: Geometry, args: PersistentGemmArgs, work_tile: WorkTile) -> ScaleSources:
    lane, rows = cute.arch.lane_idx(), scale_places.of_a(args, work_tile)
    first, second = scale_places.of_halves(g, args, work_tile)
    return ScaleSources(
        rows=[ptx.pin(rows.address(lane + x)) for x in range(0, g.a.rows, 32)],
        half=ptx.pin(select(lane == 0, first.address(0), second.address(0))),
        half_k=select(lane == 0, first.scale.k, second.scale.k),
    )


@cute.jit
def copy_scales(
    g: Constexpr,
    args: PersistentGemmArgs,
    sources: Any,
    work_tile: WorkTile,
    stage: Int32,
    k_tile: Int32,
    full: Any,
) -> None:
    if k_tile == 0:
        cute.arch.griddepcontrol_wait()
    lane, block = cute.arch.lane_idx(), Int64(Uint32(work_tile.first_k_tile + k_tile))
    rows, half = (scales.start(g, stage, 0, x) + 4 * lane for x in "ab")
    for i in cutlass.range_constexpr(len(sources.rows)):
        ptx.asm(scales.COPY, rows + 128 * i, sources.rows[i] + block * args.a_scale_k, Int32(1))
    ptx.asm(scales.COPY, half, sources.half + block * sources.half_k, Int32(lane < 2))
    ptx.arrive_after_copies(full)


class Addresses(NamedTuple):
    """A consumer thread's, in shared memory."""

    a: Int32
    b: Int32
    """The low words of the matrix descriptors."""
    row_scale: Int32
    column_scale: Int32
    full: Int32
    empty: Int32
    """In the block of the cluster that has the lane's number."""


def in_stage(g: Geometry, first: Addresses, stage: Int32) -> Addresses:
    steps = g.a.size_bytes >> 4, g.b.size_bytes >> 4, g.scale_bytes, g.scale_bytes, 8, 8
    return Addresses(*(ptx.pin(x + stage * step) for x, step in zip(first, steps, strict=True)))


def next_stage(g: Geometry, stage: Int32, phase: Int32, moves: Boolean) -> list[Int32]:
    pairs = zip(pipeline.advance(g, stage, phase), (stage, phase), strict=True)
    return [select(moves, *x) for x in pairs]


def first_stage(g: Geometry, member: Int32) -> Addresses:
    """They pass through shuffles, or ptxas would work them out again between the products."""
    lane, (a, b) = cute.arch.lane_idx(), pipeline.starts(g, 0)

    def uniform(address: Int32) -> Int32:
        return cute.arch.make_warp_uniform(address + lane)  # which takes lane 0's

    def own(address: Int32) -> Int32:
        return cute.arch.shuffle_sync(address, lane)

    column, has_blocks = scales.start(g, 0, 0, "b"), isinstance(g, BlocksGeometry)
    a, b = (x >> 4 & 0x3FFF | LOW_WORD for x in (a + 64 * fp8.LINE_BYTES * member, b))
    row = 16 * ptx.warp_index() + (lane >> 2)
    full, empty = (Int32(x(g, 0).toint()) for x in (pipeline.full, pipeline.empty))
    if g.multicast > 1:
        empty = ptx.in_block(empty, lane % g.multicast)
    return Addresses(
        a=uniform(a),
        b=uniform(b),
        row_scale=own(scales.start(g, 0, 0, "a") + 4 * row),
        column_scale=uniform(column) if has_blocks else own(column + 8 * (lane & 3)),
        full=uniform(full),
        empty=own(empty),
    )


def start_product(at: Addresses, half: int) -> list[Float32]:
    """The result may be read only after `finish_product`."""
    registers = ", ".join(f"${i}" for i in range(HALF_SUMS))
    opcode = f"wgmma.mma_async.sync.aligned.m64n{HALF_COLUMNS}k32.f32.e4m3.e4m3 {{{registers}}}"
    slices = [
        f"{opcode}, ${HALF_SUMS + 2 * k}, ${HALF_SUMS + 2 * k + 1}, {min(k, 1)}, 1, 1;"
        for k in range(4)
    ]
    text = " ".join(["wgmma.fence.sync.aligned;", *slices, "wgmma.commit_group.sync.aligned;"])
    words = at.a, at.b + (half * HALF_COLUMNS * fp8.LINE_BYTES >> 4)
    high = fp8.DESCRIPTOR - LOW_WORD
    descriptors = [Int64(Uint32(x + 2 * k)) | high for k in range(4) for x in words]
    return ptx.asm(text, *descriptors, out=[Float32] * HALF_SUMS)


def finish_product(factors: list[Float32]) -> list[Float32]:
    """The factors pass through the wait, so that no FFMA can precede it."""
    text = "wgmma.wait_group.sync.aligned 0; mov.b32 $0, $2; mov.b32 $1, $3;"
    return ptx.asm(text, *factors, out=[Float32] * 2)


def release(g: Geometry, at: Addresses) -> None:
    """As `pipeline.release`."""
    space = "shared::cluster" if g.multicast > 1 else "shared"
    signal = f"setp.lt.s32 p, $1, {g.multicast}; @p mbarrier.arrive.{space}.b64 _, [$0];"
    cute.arch.sync_warp()
    ptx.asm(f"{{ .reg .pred p; {signal} }}", at.empty, cute.arch.lane_idx())


def add_half(
    g: Geometry, total: cute.Tensor, at: Addresses, half: int, meanwhile: Callable[[], None]
) -> None:
    product = start_product(at, half)
    rows = [fp8.load_scale(at.row_scale + 4 * x) for x in (0, 8)]
    pairs: Iterable[list[Float32]]
    if isinstance(g, BlocksGeometry):
        block = fp8.load_scale(at.column_scale + 4 * half)
        rows, pairs = [x * block for x in rows], [[1.0, 1.0]] * (HALF_COLUMNS // 8)
    else:
        columns = range(half * HALF_COLUMNS, (half + 1) * HALF_COLUMNS, 8)
        loads = (ptx.load("ld.shared.f32", at.column_scale + 4 * x, Float32, 2) for x in columns)
        pairs = itertools.chain(list(itertools.islice(loads, EARLY_PAIRS)), loads)
    meanwhile()
    rows = finish_product(rows)
    factors = (row * x for pair in pairs for row in rows for x in pair)
    for i, (factor, value) in enumerate(zip(factors, product, strict=True)):
        total[half * HALF_SUMS + i] += factor * value


def await_stage(at: Addresses, phase: Int32) -> None:
    cute.arch.mbarrier_wait(ptx.shared(at.full), phase)


def add_k_tile(
    g: Geometry,
    total: cute.Tensor,
    at: Addresses,
    await_next: Callable[[], None],
    has_second_half: Boolean,
) -> None:
    add_half(g, total, at, 0, lambda: None)
    # The branch also keeps ptxas from starting this product before the last is added up.
    either(has_second_half, lambda: add_half(g, total, at, 1, await_next), await_next)
    release(g, at)


def choose_banks(g: Geometry, total: cute.Tensor, never: Int32) -> None:
    """Make ptxas keep each total in the register bank that its product is not in.

    A store that never runs needs each pair of totals in swapped order. Multiplying by one then
    gives the epilogue copies, which it can place as its own vectors need.
    """
    with when(never != 0):
        for i in range(0, g.accumulators, 2):
            ptx.store("st.shared.f32", ptx.shared_base() + 4 * i, [total[i + 1], total[i]])
    fp8.scale_total(total, [Float32(never + 1)] * g.accumulators)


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
    total, first = cute.make_rmem_tensor(g.accumulators, Float32), first_stage(g, in_team // 4)
    total.fill(0.0)
    second_column = work_tile.b_row + HALF_COLUMNS * (not g.b.halves)
    has_second_half = cute.arch.make_warp_uniform(Int32(second_column < args.n)) != 0
    stage, phase = pipeline.stage_and_phase(g, work_tile.position)
    at = in_stage(g, first, stage)
    await_stage(at, phase)
    for k_tile in cutlass.range(work_tile.k_tiles, unroll=1):
        # The last k-tile waits for its own stage again, which passes at once.
        stage, phase = next_stage(g, stage, phase, k_tile + 1 < work_tile.k_tiles)
        following = in_stage(g, first, stage)
        add_k_tile(g, total, at, functools.partial(await_stage, following, phase), has_second_half)
        at = following
    choose_banks(g, total, never=args.types)  # the form's only pair of types has the number 0
    return total


ENGINE = persistent.Engine(
    multiply,
    load=functools.partial(pipeline.load, locate_scales=locate_scales, load_scales=copy_scales),
)
LINES_ENGINE = ENGINE._replace(load=fp8.ENGINE.load)


def store_gated(
    g: Geometry,
    maps: tuple[Map, Map],
    args: GatedGemmArgs,
    factors: AlphaBeta,
    acc: cute.Tensor,
    bias: Any,
    at: Place,
) -> None:
    """`gated_store`, with nothing held over the next multiply, whose product takes the registers.

    TMA would not stop at a group's last row, so a warp that crosses it takes the other path.
    """

    def by_tma() -> None:
        targets = gated_store.Targets(*maps, late_store.nothing_held(g))
        gated_store.hold(g, targets, args, acc, at._replace(batch=Int32(0)) if g.varlen else at)
        gated_store.send_rest(g, targets)

    def by_lanes() -> None:
        cute.arch.cp_async_bulk_wait_group(0, read=True)
        cute.arch.sync_warp()
        fused_store.store(g, (), args, factors, acc, bias, at)

    fits = (args.by_tma != 0) & (factors.alpha == 1.0)
    either(fits & (at.row + 16 <= args.m) if g.varlen else fits, by_tma, by_lanes)


GATED_HOOKS = fused_store.HOOKS._replace(store=store_gated)


@cute.kernel
def plain_kernel(
    d: Map, d_edge: Map, a: Map, b: Map, args: PersistentGemmArgs, g: Constexpr
) -> None:
    plain.run_persistent(g, (a, b), d, d_edge, args, ENGINE)


@cute.kernel
def lines_kernel(
    d: Map, d_edge: Map, a: Map, b: Map, args: PersistentGemmArgs, g: Constexpr
) -> None:
    plain.run_persistent(g, (a, b), d, d_edge, args, LINES_ENGINE)


@cute.kernel
def gated_kernel(
    preact: Map, postact: Map, up: Map, a: Map, b: Map, args: GatedGemmArgs, g: Constexpr
) -> None:
    ptx.keep(preact, postact, up, *args)
    persistent.run(g, (a, b, up), (preact, postact), args, ENGINE, GATED_HOOKS)
