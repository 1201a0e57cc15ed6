"""`wgmma.multiply` for FP8: the sum over K of scale_a * scale_b * (A's block @ B's block).

The ring holds pairs of FP8 elements as if they were one of 16 bits, so a panel is 128 of K.
Hopper's FP8 accumulator drops low bits, so each panel's product starts from zero, and is then added
to a total in fp32. While one warpgroup adds, the others keep the tensor cores busy.
"""

import math
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from quack_aot.core.problem import FP8_PAIRS, SCALE_BLOCK

from ...spaces.tiled import Geometry
from ..common import ptx
from ..tiled import ring, scales
from ..tiled.ring import Slab

LINE_BYTES = 128
DESCRIPTOR = 1 << 62 | (8 * LINE_BYTES >> 4) << 32 | 1 << 16
"""But for its address: the 128-byte swizzle, and the step from eight lines to the next."""


def multiply_panel(g: Geometry, types: str, a: Int32, b: Int32, product: cute.Tensor) -> None:
    """Of the 64 lines at `a` and all those at `b`. One statement, so nothing precedes the wait."""
    count = g.b.rows // 2
    registers = ", ".join(f"${i}" for i in range(count))
    opcode = f"wgmma.mma_async.sync.aligned.m64n{g.b.rows}k32.f32.{types} {{{registers}}}"
    slices = [
        f"{opcode}, ${count + 2 * k}, ${count + 2 * k + 1}, {min(k, 1)}, 1, 1;" for k in range(4)
    ]
    ending = "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
    text = " ".join(["wgmma.fence.sync.aligned;", *slices, ending])
    descriptors = [Int64((x >> 4 & 0x3FFF) + 2 * k) | DESCRIPTOR for k in range(4) for x in (a, b)]
    for i, value in enumerate(ptx.asm(text, *descriptors, out=[Float32] * count)):
        product[i] = value


@cute.jit
def multiply_as_typed(g: Constexpr, args: Any, a: Int32, b: Int32) -> cute.Tensor:
    product = cute.make_rmem_tensor(g.b.rows // 2, Float32)
    if args.types == 0:
        multiply_panel(g, FP8_PAIRS[0], a, b, product)
    elif args.types == 1:
        multiply_panel(g, FP8_PAIRS[1], a, b, product)
    else:
        multiply_panel(g, FP8_PAIRS[2], a, b, product)
    return product


def load_scale(address: Int32, wanted: Any) -> Float32:
    """Or 1."""
    (value,) = ptx.load("ld.shared.f32", address, Float32, when=wanted)
    return Float32(cutlass.select_(wanted, value, Float32(1)))


def row_scales(g: Geometry, stage: Int32, panel: int, top: Int32, wanted: Any) -> list[Float32]:
    """Of this thread's two rows, in its warpgroup's 64 from `top`."""
    row = top + 16 * (ptx.warp_index() & 3) + (cute.arch.lane_idx() >> 2)
    return [load_scale(scales.start(g, stage, panel, "a") + 4 * (row + x), wanted) for x in (0, 8)]


def factors(g: Geometry, stage: Int32, panel: int, rows: list[Float32]) -> Any:
    """Each accumulator's scale, where each column has its own."""
    first = scales.start(g, stage, panel, "b") + 8 * (cute.arch.lane_idx() & 3)
    for col in range(0, g.b.rows, 8):
        pair = ptx.load("ld.shared.f32", first + 4 * col, Float32, 2)
        yield from (row * x for row in rows for x in pair)


def run_scales(g: Geometry, stage: Int32, panel: int, wanted: Any) -> list[Float32]:
    """One for each run of columns that lies within a block wherever the tile is."""
    first, run = scales.start(g, stage, panel, "b"), math.gcd(g.b.rows, SCALE_BLOCK)
    return [load_scale(first + 4 * col, wanted) for col in range(0, g.b.rows, run)]


def add_scaled(total: cute.Tensor, band: int, product: cute.Tensor, each: Any) -> None:
    for i, factor in enumerate(each):
        total[band * cute.size(product) + i] += factor * product[i]


def spread(g: Geometry, rows: list[Float32], runs: list[Float32]) -> list[Float32]:
    """As `factors`, from the scales of runs."""
    repeats = g.b.rows // 8 // len(runs)
    return [x for run in runs for x in [row * run for row in rows for _ in range(2)] * repeats]


@cute.jit
def add_panel(
    g: Constexpr,
    args: Any,
    total: cute.Tensor,
    stage: Int32,
    panel: Constexpr,
    band: Constexpr,
    member: Int32,
) -> None:
    top, (a, b) = 64 * (band * g.team + member), ring.starts(g, stage)
    rows = row_scales(g, stage, panel, top, args.by_blocks != 0)
    runs = run_scales(g, stage, panel, args.by_blocks != 0)
    a, b = a + LINE_BYTES * (panel * g.a.rows + top), b + LINE_BYTES * panel * g.b.rows
    product = multiply_as_typed(g, args, a, b)
    if (args.by_blocks != 0) & (args.b_scale_shift == 0):
        add_scaled(total, band, product, factors(g, stage, panel, rows))
    else:
        add_scaled(total, band, product, spread(g, rows, runs))


def scale_total(g: Geometry, total: cute.Tensor, stage: Int32, member: Int32) -> None:
    for band in range(g.a.rows // (64 * g.team)):
        rows = row_scales(g, stage, 0, 64 * (band * g.team + member), cutlass.Boolean(True))
        for i, factor in enumerate(factors(g, stage, 0, rows)):
            total[band * g.b.rows // 2 + i] *= factor


@cute.jit
def multiply(g: Constexpr, args: Any, member: Int32, slab: Slab) -> cute.Tensor:
    total = cute.make_rmem_tensor(g.accumulators, Float32)
    total.fill(0.0)
    stage, lap = ring.stage_and_lap(g, slab.position)
    last = stage
    for step in cutlass.range(slab.steps, unroll=1):
        cute.arch.mbarrier_wait(ring.full(g, stage), lap)
        for panel in cutlass.range_constexpr(g.a.panels):
            for band in cutlass.range_constexpr(g.a.rows // (64 * g.team)):
                add_panel(g, args, total, stage, panel, band, member)
        cute.arch.sync_warp()
        if step < slab.steps - 1:
            ring.release(g, stage)
        last = stage
        stage, lap = ring.advance(g, stage, lap)
    if args.by_blocks == 0:
        scale_total(g, total, last, member)
    cute.arch.sync_warp()
    ring.release(g, last)
    return total
