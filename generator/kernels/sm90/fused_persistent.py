"""`persistent` with a fused epilogue; `common.fused` has the formulas.

Each warp passes its bands of 16 rows through shared memory, 32 columns at a time, so that a lane
gets four neighbouring columns of every fourth row. The loop over those pieces is rolled, and so
the kernel holds each activation's code once. In ping-pong the other consumer multiplies meanwhile.

A gated tile has the gate's columns in its first half, and up's in its second (see `ring`). They
are interleaved on their way into shared memory.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, GridConstant, Int32
from cutlass.experimental.cuda import TensorMap

from ...spaces.sm90 import Geometry
from ..common import fused, partials, ptx
from ..common.output import Place, Scales
from . import persistent
from .ring import Slab
from .tile_store import Epilogue, bands, buffer

EARLY_STEPS = 32
"""In ping-pong, a longer job would lose its prefetched C from the L2 before it needs it."""


@cute.kernel
def kernel(
    up: GridConstant[TensorMap],
    a: GridConstant[TensorMap],
    b: GridConstant[TensorMap],
    args: Any,
    g: Constexpr,
) -> None:
    ptx.keep(up, *args)
    persistent.run(g, (a, b, up), (), args, EPILOGUE)


def load_bias(g: Geometry, args: Any, slab: Slab) -> Int32:
    """Nothing is held over the multiply: each piece loads its own."""
    return Int32(0)


def prefetches_early(g: Geometry, args: Any) -> Any:
    return args.steps <= EARLY_STEPS if g.config.pingpong else cutlass.Boolean(True)


@cute.jit
def prefetch_rows(g: Constexpr, args: Any, at: Place, wanted: Any) -> None:
    lane = cute.arch.lane_idx()
    if wanted & (lane < 16 * bands(g)):
        row = at.row + lane % 16 + lane // 16 * 64 * g.team
        fused.prefetch_c(g.epilogue, args, at._replace(row=row), g.b.rows)


def prefetch_c(g: Geometry, args: Any, beta: Float32, at: Place) -> None:
    prefetch_rows(g, args, at, prefetches_early(g, args))


def word(row: Int32, col: Int32) -> Int32:
    """Where an element of a piece is staged. The swizzle keeps every access free of conflicts."""
    return 32 * row + (col ^ (16 * (row & 1) + 4 * (row & 2)))


def stage(g: Geometry, acc: cute.Tensor, band: int, left: int) -> None:
    """Put the piece of `band` that starts at column `left` into the warp's buffer."""
    lane = cute.arch.lane_idx()
    columns = 16 if g.b.halves else 8  # that one store of the warp covers
    for right in range(0, min(32, g.b.rows - left), columns):
        address = buffer(g, 0) + 4 * word(lane // 4, right + columns // 4 * (lane % 4))
        for lower in (0, 1):
            i = band * g.b.rows // 2 + (left + right) // columns * 4 + 2 * lower
            indices = (i, i + g.b.rows // 4, i + 1, i + 1 + g.b.rows // 4)
            values = [acc[j] for j in (indices if g.b.halves else indices[::2])]
            ptx.store("st.shared.f32", address + 1024 * lower, values)


def rows_in_flight(g: Geometry) -> int:
    """Of a lane's four, as many as the registers beside the accumulators can hold."""
    spare = (g.registers[0] if g.registers else 248) - g.accumulators
    each = {"act": 8, "gated": 8, "dact": 10, "dgated": 12}[g.epilogue or ""]
    return max(rows for rows in (1, 2, 4) if rows == 1 or 24 + each * rows <= spare)


@cute.jit
def store(
    g: Constexpr, targets: Any, args: Any, scales: Scales, acc: Any, bias: Any, at: Place
) -> None:
    """Finish and store a warp's rows of a tile, the first of which starts at `at`."""
    prefetch_rows(g, args, at, ~prefetches_early(g, args))
    per_band, height, lane = -(-g.b.rows // 32), rows_in_flight(g), cute.arch.lane_idx()
    end = cutlass.min(at.col + g.b.rows, args.n)
    for piece in cutlass.range(bands(g) * per_band, unroll=1):
        for known in cutlass.range_constexpr(bands(g) * per_band):
            if piece == known:
                stage(g, acc, known // per_band, known % per_band * 32)
        cute.arch.sync_warp()
        top = at.row + piece // per_band * 64 * g.team
        col = at.col + piece % per_band * 32 + lane % 8 * 4
        if (col < end) & (top < args.m):
            shift = fused.load_bias(g.dtype, g.epilogue, args, Place(at.batch, top, col))
            for done in cutlass.range(0, 16, 4 * height, unroll=1):
                row = done + lane // 8
                sums = cute.make_rmem_tensor((4, height), Float32)
                for i in cutlass.range_constexpr(height):
                    address = buffer(g, 0) + 4 * word(row, lane % 8 * 4) + 512 * i
                    four = ptx.load("ld.shared.f32", address, Float32, 4)
                    for j in cutlass.range_constexpr(4):
                        sums[j, i] = four[j]
                here, rows = Place(at.batch, top + row, col), args.m - top - row
                fused.finish(g.dtype, g.epilogue, args, scales.alpha, shift, sums, here, 4, rows)
        cute.arch.sync_warp()


EPILOGUE = Epilogue(Place, load_bias, prefetch_c, partials.arrive, store)
