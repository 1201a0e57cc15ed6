"""The scales of FP8 and 4-bit weights, as the decode kernels read them."""

from typing import Any, NamedTuple

from ...core import nibbles
from ...core.quantize import BLOCK
from ...core.rounding import ceil_div
from ..tensors import Layout, type_name

DEPTH_MULTIPLE = 16
"""The FP8 elements of one load. K is a multiple of it."""
BYTES = "torch.uint8", "torch.int8"
NIBBLE_SCALES = {"bf16": "int4", "fp16": "int4", "torch.uint8": "mxfp4"}


def values_of(weight: Layout, scale: Layout | None) -> str:
    """The format that the two dtypes tell: `fp8`, `int4`, `mxfp4`, or else nothing."""
    types = type_name(weight.dtype), type_name(scale.dtype) if scale else ""
    if types == ("e4m3", "fp32"):
        return "fp8"
    return NIBBLE_SCALES.get(types[1], "") if types[0] in BYTES else ""


def depth_of(weight: Any) -> int:
    """The K of a tensor or of its layout. A byte holds two 4-bit values."""
    return int(weight.shape[-1]) * (1 + (type_name(weight.dtype) in BYTES))


class ScaleSteps(NamedTuple):
    """Strides in bytes, which are 0 along a size of 1."""

    expert: int = 0
    row: int = 0
    k: int = 0
    shift: int = 0
    """From a row of the weight to its row of scales."""


def scale_steps(weight: Layout, scale: Layout) -> ScaleSteps:
    rank, dimensions = len(weight.shape), zip(scale.shape, scale.strides, strict=True)
    steps = [scale.dtype.itemsize * x * (size > 1) for size, x in dimensions]
    expert, row, k = (0, *steps[:rank])[-3:]
    is_by_row = scale.shape[rank - 2] == weight.shape[-2]
    return ScaleSteps(expert, row, k, 0 if is_by_row else BLOCK.bit_length() - 1)


class Groups(NamedTuple):
    """A kernel's `GroupArgs`."""

    group_shift: int = 0
    group_bytes: int = 0
    group_bf16: bool = False


def groups_of(weight: Layout, scale: Layout | None) -> Groups:
    """Zeros unless the weight is in 4 bits."""
    if scale is None or values_of(weight, scale) == "fp8":
        return Groups()
    count, *zero_points = scale.shape[len(weight.shape) - 1 :]
    size = scale.dtype.itemsize * (1 + len(zero_points))
    return Groups(
        nibbles.group_shift(depth_of(weight), count), size, type_name(scale.dtype) == "bf16"
    )


def can_read_scaled(weight: Layout, scale: Layout | None) -> bool:
    """Whether the types and the sizes fit."""
    if scale is None or not (values := values_of(weight, scale)):
        return False
    return can_read_fp8(weight, scale) if values == "fp8" else can_read_nibbles(weight, scale)


def can_read_fp8(weight: Layout, scale: Layout) -> bool:
    """With any of the kinds of scale that `gemm_scaled` takes."""
    *experts, n, k = weight.shape
    sizes = *({1, x} for x in experts), {1, n, ceil_div(n, BLOCK)}, {1, ceil_div(k, BLOCK)}
    return (
        len(scale.shape) == len(sizes)
        and all(size in allowed for size, allowed in zip(scale.shape, sizes, strict=True))
        and k % DEPTH_MULTIPLE == 0
    )


def can_read_nibbles(weight: Layout, scale: Layout) -> bool:
    """A row's scales have no gaps, and one with a zero point fills an aligned word."""
    along, k = len(weight.shape) - 1, depth_of(weight)
    if k % nibbles.UNIT or scale.shape[:along] != weight.shape[:along] or len(scale.shape) == along:
        return False
    count, *pair = scale.shape[along:]
    size, steps = nibbles.group_size(k, count), scale_steps(weight, scale)
    if values_of(weight, scale) == "mxfp4":
        has_groups = size == nibbles.UNIT and not pair
    else:
        has_groups = size is not None and (not pair or (pair == [2] and scale.strides[-1] == 1))
    step = groups_of(weight, scale).group_bytes
    is_aligned = not any(x % step for x in (scale.misalignment, steps.expert, steps.row))
    return has_groups and is_aligned and steps.k == step * (count > 1)
