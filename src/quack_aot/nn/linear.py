"""A linear layer."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..ops.gemm import gemm


def cast(x: Any) -> Any:
    if x is None or not torch.is_autocast_enabled(x.device.type):
        return x
    return x.to(torch.get_autocast_dtype(x.device.type))


def linear_func(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    fuse_grad_accum: bool = False,
    tuned: bool = True,
) -> Tensor:
    """x @ weight.T + bias, as `F.linear`."""
    rows = cast(x).reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return gemm(rows, cast(weight).T, bias=cast(bias)).view(*x.shape[:-1], weight.shape[0])


class Linear(nn.Linear):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        fuse_grad_accum: bool = False,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.fuse_grad_accum = fuse_grad_accum

    def forward(self, input: Tensor) -> Tensor:
        return linear_func(input, self.weight, self.bias, self.fuse_grad_accum)
