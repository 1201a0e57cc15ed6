"""A tensor as the planners see it: where its elements lie, without the tensor itself."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..core.formats import FP8, HALF

_SHORT_NAMES = {
    f"torch.{own}": short for short, own in {**HALF.types, **FP8.types, "fp32": "float32"}.items()
}


class Layout(NamedTuple):
    """All that a plan may depend on."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any
    device: Any
    """PyTorch's own objects."""
    misalignment: int = 0
    """The address modulo 16."""

    @classmethod
    def dense(cls, shape: Sequence[int], dtype: Any, device: Any) -> "Layout":
        """That of a new, contiguous tensor."""
        return cls(tuple(shape), dense_strides(shape), dtype, device)

    @property
    def is_dense(self) -> bool:
        if self.strides == (wanted := dense_strides(self.shape)):
            return True
        steps = zip(self.shape, self.strides, wanted, strict=True)
        return 0 in self.shape or all(size == 1 or found == dense for size, found, dense in steps)


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for i in range(len(shape) - 1, 0, -1):
        strides[i - 1] = strides[i] * (shape[i] or 1)
    return tuple(strides)


@functools.cache
def type_name(dtype: Any) -> str:
    """Our name for a floating-point dtype, such as `bf16`. Any other keeps PyTorch's."""
    return _SHORT_NAMES.get(str(dtype), str(dtype))
