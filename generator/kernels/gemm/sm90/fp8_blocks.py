"""FP8 with scales by blocks: an epilogue of the sum over k-tiles of scale_a * scale_b * A @ B.

A warpgroup makes a product for each half of `b`'s tile, and adds it to its total in the order and
with the bits of `fp8`. With a weight in blocks, a half has one scale, so that takes one FFMA an
accumulator. A scale for each column takes an FMUL too.

The tensor cores stay busy only if one warpgroup gets from the end of a product to the start of its
next while the other's product runs. So little but those instructions lies between the two. All else
is done while a product runs: the loop's branch, the wait for the next stage, the loads of scales,
and the store of the last tile.

The warp roles and the barriers are those of `persistent`, and one more producer is a `scale_warp`.
A consumer waits for the next stage before it releases its own, so the pipeline needs two stages.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64, Uint32

from ....spaces.fp8 import BlocksGeometry
from ....spaces.gemm_args import PersistentGemmArgs
from ....spaces.joined import GatedGemmArgs
from ...common import ptx
from ...common.flow import Registers, either, loop
from .. import persistent
from ..epilogue import batched_store, fused_store, gated_store, late_store
from ..epilogue.output import AlphaBeta, Place
from ..mainloop import pipeline, scale_warp, scales
from ..mainloop.pipeline import Map, WorkTile
from . import fp8, wgmma

HALF_COLUMNS = 128
HALF_SUMS = HALF_COLUMNS // 2
"""A thread's share of a product."""
EARLY_PAIRS = 4
"""With a scale for each column: the pairs of them that are loaded while the product runs."""
LOW_WORD = fp8.DESCRIPTOR % 2**32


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


def in_stage(g: BlocksGeometry, first: Addresses, stage: Int32) -> Addresses:
    steps = g.a.size_bytes >> 4, g.b.size_bytes >> 4, g.scale_bytes, g.scale_bytes, 8, 8
    return Addresses(*(ptx.pin(x + stage * step) for x, step in zip(first, steps, strict=True)))


def first_stage(g: BlocksGeometry, member: Int32) -> Addresses:
    """They pass through shuffles, or ptxas would work them out again between the products."""
    lane, (a, b) = cute.arch.lane_idx(), pipeline.starts(g, 0)

    def uniform(address: Int32) -> Int32:
        return cute.arch.make_warp_uniform(address + lane)  # which takes lane 0's

    def own(address: Int32) -> Int32:
        return cute.arch.shuffle_sync(address, lane)

    column = scales.start(g, 0, 0, "b")
    a, b = (x >> 4 & 0x3FFF | LOW_WORD for x in (a + 64 * fp8.LINE_BYTES * member, b))
    row = 16 * ptx.warp_index() + (lane >> 2)
    full, empty = (Int32(x(g, 0).toint()) for x in (pipeline.full, pipeline.empty))
    if g.multicast > 1:
        empty = ptx.in_block(empty, lane % g.multicast)
    return Addresses(
        a=uniform(a),
        b=uniform(b),
        row_scale=own(scales.start(g, 0, 0, "a") + 4 * row),
        column_scale=own(column + 8 * (lane & 3)) if g.scales_columns else uniform(column),
        full=uniform(full),
        empty=own(empty),
    )


def start_product(at: Addresses, half: int, zero: Int32, last: list[Float32]) -> list[Float32]:
    """The result may be read only after `finish_product`.

    It adds `last`, the product before it, unless `zero` is 0. As ptxas cannot know that, it gives
    both the same registers. It would else start this one before the last is added up, and spill.
    """
    registers = ", ".join(f"${i}" for i in range(HALF_SUMS))
    opcode = f"wgmma.mma_async.sync.aligned.m64n{HALF_COLUMNS}k32.f32.e4m3.e4m3 {{{registers}}}"
    slices = [
        f"{opcode}, ${HALF_SUMS + 2 * k}, ${HALF_SUMS + 2 * k + 1}, {adds}, 1, 1;"
        for k, adds in enumerate(("p" if last else 0, 1, 1, 1))
    ]
    opening = f"{{ .reg .pred p; setp.ne.s32 p, ${HALF_SUMS + 8}, 0;"
    group = ["wgmma.fence.sync.aligned;", *slices, "wgmma.commit_group.sync.aligned;"]
    words = at.a, at.b + (half * HALF_COLUMNS * fp8.LINE_BYTES >> 4)
    high = fp8.DESCRIPTOR - LOW_WORD
    descriptors = [Int64(Uint32(x + 2 * k)) | high for k in range(4) for x in words]
    text = " ".join([opening, *group, "}"])
    if last:
        return ptx.update(text, last, *descriptors, zero)
    return ptx.asm(text, *descriptors, zero, out=[Float32] * HALF_SUMS)


def finish_product(factors: list[Float32]) -> list[Float32]:
    """The factors pass through the wait, so that no FFMA can precede it."""
    text = "wgmma.wait_group.sync.aligned 0; mov.b32 $0, $2; mov.b32 $1, $3;"
    return ptx.asm(text, *factors, out=[Float32] * 2)


def await_stage(g: BlocksGeometry, at: Addresses, phase: Int32) -> list[Float32]:
    """Returns the scales of the thread's two rows, then any of the two halves."""
    cute.arch.mbarrier_wait(ptx.shared(at.full), phase)
    rows = [fp8.load_scale(at.row_scale + 4 * x) for x in (0, 8)]
    halves = [] if g.scales_columns else ptx.load("ld.shared.f32", at.column_scale, Float32, 2)
    return rows + halves


