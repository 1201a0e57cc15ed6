"""`experts_func`: each token through the experts that were chosen for it."""

from typing import Any

from torch import Tensor

from ..ops.arguments import check_tensor_types
from ..ops.experts.layer_checks import check_layer
from ..ops.experts.layer_definition import define
from ..ops.experts.layer_spec import INPUTS, WEIGHTS, ExpertOptions
from ..ops.quack_arguments import own_activation
from ..ops.routing import autocast_dtype, cast, no_autocast


def experts_func(
    x: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    weight1: Tensor,
    weight2: Tensor,
    activation: str | None = "swiglu",
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    *,
    concat_layout: bool = False,
    limit: float | None = None,
    plus: Tensor | None = None,
) -> Tensor:
    """For each token, the sum over its choices of a weight times an expert's `mlp_func`."""
    values: Any = x, top_k_index, top_k_weights, weight1, weight2, None, bias1, bias2, plus
    tensors = {name: y for name, y in zip(INPUTS, values, strict=True) if y is not None}
    check_tensor_types(tensors)
    if dtype := autocast_dtype(x):
        tensors |= {name: cast(tensors[name], dtype) for name in ("x", *WEIGHTS) if name in tensors}
    options = ExpertOptions(own_activation(activation), limit, bool(concat_layout))
    check_layer(tensors, options)
    with no_autocast():
        return define(tensors, options)
