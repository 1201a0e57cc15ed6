"""Fitting an op's cost model to races.

    log coefficient = log prior + shared weights . the kernel's features + the kernel's own term

The shared weights let a kernel that never ran learn from its neighbours. The own terms are held
near zero until a kernel's timings outweigh that. Each race has an offset, because the card's
clock drifts between races and only the order within one decides anything.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares
from scipy.sparse import csr_array
from scipy.sparse.linalg import LinearOperator

from quack_aot.core.cost import Array
from quack_aot.core.gpu import Gpu

from ..ops import Op
from .folders import Folders
from .timings import Race, current, read_races

NOISE = 0.03
"""Of a log time. Residuals beyond it count linearly."""
SHARED_SPREAD, OWN_SPREAD, OFFSET_SPREAD = 0.3, 0.12, 0.04
"""How far each kind of term is expected to stray from zero."""
MAX_STEPS = 25


class Fitted(NamedTuple):
    """An op's kernels on one GPU, with a column of coefficients each."""

    op: Op
    gpu: Gpu
    columns: dict[str, int]
    coefficients: Array

    def price(self, problems: Sequence[str], options: Sequence[tuple[str, str]]) -> Array:
        """Microseconds of each (kernel, option), with a row a problem."""
        recipes = [(self.op.recipe(kernel, self.gpu.arch), option) for kernel, option in options]
        pricer = self.op.pricer(self.gpu, recipes)
        table = self.coefficients[:, [self.columns[kernel] for kernel, _ in options]]
        return np.array([pricer([problem])(table) for problem in problems])


def fit_gpu(folders: Folders, op: Op, gpu: Gpu, kernels: Sequence[str]) -> Fitted:
    """Fit to the card's own races, starting from the fit of the most measured card like it."""
    races = {x.slug: read_races(folders.timings(x)) for x in (*folders.gpus(), gpu)}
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
    columns = {kernel: i for i, kernel in enumerate(kernels)}
    prior, features = priors(op, gpu, kernels)
    if start is not None:
        prior += np.log(start.coefficients.T) - priors(op, start.gpu, kernels)[0]
    if rows := observations(op, columns, races):
        prior += Regression(op, gpu, rows, prior, features).solve()
    return Fitted(op, gpu, columns, np.exp(prior.T))


class Observation(NamedTuple):
    race: int
    problem: str
    kernel: str
    column: int
    option: str
    us: float
    weight: float


def observations(op: Op, columns: dict[str, int], races: Sequence[Race]) -> list[Observation]:
    rows = []
    for index, race in enumerate(races):
        times = race.times()
        best = min(times.values(), default=0)
        for option, us in times.items():
            if (kernel := op.kernel_of(race.problem, option)) in columns:
                weight = max(0.3, (best / us) ** 2)  # errors among the leaders cost most
                rows.append(
                    Observation(index, race.problem, kernel, columns[kernel], option, us, weight)
                )
    return rows


class Regression:
    """The unknowns are the shared weights, the own terms and the offsets, each over its spread."""

    def __init__(
        self, op: Op, gpu: Gpu, rows: list[Observation], prior: Array, features: Array
    ) -> None:
        options = [(op.recipe(x.kernel, gpu.arch), x.option) for x in rows]
        self.price = op.pricer(gpu, options)([x.problem for x in rows])
        self.target = np.log([x.us for x in rows])
        self.weight = np.array([x.weight for x in rows]) / NOISE
        self.seen, self.kernel = np.unique([x.column for x in rows], return_inverse=True)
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
        return np.log(self.price(np.exp(self.prior + correction)[self.kernel].T))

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
