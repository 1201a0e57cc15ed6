"""`RowOp`: an op on rows, as the launch path and PyTorch's dispatcher take it."""

import abc
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...core.rows import MAX_SIZE, RowConfig, RowProblem
from ...core.settings import print_autotuning, record_file
from ...dispatch.dispatcher import Dispatcher
from ...planning.launch import SCRATCH, slots_for
from ...planning.rows.extreme import is_short
from ...planning.rows.layout import needing_copies
from ...planning.rows.plan import RowCall, RowPlan, plan_rows, read_call
from ...planning.tensors import Layout
from ...runtime import launch
from ...runtime.launch import Arguments, Prepared, Traceable, allocators, announce, device_at
from ..registration import Operator, primitive

Result = tuple[Sequence[int], torch.dtype] | None
"""The shape and the dtype of a result, if it is wanted."""


@dataclass(frozen=True, eq=False)
class DefinedOp(abc.ABC):
    """Each function takes the tensors, then the options. All but `definition` may get layouts."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    """The kernels' names for the tensors."""
    results: Callable[..., Sequence[Result]]
    """Checks a call."""
    definition: Callable[..., Sequence[Tensor]]
    """The results in fp32 and plain PyTorch. It is what CPU tensors run."""

    @property
    def scalars(self) -> tuple[str, ...]:
        """It takes none at launch: its floats are options, and so part of a plan."""
        return ()

    @abc.abstractmethod
    def prepare(self, layouts: dict[str, Layout], key: Any, invariant: bool) -> Prepared:
        """`key` is the op's options, and a config to force or None."""

    def define(self, options: tuple[Any, ...], arguments: Arguments) -> None:
        values = self.definition(*[arguments[name] for name in self.inputs], *options)
        for name, value in zip(self.outputs, values, strict=True):
            if name in arguments:
                arguments[name].copy_(value)


@dataclass(frozen=True, eq=False)
class RowOp(DefinedOp, Traceable):
    kernel: Callable[..., tuple[str, dict[str, Any]]]
    """The kind of kernel, and its own parameters."""
    untuned_planner: Callable[[Dispatcher, RowCall], RowPlan] | None = None
    """Plans an op whose kernels are in no table. Its calls are not recorded for the tuner."""

    def writing_to_argument(self) -> "RowOp":
        """The same op, which takes its one output as its first input, and returns nothing."""

        def results(_: Any, *arguments: Any) -> list[Result]:
            self.results(*arguments)
            return []

        def definition(out: Tensor, *arguments: Any) -> list[Tensor]:
            (value,) = self.definition(*arguments)
            out.copy_(value)
            return []

        return replace(
            self,
            inputs=(*self.outputs, *self.inputs),
            outputs=(),
            results=results,
            definition=definition,
            kernel=lambda _, *arguments: self.kernel(*arguments),
        )

    def prepare(self, layouts: dict[str, Layout], key: Any, invariant: bool) -> Prepared:
        (options, config), x = key, layouts["x"]
        given = [layouts.get(name) for name in self.inputs]
        results = zip(self.outputs, self.results(*given, *options), strict=True)
        if math.prod(x.shape[:-1]) > MAX_SIZE or x.shape[-1] > MAX_SIZE:
            raise ValueError(
                f"x has shape {tuple(x.shape)}; its rows and its width end at {MAX_SIZE}"
            )
        device = device_at(x.device, "x")
        if device and (copies := needing_copies(layouts)):
            return Prepared(copies=copies)

        allocated = {name: Layout.dense(*y, x.device) for name, y in results if y}
        slots = slots_for((*layouts, *allocated))
        kind, own = self.kernel(*given, *options)
        call = RowCall(
            kind, layouts | allocated, {**slots, "partials": SCRATCH, **own}, config, invariant
        )
        prepared = Prepared(allocators=allocators(allocated))
        is_tuned = all(x.shape) and not self.untuned_planner
        if device is None:
            if is_tuned and record_file() and not is_short(problem := problem_on_gpu(call)):
                prepared.problems = (problem,)
            prepared.definition = functools.partial(self.define, options)
            return prepared
        plan = (self.untuned_planner or plan_rows)(device.dispatcher, call)
        if is_tuned and plan.config:
            prepared.problems = (plan.problem,)
        if print_autotuning() and plan.config and not self.untuned_planner:
            announce(plan.problem, plan.config)
        prepared.bind(device, plan.launches, plan.scratch_bytes, slots)
        return prepared


def run(
    op: DefinedOp,
    inputs: Sequence[Any],
    options: tuple[Any, ...],
    config: RowConfig | None = None,
    into: list[Any] | None = None,
) -> list[Any]:
    """The op's results, with None for those that are not wanted. See `launch.run` for `into`."""
    own = dict(zip(op.outputs, into, strict=True)) if into else None
    results = launch.run(op, dict(zip(op.inputs, inputs)), (options, config), own)  # noqa: B905
    return list(map(results.get, op.outputs))


def problem_on_gpu(call: RowCall) -> RowProblem:
    """A CPU call may still have tensors that a GPU's would have copied."""
    layouts = dict(call.layouts)
    for name in needing_copies(layouts):
        x = layouts[name]
        layouts[name] = Layout.dense(x.shape, x.dtype, x.device)
    _, problem, _ = read_call(call._replace(layouts=layouts))
    return problem


def register(schema: str, op: DefinedOp, record: Callable[..., Any] | None = None) -> Operator:
    """As an operator that takes the op's inputs and options. A result not wanted is empty."""
    count = len(op.inputs)

    def fake(inputs: Sequence[Any], options: tuple[Any, ...]) -> list[Tensor | None]:
        return [x and inputs[0].new_empty(x[0], dtype=x[1]) for x in op.results(*inputs, *options)]

    def call(function: Callable[..., list[Any]], *arguments: Any) -> Any:
        results = function(arguments[:count], arguments[count:])
        results = [arguments[0].new_empty(0) if x is None else x for x in results]
        return tuple(results) if len(results) > 1 else results[0]

    real = functools.partial(call, functools.partial(run, op))
    return primitive(schema, real=real, fake=functools.partial(call, fake), record=record)
