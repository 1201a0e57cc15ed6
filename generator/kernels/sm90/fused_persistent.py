"""`persistent` with a fused epilogue. `common.fused` has the formulas, and `fused_store` the loops.

In ping-pong, one consumer multiplies while the other runs its epilogue.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, GridConstant, Int32
from cutlass.experimental.cuda import TensorMap

from ...spaces.sm90 import Geometry
from ..common import fused, partials, ptx
from ..common.output import Place, Scales
from . import fused_store, persistent
from .ring import Slab
from .tile_store import Epilogue, bands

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


@cute.jit
def store(
    g: Constexpr, targets: Any, args: Any, scales: Scales, acc: Any, bias: Any, at: Place
) -> None:
    """Finish and store a warp's rows of a tile, the first of which starts at `at`."""
    prefetch_rows(g, args, at, ~prefetches_early(g, args))
    if args.packed != 0:
        fused_store.store_packed(g, args, scales.alpha, acc, at)
    else:
        fused_store.store_any(g, args, scales.alpha, acc, at)


EPILOGUE = Epilogue(Place, load_bias, prefetch_c, partials.arrive, store)
