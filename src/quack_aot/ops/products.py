"""The gradient of each of a GEMM's inputs, from that of its result: plain, or in groups."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .side import Side, gathered, scattered, side_of

ALIGNED_ROWS = 8


class Input(NamedTuple):
    """What a gradient takes after."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    transposed: bool

    @staticmethod
    def of(x: Tensor | None) -> Any:
        if x is None:
            return None
        return Input(x.shape, x.dtype, x.dim() > 1 and bool(x.stride(-2) == 1))

    def summed(self, grad: Tensor) -> Tensor:
        """An input that the batch shares has its gradients summed."""
        return (grad.sum(0) if grad.dim() > len(self.shape) else grad).to(self.dtype)


@dataclass
class Products:
    """Of a GEMM with no groups. `dtype` is its operands'."""

    side: Side
    dtype: torch.dtype
    alpha_tensor: Tensor | None = None
    alpha: float = 1.0

    def multiply(self, x: Tensor, y: Tensor, wide: bool, *grouping: Tensor | None) -> Tensor:
        """alpha * x @ y; with `wide`, in fp32."""
        ops, out_dtype = torch.ops.quack_aot, torch.float32 if wide else None
        arguments: Any = x, y, None, None, self.alpha_tensor, None, self.alpha, 0.0, out_dtype, []
        if grouping and side_of(*grouping):
            return ops.grouped_gemm.default(*grouping, *arguments)
        return ops.gemm.default(*arguments)

    def ordered(self, like: Input, x: Tensor, y: Tensor, cuts: Tensor | None = None) -> Tensor:
        """In this input's order: autograd would copy a gradient in any other."""
        is_shared = (max(x.dim(), y.dim()) if cuts is None else 3) > len(like.shape)
        x, y = (y.mT, x.mT) if like.transposed else (x, y)
        grad = like.summed(self.multiply(x, y, is_shared, None, cuts, None))
        return grad.mT if like.transposed else grad

    def for_a(self, a: Input, grad: Tensor, B: Tensor) -> Tensor:
        return self.ordered(a, grad, B.mT)

    def for_b(self, b: Input, A: Tensor, grad: Tensor) -> Tensor:
        return self.ordered(b, A.mT, grad)

    def for_c(self, c: Input, grad: Tensor) -> Tensor:
        return c.summed(grad)

    def for_bias(self, grad: Tensor) -> Tensor:
        """In fp32, for each batch entry."""
        return grad.sum(-2, dtype=torch.float32)


class CutAlongM(Products):
    """Or with no offsets, only gathered."""

    def for_a(self, a: Input, grad: Tensor, B: Tensor) -> Tensor:
        rows = self.multiply(grad, B.mT, False, self.side.offsets, None, None)
        return scattered(rows, self.side.A_idx, a.shape[0])

    def for_b(self, b: Input, A: Tensor, grad: Tensor) -> Tensor:
        offsets, index = self.side.offsets, self.side.A_idx
        if b.transposed or offsets is None:  # A is then the second operand, which no kernel gathers
            return self.ordered(b, gathered(A, index).mT, grad, offsets)
        return b.summed(self.multiply(A.mT, grad, len(b.shape) == 2, None, offsets, index))

    def for_c(self, c: Input, grad: Tensor) -> Tensor:
        if (offsets := self.side.offsets) is not None:
            rows = torch.arange(grad.shape[0], device=grad.device)[:, None]
            grad = torch.where((rows >= offsets[0]) & (rows < offsets[-1]), grad, 0)
        return c.summed(grad)

    def for_bias(self, grad: Tensor) -> Tensor:
        if self.side.offsets is None:
            return super().for_bias(grad)
        ones = grad.new_ones(grad.shape[0], ALIGNED_ROWS, dtype=self.dtype).mT
        plain, cuts = Products(self.side, self.dtype), (None, self.side.offsets, None)
        return plain.multiply(ones, grad.to(self.dtype), True, *cuts)[:, 0]


class CutAlongK(Products):
    def for_a(self, a: Input, grad: Tensor, B: Tensor) -> Tensor:
        rows = self.multiply(B, grad.mT, False, self.side.offsets, None, None)
        return scattered(rows, self.side.A_idx, a.shape[1]).mT

    def for_b(self, b: Input, A: Tensor, grad: Tensor) -> Tensor:
        return self.multiply(A.mT, grad, False, self.side.offsets, None, self.side.A_idx)


def products_of(side: Side, *others: Any) -> Products:
    if side_of(*side[:3]) is None:
        return Products(side, *others)
    return (CutAlongM if side.cu_seqlens_k is None else CutAlongK)(side, *others)
