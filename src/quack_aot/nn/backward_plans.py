"""A layer's backward pass as one plan: one look-up, one native call and no views.

Its steps are those that the layer would call one by one, so the gradients have the same bits.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops.gemm.activated import DACT
from ..ops.gemm.op import run_step
from ..ops.gemm.plain import GEMM, PRODUCT
from ..ops.routing import DIRECT, route
from ..runtime.chain import Chain, Steps
from ..runtime.launch import Arguments
from .bias_grad import for_bias, has_few_rows
from .launch import rows_of

MAX_PLANNED_ELEMENTS = 2**24
"""Of an MLP's pre-activation. A plan holds all of its tensors at once, where separate calls free
each after its last use. Beyond this size the memory counts for more than the host's time."""


def fits_a_plan(grad: Tensor, x: Tensor | None, *others: Tensor | None) -> bool:
    """Whether nothing needs to see the GEMMs, and the rows of `grad` and x need no copy."""
    return (
        route((grad, x, *others)) == DIRECT
        and grad.is_contiguous()
        and (x is None or x.is_contiguous())
    )


def for_input(steps: Steps, grad: Tensor, weight: Tensor, **options: Any) -> Tensor:
    return run_step(steps, PRODUCT, {"A": grad, "B": weight}, **options)["out"]


def for_weight(
    steps: Steps, grad: Tensor, x: Tensor, dtype: torch.dtype, transposed: bool, alpha: float = 1.0
) -> Tensor:
    """As `weight_grad.weight_gradient`."""
    a, b = (x.T, grad) if transposed else (grad.T, x)
    arguments = {"A": a, "B": b, "alpha": alpha, "beta": 0.0}
    out = run_step(steps, GEMM.op, arguments, out_dtype=dtype if dtype == torch.float32 else None)[
        "out"
    ]
    return out.T if transposed else out


class LinearGradients(NamedTuple):
    shape: tuple[int, ...]
    """That of x."""
    dtype: torch.dtype
    transposed: bool
    """These two are the weight's."""
    bias_dtype: torch.dtype | None
    """None if the bias needs no gradient."""


def linear_gradients(steps: Steps, inputs: Arguments, plan: LinearGradients) -> dict[str, Tensor]:
    """`d_x` if it is given the weight, `d_weight` if it is given x, and on few rows `d_bias`."""
    grad, x, weight = inputs["grad"], inputs.get("x"), inputs.get("weight")
    rows, results = rows_of(grad), {}
    if weight is not None:
        results["d_x"] = for_input(steps, rows, weight).view(plan.shape)
    if x is not None:
        results["d_weight"] = for_weight(steps, rows, rows_of(x), plan.dtype, plan.transposed)
    if plan.bias_dtype and has_few_rows(rows):
        results["d_bias"] = for_bias(steps, rows, plan.bias_dtype)
    return results


class MlpGradients(NamedTuple):
    activation: str | None
    limit: float | None
    halves: bool
    """The pre-activation's gradient is [gate; up], not interleaved."""
    has_up: bool
    scale: float
    """The activation's result is so many times too large."""
    shape: tuple[int, ...] | None
    """That of x, if its gradient is wanted."""
    dtypes: tuple[torch.dtype | None, ...]
    """Of the gradients of weight1, weight2 and weight_up. One that is not wanted has None."""
    transposed: tuple[bool, ...]
    """Of the same three."""
    bias_dtypes: tuple[torch.dtype | None, ...]
    """Likewise, of bias1, bias_up and bias2. If any is wanted, the gradient `has_few_rows`."""


def mlp_gradients(steps: Steps, inputs: Arguments, plan: MlpGradients) -> dict[str, Tensor]:
    grad = rows_of(inputs["grad"])
    through = run_step(
        steps,
        DACT.op,
        {"A": grad, "B": inputs["weight2"], "PreAct": inputs["pre"]},
        activation=plan.activation,
        limit=plan.limit,
        concat_layout=("out",) if plan.halves else (),
    )
    d_pre = through["dx_out"]
    results = {}
    if dtype := plan.dtypes[1]:
        post, alpha = through["postact_out"], 1 / plan.scale
        results["d_weight2"] = for_weight(steps, grad, post, dtype, plan.transposed[1], alpha)
    d_first, d_up = d_pre.tensor_split(2, 1) if plan.has_up else (d_pre, d_pre)
    if plan.shape is not None:
        wide = torch.float32 if plan.has_up else None  # until up's share is added
        d_x = for_input(steps, d_first, inputs["weight1"], out_dtype=wide)
        if plan.has_up:
            up = {"A": d_up, "B": inputs["weight_up"], "C": d_x, "alpha": 1.0, "beta": 1.0}
            d_x = run_step(steps, GEMM.op, up)["out"]
        results["d_x"] = d_x.view(plan.shape)
    for i, name, part in ((0, "d_weight1", d_first), (2, "d_weight_up", d_up)):
        if dtype := plan.dtypes[i]:
            results[name] = for_weight(steps, part, rows_of(inputs["x"]), dtype, plan.transposed[i])
    biases = zip(("d_bias1", "d_bias_up", "d_bias2"), (d_first, d_up, grad), strict=True)
    for (name, rows), dtype in zip(biases, plan.bias_dtypes, strict=True):
        if dtype:
            results[name] = for_bias(steps, rows, dtype)
    return results


LINEAR_GRADIENTS, MLP_GRADIENTS = Chain(linear_gradients), Chain(mlp_gradients)
