"""An experts module of `transformers` on `experts_func`: by its hook, or swapped by `patch`."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from ...nn.children import is_plain
from ...nn.experts import experts_func
from ...nn.late_gradient import with_late_gradient
from ...ops.saved import blame_module
from ..cards import fuses_layers
from ..forwards import gemm_dtype, needs_pytorchs_ops
from ..match import check_plain
from ..recipe import FP8, NAME, Recipe
from ..trace import UnsupportedPattern
from .match import gate_of, parameter_names


def run_experts(
    module: Any,
    x: Any,
    top_k_index: Any,
    top_k_weights: Any,
    plus: Tensor | None = None,
    fp8: bool = False,
    layer_input: Tensor | None = None,
) -> Tensor | str:
    """Its result with `plus` added, or why this call is not for our kernels.

    `layer_input` is that of the fused decoder layer which makes this call.
    """
    if needs_pytorchs_ops():
        return "a transform or a tracer needs PyTorch's own ops"
    if isinstance(gate := gate_of(module), str):
        return gate
    own = {name: getattr(module, theirs) for name, theirs in parameter_names(module).items()}
    if not all([is_plain(y) for y in (x, top_k_index, top_k_weights, *own.values())]):
        return "a weight or an input is sharded, quantised or otherwise no plain tensor"
    if gemm_dtype(x, *own.values()) is None:
        return "it does not multiply in bf16 or fp16"
    weight1, weight2 = own["weight1"], own["weight2"]
    if module.is_transposed:
        weight1, weight2 = weight1.mT, weight2.mT
    if layer_input is not None:
        weight2 = with_late_gradient(weight2, layer_input)
    try:
        out = experts_func(
            x,
            top_k_index,
            top_k_weights,
            weight1,
            weight2,
            gate.activation,
            own.get("bias1"),
            own.get("bias2"),
            concat_layout=gate.concat_layout,
            limit=gate.limit,
            plus=plus,
            fp8=fp8,
        )
    except (TypeError, ValueError) as refusal:  # which comes before any launch
        return str(refusal)
    if out.requires_grad and not is_compiling() and NAME in module.__dict__:
        blame_module(out, module.__dict__[NAME])
    return out.to(x.dtype) if plus is None else out


@dataclass(frozen=True)
class Experts:
    """A swapped module reads no config, which it may share with a model that is not patched."""

    def run(
        self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], **in_layer: Tensor
    ) -> Tensor | None:
        """None for a call that the original forward must take."""
        rest = [kwargs.get(x) for x in ("hidden_states", "top_k_index", "top_k_weights")]
        inputs: list[Any] = [*args, *rest[len(args) :]]
        if len(args) + len(kwargs) != 3 or not is_plain(inputs[0]) or not fuses_layers(inputs[0]):
            return None
        return self.compute(module, inputs, **in_layer)

    def compute(self, module: Any, inputs: list[Any], **in_layer: Any) -> Tensor | None:
        """A fused layer gives `plus` and `layer_input`."""
        fp8 = getattr(module, FP8)
        out = run_experts(module, inputs[0], inputs[1], inputs[2], fp8=fp8, **in_layer)
        return None if isinstance(out, str) else out


def find_experts(module: Any) -> Recipe:
    if isinstance(gate := gate_of(module), str):
        raise UnsupportedPattern(gate)
    for name in parameter_names(module).values():
        check_plain(name, module._parameters.get(name))
    return Recipe("experts", None, (), activation=gate.activation, whole=Experts())
