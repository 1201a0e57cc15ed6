"""The one timer. Each contestant is a CUDA graph of calls on different operands.

The L2 is emptied before each replay, and each call has operands of its own if memory allows. A
few sets would not do: a contestant's evict-first loads can let other lines survive a rotation. The
contestants take turns, because a card under its power limit changes its clock.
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

Call = Callable[[int], object]
"""Runs once, on the operand set of this number, modulo their count."""

Laps = list[tuple[str, float]]
"""(contestant, microseconds a call) of each replay, in the order in which they ran."""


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
"""Turns so long that each contestant runs at the clock that its own power allows."""


class Trial(Protocol):
    """One problem, with its operands on the GPU."""

    calls: int
    """How many sets of operands it makes, if memory allows. It may be set before the first call."""

    @property
    def estimate_us(self) -> float:
        """Roughly, to size the graphs."""

    def is_right(self, option: str | None) -> bool:
        """Whether the option, or with None the table's choice, gives the exact result."""

    def ours(self, option: str | None) -> Call: ...

    def baseline(self) -> Call:
        """The same work in PyTorch."""


def l2_bytes() -> int:
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size)


class Track:
    """The stream and the memory that all races share."""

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
def shared_track() -> Track:
    return Track()


def release_memory() -> None:
    """What the allocator has cached, and what past graphs held. A capture can free neither."""
    shared_track().renew_pool()
    torch.cuda.empty_cache()


def race(
    contestants: Mapping[str, Call],
    estimate_us: float,
    effort: Effort = BENCHMARK,
    report: Callable[[str], None] = lambda name: None,
    before: Callable[[], None] = lambda: None,
) -> dict[str, float]:
    """Each contestant's median microseconds a call.

    `report(name)` comes before each wait for a contestant, and `before()` before each replay.
    """
    track, calls = shared_track(), effort.calls(estimate_us)
    torch.cuda.synchronize()
    with torch.cuda.stream(track.stream):
        graphs = {}
        for name, call in contestants.items():
            report(name)
            call(0)  # cuBLAS allocates on its first call, which a capture must not
            graphs[name] = track.capture(call, calls)
            track.replay(graphs[name])()
        order, queued = list(graphs), []
        crowded, shuffler = len(order) > DRIFT_WINDOW, random.Random(0)
        for _ in range(effort.rounds):
            for name in order:
                before()
                queued.append((name, track.replay(graphs[name])))
            order = shuffler.sample(order, len(order)) if crowded else order[::-1]
        laps = []
        for name, wait in queued:
            report(name)
            laps.append((name, wait() / calls))
    return medians(without_drift(laps) if crowded else on_one_clock(laps))


def medians(laps: Laps) -> dict[str, float]:
    times = defaultdict(list)
    for name, time_us in laps:
        times[name].append(time_us)
    return {name: statistics.median(x) for name, x in times.items()}


def on_one_clock(laps: Laps) -> Laps:
    """Scale each round to the pace of the median one, so that only laps of one round are compared.

    Else, when the clock changes in mid-race, one side's median can fall before that and another's
    after.
    """
    size = len(dict(laps))
    rounds = [laps[i : i + size] for i in range(0, len(laps), size)]
    paces = [statistics.geometric_mean(time_us for _, time_us in x) for x in rounds]
    usual = statistics.median(paces)
    paced = zip(rounds, paces, strict=True)
    return [(name, time_us * usual / pace) for x, pace in paced for name, time_us in x]


def without_drift(laps: Laps) -> Laps:
    """Divide each lap by how much slower than usual its neighbours in time were.

    In a crowded race, the clock changes within one round. The order differs from round to round,
    which tells a slow contestant from a slow moment.
    """
    usual = dict(sorted(laps, key=lambda lap: -lap[1]))  # each one's fastest
    reach, corrected = DRIFT_WINDOW // 2, laps
    for _ in range(3):
        slowness = [time_us / usual[name] for name, time_us in laps]
        corrected = [
            (name, time_us / statistics.median(slowness[max(0, i - reach) : i + reach + 1]))
            for i, (name, time_us) in enumerate(laps)
        ]
        usual = medians(corrected)
    return corrected


def tuning_race(
    trial: Trial, options: Sequence[str], report: Callable[[Any], None], effort: Effort = TUNING
) -> dict[str, float | str]:
    """The time of the baseline and of each option, or "wrong" for one that fails its check."""
    trial.calls = effort.calls(trial.estimate_us)
    right = {BASELINE: trial.baseline()}
    for option in options:
        report(option)
        if trial.is_right(option):
            right[option] = trial.ours(option)
    times = race(right, trial.estimate_us, effort, report)
    return {x: float(f"{times[x]:.4g}") if x in times else "wrong" for x in (BASELINE, *options)}


def race_twice(
    contestants: Mapping[str, Call],
    estimate_us: float,
    report: Callable[[str], None] = lambda name: None,
) -> dict[str, list[float]]:
    """Each contestant runs as two, in one race. How far its two times differ is the noise."""
    entries = {f"{copy}{name}": call for copy in "12" for name, call in contestants.items()}
    times = race(entries, estimate_us, SECOND, lambda entry: report(entry[1:]))
    return {name: [times[f"{copy}{name}"] for copy in "12"] for name in contestants}
