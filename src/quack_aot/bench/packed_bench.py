"""`linear_func` on an int4 weight, beside itself on that weight's values in bf16."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.rounding import ceil_div
from ..nn.linear import linear_func
from ..ops.packed.weight import PackedWeight, pack_weight
from ..testing import tensors
from ..testing.timer import time_calls
from ..workloads.suites import W4_SHAPES
from .experts_bench import ROUGH_TBPS, ROUGH_TFLOPS

SHAPES = W4_SHAPES
COLD_BYTES = 2**27
"""Calls take turns on so much of packed weights, so none finds the L2 warm."""
ERROR = 0.01
"""Of the norm of a result."""


class PackedResult(NamedTuple):
    right: bool
    our_us: float
    bf16_us: float
    tbps: float
    """Of the packed weight, with its scales."""
    tflops: float


def bench_packed(m: int, n: int, k: int) -> PackedResult:
    x, values = (torch.randn(rows, k, device=tensors.DEVICE).bfloat16() for rows in (m, n))
    weight = pack_weight(values, "int4")
    size_bytes, flops = weight.data.nbytes + weight.scale.nbytes, 2 * m * n * k
    copies = range(ceil_div(COLD_BYTES, size_bytes))

    def call(weights: Sequence[Tensor | PackedWeight], turn: int) -> Tensor:
        return linear_func(x, weights[turn % len(weights)])

    packed = [PackedWeight(weight.data.clone(), weight.scale.clone()) for _ in copies]
    plain = [weight.dequantize() for _ in copies]
    expected = x.float() @ weight.dequantize(torch.float32).T
    right = bool((call(packed, 0) - expected).norm() <= ERROR * expected.norm())
    calls = {"ours": functools.partial(call, packed), "bf16": functools.partial(call, plain)}
    us = time_calls(calls, max(values.nbytes / ROUGH_TBPS, flops / ROUGH_TFLOPS) / 1e6)
    rates = (work / us["ours"] / 1e6 for work in (size_bytes, flops))
    return PackedResult(right, us["ours"], us["bf16"], *rates)
