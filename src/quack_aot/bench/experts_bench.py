"""`experts_func` beside PyTorch's way: a sort, gathered copies and `torch._grouped_mm`.

On packed weights, its rival is itself on their values in 16 bits.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..nn.experts import experts_func
from ..ops.packed.weight import PackedWeight, pack_weight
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
DECODE_COPIES, PACKED_COPIES, DECODE_ROUTINGS = 2, 4, 15
"""Calls take turns on so many sets of weights, and of chosen experts, so none finds the L2 warm."""
GPT_OSS_GATE: dict[str, Any] = {"activation": "swiglu_oai", "limit": 7.0}


class ExpertsResult(NamedTuple):
    right: bool
    our_us: float
    rival_us: float
    work: int
    """Operations, or in decoding, the bytes of the distinct chosen experts' weights."""
    rival_work: int = 0
    """If it differs."""

    def rates(self) -> tuple[float, float]:
        """Ours and the rival's, in TFLOP/s or TB/s."""
        return self.work / self.our_us / 1e6, (self.rival_work or self.work) / self.rival_us / 1e6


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
    "rival": in_pytorch,
}


def compared(calls: Mapping[str, Callable[[int], Sequence[Tensor]]]) -> bool:
    def norm(x: Tensor) -> Tensor:
        return torch.linalg.vector_norm(x, dtype=torch.float32)

    pairs = zip(calls["ours"](0), calls["rival"](0), strict=True)
    return all(norm(ours.sub_(theirs)) <= ERROR * norm(theirs) for ours, theirs in pairs)


def bench_training(shape: ExpertsShape, skew: float) -> ExpertsResult:
    """Forward and backward, sustained."""
    check_torch("groups")
    x, grad = (normal(shape, shape.tokens, shape.hidden) for _ in range(2))
    index = random_routing(shape, skew)
    inputs = x, normal(shape, *index.shape).softmax(-1), *random_weights(shape)

    def step(side: str, _: int) -> list[Tensor]:
        x, *others = leaves = [y.detach().requires_grad_() for y in inputs]
        out = SIDES[side](x, index, *others)
        return [out.detach(), *torch.autograd.grad(out, leaves, grad)]

    calls = {side: functools.partial(step, side) for side in SIDES}
    right = compared(calls)
    torch.cuda.empty_cache()
    us = time_calls(calls, shape.training_flops / ROUGH_TFLOPS / 1e6, SUSTAINED)
    return ExpertsResult(right, us["ours"], us["rival"], shape.training_flops)


class DecodingSide(NamedTuple):
    function: Callable[..., Tensor]
    weights: Sequence[Sequence[Any]]
    """Sets of the function's arguments after the routing."""
    expert_bytes: int


def decoding_sides(shape: ExpertsShape) -> dict[str, DecodingSide]:
    check_torch("groups")
    weights = [random_weights(shape) for _ in range(DECODE_COPIES)]
    return {name: DecodingSide(x, weights, shape.expert_bytes) for name, x in SIDES.items()}


def mxfp4_sides(shape: ExpertsShape) -> dict[str, DecodingSide]:
    """As gpt-oss has its experts: with biases and a clamp, and gate and up interleaved."""
    packed = [pack_weight(x, "mxfp4") for x in random_weights(shape)]
    first, second = (normal(shape, *x.shape[:2]) for x in packed)
    function = functools.partial(experts_func, bias1=first, bias2=second, **GPT_OSS_GATE)
    copies = [
        [PackedWeight(x.data.clone(), x.scale.clone()) for x in packed]
        for _ in range(PACKED_COPIES)
    ]
    values = [[x.dequantize(first.dtype) for x in packed] for _ in range(DECODE_COPIES)]
    expert_bytes = sum(x.data[0].nbytes + x.scale[0].nbytes for x in packed)
    return {
        "ours": DecodingSide(function, copies, expert_bytes),
        "rival": DecodingSide(function, values, shape.expert_bytes),
    }


class DecodingBench:
    """Shapes that differ only in their tokens share their weights, which take long to make."""

    def __init__(self, make_sides: Callable[[ExpertsShape], dict[str, DecodingSide]]) -> None:
        self.make_sides = make_sides
        self.sides: dict[ExpertsShape, dict[str, DecodingSide]] = {}

    def __call__(self, shape: ExpertsShape) -> ExpertsResult:
        if (layer := shape._replace(tokens=1)) not in self.sides:
            self.sides.clear()
            torch.cuda.empty_cache()
            self.sides[layer] = self.make_sides(layer)
        return bench_decoding(shape, self.sides[layer])


def bench_decoding(shape: ExpertsShape, sides: Mapping[str, DecodingSide]) -> ExpertsResult:
    x, index = normal(shape, shape.tokens, shape.hidden), random_routing(shape)
    router_weights = normal(shape, *index.shape).softmax(-1)
    indices = [(index + turn) % shape.experts for turn in range(DECODE_ROUTINGS)]

    def step(side: DecodingSide, turn: int) -> list[Tensor]:
        own = side.weights[turn % len(side.weights)]
        return [side.function(x, indices[turn % len(indices)], router_weights, *own)]

    calls = {name: functools.partial(step, side) for name, side in sides.items()}
    right = compared(calls)
    sizes = {name: len(index.unique()) * side.expert_bytes for name, side in sides.items()}
    us = time_calls(calls, sizes["rival"] / ROUGH_TBPS / 1e6, BENCHMARK)
    return ExpertsResult(right, us["ours"], us["rival"], sizes["ours"], sizes["rival"])
