"""A gated epilogue for consumers that share a tile, with nothing but A @ B to activate.

A thread holds the gate's and up's sums of the same columns (see `pipeline`), so it activates them
in its registers, and sends the result at once by TMA. It keeps the rounded pre-activation, and
sends that between the next tile's k-tiles, for the reason that `late_store` gives. Each warp
stores its own rows through its own two buffers, so there is no barrier.

A launch with no `by_tma` takes `fused_store`'s path. The bits are the same.
"""

import functools
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32

from ....spaces.joined import GatedGemmArgs
from ....spaces.tiled import STORE_COLUMNS, Geometry
from ...common import ptx
from . import fused, fused_store, late_store, staging
from .late_store import HeldResults
from .lazy import Lazy, MaybeAbsent
from .output import AlphaBeta, Place

CHUNK_WORDS = STORE_COLUMNS // 4
"""A thread's share of a chunk: 16 rows of 64 interleaved columns."""


class Targets(NamedTuple):
    preact: Any
    postact: Any
    held: HeldResults


def chunk_count(g: Geometry) -> int:
    return g.b.rows // STORE_COLUMNS


def activate(g: Geometry, args: GatedGemmArgs, acc: cute.Tensor, chunk: int) -> list[list[Int32]]:
    """A chunk's rounded pre-activation and result. Each pair of a gate's sums is a block's row."""
    sums = cute.make_rmem_tensor((4, CHUNK_WORDS // 2), Float32)
    for row in range(CHUNK_WORDS // 2):
        for col in range(4):
            sums[col, row] = acc[CHUNK_WORDS * chunk + 2 * row + col // 2 + col % 2 * g.b.rows // 4]
    absent: dict[str, Lazy] = {
        x.name: MaybeAbsent((1, 1), x.absent or 0.0) for x in g.fusion.inputs
    }
    return [
        staging.rounded(g, values, range(cute.size(values) // 2))
        for _, values in fused.results(g.fusion, args, AlphaBeta(1.0, 0.0), sums, absent)
    ]


def hold(g: Geometry, targets: Targets, args: GatedGemmArgs, acc: Any, at: Place) -> None:
    held, results = targets.held, []
    for chunk in range(chunk_count(g)):
        preact, postact = activate(g, args, acc, chunk)
        for i, word in enumerate(preact):
            held.words[CHUNK_WORDS * chunk + i] = word
        results += postact
        if chunk % 2:
            whole, corner = staging.chunks(g)[chunk // 2], at._replace(col=at.col >> 1)
            staging.send(g, targets.postact, None, whole, results[-CHUNK_WORDS:], corner)
    held.at[0], held.at[1], held.at[2] = at.batch, at.row, at.col
    held.due[0] = Int32(args.out == 0) * chunk_count(g)


def stage_preact(words: list[Int32], start: Int32) -> None:
    """As `staging.stage`. But a thread has four neighbouring columns, which `stmatrix` has not."""
    lane = cute.arch.lane_idx()
    for i in range(CHUNK_WORDS // 2):
        row, unit = lane // 4 + i % 2 * 8, (i // 2 * 2 + lane % 4 // 2) ^ lane // 4
        address = start + 128 * row + 16 * unit + 8 * (lane % 2)
        ptx.store("st.shared.b32", address, words[2 * i : 2 * i + 2])


def send_preact(g: Geometry, targets: Targets, chunk: staging.Chunk) -> None:
    write = functools.partial(stage_preact, [targets.held.words[x] for x in chunk.words])
    staging.send_staged(g, targets.preact, chunk, write, targets.held.place(), 1)


@cute.jit
def store(
    g: Constexpr,
    targets: Targets,
    args: GatedGemmArgs,
    scales: AlphaBeta,
    acc: Any,
    bias: Any,
    at: Place,
) -> None:
    if (args.by_tma != 0) & (scales.alpha == 1.0):
        hold(g, targets, args, acc, at)
    else:
        fused_store.store(g, (), args, scales, acc, bias, at)


HOOKS = late_store.sending(
    fused_store.HOOKS, late_store.Sender(staging.chunks, send_preact, 1), store
)
