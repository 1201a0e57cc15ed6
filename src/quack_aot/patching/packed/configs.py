"""Choosing the public format that holds a model's packed weights, and writing its config."""

import re
from collections import defaultdict
from typing import Any

from torch import nn

from ...core.rounding import ceil_div
from ...nn.packed_adapters import ADAPTED
from ...nn.packed_modules import packed_names, packed_weight
from ...ops.packed.formats import GROUPED_INT4, format_of
from ...ops.packed.layouts import GPTQ
from ...ops.packed.rounding import BY_CHANNEL
from ...ops.packed.weight import PackedWeight
from .convert import is_router
from .schemes import COMPRESSED_FORMATS, FP8_SCHEME

Weights = dict[str, list[PackedWeight]]
"""By the name of their module."""


def config_for(model: nn.Module) -> dict[str, Any] | None:
    """None if no public format holds all its packed weights."""
    modules, weights, unpacked = dict(model.named_modules(remove_duplicate=False)), {}, []
    adapters = tuple(f"{name}." for name, x in modules.items() if ADAPTED in x._modules)
    for name, module in modules.items():
        is_adapter = name.startswith(adapters) and not name.endswith(ADAPTED)
        if own := [packed_weight(module, x) for x in packed_names(module)]:
            weights[name.removesuffix(f".{ADAPTED}")] = own
        elif (isinstance(module, nn.Linear) or name.endswith(".experts")) and not is_adapter:
            unpacked.append(name.removesuffix(f".{ADAPTED}"))
    formats = {x.format for own in weights.values() for x in own}
    if formats <= {"fp8"}:
        return FP8_SCHEME | {"modules_to_not_convert": unpacked}
    if len(formats) > 1:
        return None
    if formats == {"mxfp4"} and is_gpt_oss(model, weights):
        return {"quant_method": "mxfp4", "modules_to_not_convert": unpacked}
    routers = [x for x in modules if is_router(model, x) and x not in (*weights, *unpacked)]
    return four_bit_config(weights, unpacked + routers)  # other libraries see linear layers there


def is_gpt_oss(model: Any, weights: Weights) -> bool:
    """Its own format holds only experts."""
    return model.config.model_type == "gpt_oss" and all(x.endswith(".experts") for x in weights)


def four_bit_config(weights: Weights, unpacked: list[str]) -> dict[str, Any] | None:
    """compressed-tensors, or GPTQ for what only that holds: groups that are permuted or short."""
    every = [x for own in weights.values() for x in own]
    shared = [x for x in format_of(every[0].data).group_sizes if all(fits(y, x) for y in every)]
    whole = [x for x in shared if all(y.shape[-1] % x == 0 for y in every)]
    if not whole or any(x.order is not None for x in every):
        kinds = {x.has_zero_points for x in every}
        if shared and len(kinds) == 1 and not any(x.shape[-2] % GPTQ.per_word for x in every):
            return gptq_config(weights, unpacked, shared[0])
        if any(x.order is not None for x in every):
            return None
    return compressed_config(weights, unpacked, whole[0] if whole else None)


def fits(weight: PackedWeight, size: int) -> bool:
    """A short row has the same groups at several sizes."""
    inputs, groups = weight.shape[-1], weight.scale.shape[weight.data.ndim - 1]
    return groups == (1 if size == BY_CHANNEL else ceil_div(inputs, size))


def gptq_config(weights: Weights, unpacked: list[str], size: int) -> dict[str, Any]:
    """Version 1, which more libraries read, cannot hold a zero point of 0."""
    every = [x for own in weights.values() for x in own]
    has_zeros = every[0].has_zero_points
    return {
        "quant_method": "gptq",
        "checkpoint_format": "gptq_v2" if has_zeros else "gptq",
        "bits": 4,
        "group_size": size,
        "sym": not has_zeros,
        "desc_act": any(x.order is not None for x in every),
        "dynamic": {rf"-:{re.escape(name)}(\.|$)": {} for name in unpacked},
    }


def compressed_config(weights: Weights, unpacked: list[str], shared: int | None) -> dict[str, Any]:
    """`shared` is the group size of every weight, if they have one."""
    targets, kind = defaultdict(list), format_of(next(iter(weights.values()))[0].data)
    for name, own in weights.items():
        for x in own:
            size = shared or next(y for y in kind.group_sizes[::-1] if fits(x, y))
            targets[size, x.has_zero_points].append(layers_in(name))
    groups = [
        {
            "targets": sorted(set(names)) if len(targets) > 1 else ["Linear"],
            "weights": {
                "num_bits": 4,
                "type": "int" if kind is GROUPED_INT4 else "float",
                "symmetric": not has_zeros,
                "strategy": "channel" if size == BY_CHANNEL else "group",
                "group_size": None if size == BY_CHANNEL else size,
                **({} if kind is GROUPED_INT4 else {"scale_dtype": "torch.uint8"}),
            },
        }
        for (size, has_zeros), names in targets.items()
    ]
    return {
        "quant_method": "compressed-tensors",
        "format": next(name for name, x in COMPRESSED_FORMATS.items() if x.format is kind),
        "quantization_status": "compressed",
        "config_groups": {f"group_{i}": x for i, x in enumerate(groups)},
        "ignore": list(map(layers_in, unpacked)),
    }


def layers_in(name: str) -> str:
    """As compressed-tensors names a linear layer, or all those of a layer's experts."""
    return rf"re:{re.escape(name)}\..*" if name.endswith(".experts") else name
