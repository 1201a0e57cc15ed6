"""A bias's gradient: the sum of the rows of its layer's."""

import torch
from torch import Tensor

from ..ops.experts.sums import GROUP_SUMS, group_sums
from ..ops.registration import primitive
from ..ops.routing import direct, needs_gradient
from ..ops.saved import is_batched
from ..runtime.chain import Steps
from ..runtime.launch import run
from .launch import rows_of

MAX_OWN_ROWS = 1024
"""Our kernel costs the host less than PyTorch's, but one block sums all of a column."""


def has_few_rows(grad: Tensor) -> bool:
    return grad.numel() <= MAX_OWN_ROWS * grad.shape[-1]


def for_bias(steps: Steps, rows: Tensor, dtype: torch.dtype) -> Tensor:
    """As a step of a chain, for a gradient that `has_few_rows`."""
    return group_sums(steps, rows, None, None, None, dtype)


def bias_gradient(grad: Tensor, dtype: torch.dtype) -> Tensor:
    rows = rows_of(grad)
    if direct(rows):
        return summed(rows, dtype)
    if needs_gradient(rows) or is_batched([rows]):
        return pytorchs_sum(rows, dtype)
    return OPERATOR(rows, dtype)


def summed(rows: Tensor, dtype: torch.dtype) -> Tensor:
    if has_few_rows(rows):
        return run(GROUP_SUMS, dict.fromkeys(GROUP_SUMS.inputs) | {"y": rows}, ((dtype,), None))[
            "out"
        ]
    return pytorchs_sum(rows, dtype)


def pytorchs_sum(rows: Tensor, dtype: torch.dtype) -> Tensor:
    return rows.sum(0, dtype=dtype) if dtype == torch.float32 else rows.sum(0).to(dtype)


OPERATOR = primitive(
    "bias_gradient(Tensor rows, ScalarType dtype) -> Tensor",
    real=summed,
    fake=lambda rows, dtype: rows.new_empty(rows.shape[1], dtype=dtype),
)
