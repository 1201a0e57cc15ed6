"""A case: operands, a few calls on them, and what each of those must leave in its outputs."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import edges
from ..edges import UNTOUCHED
from ..views import View
from .draws import GUARD

CALLS = 5
"""Of each case. They share its reference, and are checked at once, which is most of the time."""
ALLOCATING = CALLS - 1
"""The call that lets the op allocate its results."""


class Output:
    """One result of all of a case's calls. Each call's is NaN at first, between guard bands."""

    def __init__(
        self,
        name: str,
        expected: Tensor,
        dtype: torch.dtype,
        view: View,
        agrees: Callable[[Tensor, Tensor], Tensor],
    ) -> None:
        """`agrees(found, expected)` says which elements are right."""
        self.name, self.expected, self.agrees, shape = name, expected[None], agrees, expected.shape
        pitch = (view.extent(shape) // GUARD + 3) * GUARD
        self.place = (CALLS, *shape), (pitch, *view.strides(shape)), GUARD + view.offset
        self.buffer = torch.full((CALLS, pitch), UNTOUCHED, dtype=dtype, device=edges.DEVICE)
        self.all = self.buffer.as_strided(*self.place).fill_(math.nan)
        self.each = self.all.unbind()
        self.has_blanks = False
        """Some rows are in no group: left alone, or in a result that the op allocates, zeros."""

    def adopt(self, result: Tensor) -> None:
        """Put what the op has allocated with the others."""
        own = self.each[ALLOCATING]
        if (result.shape, result.dtype) != (own.shape, own.dtype):
            raise ValueError(f"{self.name} is {result.dtype} of shape {tuple(result.shape)}")
        own.copy_(result)
        if self.has_blanks:
            blank = self.expected[0].isnan()
            own.masked_fill_(blank, math.inf).masked_fill_(blank & (result == 0), math.nan)

    def verdicts(self) -> list[Tensor]:
        """For each call, whether it is right; and whether its guard bands are whole."""
        right = self.agrees(self.all, self.expected).reshape(CALLS, self.expected.numel())
        whole = self.buffer == UNTOUCHED
        whole.as_strided(*self.place).fill_(True)
        return [right.all(1), whole.all(1)]

    def complaints(self, turn: int, is_right: bool, is_whole: bool) -> Iterator[str]:
        if not is_right:
            wrong = ~self.agrees(self.all[turn, None], self.expected)[0]
            first = tuple(wrong.nonzero()[0].tolist())
            found, expected = self.each[turn][first].item(), self.expected[0][first].item()
            count = f"{int(wrong.sum())} of {wrong.numel()} elements"
            yield f"{self.name} is wrong in {count}; at {first} it is {found}, not {expected}"
        if not is_whole:
            yield f"the guard band of {self.name} was written"


class Case(NamedTuple):
    op: str
    """The heading under which it is counted."""
    call: Callable[[int], Sequence[Any]]
    """Makes one of the calls. It returns the results in the order of `outputs`."""
    spell: Callable[[int], str]
    outputs: list[Output]
