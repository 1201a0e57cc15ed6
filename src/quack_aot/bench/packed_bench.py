"""Layers on 4-bit weights, beside the same layers of ours on those weights' values in bf16."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..nn.experts import experts_func
from ..nn.linear import linear_func
from ..ops.packed.weight import PackedWeight, pack_weight
from ..testing import tensors
from ..testing.timer import time_calls
from ..workloads.experts import ExpertsShape
from .experts_bench import DECODE_ROUTINGS, ROUGH_TBPS, ROUGH_TFLOPS, random_routing, random_weights

LINEAR_SHAPES = [
    (m, n, k)
    for n, k in ((10240, 5120), (5120, 25600), (4096, 4096))
    for m in (1, 16, 64, 256, 4096)
]
EXPERTS_SHAPES = [ExpertsShape(x, 2880, 2880, 32, 4) for x in (1, 4, 16, 512, 4096)]
"""Those of gpt-oss-20b."""
COLD_BYTES = 2**27
"""Calls take turns on so much of the packed weights, so none finds the L2 warm."""
ERROR = 0.01
"""Of the norm of a result."""

Weights = Sequence[PackedWeight]


class PackedResult(NamedTuple):
    right: bool
    our_us: float
    bf16_us: float
    read_bytes: int
    """Of the packed weights that a call needs, with their scales."""
    flops: int


def size_bytes(weights: Weights) -> int:
    return sum(x.data.nbytes + x.scale.nbytes for x in weights)


def race(layer: Callable[..., Tensor], weights: Weights, share: float, flops: int) -> PackedResult:
    """`layer(turn, *weights)` reads that share of the weights."""
    count, read_bytes = -(-COLD_BYTES // size_bytes(weights)), int(share * size_bytes(weights))
    packed = [
        [PackedWeight(x.data.clone(), x.scale.clone()) for x in weights] for _ in range(count)
    ]
    plain = [[x.dequantize() for x in own] for own in packed]
    sides: dict[str, Sequence[Any]] = {"ours": packed, "bf16": plain}

    def call(sets: Sequence[Any], turn: int) -> Tensor:
        return layer(turn, *sets[turn % count])

    found, expected = (call(x, 0).float() for x in sides.values())
    right = bool((found - expected).norm() <= ERROR * expected.norm())
    rough_us = max(4 * read_bytes / ROUGH_TBPS, flops / ROUGH_TFLOPS) / 1e6
    us = time_calls({name: functools.partial(call, x) for name, x in sides.items()}, rough_us)
    return PackedResult(right, us["ours"], us["bf16"], read_bytes, flops)


def bench_linear(m: int, n: int, k: int) -> PackedResult:
    """In int4, with groups of 128."""
    x, weight = (torch.randn(rows, k, device=tensors.DEVICE).bfloat16() for rows in (m, n))
    return race(lambda _, own: linear_func(x, own), [pack_weight(weight, "int4")], 1, 2 * m * n * k)


def bench_experts(shape: ExpertsShape) -> PackedResult:
    """Forward, in MXFP4."""
    x = torch.randn(shape.tokens, shape.hidden, device=tensors.DEVICE).bfloat16()
    index, weights = random_routing(shape), [pack_weight(y, "mxfp4") for y in random_weights(shape)]
    indices = [(index + turn) % shape.experts for turn in range(DECODE_ROUTINGS)]
    router_weights = torch.rand(index.shape, device=x.device)

    def layer(turn: int, *own: Any) -> Tensor:
        return experts_func(x, indices[turn % len(indices)], router_weights, *own)

    return race(layer, weights, len(index.unique()) / shape.experts, shape.training_flops // 3)
