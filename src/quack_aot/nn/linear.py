"""A linear layer."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from ..ops.arguments import check_tensor_types
from ..ops.distributed import is_dtensor
from ..ops.gemm.plain import gemm
from ..ops.packed.weight import PackedWeight
from ..ops.registration import composite
from ..ops.routing import (
    DIRECT,
    DISPATCHED,
    autocast_dtype,
    autocasting,
    bare_apply,
    cast,
    direct,
    needs_gradient,
    no_autocast,
    route,
)
from ..ops.saved import saved_tensors
from ..runtime.launch import run
from . import launch
from .backward_plans import LINEAR_GRADIENTS, LinearGradients, fits_a_plan
from .bias_grad import bias_gradient
from .checks import check_input, check_weights
from .launch import rows_of
from .packed_linear import packed_linear
from .sharded import sharded_linear
from .weight_grad import is_transposed, weight_gradient


def linear_func(
    x: Tensor,
    weight: Tensor | PackedWeight,
    bias: Tensor | None = None,
    fuse_grad_accum: bool = False,
    tuned: bool = True,
) -> Tensor:
    """x @ weight.T + bias, as `F.linear`.

    Args:
        x: (..., in_features), bf16 or fp16, or fp32 under autocast.
        weight: (out_features, in_features), in x's dtype or packed.
        bias: (out_features,), in x's dtype or fp32.
        fuse_grad_accum: Add the weight's gradient into an existing `weight.grad` in its GEMM,
            wherever that gives what autograd would.
    """
    if type(weight) is PackedWeight:
        return packed_linear(x, weight, bias)
    way = route((x, weight, bias))
    if way != DISPATCHED and not autocasting():
        if way == DIRECT:
            return launch.linear(x, weight, bias)
        return record_linear(x, weight, bias, None, fuse_grad_accum, True)
    if is_compiling():
        return OPERATOR(x, weight, bias)
    return linear(x, weight, bias, fuse_grad_accum)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, fuse: bool = False) -> Tensor:
    if is_dtensor(x) or is_dtensor(weight):
        return sharded_linear(linear_func, x, weight, bias)
    try:
        dtype = autocast_dtype(x) if autocasting() else None
        x, recorded = cast(x, dtype) if dtype else x, needs_gradient(x, weight, bias)
        if recorded:
            return shaped_like(x, LinearFunction.apply(x, weight, bias, dtype, fuse, False))
        return shaped_like(x, product(x, weight, bias, dtype))
    except AttributeError:
        check_tensor_types({"x": x, "weight": weight}, bias=bias)
        raise


OPERATOR = composite("linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor", linear)


def product(x: Tensor, weight: Tensor, bias: Tensor | None, autocast: torch.dtype | None) -> Tensor:
    """The result, or its rows: a view made inside a `Function` could not be changed in place."""
    if autocast:
        weight, bias = cast(weight, autocast), cast(bias, autocast, addend=True)
    if direct(x, weight, bias):
        return launch.linear(x, weight, bias)
    check_tensor_types({"x": x, "weight": weight}, bias=bias)
    check_input(x)
    check_weights(x, x.shape[-1], weight, bias)
    return gemm(rows_of(x), weight.T, bias=bias)


def shaped_like(x: Tensor, out: Tensor) -> Tensor:
    """A fresh result's rows, with x's leading dimensions.

    As in `F.linear`, autograd is not told that it is a view: FSDP loses its hook on a view that is
    then changed in place.
    """
    if out.dim() == x.dim():
        return out
    return torch.ops.aten._unsafe_view.default(out, [*x.shape[:-1], out.shape[-1]])


class LinearFunction(torch.autograd.Function):
    """Under autocast it takes the fp32 weight, so that the gradient is never rounded to 16 bits."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        autocast: torch.dtype | None,
        fuse: bool,
        is_direct: bool,
    ) -> Tensor:
        out = launch.linear(x, weight, bias) if is_direct else product(x, weight, bias, autocast)
        save_layer(ctx, x, weight, bias, fuse)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *layer_gradients(ctx, grad, *saved_tensors(ctx)), None, None, None


record_linear = bare_apply(LinearFunction)


def save_layer(
    ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, fuse: bool, *others: Tensor
) -> None:
    """What `layer_gradients` reads, in a `Function` whose first arguments are these three."""
    needs = ctx.needs_input_grad
    ctx.save_for_backward(x if needs[1] else None, weight if needs[0] else None, *others)
    bias_dtype = bias.dtype if bias is not None and needs[2] else None
    ctx.wanted = LinearGradients(x.shape, weight.dtype, is_transposed(weight), bias_dtype)
    ctx.fuse = fuse


def layer_gradients(ctx: Any, grad: Tensor, x: Any, weight: Any) -> tuple[Tensor | None, ...]:
    """Those of x, the weight and the bias. x and the weight are as `save_layer` saved them."""
    wanted = ctx.wanted
    if weight is not None and weight.dtype != grad.dtype:
        weight = cast(weight, grad.dtype)
    if not ctx.fuse and fits_a_plan(grad, x, weight):
        found = run(LINEAR_GRADIENTS, {"grad": grad, "x": x, "weight": weight}, wanted)
        d_x, d_weight, d_bias = found.get("d_x"), found.get("d_weight"), found.get("d_bias")
    else:
        d_x = d_weight = d_bias = None
        with no_autocast():
            grad = rows_of(grad)
            if weight is not None:
                d_x = gemm(grad, weight)
                d_x = d_x if len(wanted.shape) == 2 else d_x.view(wanted.shape)
            if x is not None:
                node = ctx.next_functions[1][0] if ctx.fuse else None
                d_weight = weight_gradient(grad, rows_of(x), wanted.dtype, node, wanted.transposed)
    if wanted.bias_dtype and d_bias is None:
        d_bias = bias_gradient(grad, wanted.bias_dtype)
    return d_x, d_weight, d_bias


class Linear(nn.Linear):
    """An `nn.Linear` that runs `linear_func`. As in QuACK, it has no bias by default."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        fuse_grad_accum: bool = False,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.fuse_grad_accum = fuse_grad_accum

    def forward(self, input: Tensor) -> Tensor:
        return linear_func(input, self.weight, self.bias, self.fuse_grad_accum)
