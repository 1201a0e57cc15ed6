"""What the hot path needs of torch: a tensor's description, memory, and the current stream."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch


class Layout(NamedTuple):
    """All that a plan may depend on. It holds no reference to the tensor."""

    kind: type
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    misalignment: int
    """The address modulo 16."""
    negated: bool


def describe(x: torch.Tensor) -> tuple[Any, ...]:
    """A `Layout` as a plain tuple, which is quicker to make."""
    return type(x), x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15, x.is_neg()


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(size or 1 for size in shape[i + 1 :]) for i in range(len(shape)))


def allocator(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], torch.Tensor]:
    """A function that makes such a tensor, uninitialised, from torch's caching allocator."""
    if device.type != "cuda":
        return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    # Inductor's allocation: it skips the dispatcher, and takes the current device.
    quick = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    current, index = torch._C._cuda_getDevice, device.index

    def allocate() -> torch.Tensor:
        if current() == index:
            return quick(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return allocate


def stream_getter(device: torch.device) -> Callable[[], int]:
    """A function that gives the calling thread's current stream on the device."""
    return functools.partial(torch._C._cuda_getCurrentRawStream, device.index)
