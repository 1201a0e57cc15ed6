"""Fused GEMMs whose bits must not depend on whether an optional output is stored.

A call stores that output, such as the pre-activation, when it needs a gradient. This makes it
another problem: a `_general` one. That and the plain one are counterparts. Dispatch lets one of
them lead, and gives the other a config that sums K in the same order.
"""

from ..core.config import GemmConfig
from ..core.epilogues import EPILOGUES
from ..core.problem import GemmProblem

OPTIONAL_OUTPUTS = {
    name: "pre-activation" if epilogue.activations else output.name
    for name, epilogue in EPILOGUES.items()
    for output in epilogue.outputs
    if output.optional and output not in epilogue.reductions
}
"""For each epilogue that has one, what messages call it."""


def counterpart(problem: GemmProblem) -> GemmProblem | None:
    """The same GEMM with the other kind of store, or None if it has no optional output."""
    if problem.epilogue not in OPTIONAL_OUTPUTS:
        return None
    return problem._replace(plain_store=not problem.plain_store)


def describe_counterpart(problem: GemmProblem) -> str:
    output = OPTIONAL_OUTPUTS[str(problem.epilogue)]
    return f"the call {'with' if problem.plain_store else 'without'} its {output}"


def sum_alike(first: GemmConfig, second: GemmConfig) -> bool:
    """Whether two configs are sure to give one GEMM the same bits."""
    return first == second or (first.sums_in_order and second.sums_in_order)
