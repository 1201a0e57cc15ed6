"""Checking the arguments of an op on rows. A tensor may be given by its `Layout`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...planning.tensors import Layout
from ..arguments import DTYPE_NAMES


def check_floats(x: Any, **others: Any) -> None:
    """x, and other tensors or dtypes that may be None, are fp32 or of one 16-bit type."""
    if not len(x.shape):
        raise ValueError("x has shape (); it must have at least 1 dimension")
    halves: dict[torch.dtype, tuple[str, Any]] = {}
    for name, value in {"x": x, **others}.items():
        if value is None:
            continue
        dtype = value.dtype if isinstance(value, (Layout, Tensor)) else value
        if dtype in DTYPE_NAMES:
            halves.setdefault(dtype, (name, value))
        elif dtype != torch.float32:
            allowed = "torch.bfloat16, torch.float16 or torch.float32"
            raise TypeError(f"{describe_dtype(name, value)}; it must be {allowed}")
    if len(halves) > 1:
        found = ", but ".join(describe_dtype(*x) for x in halves.values())
        raise TypeError(f"{found}; one call takes one 16-bit type")


def describe_dtype(name: str, value: Any) -> str:
    is_tensor = isinstance(value, (Layout, Tensor))
    return f"{name} has dtype {value.dtype}" if is_tensor else f"{name} is {value}"


def check_shapes(x: Any, shape: Sequence[int], **others: Any) -> None:
    """Tensors that may be None have this shape, and are on x's device."""
    for name, value in others.items():
        if value is not None and tuple(value.shape) != tuple(shape):
            found = f"{name} has shape {tuple(value.shape)}"
            raise ValueError(f"{found}; with x of {tuple(x.shape)} it must be {tuple(shape)}")
        if value is not None and value.device != x.device:
            raise ValueError(f"{name} is on {value.device}, but x is on {x.device}")


def check_dtype(name: str, x: Any, dtype: torch.dtype) -> None:
    if x.dtype != dtype:
        raise TypeError(f"{name} has dtype {x.dtype}; it must be {dtype}")
