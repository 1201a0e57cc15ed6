"""Fitting an op's cost model to measurements.

    log coefficient = log prior + shared weights . the kernel's features + the kernel's own term

The shared weights let a kernel that never ran learn from its neighbours. The own terms are held
near zero until a kernel's timings outweigh that. Each measurement has an offset, because the
card's clock drifts and only the order within one decides anything. What these estimates still get
wrong is left to `network`.
"""

import functools
import math
import time
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from quack_aot.core.gpu import Gpu
from quack_aot.dispatch.cost import Array

from ...spaces.ops import Pricer, TunableOp
from ..runner.timings import Measurement, latest_cubins
from .network import Rows, TrainingSet, train
from .regression import Regression, spread_over

REGRESSION_SHARE = 0.5
"""Of a fit's time, if it is bounded and a network follows."""
REPLACED_WEIGHT = 0.5
"""Of a timing whose kernel has since run as another cubin. Most changes leave its speed alone."""
LONG_WEIGHT = 12
"""Of a timing from a long measurement. They are few, and must outweigh short ones that disagree."""
CHUNK = 4096
"""So many timings are priced at once, which keeps their records in the CPU's cache."""


@functools.cache
def packer(op: TunableOp, gpu: Gpu) -> Callable[[str, str], bytes]:
    return functools.cache(lambda kernel, x: op.pack_candidate(op.spec(kernel, gpu.arch), x, gpu))


class Fitted(NamedTuple):
    """An op's kernels on one GPU, with a row of coefficients each."""

    op: TunableOp
    gpu: Gpu
    rows: dict[str, int]
    coefficients: Array
    network: Rows
    shortlist: int = 0
    """If not 0, `price` runs the network on only so many candidates, of least estimate."""

    def pack(self, candidates: Sequence[tuple[str, str]]) -> bytes:
        pack = packer(self.op, self.gpu)
        return b"".join([pack(*x) for x in candidates])

    def model(self, candidates: Sequence[tuple[str, str]]) -> Pricer:
        coefficients = self.coefficients[[self.rows[kernel] for kernel, _ in candidates]]
        return self.op.model(self.pack(candidates), coefficients, self.network)

    def price(self, problems: Sequence[str], candidates: Sequence[tuple[str, str]]) -> Array:
        """Microseconds of each (kernel, candidate), with a row a problem."""
        packed = [pack_problem(self.op, problem) for problem in problems]
        if not (self.network and 0 < self.shortlist < len(candidates)):
            return np.array(list(map(self.model(candidates).time_us, packed)))
        records = np.frombuffer(self.pack(candidates), np.uint8).reshape(len(candidates), -1)
        coefficients = self.coefficients[[self.rows[kernel] for kernel, _ in candidates]]
        times = np.array(list(map(self._replace(network=[]).model(candidates).time_us, packed)))
        for problem, row in zip(packed, times, strict=True):
            best = row.argpartition(self.shortlist)[: self.shortlist]
            if (best := best[row[best] < np.inf]).size:
                model = self.op.model(records[best].tobytes(), coefficients[best], self.network)
                corrected = model.time_us(problem)
                row *= np.quantile(corrected / row[best], 0.9)  # the rest must not seem to gain
                row[best] = corrected
        return times


def carry_over(lesson: Fitted, gpu: Gpu, kernels: Sequence[str]) -> Fitted:
    """Each kernel is as far from its prior on this card as it was on the other."""
    op, taught = lesson.op, tuple(lesson.rows)
    scales = np.exp(priors(op, gpu, taught)[0] - priors(op, lesson.gpu, taught)[0])
    rows = zip(taught, lesson.coefficients * scales, strict=True)
    known = {x: dict(zip(op.COEFFICIENTS, row, strict=True)) for x, row in rows}
    return extend(op, gpu, kernels, known, lesson.network)


@functools.lru_cache(maxsize=8)
def priors(op: TunableOp, gpu: Gpu, kernels: tuple[str, ...]) -> tuple[Array, Array]:
    """Log coefficients and features, with a row a kernel."""
    rows = [op.prior(op.spec(kernel, gpu.arch), gpu) for kernel in kernels]
    return np.log([x for x, _ in rows]), np.array([x for _, x in rows])


def extend(
    op: TunableOp,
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
    op: TunableOp,
    gpu: Gpu,
    kernels: Sequence[str],
    measurements: Sequence[Measurement],
    start: Fitted | None = None,
    freedom: float = 1.0,
    until: float = math.inf,
) -> Fitted:
    """With a `freedom` below 1, it stays nearer its start. `until` is a monotonic time."""
    fitted, data = fit_coefficients(op, gpu, kernels, measurements, start, freedom, until)
    return fitted._replace(network=train(data, fitted.network, until)) if data else fitted


