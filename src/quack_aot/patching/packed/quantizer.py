"""How the loader of `transformers` is told to fill our modules. Importing this registers it.

The tensors decide which modules are packed. A config's list of the others is not read: each
publisher spells it in another way.
"""

import re
from typing import Any

import torch
from torch import Tensor
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ...nn.packed_modules import SCALE, packed_names
from ...ops.packed.formats import BLOCK_FP8
from ...ops.packed.weight import PackedWeight
from ..trace import UnsupportedPattern
from .checkpoint import Checkpoint, Stored, check_pair, check_parts
from .convert import conversion_of
from .readers import READ_BY_PARENT, is_read_by_parent
from .reading import Reader
from .schemes import read_scheme
from .sources import Renamer, check_untied
from .stacking import with_scales

METHOD = "quack_aot"
"""The `quant_method` of a model while it is being loaded. No file holds it."""
IGNORED = "_keys_to_ignore_on_load_missing", "_keys_to_ignore_on_load_unexpected"


@register_quantization_config(METHOD)
class LoadingConfig(QuantizationConfigMixin):
    def __init__(self, stored: Any, source: str, key_mapping: Any, **others: Any) -> None:
        """`stored` is the checkpoint's own `quantization_config`."""
        self.quant_method: Any = METHOD
        self.stored, self.source, self.key_mapping = stored, source, key_mapping


@register_quantizer(METHOD)
class PackedQuantizer(HfQuantizer):
    """`transformers` loads FP8 weights itself. It takes 4-bit ones for missing, and gives them
    memory on their devices. They are read when it would give them random values."""

    def __init__(self, quantization_config: Any, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self.config = quantization_config
        self.scheme = read_scheme(self.config.stored, self.config.source)
        self.ignored_before: dict[str, Any] = {}
        self.config_to_save: dict[str, Any] | None = None
        """The checkpoint's own, if it is in 4 bits and still describes the model."""

    def validate_environment(self, *others: Any, device_map: Any = None, **options: Any) -> None:
        if self.scheme and isinstance(device_map, dict) and "disk" in device_map.values():
            raise ValueError("device_map offloads to the disk, where 4-bit weights cannot be kept")

    def _process_model_before_weight_loading(self, model: Any, **given: Any) -> None:
        """The model is still on the meta device."""
        checkpoint = Checkpoint(self.config.source, given["checkpoint_files"])
        names = Renamer(model, self.config.key_mapping)
        if self.scheme is None:
            names.check_unpacked(model, checkpoint, convert_to_fp8(model, checkpoint, names))
            spare_initializing(model)
            return
        with torch.device("cpu"):
            reader = Reader(model, checkpoint, self.scheme, names)
        names.check_unpacked(model, checkpoint, reader.targets())
        spare_initializing(model)
        if reader.keeps_all_packed:
            # A cache's scales are not loaded, so the config must not promise them.
            stored = self.config.stored.items()
            self.config_to_save = {x: None if x == "kv_cache_scheme" else y for x, y in stored}
        self.ignored_before = {name: getattr(model, name) for name in IGNORED}
        ours = map(re.escape, reader.targets()), (f"[._]{x}$" for x in self.scheme.layout.names)
        for name, patterns in zip(IGNORED, ours, strict=True):
            setattr(model, name, {*(getattr(model, name) or ()), *patterns})

        def initialize_weights() -> None:
            del model.initialize_weights
            reader.fill()
            model.initialize_weights()

        model.initialize_weights = initialize_weights

    def _process_model_after_weight_loading(self, model: Any, **given: Any) -> None:
        if "initialize_weights" in vars(model):
            raise RuntimeError("this release of transformers left the 4-bit weights unread")
        vars(model).update(self.ignored_before)

    def update_weight_conversions(self, weight_conversions: list[Any], *model: Any) -> list[Any]:
        return with_scales(weight_conversions)

    def is_serializable(self, *options: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True


def spare_initializing(model: Any) -> None:
    """A model's `_init_weights` may read a loaded weight as floats, which a packed one refuses."""
    for module in filter(packed_names, model.modules()):
        module._is_hf_initialized = True


def convert_to_fp8(model: Any, checkpoint: Checkpoint, names: Renamer) -> set[str]:
    """It returns the names of the weights that are packed."""
    stored, sources, found = checkpoint.tensors, names.sources(checkpoint.tensors), set()
    for name, module in model.named_modules():
        own = {x: sources[f"{name}.{x}".lstrip(".")] for x in module._parameters}
        packed = {x: keys for x, keys in own.items() if any(is_packed(y, stored) for y in keys)}
        if packed:
            make_packed(model, name, own, packed, stored)
            found |= {f"{name}.{x}" for x in packed}
    return found


def is_packed(key: str, stored: dict[str, Stored]) -> bool:
    return key + SCALE in stored or stored[key].dtype.startswith("F8")


def make_packed(
    model: Any,
    name: str,
    sources: dict[str, set[str]],
    packed: dict[str, set[str]],
    stored: dict[str, Stored],
) -> None:
    """`packed` has those of the module's `sources` of which some are packed."""
    module, first = model.get_submodule(name), min(x for keys in packed.values() for x in keys)
    try:
        conversion = conversion_of(module, BLOCK_FP8)
        if conversion is None or packed.keys() - set(conversion.weights):
            raise UnsupportedPattern("it is no weight of a linear layer or of experts")
        if is_read_by_parent(model, name):
            raise UnsupportedPattern(READ_BY_PARENT)
    except UnsupportedPattern as reason:
        raise ValueError(f"{first} is in FP8, which cannot be run: {reason}") from None
    for own in conversion.weights:
        check_untied(model, f"{name}.{own}", stored.get(first, first))
        keys = sorted(sources[own])
        for key in keys:
            check_pair(key, stored.get(key), stored.get(key + SCALE))
        check_parts(f"{name}.{own}", tuple(getattr(module, own).shape), [stored[x] for x in keys])
    conversion.apply(module, unfilled)


def unfilled(weight: Tensor) -> PackedWeight:
    scale = weight.new_empty(BLOCK_FP8.scale_shapes(weight.shape)[0], dtype=torch.float32)
    return PackedWeight(torch.empty_like(weight, dtype=BLOCK_FP8.dtype), scale)
