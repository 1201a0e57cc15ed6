"""A router's choice of experts from its logits, with the gradient of their weights.

`topk` is the same operator, with the logits themselves as scores.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...core.routing import MAX_EXPERTS, MAX_GROUPS, RENORMALISING_EPS, SCORINGS, Routing
from ...planning.experts.router import plan_route, plan_route_backward
from ..arguments import check_tensor_types
from ..routing import direct
from ..rows.run import Result, register, run
from ..saved import saved_tensors, watch_first_saved
from .routing_op import FLOATS, INTEGERS, RoutingOp, check_tensor, check_type

__all__ = ["Routing", "check_routing", "route"]


def route(
    logits: Tensor,
    routing: Routing,
    correction_bias: Tensor | None = None,
    *,
    dtype: torch.dtype | None = None,
    index_dtype: torch.dtype = torch.int64,
) -> tuple[Tensor, Tensor]:
    """`top_k_weights` and `top_k_index`, both (T, k), from (T, E) logits.

    The best expert comes first. Of equal ones the lowest is the better, and NaN is the best of all.

    Args:
        correction_bias: (E,). It is added to the sigmoids only to rank them, and has no gradient.
        dtype: That of the weights. By default it is the logits'.
    """
    check_tensor_types({"logits": logits}, correction_bias=correction_bias)
    options = dtype or logits.dtype, index_dtype, *routing
    if direct(logits, correction_bias):
        weights, index = run(FORWARD, (logits, correction_bias), options)
    else:
        weights, index = OPERATOR(logits, correction_bias, *options)
    return weights, index


def check_routing(routing: Routing, experts: int, has_bias: bool = False) -> None:
    """Raises a ValueError unless `route` can choose so among that many experts."""
    if experts > MAX_EXPERTS:
        raise ValueError(f"the rows have {experts} elements; the most is {MAX_EXPERTS}")
    if not 1 <= routing.top_k <= experts:
        raise ValueError(f"k is {routing.top_k}; it must be from 1 to the rows' width, {experts}")
    if routing.scoring not in SCORINGS:
        raise ValueError(f"scoring is {routing.scoring!r}; it must be one of {SCORINGS}")
    if routing.renormalise and routing.scoring == "none":
        raise ValueError("only softmax and sigmoid scores can be renormalised")
    if not 1 <= routing.top_groups <= routing.groups:
        raise ValueError(f"top_groups is {routing.top_groups}, of {routing.groups} groups")
    is_limited = routing.top_groups < routing.groups
    if (is_limited or has_bias) and routing.scoring != "sigmoid":
        raise ValueError("groups and a correction bias need scoring='sigmoid'")
    if is_limited and (routing.groups > min(MAX_GROUPS, experts // 2) or experts % routing.groups):
        wanted = f"there may be {MAX_GROUPS} equal groups, each of at least 2"
        raise ValueError(f"{experts} experts are in {routing.groups} groups; {wanted}")


def forward_results(
    logits: Any, bias: Any, dtype: torch.dtype, index_dtype: torch.dtype, *fields: Any
) -> list[Result]:
    routing = Routing(*fields)
    check_tensor("logits", logits, FLOATS, "tokens", "experts")
    check_tensor("correction_bias", bias, FLOATS, logits.shape[1])
    check_type("dtype", dtype, FLOATS)
    check_type("index_dtype", index_dtype, INTEGERS)
    check_routing(routing, logits.shape[1], bias is not None)
    return [((logits.shape[0], routing.top_k), x) for x in (dtype, index_dtype)]


def best(x: Tensor, count: int) -> Tensor:
    """The indices of `torch.topk`, with ties to the lowest. The sum makes -0 tie with 0."""
    return (x + 0.0).sort(dim=-1, descending=True, stable=True).indices[..., :count]


def ranked(logits: Tensor, bias: Tensor | None, routing: Routing) -> Tensor:
    """The values whose greatest are chosen."""
    if routing.scoring != "sigmoid":
        return logits
    scores = logits.float().sigmoid() + (0 if bias is None else bias)
    if routing.top_groups == routing.groups:
        return scores
    grouped = scores.unflatten(1, (routing.groups, -1))
    sums = grouped.topk(2).values.sum(2)
    is_out = torch.ones_like(sums, dtype=torch.bool).scatter(1, best(sums, routing.top_groups), 0)
    return grouped.masked_fill(is_out[..., None], -math.inf).flatten(1)


def weights_of(logits: Tensor, index: Tensor, routing: Routing) -> Tensor:
    if routing.scoring == "softmax" and not routing.renormalise:
        return routing.scale * logits.float().softmax(1).gather(1, index)
    scores = logits.gather(1, index).float()
    if routing.scoring == "softmax":
        scores = scores.softmax(1)
    elif routing.scoring == "sigmoid":
        scores = scores.sigmoid()
        if routing.renormalise:
            scores = scores / (scores.sum(1, keepdim=True) + RENORMALISING_EPS)
    return routing.scale * scores


def forward_definition(
    logits: Tensor, bias: Tensor | None, _dtype: Any, _index_dtype: Any, *fields: Any
) -> list[Tensor]:
    routing = Routing(*fields)
    index = best(ranked(logits, bias, routing), routing.top_k)
    return [weights_of(logits, index, routing), index]


def backward_results(
    d_weights: Any, index: Any, logits: Any, dtype: torch.dtype, experts: int, *formula: Any
) -> list[Result]:
    """`formula` is a `Routing`'s scoring, renormalise and scale."""
    scoring, renormalise, _ = formula
    check_tensor("d_weights", d_weights, FLOATS, "tokens", "k")
    check_tensor("index", index, INTEGERS, *d_weights.shape)
    check_tensor("logits", logits, FLOATS, index.shape[0], experts)
    check_type("dtype", dtype, FLOATS)
    check_routing(Routing(index.shape[1], scoring, renormalise), experts)
    if logits is None and scoring != "none":
        raise ValueError(f"the gradient of {scoring} scores needs the logits")
    return [((index.shape[0], experts), dtype)]


