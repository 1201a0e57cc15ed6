"""The function that runs each variant's kernels."""

import functools
from collections.abc import Callable
from typing import Any

import quack_aot

from ..core.formats import GATHER
from ..core.problem import Variant
from ..ops.gemm.op import GemmOp
from ..ops.gemm.operators import DECLARED, run_real
from ..ops.gemm.plain import GEMM
from ..ops.gemm.scaled_steps import GATED_GEMMS
from ..planning.gemm.groups import GROUPING

PUBLIC_NAMES = {"gemm": "gemm_add", "gemm_colvec_dact": "gemm_dact"}
"""Of the operators whose functions are named otherwise."""
in_form = functools.cache(GemmOp.in_form)


def function_for(variant: Variant) -> Callable[..., Any]:
    """Beside A and B, it takes the epilogue's inputs and outputs by their names."""
    quack_aot.register_operators()
    form = variant.operands
    if variant.is_special_fp8:
        return calling(GATED_GEMMS[form] if variant.epilogue else in_form(GEMM.op, form))
    formats = form.a, form.b
    ops = (x.op for x in DECLARED)
    op = next(x for x in ops if variant.fusion in x.epilogues and (x.form.a, x.form.b) == formats)
    if variant.always_gathers:
        return calling(in_form(op, GATHER))
    return getattr(quack_aot, PUBLIC_NAMES.get(op.name, op.name))


@functools.cache
def calling(op: GemmOp) -> Callable[..., Any]:
    """An op that has no public function, with the arguments and results that one would have."""
    tensors = (*op.required, *op.inputs, *GROUPING, *(x.name for x in op.outputs))

    def call(**given: Any) -> Any:
        arguments = {name: given.pop(name, None) for name in dict.fromkeys(tensors)}
        arguments |= {x.name: given.pop(x.name, x.absent) for x in op.scalar_inputs}
        results = run_real(op, arguments, given)
        return tuple(results[x.name] for x in op.outputs)

    call.__name__ = f"{op.name} as {op.form.name}"
    return call
