"""The trial for each kind of GEMM problem."""

from ..core.problem import GemmProblem
from .fused import FusedTrial
from .gemm import GemmTrial
from .scaled import ScaledTrial
from .timer import BENCHMARK, Effort


def trial_of(problem: GemmProblem, effort: Effort = BENCHMARK) -> GemmTrial:
    kind = ScaledTrial if problem.group.is_scaled else FusedTrial if problem.epilogue else GemmTrial
    return kind(problem, effort)
