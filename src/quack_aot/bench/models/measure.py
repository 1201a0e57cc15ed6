"""Each side's time, memory and error, on one workload."""

import math
import statistics
import time
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.errors import QuackError
from ...runtime.device import get_device
from ...testing.dequantized import dequantized
from .processes import described
from .results import (
    MAX_ERROR,
    MAX_FP8_ERROR,
    MAX_ROUTED_ERROR,
    MAX_ROUTED_FP8_ERROR,
    SideResult,
    WorkloadResult,
)
from .sides import EAGER, OURS_FP8, OURS_INT4, sides_of, twin
from .steps import STEPS, Step, build_model
from .workloads import Workload

TURNS, TURN_S = 3, 0.4
"""A turn is long enough for the card to reach its power limit, as it does in a real job."""


class ReadySide(NamedTuple):
    step: Step
    first_step_s: float
    error: float


class Benchmark:
    """Making one runs each side's first step, which compiles. Calling it then times them."""

    def __init__(self, workload: Workload, compiles: bool, device: str = "cuda") -> None:
        self.workload, self.on_gpu = workload, device == "cuda"
        self.ready: dict[str, ReadySide] = {}
        self.failures: dict[str, str] = {}
        model = build_model(workload, torch.device(device))
        steps, results = STEPS[workload.job](workload, model), {}
        bytes_per_ms = 1e6 * get_device(0).gpu.memory_gbps if self.on_gpu else math.inf
        self.reading_ms = steps.read_bytes() / bytes_per_ms
        for name, make in sides_of(workload, model, compiles).items():
            try:
                start = self.now_s()
                step = steps.step_of(side := make())
                results[name] = step().float().cpu()
                seconds, expected = self.now_s() - start, results[EAGER]
                if name == OURS_INT4:  # rounding random weights to 4 bits would hide any fault
                    expected = steps.step_of(dequantized(side, twin(model)))().float().cpu()
            except Exception as error:
                if name == EAGER:
                    raise
                self.failures[name] = described(error)
            else:
                self.ready[name] = ReadySide(step, seconds, distance(results[name], expected))
            torch.cuda.empty_cache()  # other workloads share the card
        if self.ready[EAGER].error != 0:
            raise QuackError("the unpatched model's result is all zeros, or is not finite")

    def __call__(self) -> WorkloadResult:
        times_s = self.take_turns({name: x.step for name, x in self.ready.items()})
        is_routed = self.workload.model.has_experts
        max_error = MAX_ROUTED_ERROR if is_routed else MAX_ERROR
        max_fp8_error = MAX_ROUTED_FP8_ERROR if is_routed else MAX_FP8_ERROR
        sides = {
            name: SideResult(
                first_step_s=x.first_step_s,
                error=x.error,
                step_ms=1000 * times_s[name] / self.workload.new_tokens,
                added_bytes=self.added_bytes(x.step),
                max_error=max_fp8_error if name == OURS_FP8 else max_error,
            )
            for name, x in self.ready.items()
        }
        return WorkloadResult(sides, self.failures, self.reading_ms)

    def now_s(self) -> float:
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def take_turns(self, steps: Mapping[str, Step]) -> dict[str, float]:
        """Each side's median seconds a step. The order flips after each round."""
        order = list(steps)
        times: dict[str, list[float]] = {name: [] for name in order}
        for _ in range(TURNS):
            for name in order:
                count = max(1, int(TURN_S / self.mean_s(steps[name], 1)))
                times[name].append(self.mean_s(steps[name], count))
            order.reverse()
        return {name: statistics.median(x) for name, x in times.items()}

    def mean_s(self, step: Step, count: int) -> float:
        start = self.now_s()
        for _ in range(count):
            step()
        return (self.now_s() - start) / count

    def added_bytes(self, step: Step) -> int:
        if not self.on_gpu:
            return 0
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before


def distance(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).norm() / expected.norm())
