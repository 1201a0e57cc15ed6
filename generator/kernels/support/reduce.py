"""Sum `parts` contiguous fp32 results in order, and apply the GEMM's epilogue: a thread an element.

With no parts this is the GEMM of K = 0.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from ..common import output, ptx


@cute.kernel
def kernel(args: Any, constants: Constexpr) -> None:
    ptx.keep(*args)
    dtype, threads = constants
    element = Int64(cute.arch.block_idx()[0]) * threads + cute.arch.thread_idx()[0]
    line, col = element // args.n, element % args.n
    at = output.Place(Int32(line // args.m), Int32(line % args.m), Int32(col))
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    if element < args.elements:
        scales, bias = output.load_scales(args), output.load_bias(args, at.batch, at.col)
        total = Float32(0)
        for part in cutlass.range(args.parts, unroll=8):
            address = args.partials + 4 * (Int64(part) * args.elements + element)
            total += ptx.load("ld.global.f32", address, Float32)[0]
        output.finish_one(dtype, args, scales, total, bias, at)
