"""A producer warp that copies scales by blocks into the `pipeline`, for the kernels of the fp8 op.

It follows the loader: it waits at `empty[s]`, copies by `cp.async`, and each lane arrives at
`full[s]`. A stage gets a float for each row of `a`, and one for each half of `b`, or for each row.

The loader could do this too. But a producer shares its scheduler with a warp of each consumer, and
a WGMMA waits for the slowest of its four warps. So the two jobs go to two schedulers.
"""

import functools
import operator
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from ....spaces.fp8 import BlocksGeometry
from ....spaces.gemm_args import PersistentGemmArgs
from ...common import ptx
from ...common.flow import Registers, either, loop, repeat, select
from ..scheduler import jobs
from . import pipeline, scale_places, scales
from .pipeline import WorkTile

COPY_FOUR = "cp.async.cg.shared.global [$0], [$1], 16;"


class Run(NamedTuple):
    """Rows that each have a place for a scale."""

    rows: scale_places.Rows
    length: int
    operand: str

    def is_dense(self) -> Boolean:
        """Whether the scales are whole, aligned 16-byte units."""
        x, is_inside = self.rows.scale, self.rows.first + self.length - 1 <= self.rows.scale.last
        return is_inside & (x.row == 4) & (x.shift == 0) & ((self.rows.address(0) | x.k) & 15 == 0)


class Copy(NamedTuple):
    """What a lane copies in each k-tile."""

    instruction: str
    source: Int64
    """At the start of K."""
    step: Int64
    target: Int32
    """In the first stage."""
    wanted: Any = True


def copies_of(g: BlocksGeometry, run: Run, is_dense: bool) -> list[Copy]:
    instruction, width = (COPY_FOUR, 4) if is_dense else (scales.COPY, 1)
    downs = [width * cute.arch.lane_idx() + x for x in range(0, run.length, 32 * width)]
    start, step = scales.start(g, 0, 0, run.operand), run.rows.scale.k
    return [Copy(instruction, run.rows.address(x), step, start + 4 * x) for x in downs]


def copy_of_halves(g: BlocksGeometry, first: scale_places.Rows, second: scale_places.Rows) -> Copy:
    lane = cute.arch.lane_idx()
    source = select(lane == 0, first.address(0), second.address(0))
    step, target = select(lane == 0, first.scale.k, second.scale.k), scales.start(g, 0, 0, "b")
    return Copy(scales.COPY, source, step, target + 4 * lane, lane < 2)


def copy_k_tiles(g: BlocksGeometry, work_tile: WorkTile, copies: list[Copy]) -> None:
    first = Int64(work_tile.first_k_tile)
    sources = Registers(*(x.source + first * x.step for x in copies), kind=Int64)
    place = Registers(*pipeline.stage_and_phase(g, work_tile.position), kind=Int32)
    for _ in loop(0, work_tile.k_tiles, 1):
        stage, phase = place.get()
        cute.arch.mbarrier_wait(pipeline.empty(g, stage), phase ^ 1)
        for x, source in zip(copies, sources.get(), strict=True):
            ptx.asm(x.instruction, x.target + stage * g.scale_bytes, source, Int32(x.wanted))
        ptx.arrive_after_copies(pipeline.full(g, stage))
        sources.add(*(x.step for x in copies))
        place.set(*pipeline.advance(g, stage, phase))


def load(g: BlocksGeometry, args: PersistentGemmArgs, work_tile: WorkTile) -> None:
    runs = [Run(scale_places.of_a(args, work_tile), g.a.rows, "a")]
    halves = scale_places.of_halves(g, args, work_tile)
    if g.scales_columns:
        runs.append(Run(halves[0], g.b.rows, "b"))

    def copy_all(is_dense: bool) -> None:
        copies = [x for run in runs for x in copies_of(g, run, is_dense)]
        others = [] if g.scales_columns else [copy_of_halves(g, *halves)]
        copy_k_tiles(g, work_tile, copies + others)

    are_dense = functools.reduce(operator.and_, map(Run.is_dense, runs))
    either(are_dense, lambda: copy_all(True), lambda: copy_all(False))


def run(g: BlocksGeometry, args: PersistentGemmArgs) -> None:
    count = Registers(0, kind=Int32)

    def take_job() -> Boolean:
        work_tile = jobs.receive(g, *count.get()).work_tile
        load(g, args, work_tile)
        count.add(1)
        return work_tile.k_tiles > 0

    cute.arch.griddepcontrol_wait()
    repeat(take_job)
    ptx.asm("cp.async.wait_all;")
