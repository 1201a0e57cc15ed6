"""The GEMM's gradient, which is two more GEMMs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .products import Input, products_of
from .side import Side


def snapshot(scale: Tensor | None) -> Tensor | None:
    """A scale on the device may be updated before the backward pass."""
    return None if scale is None else scale.clone()


class GemmFunction(torch.autograd.Function):
    """`forward` computes the result from the arguments of `quack_aot::gemm`."""

    @staticmethod
    def forward(ctx: Any, forward: Callable[..., Tensor], side: Side, *arguments: Any) -> Tensor:
        out = forward(*arguments)
        A, B, C, bias, alpha_tensor, beta_tensor, ctx.alpha, ctx.beta, _, _ = arguments
        ctx.inputs = [Input.of(x) for x in (A, B, C, bias)]
        operands = A if B.requires_grad else None, B if A.requires_grad else None
        ctx.save_for_backward(*operands, snapshot(alpha_tensor), snapshot(beta_tensor), *side)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (A, B, alpha_tensor, beta_tensor, *side), (a, b, c, bias) = ctx.saved_tensors, ctx.inputs
        needs, beta = ctx.needs_input_grad[2:], ctx.beta
        products = products_of(Side(*side), a.dtype, alpha_tensor, ctx.alpha)
        beta = beta if beta_tensor is None else beta_tensor.reshape(())
        narrow = grad.to(a.dtype) if needs[0] or needs[1] else grad
        grads = (
            products.for_a(a, narrow, B) if needs[0] else None,
            products.for_b(b, A, narrow) if needs[1] else None,
            products.for_c(c, grad.float() * beta) if needs[2] else None,
            bias.summed(products.for_bias(grad)) if needs[3] else None,
        )
        return None, None, *grads, *[None] * (len(needs) - len(grads))


class ScaledFunction(torch.autograd.Function):
    """Inference may pass a parameter with gradients on, so only a backward pass is refused."""

    @staticmethod
    def forward(ctx: Any, forward: Callable[..., Tensor], *arguments: Any) -> Tensor:
        return forward(*arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        raise NotImplementedError("gemm_scaled has no gradient: how to quantise it is the caller's")
