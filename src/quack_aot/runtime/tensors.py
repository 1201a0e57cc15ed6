"""What the hot path needs of torch: memory, and the current stream."""

import functools
from collections.abc import Callable

import torch

Sizes = tuple[int, ...]


def allocator(
    shape: Sizes, strides: Sizes, dtype: torch.dtype, device: torch.device
) -> Callable[[], torch.Tensor]:
    """A function that makes such a tensor, uninitialised, from torch's caching allocator."""
    return functools.partial(empty_on(device), shape, strides, dtype)


@functools.cache
def empty_on(device: torch.device) -> Callable[..., torch.Tensor]:
    """It takes a shape, strides and a dtype."""

    def usual(shape: Sizes, strides: Sizes, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    if device.type != "cuda":
        return usual
    # Inductor's allocation: it skips the dispatcher, and takes the current device.
    quick = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    if torch.cuda.device_count() == 1:
        return quick
    current, index = torch._C._cuda_getDevice, device.index

    def either(shape: Sizes, strides: Sizes, dtype: torch.dtype) -> torch.Tensor:
        return (quick if current() == index else usual)(shape, strides, dtype)

    return either


def stream_getter(device: torch.device) -> Callable[[], int]:
    """A function that gives the calling thread's current stream on the device."""
    return functools.partial(torch._C._cuda_getCurrentRawStream, device.index)
