"""The one timer. Each thing that is timed is a CUDA graph of calls on different operands.

The L2 is emptied before each replay, and each call has operands of its own if memory allows. A
few sets would not do: one graph's evict-first loads can let other lines survive a rotation. The
graphs take turns, because a card under its power limit changes its clock.
"""

import functools
import math
import random
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

BASELINE = "baseline"
MAX_CALLS = 400
DRIFT_WINDOW = 7
MEMORY_SHARE = 1 / 8
"""Of the card's memory, for the sets of operands."""

Call = Callable[[int], object]
"""Runs once, on the operand set of this number, modulo their count."""

Samples = list[tuple[str, float]]
"""(name, microseconds a call) of each replay, in the order in which they ran."""


class Effort(NamedTuple):
    graph_us: float
    rounds: int

    def calls(self, estimate_us: float) -> int:
        return min(MAX_CALLS, math.ceil(self.graph_us / estimate_us))


TUNING = Effort(graph_us=200, rounds=3)
LONG = Effort(graph_us=1500, rounds=7)
"""Replays hold several launches of a large GEMM, which rank its kernels otherwise than one does."""
BENCHMARK = Effort(graph_us=3000, rounds=9)
SECOND = Effort(graph_us=1000, rounds=7)
SUSTAINED = Effort(graph_us=300_000, rounds=3)
"""Turns so long that each graph runs at the clock that its own power allows."""
SUSTAINED_TUNING = Effort(graph_us=70_000, rounds=2)
"""The same for many candidates. A fit averages out the noise."""


class Trial(Protocol):
    """One problem, with its operands on the GPU."""

    calls: int
    """How many sets of operands it makes, if memory allows. It may be set before the first call."""

    @property
    def estimate_us(self) -> float:
        """Roughly, to size the graphs."""

    def is_right(self, candidate: str | None) -> bool:
        """Whether the candidate, or with None the table's choice, gives the right result."""

    def ours(self, candidate: str | None) -> Call: ...

    def baseline(self) -> Call:
        """The same work in PyTorch."""


def set_count(calls: int, size_bytes: int) -> int:
    """How many sets of operands of this size to make."""
    memory = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    return min(calls, math.ceil(MEMORY_SHARE * memory / size_bytes))


def l2_bytes() -> int:
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size)


