"""Integer division that rounds up."""

from typing import TypeVar

Whole = TypeVar("Whole")
"""An int, or an array of them."""


def ceil_div(x: Whole, y: Whole | int) -> Whole:
    return -(-x // y)  # type: ignore[operator]
