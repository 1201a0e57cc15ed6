"""`fused_store` in groups along M, for any epilogue."""

from typing import Any

from cutlass import Int32
from cutlass.cute import Tensor, arch

from ....spaces.gemm_args import PersistentGemmArgs
from ....spaces.tiled import Geometry
from ...common import ptx
from ...common.flow import either, loop
from . import fused_store, packed
from .blocks import BlockRows
from .output import AlphaBeta, Place
from .staging import bands
from .tile_store import StoreHooks

HALVES = 0, 8
"""The first row of each half of a piece."""


def hooks(g: Geometry) -> StoreHooks:
    """A row reduction's partial sums count rows through all the groups, as one batch entry.

    So an epilogue that has one cannot have a row vector for each group.
    """
    found = fused_store.HOOKS
    if g.fusion.reductions:
        found = found._replace(first_place=lambda _, row, col: Place(Int32(0), row, col))
    is_heavy = g.fusion.reductions or any(x.width > 1 for x in g.fusion.inputs)
    return found._replace(store=store) if is_heavy else found


def store(
    g: Geometry,
    targets: Any,
    args: PersistentGemmArgs,
    scales: AlphaBeta,
    acc: Tensor,
    bias: Any,
    at: Place,
) -> None:
    fused_store.prefetch_rows(g, args, at, ~fused_store.prefetches_early(g, args))
    either(
        args.packed != 0,
        lambda: store_in_halves(g, args, scales, acc, at),
        lambda: fused_store.store_any(g, args, scales, acc, at),
    )


def lower(rows: BlockRows, down: int) -> BlockRows:
    return BlockRows(rows.first._replace(row=rows.first.row + down), rows.left - down)


def store_in_halves(
    g: Geometry, args: PersistentGemmArgs, scales: AlphaBeta, acc: Tensor, at: Place
) -> None:
    """As `store_packed`, two of a lane's rows at a time, which takes fewer registers."""
    lane, epilogue = ptx.pin(arch.lane_idx()), g.fusion
    fetched = [packed.make_words(epilogue, 2) for _ in HALVES]
    for down, words in zip(HALVES, fetched, strict=True):
        rows = fused_store.locate(g, args, at, lane, Int32(0))
        packed.fetch(epilogue, args, lower(rows, down), 4, words)
    fused_store.stage(g, acc, 0, 0)
    for piece in loop(0, bands(g) * fused_store.per_band(g), 1):
        arch.sync_warp()
        staged = [fused_store.staged_sums(g, lane, down, 2) for down in HALVES]
        arch.sync_warp()
        fused_store.stage_piece(g, acc, piece + 1, 1)
        rows, following = (fused_store.locate(g, args, at, lane, piece + x) for x in (0, 1))
        for down, words, sums in zip(HALVES, fetched, staged, strict=True):
            given = packed.widened(g.dtype, epilogue, args, words)
            packed.fetch(epilogue, args, lower(following, down), 4, words)
            packed.finish(g.dtype, epilogue, args, scales, given, sums, lower(rows, down), 4)
