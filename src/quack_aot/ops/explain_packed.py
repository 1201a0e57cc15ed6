"""`explain` for a linear layer on a packed weight."""

from dataclasses import replace

import torch

from ..core.config import GemmConfig
from ..core.problem import GemmProblem
from ..core.quantize import BLOCK, quantize_kernel
from ..core.rounding import ceil_div
from ..dispatch.unpacking import should_unpack, unpacking_us
from ..planning.decoding import linear as decoding
from ..planning.tensors import type_name
from ..planning.w4.gemm import parts_of
from .arguments import DTYPE_NAMES
from .decoding.linear import SCHEDULE
from .explain_operands import dense, packed_layouts
from .explanation import RUNNERS_UP, Explanation, dispatcher_for, table_name
from .invariance import is_invariant
from .packed.formats import BLOCK_FP8, FORMATS, WeightFormat


def checked_format(weights: str, dtype: torch.dtype, *depths: int) -> WeightFormat:
    if weights not in FORMATS:
        raise ValueError(f"weights must be one of {tuple(FORMATS)} or None, got {weights!r}")
    if dtype not in DTYPE_NAMES:
        raise TypeError(f"dtype is {dtype}; it must be {' or '.join(map(str, DTYPE_NAMES))}")
    kind = FORMATS[weights]
    if any(k % kind.multiple for k in depths):
        raise ValueError(f"{weights} takes a K that is a multiple of {kind.multiple}")
    return kind


def packed_problem(
    sizes: GemmProblem, kind: WeightFormat, grouped: bool, dtype: torch.dtype
) -> GemmProblem:
    if sizes.batch != 1 and not grouped:
        raise ValueError(f"{kind.name} takes a batch as groups")
    sizes = sizes._replace(dtype=type_name(dtype))
    if kind is BLOCK_FP8:
        return sizes.formed(grouped, False, "blocks")
    return sizes._replace(form=f"w4_{kind.name}" + "_grouped" * grouped)


def explain_few_rows(
    problem: GemmProblem, kind: WeightFormat, dtype: torch.dtype, gpu: str | None
) -> Explanation | None:
    """None unless a decode kernel takes the call."""
    dispatcher = dispatcher_for(gpu)
    if is_invariant() or problem.m > SCHEDULE.most_tokens or not decoding.has_kernels(dispatcher):
        return None
    data, scale = packed_layouts(kind, (problem.n, problem.k), dtype)
    x = dense((problem.m, problem.k), dtype)
    layouts = {"x": x, decoding.WEIGHTS[0]: data, decoding.SCALES[0]: scale}
    plan = decoding.plan_if_best(dispatcher.gpu, layouts, decoding.LinearOptions(), invariant=False)
    if plan is None:
        return None
    return Explanation(
        problem=problem,
        gpu=dispatcher.gpu.name,
        table=table_name(dispatcher, None),
        config=None,
        reason="a decode kernel takes so few rows",
        predicted_us=None,
        runners_up=[],
        launches=[plan.launch({}, dict.fromkeys(layouts, 0)).kernel],
        split_k=1,
        scratch_bytes=0,
    )


def after_quantizing(gemm: Explanation, problem: GemmProblem) -> Explanation:
    """From that of the FP8 GEMM."""
    rows, k = problem.m, problem.k
    return replace(
        gemm,
        reason=f"{gemm.reason}, after x is quantised",
        launches=[quantize_kernel("tiles", problem.dtype)] * bool(rows * k) + gemm.launches,
        scratch_bytes=gemm.scratch_bytes + rows * (k + 4 * ceil_div(k, BLOCK)),
    )


def explain_w4(
    problem: GemmProblem, config: GemmConfig | None, gpu: str | None
) -> Explanation | None:
    """None if the weight is unpacked."""
    dispatcher, invariant = dispatcher_for(gpu), is_invariant()
    if config is None and should_unpack(dispatcher, problem, invariant):
        return None
    choice = dispatcher.choose(problem, config, invariant=invariant)
    ranking = dispatcher.ranking(problem, None, invariant)
    return Explanation(
        problem,
        dispatcher.gpu.name,
        table_name(dispatcher, choice.pack),
        choice.config,
        choice.reason,
        dispatcher.predict_us(problem, choice),
        [(x.config, time_us) for x, time_us in ranking if x.config != choice.config][:RUNNERS_UP],
        [choice.kernel.name],
        parts_of(dispatcher.gpu, choice.config, problem.k),
        0,
        choice.pack,
        *dispatcher.model_metadata(problem.variant),
    )


def after_unpacking(problem: GemmProblem, gemm: Explanation, gpu: str | None) -> Explanation:
    """From that of the 16-bit GEMM."""
    (name,) = problem.variant.operands.b.types
    values = problem.batch * problem.n * problem.k
    extra_us = unpacking_us(dispatcher_for(gpu), problem)
    return replace(
        gemm,
        reason=f"{gemm.reason}, after {extra_us:.1f} us of unpacking",
        launches=[f"unpack_{name}_{problem.dtype}"] * bool(values) + gemm.launches,
        scratch_bytes=gemm.scratch_bytes + 2 * values,
    )
