"""How a trial's problem is cut into groups and gathered, if it is; and PyTorch's way to run it."""

import itertools
import random

import torch
from torch import Tensor

from ..core.problem import GemmProblem

SKEW = 0.5
"""The deviation of the log of a group's share. The largest of 128 is about 3 times the mean."""
CHOICES = 4
"""How often a gather takes each row, as a token goes to several experts."""
K_UNIT = 8
"""PyTorch cuts K only at multiples of 16 bytes."""


def uneven_offsets(total: int, groups: int, unit: int = 1) -> list[int]:
    """The same for the same sizes."""
    rng = random.Random(f"{total} {groups}")
    shares = list(itertools.accumulate(rng.lognormvariate(0, SKEW) for _ in range(groups)))
    places = [x / shares[-1] * total / unit for x in shares[:-1]]
    return [0, *(min(total, unit * round(x)) for x in places), total]


def on_gpu(values: list[int]) -> Tensor:
    return torch.empty(len(values), dtype=torch.int32, device="cuda").copy_(torch.tensor(values))


class Routing:
    def __init__(self, problem: GemmProblem) -> None:
        self.cut, batch = problem.group.cut, problem.batch
        self.options: dict[str, Tensor] = {}
        """For our ops."""
        if self.cut is None:
            return
        total = problem.m if self.cut == "m" else problem.k
        offsets = on_gpu(uneven_offsets(total, batch, K_UNIT if self.cut == "k" else 1))
        self.options[f"cu_seqlens_{self.cut}"], self.ends = offsets, offsets[1:]
        if problem.variant == "gather":
            order = random.Random(total).sample(range(total), total)
            self.options["A_idx"] = on_gpu([x // CHOICES for x in order])

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        """In PyTorch, for timing: fp16 groups run as bf16, as it would loop over them."""
        if self.cut is None:
            return a @ b
        if (index := self.options.get("A_idx")) is not None:
            a = a[index] if self.cut == "m" else a.mT[index].mT
        a, b = (x.view(torch.bfloat16) for x in (a, b))
        b = b if self.cut == "k" or b.dim() == 3 else b[None]
        return torch._grouped_mm(a, b, self.ends)
