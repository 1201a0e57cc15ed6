"""`GemmOp`: a GEMM's named slots, and how a call of it is prepared for the launch path."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from ...core.epilogue import Epilogue, Input, Kind, Output
from ...core.formats import DENSE, Form
from ...core.settings import print_autotuning, record_file
from ...planning.gemm.call import Request
from ...planning.gemm.normalise import CheckedGemm, normalise
from ...planning.gemm.plan import plan_gemm, problems_without_gpu
from ...planning.tensors import Layout
from ...runtime.chain import Steps
from ...runtime.launch import (
    Arguments,
    Launchable,
    Prepared,
    Traceable,
    allocators,
    announce,
    device_at,
)
from ..arguments import check_tensor_types
from ..overlap import Span, check_aliasing, spans_of
from .checks import Options, check_call, epilogue_for, request_of
from .definition import define


@dataclass(kw_only=True, eq=False)
class GemmOp(Traceable):
    """Its operators' schemas, its checks, its fake and its CPU definition all follow from this."""

    name: str
    """That of its operator."""
    epilogues: tuple[Epilogue, ...]
    """The call's activation chooses one. They have the same slots, though of other widths."""
    form: Form = DENSE
    inputs: tuple[str, ...] = ()
    """The tensors after A and B, if they are not those of the epilogue. It then has no scalars."""

    def __post_init__(self) -> None:
        epilogue = self.epilogues[0]
        own = () if self.inputs else epilogue.inputs
        up = ("B_up",) * any(x.gated_weight for x in self.epilogues)
        self.inputs = self.inputs or (*up, *(x.name for x in own if x.kind is not Kind.SCALAR))
        self.scalar_inputs: tuple[Input, ...] = tuple(x for x in own if x.kind is Kind.SCALAR)
        self.scalars = tuple(x.name for x in self.scalar_inputs)
        self.outputs: tuple[Output, ...] = epilogue.outputs
        self.store_options = {x.name: x.store_option for x in self.outputs if x.optional}
        scales: tuple[str, ...] = ("scale_a", "scale_b") * self.form.is_scaled
        scales += ("B_up", "scale_up") * (self.form.is_scaled and bool(up))
        self.required = ("A", "B", *scales, *(x.name for x in own if x.absent is None))

    def in_form(self, form: Form) -> "GemmOp":
        """The same op on another form's kernels. It has no operator."""
        return GemmOp(name=self.name, epilogues=self.epilogues, form=form)

    def check_types(self, arguments: Arguments, options: Options) -> None:
        """Raise for an argument or an option of the wrong kind. A call that works is spared it."""
        tensors = {
            name: x
            for name, x in arguments.items()
            if not (name in self.scalars and type(x) is float)
        }
        check_tensor_types({name: tensors.pop(name, None) for name in self.required}, **tensors)
        epilogue_for(self.epilogues, options)
        request_of(options)

    def check(self, layouts: dict[str, Layout], options: Options) -> CheckedGemm:
        for name in self.required:
            if name not in layouts:
                raise TypeError(f"{name} must be a tensor, got NoneType")
        epilogue = epilogue_for(self.epilogues, options)
        return check_call(epilogue, self.form, layouts, options, self.scalars)

    def prepare(self, layouts: dict[str, Layout], key: Any, invariant: bool) -> Prepared:
        options = options_in(key)
        request = request_of(options, invariant)
        return prepare_checked(self.check(layouts, options), request)


def options_in(key: tuple[Any, ...]) -> Options:
    """A plan's key for its options is `(*options, *options.values())`, which is quick to hash."""
    return dict(zip(key, key[len(key) // 2 :], strict=False))


def run_step(steps: Steps, op: Launchable, arguments: Arguments, **options: Any) -> Arguments:
    """A GEMM as a step of a chain."""
    return steps.run(op, arguments, (*options, *options.values()))


def prepare_checked(checked: CheckedGemm, request: Request) -> Prepared:
    call = normalise(checked, may_transpose=request.config is None)
    prepared = Prepared(allocators=allocators(checked.allocated))
    if written := [x for x in checked.signature.given if isinstance(x, Output)]:
        in_place = {x.name: in_place_input(checked, x) for x in written}
        prepared.claim = functools.partial(claim, in_place, spans_of(checked.given))
    device = device_at(checked.given["A"].device, "A")
    if device is None:
        prepared.definition = functools.partial(define, checked)
        if record_file() and call.m and call.n and call.k and call.batch:
            prepared.problems = problems_without_gpu(call, request)
        return prepared
    plan = plan_gemm(device.dispatcher, call, request)
    if plan.choice:
        prepared.problems = (plan.problem,)
    if plan.choice and print_autotuning():
        announce(plan.problem, f"{plan.choice.config} ({plan.choice.reason})")
    prepared.bind(device, plan.launches, plan.scratch_bytes, checked.signature.slots)
    return prepared


def in_place_input(checked: CheckedGemm, output: Output) -> str | None:
    """The input that an output may overwrite, unless their columns are in different orders."""
    if output.in_place is None:
        return None
    orders = output.halves, checked.signature.epilogue.slot(output.in_place).halves
    return None if any(x in checked.signature.concat_layout for x in orders) else output.in_place


def claim(in_place: dict[str, str | None], spans: list[Span], arguments: Arguments) -> None:
    """Check the caller's own outputs against all else, and tell autograd that they change."""
    for name, source in in_place.items():
        check_aliasing(name, spans, arguments, source)
    torch.autograd.graph.increment_version([arguments[name] for name in in_place])
