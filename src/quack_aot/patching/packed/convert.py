"""Turning a module into one that holds packed weights, and preparing its model to be saved."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...core.quantize import BLOCK
from ...nn.linear import Linear
from ...nn.moe import MoE
from ...nn.packed_modules import (
    PackedExperts,
    PackedLinear,
    PackedMoE,
    expert_names,
    hold,
    packed_names,
)
from ...ops.packed.formats import BLOCK_FP8, WeightFormat
from ...ops.packed.weight import PackedWeight
from ..classes import restore
from ..experts.match import gate_of, is_experts
from ..trace import UnsupportedPattern
from ..wrappers import change_class, own_class

FP8_SCHEME = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [BLOCK, BLOCK],
}
"""A `quantization_config`, as Qwen3 and DeepSeek publish it."""
ADAPTED = "base_layer"
"""The child of a PEFT layer that is the model's own."""


class Conversion(NamedTuple):
    kind: type
    weights: tuple[str, ...]
    attributes: dict[str, Any]

    def matrices(self, module: nn.Module, name: str) -> Tensor:
        """One of its weights, as (..., outputs, inputs)."""
        weight = getattr(module, name)
        return weight.mT if vars(module).get("is_transposed") else weight

    def apply(self, module: nn.Module, pack: Callable[[Tensor], PackedWeight]) -> None:
        """In place, so its hooks stay. If `pack` raises, nothing has changed."""
        packed = {name: pack(self.matrices(module, name)) for name in self.weights}
        restore(module)
        change_class(module, self.kind)
        vars(module).update(self.attributes)
        for name, weight in packed.items():
            hold(module, name, weight)


def conversion_of(module: Any, format: WeightFormat) -> Conversion | None:
    """None if it is no linear layer and no experts. Raises for experts that cannot be packed."""
    kind = own_class(module)
    if kind in (nn.Linear, Linear):
        return Conversion(PackedLinear, ("weight",), {})
    if kind is MoE:
        return Conversion(PackedMoE, ("weight1", "weight2"), {})
    if not is_experts(module) or packed_names(module):
        return None
    is_fp8 = format is BLOCK_FP8
    if is_fp8 and (module.has_bias or module.is_transposed):
        raise UnsupportedPattern("the FP8 format has no experts with biases or transposed weights")
    if isinstance(gate := gate_of(module), str):
        raise UnsupportedPattern(gate)
    if is_fp8 and module.has_gate and (width := module.down_proj.shape[-1]) % BLOCK:
        raise UnsupportedPattern(
            f"its width, {width}, is no multiple of {BLOCK}, so gate and up would share a scale"
        )
    attributes = {"gate_options": gate._asdict(), "is_transposed": False}
    return Conversion(PackedExperts, expert_names(module), attributes)


def outermost_model(model: nn.Module) -> Any:
    """The model of `transformers` that this one is or wraps, if any."""
    return next((x for x in model.modules() if hasattr(type(x), "config_class")), None)


def prepare_saving(model: Any) -> None:
    """`save_pretrained` then writes a checkpoint that other libraries load too."""
    from .stacking import save_with_scales  # noqa: PLC0415  (it imports transformers)

    save_with_scales(model)
    modules, unpacked = dict(model.named_modules(remove_duplicate=False)), []
    adapters = tuple(f"{name}." for name, x in modules.items() if ADAPTED in x._modules)
    for name, module in modules.items():
        is_adapter = name.startswith(adapters) and not name.endswith(ADAPTED)
        is_layer = isinstance(module, nn.Linear) or name.endswith(".experts")
        if is_layer and not (is_adapter or packed_names(module)):
            unpacked.append(name.removesuffix(f".{ADAPTED}"))
    model.config.quantization_config = FP8_SCHEME | {"modules_to_not_convert": unpacked}
