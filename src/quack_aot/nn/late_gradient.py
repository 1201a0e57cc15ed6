"""Computing a weight's gradient later in the backward pass than its layer's others.

The gradient of a layer of experts' second weight is larger than the rows from which it follows. So
a decoder layer keeps those rows through its attention's backward pass, where its memory peaks.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _current_graph_task_id

from ..ops.routing import RECORDED, route


class LateGradient(torch.autograd.Function):
    """The identity. The node after it may `hand_over` its work in place of a gradient."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.handed_over = {}  # by backward pass: several may run at once on a graph that is kept
        return weight.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        compute = ctx.handed_over.pop(_current_graph_task_id(), None)
        return grad if compute is None else compute()


def with_late_gradient(weight: Tensor, layer_input: Tensor) -> Tensor:
    """The weight, for one use. Its node runs with the first that was recorded on `layer_input`."""
    if route((weight,)) != RECORDED:
        return weight
    late, before = LateGradient.apply(weight), layer_input.grad_fn
    # Of the nodes that are ready, autograd runs the one with the highest number.
    late.grad_fn._set_sequence_nr(0 if before is None else before._sequence_nr() + 1)
    return late


def is_late(node: Any) -> bool:
    return hasattr(node, "handed_over") and torch._C._will_engine_execute_node(node)


def hand_over(node: Any, compute: Callable[[], Tensor]) -> None:
    """To a node that `is_late`."""
    node.handed_over[_current_graph_task_id()] = compute
