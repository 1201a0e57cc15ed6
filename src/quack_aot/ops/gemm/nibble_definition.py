"""4-bit weights in plain PyTorch. `core/nibbles.py` has their layout."""

import torch
from torch import Tensor

from ...core.formats import INT4, MXFP4, OperandFormat
from ...core.nibbles import UNIT, UNIT_BYTES, group_size
from .scaled_steps import Scaled


def packed_codes(codes: Tensor) -> Tensor:
    """The data, in uint8, of codes from 0 to 15 that are (..., N, K)."""
    *rows, k = codes.shape
    # k is 16 * a + 8 * b + 2 * t + c. Byte 2 * c + a of word t has it, in nibble b.
    units = codes.to(torch.uint8).reshape(-1, 2, 2, 4, 2)
    pairs = units[:, :, 0] | units[:, :, 1] << 4
    return pairs.permute(0, 2, 3, 1).reshape(*rows, k // UNIT * UNIT_BYTES)


def codes_of(data: Tensor) -> Tensor:
    """The inverse of `packed_codes`."""
    *rows, size = data.shape
    pairs = data.view(torch.uint8).reshape(-1, 4, 2, 2).permute(0, 3, 1, 2)
    return torch.stack([pairs & 15, pairs >> 4], 2).reshape(*rows, 2 * size)


def operand_format(scale: Tensor) -> OperandFormat:
    return MXFP4 if scale.dtype == torch.uint8 else INT4


def dequantized(weight: Scaled) -> Tensor:
    """In fp32, which holds every value exactly."""
    codes, along = codes_of(weight.data), weight.data.dim() - 1
    k, groups = codes.shape[-1], weight.scale.shape[along]
    if not codes.numel():
        return codes.float()
    size = group_size(k, groups)
    assert size is not None, "the weight's checks have seen to that"
    grouped = torch.nn.functional.pad(codes, (0, groups * size - k)).unflatten(-1, (groups, size))
    values = operand_format(weight.scale).decode(grouped, weight.scale.unsqueeze(along + 1))
    return values.flatten(-2)[..., :k].contiguous()
