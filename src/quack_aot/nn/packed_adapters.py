"""PEFT's layers around a module with packed weights, whose data they would take for its values.

PEFT wraps a module long after it was packed, and tells it nothing. So a hook on the registration
of submodules watches for that.
"""

import functools
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from ..ops.packed.formats import BLOCK_FP8

ADAPTED = "base_layer"
"""The child of a PEFT layer that is the model's own."""
TRAINED_COPIES = "modules_to_save"
"""The child of a PEFT layer that holds whole copies of the model's own, to train them."""
WRAPPED = ADAPTED, "base_model", "model"
"""The names that any module of PEFT's has for the model's own."""
CALLING_TUNERS = (
    *("adalora", "beft", "boft", "c3a", "fourierft", "gralora", "ia3", "lily", "lora", "miss"),
    *("oft", "poly", "pvera", "randlora", "road", "vblora", "vera", "waveft"),
)
"""PEFT's tuners that only call the layer. Others read its weight, or make theirs in its dtype."""
SHAPED_TUNERS = "loha", "lokr"
"""These also read the weight's shape, which is that of its values only in FP8."""
READING_STARTS = "astra", "corda", "loftq", "lora_ga", "mica", "olora", "orthogonal", "pissa"
"""The values of LoRA's `init_lora_weights` that start from the weight, or from its dtype."""
WHOLE_WRAPPERS = "AdaptedAttention", "AdaptedAttentionGPT", "TinyLoraModel"
"""These make tensors in the dtype of a weight of their `model`, before they wrap any layer."""


@functools.cache
def watch_for_adapters() -> None:
    register_module_module_registration_hook(prepare_adapter)
    register_module_module_registration_hook(refuse_trained_copies)
    register_module_module_registration_hook(refuse_whole_wrappers)


def is_pefts(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.")


def tuner_of(module: nn.Module) -> str | None:
    """Such as "lora", for a module of one of PEFT's tuners."""
    match type(module).__module__.split("."):
        case ["peft", "tuners", tuner, *_]:
            return tuner
    return None


def needs_values(adapter: nn.Module, dtype: torch.dtype) -> bool:
    """Whether this layer around a `base_layer` cannot work over packed data in this dtype."""
    fitting = CALLING_TUNERS + SHAPED_TUNERS * (dtype == BLOCK_FP8.dtype)
    return tuner_of(adapter) not in (None, *fitting)


def has_packed_weights(module: nn.Module) -> bool:
    return any(getattr(x, "scale_dtypes", ()) for x in module.modules())


def refuse_reading(reader: str, *arguments: Any, **options: Any) -> NoReturn:
    raise TypeError(
        f"PEFT's {reader} needs a layer's weight as plain values, but this one is packed. Use "
        "plain LoRA, or add the adapter to the 16-bit model and quantize that"
    )


def refuse_whole_wrappers(adapter: Any, child_name: str, child: Any) -> None:
    is_wrapping = child_name == "model" and type(adapter).__name__ in WHOLE_WRAPPERS
    if is_wrapping and (tuner := tuner_of(adapter)) and has_packed_weights(child):
        refuse_reading(tuner)


def adapted_layer(module: Any) -> Any:
    """The model's own, within any number of adapters."""
    while isinstance(module, nn.Module) and ADAPTED in module._modules:
        module = module._modules[ADAPTED]
    return module


def refuse_trained_copies(adapter: Any, child_name: str, child: Any) -> None:
    original = adapter._modules.get("original_module") if child_name == TRAINED_COPIES else None
    if original is not None and has_packed_weights(original):
        raise TypeError(
            f"{TRAINED_COPIES} names a module with packed weights, which cannot be trained; give "
            "it an adapter, or have quantize skip it"
        )


def prepare_adapter(adapter: Any, child_name: str, child: Any) -> None:
    """It leaves all but PEFT's layers on packed weights alone."""
    if child_name != ADAPTED or not hasattr(adapter, "merge") or "merge" in vars(adapter):
        return
    child = adapted_layer(child)
    target = vars(adapter).get("parameter_name")  # if it adapts a parameter, as it does on experts
    if (target or "weight") not in getattr(child, "scale_dtypes", ()):
        return
    if needs_values(adapter, child._parameters[target or "weight"].dtype):
        refuse_reading(str(tuner_of(adapter)))
    adapter.merge = refuse_merging
    for name in READING_STARTS if tuner_of(adapter) == "lora" else ():
        setattr(adapter, f"{name}_init", functools.partial(refuse_reading, name))
    if target:
        adapter.get_param = functools.partial(child.stand_in, target)
        adapter.register_forward_pre_hook(unpack, with_kwargs=True)
        adapter.register_forward_hook(repack, always_call=True)


def refuse_merging(*arguments: Any, **options: Any) -> None:
    raise TypeError(
        "an adapter cannot be merged into a packed weight: rounding it again would lose most of "
        "what was learnt. Run the model with its adapter, or merge that into the 16-bit model"
    )


def unpack(adapter: Any, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> None:
    adapter.get_base_layer().unpack(adapter.parameter_name, args[0] if args else kwargs["x"])


def repack(adapter: Any, *call: Any) -> None:
    adapter.get_base_layer().repack(adapter.parameter_name)
