"""One kernel on the edges of its tile, with every kind of epilogue and split."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.config import GemmConfig, SplitKMode
from ..core.problem import parse_kernel_name
from ..ops.gemm import gemm_add
from .gemm import TORCH_DTYPES, small_integers

GUARD = 8
UNTOUCHED = 77.0


class Case(NamedTuple):
    m: int
    n: int
    k: int
    config: GemmConfig
    batch: int = 1
    bias: bool = False
    add: bool = False
    """Add C, and let the output be fp32 unless C is."""
    c_fp32: bool = False
    mode: SplitKMode = SplitKMode.SERIAL


def cases(config: GemmConfig) -> Iterator[Case]:
    (rows, cols), depth = config.span, config.tile_k or 1
    for dm, dn, dk in itertools.product((-1, 0, 1), repeat=3):
        yield Case(rows + dm, cols + dn, depth + dk, config)
    # Enough of K to go twice round the ring, and enough tiles for several a block.
    m, n, k = 2 * rows + 8, 2 * cols + 8, (2 * (config.stages or 1) + 1) * depth - 8
    yield Case(1, n, k, config, bias=True)
    yield Case(m, n, k, config, batch=2, bias=True, add=True)
    yield Case(m + 1, n, depth, config, add=True, c_fp32=True)
    yield Case(m, n, 3 * depth, config, batch=48, bias=True)
    if config.family == "gemv":
        return
    for mode, parts in zip(SplitKMode, (16, 11, 3), strict=True):
        yield Case(m, n, 17 * depth, replace(config, split_k=parts), bias=True, mode=mode)
    yield Case(m, n - 1, k, replace(config, split_k=4), add=True)
    yield Case(m, n - 3, k, replace(config, split_k=6, cluster_k=2, separate_sum=True), batch=2)
    if config.family == "persistent":
        tail = replace(config, split_k=3, split_tail=True)
        yield Case(m, n, 4 * depth, tail, batch=16)
        yield Case(m, n, 4 * depth, replace(tail, is_dynamic_persistent=True), batch=48)


def operand(batch: int, rows: int, cols: int, order: str, dtype: torch.dtype) -> Tensor:
    """A view that TMA can address at any size. What lies beside it is NaN."""
    outer, inner = (rows, cols) if order == "n" else (cols, rows)
    padded = torch.full((batch, outer, inner // 8 * 8 + 8), math.nan, dtype=dtype, device="cuda")
    view = padded[..., :inner].random_(-2, 3)
    return view if order == "n" else view.mT


def is_right(case: Case, dtype: torch.dtype, layout: str) -> bool:
    """Exact, and nothing around the output is touched."""
    m, n, k, config, batch = case[:5]
    a, b = operand(batch, m, k, layout[0], dtype), operand(batch, k, n, layout[1], dtype)
    out_dtype = torch.float32 if case.add and not case.c_fp32 else dtype
    shape = batch, m + 2, n // 8 * 8 + 3 * GUARD
    buffer = torch.full(shape, UNTOUCHED, dtype=out_dtype, device="cuda")
    expected, inside = buffer.clone(), (..., slice(1, m + 1), slice(GUARD, GUARD + n))
    value = a.double() @ b.double()
    extras: dict[str, Any] = {"C": None}
    if case.bias:
        extras.update(bias=small_integers((n,), dtype), alpha=2.0)
        value = 2 * value + extras["bias"]
    if case.add:
        c_dtype = torch.float32 if case.c_fp32 else dtype
        extras.update(C=small_integers((batch, m, n), c_dtype), beta=-3.0)
        value -= 3 * extras["C"]
    expected[inside] = value
    out = buffer[inside].fill_(math.nan)
    gemm_add(a, b, out=out, config=config, split_k_mode=case.mode, **extras)
    return torch.equal(buffer, expected)


def first_fault(kernel: str) -> str | None:
    """The first case that a GEMM kernel gets wrong, if any."""
    (dtype, layout, _), config = parse_kernel_name(kernel)
    for case in cases(config):
        if not is_right(case, TORCH_DTYPES[dtype], layout):
            return f"wrong on {case.batch} of {case.m} x {case.n} x {case.k}, as {case.config}"
    return None
