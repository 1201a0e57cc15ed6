"""A producer warp that copies scales by blocks into the `pipeline`, for the kernels of the fp8 op.

It follows the loader: it waits at `empty[s]`, copies by `cp.async`, and each lane arrives at
`full[s]`. A stage gets a float for each row of `a`, and one for each half of `b`, or for each row.

The loader could do this too. But a producer shares its scheduler with a warp of each consumer, and
a WGMMA waits for the slowest of its four warps. So the two jobs go to two schedulers.
"""

from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from ....spaces.fp8 import BlocksGeometry
from ....spaces.gemm_args import PersistentGemmArgs
from ...common import ptx
from ...common.flow import Registers, loop, repeat, select
from ..scheduler import jobs
from . import pipeline, scale_places, scales
from .pipeline import WorkTile


class Copy(NamedTuple):
    """A scale that a lane copies in each k-tile."""

    source: Int64
    """At the start of K."""
    step: Int64
    target: Int32
    """In the first stage."""
    wanted: Any = True


def copies_of(g: BlocksGeometry, args: PersistentGemmArgs, work_tile: WorkTile) -> list[Copy]:
    lane = cute.arch.lane_idx()
    a, b = (scales.start(g, 0, 0, x) + 4 * lane for x in "ab")
    first, second = scale_places.of_halves(g, args, work_tile)

    def each_row(rows: scale_places.Rows, count: int, target: Int32) -> list[Copy]:
        downs = range(0, count, 32)
        return [Copy(rows.address(lane + x), rows.scale.k, target + 4 * x) for x in downs]

    found = each_row(scale_places.of_a(args, work_tile), g.a.rows, a)
    if g.scales_columns:
        return found + each_row(first, g.b.rows, b)
    source = select(lane == 0, first.address(0), second.address(0))
    return [*found, Copy(source, select(lane == 0, first.scale.k, second.scale.k), b, lane < 2)]


def load(g: BlocksGeometry, args: PersistentGemmArgs, work_tile: WorkTile) -> None:
    copies, first = copies_of(g, args, work_tile), Int64(work_tile.first_k_tile)
    sources = Registers(*(x.source + first * x.step for x in copies), kind=Int64)
    place = Registers(*pipeline.stage_and_phase(g, work_tile.position), kind=Int32)
    for _ in loop(0, work_tile.k_tiles, 1):
        stage, phase = place.get()
        cute.arch.mbarrier_wait(pipeline.empty(g, stage), phase ^ 1)
        for copy, source in zip(copies, sources.get(), strict=True):
            ptx.asm(scales.COPY, copy.target + stage * g.scale_bytes, source, Int32(copy.wanted))
        ptx.arrive_after_copies(pipeline.full(g, stage))
        sources.add(*(x.step for x in copies))
        place.set(*pipeline.advance(g, stage, phase))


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
