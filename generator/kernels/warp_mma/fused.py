"""The `mma.sync` GEMMs with a fused epilogue; `common.fused` has the formulas."""

from typing import Any

import cutlass.cute as cute
from cutlass import Constexpr

from ..common import ptx
from ..tiled import fused_sum
from ..tiled.ring import Map
from . import copy_loads, pipeline, tma_loads


@cute.kernel
def warp_kernel(up: Map, a: Map, b: Map, args: Any, g: Constexpr) -> None:
    ptx.keep(up, *args)
    pipeline.run(g, (a, b, up), args, tma_loads.LOADER, fused_sum.consume)


@cute.kernel
def warpcp_kernel(args: Any, g: Constexpr) -> None:
    ptx.keep(*args)
    pipeline.run(g, (), args, copy_loads.LOADER, fused_sum.consume)
