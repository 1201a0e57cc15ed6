"""Our GEMM beside cuBLAS's, on the device."""

import contextlib
import functools
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from ..core.archs import DEFAULT_ARCH
from ..core.config import GemmConfig
from ..core.problem import GemmProblem
from ..core.shapes import is_plain_gemm
from ..ops.explain import dispatcher_for, explain
from ..ops.gemm import gemm
from ..ops.invariance import batch_invariant, scopes
from .gemm import GemmTrial
from .lt_candidates import lt_candidates
from .timer import BASELINE, BENCHMARK, SUSTAINED, TUNING, Call, race, release_memory
from .trials import trial_of

COMPILED, CUBLASLT = "compiled", "cublaslt"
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
    invariant: bool = False
    compiled: bool = False
    """Also time `torch.compile`."""
    sustained: bool = False
    cublaslt: bool = False
    """Also time the fastest exact candidate of cuBLASLt's heuristic, if the GEMM is plain."""


class LtResult(NamedTuple):
    us: float | None = None
    """None if no candidate was exact."""
    rank: int | None = None
    """The winner's place in the heuristic's order, from 1."""
    exact: int | None = None
    offered: int | None = None


class Result(NamedTuple):
    problem: GemmProblem
    config: str
    right: bool
    cublas_us: float
    our_us: float
    best_config: str | None = None
    best_us: float | None = None
    compiled_us: float | None = None
    compiled_first_s: float | None = None
    lt: LtResult = LtResult()

    @property
    def speedup(self) -> float:
        return self.cublas_us / self.our_us


def bench(problem: GemmProblem, conditions: Conditions) -> Result:
    with batch_invariant() if conditions.invariant else contextlib.nullcontext():
        return run(trial_of(problem), conditions)


def run(trial: GemmTrial, conditions: Conditions) -> Result:
    m, n, k, batch, _, layout, _, epilogue, *_ = problem = trial.problem
    options: Any = {"dynamic_scheduler": conditions.dynamic_scheduler}
    right = trial.is_right(None, **options)
    candidates = lt_candidates(trial) if conditions.cublaslt and is_plain_gemm(problem) else None
    del trial.exact
    release_memory()
    # The layout may be read as another, or be repacked.
    kind: Any = {"dtype": trial.dtype, "layout": layout, "epilogue": epilogue}
    seen = explain(m, n, k, batch=batch, **kind, **problem.form_options).problem
    assert isinstance(seen, GemmProblem)
    seen = seen._replace(plain_store=seen.plain_store and problem.plain_store)
    config = str(dispatcher_for(None).choose(seen, invariant=conditions.invariant).config)
    baselines = {BASELINE: trial.baseline(), **trial.other_baselines()}
    calls = {**baselines, config: trial.ours(None, **options)}
    best = fastest_baked(trial, seen) if conditions.regret else None
    if best:
        calls.setdefault(best, trial.ours(best))
    lt, first_s = LtResult(), None
    if candidates:
        lt = LtResult(exact=len(candidates.exact), offered=candidates.offered)
        if candidates.exact:
            rank = fastest(candidates.exact, trial.estimate_us)
            lt, calls[CUBLASLT] = lt._replace(rank=int(rank)), candidates.exact[rank]
    if conditions.compiled:
        function, first_s = compile_now(trial.definition(), *trial.sets[0])
        calls[COMPILED] = lambda i: function(*trial.sets[i % len(trial.sets)])
    if conditions.between:
        calls = {name: followed(call) for name, call in calls.items()}
    before = occupier() if conditions.contended else lambda: None
    effort = SUSTAINED if conditions.sustained else BENCHMARK
    times = race(calls, trial.estimate_us, effort, before=before)
    pair = min(times[name] for name in baselines), times[config]
    best_us, lt = times.get(best or ""), lt._replace(us=times.get(CUBLASLT))
    return Result(problem, config, right, *pair, best, best_us, times.get(COMPILED), first_s, lt)


def compile_now(function: Callable[..., Any], *inputs: Any) -> tuple[Callable[..., Any], float]:
    """The function under max-autotune, and the seconds to its first result.

    The compiler's own graphs are off, as the timer captures every contestant in one.
    """
    torch.compiler.reset()
    torch.cuda.synchronize()
    start = time.perf_counter()
    compiled = torch.compile(function, mode="max-autotune-no-cudagraphs", dynamic=False)
    compiled(*inputs)
    torch.cuda.synchronize()
    return compiled, time.perf_counter() - start


def fastest_baked(trial: GemmTrial, problem: GemmProblem) -> str:
    ranking = dispatcher_for(None).ranking(problem, None, bool(scopes), shortlist=0)
    rivals: dict[str, list[str]] = {}
    for choice, time_us in ranking:
        if time_us <= RIVAL_MARGIN * ranking[0][1]:
            rivals.setdefault(choice.kernel.name, []).append(str(choice.config))
    calls = {x: trial.ours(x) for options in rivals.values() for x in options[:RIVAL_OPTIONS]}
    return fastest(calls, trial.estimate_us)


def fastest(calls: Mapping[str, Call], estimate_us: float) -> str:
    """Found in races of its own: the winner of a noisy race owes some of its time to luck."""
    heat = race(calls, estimate_us, TUNING)
    final = race({x: calls[x] for x in sorted(heat, key=heat.__getitem__)[:FINALISTS]}, estimate_us)
    return min(final, key=final.__getitem__)


def followed(call: Call) -> Call:
    small = torch.zeros(4096, device="cuda")
    return lambda i: (call(i), small.add_(1))


@functools.cache
def occupier() -> Callable[[], None]:
    """Waits for the GPU, then starts a GEMM of a few long tiles on another stream."""
    gpu, stream, k = dispatcher_for(None).gpu, torch.cuda.Stream(), 2**20
    is_hopper = gpu.arch == DEFAULT_ARCH
    config = GemmConfig(cluster_m=2) if is_hopper else GemmConfig(tile_n=128, tile_k=64, stages=3)
    (m, n), clusters = config.span, gpu.sms // 4 // config.cluster_m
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
