"""The gradients of the fused GEMMs: autograd on the activation's definition, then plain GEMMs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .encoding import decode_names
from .fused_call import Fusion
from .fused_run import activated
from .gemm_grad import snapshot
from .halves import to_halves, to_interleaved
from .products import Input, products_of
from .side import Side

Pair = tuple[Tensor, Tensor]


def variable(x: Tensor, create_graph: bool) -> Tensor:
    """x in fp32, as a node of its own to differentiate by. Gradients must be enabled."""
    if create_graph and x.requires_grad:
        return x.float().view_as(x)
    return x.detach().float().requires_grad_()


def record_act(forward: Callable[..., Pair], side: Side, *arguments: Any) -> Pair:
    """The backward pass needs the pre-activation, whether or not the caller wants it."""
    pre, post = ActFunction.apply(forward, side, *arguments[:7], True, *arguments[8:])
    return pre if arguments[7] else arguments[0].new_empty(0), post


class ActFunction(torch.autograd.Function):
    """`forward` computes the results from the arguments of `quack_aot::gemm_act`."""

    @staticmethod
    def forward(ctx: Any, forward: Callable[..., Pair], side: Side, *arguments: Any) -> Pair:
        pre, post = forward(*arguments)
        A, B, B_up, _, _, alpha_tensor, ctx.alpha, _, activation, limit, concat = arguments[:11]
        ctx.fusion = Fusion(False, activation, limit, decode_names(concat))
        ctx.inputs = [Input.of(x) for x in arguments[:5]]
        ctx.save_for_backward(A, B, B_up, snapshot(alpha_tensor), pre, *side)
        ctx.set_materialize_grads(False)
        return pre, post

    @staticmethod
    def backward(ctx: Any, d_pre: Any, d_post: Tensor | None) -> tuple[Tensor | None, ...]:
        (A, B, B_up, alpha_tensor, pre, *side), (a, b, up, c, bias) = ctx.saved_tensors, ctx.inputs
        needs = ctx.needs_input_grad[2:]
        products = products_of(Side(*side), A.dtype, alpha_tensor, ctx.alpha)
        if d_post is not None:
            create_graph = torch.is_grad_enabled()
            with torch.enable_grad():
                pre = variable(pre, create_graph)
                post = activated(pre, ctx.fusion)
            (through,) = torch.autograd.grad(post, pre, d_post.float(), create_graph=create_graph)
            d_pre = through if d_pre is None else through + d_pre
        grads: list[Any] = [None] * len(needs)
        if d_pre is None:
            return None, None, *grads

        def ordered(name: str, x: Tensor) -> Tensor:
            return to_halves(x, -1) if name in ctx.fusion.concat_layout else x

        narrow = d_pre.to(A.dtype)
        parts = (
            [ordered("B", narrow)] if B_up is None else to_halves(narrow, -1).tensor_split(2, -1)
        )
        if needs[0]:
            grads[0] = products.for_a(a, parts[0], B)
        if needs[0] and B_up is not None:
            grads[0] = grads[0] + products.for_a(a, parts[1], B_up)
        if needs[1]:
            grads[1] = products.for_b(b, A, parts[0])
        if needs[2]:
            grads[2] = products.for_b(up, A, parts[1])
        if needs[3]:
            grads[3] = products.for_c(c, ordered("C", d_pre))
        if needs[4]:
            grads[4] = bias.summed(ordered("bias", products.for_bias(d_pre)))
        return None, None, *grads


class DactFunction(torch.autograd.Function):
    """`forward` computes the results from the arguments of `quack_aot::gemm_dact`."""

    @staticmethod
    def forward(ctx: Any, forward: Callable[..., Pair], side: Side, *arguments: Any) -> Pair:
        A, B, pre, activation, limit, concat = arguments[:6]
        ctx.fusion = Fusion(True, activation, limit, decode_names(concat))
        ctx.inputs = Input.of(A), Input.of(B)
        ctx.save_for_backward(A, B, pre, *side)
        return forward(*arguments)

    @staticmethod
    def backward(ctx: Any, d_dx: Tensor, d_post: Tensor) -> tuple[Tensor | None, ...]:
        (A, B, given, *side), (a, b), needs = (
            ctx.saved_tensors,
            ctx.inputs,
            ctx.needs_input_grad[2:],
        )
        create_graph, products = torch.is_grad_enabled(), products_of(Side(*side), A.dtype)
        product = products.multiply(A, B, True, *side[:3])
        d_dx = to_interleaved(d_dx, -1) if ctx.fusion.concat_layout else d_dx
        with torch.enable_grad():
            product, pre = variable(product, create_graph), variable(given, create_graph)
            post = activated(pre, ctx.fusion)
            (dx,) = torch.autograd.grad(post, pre, product, create_graph=True)
        d_product, d_pre = torch.autograd.grad(
            (dx, post), (product, pre), (d_dx.float(), d_post.float()), create_graph=create_graph
        )
        narrow = d_product.to(A.dtype)
        grads = (
            products.for_a(a, narrow, B) if needs[0] else None,
            products.for_b(b, A, narrow) if needs[1] else None,
            products.for_c(Input.of(given), d_pre) if needs[2] else None,
        )
        return None, None, *grads, *[None] * (len(needs) - len(grads))
