"""The second half: the attention's output layer and the MLP, each with its residual and its norms.

A residual is added by the norm that follows it, or by the GEMM before it. The activation's result
is not saved: the GEMM that computes its gradient gives it again.

The gradient that comes back from a layer of experts is added by the router's GEMM.
"""

import functools

import torch
from torch import Tensor

from ...ops.gemm.joined import Product
from .choice import projection_of
from .context import GRADIENT, UNSAVED, Context
from .norms import norm_gradient, normalise
from .spec import GATE_UP, START

BEFORE_MLP = "h", "attended", "o", "attention_norm", "mlp_norm"
"""Those whose gradients need that of the MLP's input."""


def forward(context: Context) -> None:
    kernels, half, h = context.kernels, context.half, context.rows("h")
    branch = projection_of(context, ("o",)).forward(context.rows("attended"))
    if half.norm("attention_norm"):
        branch = normalise(context, "attention_norm", context.save("attention_branch", branch))[0]
    gate_up = projection_of(context, GATE_UP) if half.activation else None
    if half.norm("mlp_norm"):
        norm = gate_up.normalise if gate_up else functools.partial(normalise, context)
        x, h = norm("mlp_norm", branch, h)
        context.save("middle", h)
    else:
        h = add(context, branch, h)
        x = kernels.rounded(h)
    if half.feeds_experts:
        feed_experts(context, h, x)
    if gate_up is None:
        return

    down = projection_of(context, ("down",))
    if gate_up.trains:
        context.save("normed", x)
    preact, postact = gate_up.forward_gated(x)
    if preact is not None:
        context.save("preact", preact)
    extra = None
    if half.norm("down_norm"):
        branch = context.save("mlp_branch", down.forward(postact))
        last = normalise(context, "down_norm", branch)[0]
    else:
        last, extra = postact, down.adapters.forward(postact)
    if context.call.kind != START:
        add_last_branch(context, h, last, extra)
        return
    context.results[f"{UNSAVED}last"] = last
    if not any(x is h for x in context.results.values()):
        context.results[f"{UNSAVED}middle"] = h


def feed_experts(context: Context, h: Tensor, x: Tensor) -> None:
    half, results = context.half, context.results
    results["normed"] = x
    if not half.activation:
        results["middle"] = h
    if half.logits_dtype:
        dtype = getattr(torch, half.logits_dtype)
        results["logits"] = projection_of(context, ("router",)).forward_in(dtype, x)


def end(context: Context) -> None:
    """The rest of a forward pass, given the results of its start."""
    tensors, extra = context.tensors, projection_of(context, ("down",)).adapters.saved_product()
    h = next(tensors[x] for x in (f"{UNSAVED}middle", "middle", "normed") if x in tensors)
    add_last_branch(context, h, tensors[f"{UNSAVED}last"], extra)


def add_last_branch(context: Context, h: Tensor, last: Tensor, extra: Product | None) -> None:
    """`last` is the result of the branch's norm, or if it has none, the input of its last GEMM."""
    if context.half.norm("down_norm"):
        h = add(context, last, h)
    else:
        h = projection_of(context, ("down",)).added_to(h, last, extra)
    context.results["out"] = h if context.half.feeds_experts else h.view(context.tensors["h"].shape)


def add(context: Context, branch: Tensor, h: Tensor) -> Tensor:
    return context.kernels.write(context.kernels.empty(*h.shape, dtype=h.dtype), branch, addend=h)


def backward(context: Context) -> None:
    half = context.half
    d_out = context.rows(GRADIENT + half.outputs[0])
    dx = router_backward(context) if half.feeds_experts else None
    if half.activation:
        dx = mlp_backward(context, d_out, dx if half.norm("mlp_norm") else d_out)
    if dx is None or not context.call.wants(*BEFORE_MLP):
        return
    dh = dx
    if half.norm("mlp_norm"):
        dh = norm_gradient(context, "mlp_norm", context.tensors["middle"], dx, d_out)
    context.give_gradient("h", dh)
    output = projection_of(context, ("o",))
    dy = branch_gradient(context, "attention_norm", "attention_branch", dh)
    d_low = output.adapters.low_gradient(dy)
    if output.trains:
        output.parameter_gradients(context.rows("attended"), dy, d_low)
    if context.wants("attended"):
        context.give_gradient("attended", output.input_gradient(dy, d_low))


def router_backward(context: Context) -> Tensor | None:
    """The gradient of the experts' and the router's input, if anything needs it."""
    dx = context.rows(f"{GRADIENT}normed")
    if not context.half.logits_dtype:
        return dx
    router = projection_of(context, ("router",))
    dy = context.kernels.rounded(context.rows(f"{GRADIENT}logits"))
    if router.trains:
        router.parameter_gradients(context.tensors["normed"], dy, None)
    return router.input_gradient(dy, None, dx) if context.call.wants(*BEFORE_MLP) else None


def mlp_backward(context: Context, d_out: Tensor, addend: Tensor | None) -> Tensor | None:
    """The gradient of the MLP's input plus `addend`, if anything needs it."""
    gate_up, down, saved = (
        projection_of(context, GATE_UP),
        projection_of(context, ("down",)),
        context.tensors,
    )
    dy = branch_gradient(context, "down_norm", "mlp_branch", d_out)
    d_low = down.adapters.low_gradient(dy)
    d_preact, postact = down.preact_gradient(dy, d_low, saved["preact"])
    if down.trains:
        down.parameter_gradients(postact, dy, d_low)
    d_low = gate_up.adapters.low_gradient(d_preact)
    if gate_up.trains:
        gate_up.parameter_gradients(saved["normed"], d_preact, d_low)
    if not context.call.wants(*BEFORE_MLP):
        return None
    return gate_up.input_gradient(d_preact, d_low, addend)


def branch_gradient(context: Context, norm: str, branch: str, dh: Tensor) -> Tensor:
    """That of a branch's last GEMM, through the norm that it may have."""
    if context.half.norm(norm):
        return norm_gradient(context, norm, context.tensors[branch], dh)
    return context.kernels.rounded(dh)
