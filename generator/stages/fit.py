"""Fitting an op's cost model to races.

    log coefficient = log prior + shared weights . the kernel's features + the kernel's own term

The shared weights let a kernel that never ran learn from its neighbours. The own terms are held
near zero until a kernel's timings outweigh that. Each race has an offset, because the card's
clock drifts between races and only the order within one decides anything. What these estimates
still get wrong is left to `network`.
"""

from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares
from scipy.sparse import csr_array
from scipy.sparse.linalg import LinearOperator

from quack_aot.core.cost import Array
from quack_aot.core.errors import QuackError
from quack_aot.core.gpu import Gpu

from ..ops import Model, Op, op_of
from .folders import Folders
from .network import Rows, train
from .timings import Race, current, read_races

NOISE = 0.03
"""Of a log time. Residuals beyond it count linearly."""
SHARED_SPREAD, OWN_SPREAD, OFFSET_SPREAD = 0.3, 0.12, 0.04
"""How far each kind of term is expected to stray from zero."""
MAX_STEPS = 25


class Fitted(NamedTuple):
    """An op's kernels on one GPU, with a row of coefficients each."""

    op: Op
    gpu: Gpu
    rows: dict[str, int]
    coefficients: Array
    network: Rows

    def pack(self, options: Sequence[tuple[str, str]]) -> bytes:
        recipes = ((self.op.recipe(kernel, self.gpu.arch), option) for kernel, option in options)
        return b"".join(self.op.pack_option(*x, self.gpu) for x in recipes)

    def model(self, options: Sequence[tuple[str, str]]) -> Model:
        coefficients = self.coefficients[[self.rows[kernel] for kernel, _ in options]]
        return self.op.model(self.pack(options), coefficients, self.network)

    def price(self, problems: Sequence[str], options: Sequence[tuple[str, str]]) -> Array:
        """Microseconds of each (kernel, option), with a row a problem."""
        model = self.model(options)
        return np.array([model.time_us(self.op.pack_problem(problem)) for problem in problems])


def races_of(op: Op, races: Sequence[Race]) -> list[Race]:
    return [race for race in races if op_of(race.problem) is op]


def fit_gpu(folders: Folders, op: Op, gpu: Gpu) -> Fitted:
    """Fit to the card's own races, starting from the fit of the most measured card like it."""
    kernels = [x for x, pruned in folders.load("space").items() if not pruned and op_of(x) is op]
    if not kernels:
        raise QuackError(
            f"the space has no kernel of {next(iter(op.GROUPS))}: run `quack-aot space`"
        )
    cards = {x.slug: x for x in (*folders.gpus(), gpu)}
    races = {slug: races_of(op, read_races(folders.timings(x))) for slug, x in cards.items()}
    peers = [x for x in (gpu, *folders.gpus()) if x.arch == gpu.arch]
    teacher = max(peers, key=lambda x: sum(len(race.us) for race in races[x.slug]))
    start = None
    if teacher.slug != gpu.slug:
        start = fit(op, teacher, kernels, current(races[teacher.slug]))
    return fit(op, gpu, kernels, current(races[gpu.slug]), start)


def priors(op: Op, gpu: Gpu, kernels: Sequence[str]) -> tuple[Array, Array]:
    """Log coefficients and features, with a row a kernel."""
    rows = [op.prior(op.recipe(kernel, gpu.arch), gpu) for kernel in kernels]
    return np.log([x for x, _ in rows]), np.array([x for _, x in rows])


def fit(
    op: Op, gpu: Gpu, kernels: Sequence[str], races: Sequence[Race], start: Fitted | None = None
) -> Fitted:
    prior, features = priors(op, gpu, kernels)
    if start is not None:
        prior += np.log(start.coefficients) - priors(op, start.gpu, kernels)[0]
    places = {kernel: i for i, kernel in enumerate(kernels)}
    fitted = Fitted(op, gpu, places, np.exp(prior), start.network if start else [])
    if not (rows := observations(op, places, races)):
        return fitted

    options = [(x.kernel, x.option) for x in rows]
    problems = b"".join(op.pack_problem(x.problem) for x in rows)
    target, weights = np.log([x.us for x in rows]), np.array([x.weight for x in rows])
    estimate = fitted._replace(network=[])
    # A teacher's network stays right only if the estimates go on leaving out what it adds.
    known = np.log(
        fitted.model(options).time_us(problems) / estimate.model(options).time_us(problems)
    )
    regression = Regression(estimate, rows, problems, target - known, weights, features)
    estimate = estimate._replace(coefficients=np.exp(prior + regression.solve()))

    model, numbers = estimate.model(options), np.array([x.race for x in rows])
    if (inputs := model.features(problems)) is None:
        return estimate
    errors = target - np.log(model.time_us(problems))
    return estimate._replace(network=train(inputs, errors, weights, numbers, fitted.network))


