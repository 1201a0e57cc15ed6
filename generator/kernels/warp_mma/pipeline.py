"""The warp-MMA GEMM's main loop, for cards with no WGMMA.

Each block multiplies one tile over one part of K; `tiled.split` adds the parts up and stores them.
All its warps have the same role. In each step of K, while a warp multiplies one slice:

    it loads the next slice's fragments into its other set of registers;
    it asks the `Loader` for the tile that is `stages - 1` steps ahead.

A step has one block barrier, before its last slice. By then each warp has that slice in registers,
so the stage is free, and the next step refills it. The barrier also comes after the `Loader`'s wait
for the next stage, and so shows each thread's copies to the others.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32

from ...spaces.warp_mma import Geometry
from ..common import target
from ..tiled import cluster_sum, ring, split
from ..tiled.ring import Slab
from . import fragments
from .fragments import SLICE


class Loader(NamedTuple):
    """Each function takes the geometry first. Every thread calls them."""

    prepare: Callable
    """(operands, args, slab): before the previous kernel has ended."""
    request: Callable
    """(operands, args, slab, step, stage, piece, pieces): start one of the pieces of a tile.
    A step past the slab's last is asked for too, and must read nothing."""
    wait: Callable
    """(slab, step, stage, lap): for that tile. `stages - 2` later ones have been asked for."""


@cute.jit
def run(g: Constexpr, operands: Any, args: Any, loader: Constexpr, consume: Constexpr) -> None:
    work = split.find_work(g, args, target.rank_in_cluster())
    prepare, request, _ = loader
    prepare(g, operands, args, work.slab)
    target.wait_for_previous()
    for step in cutlass.range(g.stages - 1, unroll=1):
        request(g, operands, args, work.slab, step, step, 0, 1)
    consume(g, operands, args, work, functools.partial(multiply, loader=loader))
    split.leave(args)


def corner(g: Geometry, warp: Int32) -> tuple[Int32, Int32]:
    """The first row and column of a warp's rectangle."""
    (rows, cols), down = g.warp_tile, g.a.rows // g.warp_tile[0]
    return (warp & down - 1) * rows, (warp >> down.bit_length() - 1) * cols


def load_slice(g: Geometry, warp: Int32, stage: Int32, index: int, words: cute.Tensor) -> None:
    (row, col), (rows, cols), (a, b) = corner(g, warp), g.warp_tile, ring.starts(g, stage)
    loaded = fragments.load(g.a, a, row, rows, SLICE * index, is_b=False)
    loaded += fragments.load(g.b, b, col, cols, SLICE * index, is_b=True)
    for i, word in enumerate(loaded):
        words[i, index % 2] = word


def corners(g: Geometry) -> list[tuple[int, int]]:
    """Of the MMAs in a warp's rectangle, in the accumulators' order."""
    rows, cols = g.warp_tile
    return [(down, right) for down in range(0, rows, 16) for right in range(0, cols, 8)]


def multiply_slice(g: Geometry, words: cute.Tensor, index: int, acc: cute.Tensor) -> None:
    for i, (down, right) in enumerate(corners(g)):
        a, b = down // 4, (g.warp_tile[0] + right) // 4
        operands = [words[j, index % 2] for j in (a, a + 1, a + 2, a + 3, b, b + 1)]
        sums = fragments.mma(g.dtype, operands, [acc[4 * i + j] for j in range(4)])
        for j in range(4):
            acc[4 * i + j] = sums[j]


@cute.jit
def multiply(
    g: Constexpr, operands: Any, args: Any, slab: Slab, warp: Int32, loader: Constexpr
) -> None:
    _, request, wait = loader
    acc = cute.make_rmem_tensor(g.accumulators, Float32)
    acc.fill(0.0)
    words = cute.make_rmem_tensor((sum(g.warp_tile) // 4, 2), Int32)
    last = g.a.depth // SLICE - 1
    signal_step = cutlass.max(slab.steps - g.stages - args.lead_steps, 0)
    stage, lap, free = Int32(0), Int32(0), Int32(g.stages - 1)
    wait(g, slab, Int32(0), stage, lap)
    cute.arch.sync_threads()
    load_slice(g, warp, stage, 0, words)

    for step in cutlass.range(slab.steps, unroll=1):
        if step == signal_step:
            target.start_next()
        for index in cutlass.range_constexpr(last):
            load_slice(g, warp, stage, index + 1, words)
            request(g, operands, args, slab, step + g.stages - 1, free, index, last)
            multiply_slice(g, words, index, acc)
        free = stage
        stage, lap = ring.advance(g, stage, lap)
        wait(g, slab, step + 1, stage, lap)
        cute.arch.sync_threads()
        if step + 1 < slab.steps:
            load_slice(g, warp, stage, 0, words)
        multiply_slice(g, words, last, acc)

    # The sum takes the ring's place. The last barrier came after every load, and every read.
    lane, (row, col) = cute.arch.lane_idx(), corner(g, warp)
    row = cluster_sum.interleaved(g.a, row + (lane >> 2))
    col = cluster_sum.interleaved(g.b, col + 2 * (lane & 3))
    cluster_sum.stage(g, acc, row, col, corners(g))
