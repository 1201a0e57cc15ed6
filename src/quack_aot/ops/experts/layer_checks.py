"""Checking the arguments of a layer of experts."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from ..arguments import DTYPE_NAMES
from ..gemm import quick_gelu
from ..gemm.activated import ACT
from ..gemm.checks import epilogue_for
from ..packed.formats import format_of, shape_of
from ..packed.permute import check_order
from ..packed.weight import check_scale
from .layer_spec import ORDER, SCALE, WEIGHTS, ExpertOptions

ROUTER_DTYPES = (*DTYPE_NAMES, torch.float32)


def check_options(options: ExpertOptions, has_up: bool = False) -> None:
    if options.activation == quick_gelu.NAME:
        quick_gelu.check_options(options.limit, ())
    else:
        epilogue_for(ACT.op.epilogues, {"activation": options.activation, "limit": options.limit})
    if (options.concat_layout or has_up) and not options.is_gated:
        raise ValueError(
            f"concat_layout and weight_up need a gated activation, not {options.activation}"
        )
    if options.concat_layout and has_up:
        raise ValueError("concat_layout says that weight1 holds up too, but weight_up is given")


def check_layer(tensors: Mapping[str, Tensor], options: ExpertOptions) -> None:
    """Raise for wrong options, shapes or dtypes. Sizes may be symbolic."""
    check_options(options, "weight_up" in tensors)
    check_dtypes(tensors)
    check_tokens(tensors)
    check_parameters(tensors, options)
    for name in (x for x in WEIGHTS if x + SCALE in tensors):
        data = tensors[name]
        check_scale(f"{name}'s scale", tensors[name + SCALE], data, format_of(data))
        if name + ORDER in tensors:
            check_order(tensors[name + ORDER], shape_of(data))


def check_dtypes(tensors: Mapping[str, Tensor]) -> None:
    dtype = tensors["x"].dtype
    if dtype not in DTYPE_NAMES:
        raise TypeError(
            f"x has dtype {dtype}; it must be torch.bfloat16 or torch.float16, or be autocast"
        )
    allowed = {
        **{name: (dtype,) for name in WEIGHTS if name + SCALE not in tensors},
        **dict.fromkeys(("bias1", "bias2", "plus"), (dtype, torch.float32)),
        "top_k_index": (torch.int32, torch.int64),
        "top_k_weights": ROUTER_DTYPES,
    }
    for name, dtypes in allowed.items():
        if name in tensors and (found := tensors[name].dtype) not in dtypes:
            raise TypeError(f"{name} has dtype {found}; it must be {' or '.join(map(str, dtypes))}")


def check_tokens(tensors: Mapping[str, Tensor]) -> None:
    x, index = tuple(tensors["x"].shape), tuple(tensors["top_k_index"].shape)
    if not x or not x[-1]:
        raise ValueError(f"x has shape {x}; it must be (..., hidden), and hidden at least 1")
    if not index or not index[-1] or index[:-1] not in (x[:-1], (math.prod(x[:-1]),)):
        wanted = ", ".join([*map(str, x[:-1]), "top_k"])
        raise ValueError(
            f"top_k_index has shape {index}; with x of shape {x} it must be ({wanted}), "
            "and top_k at least 1"
        )
    check_shape(tensors, "top_k_weights", index)
    check_shape(tensors, "plus", x)


def check_parameters(tensors: Mapping[str, Tensor], options: ExpertOptions) -> None:
    first, hidden = tuple(shape_of(tensors["weight1"])), tensors["x"].shape[-1]
    holds_up = options.is_gated and "weight_up" not in tensors
    if len(first) != 3 or first[2] != hidden or 0 in first or (holds_up and first[1] % 2):
        rows = "2 * width" if holds_up else "width"
        raise ValueError(
            f"weight1 has shape {first}; with {options.activation} it must be "
            f"(experts, {rows}, {hidden}), and not empty"
        )
    experts, width = first[0], first[1] // (1 + holds_up)
    check_shape(tensors, "weight_up", first)
    check_shape(tensors, "weight2", (experts, hidden, width))
    check_shape(tensors, "bias1", (experts, width * (1 + options.is_gated)))
    check_shape(tensors, "bias2", (experts, hidden))


def check_shape(tensors: Mapping[str, Tensor], name: str, shape: tuple[int, ...]) -> None:
    if name not in tensors:
        return
    found = tuple(shape_of(tensors[name]) if name + SCALE in tensors else tensors[name].shape)
    if found != shape:
        raise ValueError(f"{name} has shape {found}; it must be {shape}")
