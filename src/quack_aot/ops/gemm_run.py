"""Running a GEMM, below autograd and the dispatcher.

A call is checked and planned once; a repeat looks its plan up and launches it.
"""

import functools
from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._launcher import launch
from ..runtime import tensors
from ..runtime.tensors import Layout, describe
from .gemm_call import Request, check_request, check_tensors, check_types, normalise
from .invariance import float_product, scopes
from .overlap import Span, check_aliasing, spans_of
from .prepared import MAX_PLANS, Bound, bind, launch_failed
from .side import Side, pieces

EXTRAS = ("out", "C", "bias", "alpha", "beta", *Side._fields)
Scale = float | Tensor


class Prepared(NamedTuple):
    """What a repeated call needs."""

    bound: Bound | None
    """None for tensors that are not on a GPU."""
    new_out: Callable[[], Tensor]
    spans: list[Span]


def run(
    A: Tensor,
    B: Tensor,
    out: Tensor | None,
    C: Tensor | None,
    bias: Tensor | None,
    alpha: Scale,
    beta: Scale,
    out_dtype: torch.dtype | None,
    request: tuple[Any, ...],
    side: Side | None = None,
) -> Tensor:
    """`request` is (config, split_k, split_k_mode, dynamic_scheduler)."""
    simple = out is None and C is None and bias is None and type(alpha) is type(beta) is float
    try:
        extras: Any = None
        if side or not simple:
            alpha = float(alpha) if type(alpha) is not float and isinstance(alpha, Real) else alpha
            beta = float(beta) if type(beta) is not float and isinstance(beta, Real) else beta
            extras = (
                None if out is None else describe(out),
                None if C is None else describe(C),
                None if bias is None else describe(bias),
                None if type(alpha) is float else describe(alpha),  # type: ignore[arg-type]
                None if type(beta) is float else describe(beta),  # type: ignore[arg-type]
            )
            extras += tuple([None if x is None else describe(x) for x in side]) if side else ()
        prepared = prepare(describe(A), describe(B), extras, out_dtype, request, not scopes)
    except (AttributeError, RuntimeError, TypeError):
        check_types(**named(A, B, out, C, bias, alpha, beta, *side or ()))
        check_request(Request(*request))
        raise

    bound, new_out, spans = prepared
    if out is not None:
        check_aliasing("out", spans, named(A, B, out, C, bias, alpha, beta, *side or ()), "C")
    if bound is None:
        out = new_out().zero_() if out is None else out
        for a, (b,), (c, target), shift in pieces(side, A, [B], [C, out], bias):
            target.copy_(reference(a, b, c, shift, alpha, beta))
        return out
    if out is None:
        out = new_out()
    else:
        torch.autograd.graph.increment_version(out)
    steps, stream, new_scratch = bound
    scratch = new_scratch() if new_scratch else None
    status = launch(
        steps,
        stream(),
        A.data_ptr(),
        B.data_ptr(),
        out.data_ptr(),
        0 if scratch is None else scratch.data_ptr(),
        0 if C is None else C.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        alpha if type(alpha) is float else alpha.data_ptr(),  # type: ignore[union-attr]
        beta if type(beta) is float else beta.data_ptr(),  # type: ignore[union-attr]
        *((0, 0, *side.addresses()) if side else ()),
    )
    if status:
        raise launch_failed(status)
    return out


def named(*arguments: Any) -> dict[str, Any]:
    return dict(zip(("A", "B", *EXTRAS), arguments, strict=False))


@functools.lru_cache(maxsize=MAX_PLANS)
def prepare(
    a: tuple[Any, ...],
    b: tuple[Any, ...],
    extras: tuple[Any, ...] | None,
    out_dtype: torch.dtype | None,
    options: tuple[Any, ...],
    any_order: bool,
) -> Prepared:
    layouts = {"A": Layout._make(a), "B": Layout._make(b)}
    if extras:
        layouts.update({name: Layout(*x) for name, x in zip(EXTRAS, extras, strict=False) if x})
    request = Request._make((*options, not any_order))
    check_request(request)
    result = check_tensors(layouts, out_dtype)
    bound = bind(result.device, normalise(layouts, result, request.config), request)
    new_out = tensors.allocator(result.shape, result.strides, result.dtype, result.device)
    return Prepared(bound, new_out, spans_of(layouts) if "out" in layouts else [])


def reference(
    A: Tensor, B: Tensor, C: Tensor | None, bias: Tensor | None, alpha: Scale, beta: Scale
) -> Tensor:
    """The GEMM's definition, in fp32. It is what CPU tensors run."""
    alpha, beta = (x.reshape(()) if isinstance(x, Tensor) else x for x in (alpha, beta))
    value = alpha * float_product(A, B)
    if bias is not None:
        value = value + bias.float().unsqueeze(-2)
    if C is not None:
        used = torch.as_tensor(beta != 0, device=C.device)
        value = value + beta * torch.where(used, C.float(), 0.0)
    return value
