"""`tile_store` for consumers that share a tile, and have registers to spare.

All of them end a tile at once, on every SM, and the L2 takes microseconds over such a burst. So a
warp only rounds its results, and starts on its next tile. It sends them between its k-tiles.

`targets` are the two tensor maps, and the warp's `HeldResults`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32

from ....spaces.tiled import Geometry
from . import staging, tile_store
from .output import Place


class HeldResults(NamedTuple):
    """The end of the last tile, as far as the registers reach."""

    words: cute.Tensor
    at: cute.Tensor
    due: cute.Tensor
    """The number of the next chunk to send."""

    def place(self) -> Place:
        return Place(self.at[0], self.at[1], self.at[2])


def late_chunks(g: Geometry) -> list[staging.Chunk]:
    return [x for x in staging.chunks(g) if x.words[0] >= g.accumulators // 2 - g.late_words]


def nothing_held(g: Geometry) -> HeldResults:
    held = HeldResults(*(cute.make_rmem_tensor(x, Int32) for x in (g.accumulators // 2, 3, 1)))
    held.words.fill(0)
    held.at.fill(0)
    held.due.fill(len(staging.chunks(g)))
    return held


def hold(g: Geometry, d: Any, d_edge: Any, held: HeldResults, acc: cute.Tensor, at: Place) -> None:
    late = late_chunks(g)
    for chunk in staging.chunks(g)[: late[0].number]:
        staging.send(g, d, d_edge, chunk, staging.rounded(g, acc, chunk.words), at)
    for chunk in late:
        for i, word in zip(chunk.words, staging.rounded(g, acc, chunk.words), strict=True):
            held.words[i] = word
    held.at[0], held.at[1], held.at[2] = at.batch, at.row, at.col
    held.due[0] = Int32(late[0].number)


def send_held(g: Geometry, targets: Any, chunk: staging.Chunk) -> None:
    d, d_edge, held = targets
    staging.send(g, d, d_edge, chunk, [held.words[x] for x in chunk.words], held.place())


class Sender(NamedTuple):
    """How a warp sends what it holds. The last of the `targets` is its `HeldResults`."""

    chunks: Callable[[Geometry], list[staging.Chunk]]
    """Those that are held, which end the tile."""
    send: Callable[[Geometry, Any, staging.Chunk], None]
    parity: int
    """Of the k-tiles after which one is sent."""


@cute.jit
def send_next(sender: Constexpr, g: Constexpr, targets: Any) -> None:
    due, send, chunks = targets[-1].due, sender.send, sender.chunks(g)
    for i in cutlass.range_constexpr(len(chunks)):
        if due[0] == chunks[i].number:
            send(g, targets, chunks[i])
    due[0] += 1


@cute.jit
def between_k_tiles(sender: Constexpr, g: Constexpr, targets: Any, k_tile: Int32) -> None:
    """Sending at every other k-tile leaves TMA the time to empty a buffer."""
    if (targets[-1].due[0] < len(staging.chunks(g))) & (k_tile & 1 == sender.parity):
        send_next(sender, g, targets)


@cute.jit
def send_rest(sender: Constexpr, g: Constexpr, targets: Any) -> None:
    for _ in cutlass.range(targets[-1].due[0], len(staging.chunks(g)), unroll=1):
        send_next(sender, g, targets)
    targets[-1].words.fill(0)  # which frees their registers


def sending(hooks: Any, sender: Sender, store: Callable[..., None]) -> Any:
    """An epilogue's hooks, with a `store` that holds results and a sender for them."""
    return hooks._replace(
        store=store,
        between_k_tiles=functools.partial(between_k_tiles, sender),
        catch_up=functools.partial(send_rest, sender),
    )


METHODS = tile_store.METHODS._replace(by_tma=hold)
HOOKS = sending(
    tile_store.HOOKS,
    Sender(late_chunks, send_held, 0),
    functools.partial(tile_store.store, METHODS),
)
