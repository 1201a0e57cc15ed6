"""The ops on rows beside eager PyTorch, `torch.compile` and a plain copy, on the device."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch._functorch import config as functorch_config
from torch.nn import functional as F

from ..core.rows import RowProblem
from ..nn.linear_cross_entropy import chunked_linear_cross_entropy
from ..runtime.device import get_device
from . import edges
from .bench import COMPILED, compile_now
from .row_case import RowCase
from .row_trial import RowTrial
from .timer import BASELINE, race

OURS, COPY = "ours", "copy"
LOSS_SIZES = 16_384, 4096, 128_256
"""Tokens, hidden size and vocabulary."""
LOSS_ROUNDS = 5
LOSS_ERROR = 0.02
"""Of the norm of a result. Eager PyTorch rounds the logits' softmax and the loss to 16 bits."""


class RowResult(NamedTuple):
    config: str
    right: bool
    size_bytes: int
    our_us: float
    eager_us: float
    compiled_us: float | None
    copy_tbps: float

    @property
    def tbps(self) -> float:
        return self.size_bytes / self.our_us / 1e6


def bench_rows(problem: RowProblem, compiled: bool) -> RowResult:
    trial = RowTrial(problem)
    right = trial.is_right(None)
    del trial.expected
    calls = {OURS: trial.ours(None), BASELINE: trial.baseline(), COPY: trial.copy()}
    with functorch_config.patch(donated_buffer=False):  # each backward pass runs many times
        if compiled:
            first = trial.sets[0]
            calls[COMPILED] = trial.baseline(
                compile_now(RowCase.forward, first, *first.leaves())[0]
            )
        us = race(calls, trial.estimate_us)
    config = get_device(torch.cuda.current_device()).row_dispatcher.choose(problem)
    times = us[OURS], us[BASELINE], us.get(COMPILED)
    return RowResult(
        str(config), right, trial.size_bytes, *times, trial.copy_bytes / us[COPY] / 1e6
    )


class LossSide(NamedTuple):
    step_ms: float
    peak_bytes: int
    """Beyond the inputs. The gradients count."""
    right: bool


def eager_loss(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight), target)


def bench_linear_loss(
    compiled: bool, sizes: tuple[int, int, int] = LOSS_SIZES
) -> dict[str, LossSide]:
    """Forward and backward. The sides take turns, and are checked against eager PyTorch."""
    tokens, hidden, classes = sizes
    x, weight = (
        (scale * torch.randn(rows, hidden, device=edges.DEVICE)).bfloat16().requires_grad_()
        for rows, scale in ((tokens, 1), (classes, hidden**-0.5))
    )
    target = torch.randint(classes, (tokens,), device=edges.DEVICE)
    sides: dict[str, Callable[..., Tensor]] = {
        "eager": eager_loss,
        OURS: chunked_linear_cross_entropy,
    }
    if compiled:
        sides[COMPILED] = compile_now(eager_loss, x, weight, target)[0]

    def step(name: str) -> list[Tensor]:
        loss = sides[name](x, weight, target)
        return [loss.detach(), *torch.autograd.grad(loss, (x, weight))]

    def is_right(name: str) -> bool:
        pairs = zip(step(name), step("eager"), strict=True)
        return all((a.float() - b).norm() <= LOSS_ERROR * b.float().norm() for a, b in pairs)

    right, peaks = {name: is_right(name) for name in sides}, {}
    laps: dict[str, list[float]] = {name: [] for name in sides}
    for name in list(sides) * LOSS_ROUNDS:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before, start = torch.cuda.memory_allocated(), time.perf_counter()
        step(name)
        torch.cuda.synchronize()
        laps[name].append(1000 * (time.perf_counter() - start))
        peaks[name] = torch.cuda.max_memory_allocated() - before
    return {x: LossSide(statistics.median(laps[x]), peaks[x], right[x]) for x in sides}
