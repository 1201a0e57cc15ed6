"""PEFT's layers around a module with packed weights, whose data they would take for its values.

PEFT wraps a module long after it was packed, and tells it nothing. So a hook on the registration
of submodules watches for that.
"""

import functools
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

ADAPTED = "base_layer"
"""The child of a PEFT layer that is the model's own."""
TRAINED_COPIES = "modules_to_save"
"""The child of a PEFT layer that holds whole copies of the model's own, to train them."""


@functools.cache
def watch_for_adapters() -> None:
    register_module_module_registration_hook(prepare_adapter)
    register_module_module_registration_hook(refuse_trained_copies)


def refuse_trained_copies(adapter: Any, child_name: str, child: Any) -> None:
    original = adapter._modules.get("original_module") if child_name == TRAINED_COPIES else None
    if original is not None and any(getattr(x, "scale_dtypes", ()) for x in original.modules()):
        raise TypeError(
            f"{TRAINED_COPIES} names a module with packed weights, which cannot be trained; give "
            "it an adapter, or have quantize skip it"
        )


def prepare_adapter(adapter: Any, child_name: str, child: Any) -> None:
    """It leaves all but PEFT's layers on packed weights alone."""
    if child_name != ADAPTED or not hasattr(adapter, "merge") or "merge" in vars(adapter):
        return
    while isinstance(child, nn.Module) and ADAPTED in child._modules:
        child = child._modules[ADAPTED]
    target = vars(adapter).get("parameter_name")  # if it adapts a parameter, as it does on experts
    if (target or "weight") not in getattr(child, "scale_dtypes", ()):
        return
    adapter.merge = refuse_merging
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
