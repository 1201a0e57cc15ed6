"""Two linear layers with an activation between them."""

import math

from torch import Tensor

from ..core.activations import GATED, activate
from .linear import linear_func


def mlp_func(
    x: Tensor,
    weight1: Tensor,
    weight2: Tensor,
    activation: str | None,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    fuse_grad_accum: bool = False,
    tuned: bool = True,
    recompute: bool = False,
    concat_layout: bool = False,
    *,
    weight_up: Tensor | None = None,
    bias_up: Tensor | None = None,
    limit: float | None = None,
) -> Tensor:
    """activation(x @ weight1.T + bias1) @ weight2.T + bias2."""
    pre = linear_func(x, weight1, bias1)
    parts = [pre]
    if weight_up is not None:
        parts.append(linear_func(x, weight_up, bias_up))
    elif activation in GATED:
        parts = list(pre.chunk(2, -1)) if concat_layout else [pre[..., ::2], pre[..., 1::2]]
    post = activate(activation, [part.float() for part in parts], limit or math.inf)
    return linear_func(post.to(pre.dtype), weight2, bias2)
