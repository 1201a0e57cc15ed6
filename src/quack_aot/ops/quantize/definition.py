"""Quantising and dequantising in plain PyTorch. The kernels give the same bits."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...core.formats import FP8
from ...core.quantize import LEAST_SCALE, SCALINGS
from ..gemm import nibble_definition
from ..gemm.definition import decoded
from ..gemm.scaled_steps import Scaled
from .records import scale_shape


def quantized(x: Tensor, scaling: str, dtype: torch.dtype) -> Scaled:
    """Inf counts as NaN, and NaN has no part in a scale."""
    x = x.float()
    x = x.where(x.isfinite(), torch.nan)
    largest = torch.finfo(dtype).max
    maxima = block_maxima(x.abs().nan_to_num(0.0), scaling)
    scale = (maxima / torch.full_like(maxima, largest)).clamp(min=LEAST_SCALE)
    data = decoded(FP8, x, scale.reciprocal(), -1).clamp(-largest, largest)
    return Scaled(data.to(dtype), scale)


def dequantized(x: Scaled) -> Tensor:
    """In fp32."""
    return decoded(FP8, x.data, x.scale, -1)


def weight_values(weight: Tensor, scale: Tensor | None) -> Tensor:
    """In fp32, of a weight that is in FP8 or in 4 bits if it has a scale."""
    if scale is None:
        return weight.float()
    decode = dequantized if weight.is_floating_point() else nibble_definition.dequantized
    return decode(Scaled(weight, scale))


def block_maxima(x: Tensor, scaling: str) -> Tensor:
    shape = scale_shape(x.shape, scaling)
    if not x.numel():
        return x.new_zeros(shape)
    if scaling == "tensor":
        return x.amax().view(shape)
    block = SCALINGS[scaling]
    rows, columns = block.rows or x.shape[-2], block.columns or x.shape[-1]
    x = pad(x, (0, -x.shape[-1] % columns, 0, -x.shape[-2] % rows))
    return x.reshape(*shape[:-1], rows, shape[-1], columns).amax((-3, -1))
