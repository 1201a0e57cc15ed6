"""The formats of a packed weight. Each is one record, and is known by the dtype of its data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...core.archs import ARCHS, CARD_ARCHS
from ...core.errors import UnsupportedDeviceError
from ...core.nibbles import GROUP_SIZES, UNIT
from ...core.quantize import BLOCK
from ...runtime.chain import Steps
from ...runtime.launch import device_at
from ..arguments import DTYPE_NAMES
from ..decoding.linear import SCHEDULE, linear
from ..gemm import nibble_definition, nibble_steps, scaled_steps
from ..gemm.grouped_steps import Activated, ActivationSpec
from ..gemm.scaled_steps import Scaled
from ..quantize.definition import dequantized
from ..quantize.fp8 import quantize_fp8
from ..quantize.records import Wanted, scale_shape
from ..quantize.steps import dequantize, quantize
from .rounding import BY_CHANNEL, round_to_int4, round_to_mxfp4

E8M0 = tuple(filter(None, [getattr(torch, "float8_e8m0fnu", None)]))
"""The dtype, if this release of PyTorch has it."""


@dataclass(frozen=True, kw_only=True, eq=False)
class WeightFormat:
    """Its functions take and give a weight as `Scaled`. The last six are steps of a chain."""

    name: str
    dtype: torch.dtype
    per_element: int
    """How many values along K an element of the data holds."""
    multiple: int
    """What K must be a multiple of."""
    group_sizes: tuple[int, ...]
    """How many values along K may share a scale. The first is the default."""
    has_zero_points: bool = False
    """Whether a weight may have them."""
    op: str
    """The entry in `core.ops.OPS` that a card needs kernels for."""
    scale_dtypes: tuple[torch.dtype, ...]
    scale_shapes: Callable[[Sequence[int]], list[tuple[int, ...]]]
    """Those that a weight of this shape may have."""
    pack: Callable[[Tensor, int, bool], Scaled]
    """(weight, group size, whether with zero points)"""
    decode: Callable[[Scaled], Tensor]
    """The definition: fp32 values."""
    unpack: Callable[..., Tensor]
    """(steps, weight, dtype, out) -> its values in 16 bits."""
    operand: Callable[..., Any]
    """(steps, x, index) -> x's rows, or those that `index` names, as the next two take them."""
    product: Callable[..., Tensor]
    """As `scaled_steps.product`."""
    activated: Callable[..., Any]
    """As `scaled_steps.activated`."""
    unpacks: Callable[..., bool] = lambda steps, rows, weights, dtype: False
    """Whether so many rows are better served by `unpack` and a 16-bit GEMM than by those two."""
    few_rows: Callable[..., Tensor]
    """(steps, x, weights, **options) -> x, as it is, times weights that lie side by side. The
    options are those of a decode layer's GEMM."""

    def group_size(self, asked: int | None, zero_points: bool) -> int:
        """Raises for options that the format does not have."""
        if zero_points and not self.has_zero_points:
            raise ValueError(f"{self.name!r} has no zero points")
        if asked is not None and (type(asked) is not int or asked not in self.group_sizes):
            known = " or ".join(map(str, self.group_sizes))
            raise ValueError(f"group_size is {asked!r}; for {self.name!r} it must be {known}")
        return asked or self.group_sizes[0]

    def check_inputs(self, name: str, inputs: int) -> None:
        if self.multiple > 1 and (inputs % self.multiple or not inputs):
            raise ValueError(
                f"{name} has {inputs} inputs; {self.name} takes a multiple of {self.multiple}"
            )

    def check_device(self, place: torch.device) -> None:
        device = device_at(place, "the weight")
        if device is not None and self.op not in ARCHS[device.gpu.arch].ops:
            others = " and ".join(name for name, x in CARD_ARCHS.items() if self.op in x.ops)
            raise UnsupportedDeviceError(
                f"the {device.gpu.name} is {device.gpu.arch}, which has no kernels for "
                f"{self.name} weights; there are some for {others}"
            )


def has_few_rows(steps: Steps, rows: int) -> bool:
    """Never inside `batch_invariant()`, as the number of rows would then decide the bits."""
    return not steps.invariant and 0 < rows <= SCHEDULE.most_tokens


