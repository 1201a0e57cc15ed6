"""The edge cases of the kernels that order choices by expert, and that sum over their rows.

The operands are integers, so results are exact.
"""

import abc
import enum
import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...core.routing import MAX_EXPERTS
from ...ops.experts.order import ORDER
from ...ops.experts.routing_op import RoutingOp
from ...ops.experts.sums import CHOICE_GRADIENTS, GROUP_SUMS, SUM_CHOICES
from .. import tensors
from ..checks import Expected
from ..tensors import Fill, TensorSpec, converted
from ..views import DENSE, View
from .case import PADDED, SHIFTED, STRIDED, OpCall, Result, UntunedCase


class Spread(enum.Enum):
    """How the choices fall."""

    EVEN = "at random, so a token may choose an expert twice"
    ONE = "all on the last expert"
    STRAY = "a third are out of range"
    NONE = "all are out of range"


def indices(shape: tuple[int, ...], count: int, spread: Spread, dtype: torch.dtype) -> Tensor:
    """Of `count` things. Some stray int64 values are in range in their low 32 bits."""
    index = torch.randint(max(count, 1), shape, device=tensors.DEVICE)
    if spread is Spread.ONE:
        index.fill_(count - 1)
    wrap, rolls = 2**32 * (dtype == torch.int64), torch.randint_like(index, 12)
    for i, stray in enumerate((-1, count, wrap or 2**31 - 1, -wrap or -(2**31))):
        if spread in (Spread.STRAY, Spread.NONE):
            index.masked_fill_((rolls % 4 if spread is Spread.NONE else rolls) == i, stray)
    return index.to(dtype)


@dataclass(frozen=True, kw_only=True)
class RoutingCase(UntunedCase):
    dtype: str = "bf16"
    view: View = DENSE
    """Of every input."""
    fp32: tuple[str, ...] = ()
    absent: tuple[str, ...] = ()

    @abc.abstractmethod
    def operands(self) -> tuple[RoutingOp, list[Tensor], tuple[Any, ...]]:
        """The op, all its inputs, and its options."""

    def type_of(self, name: str) -> torch.dtype:
        return TensorSpec(fp32=name in self.fp32).dtype(self.dtype)

    def floats(self, name: str, *shape: int, fill: Fill = Fill.INTEGERS) -> Tensor:
        return TensorSpec(self.view, name in self.fp32, fill).make(shape, self.dtype)

    def laid_out(self, index: Tensor) -> Tensor:
        room = TensorSpec(self.view, fp32=True).make(index.shape, self.dtype)
        return converted(room, index.dtype).copy_(index)

    def expected(self, name: str, value: Tensor) -> Expected:
        return Expected(value)

    def call(self) -> OpCall:
        op, given, options = self.operands()
        named = zip(op.inputs, given, strict=True)
        inputs = {name: None if name in self.absent else x for name, x in named}
        arguments = *inputs.values(), *options
        found = zip(op.outputs, op.definition(*arguments), op.results(*arguments), strict=True)
        results = {name: Result(self.expected(name, x), y[1]) for name, x, y in found if y}
        return OpCall(op, inputs, (options, None), results, allocates=True)


@dataclass(frozen=True)
class OrderCase(RoutingCase):
    tokens: int
    k: int
    experts: int
    spread: Spread = Spread.STRAY
    index_dtype: torch.dtype = torch.int64

    @property
    def work(self) -> int:
        return 8 * (self.tokens * self.k + self.experts)

    def operands(self) -> tuple[RoutingOp, list[Tensor], tuple[Any, ...]]:
        index = indices((self.tokens, self.k), self.experts, self.spread, self.index_dtype)
        weights = self.floats("weights", *index.shape, fill=Fill.NORMAL)
        return ORDER, [self.laid_out(index), weights], (self.experts,)


@dataclass(frozen=True)
class SumChoicesCase(RoutingCase):
    tokens: int
    k: int
    width: int
    spread: Spread = Spread.STRAY

    @property
    def work(self) -> int:
        return self.tokens * (self.k + 1) * self.width

    def operands(self) -> tuple[RoutingOp, list[Tensor], tuple[Any, ...]]:
        """NaN fills a row of y that no token has, and the weights of the choices with no row."""
        count = self.tokens * self.k + 1
        y, plus = self.floats("y", count, self.width), self.floats("plus", self.tokens, self.width)
        rows = indices((self.tokens, self.k), count, self.spread, torch.int32)
        rows.masked_fill_(rows == 0, -1)
        y[0] = math.nan
        weights = self.floats("weights", *rows.shape).masked_fill_(rows < 0, math.nan)
        return SUM_CHOICES, [y, self.laid_out(rows), weights, plus], (self.type_of("out"),)


