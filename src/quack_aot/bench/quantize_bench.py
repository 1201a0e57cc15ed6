"""`quantize_fp8` beside its definition in PyTorch."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.quantize import SCALINGS
from ..ops.quantize.definition import quantized
from ..ops.quantize.fp8 import quantize_fp8
from ..testing import tensors
from ..testing.timer import BASELINE, time_calls
from .gemm_bench import COMPILED, compile_now
from .row_bench import OURS

SHAPES = [(8192, 4096), (8192, 14336)]
COPIES = 3
"""Calls take turns on so many inputs, so none finds the L2 warm."""
ROUGH_TBPS = 0.5
"""It sizes the timer's graphs, in which eager PyTorch takes most of the time."""


class QuantizeResult(NamedTuple):
    scaling: str
    transposed: bool
    right: bool
    our_us: float
    eager_us: float
    compiled_us: float | None
    tbps: float


def in_pytorch(x: Tensor, scaling: str, transposed: bool) -> list[Tensor]:
    sources = [x, x.mT.contiguous()] if transposed else [x]
    return [y for source in sources for y in quantized(source, scaling, torch.float8_e4m3fn)]


def bench_quantize(shape: tuple[int, int], compiled: bool) -> Iterator[QuantizeResult]:
    inputs = [torch.randn(shape, device=tensors.DEVICE).bfloat16() for _ in range(COPIES)]

    def call(side: Callable[[Tensor], Sequence[Tensor]], turn: int) -> None:
        side(inputs[turn % COPIES])

    for scaling, transposed in itertools.product(SCALINGS, (False, True)):
        sides: dict[str, Callable[[Tensor], Sequence[Tensor]]] = {
            name: functools.partial(function, scaling=scaling, transposed=transposed)
            for name, function in ((OURS, quantize_fp8), (BASELINE, in_pytorch))
        }
        if compiled:
            sides[COMPILED] = compile_now(sides[BASELINE], inputs[0])[0]
        found, expected = sides[OURS](inputs[0]), sides[BASELINE](inputs[0])
        right = all(torch.equal(x.float(), y.float()) for x, y in zip(found, expected, strict=True))
        size_bytes = sum(x.nbytes for x in (inputs[0], *found))
        calls = {name: functools.partial(call, side) for name, side in sides.items()}
        us = time_calls(calls, size_bytes / ROUGH_TBPS / 1e6)
        times = us[OURS], us[BASELINE], us.get(COMPILED)
        yield QuantizeResult(scaling, transposed, right, *times, size_bytes / us[OURS] / 1e6)
