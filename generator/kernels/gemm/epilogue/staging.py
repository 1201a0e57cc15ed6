"""A consumer warp's part of a tile on its way out: rounded to 16 bits, a chunk at a time.

A warp holds bands of 16 rows (see `wgmma.multiply`). A chunk is up to 64 columns of a band,
and fills one of the warp's own buffers in shared memory.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32
from cutlass.experimental import primitives as prims

from ....spaces.tiled import STORE_BUFFER_BYTES, STORE_COLUMNS, Geometry
from ...common import ptx
from .output import Place


class Chunk(NamedTuple):
    number: int
    top: int
    left: int
    width: int
    words: range
    """Which pairs of a thread's accumulators it holds."""


def bands(g: Geometry) -> int:
    return g.a.rows // (64 * g.team)


def chunks(g: Geometry) -> list[Chunk]:
    found: list[Chunk] = []
    for band in range(bands(g)):
        for left in range(0, g.b.rows, STORE_COLUMNS):
            width, first = min(STORE_COLUMNS, g.b.rows - left), (band * g.b.rows + left) // 4
            words = range(first, first + width // 4)
            found.append(Chunk(len(found), 64 * g.team * band, left, width, words))
    return found


def buffer(g: Geometry, index: int) -> Int32:
    slot = ptx.warp_index() * g.store_buffers + index % g.store_buffers
    return ptx.shared_base() + g.pipeline_bytes + slot * STORE_BUFFER_BYTES


def rounded(g: Geometry, acc: cute.Tensor, words: range, movable: bool = True) -> list[Int32]:
    return [ptx.pack(g.dtype, acc[2 * i], acc[2 * i + 1], movable) for i in words]


def stage(words: Sequence[Int32], start: Int32, pitch: int, first_unit: int = 0) -> None:
    """Write a chunk as rows of `pitch` elements. At 64, unit u of row r goes to u ^ r % 8."""
    lane = cute.arch.lane_idx()
    row, right = lane % 16, lane // 16
    for i in range(0, len(words), 4):
        unit = first_unit + i // 2 + right
        if pitch == STORE_COLUMNS:
            unit ^= row % 8
        address = start + 2 * pitch * row + 16 * unit
        prims.stmatrix(ptx.shared(address).llvm_ptr, words[i : i + 4], prims.MMALayout.ROW)


@cute.jit
def send_staged(
    g: Constexpr, target: Any, chunk: Constexpr, write: Constexpr, at: Place, pending: Constexpr
) -> None:
    """Have `write(start)` fill the chunk's buffer, and store that by TMA.

    First wait until only `pending` earlier stores still read their buffers, unless it is None.
    """
    if cutlass.const_expr(pending is not None):
        cute.arch.cp_async_bulk_wait_group(pending, read=True)
        cute.arch.sync_warp()
    write(buffer(g, chunk.number))
    cute.arch.fence_proxy("async.shared", space="cta")
    cute.arch.sync_warp()
    pointer, source = target.get_ptr(), ptx.shared(buffer(g, chunk.number)).llvm_ptr
    with cute.arch.elect_one():
        corner = [at.col + chunk.left, at.row + chunk.top, at.batch]
        prims.cp_async_bulk_tensor_global_shared_cta(pointer, source, corner)
        cute.arch.cp_async_bulk_commit_group()


def send(g: Geometry, d: Any, d_edge: Any, chunk: Chunk, words: Any, at: Place) -> None:
    """Store a chunk by TMA. A tile's chunks must be sent in order."""
    pending: int | None = g.store_buffers - 1
    if chunk.number < g.store_buffers:
        pending = None if chunk.number else 0
    write = functools.partial(stage, words, pitch=chunk.width)
    send_staged(g, d if chunk.width == STORE_COLUMNS else d_edge, chunk, write, at, pending)
