"""Filling A's stages by `cp.async`, in two warps that must keep up with the tensor cores.

A line is 128 bytes of one row of the source, as in `gather`. Each warp takes half of a stage's
lines, 8 lanes to a line. It waits for `empty`, and each lane arrives at `full` once its copies have
landed. With no `args.index`, the rows are taken in order.

A lone warp issues an instruction every few cycles, so a copy is only a compare, a multiply and
itself: a lane holds the numbers of its rows, and no unit of 16 bytes is cut short. The planner sees
to the latter, and to rows that are under 2^31 bytes apart.
"""

from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64

from ....spaces.gemm_args import PersistentGemmArgs
from ....spaces.tiled import Geometry
from ...common import ptx
from ...common.flow import Registers, least, loop
from ..scheduler import groups, jobs
from ..scheduler.jobs import TileJob
from ..scheduler.raster import choose
from . import pipeline
from .gather import LINE_BYTES, copied_lines

COPY = (
    "{ .reg .pred blank; setp.ge.u32 blank, $2, $3;"
    " cp.async.cg.shared.global.L2::128B [$0], [$1], 16, blank; }"
)
K_TILES_AHEAD = 4
"""With a varlen K, the indices of so many k-tiles are loaded while as many others are copied."""


class IndexEntry(NamedTuple):
    """An element of the index. One that is not `wanted` lies outside the group."""

    place: Int32
    wanted: Any


def fetch(args: PersistentGemmArgs, entry: IndexEntry) -> list[Int32]:
    """Its low and its high word. Nothing waits for these loads until `source_row`."""
    address = args.index + Int64(entry.place) * args.index_step
    wanted = entry.wanted & (args.index != 0)
    low = ptx.load("ld.global.b32", address, Int32, when=wanted)
    return low + ptx.load("ld.global.b32", address + 4, Int32, when=wanted & (args.index_wide != 0))


def source_row(args: PersistentGemmArgs, entry: IndexEntry, low: Int32, high: Int32) -> Int32:
    """Any number that is out of range stands for zeros."""
    # ptxas would move a comparison of `high` up to its load, and so wait there.
    (is_far,) = ptx.asm("min.u32 $0, $1, $2;", high, args.index_wide, out=[Int32])
    return choose(entry.wanted, choose(args.index != 0, low | -is_far, entry.place), -1)


def spread(looked_up: list[Int32]) -> list[Int32]:
    """From a row for each lane, those of the lines that this lane copies: every fourth."""
    line = cute.arch.lane_idx() >> 3
    return [cute.arch.shuffle_sync(x, line + down) for x in looked_up for down in range(0, 32, 4)]


def fill_stage(
    g: Geometry,
    args: PersistentGemmArgs,
    position: Registers,
    member: Int32,
    rows: list[Int32],
    first_col: Int32,
) -> None:
    """`position` holds the next stage and its phase."""
    stage, phase = position.get()
    line, unit = cute.arch.lane_idx() >> 3, cute.arch.lane_idx() & 7
    col = first_col + 8 * unit
    ends = [choose(col + 64 * x < args.source_cols, args.source_rows, 0) for x in range(g.a.panels)]
    first, pitch = ptx.offset(args.source, col, 2), Int32(args.source_row)
    top = pipeline.starts(g, stage)[0] + LINE_BYTES * (4 * len(rows) * member + line)
    cute.arch.mbarrier_wait(pipeline.empty(g, stage), phase ^ 1)
    for i, row in enumerate(rows):
        source = ptx.asm("mad.wide.u32 $0, $1, $2, $3;", row, pitch, first, out=[Int64])[0]
        target = top + 16 * (unit ^ line + 4 * (i % 2)) + 4 * LINE_BYTES * i
        for panel, end in enumerate(ends):
            addresses = target + LINE_BYTES * g.a.lines * panel, source + LINE_BYTES * panel
            ptx.asm(COPY, *addresses, row, end)
    ptx.arrive_after_copies(pipeline.full(g, stage))
    position.set(*pipeline.advance(g, stage, phase))


def fill_varlen_m(g: Geometry, args: PersistentGemmArgs, job: TileJob, member: Int32) -> None:
    work_tile = job.work_tile
    position = Registers(*pipeline.stage_and_phase(g, work_tile.position), kind=Int32)
    places = [work_tile.a_row + line for line in copied_lines(g, member)]
    entries = [IndexEntry(x, x < job.part) for x in places]
    fetched = [fetch(args, x) for x in entries]
    rows = spread([source_row(args, x, *words) for x, words in zip(entries, fetched, strict=True)])
    for k_tile in loop(0, work_tile.k_tiles, 1):
        fill_stage(g, args, position, member, rows, k_tile * g.a.depth)


def fill_varlen_k(g: Geometry, args: PersistentGemmArgs, job: TileJob, member: Int32) -> None:
    work_tile, (line,) = job.work_tile, copied_lines(g, member)
    position = Registers(*pipeline.stage_and_phase(g, work_tile.position), kind=Int32)

    def entries(first: Int32) -> list[IndexEntry]:
        k_tiles = [first + i for i in range(K_TILES_AHEAD)]
        ks = [work_tile.first_k_tile + x * g.a.depth + line for x in k_tiles]
        return [
            IndexEntry(work_tile.batch + k, (k >= 0) & (k_tile < work_tile.k_tiles))
            for k, k_tile in zip(ks, k_tiles, strict=True)
        ]

    fetched = [Registers(*fetch(args, x), kind=Int32) for x in entries(Int32(0))]
    for first in loop(0, work_tile.k_tiles, K_TILES_AHEAD):
        landed = zip(entries(first), fetched, strict=True)
        queue = Registers(*(source_row(args, x, *words.get()) for x, words in landed), kind=Int32)
        for x, words in zip(entries(first + K_TILES_AHEAD), fetched, strict=True):
            words.set(*fetch(args, x))
        for _ in loop(first, least(first + K_TILES_AHEAD, work_tile.k_tiles), 1):
            row, *later = queue.get()
            queue.set(*later)
            fill_stage(g, args, position, member, spread([row]), work_tile.a_row)


@cute.jit
def run(g: Constexpr, args: PersistentGemmArgs, member: Int32) -> None:
    cute.arch.griddepcontrol_wait()
    count = Int32(0)
    job = jobs.receive(g, count)
    while job.work_tile.k_tiles > 0:
        fill(g, args, job, member)
        count += 1
        job = jobs.receive(g, count)
    ptx.asm("cp.async.wait_all;")
    blank_margins(g, args, member)


def fill(g: Geometry, args: PersistentGemmArgs, job: TileJob, member: Int32) -> None:
    (fill_varlen_m if g.varlen == "m" else fill_varlen_k)(g, args, job, member)


def blank_margins(g: Geometry, args: PersistentGemmArgs, member: Int32) -> None:
    if g.varlen == "m":
        thread = 32 * (g.gather_warps * cute.arch.block_idx()[0] + member) + cute.arch.lane_idx()
        groups.blank_margins(g, args, thread, 32 * g.gather_warps * cute.arch.grid_dim()[0])
