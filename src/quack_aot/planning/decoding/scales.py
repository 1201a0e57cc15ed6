"""The scales of an FP8 weight, as the decode kernels read them."""

from typing import NamedTuple

from ...core.quantize import BLOCK
from ...core.rounding import ceil_div
from ..tensors import Layout, type_name

DEPTH_MULTIPLE = 16
"""The FP8 elements of one load. K is a multiple of it."""


class ScaleSteps(NamedTuple):
    """Strides in bytes, which are 0 along a size of 1."""

    expert: int = 0
    row: int = 0
    k: int = 0
    shift: int = 0
    """From a row of the weight to its row of scales."""


def scale_steps(weight: Layout, scale: Layout) -> ScaleSteps:
    steps = (4 * x * (size > 1) for size, x in zip(scale.shape, scale.strides, strict=True))
    expert, row, k = (0, *steps)[-3:]
    is_by_row = scale.shape[-2] == weight.shape[-2]
    return ScaleSteps(expert, row, k, 0 if is_by_row else BLOCK.bit_length() - 1)


def can_read_scaled(weight: Layout, scale: Layout | None) -> bool:
    """Whether the types and the sizes fit: any of the kinds of scale that `gemm_scaled` takes."""
    if scale is None or (type_name(weight.dtype), type_name(scale.dtype)) != ("e4m3", "fp32"):
        return False
    *experts, n, k = weight.shape
    sizes = *({1, x} for x in experts), {1, n, ceil_div(n, BLOCK)}, {1, ceil_div(k, BLOCK)}
    return (
        len(scale.shape) == len(sizes)
        and all(size in allowed for size, allowed in zip(scale.shape, sizes, strict=True))
        and k % DEPTH_MULTIPLE == 0
    )
