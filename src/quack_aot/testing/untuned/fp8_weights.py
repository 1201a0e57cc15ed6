"""FP8 weights for the decode kernels' cases. Their products with integers stay exact."""

import torch
from torch import Tensor

from ...ops.quantize.records import scale_shape
from ..tensors import Fill, TensorSpec, converted
from ..views import View

PADDED_BYTES = View(padding=16, pitch_multiple=16)
"""Aligned rows of FP8, with gaps between them."""


def fp8_weight(shape: tuple[int, ...], scaling: str, padded: bool) -> tuple[Tensor, Tensor]:
    """The data and the scales."""
    data = TensorSpec(PADDED_BYTES if padded else View()).make(shape, "bf16")
    scales = TensorSpec(View("t" if padded else "n", padding=padded), True, Fill.POWERS_OF_TWO)
    return converted(data, torch.float8_e4m3fn), scales.make(scale_shape(shape, scaling), "bf16")
