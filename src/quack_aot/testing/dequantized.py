"""The reference for a quantised model: an ordinary one with the values of its packed weights."""

import torch
from torch import nn

from ..nn.packed_modules import packed_names, packed_weight


def dequantized(quantized: nn.Module, plain: nn.Module) -> nn.Module:
    """`plain`, with the values of `quantized`'s packed weights in the place of its own.

    The two have the same modules. Each new weight is frozen, and has the dtype of the old one.
    """
    for packed, module in zip(quantized.modules(), plain.modules(), strict=True):
        for name in packed_names(packed):
            dtype = getattr(module, name).dtype
            decoded = torch.float32 if dtype == torch.float64 else dtype
            values = packed_weight(packed, name).dequantize(decoded).to(dtype)
            values = values.mT if getattr(module, "is_transposed", False) else values
            setattr(module, name, nn.Parameter(values, requires_grad=False))
    return plain
