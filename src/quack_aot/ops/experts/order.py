"""Ordering the tokens' choices by expert, so that each expert's rows are one group of a GEMM."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.routing import MAX_CHOICES, MAX_EXPERTS
from ...planning.experts.order import plan_order
from ...runtime.chain import Steps
from ..rows.run import Result
from .routing_op import FLOATS, INTEGERS, RoutingOp, check_tensor


class Order(NamedTuple):
    """Each of the T * k choices has a row. Those of one expert are in the order of the choices.

    A choice of an index outside 0..E-1 has none. So the rows from `offsets[E]` on are in no group:
    their tokens are -1, and their scales 0.
    """

    offsets: Tensor
    """int32 (E + 1,): where each expert's rows start."""
    tokens: Tensor
    """int32 (T * k,): the token of each row."""
    scales: Tensor
    """fp32 (T * k,): the router's weight of each row."""
    rows: Tensor
    """int32 (T, k): the row of each choice, or -1."""


def order_by_expert(
    steps: Steps, top_k_index: Tensor, top_k_weights: Tensor, experts: int
) -> Order:
    """Both tensors are (T, k). There may be `MAX_EXPERTS` experts, and `MAX_CHOICES` choices."""
    return Order(*ORDER.step(steps, (top_k_index, top_k_weights), experts))


def results(index: Any, weights: Any, experts: int) -> list[Result]:
    check_tensor("top_k_index", index, INTEGERS, "tokens", "k")
    check_tensor("top_k_weights", weights, FLOATS, *index.shape)
    if not 0 <= experts <= MAX_EXPERTS:
        raise ValueError(f"there are {experts} experts; the most is {MAX_EXPERTS}")
    if (choices := index.shape[0] * index.shape[1]) > MAX_CHOICES:
        raise ValueError(f"top_k_index has {choices} elements; the most is {MAX_CHOICES}")
    shapes = (experts + 1,), (choices,), (choices,), index.shape
    return list(zip(shapes, (torch.int32, torch.int32, torch.float32, torch.int32), strict=True))


def definition(index: Tensor, weights: Tensor, experts: int) -> Order:
    is_valid = ((index >= 0) & (index < experts)).flatten()
    ordered, choices = index.flatten().long().where(is_valid, experts).sort(stable=True)
    return Order(
        offsets=torch.searchsorted(ordered, torch.arange(experts + 1, device=index.device)),
        tokens=(choices // max(index.shape[1], 1)).where(ordered < experts, -1),
        scales=weights.flatten()[choices].float().where(ordered < experts, 0),
        rows=choices.argsort().where(is_valid, -1).view(index.shape),
    )


ORDER = RoutingOp(("index", "weights"), Order._fields, results, definition, plan_order)
