"""Training the cost model's network on what its estimates got wrong."""

import math
import time

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from quack_aot.core.cost import MAX_CORRECTION, NETWORK_WIDTH, Array

Rows = list[list[float]]
"""A network as a table holds it: each input's weights, then the bias, layer by layer."""

MIN_RACES = 500
"""With fewer, a new network would learn the noise."""
EPOCHS = 150
RACES_PER_STEP = 48
LEARNING_RATE, REFINING_RATE = 8e-3, 2e-3
WEIGHT_DECAY = 0.1
SMOOTHING = 0.01
"""Errors beyond it count linearly."""
SHARED_ERROR = 0.9
"""This much of a race's mean error is forgiven, as it does not change the order."""


def train(
    features: NDArray[np.float32],
    errors: Array,
    weights: Array,
    races: Array,
    start: Rows,
    until: float = math.inf,
) -> Rows:
    """`errors` are log times over estimates, and `races` number them. Refines `start`, if any.

    To end by the monotonic time `until`, it skips steps all along the schedule.
    """
    x, y, w = (torch.tensor(a, dtype=torch.float32) for a in (features, errors, weights))
    race = torch.tensor(np.unique(races, return_inverse=True)[1])
    members = torch.arange(len(race)).split(race.bincount().tolist())
    if len(members) < MIN_RACES:
        return start
    mean, spread = x.mean(0), x.std(0).clamp(min=0.1)
    x = (x - mean) / spread

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        sizes = (x.shape[1], NETWORK_WIDTH), (NETWORK_WIDTH, NETWORK_WIDTH), (NETWORK_WIDTH, 1)
        layers = [nn.Linear(*size) for size in sizes]
        batches = [
            b for _ in range(EPOCHS) for b in torch.randperm(len(members)).split(RACES_PER_STEP)
        ]
    if start:
        load(layers, start)
        shift_inputs(layers[0], -mean / spread, 1 / spread)
    else:
        nn.init.zeros_(layers[2].weight)
        layers[0].weight.data *= x.std(0) > 1e-3  # what never varied here must not matter later
    network = nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=WEIGHT_DECAY, fused=True)
    rate = REFINING_RATE if start else LEARNING_RATE
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, len(batches))
    if (seconds := until - (began := time.monotonic())) <= 0:
        return start
    for done, batch in enumerate(batches):
        if not done or (time.monotonic() - began) / seconds < (done + 1) / len(batches):
            rows = torch.cat([members[i] for i in batch.tolist()])
            wanted = y[rows].clamp(-MAX_CORRECTION, MAX_CORRECTION)
            optimiser.zero_grad()
            loss(network(x[rows])[:, 0] - wanted, w[rows], race[rows]).backward()
            optimiser.step()
        schedule.step()
    shift_inputs(layers[0], mean, spread)
    return dump(layers)


def loss(errors: Tensor, weights: Tensor, race: Tensor) -> Tensor:
    means = errors.new_zeros(int(race.max()) + 1).index_add(
        0, race, errors
    ) / race.bincount().clamp(min=1)
    within = errors - SHARED_ERROR * means[race]
    return (weights * (within.square() + SMOOTHING**2).sqrt()).mean()


@torch.no_grad()
def shift_inputs(layer: nn.Linear, mean: Tensor, spread: Tensor) -> None:
    """Make the layer do to x what it did to (x - mean) / spread."""
    layer.weight.div_(spread)
    layer.bias.sub_(layer.weight @ mean)


def dump(layers: list[nn.Linear]) -> Rows:
    first, second, last = (torch.cat([x.weight.T, x.bias[None]]) for x in layers)
    rows = first.tolist() + second.tolist() + last.T.tolist()
    return [[float(f"{value:.5g}") for value in row] for row in rows]


@torch.no_grad()
def load(layers: list[nn.Linear], rows: Rows) -> None:
    first, second = torch.tensor(rows[:-1]).split([x.in_features + 1 for x in layers[:2]])
    for layer, values in zip(layers, (first, second, torch.tensor(rows[-1:]).T), strict=True):
        layer.weight.copy_(values[:-1].T)
        layer.bias.copy_(values[-1])
