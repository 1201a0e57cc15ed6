"""What a step that quantises is asked for, and what it gives."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.quantize import SCALINGS
from ...runtime.chain import Steps
from ..gemm.scaled_steps import Scaled

FP8_DTYPES = torch.float8_e4m3fn, torch.float8_e5m2
PADDING = 16
"""A GEMM reads rows of a multiple of so many FP8 elements in place."""


class Copies(NamedTuple):
    """The forms in which a step wrote one result, x."""

    rows: Scaled | None = None
    """x, with scales along its rows."""
    transposed: Scaled | None = None
    """`x.mT`, row-major, with scales of the same kind along its own rows."""
    values: Tensor | None = None
    """x before it was quantised."""

    def arguments(self, name: str) -> dict[str, Tensor]:
        """The tensors, under the names that the ops have for them."""
        found = {} if self.values is None else {f"{name}_values": self.values}
        for form, x in ("rows", self.rows), ("transposed", self.transposed):
            found |= {f"{name}_{form}": x.data, f"{name}_{form}_scale": x.scale} if x else {}
        return found


class Wanted(NamedTuple):
    """Which `Copies` to write."""

    scaling: str = "row"
    dtype: torch.dtype = torch.float8_e4m3fn
    rows: bool = True
    transposed: bool = False
    values: bool = False
    padded: bool = False
    """Zeros lengthen the transposed copy's rows to a multiple of `PADDING`. That changes no
    product of two such copies."""

    def check(self) -> None:
        if not isinstance(self.scaling, str) or self.scaling not in SCALINGS:
            known = ", ".join(map(repr, SCALINGS))
            raise ValueError(f"scaling is {self.scaling!r}; it must be one of {known}")
        if self.dtype not in FP8_DTYPES:
            known = " or ".join(map(str, FP8_DTYPES))
            raise TypeError(f"dtype is {self.dtype}; it must be {known}")

    def allocate(self, steps: Steps, shape: Sequence[int], dtype: torch.dtype) -> Copies:
        """For a result of this shape and dtype."""
        self.check()
        *batch, rows, columns = shape
        length = (rows + PADDING - 1) // PADDING * PADDING if self.padded else rows
        return Copies(
            self.empty(steps, shape) if self.rows else None,
            self.empty(steps, (*batch, columns, length)) if self.transposed else None,
            steps.empty(shape, dtype) if self.values else None,
        )

    def empty(self, steps: Steps, shape: Sequence[int]) -> Scaled:
        """Scales by 1x128 are column-major: a GEMM loads those of a k-tile together."""
        *batch, rows, columns = scale_shape(shape, self.scaling)
        if self.scaling == "1x128":
            scale = steps.empty((*batch, columns, rows), torch.float32).mT
        else:
            scale = steps.empty((*batch, rows, columns), torch.float32)
        return Scaled(steps.empty(shape, self.dtype), scale)


def scale_shape(shape: Sequence[Any], scaling: str) -> tuple[Any, ...]:
    if scaling == "tensor":
        return (1,) * len(shape)
    sides = zip(shape[-2:], SCALINGS[scaling], strict=True)
    return *shape[:-2], *((size + side - 1) // side if side else 1 for size, side in sides)
