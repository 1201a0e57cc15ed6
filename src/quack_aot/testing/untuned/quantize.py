"""The edge cases of the `quantize` kernels. Their norms and activations round to known values."""

import abc
import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...core.rows import NORM_STATISTICS
from ...ops.quantize.ops import DEQUANTIZE, NORM, TILES, QuantizeOp
from ...ops.quantize.records import FP8_DTYPES, Wanted, scale_shape
from ...planning.quantize.call import NormOptions, TileOptions
from ...runtime.chain import Steps
from ...runtime.launch import Arguments
from .. import tensors
from ..checks import Expected
from ..tensors import TensorSpec, converted
from ..views import DENSE, View
from .case import PADDED, SHIFTED, STRIDED, OpCall, Result, UntunedCase, normal

E4M3, E5M2 = FP8_DTYPES
STATISTICS_ERROR = 1e-6


class ExpectedBytes(Expected):
    def agrees(self, found: Tensor) -> Tensor:
        """A zero may have either sign."""
        return (found == self.value) | ((found | self.value) & 0x7F == 0)


def call_in_bytes(dtype: torch.dtype) -> type[OpCall]:
    """PyTorch can compare few FP8 tensors, so the harness holds those as bytes."""

    class CallInBytes(OpCall):
        def make(self, **arguments: Any) -> list[Tensor]:
            own = {name: x.view(dtype) for name, x in arguments.items() if is_bytes(x)}
            return OpCall.make(self, **arguments | own)

    return CallInBytes


def is_bytes(x: Tensor | None) -> bool:
    return x is not None and x.dtype == torch.uint8


@dataclass(frozen=True)
class QuantizeCase(UntunedCase, abc.ABC):
    dtype: str
    shape: tuple[int, ...]
    wanted: Wanted
    view: View = DENSE
    """Of the inputs."""
    out_view: View = DENSE
    fp32: tuple[str, ...] = ()

    @property
    def work(self) -> int:
        return torch.Size(self.shape).numel()

    def integers(self, name: str, *shape: int) -> Tensor:
        return TensorSpec(self.view, name in self.fp32).make(shape, self.dtype)

    def empty(self, shape: Any, dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=tensors.DEVICE)

    def copies(self, name: str, shape: tuple[int, ...], scaling: str | None = None) -> Arguments:
        steps, dtype = Steps(torch.device(tensors.DEVICE), False), tensors.TORCH_DTYPES[self.dtype]
        wanted = self.wanted._replace(scaling=scaling or self.wanted.scaling)
        return wanted.allocate(steps, shape, dtype).arguments(name)

    def defined(self, op: QuantizeOp, inputs: Arguments, options: Any, out: Arguments) -> OpCall:
        op.define(options, inputs | out)
        results = {name: self.result(name, x) for name, x in out.items() if x is not None}
        return call_in_bytes(self.wanted.dtype)(op, inputs, options, results, allocates=False)

    def result(self, name: str, x: Tensor) -> Result:
        if name == "statistics":
            return Result(Expected(x, x.new_tensor(STATISTICS_ERROR)), x.dtype)
        if x.dtype in FP8_DTYPES:
            return Result(ExpectedBytes(x.view(torch.uint8)), torch.uint8, self.out_view)
        return Result(Expected(x), x.dtype, self.out_view)


@dataclass(frozen=True)
class PlainCase(QuantizeCase):
    gathered: int = 0
    """The length of an index, of which some entries are outside x."""

    def call(self) -> OpCall:
        x, shape = normal(self.shape, self.dtype, self.view, "x" in self.fp32), self.shape
        inputs = {"x": x}
        if self.gathered:
            index = converted(normal((self.gathered,), self.dtype, SHIFTED), torch.int32)
            inputs["index"], shape = index.random_(-1, len(x) + 1), (self.gathered, shape[1])
        options = TileOptions(self.wanted.scaling)
        return self.defined(TILES, inputs, options, self.copies("out", shape))


@dataclass(frozen=True)
class GatedCase(QuantizeCase):
    backward: bool = False
    interleaved: bool = False
    postact_scaling: str | None = None

    def call(self) -> OpCall:
        rows, width = self.shape
        inputs, out = {"x": self.integers("x", rows, 2 * width)}, self.copies("out", self.shape)
        inputs["x"] *= torch.arange(rows, device=tensors.DEVICE)[:, None] % 5 + 1
        inputs["x"] *= torch.arange(2 * width, device=tensors.DEVICE) % 7 + 1
        if self.backward:
            inputs["grad"] = self.integers("grad", rows, width)
            out = self.copies("out", (rows, 2 * width))
            out |= self.copies("postact", self.shape, self.postact_scaling)
        options = TileOptions(
            self.wanted.scaling, "reglu", None, self.interleaved, self.postact_scaling
        )
        return self.defined(TILES, inputs, options, out)


