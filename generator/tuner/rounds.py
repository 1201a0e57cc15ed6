"""The search: fit, prune and compile for the next round while the GPUs run this one."""

import itertools
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

from quack_aot.core.progress import console

from ..stages.timings import Race
from .crew import Entry
from .heats import TIME
from .session import Session
from .study import Study

T = TypeVar("T")

FIRST_ROUND_S, MAX_ROUND_S, GROWTH = 12.0, 60.0, 1.4
"""Early rounds are short, as the model learns most from them."""
FIT_SHARE, MIN_FIT_S = 0.25, 1.0
"""Of a round; but past that many seconds, a fit takes no longer than the GPUs have work."""


class Plan(NamedTuple):
    heats: list[Entry]
    wishes: list[str]
    """Kernels to compile, the most wanted first."""


class Planner(Protocol):
    studies: Sequence[Study]

    def plan(self, count: int, share_spent: float) -> Plan:
        """About `count` heats that were not planned before. With none and no wish, it is done."""


def in_turns(lists: Iterable[Sequence[T]]) -> list[T]:
    """Merged so that each has its share of any prefix, and every first item comes early."""
    placed = [(i / len(items), x) for items in lists for i, x in enumerate(items)]
    return [x for _, x in sorted(placed, key=lambda pair: pair[0])]


def refit(lessons: Mapping[Study, list[Race]], until: float) -> None:
    """The smallest op goes first, and leaves the time that it does not need."""
    left = sorted(lessons, key=lambda x: x.op.MAX_KERNELS)
    for i, study in enumerate(left):
        share, now = (
            study.op.MAX_KERNELS / sum(x.op.MAX_KERNELS for x in left[i:]),
            time.monotonic(),
        )
        study.refit(lessons[study], now + share * (until - now))


def search(session: Session, planner: Planner, until: float) -> None:
    """Heats that are still queued at that time stay so."""
    crew, stock, start = session.crew, session.stock, time.monotonic()
    round_s, planning_s, seen = FIRST_ROUND_S, 0.0, 0
    for number in itertools.count(1):
        if (began := time.monotonic()) + planning_s >= until:
            crew.wait(until)
            return
        settled, session.activity = not crew.pending, f"round {number}: fitting"
        fit_s = min(FIT_SHARE * min(round_s, until - began), max(MIN_FIT_S, crew.pending_s))
        if seen != (seen := len(session.ledger.races)):
            refit(
                {x: x.races() for x in planner.studies},
                began + fit_s,
            )
        wanted = crew.races_in(min(round_s + 2 * planning_s, until - began + planning_s))
        session.activity, ready = f"round {number}: pruning", len(stock.kernels)
        heats, wishes = planner.plan(
            max(1, wanted - crew.pending), (began - start) / (until - start)
        )
        if settled and not heats and not wishes:
            return
        crew.submit(TIME, heats)
        planning_s, session.activity = time.monotonic() - began, f"round {number}: compiling"
        session.fetch(wishes, min(until, time.monotonic() + round_s))
        if heats or wishes:
            compiled = f"; {len(stock.kernels) - ready} kernels compiled" * bool(wishes)
            console.print(f"round {number}: {len(heats)} races planned{compiled}")
        session.activity = f"round {number}: measuring"
        crew.wait(until, crew.races_in(2 * planning_s) if heats or wishes else 0)
        round_s = min(MAX_ROUND_S, GROWTH * round_s)
