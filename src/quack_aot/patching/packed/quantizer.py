"""How the loader of `transformers` is told to fill our modules. Importing this registers it.

The tensors decide which modules are packed. A config's list of the others is not read: each
publisher spells it in another way.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from transformers import conversion_mapping
from transformers import core_model_loading as loading
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ...nn.packed_modules import SCALE
from ...ops.packed.formats import BLOCK_FP8
from ...ops.packed.weight import PackedWeight
from ..trace import UnsupportedPattern
from .checkpoint import Stored, check_pair, check_parts, read_headers
from .convert import conversion_of
from .stacking import with_scales

METHOD = "quack_aot"
"""The `quant_method` of a model while it is being loaded. No file holds it."""


@register_quantization_config(METHOD)
class LoadingConfig(QuantizationConfigMixin):
    def __init__(self, **fields: Any) -> None:
        self.quant_method: Any = METHOD


@register_quantizer(METHOD)
class PackedQuantizer(HfQuantizer):
    def _process_model_before_weight_loading(self, model: Any, **given: Any) -> None:
        """The model is still on the meta device."""
        stored = read_headers(given["checkpoint_files"])
        sources = sources_of(model, stored)
        for name, module in model.named_modules():
            own = {x: sources[f"{name}.{x}".lstrip(".")] for x in module._parameters}
            packed = {x: keys for x, keys in own.items() if any(is_packed(y, stored) for y in keys)}
            if packed:
                make_packed(name, module, own, packed, stored)

    def update_weight_conversions(self, weight_conversions: list[Any], *model: Any) -> list[Any]:
        return with_scales(weight_conversions)

    def is_serializable(self, *options: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True


def sources_of(model: Any, stored: dict[str, Stored]) -> dict[str, set[str]]:
    """For each of the model's parameters, the keys that are merged into it, less any `SCALE`."""
    rules, state = conversion_mapping.get_model_conversion_mapping(model), model.state_dict()
    renamings = [x for x in rules if isinstance(x, loading.WeightRenaming)]
    converters = [x for x in rules if isinstance(x, loading.WeightConverter)]
    sources, prefix = defaultdict(set), model.base_model_prefix
    for key in {x.removesuffix(SCALE) for x in stored}:
        name = loading.rename_source_key(key, renamings, converters, prefix, state)[0]
        sources[key if name not in state and key in state else name].add(key)
    return sources


def is_packed(key: str, stored: dict[str, Stored]) -> bool:
    return key + SCALE in stored or stored[key].dtype.startswith("F8")


def make_packed(
    name: str,
    module: Any,
    sources: dict[str, set[str]],
    packed: dict[str, set[str]],
    stored: dict[str, Stored],
) -> None:
    """`packed` has those of the module's `sources` of which some are packed."""
    first = min(x for keys in packed.values() for x in keys)
    try:
        conversion = conversion_of(module, BLOCK_FP8)
        if conversion is None or packed.keys() - set(conversion.weights):
            raise UnsupportedPattern("it is no weight of a linear layer or of experts")
    except UnsupportedPattern as reason:
        raise ValueError(f"{first} is in FP8, which cannot be run: {reason}") from None
    for own in conversion.weights:
        keys = sorted(sources[own])
        for key in keys:
            check_pair(key, stored.get(key), stored.get(key + SCALE))
        check_parts(f"{name}.{own}", tuple(getattr(module, own).shape), [stored[x] for x in keys])
    conversion.apply(module, unfilled)


def unfilled(weight: Tensor) -> PackedWeight:
    scale = weight.new_empty(BLOCK_FP8.scale_shapes(weight.shape)[0], dtype=torch.float32)
    return PackedWeight(torch.empty_like(weight, dtype=BLOCK_FP8.dtype), scale)
