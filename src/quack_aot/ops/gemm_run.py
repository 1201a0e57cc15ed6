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

EXTRAS = ("out", "C", "bias", "alpha", "beta")
Scale = float | Tensor


class Prepared(NamedTuple):
    """What a repeated call needs."""

    bound: Bound | None
    """None for tensors that are not on a GPU."""
    new_out: Callable[[], Tensor]
    result: Layout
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
) -> Tensor:
    """`request` is (config, split_k, split_k_mode, dynamic_scheduler)."""
    simple = out is None and C is None and bias is None and type(alpha) is type(beta) is float
    try:
        extras = None
        if not simple:
            alpha = float(alpha) if type(alpha) is not float and isinstance(alpha, Real) else alpha
            beta = float(beta) if type(beta) is not float and isinstance(beta, Real) else beta
            extras = (
                None if out is None else describe(out),
                None if C is None else describe(C),
                None if bias is None else describe(bias),
                None if type(alpha) is float else describe(alpha),  # type: ignore[arg-type]
                None if type(beta) is float else describe(beta),  # type: ignore[arg-type]
            )
        prepared = prepare(describe(A), describe(B), extras, out_dtype, request, not scopes)
    except (AttributeError, RuntimeError, TypeError):
        check_types(A=A, B=B, out=out, C=C, bias=bias, alpha=alpha, beta=beta)
        check_request(Request(*request))
        raise

    bound, new_out, result, spans = prepared
    if out is not None:
        given = {"A": A, "B": B, "out": out, "C": C, "bias": bias, "alpha": alpha, "beta": beta}
        check_aliasing("out", spans, given, "C")
    if bound is None:
        value = reference(A, B, C, bias, alpha, beta)
        return value.to(result.dtype).contiguous() if out is None else out.copy_(value)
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
    )
    if status:
        raise launch_failed(status)
    return out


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
        layouts.update({name: Layout(*x) for name, x in zip(EXTRAS, extras, strict=True) if x})
    request = Request._make((*options, not any_order))
    check_request(request)
    result = check_tensors(layouts, out_dtype)
    bound = bind(result.device, normalise(layouts, result, request.config), request)
    new_out = tensors.allocator(result.shape, result.strides, result.dtype, result.device)
    return Prepared(bound, new_out, result, spans_of(layouts) if "out" in layouts else [])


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
