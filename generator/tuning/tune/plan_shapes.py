"""Planning for a user's shapes: those go first whose measurement may gain the workload most."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from quack_aot.dispatch.cost import Array

from ...spaces.ops import op_of
from ...spaces.ops.problems import floor_us, suitable
from ...spaces.ops.variants import original
from ..runner.timings import standings
from ..runner.worker_pool import Order
from ..stages.kernel_set import Candidates
from ..stages.measure import ANCHORS
from ..stages.prune import by_variant
from .rounds import RoundPlan, in_turns
from .session import Session
from .study import Study

CANDIDATES, MAX_REQUESTS = 24, 6
"""The new candidates in a measurement, and the most measurements of one shape in a round."""
SETTLED, MARGIN = 1.15, 1.3
"""Prices, with luck, over the leader's time. A shape is done when no candidate is under the first.
Until then its measurements are filled with those under the second."""
SPACE_SHARE, MIN_CANDIDATES = 0.1, 256
"""At most that share of a shape's candidates are measured, or this many."""
FLOOR_WEIGHT = 0.1
FIRST_GAIN = 1.0
"""Counts for a shape's first measurement. It is so high that of equal shares, each gets one before
any gets a second."""
PRICED_AT_ONCE = 128
WISHES = 32


class ShapesPlanner:
    def __init__(
        self,
        session: Session,
        studies: Sequence[Study],
        old: dict[str, str],
        shares: Mapping[str, float],
    ) -> None:
        """For each problem: what runs it today, and its share of the workload's time."""
        self.session, self.studies, self.old, self.shares = session, studies, old, shares
        self.asked = {
            problem: {
                x.candidate
                for measurement in session.store.by_problem[problem]
                for x in measurement.entries()
            }
            for problem in old
        }
        self.gains: dict[str, float] = {}
        """Each shape's expected gain from one more measurement. 0 if nothing is left to measure."""

    def worth(self, problem: str, turn: int = 0) -> float:
        """What the workload may gain from a shape's request of this number in the round."""
        gain = self.gains.get(problem, FIRST_GAIN)
        if not (turn or self.asked[problem]):
            return self.shares[problem] * (FIRST_GAIN + gain)
        return self.shares[problem] * min(FIRST_GAIN, gain) / (1 + turn)

    def plan(self, count: int, share_spent: float) -> RoundPlan:
        """A round prices a few times as many shapes as it can measure."""
        left = [x for x in self.old if x not in self.session.store.skipped]
        left.sort(key=self.worth, reverse=True)
        found = []
        for study in self.studies:
            own = [x for x in left[: 3 * count] if op_of(x) is study.op]
            for problems in by_variant(study.op, own).values():
                candidates, doubt = study.candidates(study.kernels_of(problems[0]))
                for i in range(0, len(problems), PRICED_AT_ONCE):
                    some = problems[i : i + PRICED_AT_ONCE]
                    times = study.fitted.price([original(x) for x in some], candidates)
                    pairs = zip(some, times, strict=True)
                    found += [(x, *self.rivals(x, candidates, row, doubt)) for x, row in pairs]

        found.sort(key=lambda x: self.worth(x[0]), reverse=True)
        requests = sorted(
            (
                (-self.worth(problem, turn), request)
                for problem, new, _ in found
                for turn, request in self.requests(problem, new)
            ),
            key=lambda pair: pair[0],
        )
        chosen = [request for _, request in requests[:count]]
        for problem, entered in chosen:
            self.asked[problem].update(entered)
        return RoundPlan(chosen, in_turns(wishes for _, _, wishes in found))

    def requests(self, problem: str, new: list[str]) -> list[tuple[int, Order]]:
        """One shape's requests, numbered. Each also times the old choice and the leaders so far."""
        leaders = list(standings(self.session.store.by_problem[problem][:]))[:ANCHORS]
        anchors = list(dict.fromkeys([self.old[problem], *leaders]))
        new = [x for x in new if x not in anchors]
        starts = range(0, len(new), CANDIDATES) if new or self.asked[problem] else [0]
        return [(i, (problem, anchors + new[i : i + CANDIDATES])) for i in starts]

    def rivals(
        self, problem: str, candidates: Candidates, times: Array, doubt: Array
    ) -> tuple[list[str], list[str]]:
        """The candidates to measure next, and the kernels to compile for more. Updates `gains`."""
        session, op, asked = self.session, op_of(problem), self.asked[problem]
        measured = standings(session.store.by_problem[problem][:])
        prices = {
            x: us for (_, x), us in zip(candidates, times.tolist(), strict=True) if us < math.inf
        }
        scales = [us / prices[x] for x, us in measured.items() if x in prices][:CANDIDATES]
        hopes = times * np.exp(-doubt) * (np.median(scales) if scales else 1)
        lead = min(measured.values(), default=prices.get(self.old[problem], times.min()))

        room = max(MIN_CANDIDATES, int(SPACE_SHARE * len(candidates))) - len(asked)
        room = min(room, CANDIDATES * min(MAX_REQUESTS, 1 + len(measured) // CANDIDATES))
        new, suits, best = [], suitable(problem), math.inf
        wishes: dict[str, None] = {}
        for i in hopes.argsort()[: np.count_nonzero(hopes < MARGIN * lead)] if room > 0 else ():
            if (candidate := candidates[i][1]) in asked or not suits(candidate):
                continue
            if session.is_ready(kernel := op.kernel_of(problem, candidate)):
                new.append(candidate)
            elif session.may_compile(kernel):
                wishes[kernel] = None
            else:
                continue
            best = min(best, hopes[i])
            # The share is kept for the best of the whole space, not for what is compiled so far.
            if len(new) == room or (asked and len(wishes) == WISHES):
                break
        if asked and best >= SETTLED * lead:
            new, wishes = [], {}
        far = math.log(max(1, lead / floor_us(problem, session.gpu)))
        gain = (math.log(max(1, lead / best)) + FLOOR_WEIGHT * far + 1e-3) / (
            1 + len(asked) / CANDIDATES
        )
        self.gains[problem] = gain if new or wishes else 0
        return new, list(wishes)[:WISHES]
