"""The edge cases of `permute_columns`. It only moves values, so its results are exact."""

import math
from dataclasses import dataclass

import torch

from ...ops.packed.permute import PERMUTE, in_order
from ..checks import Expected
from ..tensors import TensorSpec, converted
from ..views import DENSE, View
from .case import PADDED, OpCall, Result, UntunedCase, normal


@dataclass(frozen=True)
class PermuteCase(UntunedCase):
    shape: tuple[int, ...]
    view: View = DENSE
    dtype: str = "bf16"

    @property
    def work(self) -> int:
        return math.prod(self.shape)

    def call(self) -> OpCall:
        values, shape = (
            normal(self.shape, self.dtype, self.view),
            (*self.shape[:-2], self.shape[-1]),
        )
        order = converted(TensorSpec(self.view).make(shape, self.dtype), torch.int32)
        order.copy_(torch.rand(shape, device=order.device).argsort())
        result = Result(Expected(in_order(values, order).float()), values.dtype, self.view, "out")
        inputs = {"out": values, "order": order}
        return OpCall(PERMUTE, inputs, None, {"out": result}, allocates=False)


def edge_cases(kernel: str) -> list[PermuteCase]:
    """The widest needs more than 48 KiB of shared memory."""
    return [
        PermuteCase((2, 3, 2080), PADDED),
        PermuteCase((1, 32), dtype="fp16"),
        PermuteCase((19, 96), PADDED),
        PermuteCase((2, 14336)),
        PermuteCase((3, 700, 4096)),
    ]
