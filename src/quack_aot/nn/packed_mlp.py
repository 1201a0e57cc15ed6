"""`mlp_func` on packed weights."""

from typing import Any

import torch
from torch import Tensor

from ..ops.arguments import check_tensor_types
from ..ops.routing import autocast_dtype, cast
from .activation import activated, check_activation, in_halves
from .linear import linear_func
from .mlp_checks import check_mlp
from .packed_linear import like


def packed_mlp(
    tensors: Any, name: str | None, limit: float | None, concat: bool, recompute: bool, fuse: bool
) -> Tensor:
    """With a packed weight, each layer and the activation are calls of their own."""
    x, w1, w2, w_up, b1, b_up, b2 = tensors
    act = name, limit, in_halves(concat, w_up, b_up)
    check_activation(*act)

    def layers(x: Tensor) -> Tensor:
        pre = linear_func(x, w1, b1, fuse)
        if w_up is not None:
            pre = torch.cat((pre, linear_func(x, w_up, b_up, fuse)), -1)
        return linear_func(activated(pre, act), w2, b2, fuse)

    try:
        if w_up is not None and w_up.shape != w1.shape:
            raise ValueError("weight1 and weight_up differ in shape")
        if recompute and torch.is_grad_enabled():
            from torch.utils.checkpoint import checkpoint  # noqa: PLC0415  (it may import sympy)

            return checkpoint(layers, x, use_reentrant=False, preserve_rng_state=False)
        return layers(x)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        check_tensor_types({"x": x})
        dtype = autocast_dtype(x)
        x = cast(x, dtype) if dtype else x
        check_mlp(x, *[like(w, x) for w in (w1, w2, w_up)], b1, b_up, b2, act, dtype)
        raise
