"""Running a GEMM with a fused activation, below autograd and the dispatcher; see `gemm_run`."""

import functools
import math
from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._launcher import launch
from ..core.activations import GATED, activate
from ..runtime import tensors
from ..runtime.tensors import Layout, describe
from . import gemm_run
from .fused_call import Fusion, check_fusion, check_tensors, normalise
from .gemm_call import Request, check_request, check_types
from .gemm_run import Scale
from .invariance import float_product, scopes
from .overlap import Span, check_aliasing, spans_of
from .prepared import MAX_PLANS, Bound, bind, launch_failed
from .side import Side, pieces


class Prepared(NamedTuple):
    bound: Bound | None
    new_out: Callable[[], Tensor] | None
    new_post: Callable[[], Tensor]
    spans: list[Span]


def named(fusion: Fusion, arguments: tuple[Any, ...]) -> dict[str, Any]:
    """`run`'s first eight arguments, and those of its side, if any."""
    source, first = fusion.names
    names = "A", "B", "B_up", source, "bias", "alpha", first, "postact_out", *Side._fields
    return dict(zip(names, arguments, strict=False))


def run(
    A: Tensor,
    B: Tensor,
    B_up: Tensor | None,
    C: Tensor | None,
    bias: Tensor | None,
    alpha: Scale,
    out: Tensor | None,
    post: Tensor | None,
    options: tuple[Any, ...],
    request: tuple[Any, ...],
    side: Side | None = None,
) -> tuple[Tensor | None, Tensor]:
    """(pre-activation or None, post-activation); or backward, (dx, post-activation).

    `options` are a `Fusion`'s fields. Backward, `C` is the pre-activation.
    """
    alpha = float(alpha) if type(alpha) is not float and isinstance(alpha, Real) else alpha
    given = (A, B, B_up, C, bias, alpha, out, post) + (side or ())
    try:
        layouts: Any = (
            describe(A),
            describe(B),
            None if B_up is None else describe(B_up),
            None if C is None and not options[0] else describe(C),  # type: ignore[arg-type]
            None if bias is None else describe(bias),
            None if type(alpha) is float else describe(alpha),  # type: ignore[arg-type]
            None if out is None else describe(out),
            None if post is None else describe(post),
        )
        layouts += tuple([None if x is None else describe(x) for x in side]) if side else ()
        bound, new_out, new_post, spans = prepare(layouts, options, request, not scopes)
    except (AttributeError, RuntimeError, TypeError):
        check_types(**named(Fusion(*options), given))
        check_fusion(Fusion(*options))
        check_request(Request(*request))
        raise

    if spans:
        claim_outputs(Fusion(*options), spans, given)
    out = new_out() if out is None and new_out else out
    post = new_post() if post is None else post
    if bound is None:
        for result, own in zip((out, post), given[6:8], strict=True):
            if result is not own:
                result.zero_()  # type: ignore[union-attr]
        for a, weights, (c, *targets), shift in pieces(side, A, [B, B_up], [C, out, post], bias):
            first, second = reference(a, weights[0], weights[1], c, shift, alpha, Fusion(*options))
            targets[1].copy_(second)  # first, as `second` may be the `C` that `out` overwrites
            if out is not None:
                targets[0].copy_(first)
        return out, post
    steps, stream, new_scratch = bound
    scratch = new_scratch() if new_scratch else None
    status = launch(
        steps,
        stream(),
        A.data_ptr(),
        B.data_ptr(),
        0 if out is None else out.data_ptr(),
        0 if scratch is None else scratch.data_ptr(),
        0 if C is None else C.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        alpha if type(alpha) is float else alpha.data_ptr(),  # type: ignore[union-attr]
        1.0,
        post.data_ptr(),
        0 if B_up is None else B_up.data_ptr(),
        *(side.addresses() if side else ()),
    )
    if status:
        raise launch_failed(status)
    return out, post


def claim_outputs(fusion: Fusion, spans: list[Span], given: tuple[Any, ...]) -> None:
    """Check the caller's own outputs against all else, and tell autograd that they change."""
    arguments = named(fusion, given)
    source, first = fusion.names
    reordered = {"C", "out"}.intersection(fusion.concat_layout)
    outputs = {first: None if reordered else source, "postact_out": None}
    written = [name for name in outputs if arguments[name] is not None]
    for name in written:
        check_aliasing(name, spans, arguments, outputs[name])
    torch.autograd.graph.increment_version([arguments[name] for name in written])


@functools.lru_cache(maxsize=MAX_PLANS)
def prepare(
    described: tuple[Any, ...], options: tuple[Any, ...], choices: tuple[Any, ...], any_order: bool
) -> Prepared:
    fusion, request = Fusion(*options), Request._make((*choices, not any_order))
    check_fusion(fusion)
    check_request(request)
    layouts = {name: Layout(*x) for name, x in named(fusion, described).items() if x}
    out, post = check_tensors(layouts, fusion)
    bound = bind(post.device, normalise(layouts, fusion, out, post), request)
    new_out = out and tensors.allocator(out.shape, out.strides, out.dtype, out.device)
    new_post = tensors.allocator(post.shape, post.strides, post.dtype, post.device)
    return Prepared(bound, new_out, new_post, spans_of(layouts) if any(described[6:8]) else [])


def interleave(gate: Tensor, up: Tensor) -> Tensor:
    return torch.stack((gate, up), -1).flatten(-2)


def reference(
    A: Tensor,
    B: Tensor,
    B_up: Tensor | None,
    C: Tensor | None,
    bias: Tensor | None,
    alpha: Scale,
    fusion: Fusion,
) -> tuple[Tensor, Tensor]:
    """The fused GEMMs' definition, in fp32. It is what CPU tensors run."""
    if fusion.backward:
        assert C is not None
        return derivative(float_product(A, B), C.float(), fusion)

    def interleaved(name: str, x: Any) -> Any:
        halves = x is not None and name in fusion.concat_layout
        return interleave(*x.tensor_split(2, -1)) if halves else x

    B = interleaved("B", B) if B_up is None else interleave(B, B_up)
    pre = gemm_run.reference(A, B, interleaved("C", C), interleaved("bias", bias), alpha, 1.0)
    return pre, activated(pre, fusion)


def activated(pre: Tensor, fusion: Fusion) -> Tensor:
    inputs = [pre[..., ::2], pre[..., 1::2]] if fusion.activation in GATED else [pre]
    if scopes and pre.is_cpu:
        # The CPU's vector and scalar code differ in the last bit, which fp32 then rounds away.
        inputs = [x.double() for x in inputs]
    return activate(fusion.activation, inputs, fusion.limit or math.inf).float()


def derivative(grad: Tensor, pre: Tensor, fusion: Fusion) -> tuple[Tensor, Tensor]:
    """The gradient of the pre-activation, and the post-activation."""
    # Inside an operator, autograd's dispatch keys are switched off.
    excluded = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
    keys = torch._C._dispatch_tls_local_include_set(), excluded
    with torch.inference_mode(False), torch._C._ForceDispatchKeyGuard(*keys), torch.enable_grad():
        leaf = pre.detach().clone().requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
            post = activated(leaf, fusion)
        (dx,) = torch.autograd.grad(post, leaf, grad.clone())
    if "out" in fusion.concat_layout:
        dx = torch.cat((dx[..., ::2], dx[..., 1::2]), -1)
    return dx, post.detach()
