"""Modules whose weights are packed: ours, and the FP8 ones of `transformers`."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...core.quantize import BLOCK
from ...nn.children import is_plain
from ...nn.experts import experts_func
from ...nn.linear import linear_func
from ...nn.packed_modules import (
    ORDER,
    SCALE,
    PackedExperts,
    PackedLinear,
    expert_biases,
    expert_names,
    freeze,
    packed_weight,
    scale_of,
)
from ...ops.packed.formats import BLOCK_FP8, BY_DTYPE
from ...ops.packed.weight import check_scale
from ..cards import fuses_layers
from ..experts.forward import Experts
from ..experts.hook import FP8_HOME
from ..experts.match import EXPERTS, Gate, attributes, check_loop, find_gate
from ..forwards import gemm_dtype, needs_pytorchs_ops
from ..probing import apart_from_caller, names_in
from ..recipe import PACKED, RECIPE, Binding, Recipe, Watch, still_holds
from ..trace import UnsupportedPattern


def is_theirs(kind: type) -> bool:
    return kind.__module__ == FP8_HOME and kind.__name__ in ("FP8Linear", "FP8Experts")


def holds_packed(kind: type) -> bool:
    return kind in (PackedLinear, PackedExperts) or is_theirs(kind)


def frozen_parts(
    module: Any, name: str, device: torch.device, takes_order: bool = False
) -> tuple[Tensor, Tensor] | None:
    """A weight's data and scale, if a fused layer can read them as they are."""
    data, scale = module._parameters.get(name), module._parameters.get(name + SCALE)
    for x in data, scale:
        if not is_plain(x) or x.device != device or x.requires_grad:
            return None
    scale = scale_of(module, name)
    if data.dtype not in BY_DTYPE or (name + ORDER in module._parameters and not takes_order):
        return None
    return None if data.dtype == BLOCK_FP8.dtype and scale.dtype != torch.float32 else (data, scale)


def takes(module: Any, x: Any, *names: str) -> bool:
    """Whether a call is for our kernels."""
    if not is_plain(x) or x.is_nested or not fuses_layers(x) or needs_pytorchs_ops():
        return False
    weights = [module._parameters.get(name) for name in names]
    return gemm_dtype(x) is not None and all([is_plain(y) and y.dtype in BY_DTYPE for y in weights])


@dataclass(frozen=True)
class PackedLinearCall:
    def run(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """None for a call that the original forward must take."""
        x: Any = args[0] if args else kwargs.get("input")
        if len(args) + len(kwargs) != 1 or not takes(module, x, "weight"):
            return None
        return linear_func(x, packed_weight(module, "weight"), module.bias)


@dataclass(frozen=True)
class PackedExpertsCall(Experts):
    gate: Gate

    def compute(self, module: Any, inputs: list[Any], **in_layer: Any) -> Tensor | None:
        x, names, plus = inputs[0], expert_names(module), in_layer.get("plus")
        if not takes(module, x, *names) or not still_holds(module, module.__dict__[RECIPE]):
            return None
        weights, gate = [packed_weight(module, name) for name in names], self.gate
        out = experts_func(
            x,
            inputs[1],
            inputs[2],
            weights[0],
            weights[1],
            gate.activation,
            concat_layout=gate.concat_layout,
            limit=gate.limit,
            plus=plus,
            **expert_biases(module),
        )
        return out.to(x.dtype) if plus is None else out


def find_packed(module: Any) -> Recipe:
    """It freezes the weights and widens FP8's scales to fp32, which changes no value."""
    kind, is_linear = type(module), isinstance(module, nn.Linear)
    if is_theirs(kind):
        check_scheme(module)
    names = ("weight",) if is_linear else expert_names(module)
    for name in names:
        check_weight(module, name)
    if is_linear:
        recipe = Recipe(PACKED, None, (), whole=PackedLinearCall())
    else:
        recipe = their_experts(module) if is_theirs(kind) else our_experts(module)
    freeze(module)
    return recipe


def check_scheme(module: Any) -> None:
    if module.activation_scheme != "dynamic":
        raise UnsupportedPattern(f"its activation_scheme is {module.activation_scheme!r}")
    if tuple(module.block_size or ()) != (BLOCK, BLOCK):
        raise UnsupportedPattern(f"its weight_block_size is {module.block_size}, not 128x128")


def check_weight(module: Any, name: str) -> None:
    data, scale = module._parameters.get(name), module._parameters.get(name + SCALE)
    if type(data) is not nn.Parameter or type(scale) is not nn.Parameter:
        raise UnsupportedPattern(f"its {name} or its {name}{SCALE} is no plain parameter")
    if data.dtype not in ((BLOCK_FP8.dtype,) if is_theirs(type(module)) else BY_DTYPE):
        raise UnsupportedPattern(f"its {name} is {data.dtype}")
    try:
        check_scale(f"its {name}{SCALE}", scale, data, BY_DTYPE[data.dtype])
    except (TypeError, ValueError) as error:
        raise UnsupportedPattern(str(error)) from None


def our_experts(module: PackedExperts) -> Recipe:
    gate = Gate(**module.gate_options)
    return Recipe(PACKED, None, (), activation=gate.activation, whole=PackedExpertsCall(gate))


def their_experts(module: Any) -> Recipe:
    """Their loop takes unquantised weights too, and so can run on a tiny twin."""
    kind = type(module)
    twin = object.__new__(kind)
    vars(twin).update(vars(module), _parameters={})
    vars(twin).update({name + SCALE: [None] * EXPERTS for name in expert_names(module)})
    try:
        with apart_from_caller():
            gate = find_gate(twin)
            check_loop(inspect.unwrap(kind.forward), twin, gate)
    except UnsupportedPattern:
        raise
    except Exception as error:  # another library's code ran, on sizes that it may not expect
        raise UnsupportedPattern(f"its tiny twin does not run: {error}") from error
    bindings = (Binding(kind, "_apply_gate", kind._apply_gate),)
    watches = (Watch("", kind, (), attributes(module, names_in(kind._apply_gate))),)
    return Recipe(PACKED, None, bindings, watches, gate.activation, whole=PackedExpertsCall(gate))
