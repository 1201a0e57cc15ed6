"""`linear_func` on a packed weight.

The backward pass multiplies by the weight's values in 16 bits, which exist only during that GEMM.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..ops.arguments import check_tensor_types
from ..ops.distributed import is_dtensor
from ..ops.gemm.plain import gemm
from ..ops.gemm.scaled_steps import Scaled
from ..ops.packed.formats import format_of, has_few_rows, shape_of
from ..ops.packed.permute import check_order
from ..ops.packed.weight import PackedWeight, check_scale
from ..ops.registration import primitive
from ..ops.routing import autocasting, direct, no_autocast
from ..runtime.chain import Chain, Steps
from ..runtime.launch import Arguments, run
from .checks import check_input, check_weights
from .launch import rows_of


def packed_linear(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    if not (type(x) is Tensor and (bias is None or isinstance(bias, Tensor))):
        check_tensor_types({"x": x}, bias=bias)
    tensors = x, weight.data, weight.scale, bias, weight.order
    if direct(*tensors) and not autocasting():
        return real(*tensors)
    if is_dtensor(x) or is_dtensor(weight.data):
        raise TypeError(
            f"{'x' if is_dtensor(x) else 'the weight'} is a DTensor; a packed weight takes one "
            "rank's own tensors, and so no tensor parallelism"
        )
    return OPERATOR(*tensors)


def like(weight: Any, x: Tensor) -> Any:
    """For the checks of a layer: a weight in x's dtype, with no memory, that stands for it."""
    if not isinstance(weight, PackedWeight):
        return weight
    return weight.data.new_empty((), dtype=x.dtype).expand(weight.shape)


def check_call(x: Tensor, data: Tensor, scale: Tensor, bias: Tensor | None) -> None:
    check_input(x)
    check_weights(x, x.shape[-1], like(PackedWeight(data, scale), x), bias)
    check_scale("the weight's scale", scale, data, format_of(data))


def chained(steps: Steps, tensors: Arguments, options: None) -> dict[str, Tensor]:
    x, weight, bias = tensors["x"], Scaled(tensors["data"], tensors["scale"]), tensors.get("bias")
    check_call(x, weight.data, weight.scale, bias)
    kind = format_of(weight.data)
    kind.check_device(steps.place)
    rows = x.view(math.prod(x.shape[:-1]), x.shape[-1])
    if has_few_rows(steps, len(rows)):
        out = kind.few_rows(steps, rows, [weight], biases=[bias])
    else:
        operand = kind.operand(steps, rows)
        out = kind.product(steps, operand, weight.transposed(), bias=bias, dtype=x.dtype)
    return {"out": out.view(*x.shape[:-1], len(weight.data))}


CHAIN = Chain(chained)


def real(
    x: Tensor, data: Tensor, scale: Tensor, bias: Tensor | None, order: Tensor | None
) -> Tensor:
    with no_autocast():
        if order is not None:
            check_call(x, data, scale, bias)  # permuting would hide that x has too many columns
            check_order(order, shape_of(data))
            x = x.index_select(-1, order)
        tensors = {"x": x.contiguous(), "data": data, "scale": scale, "bias": bias}
        return run(CHAIN, tensors, None)["out"]


def fake(
    x: Tensor, data: Tensor, scale: Tensor, bias: Tensor | None, order: Tensor | None
) -> Tensor:
    check_call(x, data, scale, bias)
    return x.new_empty((*x.shape[:-1], data.shape[0]))


class PackedLinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Callable[..., Tensor], *tensors: Any) -> Tensor:
        x, data, scale, bias, order = tensors
        ctx.save_for_backward(data, scale, order)
        ctx.shape, ctx.bias_dtype = x.shape, None if bias is None else bias.dtype
        return forward(*tensors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        d_x = d_bias = None
        with no_autocast():
            grad = rows_of(grad)
            if ctx.needs_input_grad[1]:
                weight = PackedWeight(*ctx.saved_tensors).dequantize(grad.dtype)
                d_x = gemm(grad, weight).view(ctx.shape)
            if ctx.needs_input_grad[4]:
                d_bias = grad.sum(0, dtype=ctx.bias_dtype)
        return None, d_x, None, None, d_bias, None


OPERATOR = primitive(
    "packed_linear(Tensor x, Tensor data, Tensor scale, Tensor? bias, Tensor? order) -> Tensor",
    real=real,
    fake=fake,
    record=PackedLinearFunction.apply,
    casts={"x": False, "bias": True},
    flops=lambda given: 2 * math.prod(given["x"].shape) * given["data"].shape[0],
)