class GraphTimer:
    """The stream and the memory that all measurements share."""

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()
        self.ballast = torch.zeros(2 * l2_bytes() // 4, device="cuda")
        self.renew_pool()

    def renew_pool(self) -> None:
        """A pool keeps the most that its graphs ever held. `empty_cache` can free the old one."""
        self.pool = torch.cuda.graph_pool_handle()
        with torch.cuda.stream(self.stream):
            # A pool lives only as long as one of its graphs.
            self.keeper = self.capture(lambda _: self.ballast[:1].clone(), 1)

    def capture(self, call: Call, calls: int) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self.pool)  # `torch.cuda.graph` would collect garbage each time
        try:
            for i in range(calls):
                call(i)
        finally:  # a call that runs out of memory must not leave the stream capturing
            graph.capture_end()
        return graph

    def replay(self, graph: torch.cuda.CUDAGraph) -> Callable[[], float]:
        """Queue a replay. The result waits for it, and gives its microseconds."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self.ballast.sum()  # a read: a write would leave the L2 with lines to write back
        start.record(self.stream)
        graph.replay()
        end.record(self.stream)

        def wait() -> float:
            end.synchronize()
            return float(1000 * start.elapsed_time(end))

        return wait


@functools.cache
def shared_timer() -> GraphTimer:
    return GraphTimer()


def release_memory() -> None:
    """What the allocator has cached, and what past graphs held. A capture can free neither."""
    shared_timer().renew_pool()
    torch.cuda.empty_cache()


def time_calls(
    entries: Mapping[str, Call],
    estimate_us: float,
    effort: Effort = BENCHMARK,
    report: Callable[[str], None] = lambda name: None,
    before: Callable[[], None] = lambda: None,
) -> dict[str, float]:
    """The median microseconds a call of each entry.

    `report(name)` comes before each wait for an entry, and `before()` before each replay.
    """
    graph_timer, calls = shared_timer(), effort.calls(estimate_us)
    torch.cuda.synchronize()
    with torch.cuda.stream(graph_timer.stream):
        graphs = {}
        for name, call in entries.items():
            report(name)
            call(0)  # cuBLAS allocates on its first call, which a capture must not
            graphs[name] = graph_timer.capture(call, calls)
            graph_timer.replay(graphs[name])()
        order, queued = list(graphs), []
        has_many, shuffler = len(order) > DRIFT_WINDOW, random.Random(0)
        for _ in range(effort.rounds):
            for name in order:
                before()
                queued.append((name, graph_timer.replay(graphs[name])))
            order = shuffler.sample(order, len(order)) if has_many else order[::-1]
        samples = []
        for name, wait in queued:
            report(name)
            samples.append((name, wait() / calls))
    return medians(without_drift(samples) if has_many else on_one_clock(samples))


def medians(samples: Samples) -> dict[str, float]:
    times = defaultdict(list)
    for name, time_us in samples:
        times[name].append(time_us)
    return {name: statistics.median(x) for name, x in times.items()}


def on_one_clock(samples: Samples) -> Samples:
    """Scale each round to the pace of the median one, so that times are compared within a round.

    Otherwise, if the clock changes midway, one entry's median can come from before the change and
    another's from after it.
    """
    size = len(dict(samples))
    rounds = [samples[i : i + size] for i in range(0, len(samples), size)]
    paces = [statistics.geometric_mean(time_us for _, time_us in x) for x in rounds]
    usual = statistics.median(paces)
    paced = zip(rounds, paces, strict=True)
    return [(name, time_us * usual / pace) for x, pace in paced for name, time_us in x]


def without_drift(samples: Samples) -> Samples:
    """Divide each sample by how much slower than usual its neighbours in time were.

    With many entries, the clock changes within one round. The order differs from round to round,
    which tells a slow entry from a slow moment.
    """
    usual = dict(sorted(samples, key=lambda sample: -sample[1]))  # each one's fastest
    reach, corrected = DRIFT_WINDOW // 2, samples
    for _ in range(3):
        slowness = [time_us / usual[name] for name, time_us in samples]
        corrected = [
            (name, time_us / statistics.median(slowness[max(0, i - reach) : i + reach + 1]))
            for i, (name, time_us) in enumerate(samples)
        ]
        usual = medians(corrected)
    return corrected


def time_candidates(
    trial: Trial, candidates: Sequence[str], report: Callable[[Any], None], effort: Effort = TUNING
) -> dict[str, float | str]:
    """The time of the baseline and of each candidate, or "wrong" for one that fails its check."""
    trial.calls = effort.calls(trial.estimate_us)
    right = {BASELINE: trial.baseline()}
    for candidate in candidates:
        report(candidate)
        if trial.is_right(candidate):
            right[candidate] = trial.ours(candidate)
    times = time_calls(right, trial.estimate_us, effort, report)
    return {x: float(f"{times[x]:.4g}") if x in times else "wrong" for x in (BASELINE, *candidates)}


def time_twice(
    entries: Mapping[str, Call],
    estimate_us: float,
    report: Callable[[str], None] = lambda name: None,
) -> dict[str, list[float]]:
    """Time each entry twice in one measurement. The gap between its two times is the noise."""
    doubled = {f"{copy}{name}": call for copy in "12" for name, call in entries.items()}
    times = time_calls(doubled, estimate_us, SECOND, lambda entry: report(entry[1:]))
    return {name: [times[f"{copy}{name}"] for copy in "12"] for name in entries}
