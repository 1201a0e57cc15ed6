"""The persistent GEMM on `tcgen05`, with a fused epilogue; `common.fused` has the formulas."""

from typing import Any

import cutlass.cute as cute
from cutlass import Constexpr

from ..common import ptx
from ..tiled import fused_store, persistent
from ..tiled.ring import Map
from . import tcgen05


@cute.kernel
def tmem_kernel(up: Map, a: Map, b: Map, args: Any, g: Constexpr) -> None:
    ptx.keep(up, *args)
    persistent.run(g, (a, b, up), (), args, tcgen05.ENGINE, fused_store.EPILOGUE)