def fit_coefficients(
    op: TunableOp,
    gpu: Gpu,
    kernels: Sequence[str],
    measurements: Sequence[Measurement],
    start: Fitted | None = None,
    freedom: float = 1.0,
    until: float = math.inf,
) -> tuple[Fitted, TrainingSet | None]:
    """The model, still with the network of `start`, and what its network should learn."""
    prior, features = priors(op, gpu, tuple(kernels))
    if start is not None:
        prior = prior + np.log(start.coefficients) - priors(op, start.gpu, tuple(kernels))[0]
    places = {kernel: i for i, kernel in enumerate(kernels)}
    fitted = Fitted(op, gpu, places, np.exp(prior), start.network if start else [])
    rows = sorted(observations(op, places, measurements), key=lambda x: places[x.kernel])
    bare_us = predict(bare := fitted._replace(network=[]), rows)
    if not (rows := [x for x, us in zip(rows, bare_us, strict=True) if us < np.inf]):
        return fitted, None

    wanted = target = np.log([x.us for x in rows])
    if fitted.network:  # it stays right only if the estimates go on leaving out what it adds
        wanted = target - np.log(predict(fitted, rows) / bare_us[bare_us < np.inf])
    weights, numbers = np.array([x.weight for x in rows]), np.array([x.measurement for x in rows])
    seen, owners = np.unique([places[x.kernel] for x in rows], return_inverse=True)
    features = features[:, features[seen].any(axis=0)]
    chunks = [
        (bare.pack([(x.kernel, x.candidate) for x in some]), pack_problems(op, some), own)
        for some, own in (
            (rows[i : i + CHUNK], owners[i : i + CHUNK]) for i in range(0, len(rows), CHUNK)
        )
    ]

    def models(correction: Array) -> Iterator[tuple[Pricer, bytes]]:
        values = np.exp(prior[seen] + correction)
        return ((op.model(packed, values[own], []), problems) for packed, problems, own in chunks)

    def log_times(correction: Array) -> Array:
        return np.log(np.concatenate([model.time_us(x) for model, x in models(correction)]))

    regression = Regression(
        lambda correction: log_times(correction) - wanted,
        features[seen],
        prior.shape[1],
        owners,
        numbers,
        weights,
        freedom,
    )
    now = time.monotonic()
    shared, own_terms = regression.solve(now + REGRESSION_SHARE * (until - now))
    correction = features @ shared
    correction[seen] += own_terms

    order, left = numbers.argsort(kind="stable"), target - log_times(correction[seen])
    inputs = np.concatenate([model.features(x) for model, x in models(correction[seen])])
    data = TrainingSet(inputs[order], left[order], target[order], weights[order], numbers[order])
    return fitted._replace(coefficients=np.exp(prior + correction)), data


class Observation(NamedTuple):
    measurement: int
    problem: str
    kernel: str
    candidate: str
    us: float
    weight: float


def observations(
    op: TunableOp, kernels: Container[str], measurements: Sequence[Measurement]
) -> list[Observation]:
    rows, latest = [], latest_cubins(measurements)
    for index, measurement in enumerate(measurements):
        best = min(measurement.times().values(), default=0)
        for x in measurement.entries():
            if x.kernel in kernels and not isinstance(x.result, str):
                speed = best / x.result
                weight = max(0.3, speed * speed)  # errors among the leaders cost most
                weight *= 1 if x.cubin == latest[x.kernel] else REPLACED_WEIGHT
                weight *= LONG_WEIGHT if measurement.long else 1
                problem = measurement.problem
                rows.append(Observation(index, problem, x.kernel, x.candidate, x.result, weight))
    return rows


def pack_problems(op: TunableOp, rows: Sequence[Observation]) -> bytes:
    return b"".join([pack_problem(op, x.problem) for x in rows])


@functools.lru_cache(maxsize=2**16)
def pack_problem(op: TunableOp, problem: str) -> bytes:
    return op.pack_problem(problem)


def predict(fitted: Fitted, rows: Sequence[Observation]) -> Array:
    """Microseconds, for each observation."""
    times = [np.zeros(0)]
    for some in (rows[i : i + CHUNK] for i in range(0, len(rows), CHUNK)):
        model = fitted.model([(x.kernel, x.candidate) for x in some])
        times.append(model.time_us(pack_problems(fitted.op, some)))
    return np.concatenate(times)
