"""Training the cost model's network on what its estimates got wrong.

Its loss has two parts: each timing's error, and how far the order of a measurement's leaders is
from the measured one. Dispatch uses only that order.

Training amplifies the smallest difference, and a BLAS adds in an order that depends on its build,
the CPU and the threads. So every operand of a matrix product is first rounded to a multiple of a
power of two, coarse enough for all the sums to be exact in float64. The rest is elementwise IEEE
arithmetic. One seed therefore gives the same weights on every machine.
"""

import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quack_aot.dispatch.cost import MAX_CORRECTION, NETWORK_WIDTH, Array

Rows = list[list[float]]
"""A network as a table holds it: each input's weights, then the bias, layer by layer."""

MIN_MEASUREMENTS = 500
"""With fewer, a new network would learn the noise."""
DEEP_MEASUREMENTS = 10_000
"""From so many, a new network has three hidden layers instead of two."""
EPOCHS, MAX_ROWS = 150, 30_000_000
"""A large training set gets fewer epochs, so that they pass over only so many rows in all."""
MEASUREMENTS_PER_STEP = 48
LEARNING_RATE, REFINING_RATE = 8e-3, 2e-3
WARM_UP = 0.3
"""The share of the steps over which the rate rises. It then falls to zero."""
WEIGHT_DECAY, MOMENTUM, SQUARES_MOMENTUM = 0.1, 0.9, 0.999
SMOOTHING = 0.01
"""Errors beyond it count linearly."""
SHARED_ERROR = 0.9
"""This much of a measurement's mean error is forgiven, as it does not change the order."""
ORDER_WEIGHT = 30
"""The order of a measurement counts as much as so many timings' errors."""
NEAR = 0.05
"""Of a log time. A candidate that is so far behind has about 1 / e of the leader's chance."""
VALUE_BITS, WEIGHT_BITS, SLOPE_BITS = 10, 15, 18
"""The bits after the binary point. The finest product has 33, which leaves 20 before it."""


class TrainingSet(NamedTuple):
    """It has a row for each timing, and those of one measurement are adjacent."""

    features: NDArray[np.float32]
    errors: Array
    """The log of the time over the estimate."""
    times: Array
    """The log of the time."""
    weights: Array
    measurements: NDArray[np.intp]
    """The number of each row's measurement, in rising order."""


def rounded(x: Any, bits: int) -> Array:
    return np.rint(x * 2.0**bits) * 2.0**-bits


def layers_of(parameters: Array, inputs: int) -> tuple[list[Array], Array]:
    """Views of a table's rows, flattened: the hidden layers and the last. Each ends in a bias."""
    step = NETWORK_WIDTH + 1
    hidden = parameters[:-step].reshape(-1, NETWORK_WIDTH)
    return np.split(hidden, range(inputs + 1, len(hidden), step)), parameters[-step:]


def train(
    data: TrainingSet, start: Rows, until: float = math.inf, seed: int = 0, effort: float = 1
) -> Rows:
    """By AdamW, from `start` if there is one, for a share `effort` of the usual epochs.

    To end by the monotonic time `until`, it skips steps all along the schedule.
    """
    starts = np.unique(data.measurements, return_index=True)[1]
    members = np.split(np.arange(len(data.measurements)), starts[1:])
    if len(members) < MIN_MEASUREMENTS or (seconds := until - (began := time.monotonic())) <= 0:
        return start
    mean = rounded(data.features.mean(axis=0, dtype=np.float64), VALUE_BITS)
    deviation = rounded(data.features.std(axis=0, dtype=np.float64), VALUE_BITS)
    spread = np.maximum(deviation, 0.1)
    inputs = rounded((data.features - mean) / spread, VALUE_BITS).astype(np.float32)
    wanted = rounded(data.errors.clip(-MAX_CORRECTION, MAX_CORRECTION), WEIGHT_BITS)
    times = rounded(data.times, WEIGHT_BITS)

    rng = np.random.RandomState(seed)  # unlike a Generator's, its stream is fixed for good
    if start:
        parameters = np.concatenate(start)
    else:
        depth = 3 if len(members) >= DEEP_MEASUREMENTS else 2
        parameters = first_parameters(rng, deviation > 1e-3, depth)
    hidden, last = layers_of(parameters, len(mean))
    if start:
        shift_inputs(hidden[0], -mean / spread, 1 / spread)
    optimiser, peak = AdamW(parameters), REFINING_RATE if start else LEARNING_RATE
    epochs = math.ceil(effort * min(EPOCHS, MAX_ROWS / len(wanted)))
    most_rows = sum(sorted(map(len, members))[-MEASUREMENTS_PER_STEP:])
    scratch = np.empty((len(hidden) + 1, most_rows, NETWORK_WIDTH))
    for done, chosen in batches(rng, len(members), epochs):
        if not optimiser.steps or time.monotonic() - began < done * seconds:
            rows = np.concatenate([members[i] for i in chosen])
            owners = np.repeat(np.arange(len(chosen)), [len(members[i]) for i in chosen])
            batch = TrainingSet(inputs[rows], wanted[rows], times[rows], data.weights[rows], owners)
            optimiser.step(gradient(parameters, batch, scratch), peak * schedule(done))

    shift_inputs(hidden[0], mean, spread)
    return [[float(f"{x:.5g}") for x in row] for row in (*np.concatenate(hidden), last)]


