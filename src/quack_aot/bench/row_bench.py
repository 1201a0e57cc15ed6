"""The ops on rows beside eager PyTorch, `torch.compile` and a plain copy, on the device."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._functorch import config as functorch_config
from torch.nn import functional as F

from .. import chunked_linear_cross_entropy
from ..core.rows import RowProblem
from ..planning.rows.extreme import is_short
from ..runtime.device import get_device
from ..testing import tensors
from ..testing.row_operands import RowOperands
from ..testing.row_trial import RowTrial
from ..testing.timer import BASELINE, time_calls
from .gemm_bench import COMPILED, compile_now
from .report import Report

COLUMNS = "op rows n dtype config right bytes our_us eager_us compiled_us copy_tbps form"
OURS, COPY = "ours", "copy"
LOSS_SIZES = 16_384, 4096, 128_256
"""Tokens, hidden size and vocabulary."""
LOSS_ROUNDS = 5
LOSS_ERROR = 0.02
"""Of the norm of a result. Eager PyTorch rounds the logits' softmax and the loss to 16 bits."""


class RowResult(NamedTuple):
    problem: RowProblem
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

    def cells(self) -> dict[str, Any]:
        """By the names in `COLUMNS`."""
        known = self.problem._asdict() | self.problem.variant._asdict() | self._asdict()
        known |= {"op": self.problem.variant.kind, "bytes": self.size_bytes}
        return {name: known[name] for name in COLUMNS.split()}


def measure_rows(
    shapes: Sequence[tuple[str, RowProblem]],
    compiled: bool,
    report: Report,
    say: Callable[[str], None],
) -> Iterator[tuple[str, RowResult]]:
    """Each shape's regime and result, which also goes into the report."""
    for regime, x in report.measure(shapes, lambda problem: bench_rows(problem, compiled), say):
        report.add(x.problem, regime, x.cells(), {"eager PyTorch": x.eager_us})
        yield regime, x


def bench_rows(problem: RowProblem, compiled: bool) -> RowResult:
    trial = RowTrial(problem)
    right = trial.is_right(None)
    del trial.expected
    calls = {OURS: trial.ours(None), BASELINE: trial.baseline(), COPY: trial.copy()}
    with functorch_config.patch(donated_buffer=False):  # each backward pass runs many times
        if compiled:
            first = trial.sets[0]
            calls[COMPILED] = trial.baseline(
                compile_now(RowOperands.forward, first, *first.leaves())[0]
            )
        us = time_calls(calls, trial.estimate_us)
    config = get_device(torch.cuda.current_device()).dispatcher.choose(problem).config
    return RowResult(
        problem=problem,
        config="short" if is_short(problem) else str(config),
        right=right,
        size_bytes=trial.size_bytes,
        our_us=us[OURS],
        eager_us=us[BASELINE],
        compiled_us=us.get(COMPILED),
        copy_tbps=trial.copy_bytes / us[COPY] / 1e6,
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
        (scale * torch.randn(rows, hidden, device=tensors.DEVICE)).bfloat16().requires_grad_()
        for rows, scale in ((tokens, 1), (classes, hidden**-0.5))
    )
    target = torch.randint(classes, (tokens,), device=tensors.DEVICE)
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
    times_ms: dict[str, list[float]] = {name: [] for name in sides}
    for name in list(sides) * LOSS_ROUNDS:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before, start = torch.cuda.memory_allocated(), time.perf_counter()
        step(name)
        torch.cuda.synchronize()
        times_ms[name].append(1000 * (time.perf_counter() - start))
        peaks[name] = torch.cuda.max_memory_allocated() - before
    return {x: LossSide(statistics.median(times_ms[x]), peaks[x], right[x]) for x in sides}
