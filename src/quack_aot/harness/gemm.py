"""A GEMM problem's operands on the GPU, with its exact result."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core.config import parse_config
from ..core.errors import QuackError
from ..core.problem import GemmProblem
from ..core.rounding import ceil_div
from ..ops.gemm import gemm
from ..ops.gemm_call import DTYPE_NAMES
from ..ops.side import Side, pieces
from .routing import Routing
from .timer import BENCHMARK, Call, Effort

TORCH_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
REFERENCE_ELEMENTS = 2**27
SET_ALIGNMENT = 256
MEMORY_SHARE = 1 / 8
TORCH_BYTES = 16
"""PyTorch's grouped and FP8 GEMMs take only rows that are multiples of this."""


def check_torch(what: str) -> None:
    if torch.__version__ < "2.8":
        lack = f"torch {torch.__version__} has no GEMM with {what} to race ours against"
        raise QuackError(f"{lack}: use torch 2.8 or later")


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
        _, n, _, _, dtype, _, plain_store, *_ = self.problem = problem
        self.dtype = TORCH_DTYPES[dtype]
        self.out_dtype = self.dtype if plain_store or n % 8 else torch.float32
        self.routing = Routing(problem)
        self.side: dict[str, Any] = dict(self.routing.options)
        self.size_bytes = sum(x * y[0] * y[1] * min(2, y[3].itemsize) for x, y in self.stacks())
        self.estimate_us = 3 + max(problem.narrow_flops / 650e6, self.size_bytes / 2.8e6)
        self.calls = effort.calls(self.estimate_us)

    def matrices(self) -> list[tuple[int, int, str, torch.dtype]]:
        """The rows, columns, order and type of A, B and the output."""
        (m, n, k), a, b = self.problem[:3], self.problem.layout[0], self.problem.layout[1]
        return [(m, k, a, self.dtype), (k, n, b, self.dtype), (m, n, "n", self.out_dtype)]

    def stacks(self) -> list[tuple[int, tuple[int, int, str, torch.dtype]]]:
        """Each of `matrices`, after how many of it one call has."""
        return [(self.problem.entries[min(i, 2)], x) for i, x in enumerate(self.matrices())]

    def _operands(self, sets: int, fill: Any) -> list[tuple[Any, ...]]:
        stacks: list[tuple[Tensor, ...]] = []
        for batch, (rows, cols, order, dtype) in self.stacks():
            pitch = math.ceil(batch * rows * cols / SET_ALIGNMENT) * SET_ALIGNMENT
            strides = (pitch, rows * cols, *((cols, 1) if order == "n" else (1, rows)))
            flat = fill((sets * pitch,), dtype if dtype.itemsize > 1 else self.dtype).to(dtype)
            stack = flat.as_strided((sets, batch, rows, cols), strides)
            is_batch = batch > 1 or (self.routing.cut == "k" and len(stacks) > 1)
            stacks.append((stack if is_batch else stack.squeeze(1)).unbind())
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
        return a, b, out, self.product(a, b, out, self.out_dtype)

    def product(self, a: Tensor, b: Tensor, like: Tensor, dtype: torch.dtype) -> Tensor:
        """Exactly, with the rows of the result `like`."""
        value = like.new_empty((*like.shape[:-1], b.shape[-1]), dtype=dtype)
        for x, (y,), (target,), _ in pieces(Side(**self.side), a, [b], [value], None):
            target.copy_(exact_product(x, y, dtype) if x.numel() else 0)
        return value

    def multiply(self, a: Tensor, b: Tensor, out: Tensor, **options: Any) -> Tensor:
        return gemm(a, b, out, **self.side, **options)

    def is_right(self, option: str | None, **options: Any) -> bool:
        a, b, out, expected = self.exact
        config = parse_config(option) if option else None
        self.multiply(a, b, out.fill_(math.nan), config=config, **options)
        return torch.equal(out, expected)

    def ours(self, option: str | None, **options: Any) -> Call:
        sets, config = self.sets, parse_config(option) if option else None
        return lambda i: self.multiply(*sets[i % len(sets)], config=config, **options)

    def other_baselines(self) -> dict[str, Call]:
        """Other ways in which eager PyTorch is written. The benchmark counts the fastest."""
        return {}

    def definition(self) -> Callable[..., Any]:
        """A function of one call's matrices, for `torch.compile`."""
        wider, product = self.out_dtype, self.routing.product
        return lambda a, b, _: product(a, b).to(wider)

    def defined(self) -> Call:
        """`definition` on the sets; or on the next larger sizes that PyTorch takes."""
        problem = padded = self.problem
        if self.routing.cut:
            check_torch("groups")
        if problem.form != "gemm":
            unit = TORCH_BYTES // (2 - problem.group.is_scaled)
            m, n, k = (ceil_div(x, unit) * unit for x in problem[:3])
            padded = problem._replace(m=m if self.routing.cut == "k" else problem.m, n=n, k=k)
        trial = self if padded == problem else type(self)(padded)
        trial.calls = self.calls
        sets, function = trial.sets, trial.definition()
        return lambda i: function(*sets[i % len(sets)])

    def baseline(self) -> Call:
        if self.problem.form != "gemm":
            return self.defined()
        sets, product = self.sets, torch.mm if self.problem.batch == 1 else torch.bmm
        if wider := {} if self.out_dtype == self.dtype else {"out_dtype": self.out_dtype}:
            check_torch("an fp32 result")

        def call(i: int) -> None:
            a, b, out = sets[i % len(sets)]
            product(a, b, out=out, **wider)

        return call
