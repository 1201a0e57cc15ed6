"""Hunt: measure the baked kernels on the GEMMs where dispatch is the likeliest to do badly.

Each round draws problems from the whole space, and judges each by the nearest ones that were timed.
So a loss that one round finds draws the next to its neighbours.

Under sustained load it draws the large GEMMs of training instead, and times only a few leaders.
"""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from quack_aot.core.gpu import Gpu
from quack_aot.core.ops import parse_problem
from quack_aot.core.problem import LAYOUTS, GemmProblem
from quack_aot.core.progress import console
from quack_aot.dispatch.cost import Array
from quack_aot.dispatch.dispatcher import Dispatcher
from quack_aot.packs.pack import Pack
from quack_aot.workloads.shapes import is_plain_gemm

from ...spaces.ops.gemm_shapes import anywhere, in_training
from ...spaces.ops.problems import floor_us, suitable
from ..runner.gpu_work import SUSTAINED, GpuRequest
from ..runner.store import ResultsStore
from ..runner.timings import Measurement
from .prune import best_of

DRAWN, MEASURED = 600, 100
"""The problems of a round."""
NEIGHBOURS = 5
OCTAVE_DOUBT = 0.03
"""The loss that it fears for each factor of 2 between a problem and the nearest that was timed."""
OTHER_LAYOUT = 2.0
"""It counts as so many factors of 2."""
SLOW_US = 100
"""A problem of this time takes twice as long to measure as the shortest."""
LOSING = 0.95
"""Of cuBLAS's speed."""


class Field(NamedTuple):
    """A measurement's candidates."""

    size: int
    trusted: int
    """So many are the model's first."""
    blur: float
    """The rest lead, one for each kernel, once the log of each time has this much noise."""


WIDE_FIELD, CLOSE_FIELD = Field(20, 4, 0.15), Field(6, 1, 0.015)
"""The second is for sustained load, where a candidate takes 0.2 s."""


def place_of(x: GemmProblem) -> list[float]:
    layout = [OTHER_LAYOUT / math.sqrt(2) * (x.layout == y) for y in LAYOUTS]
    return [*map(math.log2, (x.m, x.n, x.k, x.batch)), *layout]


class Hunt:
    def __init__(self, store: ResultsStore, pack: Pack, gpu: Gpu, seed: int, effort: str) -> None:
        self.store, self.pack, self.effort = store, pack, effort
        self.is_sustained = effort == SUSTAINED
        self.dispatcher = Dispatcher(pack, gpu)
        self.draws, self.blurs = np.random.default_rng(seed).spawn(2)
        """Apart, so that a seed draws the same problems whatever kernels the table has."""
        self.places: list[list[float]] = []
        self.losses: list[float] = []
        """For each timed problem, in logs: dispatch's loss to cuBLAS, plus that to the best."""
        self.speeds: dict[str, float] = {}
        """Of dispatch's choice over cuBLAS's, on the problems of this hunt."""
        self._learned = 0

    def learn(self) -> None:
        """From the measurements that the store has gained."""
        for i, x in enumerate(self.store.measurements[self._learned :], self._learned):
            problem = parse_problem(x.problem)
            if isinstance(problem, GemmProblem) and is_plain_gemm(problem) and x.times():
                self.note(problem, x, is_new=i >= self.store.earlier)
        self._learned = len(self.store.measurements)

    def note(self, problem: GemmProblem, measurement: Measurement, is_new: bool) -> None:
        best = min((times := measurement.times()).values())
        ours = times.get(str(self.dispatcher.choose(problem).config), best)
        speed = (measurement.baseline_us or ours) / ours
        self.places.append(place_of(problem))
        self.losses.append(max(0, -math.log(speed)) + math.log(ours / best))
        if is_new:
            self.speeds[measurement.problem] = speed

    def worst(self, problems: Sequence[GemmProblem]) -> Iterator[GemmProblem]:
        """A round's problems. Each counts as a timed one for the next, which spreads them out.

        Of two that it fears alike, the one that is quicker to measure goes first.
        """
        places = np.array([place_of(x) for x in problems])
        expected, gaps = np.zeros(len(places)), np.full(len(places), 1e3)
        known, losses = np.array(self.places, order="F"), np.array(self.losses)
        for i, place in enumerate(places if self.places else ()):
            distances = distances_from(place, known)
            nearest = distances.argpartition(min(NEIGHBOURS, len(known) - 1))[:NEIGHBOURS]
            weights = 1 / (0.25 + distances[nearest] ** 2)
            expected[i], gaps[i] = np.average(losses[nearest], weights=weights), distances.min()
        costs = np.array([1 + floor_us(str(x), self.dispatcher.gpu) / SLOW_US for x in problems])
        for _ in range(min(MEASURED, len(problems))):
            feared = expected * np.minimum(1, gaps) + OCTAVE_DOUBT * gaps
            i = int((feared / np.sqrt(costs)).argmax())
            gaps = np.minimum(gaps, distances_from(places[i], places))
            yield problems[i]

    def request(self, problem: GemmProblem) -> GpuRequest:
        name = str(problem)
        suits, ranking = suitable(name), self.dispatcher.ranking(problem, shortlist=0)
        ranked = [(x, us) for x, us in ranking if suits(str(x.config))]
        owners, times = [x.kernel.name for x, _ in ranked], np.array([us for _, us in ranked])
        most, trusted, blur = CLOSE_FIELD if self.is_sustained else WIDE_FIELD
        blurred = times * self.blurs.lognormal(0, blur, len(times))
        picks = best_of(times, owners, trusted) + best_of(blurred, owners, most, per_kernel=1)
        choices = [self.dispatcher.choose(problem), *(ranked[i][0] for i in picks)]
        candidates = list(dict.fromkeys(str(x.config) for x in choices))[:most]
        entered = self.store.sound(name, candidates)
        return GpuRequest(self.pack.folder, name, entered, effort=self.effort)

    def next_round(self) -> Iterable[GemmProblem]:
        seed = int(self.draws.integers(2**48))
        if self.is_sustained:  # short measurements say little of where it loses
            return map(GemmProblem.parse, in_training(MEASURED, seed))
        new = (x for x in anywhere(DRAWN, seed) if not self.store.by_problem.get(x))
        return self.worst([GemmProblem.parse(x) for x in new])

    def requests(self, until: float) -> Iterator[GpuRequest]:
        """Until a monotonic time. Each must have been run before the next is asked for."""
        self.learn()
        while time.monotonic() < until:
            yield from (self.request(x) for x in self.next_round() if time.monotonic() < until)
            self.learn()
            console.print(
                f"of {len(self.speeds)} problems, {len(self.losers())} run under {LOSING} of "
                "cuBLAS's speed"
            )

    def losers(self) -> list[str]:
        """Of this hunt's problems, from the worst."""
        return sorted(
            (x for x in self.speeds if self.speeds[x] < LOSING), key=self.speeds.__getitem__
        )


def distances_from(place: Array, others: Array) -> Array:
    return np.sqrt(sum((column - x) ** 2 for column, x in zip(others.T, place, strict=True)))
