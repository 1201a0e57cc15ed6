"""The edge cases of the kernels for very short and very long rows."""

import functools
import math
from dataclasses import dataclass, replace

import torch

from ...ops.rows import norm, softmax
from ...planning.rows.plan import plan_sums_apart
from ...runtime.launch import Arguments
from ..checks import SUM_ERROR, Expected
from ..views import DENSE, View
from .case import PADDED, SHIFTED, STRIDED, OpCall, Result, UntunedCase, normal

SUMS_APART = replace(norm.BACKWARD, untuned_planner=plan_sums_apart)
"""A norm's backward pass as the longest rows run it, whatever the width."""
NESTED = View(padding=3, spare_lines=1)


@dataclass(frozen=True)
class ExtremeCase(UntunedCase):
    dtype: str
    shape: tuple[int, ...]
    view: View = DENSE
    fp32: tuple[str, ...] = ()

    @property
    def work(self) -> int:
        return torch.Size(self.shape).numel()

    def make(self, name: str) -> torch.Tensor:
        return normal(self.shape, self.dtype, self.view, name in self.fp32)


@dataclass(frozen=True)
class ShortCase(ExtremeCase):
    backward: bool = False

    def call(self) -> OpCall:
        x = self.make("x")
        if not self.backward:
            x[..., 0, :] += 100  # its exponentials overflow without the maximum
            x[..., -1, :-1] = -math.inf
            result = Result(x.double().softmax(-1), x.dtype)
            return OpCall(softmax.FORWARD, {"x": x}, ((), None), {"out": result}, allocates=True)
        dy = self.make("dy")
        (dx,) = softmax.gradient(x, dy)
        terms = (x.float() * dy).abs()  # which may cancel
        slack = SUM_ERROR * (terms + x.abs() * terms.sum(-1, keepdim=True))
        slack += torch.finfo(x.dtype).smallest_normal * torch.finfo(x.dtype).eps
        results = {"out": Result(Expected(dx, slack), x.dtype)}
        return OpCall(softmax.BACKWARD, {"x": x, "dy": dy}, ((), None), results, allocates=True)


@dataclass(frozen=True)
class ColumnsCase(ExtremeCase):
    centred: bool = True
    """LayerNorm has a bias here, and RMSNorm none."""

    def call(self) -> OpCall:
        x, formula = self.make("x").add_(1), norm.Formula(self.centred, 1e-6, 0.0)
        statistics = norm.forward_definition(x, None, None, None, *formula)[2].contiguous()
        weight = normal(self.shape[-1:], self.dtype, fp32="weight" in self.fp32)
        inputs: Arguments = {"x": x, "dy": self.make("dy"), "addend": None, "weight": weight}
        inputs["statistics"] = statistics
        dtypes = x.dtype, None, weight.dtype, weight.dtype if self.centred else None
        values = norm.backward_definition(*inputs.values(), *formula)
        found = zip(SUMS_APART.outputs, values, dtypes, strict=True)
        results = {name: Result(value, dtype) for name, value, dtype in found if dtype}
        return OpCall(SUMS_APART, inputs, ((*formula, *dtypes), None), results, allocates=True)


def short_cases(kernel: str) -> list[ShortCase]:
    """Where all tensors are fp32, bf16's kernel runs."""
    dtype = kernel.rpartition("_")[2]
    case = functools.partial(ShortCase, dtype, backward="backward" in kernel)
    x = ("x",) * (dtype == "bf16")
    return [
        case((137, 10)),
        case((1, 1)),
        case((1031, 2), SHIFTED),
        case((3, 50, 3), NESTED, fp32=x),
        case((70, 8), PADDED, fp32=("dy",)),
        case((33, 17), STRIDED),
        case((41, 63), SHIFTED, fp32=(*x, "dy")),
    ]


def columns_cases(kernel: str) -> list[ColumnsCase]:
    case = functools.partial(ColumnsCase, kernel.rpartition("_")[2])
    return [
        case((5, 1031)),
        case((1, 40), centred=False),
        case((71, 72), PADDED, fp32=("weight",)),
        case((3, 7, 99), NESTED, fp32=("x",), centred=False),
        case((9, 2051), STRIDED, fp32=("dy",)),
        case((37, 270_001), SHIFTED),
    ]
