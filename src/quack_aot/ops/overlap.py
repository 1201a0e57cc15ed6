"""Whether tensors share memory, from their addresses, shapes and strides alone."""

from types import SimpleNamespace

import numpy as np

from ..runtime.tensors import Layout

MAX_WORK = 100_000


def span_bytes(x: Layout) -> int:
    """From a tensor's first byte to just past its last."""
    if 0 in x.shape:
        return 0
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.strides, strict=True))
    return (last + 1) * x.dtype.itemsize


def overlaps_itself(x: Layout) -> bool:
    """True unless each dimension steps over all that the smaller strides reach."""
    reach = 0
    for stride, size in sorted(zip(x.strides, x.shape, strict=True)):
        if size > 1 and stride <= reach:
            return 0 not in x.shape
        reach += (size - 1) * stride
    return False


def overlap(x: Layout, x_address: int, y: Layout, y_address: int) -> bool:
    """Exact, so two sets of columns of one buffer do not overlap. No memory is read."""
    try:
        return np.shares_memory(_shadow(x, x_address), _shadow(y, y_address), max_work=MAX_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _shadow(x: Layout, address: int) -> np.ndarray:
    size = x.dtype.itemsize
    interface = {
        "version": 3,
        "data": (address, True),
        "typestr": f"<u{size}",
        "shape": tuple(x.shape),
        "strides": tuple(size * stride for stride in x.strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
