"""What other libraries wrap around a module's class or its forward."""

from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from ..nn.children import has_hooks
from .recipe import ORIGINAL

BOUND_FORWARDS = "forward", "_old_forward"
"""accelerate keeps a module's own forward as the second, and when it goes, as the first."""


class WithChild:
    """A module with one child replaced, as its own forward sees it.

    The module itself, which threads share, is unchanged.
    """

    def __init__(self, module: Any, name: str, child: Any) -> None:
        object.__setattr__(self, "_module", module)
        object.__setattr__(self, name, child)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._module, name, value)


def is_sharded_class(kind: type) -> bool:
    """FSDP2 derives one from its mixin and the module's class."""
    return len(kind.__bases__) == 2 and kind.__bases__[0].__name__ == "FSDPModule"


def own_class(module: nn.Module) -> Any:
    """The class that it had before `patch` and FSDP2."""
    kind = type(module).__bases__[1] if is_sharded_class(type(module)) else type(module)
    return vars(kind).get(ORIGINAL, kind)


def reaches_class_forward(module: nn.Module) -> bool:
    """Whether a call ends in its class's forward, if perhaps through a hook of accelerate's."""
    own = vars(module)
    name = "_old_forward" if "_hf_hook" in own else "forward"
    return "forward" not in own or is_own_forward(module, own.get(name))


def is_own_forward(module: nn.Module, method: Any) -> bool:
    if not isinstance(method, MethodType) or method.__self__ is not module:
        return False
    return method.__func__ is type(module).forward or method.__func__ is own_class(module).forward


def parallel_forward(module: nn.Module) -> CellType | None:
    """Where transformers' tensor parallelism keeps the module's own forward, which it wraps."""
    forward = vars(module).get("forward")
    while type(forward) is FunctionType and str(forward.__module__).startswith("transformers."):
        cells = dict(zip(forward.__code__.co_freevars, forward.__closure__ or (), strict=True))
        if forward.__name__ != "tp_forward" or not (cell := cells.get("original_forward")):
            break
        if is_own_forward(module, forward := cell.cell_contents):
            return cell
    return None


def change_class(module: Any, kind: type) -> None:
    """A forward that was bound to the module follows."""
    bound = [name for name in BOUND_FORWARDS if is_own_forward(module, vars(module).get(name))]
    cell = parallel_forward(module)
    module.__class__ = kind
    if cell:
        cell.cell_contents = MethodType(module.__class__.forward, module)
    vars(module).update({name: MethodType(module.__class__.forward, module) for name in bound})


def only_runs_forward(module: Any, device: torch.device) -> bool:
    """Whether calling it on tensors of this device does nothing but run its class's forward."""
    if has_hooks(module) or type(module).__call__ is not nn.Module.__call__:
        return False
    own = module.__dict__
    if "forward" not in own:
        return True
    hook = own.get("_hf_hook")
    return reaches_class_forward(module) and (hook is None or moves_nothing(hook, device))


def moves_nothing(hook: Any, device: torch.device) -> bool:
    """`device_map` gives every module a hook that brings its inputs, and any offloaded weights."""
    if type(hook).__name__ != "AlignDevicesHook" or hook.offload or hook.no_grad:
        return False
    target = hook.execution_device
    return target is None or target in (device, str(device), device.index)
