"""The search: fit, prune and compile for the next round while the GPUs run this one."""

import itertools
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

from quack_aot.core.progress import console

from ..runner.gpu_work import TIME
from ..runner.timings import Measurement
from ..runner.worker_pool import Order
from .session import Session
from .study import Study

T = TypeVar("T")

FIRST_ROUND_S, MAX_ROUND_S, GROWTH = 12.0, 60.0, 1.4
"""Early rounds are short, as the model learns most from them."""
FIT_SHARE, MIN_FIT_S = 0.25, 1.0
"""A fit's share of a round. Past that many seconds, it ends when the GPUs run out of work."""


class RoundPlan(NamedTuple):
    requests: list[Order]
    wishes: list[str]
    """Kernels to compile, the most wanted first."""


class Planner(Protocol):
    studies: Sequence[Study]

    def plan(self, count: int, share_spent: float) -> RoundPlan:
        """About `count` new requests. A plan with no request and no wish ends the search."""


def in_turns(lists: Iterable[Sequence[T]]) -> list[T]:
    """Merged so that each has its share of any prefix, and every first item comes early."""
    placed = [(i / len(items), x) for items in lists for i, x in enumerate(items)]
    return [x for _, x in sorted(placed, key=lambda pair: pair[0])]


def refit(lessons: Mapping[Study, list[Measurement]], until: float) -> None:
    """Each op gets time by its measurements. The smallest goes first, and leaves what it spares."""
    left = sorted((x for x in lessons if lessons[x]), key=lambda x: len(lessons[x]))
    for i, study in enumerate(left):
        share, now = len(lessons[study]) / sum(len(lessons[x]) for x in left[i:]), time.monotonic()
        study.refit(lessons[study], now + share * (until - now))


def search(session: Session, planner: Planner, until: float) -> None:
    """Run rounds until a monotonic time. Requests that are queued by then stay queued."""
    pool, kernel_cache, start = session.pool, session.kernel_cache, time.monotonic()
    round_s, planning_s, seen = FIRST_ROUND_S, 0.0, 0
    for number in itertools.count(1):
        if (began := time.monotonic()) + planning_s >= until:
            pool.wait(until)
            return
        settled, session.activity = not pool.pending, f"round {number}: fitting"
        fit_s = min(FIT_SHARE * min(round_s, until - began), max(MIN_FIT_S, pool.pending_s))
        if seen != (seen := len(session.store.measurements)):
            refit(
                {x: x.measurements() for x in planner.studies},
                began + fit_s,
            )
        wanted = pool.measurements_in(min(round_s + 2 * planning_s, until - began + planning_s))
        session.activity, ready = f"round {number}: pruning", len(kernel_cache.kernels)
        plan = planner.plan(max(1, wanted - pool.pending), (began - start) / (until - start))
        requests, wishes = plan.requests, plan.wishes
        if settled and not requests and not wishes:
            return
        pool.submit(TIME, requests)
        planning_s, session.activity = time.monotonic() - began, f"round {number}: compiling"
        session.fetch(wishes, min(until, time.monotonic() + round_s))
        if requests or wishes:
            compiled = f"; {len(kernel_cache.kernels) - ready} kernels compiled" * bool(wishes)
            console.print(f"round {number}: {len(requests)} measurements planned{compiled}")
        session.activity = f"round {number}: measuring"
        pool.wait(until, pool.measurements_in(2 * planning_s) if requests or wishes else 0)
        round_s = min(MAX_ROUND_S, GROWTH * round_s)
