"""The trial for a problem of any op."""

from typing import overload

from ..core.ops import Problem
from ..core.problem import GemmProblem
from ..core.rows import RowProblem
from .gemm_trial import GemmTrial
from .row_trial import RowTrial
from .timer import BENCHMARK, Effort
from .w4_trial import W4Trial


@overload
def trial_of(problem: GemmProblem, effort: Effort = BENCHMARK) -> GemmTrial | W4Trial: ...
@overload
def trial_of(problem: RowProblem, effort: Effort = BENCHMARK) -> RowTrial: ...
def trial_of(problem: Problem, effort: Effort = BENCHMARK) -> GemmTrial | RowTrial | W4Trial:
    if isinstance(problem, RowProblem):
        return RowTrial(problem, effort)
    return (W4Trial if problem.variant.has_4bit_weight else GemmTrial)(problem, effort)
