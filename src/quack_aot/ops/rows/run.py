"""Running an op on rows, below autograd and the dispatcher, and registering it as an operator.

A call is checked and planned once; a repeat looks its plan up and launches it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._launcher import launch
from ...core.rows import MAX_SIZE, RowConfig, RowProblem
from ...core.settings import print_autotuning, record_file
from ...runtime import tensors
from ...runtime.plan import slot
from ...runtime.record import record_problem
from ...runtime.tensors import Layout, dense_strides, describe
from .. import library
from ..invariance import scopes
from ..prepared import MAX_PLANS, Bound, announce, bind_launches, device_at, launch_failed
from .layout import needing_copies
from .plan import Call, parameters, plan_rows, problem_of

Result = tuple[Sequence[int], torch.dtype] | None
"""The shape and the dtype of a result, if it is wanted."""


@dataclass(frozen=True, eq=False)
class RowOp:
    """Each function takes the tensors, then the options. All but `definition` may get layouts."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    """The kernels' names for the tensors."""
    results: Callable[..., Sequence[Result]]
    """Checks a call."""
    definition: Callable[..., Sequence[Tensor]]
    """The results in fp32 and plain PyTorch. It is what CPU tensors run."""
    kernel: Callable[..., tuple[str, dict[str, Any]]]
    """The kind of kernel, and its own parameters."""


class Prepared(NamedTuple):
    """What a repeated call needs."""

    copies: list[int]
    """The inputs that must first be made contiguous."""
    bound: Bound | None
    allocators: list[Callable[[], Tensor] | None]


def run(
    op: RowOp,
    inputs: Sequence[Any],
    options: tuple[Any, ...],
    config: RowConfig | None = None,
    into: list[Any] | None = None,
) -> list[Any]:
    """The op's results, with None for those that are not wanted.

    `into` stands for those that it would allocate: contiguous, and aligned. It is not checked.
    """
    described = tuple([None if x is None else describe(x) for x in inputs])
    copies, bound, allocators = prepare(op, described, options, config, not scopes)
    if copies:
        dense = [x.new_empty(x.shape).copy_(x) if i in copies else x for i, x in enumerate(inputs)]
        return run(op, dense, options, config, into)
    results = into or [new() if new else None for new in allocators]
    if bound is None:
        for result, value in zip(results, op.definition(*inputs, *options), strict=True):
            if result is not None:
                result.copy_(value)
        return results
    steps, stream, new_scratch = bound
    scratch = new_scratch() if new_scratch else None
    addresses = [0 if x is None else x.data_ptr() for x in (*inputs, *results, scratch)]
    if status := launch(steps, stream(), *addresses):
        raise launch_failed(status)
    return results


@functools.lru_cache(maxsize=MAX_PLANS)
def prepare(
    op: RowOp,
    described: tuple[Any, ...],
    options: tuple[Any, ...],
    config: RowConfig | None,
    any_order: bool,
) -> Prepared:
    given = [x and Layout._make(x) for x in described]
    layouts = {name: x for name, x in zip(op.inputs, given, strict=True) if x}
    results, (*leading, n), place = op.results(*given, *options), given[0].shape, given[0].device
    if max(math.prod(leading), n) > MAX_SIZE:
        raise ValueError(f"x has shape {(*leading, n)}; its rows and its width end at {MAX_SIZE}")
    device = device_at(place, "x")
    file = record_file() if all(given[0].shape) else ""
    if device and (names := needing_copies(layouts)):
        return Prepared([op.inputs.index(x) for x in names], None, [])

    allocators: list[Callable[[], Tensor] | None] = [None] * len(results)
    for i, (name, result) in enumerate(zip(op.outputs, results, strict=True)):
        if result:
            shape, dtype = tuple(result[0]), result[1]
            layouts[name] = Layout(Tensor, shape, dense_strides(shape), dtype, place, 0, False)
            allocators[i] = tensors.allocator(shape, layouts[name].strides, dtype, place)
    if device is None and not file:
        return Prepared([], None, allocators)
    slots = enumerate((*op.inputs, *op.outputs, "partials"), 1)
    values = {name: slot(i) for i, name in slots if name in (*layouts, "partials")}
    kind, own = op.kernel(*given, *options)
    call = Call(kind, layouts, values | own, config, not any_order)
    if file:
        record_problem(file, problem_on_gpu(call))
    if device is None:
        return Prepared([], None, allocators)
    plan = plan_rows(device.row_dispatcher, call)
    if print_autotuning():
        announce(plan.problem, plan.config)
    return Prepared([], bind_launches(device, place, plan.launches, plan.scratch_bytes), allocators)


def problem_on_gpu(call: Call) -> RowProblem:
    """A CPU call may still have tensors that a GPU's would have copied."""
    layouts = dict(call.layouts)
    for name in needing_copies(layouts):
        x = layouts[name]
        layouts[name] = x._replace(strides=dense_strides(x.shape), misalignment=0, negated=False)
    call = call._replace(layouts=layouts)
    return problem_of(call, parameters(call))


def register(schema: str, op: RowOp, record: Callable[..., Any] | None = None) -> Any:
    """As an operator that takes the op's inputs and options. A result not wanted is empty."""
    count = len(op.inputs)

    def fake(inputs: Sequence[Any], options: tuple[Any, ...]) -> list[Tensor | None]:
        return [x and inputs[0].new_empty(x[0], dtype=x[1]) for x in op.results(*inputs, *options)]

    def call(function: Callable[..., list[Any]], *arguments: Any) -> Any:
        results = function(arguments[:count], arguments[count:])
        results = [arguments[0].new_empty(0) if x is None else x for x in results]
        return tuple(results) if len(results) > 1 else results[0]

    runs = functools.partial(run, op), fake
    return library.primitive(schema, call, runs, record, autocasts=False)
