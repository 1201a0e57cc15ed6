"""`late_store` for consumers that have registers to spare only while their first WGMMAs run.

A warp sends its whole share of the last tile then. Each proxy fence and each commit is a slow
round trip, so the chunks that fill its buffers share one of each.
"""

from typing import Any

import cutlass.cute as cute
from cutlass import Int32
from cutlass.experimental import primitives as prims

from ....spaces.tiled import Geometry
from ...common import ptx
from ...common.flow import when
from . import late_store, staging
from .output import Place


def send(g: Geometry, target: Any, chunks: list[staging.Chunk], words: Any, at: Place) -> None:
    cute.arch.cp_async_bulk_wait_group(0, read=True)
    cute.arch.sync_warp()
    for chunk in chunks:
        staging.stage([words[x] for x in chunk.words], staging.buffer(g, chunk.number), chunk.width)
    cute.arch.fence_proxy("async.shared", space="cta")
    cute.arch.sync_warp()
    with cute.arch.elect_one():
        for chunk in chunks:
            source = ptx.shared(staging.buffer(g, chunk.number)).llvm_ptr
            corner = [at.col + chunk.left, at.row + chunk.top, at.batch]
            prims.cp_async_bulk_tensor_global_shared_cta(target.get_ptr(), source, corner)
        cute.arch.cp_async_bulk_commit_group()


def send_all(g: Geometry, targets: Any, k_tile: Any = None) -> None:
    (target, _, held), chunks = targets, staging.chunks(g)
    with when(held.due[0] == 0):
        at = held.place()
        for first in range(0, len(chunks), g.store_buffers):
            send(g, target, chunks[first : first + g.store_buffers], held.words, at)
    held.due[0] = Int32(len(chunks))
    held.words.fill(0)  # which frees their registers


HOOKS = late_store.HOOKS._replace(between_k_tiles=send_all, catch_up=send_all)
