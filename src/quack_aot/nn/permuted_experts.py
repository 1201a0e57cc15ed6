"""`experts_func` on weights with permuted groups, where each expert has an order of its own.

A few experts at a time are unpacked and put in order. The backward pass does that again.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..ops.arguments import check_tensor_types
from ..ops.experts.layer_checks import check_layer, check_shape
from ..ops.experts.layer_spec import WEIGHTS, ExpertOptions
from ..ops.experts.layer_unpacking import spans
from ..ops.packed.weight import PackedWeight
from ..ops.routing import autocast_dtype, cast
from .packed_linear import like

BY_EXPERT = *WEIGHTS, "bias1", "bias2", "bias_up"


def permuted_experts(
    experts_func: Callable[..., Tensor], given: dict[str, Any], options: ExpertOptions
) -> Tensor:
    """`given` has its tensors by name."""
    check_tensor_types({name: given[name] for name in ("x", "top_k_index", "top_k_weights")})
    given = {name: y for name, y in given.items() if y is not None}
    dtype = autocast_dtype(given["x"]) or given["x"].dtype
    x = given["x"] = cast(given["x"], dtype)
    weights = {name: cast(like(given[name], x), dtype) for name in WEIGHTS if name in given}
    routing = {name: given[name] for name in ("x", "top_k_index", "top_k_weights")}
    check_layer(routing | weights, options)
    check_shape(given, "plus", tuple(x.shape))
    layer = {name: getattr(options, name) for name in ("activation", "limit", "concat_layout")}

    def share(x: Tensor, span: slice) -> Tensor:
        """In fp32. The other experts' indices are out of range, and so add nothing."""
        own = {name: values(given[name], span, dtype) for name in BY_EXPERT if name in given}
        index, zeros = given["top_k_index"] - span.start, torch.zeros_like(x, dtype=torch.float32)
        return experts_func(x, index, given["top_k_weights"], **own, **layer, plus=zeros)

    plus = given.get("plus")
    total = torch.zeros_like(x, dtype=torch.float32) if plus is None else plus.float()
    values_each = sum([math.prod(y.shape[1:]) for y in weights.values()])
    for span in spans(len(weights["weight1"]), values_each):
        total = total + checkpoint(share, x, span, use_reentrant=False, preserve_rng_state=False)
    return total.to(dtype if plus is None else cast(plus, dtype, addend=True).dtype)


def values(weight: Tensor | PackedWeight, span: slice, dtype: torch.dtype) -> Tensor:
    if isinstance(weight, Tensor):
        return weight[span]
    order = None if weight.order is None else weight.order[span]
    return PackedWeight(weight.data[span], weight.scale[span], order).dequantize(dtype)
