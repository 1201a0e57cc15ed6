"""The loader of a w4 GEMM: one lane, which asks TMA for x and the weights."""

from typing import Any, cast

import cutlass.cute as cute
from cutlass import AddressSpace, Int32, Int64
from cutlass.experimental import primitives as prims

from ...spaces.w4 import PANEL, W4Args, W4Geometry
from ..common import ptx, target
from ..common.flow import Registers, least, loop, select, when
from ..gemm.mainloop.pipeline import advance
from .tiles import Work, stage_at


def data_boxes(g: W4Geometry, maps: Any, work: Work, step: Int32) -> list[tuple[Any, list[Int32]]]:
    """Each half's tensor map and coordinates, which count 16-bit words."""
    boxes = []
    for half in work.halves:
        address = half.choose([ptx.address_of(x.get_ptr()) for x in maps])
        source = cute.make_ptr(Int64, address, AddressSpace.generic, assumed_align=64).llvm_ptr
        boxes.append((source, [step * (g.depth // 4), half.first_row, work.tokens.expert]))
    return boxes


def prefetch(g: W4Geometry, maps: Any, args: W4Args, work: Work) -> None:
    """Draw the first weights into the L2. Unlike a load, that is safe before the PDL wait."""
    count = select(work.tokens.first == 0, least(args.prefetch_steps, work.steps), 0)
    for step in loop(work.first_step, work.first_step + count, 1):
        with cute.arch.elect_one():
            for source, at in data_boxes(g, maps, work, step):
                prims.cp_async_bulk_tensor_prefetch(source, at, [])


def load(g: W4Geometry, x_map: Any, maps: Any, args: W4Args, work: Work) -> None:
    end, position = work.first_step + work.steps, Registers(0, 0, kind=Int32)
    signal_step = end - least(args.lead_steps + 1, work.steps)
    with cute.arch.elect_one():
        for source, _ in [(x_map.get_ptr(), None), *data_boxes(g, maps, work, work.first_step)]:
            prims.prefetch_tensormap(source)
    target.wait_for_previous()

    for step in loop(work.first_step, end, 1):
        number, phase = position.get()
        stage, boxes = stage_at(g, number), data_boxes(g, maps, work, step)
        starts = [stage.data, stage.data + g.data_bytes // 2]
        for k in range(0, g.depth, PANEL):
            boxes.append((x_map.get_ptr(), [step * g.depth + k, work.tokens.first, Int32(0)]))
            starts.append(stage.x + 2 * k * g.tokens)
        cute.arch.mbarrier_wait(stage.empty, phase ^ 1)
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(stage.full, args.stage_bytes)
            for start, (source, at) in zip(starts, boxes, strict=True):
                prims.cp_async_bulk_tensor_shared_cluster_global(
                    ptx.shared(start).llvm_ptr, source, at, stage.full.llvm_ptr, []
                )
        with when(step == signal_step):
            target.start_next()
        position.set(*advance(cast(Any, g), number, phase))
