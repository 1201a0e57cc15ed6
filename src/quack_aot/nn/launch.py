"""A layer's forward GEMMs, launched from the descriptions of its tensors.

A view costs over a microsecond, so x is flattened and the weight transposed only in the plan, and
the result is allocated in its final shape.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._launcher import launch
from ..ops import fused_run, gemm_run
from ..ops.encoding import DEFAULT_REQUEST
from ..ops.fused_call import Fusion, result_shapes
from ..ops.gemm_call import check_tensor_types
from ..ops.invariance import scopes
from ..ops.prepared import MAX_PLANS, Bound, launch_failed
from ..runtime import tensors
from ..runtime.tensors import Layout, describe
from .checks import check_input, check_weights

Described = tuple[Any, ...]
Allocate = Callable[[], Tensor]


def rows_of(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x @ weight.T + bias. The result is no view."""
    try:
        described = None if bias is None else describe(bias)
        plan = prepare_linear(describe(x), describe(weight), described, not scopes)
    except (AttributeError, RuntimeError, TypeError):
        check_tensor_types({"x": x, "weight": weight}, bias=bias)
        raise
    if plan is None:
        return linear(x.contiguous(), weight, bias)
    bound, new_out = plan
    out = new_out()
    if bound is None:
        value = gemm_run.reference(rows_of(x), weight.T, None, bias, 1.0, 0.0)
        return out.copy_(value.view(out.shape))
    steps, stream, new_scratch = bound
    scratch = new_scratch() if new_scratch else None
    status = launch(
        steps,
        stream(),
        x.data_ptr(),
        weight.data_ptr(),
        out.data_ptr(),
        0 if scratch is None else scratch.data_ptr(),
        0,
        0 if bias is None else bias.data_ptr(),
        1.0,
        0.0,
    )
    if status:
        raise launch_failed(status)
    return out


def linear_act(
    x: Tensor, weight: Tensor, up: Tensor | None, bias: Tensor | None, options: tuple[Any, ...]
) -> tuple[Tensor | None, Tensor]:
    """The pre-activation as rows, and the post-activation with x's leading dimensions.

    `options` are a `Fusion`'s fields.
    """
    plan = prepare_act(
        describe(x),
        describe(weight),
        None if up is None else describe(up),
        None if bias is None else describe(bias),
        options,
        not scopes,
    )
    if plan is None:
        return linear_act(x.contiguous(), weight, up, bias, options)
    bound, new_pre, new_post = plan
    pre, post = new_pre() if new_pre else None, new_post()
    if bound is None:
        operands = rows_of(x), weight.T, None if up is None else up.T
        first, second = fused_run.reference(*operands, None, bias, 1.0, Fusion(*options))
        return None if pre is None else pre.copy_(first), post.copy_(second.view(post.shape))
    steps, stream, new_scratch = bound
    scratch = new_scratch() if new_scratch else None
    status = launch(
        steps,
        stream(),
        x.data_ptr(),
        weight.data_ptr(),
        0 if pre is None else pre.data_ptr(),
        0 if scratch is None else scratch.data_ptr(),
        0,
        0 if bias is None else bias.data_ptr(),
        1.0,
        1.0,
        post.data_ptr(),
        0 if up is None else up.data_ptr(),
    )
    if status:
        raise launch_failed(status)
    return pre, post


@functools.lru_cache(maxsize=MAX_PLANS)
def prepare_linear(
    x: Described, weight: Described, bias: Described | None, any_order: bool
) -> tuple[Bound | None, Allocate] | None:
    """None if x must be copied first."""
    x, weight = Layout(*x), Layout(*weight)
    check_input(x)
    check_weights(x, x.shape[-1], weight, bias and Layout(*bias))
    if (rows := flattened(x)) is None:
        return None
    extras = bias and (None, None, bias, None, None)
    plan = gemm_run.prepare(rows, transposed(weight), extras, None, DEFAULT_REQUEST, any_order)
    return plan.bound, allocator(x, weight.shape[0])


@functools.lru_cache(maxsize=MAX_PLANS)
def prepare_act(
    x: Described,
    weight: Described,
    up: Described | None,
    bias: Described | None,
    options: tuple[Any, ...],
    any_order: bool,
) -> tuple[Bound | None, Allocate | None, Allocate] | None:
    x, weight = Layout(*x), Layout(*weight)
    check_weights(x, x.shape[-1], weight, None, "1")
    if (rows := flattened(x)) is None:
        return None
    operands = rows, transposed(weight), up and transposed(Layout(*up))
    plan = fused_run.prepare(
        (*operands, None, bias, None, None, None), options, DEFAULT_REQUEST, any_order
    )
    _, (width,) = result_shapes(weight.shape[:1], Fusion(*options), up is not None)
    return plan.bound, plan.new_out, allocator(x, width)


def transposed(x: Layout) -> Layout:
    return x._replace(shape=x.shape[::-1], strides=x.strides[::-1])


def flattened(x: Layout) -> Layout | None:
    """x as one matrix, or None if its rows are not evenly spaced."""
    rows, pitch = 1, x.shape[-1]
    for size, stride in zip(x.shape[-2::-1], x.strides[-2::-1], strict=True):
        if rows == 1 and size > 1:
            pitch = stride
        elif size > 1 and stride != rows * pitch and 0 not in x.shape:
            return None
        rows *= size
    return x._replace(shape=(rows, x.shape[-1]), strides=(pitch, x.strides[-1]))


def allocator(x: Layout, width: int) -> Allocate:
    """For a contiguous result with x's leading dimensions."""
    shape = (*x.shape[:-1], width)
    return tensors.allocator(shape, tensors.dense_strides(shape), x.dtype, x.device)
