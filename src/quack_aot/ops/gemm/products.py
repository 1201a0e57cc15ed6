"""The gradient of each of a GEMM's inputs, from that of its result: plain, or in groups.

A result's gradient may be fp32, where the operands are 16-bit. Every scale and every sum comes
before the rounding of an input's gradient.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..routing import needs_gradient
from .gathered_gradient import gathered_gradient, may_write
from .groups import gathered, scattered, within_groups

ALIGNED_ROWS = 8
FP16_EXPONENTS = 0, 14
"""A line of an fp32 gradient is scaled until its largest value has such an exponent."""


class Grouping(NamedTuple):
    cu_seqlens_m: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    A_idx: Tensor | None = None

    @property
    def offsets(self) -> Tensor | None:
        return self.cu_seqlens_k if self.cu_seqlens_m is None else self.cu_seqlens_m


class Like(NamedTuple):
    """What a gradient takes from its input."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    transposed: bool

    @staticmethod
    def of(x: Tensor) -> "Like":
        return Like(x.shape, x.dtype, x.dim() > 1 and bool(x.stride(-2) == 1))

    def summed(self, grad: Tensor) -> Tensor:
        """An input that the batch shares has its gradients summed."""
        return (grad.sum(0) if grad.dim() > len(self.shape) else grad).to(self.dtype)


def in_fp16(grad: Tensor, summed: list[int]) -> tuple[Tensor, Tensor]:
    """An fp32 gradient in fp16, and the powers of two to multiply its product by.

    It may lie far outside fp16's range where the product does not. The product sums over the
    dimensions `summed`, so each line along those has a factor of its own.
    """
    sizes = grad.detach().abs().nan_to_num(nan=0.0, posinf=0.0)
    largest = sizes.amax(summed, keepdim=True) if grad.numel() else sizes.sum(summed, keepdim=True)
    exponent = largest.clamp(min=torch.finfo(torch.float32).tiny).log2().floor()
    factor = (exponent - exponent.clamp(*FP16_EXPONENTS)).exp2()
    if needs_gradient(grad):  # a small factor would make the second derivative underflow instead
        factor = factor.clamp(min=1)
    return (grad / factor).half(), factor


@dataclass
class Products:
    """Of a GEMM with no groups. `dtype` is its operands'."""

    grouping: Grouping
    dtype: torch.dtype
    alpha: float | Tensor = 1.0

    def scaled(self, alpha: float | Tensor) -> "Products":
        return replace(self, alpha=alpha)

    def operand(self, grad: Tensor) -> Tensor:
        """A result's gradient as `for_a` and `for_b` take it. Only bf16 has fp32's range."""
        return grad.bfloat16() if self.dtype == torch.bfloat16 else grad

    def multiply(
        self, x: Tensor, y: Tensor, wide: bool, grouping: Grouping | None = None
    ) -> Tensor:
        """alpha * x @ y; with `wide`, in fp32. One of the two may be an fp32 `operand`."""
        if x.dtype != self.dtype:
            x, factor = in_fp16(x, [-1])
        elif y.dtype != self.dtype:
            y, factor = in_fp16(y, [0, -2] if grouping and y.dim() == 3 else [-2])
            factor = factor.flatten() if grouping else factor
        else:
            return self.gemm(x, y, torch.float32 if wide else None, grouping)
        product = self.gemm(x, y, torch.float32, grouping) * factor
        return product if wide else product.to(self.dtype)

    def gemm(
        self, x: Tensor, y: Tensor, out_dtype: torch.dtype | None, grouping: Grouping | None
    ) -> Tensor:
        from .plain import GEMM  # noqa: PLC0415  (its gradient is defined here)

        arguments: Any = {"A": x, "B": y, "out": None, "alpha": self.alpha, "beta": 0.0}
        arguments |= grouping._asdict() if grouping else {}
        return GEMM.call(arguments, {"out_dtype": out_dtype})["out"]

    def ordered(
        self, like: Like, x: Tensor, y: Tensor, wide: bool = False, offsets: Tensor | None = None
    ) -> Tensor:
        """x @ y in this input's order: autograd would copy a gradient in any other."""
        x, y = (y.mT, x.mT) if like.transposed else (x, y)
        if x.dim() > len(like.shape):  # the batch shares the input, so its sum joins that over K
            x, y = x.mT.flatten(0, 1).mT, y.flatten(0, 1)
        grad = self.multiply(
            x, y, wide, None if offsets is None else Grouping(cu_seqlens_k=offsets)
        )
        return grad.mT if like.transposed else grad

    def for_a(self, a: Like, grad: Tensor, B: Tensor, wide: bool = False) -> Tensor:
        """With `wide`, it is left in fp32 for the caller to add to."""
        return self.ordered(a, grad, B.mT, wide)

    def for_b(self, b: Like, A: Tensor, grad: Tensor) -> Tensor:
        return self.ordered(b, A.mT, grad)

    def for_c(self, c: Like, grad: Tensor) -> Tensor:
        return c.summed(grad)

    def for_bias(self, grad: Tensor) -> Tensor:
        """In fp32, for each batch entry."""
        return grad.sum(-2, dtype=torch.float32)

    def for_gathered(self, x: Tensor, y: Tensor, count: int, wide: bool) -> Tensor:
        """The rows of x @ y in groups along M, added up in the `count` rows that they came from."""
        index = self.grouping.A_idx
        rows = self.multiply(x, y, wide or index is not None, Grouping(self.grouping.offsets))
        total = scattered(rows, index, count)
        return total if wide else total.to(self.dtype)


