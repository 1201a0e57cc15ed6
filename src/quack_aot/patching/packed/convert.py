"""Turning a module into one that holds packed weights."""

from collections.abc import Callable, Iterator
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


class Conversion(NamedTuple):
    kind: type
    weights: tuple[str, ...]
    attributes: dict[str, Any]

    @staticmethod
    def matrices(module: nn.Module, name: str) -> Tensor:
        """One of its weights, as (..., outputs, inputs)."""
        weight = getattr(module, name)
        return weight.mT if weight.ndim == 3 and vars(module).get("is_transposed") else weight

    def apply(self, module: nn.Module, pack: Callable[[Tensor], PackedWeight]) -> None:
        """In place, so its hooks stay. If `pack` raises, nothing has changed."""
        self.hold(module, {name: pack(self.matrices(module, name)) for name in self.weights})

    def hold(self, module: nn.Module, packed: dict[str, PackedWeight]) -> None:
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


def is_pretrained(module: nn.Module) -> bool:
    """Whether it is a model of `transformers`, with a `save_pretrained`."""
    return hasattr(type(module), "config_class")


def outermost_models(module: nn.Module) -> Iterator[Any]:
    """The models of `transformers` that this module is or wraps."""
    if is_pretrained(module):
        yield module
    else:
        for child in module.children():
            yield from outermost_models(child)


def is_interleaved(module: Any) -> bool:
    """Whether it is experts whose gate and up take turns in the rows of one weight."""
    if not vars(module).get("has_gate"):
        return False
    if "gate_options" in vars(module):
        return not module.gate_options["concat_layout"]
    gate = gate_of(module)
    return not (isinstance(gate, str) or gate.concat_layout)


def is_router(model: nn.Module, name: str) -> bool:
    """Whether this module is a matrix beside experts."""
    parent = model.get_submodule(name.rpartition(".")[0])
    return "experts" in parent._modules and "weight" in model.get_submodule(name)._parameters
