"""out = alpha * A @ B + bias + beta * C: the persistent GEMM, on `tcgen05`."""

from typing import Any

import cutlass.cute as cute
from cutlass import Constexpr

from ..common import ptx
from ..tiled import persistent, tile_store
from ..tiled.ring import Map
from . import tcgen05


@cute.kernel
def tmem_kernel(d: Map, d_edge: Map, a: Map, b: Map, args: Any, g: Constexpr) -> None:
    ptx.keep(d, d_edge, *args)
    persistent.run(g, (a, b), (d, d_edge), args, tcgen05.ENGINE, tile_store.EPILOGUE)
