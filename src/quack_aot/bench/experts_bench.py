"""`experts_func` beside PyTorch's way: a sort, gathered copies and `torch._grouped_mm`."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..nn.experts import experts_func
from ..testing import tensors
from ..testing.baselines import check_torch, swiglu
from ..testing.timer import BENCHMARK, SUSTAINED, time_calls
from ..workloads.experts import ExpertsShape

EVEN, SKEWED = 1, 3
"""The largest expert's share of the choices, over the mean."""
ERROR = 0.02
"""Of the norm of a result. PyTorch's way rounds to 16 bits more often."""
ROUGH_TFLOPS, ROUGH_TBPS = 400, 2
"""They size the timer's graphs."""
DECODE_COPIES, DECODE_ROUTINGS = 2, 15
"""Calls take turns on so many sets of weights, and of chosen experts, so none finds the L2 warm."""


class ExpertsResult(NamedTuple):
    right: bool
    our_us: float
    pytorch_us: float
    work: int
    """Operations, or in decoding, the bytes of the distinct chosen experts' weights."""

    def rates(self) -> tuple[float, float]:
        """Ours and PyTorch's, in TFLOP/s or TB/s."""
        return self.work / self.our_us / 1e6, self.work / self.pytorch_us / 1e6


def random_routing(shape: ExpertsShape, skew: float = EVEN) -> Tensor:
    """Distinct experts for each token. With a skew, the popular ones are scattered among them."""
    scores = torch.randn(shape.tokens, shape.experts, device=tensors.DEVICE)
    favour = torch.randperm(shape.experts, device=tensors.DEVICE) / shape.experts
    low, high = 0.0, 64.0 * (skew != EVEN)
    while high - low > 1e-3:
        middle = (low + high) / 2
        counts = (scores + middle * favour).topk(shape.top_k).indices.flatten().bincount()
        is_under = counts.max() * shape.experts < skew * shape.tokens * shape.top_k
        low, high = (middle, high) if is_under else (low, middle)
    return (scores + high * favour).topk(shape.top_k).indices


def normal(shape: ExpertsShape, *sizes: int, deviation: float = 1) -> Tensor:
    dtype = tensors.TORCH_DTYPES[shape.dtype]
    return torch.empty(sizes, dtype=dtype, device=tensors.DEVICE).normal_(0, deviation)


def random_weights(shape: ExpertsShape) -> tuple[Tensor, Tensor]:
    experts, hidden, width = shape.experts, shape.hidden, shape.width
    return (
        normal(shape, experts, 2 * width, hidden, deviation=hidden**-0.5),
        normal(shape, experts, hidden, width, deviation=width**-0.5),
    )


def in_pytorch(x: Tensor, index: Tensor, weights: Tensor, first: Tensor, second: Tensor) -> Tensor:
    experts, order = index.flatten().sort(stable=True)
    numbers = torch.arange(len(first), device=x.device)
    ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
    inner = swiglu(torch._grouped_mm(x[order // index.shape[1]], first.mT, ends))
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    by_token = torch._grouped_mm(inner, second.mT, ends)[places].unflatten(0, index.shape)
    return (by_token * weights[..., None]).sum(1)


SIDES: dict[str, Callable[..., Tensor]] = {
    "ours": functools.partial(experts_func, concat_layout=True),
    "pytorch": in_pytorch,
}


def compared(step: Callable[[str, int], Sequence[Tensor]]) -> bool:
    def norm(x: Tensor) -> Tensor:
        return torch.linalg.vector_norm(x, dtype=torch.float32)

    check_torch("groups")
    pairs = zip(step("ours", 0), step("pytorch", 0), strict=True)
    return all(norm(ours.sub_(theirs)) <= ERROR * norm(theirs) for ours, theirs in pairs)


def bench_training(shape: ExpertsShape, skew: float) -> ExpertsResult:
    """Forward and backward, sustained."""
    x, grad = (normal(shape, shape.tokens, shape.hidden) for _ in range(2))
    index = random_routing(shape, skew)
    inputs = x, normal(shape, *index.shape).softmax(-1), *random_weights(shape)

    def step(side: str, _: int) -> list[Tensor]:
        x, *others = leaves = [y.detach().requires_grad_() for y in inputs]
        out = SIDES[side](x, index, *others)
        return [out.detach(), *torch.autograd.grad(out, leaves, grad)]

    right, calls = compared(step), {side: functools.partial(step, side) for side in SIDES}
    torch.cuda.empty_cache()
    us = time_calls(calls, shape.training_flops / ROUGH_TFLOPS / 1e6, SUSTAINED)
    return ExpertsResult(right, us["ours"], us["pytorch"], shape.training_flops)


def bench_decoding(shape: ExpertsShape) -> ExpertsResult:
    x, index = normal(shape, shape.tokens, shape.hidden), random_routing(shape)
    router_weights = normal(shape, *index.shape).softmax(-1)
    weights = [random_weights(shape) for _ in range(DECODE_COPIES)]
    indices = [(index + turn) % shape.experts for turn in range(DECODE_ROUTINGS)]

    def step(side: str, turn: int) -> list[Tensor]:
        own = weights[turn % len(weights)]
        return [SIDES[side](x, indices[turn % len(indices)], router_weights, *own)]

    right, calls = compared(step), {side: functools.partial(step, side) for side in SIDES}
    size_bytes = len(index.unique()) * shape.expert_bytes
    us = time_calls(calls, size_bytes / ROUGH_TBPS / 1e6, BENCHMARK)
    return ExpertsResult(right, us["ours"], us["pytorch"], size_bytes)
