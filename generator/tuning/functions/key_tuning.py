"""Tuning one key: all its configs are measured, and then the best against the old winner."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from quack_aot.core.errors import QuackError
from quack_aot.core.problem import GemmProblem

from ...toolchain.pool import Failure
from ..runner.intruders import GpuInUseError, met_intruder
from ..runner.kernel_cache import KernelCache
from ..runner.store import FunctionResults
from . import tasks
from .asking import Ask
from .space import TABLE


@dataclass
class KeyResults:
    key: str
    problems: Sequence[GemmProblem]
    kernels: dict[str, list[str]] = field(default_factory=dict)
    """The kernels of each config that has not been left out."""
    table: Sequence[str] = ()
    left_out: dict[str, str] = field(default_factory=dict)
    scores: dict[str, float] = field(default_factory=dict)
    """From the first measurement, under the objective. Less is better."""
    old: str = TABLE
    second: dict[str, list[float]] = field(default_factory=dict)
    winner: str | None = None
    """None until the key is tuned."""

    def drop(self, candidate: str, why: str) -> None:
        del self.kernels[candidate]
        self.left_out[candidate] = why

    def drop_users(self, faults: Mapping[str, str]) -> None:
        for candidate, kernels in list(self.kernels.items()):
            if bad := [x for x in kernels if x in faults]:
                self.drop(candidate, f"{bad[0]}: {faults[bad[0]]}")

    @property
    def best(self) -> str:
        return min(self.scores, key=self.scores.__getitem__)


class KeyTuner:
    """Tunes keys. It asks the worker only for results that the store lacks for these cubins."""

    def __init__(
        self, ask: Ask, store: FunctionResults, kernel_cache: KernelCache, source: str
    ) -> None:
        """`source` stands for the function's code and the objective."""
        self.ask, self.store, self.kernel_cache, self.source = ask, store, kernel_cache, source

    def edge_fault(self, kernel: str) -> str | None:
        what = "edges", self.kernel_cache.kernels[kernel].cubin_sha256
        if (verdict := self.store.get(what)) is None:
            found = self.ask(tasks.check_edges, kernel)
            if isinstance(found, Failure):
                found = blame(found, [kernel])
            verdict = self.store.put(what, found)
        return None if verdict == tasks.PASSED else verdict

    def entry(self, results: KeyResults, candidate: str) -> object:
        if candidate == TABLE:
            return results.table
        return candidate, [
            self.kernel_cache.kernels[x].short_hash for x in results.kernels[candidate]
        ]

    def measure(
        self, task: object, results: KeyResults, candidates: Sequence[str]
    ) -> dict[str, Any] | None:
        """None if a config hung or faulted. It then runs on no other key: each costs a process."""
        entries = [self.entry(results, x) for x in (TABLE, *candidates)]
        what = self.source, task is tasks.measure_second, results.key, results.problems, entries
        if (found := self.store.get(what)) is None:
            found = self.ask(tasks.alone, task, results.problems, candidates)
            if isinstance(found, Failure):
                if met_intruder(found):
                    raise GpuInUseError.stopping(found, self.store.recent.withdraw())
                fault = f"{blame(found, list(results.kernels))}, on {results.key}"
                self.store.put((self.source, self.entry(results, found.step)), fault)
                return None
            self.store.put(what, found)
        return found

    def run(self, results: KeyResults, old: str | None) -> None:
        """An old winner that is no longer a candidate gives way to the table's choice."""
        while True:
            for candidate in list(results.kernels):
                if fault := self.store.get((self.source, self.entry(results, candidate))):
                    results.drop(candidate, fault)
            if (first := self.measure(tasks.measure_first, results, list(results.kernels))) is None:
                continue
            results.scores = {x: y for x, y in first.items() if not isinstance(y, str)}
            results.old = old if old and old in results.scores else TABLE
            pair = [results.old, results.best]
            second = {} if pair[0] == pair[1] else self.measure(tasks.measure_second, results, pair)
            if second is not None:
                break
        for candidate in set(first) - set(results.scores):
            results.drop(candidate, first[candidate])
        results.second, results.winner = second, results.old


def blame(failure: Failure, suspects: Sequence[str]) -> str:
    """The cause, if one of the suspects was running. A kill or a lack of memory is no fault."""
    if not failure.is_fault_of(suspects):
        raise QuackError(failure.reason)
    return failure.reason
