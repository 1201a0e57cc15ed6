"""Explaining a call of `mlp_func` that failed."""

from typing import Any

from ..core.activations import GATED
from ..ops.arguments import check_tensor_types
from ..ops.routing import cast
from .activation import check_activation
from .checks import check_input, check_weights


def check_mlp(*arguments: Any) -> None:
    x, w1, w2, w_up, b1, b_up, b2, (activation, limit, halves), dtype = arguments
    required = {"x": x, "weight1": w1, "weight2": w2}
    check_tensor_types(required, weight_up=w_up, bias1=b1, bias_up=b_up, bias2=b2)
    check_activation(activation, limit, halves)
    check_input(x)
    if dtype:
        w1, w2, w_up, b1, b_up, b2 = (cast(t, dtype) for t in (w1, w2, w_up, b1, b_up, b2))
    check_weights(x, x.shape[-1], w1, b1, "1")
    width = w1.shape[0]
    if w_up is not None:
        check_weights(x, x.shape[-1], w_up, b_up, "_up")
        if w_up.shape[0] != width:
            raise ValueError(f"weight_up has {w_up.shape[0]} rows, but weight1 has {width}")
    elif activation in GATED:
        if width % 2:
            raise ValueError(f"weight1 has {width} rows; {activation} needs an even number")
        width //= 2
    check_weights(x, width, w2, b2, "2")
