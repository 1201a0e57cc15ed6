"""Fitting an op's cost model to races.

    log coefficient = log prior + shared weights . the kernel's features + the kernel's own term

The shared weights let a kernel that never ran learn from its neighbours. The own terms are held
near zero until a kernel's timings outweigh that. Each race has an offset, because the card's
clock drifts between races and only the order within one decides anything. What these estimates
still get wrong is left to `network`.
"""

import functools
import math
import time
from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from quack_aot.core.cost import Array
from quack_aot.core.errors import QuackError
from quack_aot.core.gpu import Gpu

from ..ops import Model, Op, op_of
from .folders import Folders
from .network import Rows, train
from .regression import Regression, spread_over
from .space import runs_on, why_pruned
from .timings import Race, latest_cubins, read_races

REGRESSION_SHARE = 0.5
"""Of a fit's time, if it is bounded and a network follows."""
REPLACED_WEIGHT = 0.5
"""Of a timing whose kernel has since raced as another cubin. Most changes leave its speed alone."""
LONG_WEIGHT = 12
"""Of a timing from a long race. They are few, and must outweigh short races that disagree."""


@functools.cache
def packer(op: Op, gpu: Gpu) -> Callable[[str, str], bytes]:
    return functools.cache(lambda kernel, x: op.pack_option(op.recipe(kernel, gpu.arch), x, gpu))


class Fitted(NamedTuple):
    """An op's kernels on one GPU, with a row of coefficients each."""

    op: Op
    gpu: Gpu
    rows: dict[str, int]
    coefficients: Array
    network: Rows
    shortlist: int = 0
    """If not 0, `price` runs the network only on so many options: those of least estimate."""

    def pack(self, options: Sequence[tuple[str, str]]) -> bytes:
        pack = packer(self.op, self.gpu)
        return b"".join([pack(*x) for x in options])

    def model(self, options: Sequence[tuple[str, str]]) -> Model:
        coefficients = self.coefficients[[self.rows[kernel] for kernel, _ in options]]
        return self.op.model(self.pack(options), coefficients, self.network)

    def price(self, problems: Sequence[str], options: Sequence[tuple[str, str]]) -> Array:
        """Microseconds of each (kernel, option), with a row a problem."""
        packed = [self.op.pack_problem(problem) for problem in problems]
        if not (self.network and 0 < self.shortlist < len(options)):
            return np.array(list(map(self.model(options).time_us, packed)))
        records = np.frombuffer(self.pack(options), np.uint8).reshape(len(options), -1)
        coefficients = self.coefficients[[self.rows[kernel] for kernel, _ in options]]
        times = np.array(list(map(self._replace(network=[]).model(options).time_us, packed)))
        for problem, row in zip(packed, times, strict=True):
            best = row.argpartition(self.shortlist)[: self.shortlist]
            if (best := best[row[best] < np.inf]).size:
                model = self.op.model(records[best].tobytes(), coefficients[best], self.network)
                corrected = model.time_us(problem)
                row *= np.quantile(corrected / row[best], 0.9)  # the rest must not seem to gain
                row[best] = corrected
        return times


def races_of(op: Op, races: Sequence[Race]) -> list[Race]:
    return [race for race in races if op_of(race.problem) is op]


def fit_gpu(folders: Folders, op: Op, gpu: Gpu) -> Fitted:
    """Fit to the card's own races, starting from the fit of the most measured card like it."""
    listed = [x for x, pruned in folders.load("space").items() if not pruned and op_of(x) is op]
    if not listed or any(why_pruned(op, x, gpu.arch) for x in listed):
        raise QuackError(
            f"the space is not that of {next(iter(op.GROUPS))} on {gpu.arch}: "
            f"run `quack-aot space --arch {gpu.arch}`"
        )
    kernels = [x for x in listed if runs_on(op, x, gpu)]
    cards = {x.slug: x for x in (*folders.gpus(), gpu)}
    races = {slug: races_of(op, read_races(folders.timings(x))) for slug, x in cards.items()}

    def standing(card: Gpu) -> tuple[bool, int]:
        """A card of another architecture teaches by the kernels that both have."""
        timed = [x.kernel for race in races[card.slug] for x in race.entries()]
        is_peer = card.arch == gpu.arch
        return is_peer and bool(timed), len(timed if is_peer else set(timed).intersection(kernels))

    teacher, start = max((gpu, *folders.gpus()), key=standing), None
    if teacher.slug != gpu.slug:
        taught = [x for x in kernels if runs_on(op, x, teacher)]
        lesson = fit(
            op, teacher, taught, races[teacher.slug], with_network=teacher.arch == gpu.arch
        )
        start = carry_over(lesson, gpu, kernels)
    return fit(op, gpu, kernels, races[gpu.slug], start)


def carry_over(lesson: Fitted, gpu: Gpu, kernels: Sequence[str]) -> Fitted:
    """Each kernel is as far from its prior on this card as it was on the other."""
    op, taught = lesson.op, tuple(lesson.rows)
    scales = np.exp(priors(op, gpu, taught)[0] - priors(op, lesson.gpu, taught)[0])
    rows = zip(taught, lesson.coefficients * scales, strict=True)
    known = {x: dict(zip(op.COEFFICIENTS, row, strict=True)) for x, row in rows}
    return extend(op, gpu, kernels, known, lesson.network)


