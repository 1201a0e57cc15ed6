"""`reduce` with a fused epilogue."""

from typing import Any

import cutlass.cute as cute
from cutlass import Constexpr, Int32

from ..common import fused, output, ptx
from . import reduce


@cute.kernel
def kernel(args: Any, constants: Constexpr) -> None:
    ptx.keep(*args)
    dtype, threads, epilogue = constants
    unit, at = reduce.start(args, threads)
    if unit < args.units:
        alpha, bias = output.load_scales(args).alpha, fused.load_bias(dtype, epilogue, args, at)
        fused.finish(dtype, epilogue, args, alpha, bias, reduce.total(args, unit), at, 1, Int32(1))
