"""The tensors beside a GEMM's operands: offsets, indices and FP8's scales, and what they mean."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.problem import SCALE_BLOCK


class Side(NamedTuple):
    cu_seqlens_m: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    A_idx: Tensor | None = None
    scale_a: Tensor | None = None
    scale_b: Tensor | None = None

    @property
    def offsets(self) -> Tensor | None:
        return self.cu_seqlens_k if self.cu_seqlens_m is None else self.cu_seqlens_m

    def addresses(self) -> list[int]:
        return [0 if x is None else x.data_ptr() for x in self]


NO_SIDE = Side()


def side_of(*grouping: Tensor | None) -> Side | None:
    """From `cu_seqlens_m`, `cu_seqlens_k` and `A_idx`."""
    return None if grouping[0] is grouping[1] is grouping[2] is None else Side(*grouping)


def grouping_of(side: Side) -> tuple[Tensor | None, ...]:
    """The inverse of `side_of`. torch 2.6 cannot trace a slice of a NamedTuple, or a property."""
    return side.cu_seqlens_m, side.cu_seqlens_k, side.A_idx


def gathered(x: Tensor, index: Tensor | None) -> Tensor:
    """x[index], with zeros for an index that is out of range."""
    if index is None:
        return x
    if not x.shape[0]:
        return x.new_zeros(index.shape[0], x.shape[1])
    inside = (index >= 0) & (index < x.shape[0])
    return torch.where(inside[:, None], x.index_select(0, index * inside), 0)


def scattered(rows: Tensor, index: Tensor | None, count: int) -> Tensor:
    """The gradient of `gathered`, for a source of `count` rows. It sums in a fixed order."""
    if index is None:
        return rows
    places = torch.where((index >= 0) & (index < count), index, count)
    total = rows.new_zeros(count + 1, rows.shape[1])
    return total.index_put((places.long(),), rows, accumulate=True)[:count]


def dequantised(x: Tensor, scale: Tensor | None, k_dim: int) -> Tensor:
    if scale is None:
        return x
    if scale.numel() == 1:
        return x.float() * scale.reshape(())
    scale = scale if scale.dim() == x.dim() else scale.unsqueeze(k_dim)
    for dim in (-2, -1):
        if scale.shape[dim] not in (1, x.shape[dim]):
            scale = scale.repeat_interleave(SCALE_BLOCK, dim).narrow(dim, 0, x.shape[dim])
    return x.float() * scale


def pieces(
    side: Side | None, A: Tensor, weights: Sequence[Any], tall: Sequence[Any], bias: Tensor | None
) -> Iterator[tuple[Tensor, Sequence[Any], Sequence[Any], Tensor | None]]:
    """The same arguments for each of the plain GEMMs that a call is made of, on the CPU.

    `weights` are B and its like, and `tall` are views of what has the result's rows.
    """
    cut_m, cut_k, index, scale_a, scale_b = side = side or NO_SIDE
    A, weights = dequantised(A, scale_a, -1), [dequantised(x, scale_b, -2) for x in weights]
    A = gathered(A, index) if cut_k is None else gathered(A.mT, index).mT
    if side.offsets is None:
        yield A, weights, tall, bias
        return

    def each(tensors: Sequence[Any], place: int | slice, dims: int = 1) -> list[Any]:
        return [x if x is None or x.dim() < dims else x[place] for x in tensors]

    offsets = [] if A.is_meta else side.offsets.clamp(0, A.shape[cut_m is None]).tolist()
    for group, (start, end) in enumerate(itertools.pairwise(offsets)):
        own, (own_bias,) = slice(start, end), each([bias], group, 2)
        if cut_k is None:
            yield A[own], each(weights, group, 3), each(tall, own), own_bias
        else:
            yield A[:, own], each(weights, own), each(tall, group), own_bias
