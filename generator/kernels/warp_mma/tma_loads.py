"""The `warp` family's `Loader`. The warps take turns to ask TMA for a whole tile.

It uses the `ring`'s `full` barriers. The block barrier of each step stands in for `empty`.
"""

from typing import Any

import cutlass.cute as cute
from cutlass import Constexpr, Int32, const_expr
from cutlass.experimental import primitives as prims

from ...spaces.warp_mma import Geometry
from ..common import ptx
from ..tiled import ring
from ..tiled.ring import Slab
from .pipeline import Loader


@cute.jit
def prepare(g: Constexpr, operands: Any, args: Any, slab: Slab) -> None:
    if ptx.warp_index() == 1:
        ring.initialise(g, operands)
        cute.arch.mbarrier_init_fence()
    elif ptx.warp_index() == 3:
        ring.prefetch(g, operands, args, slab)
    cute.arch.sync_threads()


def issue(g: Geometry, operands: Any, args: Any, slab: Slab, step: Int32, stage: Int32) -> None:
    """To this block alone: on sm_120, a load that may go to another calls into the driver."""
    a_boxes, b_boxes = ring.copies(g, ring.pointers(operands), args, slab, stage, step)
    barrier = ring.full(g, stage).llvm_ptr
    for source, start, at, _ in a_boxes + b_boxes:
        to = ptx.shared(start).llvm_ptr
        prims.cp_async_bulk_tensor_shared_cta_global(to, source, at, barrier)


@cute.jit
def request(
    g: Constexpr,
    operands: Any,
    args: Any,
    slab: Slab,
    step: Int32,
    stage: Int32,
    piece: Constexpr,
    pieces: Constexpr,
) -> None:
    if const_expr(piece == 0):  # noqa: SIM102
        if (step < slab.steps) & (ptx.warp_index() == step & 4 * g.consumers - 1):
            with cute.arch.elect_one():
                cute.arch.fence_proxy("async.shared", space="cta")  # after the stage's `ldmatrix`
                ring.expect(g, args, stage)
                issue(g, operands, args, slab, step, stage)


@cute.jit
def wait(g: Constexpr, slab: Slab, step: Int32, stage: Int32, lap: Int32) -> None:
    if step < slab.steps:
        cute.arch.mbarrier_wait(ring.full(g, stage), lap)


LOADER = Loader(prepare, request, wait)
