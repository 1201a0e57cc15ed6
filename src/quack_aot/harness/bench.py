"""Our GEMM beside cuBLAS's, on the device."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from ..core.config import GemmConfig
from ..core.problem import GemmProblem
from ..ops.explain import dispatcher_for, explain
from ..ops.gemm import gemm
from .gemm import GemmTrial
from .timer import BASELINE, TUNING, Call, race

RIVAL_MARGIN = 1.5
"""For regret, every baked kernel runs that the model puts within this factor of its choice."""
RIVAL_OPTIONS = 2
FINALISTS = 3


class Conditions(NamedTuple):
    between: bool = False
    """A small PyTorch kernel follows each call, on both sides."""
    contended: bool = False
    """Another stream holds a quarter of the SMs."""
    dynamic_scheduler: bool = False
    regret: bool = False
    """Also find the fastest baked kernel."""


class Result(NamedTuple):
    problem: GemmProblem
    config: str
    right: bool
    cublas_us: float
    our_us: float
    best_config: str | None = None
    best_us: float | None = None

    @property
    def speedup(self) -> float:
        return self.cublas_us / self.our_us


def bench(problem: GemmProblem, conditions: Conditions) -> Result:
    trial, dynamic = GemmTrial(problem), conditions.dynamic_scheduler
    right = trial.is_right(None, dynamic_scheduler=dynamic)
    del trial.exact
    m, n, k, batch, _, layout = problem[:6]
    chosen = explain(m, n, k, batch=batch, dtype=trial.dtype, layout=layout)
    config = str(chosen.config)
    calls = {BASELINE: trial.baseline(), config: trial.ours(None, dynamic_scheduler=dynamic)}
    best = fastest_baked(trial, chosen.problem) if conditions.regret else None
    if best:
        calls.setdefault(best, trial.ours(best))
    if conditions.between:
        calls = {name: followed(call) for name, call in calls.items()}
    before = occupier() if conditions.contended else lambda: None
    times = race(calls, trial.estimate_us, before=before)
    return Result(
        problem, config, right, times[BASELINE], times[config], best, times.get(best or "")
    )


def fastest_baked(trial: GemmTrial, problem: GemmProblem) -> str:
    """Found in races of its own: the winner of a noisy race owes some of its time to luck."""
    ranking = dispatcher_for(None).ranking(problem, shortlist=0)
    rivals: dict[str, list[str]] = {}
    for choice, time_us in ranking:
        if time_us <= RIVAL_MARGIN * ranking[0][1]:
            rivals.setdefault(choice.kernel.name, []).append(str(choice.config))
    calls = {x: trial.ours(x) for options in rivals.values() for x in options[:RIVAL_OPTIONS]}
    heat = race(calls, trial.estimate_us, TUNING)
    final = race(
        {x: calls[x] for x in sorted(heat, key=heat.__getitem__)[:FINALISTS]}, trial.estimate_us
    )
    return min(final, key=final.__getitem__)


def followed(call: Call) -> Call:
    small = torch.zeros(4096, device="cuda")
    return lambda i: (call(i), small.add_(1))


@functools.cache
def occupier() -> Callable[[], None]:
    """Waits for the GPU, then starts a GEMM of a few long tiles on another stream."""
    config, stream, k = GemmConfig(cluster_m=2), torch.cuda.Stream(), 2**20
    (m, n), clusters = config.span, dispatcher_for(None).gpu.sms // 4 // 2
    a, b = (
        torch.zeros(x, k, dtype=torch.bfloat16, device="cuda").expand(clusters, x, k)
        for x in (m, n)
    )
    out = a.new_empty(clusters, m, n)

    def occupy() -> None:
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            gemm(a, b.mT, out, config=config)

    return occupy
