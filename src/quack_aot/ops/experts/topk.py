"""The greatest elements of each row."""

import torch
from torch import Tensor

from ..arguments import check_tensor_types
from ..rows.checks import check_floats
from .router import Routing, check_routing, route


def topk(x: Tensor, k: int, softmax: bool = False) -> tuple[Tensor, Tensor]:
    """The k greatest values along the last dimension, in falling order, and their int32 indices.

    Of equal values the one with the lowest index comes first. NaN is greater than any number.

    Args:
        x: bf16, fp16 or fp32, with rows of up to 8,192 elements.
        softmax: Return the softmax of the k values in their place.
    """
    check_tensor_types({"x": x})
    check_floats(x)
    if isinstance(k, bool) or not isinstance(k, (int, torch.SymInt)):
        raise TypeError(f"k must be an int, got {type(k).__name__}")
    routing = Routing(k, "softmax" if softmax else "none", renormalise=bool(softmax))
    if x.dim() == 2:
        return route(x, routing, index_dtype=torch.int32)
    check_routing(routing, x.shape[-1])
    values, indices = route(x.reshape(-1, x.shape[-1]), routing, index_dtype=torch.int32)
    return values.view(*x.shape[:-1], k), indices.view(*x.shape[:-1], k)