def few_rows_product(steps: Steps, x: Tensor, weights: Sequence[Scaled], **options: Any) -> Tensor:
    scales = [y.scale for y in weights]
    return linear(steps, x, [y.data for y in weights], scales=scales, **options).out


BLOCK_FP8 = WeightFormat(
    name="fp8",
    dtype=torch.float8_e4m3fn,
    per_element=1,
    multiple=1,
    group_sizes=(BLOCK,),
    op="scaled",
    scale_dtypes=(torch.float32, *DTYPE_NAMES, *E8M0),
    scale_shapes=lambda shape: [scale_shape(shape, "128x128")],
    pack=lambda weight, group_size, zero_points: Scaled(*quantize_fp8(weight, "128x128")),
    decode=dequantized,
    unpack=dequantize,
    operand=lambda steps, x, index=None: quantize(steps, x, Wanted("1x128"), index=index).rows,
    product=scaled_steps.product,
    activated=scaled_steps.activated,
    few_rows=few_rows_product,
)


def int4_scale_shapes(shape: Sequence[int]) -> list[tuple[int, ...]]:
    counts = [*(-(-shape[-1] // size) for size in GROUP_SIZES), 1]
    return [(*shape[:-1], count, *pair) for pair in ((), (2,)) for count in counts]


def nibble_product(
    steps: Steps, rows: Any, weight: Scaled, *, bias: Tensor | None = None, **options: Any
) -> Tensor:
    x, index = rows
    assert index is None, "only an activated GEMM gathers"
    return nibble_steps.product(steps, x, [weight.transposed()], biases=[bias], **options)


def nibble_activated(
    steps: Steps,
    rows: Any,
    weight: Scaled,
    activation: ActivationSpec,
    *,
    weight_up: Scaled | None = None,
    dtype: torch.dtype | None = None,
    **options: Any,
) -> Activated:
    """The results have x's dtype."""
    x, index = rows
    options |= {"index": index, "weight_up": weight_up and weight_up.transposed()}
    return nibble_steps.activated(steps, x, weight.transposed(), activation, **options)


NIBBLES: dict[str, Any] = {
    "per_element": 2,
    "multiple": UNIT,
    "op": "gemm",
    "decode": nibble_definition.dequantized,
    "unpack": nibble_steps.unpack,
    "unpacks": nibble_steps.unpacks,
    "operand": lambda steps, x, index=None: (x, index),
    "product": nibble_product,
    "activated": nibble_activated,
    "few_rows": few_rows_product,
}
"""What the 4-bit formats share."""
GROUPED_INT4 = WeightFormat(
    name="int4",
    dtype=torch.int8,
    group_sizes=(*sorted(GROUP_SIZES, reverse=True), BY_CHANNEL),
    has_zero_points=True,
    scale_dtypes=tuple(DTYPE_NAMES),
    scale_shapes=int4_scale_shapes,
    pack=round_to_int4,
    **NIBBLES,
)
BLOCK_MXFP4 = WeightFormat(
    name="mxfp4",
    dtype=torch.uint8,
    group_sizes=(UNIT,),
    scale_dtypes=(torch.uint8,),
    scale_shapes=lambda shape: [(*shape[:-1], shape[-1] // UNIT)],
    pack=round_to_mxfp4,
    **NIBBLES,
)
FORMATS = {x.name: x for x in (BLOCK_FP8, GROUPED_INT4, BLOCK_MXFP4)}
BY_DTYPE = {x.dtype: x for x in FORMATS.values()}


def format_named(name: Any) -> WeightFormat:
    if not isinstance(name, str) or name not in FORMATS:
        known = " or ".join(map(repr, FORMATS))
        raise ValueError(f"format is {name!r}, which this release does not run; it must be {known}")
    return FORMATS[name]


def format_of(data: Any) -> WeightFormat:
    if data.dtype not in BY_DTYPE:
        known = " or ".join(map(str, BY_DTYPE))
        raise TypeError(f"a packed weight's data has dtype {data.dtype}; it must be {known}")
    return BY_DTYPE[data.dtype]


def shape_of(weight: Any) -> torch.Size:
    """Of the weight that this tensor is, or is the packed data of."""
    kind, shape = BY_DTYPE.get(weight.dtype), weight.shape
    if kind is None or kind.per_element == 1 or not shape:
        return shape
    return torch.Size((*shape[:-1], shape[-1] * kind.per_element))
