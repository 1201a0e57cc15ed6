"""`explain` for a GEMM on a 4-bit weight."""

from dataclasses import replace

import torch

from ..core.config import GemmConfig
from ..core.formats import NIBBLE_FORMATS
from ..core.nibbles import UNIT
from ..core.problem import GemmProblem
from ..dispatch.unpacking import should_unpack, unpacking_us
from ..planning.tensors import type_name
from ..planning.w4.gemm import parts_of
from .arguments import DTYPE_NAMES
from .explanation import RUNNERS_UP, Explanation, dispatcher_for, table_name
from .invariance import is_invariant


def w4_problem(sizes: GemmProblem, weights: str, grouped: bool, dtype: torch.dtype) -> GemmProblem:
    if weights not in NIBBLE_FORMATS:
        raise ValueError(f"weights must be one of {tuple(NIBBLE_FORMATS)} or None, got {weights!r}")
    if dtype not in DTYPE_NAMES:
        raise TypeError(f"dtype is {dtype}; it must be {' or '.join(map(str, DTYPE_NAMES))}")
    if sizes.k % UNIT or (sizes.batch != 1 and not grouped):
        raise ValueError(f"{weights} takes a K that is a multiple of {UNIT}, and a batch as groups")
    return sizes._replace(dtype=type_name(dtype), form=f"w4_{weights}" + "_grouped" * grouped)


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
