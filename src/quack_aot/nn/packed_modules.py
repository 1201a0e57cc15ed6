"""Modules that hold packed weights.

A weight `w` is two frozen parameters, `w` and `w_scale_inv`: in FP8, exactly as in a public
checkpoint. One with permuted groups has a third, `w_order`.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..ops.packed.formats import BLOCK_FP8
from ..ops.packed.guarded import guarded, plain
from ..ops.packed.weight import PackedWeight
from ..ops.routing import autocast_dtype
from .experts import experts_func
from .linear import linear_func
from .moe import MoE
from .packed_adapters import watch_for_adapters

SCALE = "_scale_inv"
"""It ends the name of a weight's scale, which multiplies all the same."""
ORDER = "_order"
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
"""By their size."""


def packed_names(module: nn.Module) -> list[str]:
    own = module._parameters
    return [name for name in own if own.get(name + SCALE) is not None]


def scale_of(module: nn.Module, name: str) -> Tensor:
    """In the dtype that it was given in. Some libraries cast parameters, and not their modules."""
    scale = module._parameters[name + SCALE]
    assert scale is not None
    dtype = getattr(module, "scale_dtypes", {}).get(name, scale.dtype)
    if scale.dtype == dtype:
        return scale
    if scale.dtype != torch.float32:  # as `prepare_model_for_kbit_training` leaves it, unrounded
        raise TypeError(
            f"the scales of a packed {name} were rounded from {dtype} to {scale.dtype}. FSDP2's "
            "param_dtype does that: shard without it, and use autocast"
        )
    return scale.to(dtype)


def packed_weight(module: nn.Module, name: str) -> PackedWeight:
    """It is frozen even after `requires_grad_()` on the whole model."""
    data: Any = module._parameters[name]
    scale = scale_of(module, name)
    order = module._parameters.get(name + ORDER)
    if data.requires_grad or scale.requires_grad:
        return PackedWeight(data.detach(), scale.detach(), order)
    return PackedWeight(data, scale, order)


def weight_for(module: "HoldsPacked", name: str) -> PackedWeight | Tensor:
    return getattr(module, name) if name in module.set_aside else packed_weight(module, name)


def hold(module: Any, name: str, weight: PackedWeight) -> None:
    watch_for_adapters()
    module.scale_dtypes = {**module.scale_dtypes, name: weight.scale.dtype}
    for own, x in (name, weight.data), (name + SCALE, weight.scale), (name + ORDER, weight.order):
        if x is not None:
            module._parameters[own] = nn.Parameter(x, requires_grad=False)


def freeze(module: nn.Module) -> None:
    """For packed weights that another library put there. No value changes."""
    own: Any = module._parameters
    for name in packed_names(module):
        own[name].requires_grad_(False)
        scale = own[name + SCALE].requires_grad_(False)
        if own[name].dtype == BLOCK_FP8.dtype:
            scale.data = scale.data.float()


def guarded_attribute(name: str) -> Any:
    """The attribute for a packed parameter. Our own code reads `_parameters`."""

    def read(module: "HoldsPacked") -> Any:
        if name not in module._parameters:
            raise AttributeError(name)
        data = module._parameters[name]
        is_packed = name in module.scale_dtypes and name not in module.set_aside
        return guarded(data) if is_packed else data

    return property(read)


