"""The norms as modules."""

from typing import Any

import torch
from torch import Tensor, nn

from ..ops.rows.norm import layernorm, rmsnorm


def one_dimension(dim: Any) -> Any:
    if not isinstance(dim, int) and len(dim) != 1:
        raise ValueError(f"dim is {dim!r}; the norms are over the last dimension alone")
    return dim


def check_width(x: Tensor, shape: tuple[int, ...]) -> None:
    """Without a weight, the op itself would take any."""
    if isinstance(x, Tensor) and x.shape[-1:] != shape:
        raise ValueError(f"x has shape {tuple(x.shape)}; its last dimension must be {shape[0]}")


class RMSNorm(nn.RMSNorm):
    """An `nn.RMSNorm` that runs `rmsnorm`. An `eps` of None is fp32's, as in PyTorch's kernels."""

    def __init__(
        self,
        dim: Any,
        eps: float | None = 1e-6,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(one_dimension(dim), eps, elementwise_affine, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        check_width(x, self.normalized_shape)
        eps = torch.finfo(torch.float32).eps if self.eps is None else self.eps
        return rmsnorm(x, self.weight, eps=eps)


class LayerNorm(nn.LayerNorm):
    """An `nn.LayerNorm` that runs `layernorm`. Its default `eps` is that function's, not 1e-5."""

    def __init__(
        self,
        dim: Any,
        eps: float = 1e-6,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(one_dimension(dim), eps, elementwise_affine, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        check_width(input, self.normalized_shape)
        return layernorm(input, self.weight, self.bias, self.eps)
