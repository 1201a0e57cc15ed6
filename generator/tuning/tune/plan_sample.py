"""Planning for a cost model: every variant first, then the problems that teach it most."""

import math
import random
from collections import Counter
from collections.abc import Sequence

import numpy as np

from quack_aot.dispatch.cost import Array

from ...spaces.ops import TunableOp
from ...spaces.ops.problems import floor_us
from ..runner.worker_pool import Order
from ..stages.prune import best_of, by_variant, cover
from .rounds import RoundPlan, in_turns
from .session import Session
from .study import Study

CANDIDATES, TRUSTED = 20, 6
"""The candidates in a measurement, and how many of them are ranked without blurring."""
DRAWN = 2
"""So many problems are drawn for each that is measured."""
MIN_DRAWN, MAX_MEASUREMENTS = 300, 1500
COVERED = 3
"""A variant with fewer measurements than this goes first."""
MEASUREMENT_US, CANDIDATE_CALLS = 40_000, 6
"""A measurement takes the host so long, and calls a slow candidate so often."""
WISH_PROBLEMS = 48
WISH_SHARE, KERNEL_CACHE_SHARE = 0.5, 4
"""As multiples of a variant's cap: the kernels that a round compiles, and those kept at hand."""
COMPILING_ROUNDS = 3
COMPILING_SHARE = 0.7
"""The share of the search in which it compiles. A later kernel would be timed too seldom."""


def weight_of(op: TunableOp) -> float:
    """An op's part of the measurements grows with the choices in its table, but more slowly.

    A large op's model gains little from its last thousand, while a small op needs some hundreds
    before its network can learn at all.
    """
    return math.sqrt(max(1, op.MAX_KERNELS - len(op.VARIANTS)))


class SamplePlanner:
    def __init__(self, session: Session, studies: Sequence[Study]) -> None:
        self.session, self.studies = session, studies
        self.seeds = random.Random(session.job.seed)
        self.rng = np.random.default_rng(self.seeds.getrandbits(32))
        self.asked = {
            x.name: {measurement.problem for measurement in x.measurements()} for x in studies
        }

    def plan(self, count: int, share_spent: float) -> RoundPlan:
        total, covering = sum(weight_of(x.op) for x in self.studies), []
        requests: list[list[Order]] = []
        wishes: list[list[str]] = []
        for study in self.studies:
            op, asked, limit = study.op, self.asked[study.name], self.session.job.max_problems
            wanted = math.ceil(
                min(count, MAX_MEASUREMENTS * self.session.pool.workers) * weight_of(op) / total
            )
            if limit:  # kernels that are still to be compiled must get their turn
                rounds = COMPILING_ROUNDS if self.session.kernel_cache.cubins else 1
                wanted = min(wanted, limit - len(asked), math.ceil(limit / rounds))
            if wanted <= 0:
                continue
            drawn = op.problems(max(MIN_DRAWN, DRAWN * wanted), self.seeds.getrandbits(48))
            variants = by_variant(op, [x for x in drawn if x not in asked])
            measured, first, rest = Counter(map(op.variant, asked)), [], []
            for variant, problems in variants.items():
                if share_spent < COMPILING_SHARE:
                    wishes.append(self.wishes(study, problems[:WISH_PROBLEMS]))
                owed = max(0, COVERED - measured[variant])
                quota = max(owed, math.ceil(wanted * len(problems) / len(drawn)))
                best = self.requests(study, problems[: DRAWN * quota])[:quota]
                first.append(best[:owed])
                rest.append(best[owed:])
            urgent = in_turns(first)
            chosen = (urgent + in_turns(rest))[: wanted if limit else max(wanted, len(urgent))]
            asked.update(problem for problem, _ in chosen)
            covering.append(chosen[: len(urgent)])
            requests.append(chosen[len(urgent) :])
        return RoundPlan(in_turns(covering) + in_turns(requests), in_turns(wishes))

    def blurred(self, times: Array, doubt: Array) -> Array:
        return times * np.exp(doubt * self.rng.standard_normal(times.shape))

    def requests(self, study: Study, problems: list[str]) -> list[Order]:
        """One for each problem. The cheap, the uncertain and those far from the floor go first."""
        session = self.session
        candidates, doubt = study.candidates(
            [x for x in study.kernels_of(problems[0]) if session.is_ready(x)]
        )
        if not candidates:
            return []
        owners, times, scored = (
            [x for x, _ in candidates],
            study.fitted.price(problems, candidates),
            [],
        )
        for problem, row, luck in zip(problems, times, self.blurred(times, doubt), strict=True):
            trusted = best_of(row, owners, TRUSTED)
            picks = list(dict.fromkeys(trusted + best_of(luck, owners, CANDIDATES)))[:CANDIDATES]
            if picks:
                least = row[picks[0]]
                at_stake = np.mean(doubt[picks] * (least / row[picks]) ** 4)
                room = math.log(max(1, least / floor_us(problem, session.gpu)))
                cost_us = MEASUREMENT_US + CANDIDATE_CALLS * row[picks].sum()
                score = at_stake * (1 + min(room, 1)) / math.sqrt(cost_us)
                # By chance, or a kind of problem that always scores less would never be measured.
                order = self.rng.exponential() / score**2
                scored.append((order, problem, [candidates[i][1] for i in picks]))
        return [(problem, picks) for _, problem, picks in sorted(scored)]

    def wishes(self, study: Study, problems: list[str]) -> list[str]:
        """Kernels that promise most beside those at hand, each followed by its twins."""
        session, op = self.session, study.op
        kernels = study.kernels_of(problems[0])
        ready, lacking = (
            sum(map(session.is_ready, kernels)),
            set(filter(session.may_compile, kernels)),
        )
        cap = op.MAX_KERNELS * op.VARIANTS[op.variant(problems[0])]
        if not lacking or ready >= KERNEL_CACHE_SHARE * cap:
            return []
        candidates, doubt = study.candidates(
            [x for x in kernels if x in lacking or session.is_ready(x)]
        )
        times = self.blurred(study.fitted.price(problems, candidates), doubt / 2)
        best = dict.fromkeys(cover(times, [x for x, _ in candidates], math.ceil(2 * cap)))
        wanted = [x for x in best if x in lacking][: math.ceil(max(WISH_SHARE * cap, cap - ready))]
        return [name for x in wanted for name in (x, *op.twins(x))]
