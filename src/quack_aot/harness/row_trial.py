"""A row problem's operands on the GPU, for the tuner and the benchmark."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.rows import RowConfig, RowProblem
from . import edges
from .gemm import MEMORY_SHARE, TORCH_DTYPES
from .row_case import RowCase
from .timer import BENCHMARK, Call, Effort, shared_track


class RowTrial:
    """A `timer.Trial`, of a `RowProblem.plain` or a `RowProblem.general`."""

    def __init__(self, problem: RowProblem, effort: Effort = BENCHMARK) -> None:
        self.problem, (kind, dtype, form) = problem, problem.group
        self.residual = form == "general" and kind.startswith("rmsnorm")
        wide = form == "general" and not self.residual
        self.dtype = torch.float32 if wide else TORCH_DTYPES[dtype]
        self.size_bytes = problem.rows * problem.n * (problem.read_bytes + problem.written_bytes)
        """What the op must read and write, without the weights."""
        self.estimate_us = 3 + self.size_bytes / 2.8e6
        self.calls = effort.calls(self.estimate_us)
        self.held: dict[int, Any] = {}

    @functools.cached_property
    def sets(self) -> list[RowCase]:
        def make(shape: Sequence[int], name: str) -> Tensor:
            return torch.randn(shape, dtype=self.dtype, device=edges.DEVICE)

        memory = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
        count = min(self.calls, math.ceil(MEMORY_SHARE * memory / self.size_bytes))
        kind, shape = self.problem.group.kind, self.problem[:2]
        return [RowCase.make(kind, shape, make, self.residual) for _ in range(count)]

    @functools.cached_property
    def expected(self) -> Sequence[Tensor]:
        return self.sets[0].expected()

    def is_right(self, option: str | None) -> bool:
        return self.sets[0].is_right(RowConfig.parse(option) if option else None, self.expected)

    def holding(self, calls: Sequence[Callable[[], Any]]) -> Call:
        """A result is kept, or every call would write to the same memory, and so to the L2."""

        def call(i: int) -> None:
            self.held.pop(i % len(calls), None)
            self.held[i % len(calls)] = calls[i % len(calls)]()

        return call

    def ours(self, option: str | None) -> Call:
        config = RowConfig.parse(option) if option else None
        return self.holding([functools.partial(x.launch, config) for x in self.sets])

    def baseline(self, forward: Callable[..., list[Tensor]] = RowCase.forward) -> Call:
        """Eager PyTorch, or a compiled `forward`."""
        calls: list[Callable[[], Any]] = []
        cases = self.sets  # made on this stream, on which they are checked
        torch.cuda.synchronize()
        with torch.cuda.stream(shared_track().stream):  # a backward pass runs on its forward's
            for case in cases:
                leaves = case.leaves()
                if case.dy is None:
                    calls.append(functools.partial(forward, case, *leaves))
                else:
                    calls.append(functools.partial(case.gradients, forward(case, *leaves), leaves))
        return self.holding(calls)

    def copy(self) -> Call:
        """A plain copy of x, which moves `copy_bytes`."""
        return self.holding([case.x.clone for case in self.sets])

    @property
    def copy_bytes(self) -> int:
        return 2 * self.sets[0].x.nbytes
