"""The edge cases of the kernels of a decode layer's GEMMs.

With no norm and no smooth activation, the operands are integers and the results are exact.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...core.activations import GATED, activate
from ...core.linear import DECODE_FORMATS, DecodeFormat
from ...ops.decoding.linear_op import LINEAR
from ...ops.quantize.definition import weight_values
from ...planning.decoding.linear import BIASES, SCALES, WEIGHTS, LinearOptions, Schedule
from ..checks import Expected
from ..tensors import TensorSpec
from ..views import DENSE
from ..w4_weights import Quantization
from .case import PADDED, OpCall, Result, UntunedCase, normal
from .fp8_weights import fp8_weight

OPTIONS = LinearOptions(eps=0.25, weight_offset=1.0, branch_eps=0.5, branch_weight_offset=-0.5)
LIMIT = 3.0


@dataclass(frozen=True)
class LinearCase(UntunedCase):
    dtype: str
    tokens: int
    k: int
    heights: tuple[int, ...]
    """Of the weights."""
    given: tuple[str, ...] = ()
    """Any of the biases, `residual`, `norm` and `branch`."""
    fp32: tuple[str, ...] = ()
    """Any of `bias`, `residual` and `out`."""
    activation: str | None = None
    padded: bool = False
    row_warps: int = 0
    block_columns: int = 16
    stages: int = 0
    scalings: tuple[str, ...] = ()
    """Of each weight, if they are in FP8."""
    quantization: Quantization | None = None
    """Of all the weights, if they are in 4 bits."""

    @property
    def work(self) -> int:
        return (sum(self.heights) + self.tokens) * self.k

    def inputs(self) -> dict[str, Tensor]:
        view, rows = PADDED if self.padded else DENSE, (self.tokens, self.k)
        has_norms = "norm" in self.given or "branch" in self.given
        found = {"x": (normal(rows, self.dtype, view) if has_norms else self.integers(rows))}
        if "norm" in self.given:
            found["norm_weight"] = normal((self.k,), self.dtype)
        if "branch" in self.given:
            found["branch"] = normal(rows, self.dtype, view)
            found["branch_weight"] = normal((self.k,), self.dtype)
        for weight, bias, height in zip(WEIGHTS, BIASES, self.heights, strict=False):
            found[weight] = self.integers((height, self.k), padded=weight != "weight1")
            if bias in self.given:
                found[bias] = self.integers((height,), "bias" in self.fp32)
        for weight, scale, scaling in zip(WEIGHTS, SCALES, self.scalings, strict=False):
            found[weight], found[scale] = fp8_weight(found[weight].shape, scaling, self.padded)
        for weight, scale in zip(WEIGHTS[: len(self.heights)], SCALES, strict=False):
            if self.quantization:
                own = self.quantization._replace(padded=self.padded and weight != "weight1")
                packed = own.weight(found[weight].shape)
                found[weight], found[scale] = packed.data, packed.scale
        if "residual" in self.given:
            shape = self.tokens, sum(self.heights)
            found["residual"] = self.integers(shape, "residual" in self.fp32)
        return found

    def integers(self, shape: tuple[int, ...], fp32: bool = False, padded: bool = True) -> Tensor:
        return TensorSpec(PADDED if padded and self.padded else DENSE, fp32).make(shape, self.dtype)

    def call(self) -> OpCall:
        inputs = self.inputs()
        schedule = Schedule(
            row_warps=self.row_warps,
            least_columns=self.block_columns,
            stages=self.stages,
        )
        options = OPTIONS._replace(
            activation=self.activation,
            limit=LIMIT,
            out_fp32="out" in self.fp32,
            store_normed="norm" in self.given,
            schedule=schedule,
        )
        return OpCall(LINEAR, inputs, options, reference(inputs, options), True)


def reference(inputs: dict[str, Tensor], options: LinearOptions) -> dict[str, Result]:
    """`slack` bounds what the roundings before a value can have changed it by."""
    dtype, results = inputs["x"].dtype, {}
    x, half_eps = inputs["x"].double(), torch.finfo(dtype).eps / 2
    slack = torch.zeros_like(x)

    def factors(rows: Tensor, weight: str, eps: float, offset: float) -> Tensor:
        scale = (rows.square().mean(1, keepdim=True) + eps).rsqrt()
        return scale * (inputs[weight].double() + offset)

    if "branch" in inputs:
        branch, formula = (
            inputs["branch"].double(),
            (options.branch_eps, options.branch_weight_offset),
        )
        x = x + branch * factors(branch, "branch_weight", *formula)
        results["hidden"], slack = Result(x, dtype), half_eps * x.abs() + 1e-5
    if "norm_weight" in inputs:
        factor = factors(x, "norm_weight", options.eps, options.weight_offset)
        x, slack = x * factor, 2 * slack * factor.abs() + 1e-5
        results["normed"] = Result(Expected(x, slack), dtype)
        slack = slack + half_eps * x.abs()
    pairs = [
        (weight_values(inputs[w], inputs.get(scale)).double(), inputs.get(b, 0))
        for w, scale, b in zip(WEIGHTS, SCALES, BIASES, strict=True)
        if w in inputs
    ]
    if not pairs:
        return results

    def times(rows: Tensor, weight: Tensor) -> Tensor:
        return torch.stack([(weight * row).sum(1) for row in rows])

    sums = [times(x, weight) + bias for weight, bias in pairs]
    if options.activation:
        assert not results, "the slack does not pass through an activation"
        out = activate(options.activation, sums, LIMIT)
        expected = Expected(out, None if options.activation == "reglu" else 1e-5 * (1 + out.abs()))
    else:
        out = torch.cat(sums, 1) + inputs.get("residual", 0)
        slacks = torch.cat([times(slack, weight.abs()) for weight, _ in pairs], 1)
        expected = Expected(out, slacks if results else None)
    return {"out": Result(expected, torch.float32 if options.out_fp32 else dtype), **results}


def fp8_cases(dtype: str, least: int, most: int) -> list[LinearCase]:
    def case(tokens: int, k: int, scalings: dict[int, str], *given: str, **more: Any) -> LinearCase:
        heights = tuple(scalings) * (1 + ("activation" in more))
        kinds = tuple(scalings[x] for x in heights)
        return LinearCase(dtype, tokens, k, heights, given, scalings=kinds, **more)

    blocks, mixed = "128x128", {9: "row", 5: "1x128", 7: "128x128"}
    cases = [
        case(most - 1, 272, mixed, "norm", "branch", *BIASES, "residual", padded=True, row_warps=4),
        case(least, 16, {1: "tensor"}),
        case(most, 2192, {17: blocks, 3: "row"}, "bias1", fp32=("out",), padded=True, row_warps=1),
        case(least, 144, {131: blocks}, activation="reglu", row_warps=2, block_columns=66),
        case(most, 528, {3: "row", 130: blocks}, row_warps=4, stages=2, block_columns=133),
        case(least, 4112, {5: "1x128"}, "norm"),
        case(least, 1040, {2048: blocks, 520: blocks, 264: "row"}, *BIASES, block_columns=4),
        case(most - 3, 14352, {150: blocks}, "residual", fp32=("out",), block_columns=4),
    ]
    return cases if most == 8 else [*cases, case(35, 48, {9: "row"}, "residual")]


def nibble_cases(stored: DecodeFormat, dtype: str, least: int, most: int) -> list[LinearCase]:
    """A row with an odd number of scales starts the next within a word."""
    small, large = (128, 0) if stored.span == 128 else (32, 64)

    def case(
        tokens: int,
        k: int,
        heights: tuple[int, ...],
        kind: tuple[int, bool, str],
        *given: str,
        **more: Any,
    ) -> LinearCase:
        quantization = Quantization(stored.values, *kind)
        return LinearCase(dtype, tokens, k, heights, given, quantization=quantization, **more)

    plain, with_zeros = (small, False, "bf16"), (small, True, "fp16")
    wide, wide_with_zeros = (large, False, "fp16"), (large, True, "bf16")
    everything = "norm", "branch", *BIASES, "residual"
    return [
        case(most - 1, 544, (9, 5, 7), plain, *everything, padded=True, row_warps=4),
        case(least, 96, (1,), wide),
        case(most, 2208, (17, 3), with_zeros, "bias1", fp32=("out",), padded=True, row_warps=1),
        case(
            least, 160, (41, 41), wide_with_zeros, activation="reglu", row_warps=2, block_columns=41
        ),
        case(most, 544, (3, 70), wide, row_warps=4, block_columns=73),
        case(least, 2880, (2048, 520, 264), plain, *BIASES, block_columns=4),
        case(least, 4128, (1500,), with_zeros, "norm", block_columns=4),
        case(most - 3, 14368, (150,), plain, "residual", fp32=("out",), block_columns=4),
        case(19, 160, (9,), plain, "residual"),
    ]


def edge_cases(kernel: str) -> list[LinearCase]:
    name, size, dtype = kernel.rsplit("_", 2)
    most = int(size)
    least, case = 1 if most == 8 else most // 2 + 1, functools.partial(LinearCase, dtype)
    if (stored := DECODE_FORMATS[name]).values == "fp8":
        return fp8_cases(dtype, least, most)
    if stored.values:
        return nibble_cases(stored, dtype, least, most)
    norms, addends = ("norm", "branch"), (*BIASES, "residual")
    cases = [
        case(most - 1, 136, (9, 5, 7), (*norms, *addends), padded=True, row_warps=4),
        case(least, 8, (1,)),
        case(most, 1160, (17, 3), ("bias1", "residual"), ("bias", "residual", "out"), padded=True),
        case(least, 520, (21, 21), ("bias0", "bias1"), activation="reglu", row_warps=2),
        case(most, 264, (70, 33, 30), addends, row_warps=4, stages=2, block_columns=133),
        case(least, 72, (50, 50), activation="reglu", row_warps=1, block_columns=50),
        case(least, 2056, (5,), ("norm",), ("out",)),
        case(most, 328, (40,), ("branch",), row_warps=2, block_columns=40),
    ]
    smooth = (x for x in GATED if x != "reglu")
    cases += [case(least, 16, (3, 3), ("bias0",), activation=x) for x in smooth]
    if most == 8:
        cases += [case(3, 2120, (), norms, padded=True), case(2, 8, (), ("norm",))]
    if most == 32:
        cases += [case(67, 72, (20,), ("residual",)), case(35, 24, (9,), norms)]
    return [
        *cases,
        case(least, 1032, (2048, 520, 520), BIASES, block_columns=4),
        case(most, 264, (4500, 4500), activation="reglu", block_columns=4),
        case(most - 3, 14344, (150,), ("residual",), ("out",), block_columns=4),
    ]
