"""Rounding a weight to the nearest values of a 4-bit format, in plain PyTorch."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...core.nibbles import UNIT
from ..gemm.nibble_definition import packed_codes
from ..gemm.scaled_steps import Scaled

BY_CHANNEL = -1
"""The group size that gives a whole row one scale."""
MIDDLE, LARGEST_CODE = 8, 15
"""Of int4's codes. The middle one stands for 0, unless there are zero points."""
E2M1_LARGEST = 6.0
E8M0_BIAS, E8M0_NAN = 127, 255
ELEMENTS_AT_ONCE = 2**22
"""It bounds the temporaries."""


def round_to_int4(weight: Tensor, group_size: int, zero_points: bool) -> Scaled:
    """The scales are in the weight's dtype, or in bf16 for fp32."""
    size = weight.shape[-1] if group_size == BY_CHANNEL else group_size
    dtype = torch.bfloat16 if weight.dtype == torch.float32 else weight.dtype
    rounding = with_zero_points if zero_points else symmetric
    return by_groups(weight, size, torch.int8, lambda groups: rounding(groups, dtype))


def round_to_mxfp4(weight: Tensor, group_size: int, zero_points: bool) -> Scaled:
    return by_groups(weight, UNIT, torch.uint8, microscaled)


def by_groups(
    weight: Tensor, size: int, dtype: torch.dtype, rounding: Callable[[Tensor], Scaled]
) -> Scaled:
    """`rounding` takes (rows, groups, size) in fp32. It gives a code for each, and the scales."""
    inputs, data, scales = weight.shape[-1], [], []
    for matrix in weight if weight.ndim == 3 and len(weight) else [weight.flatten(0, -2)]:
        for rows in matrix.split(max(1, ELEMENTS_AT_ONCE // inputs)):
            part = rounding(pad(rows.float(), (0, -inputs % size)).unflatten(1, (-1, size)))
            data.append(packed_codes(part.data.flatten(1)[:, :inputs].to(torch.uint8)))
            scales.append(part.scale)
    whole = (torch.cat(x).unflatten(0, weight.shape[:-1]) for x in (data, scales))
    return Scaled(next(whole).view(dtype), next(whole))


def symmetric(groups: Tensor, dtype: torch.dtype) -> Scaled:
    """Only -8 lies that far from 0, so the scale has the sign that puts the extreme value there."""
    low, high = groups.aminmax(dim=-1)
    scale = (low.where(-low >= high, high) / -MIDDLE).to(dtype)
    return Scaled(nearest_codes(groups, scale, MIDDLE), scale)


def with_zero_points(groups: Tensor, dtype: torch.dtype) -> Scaled:
    """The codes span the group's values, and 0."""
    low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    count = torch.full_like(low, LARGEST_CODE)  # a GPU divides by a number less exactly
    scale = (high / count - low / count).to(dtype)
    zero = nearest_codes(-low[..., None], scale, 0)
    return Scaled(
        nearest_codes(groups, scale, zero), torch.cat((scale[..., None], zero.to(dtype)), -1)
    )


def nearest_codes(groups: Tensor, scale: Tensor, zero: Tensor | int) -> Tensor:
    steps = (groups / scale[..., None]).nan_to_num_(0.0).round_()
    return steps.add_(zero).clamp_(0, LARGEST_CODE)


def microscaled(groups: Tensor) -> Scaled:
    """The scale is the least power of two under which nothing is clipped. Ties go to even codes."""
    sizes = groups.abs()
    largest = sizes.amax(-1)
    fraction, exponent = largest.frexp()
    exponent = exponent - 3 + (fraction > E2M1_LARGEST / 8).int()
    exponent = exponent.clamp(min=-E8M0_BIAS).where(largest > 0, -E8M0_BIAS)
    sizes = sizes * ((E8M0_BIAS - exponent) << 23).view(torch.float32)[..., None]
    # Values lie 0.5 apart up to 2, then 1 apart up to 4, and then 2 apart.
    codes = (sizes * 2).round().minimum(sizes.round() + 2).minimum((sizes / 2).round() + 4)
    codes = codes.nan_to_num_(0.0, 0.0) + 8 * groups.signbit()
    scale = (exponent + E8M0_BIAS).where(largest.isfinite(), E8M0_NAN)
    return Scaled(codes, scale.to(torch.uint8))