class HoldsPacked(nn.Module):
    """No cast of the module, and no state in another dtype, spoils its packed weights."""

    compute_dtype = torch.float32
    """PEFT makes adapters in this dtype. It would otherwise round them to the weight's."""
    scale_dtypes: Mapping[str, torch.dtype] = {}
    """By the name of each packed weight."""
    set_aside: Mapping[str, Any] = {}
    """The data of those whose parameters hold their values, while an adapter adds to them."""

    def unpack(self, name: str, x: Tensor) -> None:
        """For a call on x. `repack` undoes it."""
        values = packed_weight(self, name).dequantize(autocast_dtype(x) or x.dtype)
        self.set_aside = {**self.set_aside, name: self._parameters[name]}
        self._parameters[name] = nn.Parameter(values, requires_grad=False)

    def repack(self, name: str) -> None:
        if name in self.set_aside:
            self._parameters[name] = self.set_aside[name]
            self.set_aside = {x: y for x, y in self.set_aside.items() if x != name}

    def stand_in(self, name: str) -> Tensor:
        """It has the shape of the weight's values, and between calls no memory."""
        weight = weight_for(self, name)
        if isinstance(weight, Tensor):
            return weight
        return torch.empty((), dtype=self.compute_dtype, device=weight.device).expand(weight.shape)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, plain(param))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        names = [x + end for x in packed_names(self) for end in ("", SCALE, ORDER)]
        packed = {id(self._parameters.get(name)) for name in names}

        def keeping_dtypes(x: Tensor) -> Tensor:
            if id(x) not in packed:
                return fn(x)
            bits = x.view(INTEGERS[x.itemsize])
            moved = fn(bits)  # of all the casts, only `Module.type` changes integers
            return moved.view(x.dtype) if moved.dtype == bits.dtype else x.to(moved.device)

        return nn.Module._apply(self, keeping_dtypes, recurse)

    def __getstate__(self) -> dict[str, Any]:
        """Each weight goes as a `PackedWeight`, which `pickle` can load."""
        state = super().__getstate__()
        packed = {name: packed_weight(self, name) for name in packed_names(self)}
        return state | {"_parameters": state["_parameters"] | packed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name in packed_names(self):
            hold(self, name, state["_parameters"][name])

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:
        for name in packed_names(self):
            given, own = state_dict.get(prefix + name), getattr(self, name)
            if isinstance(given, Tensor) and given.dtype != own.dtype:
                raise TypeError(
                    f"{prefix}{name} has dtype {given.dtype}, but the module holds it packed, in "
                    f"{own.dtype}; load it before the model is quantised"
                )
            if isinstance(scale := state_dict.get(prefix + name + SCALE), Tensor):
                held = getattr(self, name + SCALE)
                if held.dtype == torch.float32:
                    state_dict[prefix + name + SCALE] = scale.float()
                elif scale.dtype != held.dtype:  # a copy would round it
                    raise TypeError(
                        f"{prefix}{name}{SCALE} has dtype {scale.dtype}, but the module holds it "
                        f"in {held.dtype}"
                    )
        super()._load_from_state_dict(state_dict, prefix, *others)


class PackedLinear(HoldsPacked, nn.Linear):
    """What `quantize` and `load_pretrained` turn an `nn.Linear` into."""

    weight = guarded_attribute("weight")

    def forward(self, input: Tensor) -> Tensor:
        return linear_func(input, weight_for(self, "weight"), self.bias)


class PackedExperts(HoldsPacked):
    """What they turn the experts of a `transformers` model into."""

    has_gate: bool
    gate_options: dict[str, Any]
    """`activation`, `limit` and `concat_layout`."""
    gate_up_proj = guarded_attribute("gate_up_proj")
    up_proj = guarded_attribute("up_proj")
    down_proj = guarded_attribute("down_proj")

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        weights: Any = [weight_for(self, name) for name in expert_names(self)]
        options = self.gate_options | expert_biases(self)
        out = experts_func(hidden_states, top_k_index, top_k_weights, *weights, **options)
        return out.to(hidden_states.dtype)


def expert_names(module: Any) -> tuple[str, str]:
    """Of `weight1` and `weight2`, in a model of `transformers`."""
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def expert_biases(module: Any) -> dict[str, Any]:
    """By the names that `experts_func` has for them."""
    if not module.has_bias:
        return {}
    first, second = expert_names(module)
    return {"bias1": getattr(module, f"{first}_bias"), "bias2": getattr(module, f"{second}_bias")}


class PackedMoE(HoldsPacked, MoE):
    """What `quantize` turns an `MoE` into."""

    weight1 = guarded_attribute("weight1")
    weight2 = guarded_attribute("weight2")

    def weight(self, name: str) -> PackedWeight | Tensor:
        return weight_for(self, name)