@functools.lru_cache(maxsize=8)
def priors(op: Op, gpu: Gpu, kernels: tuple[str, ...]) -> tuple[Array, Array]:
    """Log coefficients and features, with a row a kernel."""
    rows = [op.prior(op.recipe(kernel, gpu.arch), gpu) for kernel in kernels]
    return np.log([x for x, _ in rows]), np.array([x for _, x in rows])


def extend(
    op: Op,
    gpu: Gpu,
    kernels: Sequence[str],
    known: Mapping[str, Mapping[str, float]],
    network: Rows,
) -> Fitted:
    """A table's model. Kernels that it lacks get what the shared weights make of its own."""
    prior, features = priors(op, gpu, tuple(kernels))
    places = [i for i, kernel in enumerate(kernels) if kernel in known]
    values = [[known[kernels[i]][name] for name in op.COEFFICIENTS] for i in places]
    own = np.log(values).reshape(-1, prior.shape[1]) - prior[places]
    corrections = spread_over(features, places, own)
    return Fitted(
        op, gpu, {x: i for i, x in enumerate(kernels)}, np.exp(prior + corrections), network
    )


def fit(
    op: Op,
    gpu: Gpu,
    kernels: Sequence[str],
    races: Sequence[Race],
    start: Fitted | None = None,
    freedom: float = 1.0,
    until: float = math.inf,
    with_network: bool = True,
) -> Fitted:
    """With a `freedom` below 1, it stays nearer its start. `until` is a monotonic time."""
    prior, features = priors(op, gpu, tuple(kernels))
    if start is not None:
        prior = prior + np.log(
            start.coefficients / np.exp(priors(op, start.gpu, tuple(kernels))[0])
        )
    places = {kernel: i for i, kernel in enumerate(kernels)}
    fitted = Fitted(op, gpu, places, np.exp(prior), start.network if start else [])
    rows = sorted(observations(op, places, races), key=lambda x: places[x.kernel])
    if not (rows := [x for x, us in zip(rows, predict(fitted, rows), strict=True) if us < np.inf]):
        return fitted

    options, problems = [(x.kernel, x.option) for x in rows], pack_problems(op, rows)
    target, weights = np.log([x.us for x in rows]), np.array([x.weight for x in rows])
    numbers, estimate = np.array([x.race for x in rows]), fitted._replace(network=[])
    # A teacher's network stays right only if the estimates go on leaving out what it adds.
    wanted = target - np.log(predict(fitted, rows) / predict(estimate, rows))
    seen, owners = np.unique([places[x.kernel] for x in rows], return_inverse=True)
    packed, features = estimate.pack(options), features[:, features[seen].any(axis=0)]

    def errors(correction: Array) -> Array:
        model = op.model(packed, np.exp(prior[seen] + correction)[owners], [])
        return np.log(model.time_us(problems)) - wanted

    regression = Regression(
        errors, features[seen], prior.shape[1], owners, numbers, weights, freedom
    )
    now = time.monotonic()
    shared, own = regression.solve(now + REGRESSION_SHARE * (until - now))
    correction = features @ shared
    correction[seen] += own
    estimate = estimate._replace(coefficients=np.exp(prior + correction))
    if not with_network:  # it learns one architecture's quirks
        return estimate

    model, by_race = estimate.model(options), numbers.argsort(kind="stable")
    left = (target - np.log(model.time_us(problems)))[by_race]
    lesson = model.features(problems)[by_race], left, weights[by_race], numbers[by_race]
    return estimate._replace(network=train(*lesson, fitted.network, until))


class Observation(NamedTuple):
    race: int
    problem: str
    kernel: str
    option: str
    us: float
    weight: float


def observations(op: Op, kernels: Container[str], races: Sequence[Race]) -> list[Observation]:
    rows, latest = [], latest_cubins(races)
    for index, race in enumerate(races):
        best = min(race.times().values(), default=0)
        for option, kernel, cubin, us in race.entries():
            if kernel in kernels and not isinstance(us, str):
                weight = max(0.3, (best / us) ** 2)  # errors among the leaders cost most
                weight *= 1 if cubin == latest[kernel] else REPLACED_WEIGHT
                weight *= LONG_WEIGHT if race.long else 1
                rows.append(Observation(index, race.problem, kernel, option, us, weight))
    return rows


def pack_problems(op: Op, rows: Sequence[Observation]) -> bytes:
    pack = functools.cache(op.pack_problem)
    return b"".join([pack(x.problem) for x in rows])


def predict(fitted: Fitted, rows: Sequence[Observation]) -> Array:
    """Microseconds, for each observation."""
    if not rows:
        return np.zeros(0)
    model = fitted.model([(x.kernel, x.option) for x in rows])
    return model.time_us(pack_problems(fitted.op, rows))
