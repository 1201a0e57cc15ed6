"""Which problem dispatch is asked about, for a call that is known only by its sizes."""

from ..core.formats import DENSE
from ..core.ops import Problem
from ..core.rows import RowProblem
from ..planning.gemm.normalise import normalise
from ..planning.gemm.plan import problems_without_gpu
from ..planning.rows.extreme import is_short
from .arguments import DTYPE_NAMES
from .explain_operands import arguments_of
from .gemm.checks import check_call, request_of

DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


def tuned_problem(problem: Problem) -> Problem | None:
    """For contiguous tensors. None if the planner sends the call to a kernel that is in no table.

    A fused GEMM of few rows may run as a plain one, to spare a copy of its weight.
    """
    if isinstance(problem, RowProblem):
        return None if is_short(problem) else problem
    if problem.variant.operands is not DENSE:
        return problem
    fusion = problem.variant.fusion
    options = {"activation": next(iter(fusion.activations or ()), None)}
    checked = check_call(fusion, DENSE, arguments_of(problem, DTYPES[problem.dtype], None), options)
    call = normalise(checked, may_transpose=True)
    if not (found := problems_without_gpu(call, request_of(options, False))):
        return None
    return found[0] if problem.epilogue and not found[0].epilogue else problem
