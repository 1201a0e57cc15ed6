"""A weight's gradient, returned to autograd or added straight into `weight.grad`."""

from typing import Any

import torch
from torch import Tensor

from ..ops.gemm.plain import gemm, gemm_add_inplace
from ..ops.routing import direct

WRITERS = "quack_aot.writers"
"""The key of a `Writers` in the metadata of a weight's `AccumulateGrad` node."""


def is_transposed(weight: Tensor) -> bool:
    """As GPT-2's are. Autograd would copy a gradient that lay in another order than its weight."""
    return weight.stride(-1) != 1


def weight_gradient(
    grad: Tensor,
    x: Tensor,
    dtype: torch.dtype,
    node: Any,
    transposed: bool = False,
    alpha: float = 1.0,
) -> Tensor | None:
    """alpha * grad.T @ x for a weight of this dtype, or None once it has been accumulated.

    `node` is the weight's in autograd's graph if accumulation may be fused, and else None.
    """
    if (total := fused_total(node, grad, x)) is not None:
        gemm_add_inplace(grad.T, x, total, None, alpha)
        return None
    out_dtype = dtype if dtype == torch.float32 else None
    if transposed:
        return gemm(x.T, grad, alpha=alpha, out_dtype=out_dtype).T
    return gemm(grad.T, x, alpha=alpha, out_dtype=out_dtype)


def fused_total(node: Any, grad: Tensor, x: Tensor) -> Tensor | None:
    """The `grad` of this node's weight, if the next GEMM on this stream may add to it."""
    if hasattr(node, "variable") and not torch.is_grad_enabled() and direct(grad, x):
        writers = node.metadata.get(WRITERS) or Writers(node)
        if (total := accumulator(node, x)) is not None and not writers.has_other_hooks():
            writers.take_turn()
            return total
    return None


class Writers:
    """Puts in order all that add to one `weight.grad`: our GEMMs, and the weight's own node.

    Autograd runs each backward function on the stream of its forward, and the weight's node on a
    stream of its own. It makes that wait only for a gradient that is passed on, and a fused GEMM
    passes none. Waiting here also makes the caller of `backward` wait, as it does for the node.
    """

    def __init__(self, node: Any) -> None:
        self.device = node.variable.device
        self.last_stream: torch.cuda.Stream | None = None
        node.metadata[WRITERS] = self
        # A node shows its hooks only through the handle of another, so we add one of each kind.
        handles = node.register_prehook(self.take_turn), node.register_hook(lambda *_: None)
        # Unless they are held here, torch 2.6 clears a live node's hooks with its Python wrapper.
        self.hooks = [handle.hooks_dict_ref() for handle in handles]

    def has_other_hooks(self) -> bool:
        """Such a hook is given the gradient, and may replace it."""
        return any(len(hooks) > 1 for hooks in self.hooks)

    def take_turn(self, *_: Any) -> None:
        """Make the current stream wait for the last one that added."""
        if self.device.type != "cuda":
            return
        stream, last = torch.cuda.current_stream(self.device), self.last_stream
        # A graph may not wait for work from before its capture, which has ended anyway.
        if last is not None and last != stream and is_capturing(last) == is_capturing(stream):
            stream.wait_stream(last)
        self.last_stream = stream


def is_capturing(stream: torch.cuda.Stream) -> bool:
    with torch.cuda.stream(stream):
        return torch.cuda.is_current_stream_capturing()


def accumulator(node: Any, x: Tensor) -> Tensor | None:
    """`weight.grad`, if all that autograd would do with a gradient is to add it there.

    The node still runs, with no gradient, and so do the C++ hooks by which DDP reduces it.
    """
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
