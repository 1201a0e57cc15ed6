"""A GEMM problem's operands on the GPU, with its exact result."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core.config import parse_config
from ..core.problem import GemmProblem
from ..ops.gemm import gemm
from ..ops.gemm_call import DTYPE_NAMES
from .timer import BENCHMARK, Call, Effort

TORCH_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
REFERENCE_ELEMENTS = 2**27
SET_ALIGNMENT = 256
MEMORY_SHARE = 1 / 8


def small_integers(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Their products' sums are exact in fp32, in any order, for K of up to 4 million."""
    return torch.empty(shape, dtype=dtype, device="cuda").random_(-2, 3)


def exact_product(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """a @ b in float64, rounded once. It goes some rows at a time, to save memory."""
    wide = b.double()
    rows = max(
        1, REFERENCE_ELEMENTS * a.shape[-2] // max(a.numel(), a[..., 0].numel() * b.shape[-1])
    )
    return torch.cat([(part.double() @ wide).to(dtype) for part in a.split(rows, -2)], -2)


class GemmTrial:
    """A `timer.Trial`. A problem whose store is general though N is aligned gets an fp32 output."""

    def __init__(self, problem: GemmProblem, effort: Effort = BENCHMARK) -> None:
        m, n, k, batch, dtype, _, plain_store, _ = self.problem = problem
        self.dtype = TORCH_DTYPES[dtype]
        self.out_dtype = self.dtype if plain_store or n % 8 else torch.float32
        self.size_bytes = 2 * batch * sum(rows * cols for rows, cols, _, _ in self.matrices())
        self.estimate_us = 3 + max(2 * batch * m * n * k / 650e6, self.size_bytes / 2.8e6)
        self.calls = effort.calls(self.estimate_us)

    def matrices(self) -> list[tuple[int, int, str, torch.dtype]]:
        """The rows, columns, order and type of A, B and the output."""
        (m, n, k), a, b = self.problem[:3], self.problem.layout[0], self.problem.layout[1]
        return [(m, k, a, self.dtype), (k, n, b, self.dtype), (m, n, "n", self.out_dtype)]

    def _operands(self, sets: int, fill: Any) -> list[tuple[Any, ...]]:
        batch, stacks = self.problem.batch, []
        for rows, cols, order, dtype in self.matrices():
            pitch = math.ceil(batch * rows * cols / SET_ALIGNMENT) * SET_ALIGNMENT
            strides = (pitch, rows * cols, *((cols, 1) if order == "n" else (1, rows)))
            stack = fill((sets * pitch,), dtype).as_strided((sets, batch, rows, cols), strides)
            stacks.append(stack.squeeze(1).unbind())
        return list(zip(*stacks, strict=True))

    @functools.cached_property
    def sets(self) -> list[tuple[Any, ...]]:
        """Each call's matrices. Normal data: a card draws less power on zeros or small integers."""
        memory = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
        count = min(self.calls, math.ceil(MEMORY_SHARE * memory / self.size_bytes))
        return self._operands(count, lambda x, dtype: torch.randn(x, dtype=dtype, device="cuda"))

    @functools.cached_property
    def exact(self) -> tuple[Any, ...]:
        a, b, out = self._operands(1, small_integers)[0]
        return a, b, out, exact_product(a, b, self.out_dtype)

    def is_right(self, option: str | None, **options: Any) -> bool:
        a, b, out, expected = self.exact
        gemm(a, b, out.fill_(math.nan), config=parse_config(option) if option else None, **options)
        return torch.equal(out, expected)

    def ours(self, option: str | None, **options: Any) -> Call:
        sets, config = self.sets, parse_config(option) if option else None
        return lambda i: gemm(*sets[i % len(sets)], config=config, **options)

    def other_baselines(self) -> dict[str, Call]:
        """Other ways in which eager PyTorch is written. The benchmark counts the fastest."""
        return {}

    def definition(self) -> Callable[..., Any]:
        """A function of one call's matrices, for `torch.compile`."""
        wider = self.out_dtype
        return lambda a, b, _: (a @ b).to(wider)

    def baseline(self) -> Call:
        sets, product = self.sets, torch.mm if self.problem.batch == 1 else torch.bmm
        wider = {} if self.out_dtype == self.dtype else {"out_dtype": self.out_dtype}

        def call(i: int) -> None:
            a, b, out = sets[i % len(sets)]
            product(a, b, out=out, **wider)

        return call
