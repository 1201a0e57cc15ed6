"""The GEMM's gradient, which is two more GEMMs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class GemmFunction(torch.autograd.Function):
    """`forward(A, B, C, bias)` computes the result, and `gemm` the gradients."""

    @staticmethod
    def forward(
        ctx: Any,
        forward: Callable[..., Tensor],
        gemm: Callable[..., Tensor],
        scales: tuple[float | Tensor, float | Tensor],
        *tensors: Tensor | None,
    ) -> Tensor:
        ctx.gemm, ctx.scales = gemm, [x.clone() if isinstance(x, Tensor) else x for x in scales]
        ctx.inputs = [None if x is None else (x.dim(), x.dtype) for x in tensors]
        ctx.save_for_backward(*tensors[:2])
        return forward(*tensors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (a, b), (alpha, beta) = ctx.saved_tensors, ctx.scales

        def product(x: Tensor, y: Tensor, dims: int) -> Tensor:
            # An operand that the batch shares has its gradients summed in fp32.
            out_dtype = torch.float32 if grad.dim() > dims else None
            return ctx.gemm(x, y, alpha=alpha, out_dtype=out_dtype)

        parts = (
            lambda: product(grad.to(a.dtype), b.mT, a.dim()),
            lambda: product(a.mT, grad.to(a.dtype), b.dim()),
            lambda: grad.float() * (beta.reshape(()) if isinstance(beta, Tensor) else beta),
            lambda: grad.sum(-2, dtype=torch.float32),
        )
        grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        for i, part in enumerate(parts):
            if ctx.needs_input_grad[3 + i]:
                (dims, dtype), full = ctx.inputs[i], part()
                grads[3 + i] = (full.sum(0) if full.dim() > dims else full).to(dtype)
        return tuple(grads)
