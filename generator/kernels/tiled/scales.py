"""FP8's scales on their way through the ring. `args` holds `signatures.SCALES`.

A stage has a float for each row of either operand, for each of its panels, which are 128 elements
of K. So every kind of scale looks alike to the consumers. The loader's lanes copy them, and each
arrives at `full`. Scales that do not change along K come only with a slab's last step.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64

from ...spaces.tiled import Geometry
from ..common import ptx

COPY = "{ .reg .pred p; setp.ne.s32 p, $2, 0; @p cp.async.ca.shared.global [$0], [$1], 4; }"


def start(g: Geometry, stage: Int32, panel: int, operand: str) -> Int32:
    before = panel * (g.a.rows + g.b.rows) + (g.a.rows if operand == "b" else 0)
    return ptx.shared_base() + g.scales_offset + stage * g.scale_bytes + 4 * before


def copy(g: Geometry, args: Any, slab: Any, stage: Int32, step: Int32, operand: str) -> None:
    """Rows and blocks past the last take the last one's scale."""
    fields = "", "_batch", "_row", "_k", "_shift", "_last"
    base, batch, pitch, along, shift, last = (getattr(args, f"{operand}_scale{x}") for x in fields)
    lane, rows = cute.arch.lane_idx(), getattr(g, operand).rows
    for panel in range(g.a.panels):
        block = cutlass.min((slab.first_step + step) * g.a.panels + panel, args.last_block)
        first = base + Int64(slab.batch) * batch + Int64(block) * along
        for down in range(0, rows, 32):
            row = cutlass.min(getattr(slab, f"{operand}_row") + down + lane, last) >> shift
            target = start(g, stage, panel, operand) + 4 * (down + lane)
            ptx.asm(COPY, target, first + Int64(row) * pitch, Int32(lane < rows - down))


@cute.jit
def load(g: Constexpr, args: Any, slab: Any, stage: Int32, step: Int32, full: Any) -> None:
    if step == 0:
        cute.arch.griddepcontrol_wait()
    if (args.by_blocks != 0) | (step == slab.steps - 1):
        copy(g, args, slab, stage, step, "a")
        copy(g, args, slab, stage, step, "b")
    ptx.arrive_after_copies(full)
