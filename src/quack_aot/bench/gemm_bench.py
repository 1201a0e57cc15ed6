"""Our GEMM beside cuBLAS's, on the device."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .. import gemm
from ..core.archs import DEFAULT_ARCH
from ..core.config import GemmConfig
from ..core.problem import GemmProblem
from ..ops.explain import dispatcher_for, explain
from ..ops.invariance import batch_invariant, is_invariant
from ..runtime.collectives import without_collectives
from ..testing.gemm_trial import GemmTrial
from ..testing.tensors import TORCH_DTYPES
from ..testing.timer import BASELINE, BENCHMARK, SUSTAINED, TUNING, Call, release_memory, time_calls
from ..testing.trials import trial_of
from ..testing.w4_trial import W4Trial
from ..workloads.shapes import is_plain_gemm
from .conditions import Conditions
from .lt_candidates import lt_candidates
from .report import Report

COLUMNS = (
    "m n k batch dtype layout epilogue config right cublas_us our_us "
    "best_config best_us compiled_us compiled_first_s store grouped gather fp8 form"
)
LT_COLUMNS = "cublaslt_us cublaslt_rank cublaslt_exact cublaslt_offered"
COMPILED, CUBLASLT = "compiled", "cublaslt"
RIVAL_MARGIN = 1.5
"""For regret, every baked kernel runs that the model puts within this factor of its choice."""
RIVAL_CONFIGS = 2
FINALISTS = 3


class LtResult(NamedTuple):
    us: float | None = None
    """None if no candidate was exact."""
    rank: int | None = None
    """The winner's place in the heuristic's order, from 1."""
    exact: int | None = None
    offered: int | None = None


class GemmResult(NamedTuple):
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

    def cells(self, with_lt: bool) -> dict[str, Any]:
        """By the names in `COLUMNS`, and in `LT_COLUMNS` if they are wanted."""
        known = self.problem._asdict() | self._asdict() | self.problem.form_options
        known["store"] = "plain" if self.problem.plain_store else "general"
        is_named = self.problem.variant.always_gathers or self.problem.variant.has_4bit_weight
        known["form"] = self.problem.form if is_named else None
        lt = {f"cublaslt_{name}": x for name, x in self.lt._asdict().items() if with_lt}
        return {name: known[name] for name in COLUMNS.split()} | lt


def measure_gemms(
    shapes: Sequence[tuple[str, GemmProblem]],
    conditions: Conditions,
    report: Report,
    say: Callable[[str], None],
) -> Iterator[tuple[str, GemmResult]]:
    """Each shape's regime and result, which also goes into the report."""
    for regime, x in report.measure(shapes, lambda problem: bench(problem, conditions), say):
        rival = "cuBLAS" if is_plain_gemm(x.problem) else "eager PyTorch"
        rivals_us = {rival: x.cublas_us, "cuBLASLt": x.lt.us}
        report.add(x.problem, regime, x.cells(conditions.cublaslt), rivals_us)
        yield regime, x


def bench(problem: GemmProblem, conditions: Conditions) -> GemmResult:
    """The conditions alone choose the scheduler, in a distributed job too."""
    mode = batch_invariant() if conditions.invariant else contextlib.nullcontext()
    with mode, without_collectives():
        return run(trial_of(problem), conditions)


def as_dispatched(problem: GemmProblem) -> GemmProblem | None:
    """The layout may be read as another, or be repacked, but not by the kernels made to gather.

    None if a direct kernel runs it.
    """
    if problem.variant.always_gathers or problem.variant.has_4bit_weight:
        return problem
    found = explain(
        problem.m,
        problem.n,
        problem.k,
        batch=problem.batch,
        dtype=TORCH_DTYPES[problem.dtype],
        layout=problem.layout,
        epilogue=problem.epilogue,
        **problem.form_options,
    )
    if found.config is None:
        return None
    seen = found.problem
    assert isinstance(seen, GemmProblem)
    return seen._replace(plain_store=seen.plain_store and problem.plain_store)


def run(trial: GemmTrial | W4Trial, conditions: Conditions) -> GemmResult:
    problem = trial.problem
    options: Any = {"dynamic_scheduler": conditions.dynamic_scheduler}
    right = trial.is_right(None, **options)
    candidates = None
    if conditions.cublaslt and isinstance(trial, GemmTrial) and is_plain_gemm(problem):
        candidates = lt_candidates(trial)
    del trial.exact
    release_memory()
    seen = as_dispatched(problem)
    choice = seen and dispatcher_for(None).choose(seen, invariant=conditions.invariant)
    config = str(choice.config) if choice else "direct"
    baselines = {BASELINE: trial.baseline(), **trial.other_baselines()}
    calls = {**baselines, config: trial.ours(None, **options)}
    best = fastest_baked(trial, seen) if seen and conditions.regret else None
    if best:
        calls.setdefault(best, trial.ours(best))
    lt, first_s = LtResult(), None
    if candidates:
        lt = LtResult(exact=len(candidates.exact), offered=candidates.offered)
        if candidates.exact:
            rank = fastest(candidates.exact, trial.estimate_us)
            lt, calls[CUBLASLT] = lt._replace(rank=int(rank)), candidates.exact[rank]
    if conditions.compiled and isinstance(trial, GemmTrial):
        function, first_s = compile_now(trial.definition(), trial.sets[0])
        calls[COMPILED] = lambda i: function(trial.sets[i % len(trial.sets)])
    if conditions.between:
        calls = {name: followed(call) for name, call in calls.items()}
    before = occupier() if conditions.contended else lambda: None
    effort = SUSTAINED if conditions.sustained else BENCHMARK
    times = time_calls(calls, trial.estimate_us, effort, before=before)
    return GemmResult(
        problem=problem,
        config=config,
        right=right,
        cublas_us=min(times[name] for name in baselines),
        our_us=times[config],
        best_config=best,
        best_us=times.get(best or ""),
        compiled_us=times.get(COMPILED),
        compiled_first_s=first_s,
        lt=lt._replace(us=times.get(CUBLASLT)),
    )


def compile_now(function: Callable[..., Any], *inputs: Any) -> tuple[Callable[..., Any], float]:
    """The function under max-autotune, and the seconds to its first result.

    The compiler's own graphs are off, as the timer captures every entry in one.
    """
    torch.compiler.reset()
    torch.cuda.synchronize()
    start = time.perf_counter()
    compiled = torch.compile(function, mode="max-autotune-no-cudagraphs", dynamic=False)
    compiled(*inputs)
    torch.cuda.synchronize()
    return compiled, time.perf_counter() - start


def fastest_baked(trial: GemmTrial | W4Trial, problem: GemmProblem) -> str:
    ranking = dispatcher_for(None).ranking(problem, None, is_invariant(), shortlist=0)
    rivals: dict[str, list[str]] = {}
    _, least_us = ranking[0]
    for choice, time_us in ranking:
        if time_us <= RIVAL_MARGIN * least_us:
            rivals.setdefault(choice.kernel.name, []).append(str(choice.config))
    calls = {x: trial.ours(x) for configs in rivals.values() for x in configs[:RIVAL_CONFIGS]}
    return fastest(calls, trial.estimate_us)


def fastest(calls: Mapping[str, Call], estimate_us: float) -> str:
    """Chosen in measurements of its own, as the least of many noisy times is partly luck."""
    rough = time_calls(calls, estimate_us, TUNING)
    final = time_calls(
        {x: calls[x] for x in sorted(rough, key=rough.__getitem__)[:FINALISTS]}, estimate_us
    )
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
