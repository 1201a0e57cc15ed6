"""The function that runs each variant's kernels."""

import functools
from collections.abc import Callable
from typing import Any

import quack_aot

from ..core.formats import GATHER
from ..core.problem import Variant
from ..ops.gemm.op import GemmOp
from ..ops.gemm.operators import DECLARED, run_real
from ..planning.gemm.groups import GROUPING

PUBLIC_NAMES = {"gemm": "gemm_add", "gemm_colvec_dact": "gemm_dact"}
"""Of the operators whose functions are named otherwise."""


def function_for(variant: Variant) -> Callable[..., Any]:
    """Beside A and B, it takes the epilogue's inputs and outputs by their names."""
    quack_aot.register_operators()
    formats = variant.operands.a, variant.operands.b
    ops = (x.op for x in DECLARED)
    op = next(x for x in ops if variant.fusion in x.epilogues and (x.form.a, x.form.b) == formats)
    if variant.always_gathers:
        return gathering(op)
    return getattr(quack_aot, PUBLIC_NAMES.get(op.name, op.name))


@functools.cache
def gathering(public: GemmOp) -> Callable[..., Any]:
    """The op as a layer of experts runs it, with the arguments and results of its function."""
    op = public.in_form(GATHER)
    tensors = ("A", "B", *op.inputs, *GROUPING, *(x.name for x in op.outputs))

    def call(**given: Any) -> Any:
        arguments = {name: given.pop(name, None) for name in tensors}
        arguments |= {x.name: given.pop(x.name, x.absent) for x in op.scalar_inputs}
        results = run_real(op, arguments, given)
        return tuple(results[x.name] for x in op.outputs)

    call.__name__ = f"gathering {op.name}"
    return call