@dataclass(frozen=True)
class NormCase(QuantizeCase):
    has_residual: bool = True

    def call(self) -> OpCall:
        """A row's elements have one magnitude, so the norm leaves only their signs."""
        x, dtype = self.integers("x", *self.shape), tensors.TORCH_DTYPES[self.dtype]
        sizes = torch.arange(len(x), device=x.device)[:, None] % 7 + 1
        x.copy_(torch.where(x < 0, -sizes, sizes))
        weight = self.integers("weight", self.shape[1]).random_(-100, 100)
        residual = self.integers("residual", *self.shape) if self.has_residual else None
        if residual is not None:
            x -= residual
        out = self.copies("out", self.shape) | {
            "total": None if residual is None else self.empty(self.shape, residual.dtype),
            "statistics": self.empty((len(x), NORM_STATISTICS), torch.float32),
        }
        inputs = {"x": x, "weight": weight, "residual": residual}
        return self.defined(NORM, inputs, NormOptions(self.wanted.scaling, dtype, 0.0, 1.0), out)


@dataclass(frozen=True)
class InverseCase(QuantizeCase):
    def call(self) -> OpCall:
        data = converted(normal(self.shape, self.dtype, self.view), self.wanted.dtype)
        scale = normal(scale_shape(self.shape, self.wanted.scaling), self.dtype, SHIFTED, fp32=True)
        out = self.empty(self.shape, tensors.TORCH_DTYPES[self.dtype])
        return self.defined(DEQUANTIZE, {"data": data, "scale": scale}, (), {"out": out})


def fp32_input(dtype: str) -> tuple[str, ...]:
    """A call with no 16-bit tensor takes the bf16 kernel."""
    return ("x",) if dtype == "bf16" else ()


def tiles_cases(dtype: str) -> list[QuantizeCase]:
    plain, gated = functools.partial(PlainCase, dtype), functools.partial(GatedCase, dtype)
    both = functools.partial(Wanted, transposed=True)
    wide = fp32_input(dtype)
    return [
        gated((9, 128), both("1x128", values=True, padded=True), PADDED, backward=True),
        plain((136, 144), both("1x128")),
        plain((2, 129, 127), both("128x128", E5M2), SHIFTED, SHIFTED),
        plain((130, 133), both("128x128"), PADDED, PADDED, wide),
        plain((2, 3, 130), both("row", padded=True), STRIDED, STRIDED, wide),
        plain((136, 9), both("row"), View("t")),
        plain((2, 129, 8), both("tensor")),
        plain((1, 1), Wanted("1x128", rows=False, transposed=True)),
        plain((7, 136), Wanted("1x128"), gathered=131),
        gated((5, 133), both("1x128"), PADDED, interleaved=True),
        gated((8, 136), both("row", E5M2), interleaved=True),
        gated((129, 20), Wanted("row", values=True)),
        gated((3, 140), both("row", E5M2), backward=True, interleaved=True),
        gated((2, 256), both("128x128"), backward=True),
        gated((130, 128), both("1x128", padded=True), backward=True, postact_scaling="128x128"),
        gated((3, 5), both("tensor"), SHIFTED, backward=True),
        plain((1100, 1160), both("tensor")),
    ]


def rows_cases(dtype: str) -> list[QuantizeCase]:
    plain, norm = functools.partial(PlainCase, dtype), functools.partial(NormCase, dtype)
    return [
        norm((5, 1032), Wanted("row", values=True), PADDED),
        plain((17, 1), Wanted()),
        plain((2, 3, 1100), Wanted("row", E5M2), fp32=fp32_input(dtype)),
        plain((2, 8203), Wanted(), SHIFTED, SHIFTED),
        norm((3, 4200), Wanted("1x128"), fp32=("residual", "weight")),
        norm((17, 133), Wanted("1x128", E5M2, values=True), STRIDED, STRIDED, ("x",)),
        norm((17, 136), Wanted("1x128")),
        norm((2, 24), Wanted("tensor", rows=False, values=True), has_residual=False),
        norm((1100, 1024), Wanted("1x128")),
    ]


def inverse_cases(dtype: str) -> list[QuantizeCase]:
    case = functools.partial(InverseCase, dtype)
    return [
        case((2, 129, 136), Wanted("128x128"), PADDED, PADDED),
        case((1, 1), Wanted("tensor")),
        case((9, 131), Wanted("1x128", E5M2), SHIFTED, STRIDED),
        case((136, 16), Wanted("row"), View("t"), View("t")),
        case((1100, 1024), Wanted("row", E5M2)),
    ]


def edge_cases(kernel: str) -> list[QuantizeCase]:
    _, kind, dtype = kernel.split("_")
    return {"tiles": tiles_cases, "rows": rows_cases, "inverse": inverse_cases}[kind](dtype)
