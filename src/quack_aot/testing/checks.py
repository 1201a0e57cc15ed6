"""Running a built case, and judging what it leaves in and around its outputs."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.rounding import ceil_div
from . import tensors
from .tensors import GUARD
from .views import View, placed

UNTOUCHED = 77.0
"""What the guard bands hold."""
SUM_ERROR = 1e-5
"""What an fp32 sum over a row may lose, as a share of the row's largest result."""


class Expected(NamedTuple):
    value: Tensor
    slack: Tensor | None = None
    """The error allowed beside the last bit. With None, the value must be rounded exactly."""
    has_blanks: bool = False
    """Some rows are in no group. Their value is NaN, as nothing may be written there."""

    def agrees(self, found: Tensor) -> Tensor:
        """Which elements are right."""
        right = found == self.value.to(found.dtype)  # which in fp16 may be infinite
        if self.has_blanks:
            right |= found.isnan() & self.value.isnan()
        if self.slack is not None:
            limit = self.slack.add(self.value.abs(), alpha=torch.finfo(found.dtype).eps)
            right |= (found - self.value).abs() <= limit
        return right


def within(found: Tensor, expected: Tensor) -> Tensor:
    """Which elements of a row op's result are right, to one rounding and `SUM_ERROR`."""
    kind, size = torch.finfo(found.dtype), expected.abs()
    largest = size.amax(-1, keepdim=True) if size.dim() else size
    limit = kind.eps / 2 * (size + kind.smallest_normal) + SUM_ERROR * largest
    return (found - expected).abs() <= limit


def is_close(found: Tensor, expected: Tensor) -> bool:
    return found.shape == expected.shape and bool(within(found, expected).all())


class GuardedOutput:
    """A copy of one output for each call of a case. Each starts as NaN, between guard bands.

    One of integers starts as the least of them.
    """

    def __init__(
        self,
        name: str,
        expected: Expected,
        dtype: torch.dtype,
        view: View,
        copies: int,
        agrees: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """`agrees` takes the place of `expected.agrees`."""
        self.name, self.expected, self.agrees = name, expected, agrees or expected.agrees
        shape = expected.value.shape
        strides, extent = placed(view, shape)
        # With spare lines, each band holds at least a whole row.
        band = GUARD * ceil_div(strides[-2], GUARD) if view.spare_lines else GUARD
        pitch = (extent // GUARD + 1) * GUARD + 2 * band
        self.place = (copies, *shape), (pitch, *strides), band + view.offset
        self.buffer = torch.full((copies, pitch), UNTOUCHED, dtype=dtype, device=tensors.DEVICE)
        blank = math.nan if dtype.is_floating_point else torch.iinfo(dtype).min
        self.copies = self.buffer.as_strided(*self.place).fill_(blank)

    def adopt(self, copy: int, result: Tensor) -> None:
        """Take a result that the op allocated. There, rows in no group must be zeros."""
        own = self.copies[copy]
        if (result.shape, result.dtype) != (own.shape, own.dtype):
            raise ValueError(f"{self.name} is {result.dtype} of shape {tuple(result.shape)}")
        own.copy_(result)
        if self.expected.has_blanks:
            blank = self.expected.value.isnan()
            own.masked_fill_(blank, math.inf).masked_fill_(blank & (result == 0), math.nan)

    def verdicts(self) -> list[Tensor]:
        """Two flags for each copy: whether it is right, and whether its guard bands are intact."""
        right = self.agrees(self.copies).reshape(self.copies.shape[0], self.expected.value.numel())
        intact = self.buffer == UNTOUCHED
        intact.as_strided(*self.place).fill_(True)
        return [right.all(1), intact.all(1)]

    def complaints(self, copy: int, is_right: bool, is_intact: bool) -> Iterator[str]:
        if not is_right:
            wrong = ~self.agrees(self.copies[copy, None])[0]
            first = tuple(wrong.nonzero()[0].tolist())
            found, expected = self.copies[copy][first].item(), self.expected.value[first].item()
            count = f"{int(wrong.sum())} of {wrong.numel()} elements"
            yield f"{self.name} is wrong in {count}; at {first} it is {found}, not {expected}"
        if not is_intact:
            yield f"the guard band of {self.name} was written"


@dataclass(frozen=True, kw_only=True)
class BuiltCase:
    """A case's tensors, and the calls that can be made on them."""

    name: str
    function: Callable[..., Any]
    inputs: Mapping[str, Any]
    outputs: list[GuardedOutput]
    returned: list[GuardedOutput]
    """Those that the function can allocate, in the order in which it returns them."""
    dtype_options: Mapping[str, torch.dtype] = field(default_factory=dict)
    """The arguments that make it allocate them in the right types."""
    in_place: Mapping[str, GuardedOutput] = field(default_factory=dict)
    """An input's name, and the output that holds it before the call."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """The arguments that force a kernel or a split."""

    def arguments(self, copy: int, allocates: bool = False, forces: bool = True) -> dict[str, Any]:
        passed = {x.name: x for x in self.outputs if not (allocates and x in self.returned)}
        passed |= {name: x for name, x in self.in_place.items() if x.name in passed}
        return {
            **self.inputs,
            **{name: x.copies[copy] for name, x in passed.items()},
            **(self.dtype_options if allocates else {}),
            **(self.options if forces else {}),
        }

    def call(self, arguments: Mapping[str, Any]) -> list[Tensor]:
        results = self.function(**arguments)
        return [results] if isinstance(results, Tensor) else [x for x in results if x is not None]

    def run(self) -> list[Tensor]:
        """Make one call. Every flag must be true; they stay on the device, so nothing waits."""
        self.call(self.arguments(0))
        return [flag for x in self.outputs for flag in x.verdicts()]

    def spell(self, arguments: Mapping[str, Any]) -> str:
        """Enough to write the call again."""

        def spelt(x: Any) -> str:
            if not isinstance(x, Tensor):
                return str(x)
            place = f"strides {x.stride()} at +{x.storage_offset() % GUARD}"
            return f"<{str(x.dtype).removeprefix('torch.')} {tuple(x.shape)} {place}>"

        given = (f"{name}={spelt(x)}" for name, x in arguments.items() if x is not None)
        return f"{self.name}({', '.join(given)})"