@dataclass(frozen=True)
class ChoiceGradientCase(RoutingCase):
    tokens: int
    k: int
    width: int
    index_dtype: torch.dtype = torch.int64

    @property
    def work(self) -> int:
        return self.tokens * self.k * max(self.width, 8)

    def operands(self) -> tuple[RoutingOp, list[Tensor], tuple[Any, ...]]:
        shape, count, experts = (self.tokens, self.k), self.tokens * self.k, 5
        inputs = [
            self.floats("row_sums", count),
            self.laid_out(indices(shape, count, Spread.STRAY, torch.int32)),
            self.floats("dout", self.tokens, self.width),
            self.floats("bias", experts, self.width),
            self.laid_out(indices(shape, experts, Spread.STRAY, self.index_dtype)),
        ]
        return CHOICE_GRADIENTS, inputs, (self.type_of("out"),)


@dataclass(frozen=True)
class GroupSumsCase(RoutingCase):
    sizes: tuple[int, ...]
    width: int

    @property
    def work(self) -> int:
        return (sum(self.sizes) + 32 * len(self.sizes)) * self.width

    def operands(self) -> tuple[RoutingOp, list[Tensor], tuple[Any, ...]]:
        """With offsets, two rows at each end are in no group."""
        offsets = torch.tensor([2, *self.sizes], device=tensors.DEVICE).cumsum(0, dtype=torch.int32)
        count = sum(self.sizes) + 4
        y = self.floats("y", count if "tokens" in self.absent else 23, self.width)
        tokens = indices((count,), len(y), Spread.STRAY, torch.int32)
        scales = self.floats("scales", count)
        if "offsets" not in self.absent:
            for x in (scales, y) if "tokens" in self.absent else (scales,):
                x[:2], x[-2:] = math.nan, math.nan
        inputs = [y, self.laid_out(offsets), self.laid_out(tokens), scales]
        return GROUP_SUMS, inputs, (self.type_of("out"),)


def order_cases() -> list[OrderCase]:
    """The first takes two launches. With over 511 experts, a block scans them in several turns."""
    return [
        OrderCase(601, 7, 37, view=PADDED),
        OrderCase(1, 1, 1, Spread.EVEN),
        OrderCase(0, 4, 9),
        OrderCase(3, 2, 0),
        OrderCase(75, 8, 128, view=STRIDED, dtype="fp16", index_dtype=torch.int32),
        OrderCase(256, 8, 64, Spread.ONE, fp32=("weights",)),
        OrderCase(41, 3, 8, Spread.NONE, view=SHIFTED),
        OrderCase(1100, 4, 1024, Spread.EVEN),
        OrderCase(150, 2, 3000),
        OrderCase(2100, 2, MAX_EXPERTS),
        OrderCase(36_001, 8, 128),
        OrderCase(20_001, 2, 8, Spread.ONE, index_dtype=torch.int32),
    ]


def sum_choices_cases(form: str) -> list[SumChoicesCase]:
    odd = int(form == "general")
    case = functools.partial(SumChoicesCase, view=SHIFTED if odd else PADDED)
    cases = [
        case(7, 8, 72 + odd),
        case(1, 1, 8 - 7 * odd, Spread.ONE, absent=("weights", "plus")),
        case(5, 19, 520 + odd, dtype="fp16", fp32=("weights", "plus")),
        case(3, 4, 264 + odd, fp32=("out",), absent=("plus",)),
        case(2, 5, 16 + odd, Spread.NONE, dtype="fp16", absent=("weights",)),
        case(301, 8, 1536 + odd),
    ]
    if odd:
        cases += [case(5, 2, 40, view=STRIDED), case(3, 9, 64, view=DENSE, fp32=("y", "out"))]
    return [*cases, case(2, 0, 8 + odd)]


def choice_gradient_cases() -> list[ChoiceGradientCase]:
    no_bias = "dout", "bias", "index"
    return [
        ChoiceGradientCase(7, 3, 264, view=PADDED, fp32=("row_sums",)),
        ChoiceGradientCase(1, 1, 1),
        ChoiceGradientCase(99, 3, 0, view=STRIDED, fp32=("row_sums",), absent=no_bias),
        ChoiceGradientCase(5, 4, 261, torch.int32, view=STRIDED, dtype="fp16"),
        ChoiceGradientCase(5, 2, 520, dtype="fp16", fp32=("row_sums", "bias", "out")),
        ChoiceGradientCase(3, 2, 0),
        ChoiceGradientCase(301, 4, 2880, fp32=("row_sums", "out")),
    ]


def group_sums_cases(form: str) -> list[GroupSumsCase]:
    odd = int(form == "general")
    case = functools.partial(GroupSumsCase, view=SHIFTED if odd else PADDED)
    cases = [
        case((3, 0, 40, 1), 72 + odd, fp32=("scales",)),
        case((1,), 8 - 7 * odd, absent=("tokens", "scales")),
        case((0, 257, 0, 256, 0), 24 + odd, dtype="fp16", absent=("tokens",)),
        case((300,), 72 + odd, absent=("offsets", "tokens", "scales")),
        case((0, 0), 16 + odd, fp32=("out",)),
        case((600, 31, 33), 16 + odd, fp32=("out",), absent=("scales",)),
        case((1, 2500, 0, 700), 1000 + odd, fp32=("out",), absent=("tokens", "scales")),
    ]
    return cases + [case((9, 70), 16, view=STRIDED), case((9, 70), 16, fp32=("y",))] * odd
