"""out = alpha * A @ B + bias + beta * C on `mma.sync`, loaded by TMA or by `cp.async`."""

from typing import Any

import cutlass.cute as cute
from cutlass import Constexpr

from ..common import ptx
from ..tiled import split
from ..tiled.ring import Map
from . import copy_loads, pipeline, tma_loads


@cute.kernel
def warp_kernel(a: Map, b: Map, args: Any, g: Constexpr) -> None:
    ptx.keep(*args)
    pipeline.run(g, (a, b), args, tma_loads.LOADER, split.consume)


@cute.kernel
def warpcp_kernel(args: Any, g: Constexpr) -> None:
    ptx.keep(*args)
    pipeline.run(g, (), args, copy_loads.LOADER, split.consume)
