"""A weight's gradient, returned to autograd or added straight into `weight.grad`."""

from typing import Any

import torch
from torch import Tensor

from ..ops.gemm import gemm, gemm_add_inplace
from ..ops.routing import direct


def weight_gradient(grad: Tensor, x: Tensor, dtype: torch.dtype, node: Any) -> Tensor | None:
    """grad.T @ x for a weight of this dtype, or None once it has been accumulated.

    `node` is the weight's in autograd's graph if accumulation may be fused, and else None.
    """
    total = None if node is None else accumulator(node, x)
    if total is None:
        return gemm(grad.T, x, out_dtype=dtype if dtype == torch.float32 else None)
    gemm_add_inplace(grad.T, x, total)
    return None


def accumulator(node: Any, x: Tensor) -> Tensor | None:
    """`weight.grad`, if all that autograd would do with a gradient is to add it there.

    The node still runs, with no gradient, and so do its hooks, by which DDP reduces `weight.grad`.
    """
    if torch.is_grad_enabled() or not direct(x) or not hasattr(node, "variable"):
        return None
    weight = node.variable
    total = weight.grad
    if total is None or weight._backward_hooks or weight._post_accumulate_grad_hooks:
        return None
    if total.layout != torch.strided or total.dtype not in (x.dtype, torch.float32):
        return None
    try:
        wanted = weight.requires_grad and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # `autograd.grad` is to return this gradient
        return None
    return total if wanted and direct(total) else None
