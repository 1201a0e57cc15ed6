"""What to race for a cost model: every group first, then the problems that teach it most."""

import math
import random
from collections import Counter
from collections.abc import Sequence

import numpy as np

from quack_aot.core.cost import Array

from ..ops.problems import floor_us
from ..stages.prune import best_of, by_group, cover
from .crew import Entry
from .rounds import Plan, in_turns
from .session import Session
from .study import Study

OPTIONS, TRUSTED = 20, 6
"""In a race; of those, the model's own first. The others are first once prices are blurred."""
DRAWN = 2
"""So many problems are drawn for each that is raced."""
MIN_DRAWN, MAX_RACES = 300, 1500
COVERED = 3
"""A group with fewer races goes first."""
RACE_US, OPTION_CALLS = 40_000, 6
"""A race takes the host so long, and calls a slow option so often."""
WISH_PROBLEMS = 48
WISH_SHARE, STOCK_SHARE = 0.5, 4
"""Of the kernels that a table may have in a group: how many a round adds; how many may race."""
COMPILING_ROUNDS = 3
COMPILING_SHARE = 0.7
"""Of the search. A kernel that came later would race too seldom to be trusted."""


class SamplePlanner:
    def __init__(self, session: Session, studies: Sequence[Study]) -> None:
        self.session, self.studies = session, studies
        self.seeds = random.Random(session.job.seed)
        self.rng = np.random.default_rng(self.seeds.getrandbits(32))
        self.asked = {x.name: {race.problem for race in x.races()} for x in studies}

    def plan(self, count: int, share_spent: float) -> Plan:
        total, covering = sum(x.op.MAX_KERNELS for x in self.studies), []
        heats: list[list[Entry]] = []
        wishes: list[list[str]] = []
        for study in self.studies:
            op, asked, limit = study.op, self.asked[study.name], self.session.job.max_problems
            wanted = math.ceil(
                min(count, MAX_RACES * self.session.crew.lanes) * op.MAX_KERNELS / total
            )
            if limit:  # kernels that are still to be compiled must get their turn
                rounds = COMPILING_ROUNDS if self.session.stock.cubins else 1
                wanted = min(wanted, limit - len(asked), math.ceil(limit / rounds))
            if wanted <= 0:
                continue
            drawn = op.problems(max(MIN_DRAWN, DRAWN * wanted), self.seeds.getrandbits(48))
            groups = by_group(op, [x for x in drawn if x not in asked])
            raced, first, rest = Counter(map(op.group, asked)), [], []
            for group, problems in groups.items():
                if share_spent < COMPILING_SHARE:
                    wishes.append(self.wishes(study, problems[:WISH_PROBLEMS]))
                owed = max(0, COVERED - raced[group])
                quota = max(owed, math.ceil(wanted * len(problems) / len(drawn)))
                best = self.heats(study, problems[: DRAWN * quota])[:quota]
                first.append(best[:owed])
                rest.append(best[owed:])
            urgent = in_turns(first)
            chosen = (urgent + in_turns(rest))[: wanted if limit else max(wanted, len(urgent))]
            asked.update(problem for problem, _ in chosen)
            covering.append(chosen[: len(urgent)])
            heats.append(chosen[len(urgent) :])
        return Plan(in_turns(covering) + in_turns(heats), in_turns(wishes))

    def blurred(self, times: Array, doubt: Array) -> Array:
        return times * np.exp(doubt * self.rng.standard_normal(times.shape))

    def heats(self, study: Study, problems: list[str]) -> list[Entry]:
        """First those that are cheap to race, priced with doubt, or far from the floor."""
        session = self.session
        options, doubt = study.menu(
            [x for x in study.kernels_of(problems[0]) if session.is_ready(x)]
        )
        if not options:
            return []
        owners, times, scored = [x for x, _ in options], study.fitted.price(problems, options), []
        for problem, row, luck in zip(problems, times, self.blurred(times, doubt), strict=True):
            trusted = best_of(row, owners, TRUSTED)
            picks = list(dict.fromkeys(trusted + best_of(luck, owners, OPTIONS)))[:OPTIONS]
            if picks:
                least = row[picks[0]]
                at_stake = np.mean(doubt[picks] * (least / row[picks]) ** 4)
                room = math.log(max(1, least / floor_us(problem, session.gpu)))
                cost_us = RACE_US + OPTION_CALLS * row[picks].sum()
                score = at_stake * (1 + min(room, 1)) / math.sqrt(cost_us)
                # By chance, or a kind of problem that always scores less would never be raced.
                order = self.rng.exponential() / score**2
                scored.append((order, problem, [options[i][1] for i in picks]))
        return [(problem, picks) for _, problem, picks in sorted(scored)]

    def wishes(self, study: Study, problems: list[str]) -> list[str]:
        """Kernels that promise most beside those at hand, each followed by its twins."""
        session, op = self.session, study.op
        kernels = study.kernels_of(problems[0])
        ready, lacking = (
            sum(map(session.is_ready, kernels)),
            set(filter(session.may_compile, kernels)),
        )
        cap = op.MAX_KERNELS * op.GROUPS[op.group(problems[0])]
        if not lacking or ready >= STOCK_SHARE * cap:
            return []
        options, doubt = study.menu([x for x in kernels if x in lacking or session.is_ready(x)])
        times = self.blurred(study.fitted.price(problems, options), doubt / 2)
        best = dict.fromkeys(cover(times, [x for x, _ in options], math.ceil(2 * cap)))
        wanted = [x for x in best if x in lacking][: math.ceil(max(WISH_SHARE * cap, cap - ready))]
        return [name for x in wanted for name in (x, *op.twins(x))]
