"""The formats of a packed weight. Each is one record, and is known by the dtype of its data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...core.archs import ARCHS, CARD_ARCHS
from ...core.errors import UnsupportedDeviceError
from ...core.quantize import BLOCK
from ...runtime.chain import Steps
from ...runtime.launch import device_at
from ..decoding.linear import SCHEDULE, linear
from ..gemm import scaled_steps
from ..gemm.scaled_steps import Scaled
from ..quantize.definition import dequantized
from ..quantize.fp8 import quantize_fp8
from ..quantize.records import Wanted, scale_shape
from ..quantize.steps import dequantize, quantize


@dataclass(frozen=True, kw_only=True, eq=False)
class WeightFormat:
    """Its functions take and give a weight as `Scaled`. The last five are steps of a chain."""

    name: str
    dtype: torch.dtype
    group_sizes: tuple[int, ...]
    """How many elements along K may share a scale. The first is the default."""
    op: str
    """The entry in `core.ops.OPS` that a card needs kernels for."""
    scale_shape: Callable[[Sequence[int]], tuple[int, ...]]
    pack: Callable[[Tensor], Scaled]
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
    few_rows: Callable[..., Tensor]
    """(steps, x, weights, **options) -> x, as it is, times weights that lie side by side. The
    options are those of a decode layer's GEMM."""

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


def fp8_on_few_rows(steps: Steps, x: Tensor, weights: Sequence[Scaled], **options: Any) -> Tensor:
    scales = [y.scale for y in weights]
    return linear(steps, x, [y.data for y in weights], scales=scales, **options).out


BLOCK_FP8 = WeightFormat(
    name="fp8",
    dtype=torch.float8_e4m3fn,
    group_sizes=(BLOCK,),
    op="scaled",
    scale_shape=lambda shape: scale_shape(shape, "128x128"),
    pack=lambda weight: Scaled(*quantize_fp8(weight, "128x128")),
    decode=dequantized,
    unpack=dequantize,
    operand=lambda steps, x, index=None: quantize(steps, x, Wanted("1x128"), index=index).rows,
    product=scaled_steps.product,
    activated=scaled_steps.activated,
    few_rows=fp8_on_few_rows,
)
FORMATS = {x.name: x for x in (BLOCK_FP8,)}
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
