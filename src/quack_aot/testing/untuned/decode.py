"""The edge cases of the experts' decode kernels. Each runs both, on integers.

So with an activation that is made of products and `relu`, the results are exact.
"""

import enum
import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...core.activations import GATED
from ...core.decode import ACTIVATIONS
from ...core.formats import NIBBLE_FORMATS
from ...ops.experts.decode import DECODE, DecodeOptions
from ...ops.experts.layer_spec import ExpertOptions
from ...ops.gemm.definition import Activation, interleaved
from ...ops.quantize.definition import weight_values
from ...planning.experts.decode import SCALES
from .. import tensors
from ..checks import Expected
from ..tensors import Fill, TensorSpec, converted
from ..views import DENSE, View
from ..w4_weights import Quantization
from .case import PADDED, STRIDED, OpCall, Result, UntunedCase
from .fp8_weights import fp8_weight

EXACT = (None, "relu", "relu_sq", "reglu")
ALPHA = 0.25
"""It keeps the results within fp16's range."""


class Choices(enum.Enum):
    RANDOM = "a token may choose an expert twice"
    ALL_ON_ONE = "the last expert"
    SOME_OUTSIDE = "every second index is out of range, and its scale is NaN"
    ALL_OUTSIDE = "no expert runs"


@dataclass(frozen=True)
class DecodeCase(UntunedCase):
    dtype: str
    orders: str
    """Of the two weights, as `View` names them."""
    tokens: int
    top_k: int
    experts: int
    hidden: int
    width: int
    activation: str | None = "reglu"
    choices: Choices = Choices.RANDOM
    given: tuple[str, ...] = ()
    """Any of the biases, `plus` and `weight_up`."""
    fp32: tuple[str, ...] = ()
    concat_layout: bool = False
    padded: bool = False
    """The matrices' lines have gaps, and the small tensors are strided."""
    index_dtype: torch.dtype = torch.int64
    scales_dtype: torch.dtype = torch.float32
    scaling: str = ""
    """Of the weights, if they are in FP8."""
    quantization: Quantization | None = None
    """Of the weights, if they are in 4 bits."""
    doubled: bool = False
    """MXFP4's scales, so that some exceed 2 and take the kernels' other branch."""

    @property
    def work(self) -> int:
        return 3 * min(self.experts, self.tokens * self.top_k) * self.hidden * self.width

    @property
    def options(self) -> ExpertOptions:
        return ExpertOptions(self.activation, 3.0, self.concat_layout, alpha=ALPHA)

    def routing(self, view: View) -> tuple[Tensor, Tensor]:
        shape = self.tokens, self.top_k
        scales = TensorSpec(view, True, Fill.POWERS_OF_TWO).make(shape, self.dtype)
        index = converted(scales, self.index_dtype).random_(self.experts)
        if self.choices is Choices.ALL_ON_ONE:
            index.fill_(self.experts - 1)
        if self.choices in (Choices.SOME_OUTSIDE, Choices.ALL_OUTSIDE):
            # The last two are valid in their low bits.
            limits = torch.iinfo(self.index_dtype)
            bad = torch.tensor([-1, self.experts, limits.min, limits.max // 2 + 2]).to(index)
            places = torch.arange(index.numel(), device=index.device).view(shape)
            outside = (places % 2 == 0) | (self.choices is Choices.ALL_OUTSIDE)
            index.copy_(torch.where(outside, bad[places // 2 % len(bad)], index))
            scales.masked_fill_(outside, torch.nan)
        return index, converted(scales, self.scales_dtype)

    def inputs(self) -> dict[str, Tensor]:
        matrix, small = (PADDED, STRIDED) if self.padded else (DENSE, DENSE)
        first, second = (matrix._replace(order=x) for x in self.orders)
        n = self.width * (1 + (self.activation in GATED))
        rows = self.width if "weight_up" in self.given else n
        shapes_and_views = {
            "x": ((self.tokens, self.hidden), matrix),
            "weight1": ((self.experts, rows, self.hidden), first),
            "weight2": ((self.experts, self.hidden, self.width), second),
            "weight_up": ((self.experts, rows, self.hidden), first),
            "bias1": ((self.experts, n), small),
            "bias2": ((self.experts, self.hidden), small),
            "plus": ((self.tokens, self.hidden), small),
        }
        found = {
            name: TensorSpec(view, name in self.fp32).make(shape, self.dtype)
            for name, (shape, view) in shapes_and_views.items()
            if name in ("x", "weight1", "weight2", *self.given)
        }
        for name in (x for x in SCALES if x in found and self.scaling):
            found[name], found[SCALES[name]] = fp8_weight(
                found[name].shape, self.scaling, self.padded
            )
        for name in (x for x in SCALES if x in found):
            if self.quantization:
                packed = self.quantization._replace(padded=self.padded).weight(found[name].shape)
                found[name], found[SCALES[name]] = packed.data, packed.scale.add_(int(self.doubled))
        found["top_k_index"], found["top_k_weights"] = self.routing(small)
        return found

    def call(self) -> OpCall:
        inputs, dtype = self.inputs(), tensors.TORCH_DTYPES[self.dtype]
        out, preact = reference(inputs, self.options)
        results = {"out": Result(out, inputs.get("plus", inputs["x"]).dtype)}
        if store_preact := self.choices in (Choices.RANDOM, Choices.ALL_ON_ONE):
            order = inputs["top_k_index"].flatten().argsort(stable=True)
            results["preact"] = Result(Expected(preact.flatten(0, 1)[order]), dtype)
        return OpCall(DECODE, inputs, DecodeOptions(self.options, store_preact), results, True)


def reference(inputs: dict[str, Tensor], options: ExpertOptions) -> tuple[Expected, Tensor]:
    """The result, and each choice's pre-activation. A smooth activation may round either way."""
    x, index = inputs["x"], inputs["top_k_index"]
    inside = (index >= 0) & (index < len(inputs["weight1"]))

    def chosen(name: str) -> Tensor:
        values = weight_values(inputs[name], inputs.get(f"{name}_scale"))
        return values[index * inside].double()

    def times(weight: Tensor, rows: Tensor) -> Tensor:
        return (weight * rows[..., None, :]).sum(-1)

    products = [times(chosen(y), x[:, None]) for y in ("weight1", "weight_up") if y in inputs]
    preact = options.alpha * interleaved(products, options.concat_layout)
    if "bias1" in inputs:
        preact += interleaved([chosen("bias1")], options.concat_layout or "weight_up" in inputs)
    postact = Activation(options.activation, options.limit)(preact).to(x.dtype)
    y = times(chosen("weight2"), postact) + (chosen("bias2") if "bias2" in inputs else 0)
    scales = inputs["top_k_weights"].where(inside, 0)[..., None]
    out = (scales * y).sum(1) + inputs.get("plus", 0)
    if options.activation in EXACT:
        return Expected(out), preact
    sizes = scales * times(chosen("weight2").abs(), postact.abs())
    return Expected(out, torch.finfo(x.dtype).eps * sizes.sum(1) + 1e-4), preact


def fp8_cases(dtype: str) -> list[DecodeCase]:
    """The larger ones have no gate, so that fp32 still holds their sums exactly."""
    case = functools.partial(DecodeCase, dtype, "nn", scaling="128x128")
    extras, outside = ("bias1", "bias2", "plus"), Choices.SOME_OUTSIDE
    return [
        case(3, 2, 3, 144, 16, given=extras, concat_layout=True, padded=True, scaling="1x128"),
        case(1, 1, 1, 16, 16, None, scaling="tensor"),
        case(2, 1, 2, 16, 144, concat_layout=True),
        case(5, 3, 4, 32, 48, choices=outside, given=("weight_up",), padded=True, scaling="row"),
        case(9, 1, 1, 16, 80),
        case(1, 2, 2, 144, 272, "relu", given=extras),
        case(2, 1, 2, 2320, 16, "relu"),
        case(16, 4, 24, 272, 2320, "relu", given=extras),
    ]


def nibble_cases(values: str, dtype: str) -> list[DecodeCase]:
    """A gate is clamped, which keeps the results within fp16's range."""

    def case(kind: tuple[int, bool, str], *sizes: Any, **more: Any) -> DecodeCase:
        plain = DecodeCase(dtype, "nn", *sizes, **more)
        return replace(plain, quantization=Quantization(values, *kind))

    extras, outside, gated = ("bias1", "bias2", "plus"), Choices.SOME_OUTSIDE, "swiglu_oai"
    is_mxfp4 = values == "mxfp4"
    return [
        case((32, False, "bf16"), 3, 2, 3, 160, 32, gated, given=extras, padded=True),
        case((0, False, "fp16"), 1, 1, 1, 32, 32, None),
        case((64, True, "fp16"), 2, 1, 2, 32, 160, gated, concat_layout=True, doubled=is_mxfp4),
        case((0, True, "bf16"), 5, 3, 2, 96, 32, gated, outside, ("weight_up",), padded=True),
        case((128, False, "fp16"), 9, 1, 1, 32, 416, "relu"),
        case((128, True, "bf16"), 1, 2, 2, 3232, 32, gated, given=extras),
        case((32, False, "bf16"), 2, 9, 2, 32, 800, gated),
        case((64, False, "bf16"), 8, 4, 40, 288, 1312, gated, given=extras),
    ]


def edge_cases(kernel: str) -> list[DecodeCase]:
    """Some give the other kernel's weight the other order. The last have many jobs a block."""
    _, product, layout, dtype = kernel.split("_")
    if layout == "fp8":
        return fp8_cases(dtype)
    if layout in NIBBLE_FORMATS:
        return nibble_cases(layout, dtype)
    own, other = ("n", "t") if layout == "nt" else ("t", "n")
    same = functools.partial(DecodeCase, dtype, 2 * own)
    mixed = functools.partial(DecodeCase, dtype, own + other if product == "up" else other + own)
    extras, choices = ("bias1", "bias2", "plus"), Choices
    cases = [
        same(3, 2, 3, 136, 72, given=extras, concat_layout=True, padded=True),
        same(1, 1, 1, 8, 8, None, scales_dtype=torch.bfloat16),
        mixed(5, 3, 4, 72, 40, choices=choices.SOME_OUTSIDE, given=extras, fp32=extras),
        same(4, 2, 2, 24, 24, "relu", choices.SOME_OUTSIDE, ("bias1",), index_dtype=torch.int32),
        same(2, 2, 3, 16, 16, choices=choices.ALL_OUTSIDE, given=("plus",)),
        mixed(9, 3, 5, 40, 24, choices=choices.ALL_ON_ONE, scales_dtype=torch.float16),
        same(2, 2, 2, 48, 40, given=("weight_up", "bias1"), padded=True, index_dtype=torch.int32),
        same(32, 8, 40, 8, 16, "relu_sq"),
        same(2, 70, 9, 16, 8),
    ]
    if product == "up":
        smooth = (x for x in ACTIVATIONS if x not in EXACT)
        cases += [same(2, 1, 2, 24, 16, x, given=("bias1",)) for x in smooth]
        cases += [same(2, 1, 2, 1096, 8), same(32, 8, 2, 8, 552, choices=choices.ALL_ON_ONE)]
        return [*cases, same(16, 4, 24, 72, 808, concat_layout=True)]
    return [*cases, same(2, 2, 2, 8, 2184), same(16, 4, 24, 4360, 16, "relu", given=extras)]
