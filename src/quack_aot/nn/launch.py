"""A layer's forward GEMMs, on the layer's own tensors.

A view costs over a microsecond, so x is flattened and the weight transposed only in the plan, and
the result is allocated in its final shape.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..core.epilogues import LINEAR
from ..ops.arguments import check_tensor_types
from ..ops.gemm.activated import ACT
from ..ops.gemm.checks import check_call, epilogue_for, request_of
from ..ops.gemm.definition import define
from ..ops.gemm.op import GemmOp, options_in, prepare_checked
from ..ops.gemm.plain import GEMM
from ..planning.gemm.normalise import CheckedGemm
from ..planning.tensors import Layout
from ..runtime.launch import Arguments, Prepared, Traceable, allocators, run
from .checks import check_input, check_weights

WEIGHTS = ("B", "B_up")


@dataclass(frozen=True, eq=False)
class LayerGemm(Traceable):
    """A `GemmOp` whose A is the layer's input, and whose B is a weight as the layer holds it.

    Its last output has A's leading dimensions.
    """

    op: GemmOp
    scalars: tuple[str, ...] = ()

    def prepare(self, layouts: dict[str, Layout], key: Any, invariant: bool) -> Prepared:
        options = options_in(key)
        epilogue, x = epilogue_for(self.op.epilogues, options), layouts["A"]
        check_input(x)
        check_weights(
            x, x.shape[-1], layouts["B"], layouts.get("bias") if epilogue is LINEAR else None
        )
        if (rows := flattened(x)) is None:
            return Prepared(copies=("A",))
        weights = {name: transposed(layouts[name]) for name in WEIGHTS if name in layouts}
        matrices = {**layouts, "A": rows, **weights}
        checked = check_call(epilogue, self.op.form, matrices, options)
        last = epilogue.outputs[-1].name
        shape = *x.shape[:-1], checked.allocated[last].shape[-1]
        shaped = {**checked.allocated, last: Layout.dense(shape, x.dtype, x.device)}
        prepared = prepare_checked(checked, request_of({}, invariant))
        prepared.allocators[: len(shaped)] = allocators(shaped)
        if prepared.definition:
            prepared.definition = functools.partial(define_on_rows, checked)
        return prepared


LAYER, ACTIVATED_LAYER = LayerGemm(GEMM.op), LayerGemm(ACT.op)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x @ weight.T + bias. The result is no view."""
    try:
        return run(LAYER, {"A": x, "B": weight, "bias": bias}, ())["out"]
    except (AttributeError, KeyError, RuntimeError, TypeError):
        check_tensor_types({"x": x, "weight": weight}, bias=bias)
        raise


def linear_act(
    x: Tensor, weight: Tensor, up: Tensor | None, bias: Tensor | None, options: dict[str, Any]
) -> tuple[Tensor | None, Tensor]:
    """The pre-activation as rows, and the post-activation. `options` are those of `gemm_act`."""
    arguments = {"A": x, "B": weight, "B_up": up, "bias": bias}
    results = run(ACTIVATED_LAYER, arguments, (*options, *options.values()))
    return results.get("preact_out"), results["postact_out"]


def define_on_rows(checked: CheckedGemm, arguments: Arguments) -> None:
    views = {name: rows_of(arguments[name]) for name in ("A", *checked.allocated)}
    views |= {name: arguments[name].T for name in WEIGHTS if name in checked.given}
    define(checked, arguments | views)


def rows_of(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def transposed(x: Layout) -> Layout:
    return x._replace(shape=x.shape[::-1], strides=x.strides[::-1])


def flattened(x: Layout) -> Layout | None:
    """x as one matrix, or None if its rows are not evenly spaced."""
    rows, pitch = 1, x.shape[-1]
    for size, stride in zip(x.shape[-2::-1], x.strides[-2::-1], strict=True):
        if rows == 1 and size > 1:
            pitch = stride
        elif size > 1 and stride != rows * pitch and 0 not in x.shape:
            return None
        rows *= size
    return x._replace(shape=(rows, x.shape[-1]), strides=(pitch, x.strides[-1]))