def release(g: BlocksGeometry, at: Addresses) -> None:
    """As `pipeline.release`."""
    space = "shared::cluster" if g.multicast > 1 else "shared"
    # Given a count, ptxas signals before the FFMAs. That gains 2% here, and loses in the others.
    count = "" if g.varlen or g.epilogue or g.scales_columns else ", 1"
    signal = f"setp.lt.s32 p, $1, {g.multicast}; @p mbarrier.arrive.{space}.b64 _, [$0]{count};"
    cute.arch.sync_warp()
    ptx.asm(f"{{ .reg .pred p; {signal} }}", at.empty, cute.arch.lane_idx())


def add_half(
    g: BlocksGeometry,
    total: cute.Tensor,
    product: list[Float32],
    at: Addresses,
    half: int,
    held: list[Float32],
) -> None:
    """Wait for the product, and add it to the total. `held` are the scales from `await_stage`.

    The second half releases the stage, unless there are scales left to read.
    """
    pairs: Iterable[list[Float32]]
    if g.scales_columns:
        columns = range(half * HALF_COLUMNS, (half + 1) * HALF_COLUMNS, 8)
        loads = (ptx.load("ld.shared.f32", at.column_scale + 4 * x, Float32, 2) for x in columns)
        rows, pairs = held, itertools.chain(list(itertools.islice(loads, EARLY_PAIRS)), loads)
    else:
        rows, pairs = [x * held[2 + half] for x in held[:2]], [[1.0, 1.0]] * (HALF_COLUMNS // 8)
    rows = finish_product(rows)
    if half and not g.scales_columns:
        release(g, at)
    factors = (row * x for pair in pairs for row in rows for x in pair)
    for i, (factor, value) in enumerate(zip(factors, product, strict=True)):
        total[half * HALF_SUMS + i] += factor * value


def multiply(
    g: BlocksGeometry,
    args: PersistentGemmArgs,
    team: Int32,
    in_team: Int32,
    work_tile: WorkTile,
    count: Int32,
    meanwhile: Callable[[Int32], None],
) -> cute.Tensor:
    """A k-tile begins with its first product running, and ends by starting the next one's."""
    total, first = cute.make_rmem_tensor(g.accumulators, Float32), first_stage(g, in_team // 4)
    zero = args.types  # the number of the form's only pair of types
    stage, phase = pipeline.stage_and_phase(g, work_tile.position)
    at, place = in_stage(g, first, stage), Registers(stage, phase, kind=Int32)
    held = Registers(*await_stage(g, at, phase))
    running = Registers(*start_product(at, 0, zero, []))
    meanwhile(Int32(0))
    total.fill(0.0)

    def add_k_tile(is_last: bool) -> None:
        (stage, phase), own = place.get(), held.get()
        at = in_stage(g, first, stage)
        add_half(g, total, running.get(), at, 0, own)
        second = start_product(at, 1, zero, running.get())
        if not is_last:
            stage, phase = pipeline.advance(g, stage, phase)
            following = in_stage(g, first, stage)
            place.set(stage, phase)
            held.set(*await_stage(g, following, phase))
        add_half(g, total, second, at, 1, own)
        if not is_last:
            running.set(*start_product(following, 0, zero, second))
        if g.scales_columns:
            release(g, at)

    for _ in loop(1, work_tile.k_tiles, 1):
        add_k_tile(is_last=False)
    add_k_tile(is_last=True)
    return total


def engine(args: PersistentGemmArgs) -> persistent.Engine:
    load = functools.partial(pipeline.load, locate_scales=wgmma.nothing, load_scales=wgmma.nothing)
    return persistent.Engine(multiply, load, issue=lambda g: scale_warp.run(g, args))


def store_gated(
    g: BlocksGeometry,
    targets: gated_store.Targets,
    args: GatedGemmArgs,
    factors: AlphaBeta,
    acc: cute.Tensor,
    bias: Any,
    at: Place,
) -> None:
    """`gated_store`. TMA would not stop at a group's last row, so a warp there goes by lanes."""

    def by_tma() -> None:
        gated_store.hold(g, targets, args, acc, at._replace(batch=Int32(0)) if g.varlen else at)
        if g.varlen:  # holding its results any longer would spill
            gated_store.HOOKS.catch_up(g, targets)

    def by_lanes() -> None:
        cute.arch.cp_async_bulk_wait_group(0, read=True)
        cute.arch.sync_warp()
        fused_store.store(g, (), args, factors, acc, bias, at)

    fits = (args.by_tma != 0) & (factors.alpha == 1.0)
    either(fits & (at.row + 16 <= args.m) if g.varlen else fits, by_tma, by_lanes)


GATED_HOOKS = gated_store.HOOKS._replace(
    store=store_gated, between_k_tiles=lambda g, targets, _: gated_store.HOOKS.catch_up(g, targets)
)


@cute.kernel
def plain_kernel(
    d: Map, d_edge: Map, a: Map, b: Map, args: PersistentGemmArgs, g: Constexpr
) -> None:
    ptx.keep(d, d_edge, *args)
    targets = d, d_edge, late_store.nothing_held(g)
    persistent.run(g, (a, b), targets, args, engine(args), batched_store.HOOKS)


@cute.kernel
def gated_kernel(
    preact: Map, postact: Map, up: Map, a: Map, b: Map, args: GatedGemmArgs, g: Constexpr
) -> None:
    ptx.keep(preact, postact, up, *args)
    targets = gated_store.Targets(preact, postact, late_store.nothing_held(g))
    persistent.run(g, (a, b, up), targets, args, engine(args), GATED_HOOKS)
