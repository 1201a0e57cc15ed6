"""Hopper's GEMMs with a fused epilogue; `common.fused` has the formulas.

In ping-pong, one consumer multiplies while the other runs its epilogue.
"""

from typing import Any

import cutlass.cute as cute
from cutlass import Constexpr

from ..common import ptx
from ..tiled import fused_store, fused_sum, persistent
from ..tiled.ring import Map
from . import split, wgmma


@cute.kernel
def persistent_kernel(up: Map, a: Map, b: Map, args: Any, g: Constexpr) -> None:
    ptx.keep(up, *args)
    persistent.run(g, (a, b, up), (), args, wgmma.ENGINE, fused_store.EPILOGUE)


@cute.kernel
def split_kernel(up: Map, a: Map, b: Map, args: Any, g: Constexpr) -> None:
    ptx.keep(up, *args)
    split.run(g, (a, b, up), args, fused_sum.consume)
