"""A norm with no residual, as a patched module calls it.

With a gradient it is one autograd node of one result, and skips PyTorch's dispatcher. That costs
the host less than half as much as `quack_aot::norm`, whose kernels and saved tensors it shares.
"""

from typing import Any

import torch
from torch import Tensor

from ..ops.routing import DIRECT, DISPATCHED, bare_apply, direct, route
from ..ops.rows import norm as op
from ..ops.rows.norm import BACKWARD, FORWARD, Formula
from ..ops.saved import saved_tensors, watch_first_saved
from ..runtime.launch import run


def norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, formula: Formula, dtype: torch.dtype
) -> Tensor:
    """`dtype` is the result's."""
    way = route((x, weight, bias))
    if way == DISPATCHED:
        return op.norm(x, weight, bias, None, formula, dtype)[0]
    if way == DIRECT:
        return launch(x, weight, bias, (*formula, dtype, None, False))["out"]
    return record_norm(x, weight, bias, formula, dtype)


def launch(x: Tensor, weight: Any, bias: Any, options: tuple[Any, ...]) -> dict[str, Tensor]:
    return run(FORWARD, {"x": x, "weight": weight, "bias": bias, "addend": None}, (options, None))


class PlainNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Any, bias: Any, formula: Formula, dtype: torch.dtype
    ) -> Tensor:
        results, needs = (
            launch(x, weight, bias, (*formula, dtype, None, True)),
            ctx.needs_input_grad,
        )
        ctx.save_for_backward(x, weight, results["statistics"])
        watch_first_saved(ctx, x)
        of_weight, of_bias = weight.dtype if needs[1] else None, bias.dtype if needs[2] else None
        ctx.options = *formula, x.dtype, None, of_weight, of_bias
        return results["out"]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, statistics), needs = saved_tensors(ctx), ctx.needs_input_grad
        inputs = {"x": x, "dy": dy, "addend": None, "weight": weight, "statistics": statistics}
        if torch.is_grad_enabled():  # for a second derivative; autograd rounds each result
            dx, _, d_weight, d_bias = op.backward_definition(*inputs.values(), *ctx.options)
        elif direct(*inputs.values()):
            found: Any = run(BACKWARD, inputs, (ctx.options, None))
            dx, d_weight, d_bias = found["out"], found.get("d_weight"), found.get("d_bias")
        else:
            dx, _, d_weight, d_bias = op.BACKWARD_OPERATOR(*inputs.values(), *ctx.options)
        of_weight, of_bias = d_weight if needs[1] else None, d_bias if needs[2] else None
        return dx if needs[0] else None, of_weight, of_bias, None, None


record_norm = bare_apply(PlainNormFunction)
