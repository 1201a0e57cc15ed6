"""A case's random sizes, views and operands."""

import math
import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import edges
from ..views import View

GUARD = 256
"""The elements before and after each tensor."""
PLACES = (*[(1, 0)] * 7, (1, 1), (1, 8), (1, 3), (2, 0), (3, 5))
"""A view's step and offset."""


class Draw(random.Random):
    """Everything follows from the seed and the case's number, on one model of GPU."""

    def __new__(cls, *_: int) -> "Draw":
        """Python 3.10's `Random` would refuse a subclass's arguments."""
        return super().__new__(cls)

    def __init__(self, seed: int, number: int, largest: int) -> None:
        """No size exceeds `largest`."""
        super().__init__(f"{seed} {number}")
        self.largest = largest
        self.values = torch.default_generator
        if edges.DEVICE == "cuda":
            self.values = torch.cuda.default_generators[torch.cuda.current_device()]
        self.values.manual_seed(self.getrandbits(63))  # the harness's other operands use it too

    def chance(self, share: float) -> bool:
        return self.random() < share

    def size(self, most: int, least: int = 1) -> int:
        """Any, a multiple of 8, or next to a tile's edge. Small ones are likelier."""
        most = max(least, min(most, self.largest))
        size = round(least + (most - least) * self.random() ** 3)
        edge = 2 ** size.bit_length() // 2 + self.randint(-1, 1)
        return max(least, min(most, self.choice((size, edge, size + 7 & -8, size + 7 & -8))))

    def view(self, orders: str = "nnnnnntb") -> View:
        step, offset = self.choice(PLACES)
        return View(self.choice(orders), step, self.choice((1, 1, 16, 16, 24)), offset)

    def room(self, shape: Sequence[int], dtype: torch.dtype, view: View | None = None) -> Tensor:
        """A tensor of NaN, with NaN all around."""
        view = view or self.view()
        size = view.extent(shape) + 2 * GUARD
        buffer = torch.full((size,), math.nan, dtype=dtype, device=edges.DEVICE)
        return buffer.as_strided(shape, view.strides(shape), GUARD + view.offset)

    def integers(
        self, shape: Sequence[int], dtype: torch.dtype, view: View | None = None
    ) -> Tensor:
        """Small ones, so that sums of their products are exact."""
        return self.room(shape, dtype, view).random_(-2, 3)

    def placed(self, x: Tensor, view: View | None = None) -> Tensor:
        return self.room(x.shape, x.dtype, view).copy_(x)

    def scalar(self, value: float) -> float | Tensor:
        """As itself, or on the device."""
        return self.room((1,), torch.float32).fill_(value) if self.chance(0.3) else value

    def indices(self, values: list[int]) -> Tensor:
        dtype, step = self.choice((torch.int32, torch.int64)), self.choice((1, 1, 1, 2))
        spread = [x for x in values for _ in range(step)]
        return torch.tensor(spread, dtype=dtype, device=edges.DEVICE)[::step]

    def dtype(self, narrow: torch.dtype) -> torch.dtype:
        """That of a tensor which may also be fp32."""
        return torch.float32 if self.chance(0.25) else narrow


def spelt(arguments: dict[str, Any]) -> str:
    """Enough to write the call again."""

    def spell(x: Any) -> str:
        if not isinstance(x, Tensor):
            return str(x)
        place = f"strides {x.stride()} at +{x.storage_offset() % GUARD}"
        return f"<{str(x.dtype).removeprefix('torch.')} {tuple(x.shape)} {place}>"

    return ", ".join(f"{name}={spell(x)}" for name, x in arguments.items() if x is not None)
