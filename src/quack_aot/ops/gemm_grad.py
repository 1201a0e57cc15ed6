"""The GEMM's gradient, which is two more GEMMs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Input(NamedTuple):
    """What a gradient takes after."""

    dims: int
    dtype: torch.dtype
    transposed: bool

    @staticmethod
    def of(x: Tensor | None) -> Any:
        if x is None:
            return None
        return Input(x.dim(), x.dtype, x.dim() > 1 and bool(x.stride(-2) == 1))

    def summed(self, grad: Tensor) -> Tensor:
        """An input that the batch shares has its gradients summed."""
        return (grad.sum(0) if grad.dim() > self.dims else grad).to(self.dtype)

    def product(self, x: Tensor, y: Tensor, scale: Tensor | None, alpha: float) -> Tensor:
        """alpha * x @ y, in this input's order: autograd would copy a gradient in any other."""
        out_dtype = torch.float32 if max(x.dim(), y.dim()) > self.dims else None
        x, y = (y.mT, x.mT) if self.transposed else (x, y)
        gemm = torch.ops.quack_aot.gemm.default
        grad = self.summed(gemm(x, y, None, None, scale, None, alpha, 0.0, out_dtype, []))
        return grad.mT if self.transposed else grad


def snapshot(scale: Tensor | None) -> Tensor | None:
    """A scale on the device may be updated before the backward pass."""
    return None if scale is None else scale.clone()


class GemmFunction(torch.autograd.Function):
    """`forward` computes the result from the arguments of `quack_aot::gemm`."""

    @staticmethod
    def forward(ctx: Any, forward: Callable[..., Tensor], *arguments: Any) -> Tensor:
        out = forward(*arguments)
        A, B, C, bias, alpha_tensor, beta_tensor, ctx.alpha, ctx.beta, _, _ = arguments
        ctx.inputs = [Input.of(x) for x in (A, B, C, bias)]
        operands = A if B.requires_grad else None, B if A.requires_grad else None
        ctx.save_for_backward(*operands, snapshot(alpha_tensor), snapshot(beta_tensor))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (A, B, alpha_tensor, beta_tensor), (a, b, c, bias) = ctx.saved_tensors, ctx.inputs
        needs, beta = ctx.needs_input_grad[1:], ctx.beta
        beta = beta if beta_tensor is None else beta_tensor.reshape(())
        narrow = grad.to(a.dtype) if needs[0] or needs[1] else grad
        grads = (
            a.product(narrow, B.mT, alpha_tensor, ctx.alpha) if needs[0] else None,
            b.product(A.mT, narrow, alpha_tensor, ctx.alpha) if needs[1] else None,
            c.summed(grad.float() * beta) if needs[2] else None,
            bias.summed(grad.sum(-2, dtype=torch.float32)) if needs[3] else None,
        )
        return None, *grads, *[None] * (len(needs) - len(grads))
