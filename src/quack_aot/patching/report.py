"""What `patch` tells its caller."""

import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..nn.children import has_hooks
from ..nn.packed_modules import SCALE, PackedLinear
from ..ops.packed.formats import BY_DTYPE
from ..planning.tensors import type_name
from ..runtime.takeover import MAX_TOKENS, ModelLayer, verdict
from . import cards
from .decoder.fp8 import describe_fp8
from .forwards import HALVES
from .loss import NO_LOGITS
from .recipe import PACKED, RECIPE, Recipe

MAX_RANGES = 3
"""Of a layer's ranges of tokens, the report lists so many."""


@dataclass
class PatchReport:
    """Keys are names from `named_modules`, so the model's own is ""."""

    swapped: dict[str, str] = field(default_factory=dict)
    """What each module now runs."""
    skipped: dict[str, str] = field(default_factory=dict)
    """Why each module was left alone that looks like one of ours."""

    def __str__(self) -> str:
        lines = []
        for title, entries in ("Swapped", self.swapped), ("Skipped", self.skipped):
            groups: dict[tuple[str, str], list[str]] = {}
            for name, text in entries.items():
                groups.setdefault((re.sub(r"\b\d+\b", "*", name), text), []).append(name)
            lines.append(f"{title}: {len(entries)}")
            for (pattern, text), names in groups.items():
                label = f"{pattern} ({len(names)})" if len(names) > 1 else names[0] or "the model"
                lines.append(f"  {label}: {text}")
        return "\n".join(lines)

    def add_swapped(
        self, name: str, module: nn.Module, recipe: Recipe, like: Tensor | None
    ) -> None:
        """`like` is a parameter on the module's device. On some cards PyTorch keeps the work."""
        text = describe(module, recipe)
        gpu = None if like is None else cards.gpu_of(like)
        if isinstance(module, PackedLinear):  # its own forward runs our kernels, on any card
            self.swapped[name] = text
            return
        if recipe.whole and like is not None and not cards.fuses_layers(like):
            self.skipped[name] = "it is fused only on Hopper GPUs whose table was measured"
            return
        if like is None or gpu is None or (card := verdict(gpu)).always:
            self.swapped[name] = text
            return
        cards.told.add(gpu)
        if recipe.whole:
            sizes = ", on the sizes where its parts run our kernels"
            self.swapped[name] = text + sizes * (recipe.kind not in ("experts", "router", PACKED))
            return
        work = work_of(module, recipe, like.dtype)
        if work is None:
            self.swapped[name] = f"{text}, on the widths where it was timed to win"
        elif (found := card.token_ranges(work)) == ((1, MAX_TOKENS),):
            self.swapped[name] = text
        elif found:
            ranges = [f"{x} or more" if y == MAX_TOKENS else f"{x} to {y}" for x, y in found]
            more = " and other counts of" * (len(ranges) > MAX_RANGES)
            self.swapped[name] = f"{text}, on {', '.join(ranges[:MAX_RANGES])}{more} tokens"
        else:
            self.skipped[name] = card.reason


def describe(module: nn.Module, recipe: Recipe) -> str:
    if recipe.kind == "loss":
        return "cross-entropy loss" + ", with no logits" * (NO_LOGITS in vars(module))
    if recipe.kind == "router":
        return f"{recipe.whole.routing.scoring} router"
    if recipe.kind == PACKED:
        data = next(x for x in module.parameters() if x.dtype in BY_DTYPE)
        layer = "linear" if isinstance(module, nn.Linear) else f"{recipe.activation} experts"
        return f"{BY_DTYPE[data.dtype].name.upper()} {layer}"
    if recipe.norm:
        offset = next(iter(recipe.norm.plans.values())).formula.weight_offset
        text = "LayerNorm" if recipe.kind == "layernorm" else "RMSNorm"
        return f"{text}, scaled by {offset:g} + {recipe.norm.weight}" if offset else text
    names = {"linear": "linear", "transposed": "transposed linear", "decoder": "decoder layer"}
    text = names.get(recipe.kind, f"{recipe.activation} MLP") + describe_fp8(module)
    if recipe.kind == "experts":
        text = f"{recipe.activation} experts" + describe_fp8(module)
    if recipe.ungated and len(recipe.ungated.layers) == 1:
        text = f"linear and {recipe.activation}"
    if recipe.ungated and any(module.get_submodule(x).p for x in recipe.ungated.inner_dropouts):
        text += ", unfused in training, which has dropout between its layers"
    judged = module.get_submodule("self_attn.o_proj") if recipe.kind == "decoder" else module
    if any(p.dtype is torch.float32 for name, p in judged.named_parameters() if SCALE not in name):
        text += ", only under autocast: it is fp32"
    children = [module.get_submodule(x.name) for x in recipe.watches if x.name]
    if (recipe.layers or recipe.ungated) and any(map(has_hooks, children)):
        text += ", unfused while a child has hooks"
    return text


def work_of(module: Any, recipe: Recipe, dtype: torch.dtype) -> ModelLayer | None:
    """None for a norm that takes any width. An fp32 GEMM is taken to run under bf16 autocast."""
    if recipe.norm:
        width = recipe.norm.width
        return None if width is None else ModelLayer(recipe.kind, type_name(dtype), width)
    name = type_name(dtype if dtype in HALVES else torch.bfloat16)
    if recipe.ungated:  # its first layer stands for it
        first = module.get_submodule(recipe.ungated.layers[0])
        return work_of(first, vars(first)[RECIPE], dtype)
    if recipe.layers:
        down, first = (module.get_submodule(x) for x in recipe.layers[:2])
        return ModelLayer("mlp", name, down.out_features, first.in_features, down.in_features)
    shape = module.weight.shape
    return ModelLayer(recipe.kind, name, *(shape if recipe.kind == "linear" else shape[::-1]))
