"""Whether a fused layer may read a child's weights instead of calling it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn.modules import module as all_modules

from .linear import Linear

PLAIN = (nn.Parameter, Tensor, FakeTensor, FunctionalTensor)
"""The classes of tensor that mean what they hold, and those that tracers put in their place."""
LINEAR_FORWARDS: list[Any] = [Linear.forward]
"""Ours that do what `nn.Linear.forward` does. `patch` adds its own."""
TORCHS_FORWARD = nn.Linear.forward
if TORCHS_FORWARD.__code__.co_filename == nn.modules.linear.__file__:  # no library replaced it
    LINEAR_FORWARDS.append(TORCHS_FORWARD)


def is_plain(x: Any) -> bool:
    return type(x) in PLAIN and x.layout == torch.strided


def weight_and_bias(layer: Any) -> tuple[Any, Any]:
    """`nn.Module.__getattr__` would cost more than all the checks of a call."""
    own = layer._parameters
    if "weight" in own and "bias" in own:
        return own["weight"], own["bias"]
    return layer.weight, layer.bias


def has_hooks(module: Any) -> bool:
    forward = len(module._forward_hooks) + len(module._forward_pre_hooks)
    return forward + len(module._backward_hooks) + len(module._backward_pre_hooks) > 0


def has_global_hooks() -> bool:
    """Those that run for every module."""
    forward = len(all_modules._global_forward_hooks) + len(all_modules._global_forward_pre_hooks)
    backward = len(all_modules._global_backward_hooks) + len(all_modules._global_backward_pre_hooks)
    return forward + backward > 0


def forward_only_multiplies(layer: Any) -> bool:
    """Whether its class's forward is `nn.Linear`'s, on a plain weight and bias that it holds."""
    own = layer._parameters
    return (
        any([type(layer).forward is forward for forward in LINEAR_FORWARDS])
        and nn.Linear.forward is TORCHS_FORWARD
        and nn.functional.linear is torch._C._nn.linear
        and is_plain(own.get("weight"))
        and "bias" in own
        and (own["bias"] is None or is_plain(own["bias"]))
    )


def is_bare_linear(layer: Any) -> bool:
    """Whether calling it would do nothing but that."""
    return (
        forward_only_multiplies(layer)
        and type(layer).__call__ is nn.Module.__call__
        and "forward" not in layer.__dict__
        and not (has_hooks(layer) or has_global_hooks())
    )
