"""Copies between [gate; up] and interleaved order, and the plain GEMM's `concat_layout`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .gemm_call import check_types
from .routing import needs_gradient

NAMES = ("B", "bias", "C", "out")


def to_interleaved(x: Tensor, dim: int) -> Tensor:
    """`dim` is negative."""
    return x.unflatten(dim, (2, x.shape[dim] // 2)).transpose(dim - 1, dim).flatten(dim - 1, dim)


def to_halves(x: Tensor, dim: int) -> Tensor:
    return x.unflatten(dim, (x.shape[dim] // 2, 2)).transpose(dim - 1, dim).flatten(dim - 1, dim)


def reordered(name: str, x: Tensor, order: Callable[[Tensor, int], Tensor]) -> Tensor:
    """`order` along a bias, or along a matrix's non-contiguous dimension, which stays so."""
    if x.dim() < (1 if name == "bias" else 2):
        return x  # the GEMM refuses it
    by_rows = name != "bias" and x.stride(-1) == 1 and x.shape[-2] != 1
    if (size := x.shape[-2 if by_rows else -1]) % 2:
        raise ValueError(f"concat_layout names {name}, but its {size} rows or columns are odd")
    if name == "bias":
        return order(x, -1)
    return order(x, -2) if by_rows else order(x.mT, -2).mT


def run_concatenated(run: Callable[..., Tensor], names: Sequence[str], *arguments: Any) -> Tensor:
    """`run(*arguments)`, where the named tensors hold [gate; up]."""
    A, B, out, C, bias, *others = arguments
    check_types(A=A, B=B, out=out, C=C, bias=bias)
    for name in names:
        if name not in NAMES:
            raise ValueError(f"concat_layout names {name!r}; it takes {', '.join(NAMES)}")
    side = others[-1]
    if side and side.cu_seqlens_m is not None and "out" in names:
        raise ValueError("concat_layout names 'out', which cu_seqlens_m cuts into groups")
    B, C, bias = (
        reordered(name, x, to_interleaved) if name in names and x is not None else x
        for name, x in (("B", B), ("C", C), ("bias", bias))
    )
    if "out" not in names:
        return run(A, B, out, C, bias, *others)
    if out is None:
        return reordered("out", run(A, B, None, C, bias, *others), to_halves).contiguous()
    # An `out` that needs a gradient is passed on to be refused.
    result = run(A, B, out if needs_gradient(out) else torch.empty_like(out), C, bias, *others)
    return out.copy_(reordered("out", result, to_halves))
