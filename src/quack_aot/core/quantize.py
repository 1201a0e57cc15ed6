"""The kinds of scale, and what the kernels that quantise share with their planner."""

from typing import NamedTuple

BLOCK = 128
"""The side of a block of scales, and of a kernel's tile."""
LEAST_SCALE = 2.0**-126
"""The least normal float, whose reciprocal is finite."""


class Block(NamedTuple):
    """The elements that share a scale. None is all that there are."""

    rows: int | None
    columns: int | None


SCALINGS = {
    "row": Block(1, None),
    "tensor": Block(None, None),
    "1x128": Block(1, BLOCK),
    "128x128": Block(BLOCK, BLOCK),
}
