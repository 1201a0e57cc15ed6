"""The ways in which a tensor may lie in memory."""

from collections.abc import Sequence
from typing import NamedTuple


class View(NamedTuple):
    """How a tensor lies in its buffer, in elements."""

    order: str = "n"
    """`n` is row-major, `t` column-major, and `b` has the batch between rows and columns."""
    step: int = 1
    pitch_multiple: int = 1
    offset: int = 0

    def strides(self, shape: Sequence[int]) -> list[int]:
        dims = list(reversed(range(len(shape))))
        if self.order == "t":
            dims[:2] = dims[:2][::-1]
        elif self.order == "b":
            dims[1:] = dims[1:][::-1]
        strides, stride = [0] * len(shape), self.step
        for dim in dims:
            strides[dim] = stride
            stride = -(-stride * max(1, shape[dim]) // self.pitch_multiple) * self.pitch_multiple
        return strides

    def extent(self, shape: Sequence[int]) -> int:
        """The place of its last element."""
        steps = zip(shape, self.strides(shape), strict=True)
        return self.offset + sum(max(0, size - 1) * x for size, x in steps)


DENSE = View()
