"""FP8's scales on their way through the ring. `args` holds `signatures.SCALES`.

A stage has room for a float for each row of either operand, for each of its panels, which are 128
elements of K. The loader's lanes copy them, and each arrives at `full`. Scales that do not change
along K come only with a slab's last step. Of `b`'s blocks, only a run's first row gets its scale.

The loader has one step's time for this, so all that a slab's steps share is worked out before them.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64, Uint32

from ...spaces.tiled import Geometry
from ..common import ptx

COPY = "{ .reg .pred p; setp.ne.s32 p, $2, 0; @p cp.async.ca.shared.global [$0], [$1], 4; }"


class Source(NamedTuple):
    """Where one operand's scales are, for one slab and one lane."""

    entry: Int64
    rows: list[Int32]
    """Of the scale, for every 32nd row of the tile from the lane's own."""


def start(g: Geometry, stage: Int32, panel: int, operand: str) -> Int32:
    before = panel * (g.a.rows + g.b.rows) + (g.a.rows if operand == "b" else 0)
    return ptx.shared_base() + g.scales_offset + stage * g.scale_bytes + 4 * before


def in_runs(args: Any) -> Any:
    return (args.by_blocks != 0) & (args.b_scale_shift != 0)


def locate(g: Geometry, args: Any, slab: Any) -> tuple[Source, ...]:
    """`a`'s, `b`'s, and that of `b`'s runs. Rows past the last take the last one's scale."""

    def source(operand: str, spacing: int) -> Source:
        fields = "", "_batch", "_shift", "_last"
        base, batch, shift, last = (getattr(args, f"{operand}_scale{x}") for x in fields)
        first = getattr(slab, f"{operand}_row") + spacing * cute.arch.lane_idx()
        downs = range(0, getattr(g, operand).rows, 32 * spacing)
        rows = [ptx.pin(cutlass.min(first + x, last) >> shift) for x in downs]
        return Source(ptx.pin(base + Int64(slab.batch) * batch), rows)

    return source("a", 1), source("b", 1), source("b", g.scale_run)


def copy(
    g: Geometry, args: Any, source: Source, stage: Int32, step: Int32, operand: str, spacing: int
) -> None:
    """`step` counts from the start of K. Blocks past the last take the last one's scale."""
    pitch, along = (getattr(args, f"{operand}_scale_{x}") for x in ("row", "k"))
    own, rows = spacing * cute.arch.lane_idx(), getattr(g, operand).rows
    for panel in range(g.a.panels):
        block = cutlass.min(step * g.a.panels + panel, args.last_block)
        first = source.entry + Int64(Uint32(block)) * along
        for i, row in enumerate(source.rows):
            down = 32 * spacing * i
            target = start(g, stage, panel, operand) + 4 * (down + own)
            ptx.asm(COPY, target, first + Int64(Uint32(row)) * pitch, Int32(own < rows - down))


@cute.jit
def load(
    g: Constexpr, args: Any, sources: Any, slab: Any, stage: Int32, step: Int32, full: Any
) -> None:
    a, b, runs = sources
    if step == 0:
        cute.arch.griddepcontrol_wait()
    if (args.by_blocks != 0) | (step == slab.steps - 1):
        copy(g, args, a, stage, slab.first_step + step, "a", 1)
        if in_runs(args):
            copy(g, args, runs, stage, slab.first_step + step, "b", g.scale_run)
        else:
            copy(g, args, b, stage, slab.first_step + step, "b", 1)
        ptx.arrive_after_copies(full)
    elif cute.arch.lane_idx() == 0:
        ptx.asm("mbarrier.arrive.shared.b64 _, [$0], 32;", Int32(full.toint()))
