"""A problem of the w4 op on the GPU, for the tuner and the benchmark."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.config import parse_config
from ..core.problem import GemmProblem
from ..dispatch.unpacking import in_16_bits
from ..ops.gemm.nibble_op import W4_GEMM
from ..ops.gemm.nibble_steps import product, unpack
from ..ops.gemm.scaled_steps import Scaled
from ..planning.w4.gemm import W4Options
from ..runtime.chain import Steps
from ..runtime.launch import run
from ..workloads.shapes import operand_bytes
from . import tensors
from .gemm_trial import GemmTrial, uneven_offsets
from .tensors import TORCH_DTYPES, Fill
from .timer import BENCHMARK, Call, Effort, set_count
from .w4_case import quantization_of


class OperandSet(NamedTuple):
    x: Tensor
    weight: Scaled
    out: Tensor


class W4Trial:
    """A `timer.Trial`. Its baseline is PyTorch's GEMM on a weight in 16 bits."""

    def __init__(self, problem: GemmProblem, effort: Effort = BENCHMARK) -> None:
        self.problem, self.dtype = problem, TORCH_DTYPES[problem.dtype]
        self.size_bytes = operand_bytes(problem)
        self.estimate_us = 3 + max(problem.flops_in_16_bits / 650e6, self.size_bytes / 2.8e6)
        self.calls = effort.calls(self.estimate_us)
        self.bounds = uneven_offsets(problem.m, problem.batch, 1)
        self.offsets = None
        if problem.variant.varlen:
            self.offsets = torch.tensor(self.bounds, dtype=torch.int32, device=tensors.DEVICE)

    @functools.cached_property
    def weight(self) -> Scaled:
        problem = self.problem
        experts = (problem.batch,) * bool(problem.variant.varlen)
        return quantization_of(problem.variant).weight((*experts, problem.n, problem.k))

    def operands(self, fill: Fill) -> OperandSet:
        m, n, k = self.problem.m, self.problem.n, self.problem.k
        x = fill.into(torch.empty((m, k), dtype=self.dtype, device=tensors.DEVICE))
        return OperandSet(x, Scaled(*map(torch.clone, self.weight)), x.new_empty((m, n)))

    @functools.cached_property
    def sets(self) -> list[OperandSet]:
        return [self.operands(Fill.NORMAL) for _ in range(set_count(self.calls, self.size_bytes))]

    @functools.cached_property
    def exact(self) -> tuple[OperandSet, Tensor]:
        """Integers, and their product. The `unpack` kernels have checks of their own."""
        own = self.operands(Fill.INTEGERS)
        steps, (m, n) = Steps(own.x.device, False), own.out.shape
        values = unpack(steps, own.weight, self.dtype).view(-1, n, self.problem.k)
        rows = own.x.float().tensor_split(list(self.bounds[1:-1]))
        total = torch.cat([x @ weight.float().T for x, weight in zip(rows, values, strict=True)])
        return own, total.view(m, n).to(self.dtype)

    def run(self, own: OperandSet, candidate: str | None) -> None:
        """With no candidate it is the step, which may unpack."""
        if candidate is None:
            steps = Steps(own.x.device, False)
            product(steps, own.x, [own.weight], out=own.out, offsets=self.offsets)
            return
        arguments = {"x": own.x, "data0": own.weight.data, "scale0": own.weight.scale}
        arguments |= {"out0": own.out, "offsets": self.offsets}  # type: ignore[dict-item]
        run(W4_GEMM, arguments, W4Options(config=parse_config(candidate)))

    def is_right(self, candidate: str | None, dynamic_scheduler: bool = False) -> bool:
        own, expected = self.exact
        own.out.fill_(math.nan)
        self.run(own, candidate)
        return torch.equal(own.out, expected)

    def ours(self, candidate: str | None, dynamic_scheduler: bool = False) -> Call:
        """No block takes a second tile, so there is no scheduler to choose."""
        sets = self.sets
        return lambda i: self.run(sets[i % len(sets)], candidate)

    def baseline(self) -> Call:
        trial = GemmTrial(in_16_bits(self.problem))
        trial.calls = self.calls
        return trial.baseline()

    def other_baselines(self) -> dict[str, Call]:
        return {}
