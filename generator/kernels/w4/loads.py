"""The loaders of a w4 GEMM. Each of their warps fills every fourth stage of the pipeline.

x and the weights come by TMA. Scales may have any alignment, type and group size, so the warp loads
them itself. For each row and unit it stores a word: the scale in x's type, and above it what the
format subtracts. The words of a row's four neighbouring units lie together.
"""

from typing import Any

import cutlass.cute as cute
from cutlass import AddressSpace, Int32, Int64
from cutlass.experimental import primitives as prims

from ...spaces.w4 import PANEL, W4Args, W4Geometry
from ..common import ptx, target
from ..common.flow import Registers, least, loop, select, when
from .formats import READERS
from .tiles import Stage, Work, row_of, stage_at

SECTOR_BYTES = 32
LOADERS = 4


def data_boxes(g: W4Geometry, maps: Any, work: Work, step: Int32) -> list[tuple[Any, list[Int32]]]:
    """Each half's tensor map and coordinates, which count 16-bit words."""
    boxes = []
    for half in work.halves:
        address = half.choose([ptx.address_of(x.get_ptr()) for x in maps])
        source = cute.make_ptr(Int64, address, AddressSpace.generic, assumed_align=64).llvm_ptr
        boxes.append((source, [step * (g.depth // 4), half.first_row, work.tokens.expert]))
    return boxes


def prefetch(g: W4Geometry, maps: Any, args: W4Args, work: Work) -> None:
    """The consumers draw the first weights into the L2, and all the block's scales.

    Unlike a load, that is safe before the wait for the previous kernel.
    """
    thread, reader = cute.arch.thread_idx()[0], READERS[g.format](args)
    if not g.grouped:
        count = select(work.tokens.first == 0, least(args.prefetch_steps, work.steps), 0)
        with when(ptx.warp_index() == 0):
            for step in loop(work.first_step, work.first_step + count, 1):
                with cute.arch.elect_one():
                    for source, at in data_boxes(g, maps, work, step):
                        prims.cp_async_bulk_tensor_prefetch(source, at, [])

    units = (x * g.units for x in (work.first_step, work.first_step + work.steps))
    start, end = (
        least(x >> reader.group_shift, args.groups - 1) * reader.scale_bytes for x in units
    )
    for half in work.halves:
        row = half.first_row + thread
        with when((thread < g.rows // 2) & (row < half.weight(args).rows) & (work.steps > 0)):
            scales = row_of(half.stack(args, "scale"), work.tokens.expert, row)
            for place in loop(start, end + SECTOR_BYTES, SECTOR_BYTES):
                ptx.asm("prefetch.global.L2 [$0];", scales + Int64(least(place, end)))


class Scales:
    """A lane takes one group of a row, or four of its units if it has more."""

    def __init__(self, g: W4Geometry, args: W4Args, work: Work) -> None:
        self.g, self.args, self.reader = g, args, READERS[g.format](args)
        lane = cute.arch.lane_idx()
        self.width_log2 = least(Int32(self.reader.group_shift), 2)
        lanes_log2 = g.units.bit_length() - 1 - self.width_log2
        row, self.pass_rows = lane >> lanes_log2, Int32(32) >> lanes_log2
        self.unit = (lane - (row << lanes_log2)) << self.width_log2
        self.place = 16 * ((self.unit >> 2) * g.rows + row) + 4 * (self.unit & 3)
        self.sources = [
            (
                ptx.pin(row_of(x.stack(args, "scale"), work.tokens.expert, x.first_row + row)),
                ptx.pin(Int32(x.stack(args, "scale").row)),
                ptx.pin(x.weight(args).rows - x.first_row - row),
            )
            for x in work.halves
        ]
        """For each half: the lane's first row of scales, their pitch, and the rows left."""

    def copy(self, stage: Stage, step: Int32) -> None:
        g, reader, size = self.g, self.reader, self.g.rows // 2
        group = step * g.units + self.unit >> reader.group_shift
        passes = next(x for x in (4, 3, 2, 1) if size * g.units // 128 % x == 0)
        for first in loop(0, size, passes * self.pass_rows):
            rows, loaded = [first + i * self.pass_rows for i in range(passes)], []
            for half, (start, pitch, count) in enumerate(self.sources):
                column = ptx.offset(start, group, reader.scale_bytes)
                inside = select(group < self.args.groups, count, 0)
                for row in rows:
                    bits = reader.load(ptx.offset(column, row, pitch), row < inside)
                    loaded.append((stage.scales + self.place + 16 * (half * size + row), bits))
            for address, bits in loaded:
                word = ptx.pack(g.dtype, reader.scale(bits), reader.offset(g.dtype, bits))
                for log2 in reader.width_logs:
                    ptx.store("st.shared.b32", address, [word] * 2**log2, self.width_log2 == log2)


def load(g: W4Geometry, x_map: Any, maps: Any, args: W4Args, work: Work, warp: Int32) -> None:
    scales = Scales(g, args, work)
    end = work.first_step + work.steps
    signal_step = end - least(args.lead_steps + 1, work.steps)
    with cute.arch.elect_one():
        for source, _ in [(x_map.get_ptr(), None), *data_boxes(g, maps, work, work.first_step)]:
            prims.prefetch_tensormap(source)
    target.wait_for_previous()

    phase = Registers(1, kind=Int32)
    for first in loop(work.first_step, end, g.stages):
        for number in loop(warp, least(end - first, g.stages), LOADERS):
            stage, step = stage_at(g, number), first + number
            cute.arch.mbarrier_wait(stage.empty, *phase.get())
            with cute.arch.elect_one():
                ask_for_boxes(g, x_map, maps, args, work, stage, step)
            scales.copy(stage, step)
            cute.arch.sync_warp()
            with cute.arch.elect_one():
                cute.arch.mbarrier_arrive(stage.full)
            with when(step == signal_step):
                target.start_next()
        phase.set(phase.get()[0] ^ 1)


def ask_for_boxes(
    g: W4Geometry, x_map: Any, maps: Any, args: W4Args, work: Work, stage: Stage, step: Int32
) -> None:
    cute.arch.mbarrier_arrive_and_expect_tx(stage.full, args.stage_bytes)
    boxes, starts = data_boxes(g, maps, work, step), [stage.data, stage.data + g.data_bytes // 2]
    for k in range(0, g.depth, PANEL):
        boxes.append((x_map.get_ptr(), [step * g.depth + k, work.tokens.first, Int32(0)]))
        starts.append(stage.x + 2 * k * g.tokens)
    for start, (source, at) in zip(starts, boxes, strict=True):
        prims.cp_async_bulk_tensor_shared_cluster_global(
            ptx.shared(start).llvm_ptr, source, at, stage.full.llvm_ptr, []
        )
