"""The fused epilogues, on a thread's block of sums: four columns of a few rows.

    act      out = alpha * sum + bias + c            post = f(out)
    gated    out = alpha * sum + bias + c            post = f(out's even, odd columns)
    dact     out = sum * f'(c)                       post = f(c)
    dgated   out = sum * both derivatives of f(c)    post = f(c's even, odd columns)

`args` holds `signatures.FUSED`. The activation is an argument, so one kernel serves them all; with
a number that names none, `post` is the sum itself. Any of the tensors may be absent.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32

from quack_aot.core import activations
from quack_aot.core.problem import BY_ROW

from . import blocks, ptx
from .dual import Dual
from .output import Place


def inputs(epilogue: str) -> int:
    """Of the activation, for one result."""
    return 2 if epilogue.endswith("gated") else 1


def is_backward(epilogue: str) -> bool:
    return epilogue.startswith("d")


def zeros(columns: int, rows: int) -> cute.Tensor:
    values = cute.make_rmem_tensor((columns, rows), Float32)
    values.fill(0.0)
    return values


def activate(name: Any, count: int, limit: Float32, pre: Any, post: Any, backward: bool) -> None:
    """Backward, `post` holds the gradient at first, and `pre` gets its own."""
    for i in range(cute.size(post)):
        slopes = [{j: post[i]} if backward else {} for j in range(count)]
        values = [Dual(pre[count * i + j], slopes[j]) for j in range(count)]
        result = activations.activate(name, values, limit)
        post[i] = result.value
        for j in range(count if backward else 0):
            pre[count * i + j] = result.slopes[j]


@cute.jit
def activate_chosen(epilogue: Constexpr, args: Any, pre: cute.Tensor, post: cute.Tensor) -> None:
    count = inputs(epilogue)
    names = list(activations.GATED if cutlass.const_expr(count == 2) else activations.PLAIN)
    for number in cutlass.range_constexpr(len(names)):
        if args.activation == number:
            activate(names[number], count, args.limit, pre, post, is_backward(epilogue))


@cute.jit
def load_bias(dtype: Constexpr, epilogue: Constexpr, args: Any, at: Place) -> cute.Tensor:
    bias = zeros(4, 1)
    if cutlass.const_expr(not is_backward(epilogue)):  # noqa: SIM102
        if (args.bias != 0) & (at.col < args.n):
            blocks.load(dtype, blocks.locate(args, "bias", at, 1, Int32(1), args.n), bias)
    return bias


@cute.jit
def prefetch_c(epilogue: Constexpr, args: Any, at: Place, columns: int) -> None:
    """Draw into the L2 what `columns` sums of one row will need of C."""
    scale = inputs(epilogue) if cutlass.const_expr(is_backward(epilogue)) else 1
    if (args.c_wide == BY_ROW) & (at.row < args.m) & (at.col < args.n):
        x = blocks.locate(args, "c", at._replace(col=scale * at.col), 1, Int32(1), scale * args.n)
        size_bytes = cutlass.min(x.cols, scale * columns) * Int32(x.odd)
        ptx.prefetch(x.first, size_bytes)


@cute.jit
def finish(
    dtype: Constexpr,
    epilogue: Constexpr,
    args: Any,
    alpha: Float32,
    bias: cute.Tensor,
    sums: cute.Tensor,
    at: Place,
    spacing: Constexpr,
    rows: Int32,
) -> None:
    """The whole epilogue, for rows that are `spacing` apart. `at.col` is in range."""
    count, height = inputs(epilogue), cute.size(sums, mode=[1])
    if cutlass.const_expr(is_backward(epilogue)):
        pre, post = zeros(4 * count, height), sums
        pre_place = at._replace(col=count * at.col), spacing, rows, count * args.n
        post_place = at, spacing, rows, args.n
        if args.c != 0:
            blocks.load(dtype, blocks.locate(args, "c", *pre_place), pre)
        activate_chosen(epilogue, args, pre, post)
        if args.out != 0:
            blocks.store(dtype, blocks.locate(args, "out", *pre_place), pre)
    else:
        pre, post = sums, zeros(2, height) if cutlass.const_expr(count == 2) else sums
        pre_place = at, spacing, rows, args.n
        post_place = at._replace(col=at.col >> count - 1), spacing, rows, args.n >> count - 1
        for i in cutlass.range_constexpr(4 * height):
            pre[i] = alpha * sums[i] + bias[i % 4]
        if args.c != 0:
            c = zeros(4, height)
            blocks.load(dtype, blocks.locate(args, "c", *pre_place), c)
            for i in cutlass.range_constexpr(4 * height):
                pre[i] += c[i]
        if args.out != 0:
            blocks.store(dtype, blocks.locate(args, "out", *pre_place), pre)
        activate_chosen(epilogue, args, pre, post)
    if args.post != 0:
        blocks.store(dtype, blocks.locate(args, "post", *post_place), post)