class GroupedAlongM(Products):
    """Also of a GEMM that has no offsets, and only gathers A."""

    def for_a(self, a: Like, grad: Tensor, B: Tensor, wide: bool = False) -> Tensor:
        return self.for_gathered(grad, B.mT, a.shape[0], wide)

    def for_b(self, b: Like, A: Tensor, grad: Tensor) -> Tensor:
        offsets, index = self.grouping.offsets, self.grouping.A_idx
        if offsets is None:
            return self.ordered(b, gathered(A, index).mT, grad)
        if grad.dtype != self.dtype:  # a row in no group must not set the scale
            grad = within_groups(offsets, grad, 0)
        if len(b.shape) == 2:  # the groups share it, so they are summed as one
            offsets = torch.stack((offsets[0], offsets[-1]))
        along_k = Grouping(cu_seqlens_k=offsets, A_idx=index)
        if not b.transposed:
            product = self.multiply(A.mT, grad, False, along_k)
        elif index is not None and grad.dtype == self.dtype and may_write(A, grad, self.alpha):
            product = gathered_gradient(A, grad, offsets, index, self.alpha).mT
        else:  # a GEMM's own result is row-major, and it gathers only its first operand
            product = self.ordered(b, gathered(A, index).mT, grad, offsets=offsets)
        return product.squeeze(0) if len(b.shape) == 2 else product

    def for_c(self, c: Like, grad: Tensor) -> Tensor:
        offsets = self.grouping.offsets
        return c.summed(grad if offsets is None else within_groups(offsets, grad, 0))

    def for_bias(self, grad: Tensor) -> Tensor:
        if (offsets := self.grouping.offsets) is None:
            return super().for_bias(grad)
        if grad.dtype != self.dtype:
            rows = torch.arange(grad.shape[0], device=grad.device)
            group = torch.searchsorted(offsets.contiguous(), rows, right=True) - 1
            return scattered(grad, group, offsets.shape[0] - 1)
        ones = grad.new_ones(grad.shape[0], ALIGNED_ROWS).mT
        return self.scaled(1.0).multiply(ones, grad, True, Grouping(cu_seqlens_k=offsets))[:, 0]


class GroupedAlongK(Products):
    def for_a(self, a: Like, grad: Tensor, B: Tensor, wide: bool = False) -> Tensor:
        return self.for_gathered(B, grad.mT, a.shape[1], wide).mT

    def for_b(self, b: Like, A: Tensor, grad: Tensor) -> Tensor:
        along_m = Grouping(cu_seqlens_m=self.grouping.offsets, A_idx=self.grouping.A_idx)
        return self.multiply(A.mT, grad, False, along_m)


def products_of(grouping: Grouping, dtype: torch.dtype) -> Products:
    if grouping.cu_seqlens_k is not None:
        return GroupedAlongK(grouping, dtype)
    is_plain = grouping.cu_seqlens_m is None and grouping.A_idx is None
    return (Products if is_plain else GroupedAlongM)(grouping, dtype)