def backward_definition(
    d_weights: Tensor, index: Tensor, logits: Any, _: Any, experts: int, *formula: Any
) -> list[Tensor]:
    (scoring, renormalise, scale), index = formula, index.long()
    chosen = scale * d_weights.float()
    dense = chosen.new_zeros(index.shape[0], experts)
    if scoring == "none":
        return [dense.scatter(1, index, chosen)]
    weights = weights_of(logits, index, Routing(index.shape[1], scoring, renormalise))
    mean = (weights * chosen).sum(1, keepdim=True)
    chosen = weights * (chosen - mean if renormalise else chosen)
    if scoring == "sigmoid":
        chosen = chosen * (1 - logits.gather(1, index).float().sigmoid())
    elif not renormalise:
        dense = -mean * logits.float().softmax(1)
    return [dense.scatter_add(1, index, chosen)]


class RouteFunction(torch.autograd.Function):
    """`forward` computes the results from the arguments of `quack_aot::route`."""

    @staticmethod
    def forward(ctx: Any, forward: Callable[..., Any], *arguments: Any) -> tuple[Tensor, Tensor]:
        logits, routing = arguments[0], Routing(*arguments[-len(Routing._fields) :])
        weights, index = forward(*arguments)
        ctx.save_for_backward(None if routing.scoring == "none" else logits, index)
        if routing.scoring != "none":
            watch_first_saved(ctx, logits)
        formula = routing.scoring, routing.renormalise, routing.scale
        ctx.options = logits.dtype, logits.shape[1], *formula
        ctx.mark_non_differentiable(index)
        ctx.set_materialize_grads(False)
        return weights, index

    @staticmethod
    def backward(ctx: Any, d_weights: Any, _: Any) -> tuple[Tensor | None, ...]:
        (logits, index), d_logits = saved_tensors(ctx), None
        if d_weights is not None and ctx.needs_input_grad[1]:
            arguments = d_weights, index, logits, *ctx.options
            if torch.is_grad_enabled():  # for a second derivative
                d_logits = backward_definition(*arguments)[0].to(ctx.options[0])
            else:
                d_logits = BACKWARD_OPERATOR(*arguments)
        return None, d_logits, *[None] * (len(ctx.needs_input_grad) - 2)


FORWARD = RoutingOp(
    ("logits", "bias"), ("out", "index"), forward_results, forward_definition, plan_route
)
BACKWARD = RoutingOp(
    ("d_weights", "index", "logits"),
    ("out",),
    backward_results,
    backward_definition,
    plan_route_backward,
)
OPERATOR = register(
    "route(Tensor logits, Tensor? correction_bias, ScalarType dtype, ScalarType index_dtype, "
    "int top_k, str scoring, bool renormalise, int groups, int top_groups, float scale) "
    "-> (Tensor, Tensor)",
    FORWARD,
    RouteFunction.apply,
)
BACKWARD_OPERATOR = register(
    "route_backward(Tensor d_weights, Tensor index, Tensor? logits, ScalarType dtype, "
    "SymInt experts, str scoring, bool renormalise, float scale) -> Tensor",
    BACKWARD,
)
