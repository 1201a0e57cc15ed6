"""One key's races: all configs and the table's choice, then the best against the old winner."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from quack_aot.core.errors import QuackError
from quack_aot.core.problem import GemmProblem

from ..pool import Failure
from ..tuner.stock import Stock
from . import tasks
from .errands import Ask, Journal
from .space import TABLE


@dataclass
class Contest:
    key: str
    problems: Sequence[GemmProblem]
    kernels: dict[str, list[str]] = field(default_factory=dict)
    """Those of each config that is still in."""
    table: Sequence[str] = ()
    left_out: dict[str, str] = field(default_factory=dict)
    scores: dict[str, float] = field(default_factory=dict)
    """From the first race, under the objective. Less is better."""
    old: str = TABLE
    second: dict[str, list[float]] = field(default_factory=dict)
    winner: str | None = None
    """None until the key is tuned."""

    def drop(self, option: str, why: str) -> None:
        del self.kernels[option]
        self.left_out[option] = why

    def drop_users(self, faults: Mapping[str, str]) -> None:
        for option, kernels in list(self.kernels.items()):
            if bad := [x for x in kernels if x in faults]:
                self.drop(option, f"{bad[0]}: {faults[bad[0]]}")

    @property
    def best(self) -> str:
        return min(self.scores, key=self.scores.__getitem__)


class Referee:
    """It asks the worker only for what the journal lacks. Cubins' hashes are part of that."""

    def __init__(self, ask: Ask, journal: Journal, stock: Stock, source: str) -> None:
        """`source` stands for the function's code and the objective."""
        self.ask, self.journal, self.stock, self.source = ask, journal, stock, source

    def edge_fault(self, kernel: str) -> str | None:
        what = "edges", self.stock.kernels[kernel].cubin_sha256
        if (verdict := self.journal.get(what)) is None:
            found = self.ask(tasks.check_edges, kernel)
            if isinstance(found, Failure):
                found = blame(found, [kernel])
            verdict = self.journal.put(what, found)
        return None if verdict == tasks.PASSED else verdict

    def entry(self, contest: Contest, option: str) -> object:
        if option == TABLE:
            return contest.table
        return option, [self.stock.kernels[x].short_hash for x in contest.kernels[option]]

    def race(self, task: object, contest: Contest, options: Sequence[str]) -> dict[str, Any] | None:
        """None if a config hung or faulted. It then runs on no other key: each costs a process."""
        entries = [self.entry(contest, x) for x in (TABLE, *options)]
        what = self.source, task is tasks.second_race, contest.key, contest.problems, entries
        if (results := self.journal.get(what)) is None:
            results = self.ask(task, contest.problems, options)
            if isinstance(results, Failure):
                fault = f"{blame(results, list(contest.kernels))}, on {contest.key}"
                self.journal.put((self.source, self.entry(contest, results.step)), fault)
                return None
            self.journal.put(what, results)
        return results

    def run(self, contest: Contest, old: str | None) -> None:
        """An old winner that is no longer a candidate gives way to the table's choice."""
        while True:
            for option in list(contest.kernels):
                if fault := self.journal.get((self.source, self.entry(contest, option))):
                    contest.drop(option, fault)
            if (first := self.race(tasks.first_race, contest, list(contest.kernels))) is None:
                continue
            contest.scores = {x: y for x, y in first.items() if not isinstance(y, str)}
            contest.old = old if old and old in contest.scores else TABLE
            pair = [contest.old, contest.best]
            second = {} if pair[0] == pair[1] else self.race(tasks.second_race, contest, pair)
            if second is not None:
                break
        for option in set(first) - set(contest.scores):
            contest.drop(option, first[option])
        contest.second, contest.winner = second, contest.old


def blame(failure: Failure, suspects: Sequence[str]) -> str:
    """The cause, if one of the suspects was running. A kill or a lack of memory is no fault."""
    if failure.step not in suspects or failure.killed or "OutOfMemoryError" in failure.reason:
        raise QuackError(failure.reason)
    return failure.reason
