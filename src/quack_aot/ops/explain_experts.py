"""`explain` for a layer of experts."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..core.archs import ARCHS
from ..core.decode import decode_kernel
from ..core.errors import UnsupportedDeviceError
from ..core.formats import SCALED
from ..core.problem import GemmProblem
from ..dispatch.dispatcher import Choice, Dispatcher
from ..dispatch.unpacking import should_unpack
from ..planning.experts import decode
from ..planning.gemm.fp8 import gated_form, splits_on_blocks
from ..planning.gemm.normalise import normalise
from ..planning.gemm.plan import plan_gemm
from ..planning.tensors import Layout
from ..workloads.experts import ExpertsShape, check_experts
from .arguments import DTYPE_NAMES
from .experts.layer_unpacking import spans
from .explain_operands import arguments_of, dense, packed_layouts
from .explain_packed import checked_format, packed_problem
from .explanation import check_sizes, dispatcher_for
from .gemm.checks import check_call, request_of
from .invariance import is_invariant
from .packed.formats import BLOCK_FP8, WeightFormat


class ExplainedGemm(NamedTuple):
    problem: GemmProblem
    choice: Choice
    predicted_us: float | None
    portions: int = 0
    """In how many a packed weight is unpacked. The GEMM runs once for each, with no prediction."""


@dataclass(frozen=True)
class ExpertsExplanation:
    shape: ExpertsShape
    gpu: str
    decode_kernels: list[str]
    """With few tokens, these two are the whole forward pass."""
    gemms: dict[str, ExplainedGemm]
    """The others of a training step, by what they compute."""

    def __str__(self) -> str:
        lines = [f"experts, {self.shape}, on {self.gpu}"]
        if self.decode_kernels:
            lines += ["  forward", f"    {', '.join(self.decode_kernels)} (few tokens)"]
        for name, x in self.gemms.items():
            time = "" if x.predicted_us is None else f", {x.predicted_us:.1f} us"
            lines += [f"  {name}: {x.problem}", f"    {x.choice.config} ({x.choice.reason}){time}"]
            if x.portions:
                lines += [f"    after unpacking the weight, {x.problem.batch} experts at a time"]
        return "\n".join(lines)


def explain_experts(
    tokens: int,
    width: int,
    hidden: int | None,
    experts: int,
    top_k: int | None,
    dtype: torch.dtype,
    weights: str | None,
    gpu: str | None,
) -> ExpertsExplanation:
    """Of a gated layer with contiguous weights, which hold gate and up in halves.

    The times are for an even routing.
    """
    check_sizes(m=tokens, n=width, k=hidden, batch=experts, top_k=top_k)
    assert hidden is not None and top_k is not None
    if dtype not in DTYPE_NAMES:
        raise TypeError(f"dtype is {dtype}; it must be torch.bfloat16 or torch.float16")
    shape = check_experts(ExpertsShape(tokens, hidden, width, experts, top_k, DTYPE_NAMES[dtype]))
    dispatcher, invariant = dispatcher_for(gpu), is_invariant()
    kind = None if weights is None else checked_format(weights, dtype, hidden, width)
    if kind and kind.op not in ARCHS[dispatcher.gpu.arch].ops:
        raise UnsupportedDeviceError(f"the {dispatcher.gpu.name} has no kernels for {weights}")
    decodes = not invariant and decode.fits(dispatcher, layouts_of(shape, kind, dtype))
    problems = shape.backward_problems() if decodes else shape.problems()
    gemms = {}
    for name, problem in problems.items():
        if kind is None:
            gemms[name] = explained(dispatcher, problem)
        elif not name.startswith("weight"):  # a packed one has no gradient
            is_forward = name not in shape.backward_problems()
            own = on_packed(dispatcher, problem, kind, dtype) if is_forward else None
            gemms[name] = own or on_unpacked(dispatcher, problem)
    stored = weights or "nt"
    kernels = [decode_kernel(x, stored, shape.dtype) for x in ("up", "down") if decodes]
    return ExpertsExplanation(shape, dispatcher.gpu.name, kernels, gemms)


def layouts_of(
    shape: ExpertsShape, kind: WeightFormat | None, dtype: torch.dtype
) -> dict[str, Layout]:
    layouts = {"top_k_index": dense((shape.tokens, shape.top_k), torch.int32)}
    sizes = {"weight1": (2 * shape.width, shape.hidden), "weight2": (shape.hidden, shape.width)}
    for name, matrix in sizes.items():
        whole = shape.experts, *matrix
        if kind is None:
            layouts[name] = dense(whole, dtype)
        else:
            layouts[name], layouts[decode.SCALES[name]] = packed_layouts(kind, whole, dtype)
    return layouts


def explained(dispatcher: Dispatcher, problem: GemmProblem, portions: int = 0) -> ExplainedGemm:
    choice = dispatcher.choose(problem, invariant=is_invariant())
    time_us = None if portions > 1 else dispatcher.predict_us(problem, choice)
    return ExplainedGemm(problem, choice, time_us, portions)


def on_unpacked(dispatcher: Dispatcher, problem: GemmProblem) -> ExplainedGemm:
    parts = spans(problem.batch, problem.n * problem.k)
    return explained(dispatcher, problem._replace(batch=parts[0].stop), len(parts))


def on_packed(
    dispatcher: Dispatcher, plain: GemmProblem, kind: WeightFormat, dtype: torch.dtype
) -> ExplainedGemm | None:
    """What stands for a forward GEMM in 16 bits. None if the weight is unpacked for that one."""
    sizes, invariant = GemmProblem(plain.m, plain.n, plain.k, plain.batch), is_invariant()
    problem = packed_problem(sizes, kind, True, dtype)
    if kind is not BLOCK_FP8:
        unpacks = should_unpack(dispatcher, problem, invariant)
        return None if unpacks else explained(dispatcher, problem)
    options: dict[str, Any] = {"out_dtype": dtype}
    form = SCALED
    if plain.epilogue and splits_on_blocks(plain.n):
        gated = sizes._replace(dtype=problem.dtype, epilogue=plain.epilogue).formed(
            True, False, "blocks"
        )
        layouts = arguments_of(gated, dtype, "blocks")
        if fused := gated_form(layouts, use_fast_accum=False, invariant=invariant):
            problem, form = gated, fused
            options |= {"activation": "swiglu", "store_preact": True, "postact_dtype": dtype}
    checked = check_call(
        problem.variant.fusion, form, arguments_of(problem, dtype, "blocks"), options
    )
    plan = plan_gemm(
        dispatcher, normalise(checked, may_transpose=True), request_of(options, invariant)
    )
    assert plan.choice is not None
    return ExplainedGemm(
        plan.problem, plan.choice, dispatcher.predict_us(plan.problem, plan.choice)
    )