class Observation(NamedTuple):
    race: int
    problem: str
    kernel: str
    option: str
    us: float
    weight: float


def observations(op: Op, kernels: Container[str], races: Sequence[Race]) -> list[Observation]:
    rows = []
    for index, race in enumerate(races):
        times = race.times()
        best = min(times.values(), default=0)
        for option, us in times.items():
            if (kernel := op.kernel_of(race.problem, option)) in kernels:
                weight = max(0.3, (best / us) ** 2)  # errors among the leaders cost most
                rows.append(Observation(index, race.problem, kernel, option, us, weight))
    return rows


class Regression:
    """The unknowns are the shared weights, the own terms and the offsets, each over its spread."""

    def __init__(
        self,
        start: Fitted,
        rows: list[Observation],
        problems: bytes,
        target: Array,
        weights: Array,
        features: Array,
    ) -> None:
        self.op, self.options = start.op, start.pack([(x.kernel, x.option) for x in rows])
        self.problems, self.target, self.weight = problems, target, weights / NOISE
        prior, places = np.log(start.coefficients), [start.rows[x.kernel] for x in rows]
        self.seen, self.kernel = np.unique(places, return_inverse=True)
        self.race = np.unique([x.race for x in rows], return_inverse=True)[1]
        self.prior, self.features = prior[self.seen], features
        self.by_kernel = csr_array((np.ones(len(rows)), (self.kernel, np.arange(len(rows)))))
        sizes = features.shape[1] * prior.shape[1], self.prior.size, self.race.max() + 1
        self.ends = np.cumsum(sizes)

    def terms(self, x: Array) -> tuple[Array, Array]:
        """Each kernel's correction, and each race's offset."""
        shared, own, offsets = np.split(x, self.ends[:2])
        correction = self.features @ (SHARED_SPREAD * shared.reshape(self.features.shape[1], -1))
        correction[self.seen] += OWN_SPREAD * own.reshape(self.prior.shape)
        return correction, OFFSET_SPREAD * offsets

    def log_times(self, correction: Array) -> Array:
        model = self.op.model(self.options, np.exp(self.prior + correction)[self.kernel], [])
        return np.log(model.time_us(self.problems))

    def residuals(self, x: Array) -> Array:
        correction, offsets = self.terms(x)
        errors = self.log_times(correction[self.seen]) + offsets[self.race] - self.target
        return np.concatenate([self.weight * errors, x])

    def jacobian(self, x: Array) -> LinearOperator:
        correction, step = self.terms(x)[0][self.seen], 1e-5
        base = self.log_times(correction)
        nudges = step * np.eye(correction.shape[1])
        slopes = np.array([self.log_times(correction + nudge) - base for nudge in nudges]).T / step

        def forward(v: Array) -> Array:
            change, offsets = self.terms(v.ravel())
            errors = np.einsum("ij,ij->i", slopes, change[self.seen][self.kernel])
            return np.concatenate([self.weight * (errors + offsets[self.race]), v.ravel()])

        def backward(v: Array) -> Array:
            errors, direct = np.split(v.ravel(), [len(base)])
            errors = self.weight * errors
            own = self.by_kernel @ (slopes * errors[:, None])
            shared = self.features[self.seen].T @ own
            offsets = np.bincount(self.race, errors)
            parts = SHARED_SPREAD * shared, OWN_SPREAD * own, OFFSET_SPREAD * offsets
            return direct + np.concatenate([part.ravel() for part in parts])

        return LinearOperator((len(base) + len(x), len(x)), forward, backward, dtype=np.float64)

    def solve(self) -> Array:
        result = least_squares(
            self.residuals,
            np.zeros(self.ends[-1]),
            self.jacobian,
            loss="soft_l1",
            max_nfev=MAX_STEPS,
            ftol=1e-3,
            tr_options={"maxiter": 200},
        )
        return self.terms(result.x)[0]
