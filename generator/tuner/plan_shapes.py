"""What to race for a user's shapes: each once, those with most to gain first; then ever wider."""

import math
from collections.abc import Sequence

import numpy as np

from quack_aot.core.cost import Array

from ..ops import op_of
from ..ops.problems import floor_us, suitable
from ..ops.sampling import original
from ..stages.measure import ANCHORS
from ..stages.prune import by_group
from ..stages.select import Menu
from ..stages.timings import standings
from .crew import Entry
from .rounds import Plan, in_turns
from .session import Session
from .study import Study

OPTIONS, MAX_HEATS = 24, 6
"""New ones in a race; races of one shape in a round."""
SETTLED, MARGIN = 1.15, 1.3
"""Prices, with luck, over the leader's time. A shape is done when no option is under the first.
Until then its races are filled with those under the second."""
SPACE_SHARE, MIN_OPTIONS = 0.1, 256
"""A shape races at most that share of its options, or this many."""
FLOOR_WEIGHT = 0.1
PRICED_AT_ONCE = 128
WISHES = 32


class ShapesPlanner:
    def __init__(self, session: Session, studies: Sequence[Study], old: dict[str, str]) -> None:
        """`old` has each problem, with what runs it today."""
        self.session, self.studies, self.old = session, studies, old
        self.asked = {
            problem: {
                x.option for race in session.ledger.by_problem[problem] for x in race.entries()
            }
            for problem in old
        }
        self.gains: dict[str, float] = {}
        """For each race spent on it, when it was last looked at. 0 if nothing was left to race."""

    def plan(self, count: int, share_spent: float) -> Plan:
        """A round looks at a few times as many shapes as it can race."""
        left = [x for x in self.old if x not in self.session.ledger.skipped]
        left.sort(key=lambda x: (bool(self.asked[x]), -self.gains.get(x, math.inf)))
        found = []
        for study in self.studies:
            own = [x for x in left[: 3 * count] if op_of(x) is study.op]
            for problems in by_group(study.op, own).values():
                options, doubt = study.menu(study.kernels_of(problems[0]))
                for i in range(0, len(problems), PRICED_AT_ONCE):
                    some = problems[i : i + PRICED_AT_ONCE]
                    times = study.fitted.price([original(x) for x in some], options)
                    pairs = zip(some, times, strict=True)
                    found += [(x, *self.rivals(x, options, row, doubt)) for x, row in pairs]

        found.sort(key=lambda x: (bool(self.asked[x[0]]), -self.gains[x[0]]))
        heats = sorted(
            ((turn, heat) for problem, new, _ in found for turn, heat in self.heats(problem, new)),
            key=lambda pair: pair[0],
        )
        chosen = [heat for _, heat in heats[:count]]
        for problem, entered in chosen:
            self.asked[problem].update(entered)
        return Plan(chosen, in_turns(wishes for _, _, wishes in found))

    def heats(self, problem: str, new: list[str]) -> list[tuple[int, Entry]]:
        """The old choice runs in each, with the leaders so far."""
        leaders = list(standings(self.session.ledger.by_problem[problem][:]))[:ANCHORS]
        anchors = list(dict.fromkeys([self.old[problem], *leaders]))
        new = [x for x in new if x not in anchors]
        starts = range(0, len(new), OPTIONS) if new or self.asked[problem] else [0]
        return [(i, (problem, anchors + new[i : i + OPTIONS])) for i in starts]

    def rivals(
        self, problem: str, options: Menu, times: Array, doubt: Array
    ) -> tuple[list[str], list[str]]:
        """The options to race next, and the kernels to compile for more. Notes the gain."""
        session, op, asked = self.session, op_of(problem), self.asked[problem]
        measured = standings(session.ledger.by_problem[problem][:])
        prices = {
            x: us for (_, x), us in zip(options, times.tolist(), strict=True) if us < math.inf
        }
        scales = [us / prices[x] for x, us in measured.items() if x in prices][:OPTIONS]
        hopes = times * np.exp(-doubt) * (np.median(scales) if scales else 1)
        lead = min(measured.values(), default=prices.get(self.old[problem], times.min()))

        room = max(MIN_OPTIONS, int(SPACE_SHARE * len(options))) - len(asked)
        room = min(room, OPTIONS * min(MAX_HEATS, 1 + len(measured) // OPTIONS))
        new, suits, best = [], suitable(problem), math.inf
        wishes: dict[str, None] = {}
        for i in hopes.argsort()[: np.count_nonzero(hopes < MARGIN * lead)] if room > 0 else ():
            if (option := options[i][1]) in asked or not suits(option):
                continue
            if session.is_ready(kernel := op.kernel_of(problem, option)):
                new.append(option)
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
            1 + len(asked) / OPTIONS
        )
        self.gains[problem] = gain if new or wishes else 0
        return new, list(wishes)[:WISHES]
