"""A workload: its problems, how often each is called, and what a change of their times gains it."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

ELAPSED = "elapsed_ms"
"""A record counts it like a problem: the time from a process's first call on a GPU to its last."""


class Workload(NamedTuple):
    calls: Mapping[Any, int]
    """Of each problem, or of its name."""
    is_counted: bool = True
    """If not, its file has no counts, and each problem has 1."""
    elapsed_s: float = 0.0
    """How long the recorded run took, summed over its processes as the calls are. 0 if unknown."""
    is_recorded: bool = False
    """Its problems are those that dispatch saw. A CSV has only the sizes of calls."""

    def renamed(self, new_name: Callable[[Any], Hashable]) -> "Workload":
        """Problems that get one name add up."""
        calls: Counter[Hashable] = Counter()
        for problem, count in self.calls.items():
            calls[new_name(problem)] += count
        return self._replace(calls=calls)

    def total_s(self, times_us: Mapping[Any, float]) -> float:
        """Of all the calls of these problems."""
        return sum(self.calls[x] * us for x, us in times_us.items()) / 1e6

    def gain(self, before_s: float, after_s: float, recorded_s: float) -> str:
        """In words. `recorded_s` is what the same calls took in the recorded run."""
        saved_s = before_s - after_s
        words = f"{duration(abs(saved_s))} {'less' if saved_s >= 0 else 'more'}"
        words += f", or {abs(saved_s) / before_s:.1%} of their time"
        if self.elapsed_s < recorded_s:  # unknown, or the host ran far ahead of the GPU
            return words
        run_s = self.elapsed_s - recorded_s + before_s
        return f"{words} and {abs(saved_s) / run_s:.1%} of the whole run's {duration(run_s)}"


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:,.2f} s"
    return f"{1e3 * seconds:.2f} ms" if seconds >= 1e-3 else f"{1e6 * seconds:.1f} us"
