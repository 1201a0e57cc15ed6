"""Hopper's GEMMs: out = alpha * A @ B + bias + beta * C."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr

from ..common import ptx
from ..tiled import late_store, persistent, split, swapped_store, tile_store
from ..tiled.ring import Map
from . import split as split_roles
from . import wgmma


@cute.kernel
def persistent_kernel(d: Map, d_edge: Map, a: Map, b: Map, args: Any, g: Constexpr) -> None:
    ptx.keep(d, d_edge, *args)
    if cutlass.const_expr(g.late_words):
        targets, epilogue = (d, d_edge, late_store.nothing_held(g)), late_store.EPILOGUE
        persistent.run(g, (a, b), targets, args, wgmma.ENGINE, epilogue)
    else:
        epilogue = (swapped_store if g.config.swap_ab else tile_store).EPILOGUE
        persistent.run(g, (a, b), (d, d_edge), args, wgmma.ENGINE, epilogue)


@cute.kernel
def split_kernel(a: Map, b: Map, args: Any, g: Constexpr) -> None:
    ptx.keep(*args)
    split_roles.run(g, (a, b), args, split.consume)
