"""Reading the tensors of half a layer from its modules, on every call.

A fused layer does not call its children. So each must be doing just what `patch` established, with
no hook, and hold plain tensors of the right types on the input's device.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ...nn.blocks.spec import AdapterSpec, Half, NormSpec
from ...nn.children import forward_only_multiplies, is_plain
from ...nn.packed_modules import ORDER
from ...ops.invariance import is_invariant
from ..packed.match import frozen_parts
from ..recipe import PACKED, RECIPE, still_holds
from ..wrappers import only_runs_forward
from .lora import applied_adapters, is_lora

LEAST_PERMUTED_TOKENS = 512
"""A fused layer unpacks a weight with permuted groups. For fewer, permuting x is quicker."""


class Parts:
    """Each method adds to the half, and says whether it could."""

    def __init__(self, h: Tensor, dtype: torch.dtype, autocast: bool) -> None:
        self.device, self.dtype, self.autocast = h.device, dtype, autocast
        self.tensors = {"h": h}
        self.norms: list[NormSpec] = []
        self.adapters: list[AdapterSpec] = []
        self.logits_dtype: torch.dtype | None = None

    def half(self, is_first: bool, **fields: Any) -> Half:
        dtype, logits = str(self.dtype).removeprefix("torch."), ""
        if self.logits_dtype is not None:
            logits = str(self.logits_dtype).removeprefix("torch.")
        norms, adapters = tuple(self.norms), tuple(self.adapters)
        return Half(is_first, dtype, norms, adapters, logits_dtype=logits, **fields)

    def take(self, other: "Parts") -> None:
        """Add another's linear layers."""
        self.tensors.update(other.tensors)
        self.adapters += other.adapters

    def add_tensor(self, name: str, x: Any, dimensions: int, may_be_fp32: bool) -> bool:
        self.tensors[name] = x
        return (
            is_plain(x)
            and x.ndim == dimensions
            and x.device == self.device
            and (x.dtype == self.dtype or (may_be_fp32 and x.dtype == torch.float32))
        )

    def add_norm(self, name: str, module: Any) -> bool:
        recipe = module.__dict__.get(RECIPE)
        if recipe is None or recipe.kind != "rmsnorm" or recipe.norm.bias:
            return False
        weight = module._parameters.get(recipe.norm.weight)
        if not self.add_tensor(f"{name}.weight", weight, 1, True):
            return False
        plan = recipe.norm.plans.get((weight.is_cuda, self.autocast, self.dtype, weight.dtype))
        # Without autocast, the next layer would refuse a result in fp32.
        if plan is None or not (self.autocast or plan.dtype == self.dtype):
            return False
        self.norms.append(NormSpec(name, plan.formula.eps, plan.formula.weight_offset))
        return only_runs_forward(module, self.device) and still_holds(module, recipe)

    def add_layer(self, name: str, module: Any) -> bool:
        """A linear layer that `patch` swapped, alone or inside a LoRA layer."""
        if RECIPE not in module.__dict__ and is_lora(module):
            return (
                only_runs_forward(module, self.device)
                and self.add_layer(name, module._modules["base_layer"])
                and self.add_adapters(name, module)
            )
        recipe, own = module.__dict__.get(RECIPE), module._parameters
        if recipe is not None and recipe.kind == PACKED:
            return self.add_packed(name, module)
        return (
            recipe is not None
            and self.is_bare_linear(module)
            and still_holds(module, recipe)
            and not module.__dict__.get("fuse_grad_accum")
            and self.add_tensor(f"{name}.weight", own.get("weight"), 2, self.autocast)
            and (
                own["bias"] is None
                or self.add_tensor(f"{name}.bias", own["bias"], 1, self.autocast)
            )
        )

    def add_packed(self, name: str, module: Any) -> bool:
        order = module._parameters.get(f"weight{ORDER}")
        takes_order = order is not None and self.has_many_tokens()
        if (parts := frozen_parts(module, "weight", self.device, takes_order)) is None:
            return False
        if takes_order:
            self.tensors[f"{name}.order"] = order
        self.tensors[f"{name}.weight"], self.tensors[f"{name}.scale"] = parts
        bias = module._parameters.get("bias")
        return only_runs_forward(module, self.device) and (
            bias is None or self.add_tensor(f"{name}.bias", bias, 1, True)
        )

    def has_many_tokens(self) -> bool:
        """Never in a decode step, nor where their number must not decide the bits."""
        batch, length, _ = self.tensors["h"].shape
        return not is_invariant() and length > 1 and batch * length >= LEAST_PERMUTED_TOKENS

    def is_bare_linear(self, module: Any) -> bool:
        return forward_only_multiplies(module) and only_runs_forward(module, self.device)

    def add_adapters(self, layer: str, module: Any) -> bool:
        if (applied := applied_adapters(module)) is None:
            return False
        # PEFT would multiply fp32 adapters in fp32, whose range bf16 has and fp16 lacks.
        may_be_fp32, children = self.autocast or self.dtype == torch.bfloat16, module._modules
        for own in applied:
            name = f"{layer}.adapter{len(self.adapters)}"
            for letter, child in ("a", "lora_A"), ("b", "lora_B"):
                matrix = children[child]._modules[own]
                if not self.is_bare_linear(matrix) or matrix._parameters["bias"] is not None:
                    return False
                weight = matrix._parameters.get("weight")
                if not self.add_tensor(f"{name}.{letter}", weight, 2, may_be_fp32):
                    return False
            dropout = dropout_rate(children["lora_dropout"]._modules[own], self.device)
            scaling = module.scaling[own]
            if dropout is None or dropout == 1 or not isinstance(scaling, (int, float)):
                return False
            self.adapters.append(AdapterSpec(name, layer, float(scaling), dropout))
        return True

    def draw_masks(self) -> None:
        """For the adapters' dropout, from PyTorch's generator, which checkpointing rewinds."""
        h = self.tensors["h"]
        for adapter in self.adapters:
            if adapter.dropout:
                shape = h.shape[0] * h.shape[1], self.tensors[f"{adapter.name}.a"].shape[1]
                mask = torch.empty(shape, dtype=torch.bool, device=h.device)
                self.tensors[f"{adapter.name}.mask"] = mask.bernoulli_(1 - adapter.dropout)


def dropout_rate(module: Any, device: torch.device) -> float | None:
    """None if it is no plain dropout."""
    kind = type(module)
    if not (kind is nn.Dropout or kind is nn.Identity) or not only_runs_forward(module, device):
        return None
    return float(module.p) if kind is nn.Dropout and module.training else 0.0