def first_parameters(rng: np.random.RandomState, varies: NDArray[np.bool_], depth: int) -> Array:
    """They give no correction. An input that never varied here must not matter later."""
    rows = len(varies) + 1 + (depth - 1) * (NETWORK_WIDTH + 1)
    count = (rows + 1) * NETWORK_WIDTH + 1
    parameters = (2 * rng.random_sample(count) - 1) / math.sqrt(NETWORK_WIDTH)
    hidden, last = layers_of(parameters, len(varies))
    hidden[0][:-1] *= varies[:, None]
    last[:] = 0
    return parameters


def batches(
    rng: np.random.RandomState, count: int, epochs: int
) -> Iterator[tuple[float, list[int]]]:
    """Each batch of measurements, after the share of the schedule that it completes."""
    for epoch in range(epochs):
        order = rng.permutation(count).tolist()
        for first in range(0, count, MEASUREMENTS_PER_STEP):
            batch = order[first : first + MEASUREMENTS_PER_STEP]
            yield (epoch + (first + len(batch)) / count) / epochs, batch


def schedule(done: float) -> float:
    """The share of the peak rate. It is a cubic, as a cosine's last bit depends on the library."""
    x = min(done / WARM_UP, (1 - done) / (1 - WARM_UP))
    return x * x * (3 - 2 * x) + 0.04 * max(0, 1 - done / WARM_UP)


def gradient(parameters: Array, batch: TrainingSet, scratch: Array) -> Array:
    """Of the mean loss. The batch is rounded already, and its measurements count from 0."""
    hidden, last = layers_of(rounded(parameters, WEIGHT_BITS), batch.features.shape[1])
    unit, fine, count = 2.0**-VALUE_BITS, 2.0**-SLOPE_BITS, len(batch.errors)
    *outputs, slopes = scratch[:, :count]  # new arrays would cost as much as the arithmetic

    # Values count in `unit` and slopes in `fine`, so that each rounding takes one pass.
    values = [np.divide(batch.features, unit, dtype=np.float64), *outputs]
    for layer, given, made in zip(hidden, values, outputs, strict=False):
        np.matmul(given, layer[:-1], out=made)
        made += layer[-1] / unit
        np.maximum(np.rint(made, out=made), 0, out=made)
    errors = values[-1] @ last[:-1] * unit + last[-1] - batch.errors
    pull = rounded(pull_of_errors(errors, batch) + pull_of_order(errors, batch), VALUE_BITS)

    parts = [np.append(pull @ values[-1] * unit, pull.sum())]
    np.multiply.outer(pull / fine, last[:-1], out=slopes)
    for i in reversed(range(len(hidden))):
        np.rint(slopes, out=slopes)
        slopes *= outputs[i] > 0
        parts += [slopes.sum(axis=0) * fine, (values[i].T @ slopes).ravel() * (unit * fine)]
        if i:
            slopes = np.matmul(slopes, hidden[i][:-1].T, out=outputs[i])
    return np.concatenate(parts[::-1]) / count


def pull_of_errors(errors: Array, batch: TrainingSet) -> Array:
    """The slope of the smoothed absolute errors, for each prediction."""
    owners, counts = batch.measurements, np.bincount(batch.measurements)

    def within(values: Array) -> Array:
        return values - (SHARED_ERROR * np.bincount(owners, values) / counts)[owners]

    errors = within(errors)
    return within(batch.weights * errors / np.sqrt(errors * errors + SMOOTHING * SMOOTHING))


def pull_of_order(errors: Array, batch: TrainingSet) -> Array:
    """The slope of the cross-entropy between the measured and the predicted chances to lead."""
    owners = batch.measurements
    starts = np.flatnonzero(np.diff(owners, prepend=-1))

    def chances(times: Array) -> Array:
        odds = 1 / (1 + (times - np.minimum.reduceat(times, starts)[owners]) / (16 * NEAR))
        for _ in range(4):  # nearly an exponential, whose last bit would depend on the library
            odds *= odds
        return odds / np.bincount(owners, odds)[owners]

    weights = ORDER_WEIGHT * np.maximum.reduceat(batch.weights, starts)[owners]
    return weights * (chances(batch.times) - chances(batch.times + errors))


class AdamW:
    def __init__(self, parameters: Array) -> None:
        self.parameters, self.steps = parameters, 0
        self.mean, self.squares = np.zeros_like(parameters), np.zeros_like(parameters)
        self.mean_weight = self.squares_weight = 0.0

    def step(self, slopes: Array, rate: float) -> None:
        self.steps += 1
        self.mean += (1 - MOMENTUM) * (slopes - self.mean)
        self.squares += (1 - SQUARES_MOMENTUM) * (slopes * slopes - self.squares)
        self.mean_weight += (1 - MOMENTUM) * (1 - self.mean_weight)
        self.squares_weight += (1 - SQUARES_MOMENTUM) * (1 - self.squares_weight)
        size = np.sqrt(self.squares / self.squares_weight) + 1e-8
        self.parameters *= 1 - rate * WEIGHT_DECAY
        self.parameters -= rate / self.mean_weight * self.mean / size


def shift_inputs(layer: Array, mean: Array, spread: Array) -> None:
    """Make the layer do to x what it did to (x - mean) / spread."""
    layer[:-1] /= spread[:, None]
    layer[-1] -= [math.fsum(column * mean) for column in layer[:-1].T]
