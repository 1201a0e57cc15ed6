"""The persistent kernel's fused epilogue, from a warp's accumulators to global memory.

A warp passes its bands of 16 rows through shared memory in pieces of 32 columns, so that a lane
gets four neighbouring columns of every fourth row. The loop over the pieces is rolled, and holds
each activation's code once. A gated tile has the gate's columns in its first half and up's in its
second (see `ring`); they are interleaved on their way into shared memory.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32

from ...spaces.tiled import Geometry
from ..common import fused, packed, partials, ptx
from ..common.output import Place, Scales
from .ring import Slab
from .staging import bands, buffer
from .tile_store import Epilogue

EARLY_STEPS = 32
"""In ping-pong, a longer job would lose its prefetched C from the L2 before it needs it."""


def per_band(g: Geometry) -> int:
    return -(-g.b.rows // 32)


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


@cute.jit
def stage_piece(g: Constexpr, acc: cute.Tensor, piece: Int32, first: Constexpr = 0) -> None:
    for known in cutlass.range_constexpr(first, bands(g) * per_band(g)):
        if piece == known:
            stage(g, acc, known // per_band(g), known % per_band(g) * 32)


def staged_sums(g: Geometry, lane: Int32, done: Any, rows: int) -> cute.Tensor:
    """Of the staged piece, `rows` of this lane's rows, from row `done` on."""
    sums = cute.make_rmem_tensor((4, rows), Float32)
    first = buffer(g, 0) + 4 * word(lane >> 3, lane % 8 * 4) + 128 * done
    for i in range(rows):
        for j, value in enumerate(ptx.load("ld.shared.f32", first + 512 * i, Float32, 4)):
            sums[j, i] = value
    return sums


def locate(g: Geometry, args: Any, at: Place, lane: Int32, piece: Int32) -> packed.Rows:
    """A lane's block of a piece. That of the piece after the last is out of range."""
    band = sum(Int32(piece >= i * per_band(g)) for i in range(1, bands(g)))
    left = (piece - band * per_band(g)) * 32 + lane % 8 * 4
    here = Place(at.batch, at.row + band * 64 * g.team + (lane >> 3), at.col + left)
    return packed.Rows(here, Int32((left < g.b.rows) & (here.col < args.n)) * (args.m - here.row))


@cute.jit
def store_any(g: Constexpr, args: Any, alpha: Float32, acc: cute.Tensor, at: Place) -> None:
    """With any C, types and strides. It takes two of a lane's rows at a time, to save registers."""
    lane = cute.arch.lane_idx()
    for piece in cutlass.range(bands(g) * per_band(g), unroll=1):
        stage_piece(g, acc, piece)
        cute.arch.sync_warp()
        first, rows = locate(g, args, at, lane, piece)
        bias = fused.load_bias(g.dtype, g.epilogue, args, first)
        for done in cutlass.range(0, cutlass.min(rows, 16), 8, unroll=1):
            sums, here = staged_sums(g, lane, done, 2), first._replace(row=first.row + done)
            fused.finish(g.dtype, g.epilogue, args, alpha, bias, sums, here, 4, rows - done)
        cute.arch.sync_warp()


@cute.jit
def store_packed(g: Constexpr, args: Any, alpha: Float32, acc: cute.Tensor, at: Place) -> None:
    """For `args.packed`. While a piece is activated, the next is staged and its inputs load."""
    lane, words = ptx.pin(cute.arch.lane_idx()), packed.make_inputs(g.epilogue, 4)
    rows = locate(g, args, at, lane, Int32(0))
    packed.fetch(g.epilogue, args, rows, 4, words)
    stage(g, acc, 0, 0)
    for piece in cutlass.range(bands(g) * per_band(g), unroll=1):
        cute.arch.sync_warp()
        sums, inputs = staged_sums(g, lane, 0, 4), packed.widened(g.dtype, words)
        cute.arch.sync_warp()
        following = locate(g, args, at, lane, piece + 1)
        packed.fetch(g.epilogue, args, following, 4, words)
        stage_piece(g, acc, piece + 1, 1)
        packed.finish(g.dtype, g.epilogue, args, alpha, inputs, sums, rows, 4)
        rows = following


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


@cute.jit
def store(
    g: Constexpr, targets: Any, args: Any, scales: Scales, acc: Any, bias: Any, at: Place
) -> None:
    """Finish and store a warp's rows of a tile, the first of which starts at `at`."""
    prefetch_rows(g, args, at, ~prefetches_early(g, args))
    if args.packed != 0:
        store_packed(g, args, scales.alpha, acc, at)
    else:
        store_any(g, args, scales.alpha, acc, at)


EPILOGUE = Epilogue(Place, load_bias, prefetch_c, partials.arrive, store)
