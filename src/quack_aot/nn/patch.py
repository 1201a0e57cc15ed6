"""Putting our layers into an existing model."""

import inspect
import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from .linear import Linear
from .mlp import MLP
from .patch_layers import PatchedLinear, has_hooks, restore, swap
from .patch_match import check_linear, find_recipe
from .patch_trace import Unestablished

NOT_LINEAR = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.modules.conv._ConvNd)


@dataclass
class PatchReport:
    """Keys are names from `named_modules`, so the model's own is ""."""

    swapped: dict[str, str] = field(default_factory=dict)
    """What each module now runs."""
    skipped: dict[str, str] = field(default_factory=dict)
    """Why each module was left alone that looks like a linear layer or an MLP."""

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


def patch(model: nn.Module) -> PatchReport:
    """Make the model's linear layers and gated MLPs run our kernels, in place.

    Only their classes change: modules, parameters and hooks stay the objects that they were. A
    call that our kernels do not take, such as one in fp32 outside autocast, runs the original
    forward. Patching again judges every module anew.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    uncalled = {id(x) for mlp in model.modules() if type(mlp) is MLP for x in mlp.children()}
    modules = {name: x for name, x in model.named_modules() if id(x) not in uncalled}
    swapped, reasons = {}, {}
    for name in sorted(modules, key=lambda name: not isinstance(modules[name], nn.Linear)):
        try:
            swapped[name] = swap_module(modules[name])
        except Unestablished as reason:
            reasons[name] = str(reason)
    report = PatchReport()
    for name, module in modules.items():
        if name in swapped:
            report.swapped[name] = swapped[name] + conditions(module)
        elif looks_linear(module) or looks_like_mlp(module):
            report.skipped[name] = reasons[name]
    return report


def swap_module(module: Any) -> str:
    if "forward" in vars(module):
        raise Unestablished("the instance has a forward of its own")
    if type(module) in (Linear, MLP):
        raise Unestablished("it runs quack_aot's kernels already")
    restore(module)
    if hasattr(module, "_is_fsdp_managed_module"):
        raise Unestablished("FSDP shards it")
    if isinstance(module, nn.Linear):
        check_linear(module)
        module.__class__ = PatchedLinear
        return "linear"
    recipe = find_recipe(module)
    swap(module, recipe)
    return f"{recipe.activation} MLP" if recipe.layers else "transposed linear"


def conditions(module: nn.Module) -> str:
    text = ""
    if any(p.dtype is torch.float32 for p in module.parameters()):
        text += ", only under autocast: it is fp32"
    if not isinstance(module, nn.Linear) and any(map(has_hooks, module.children())):
        text += ", unfused while a child has hooks"
    return text


def looks_linear(module: nn.Module) -> bool:
    """This and `looks_like_mlp` only choose which of the modules left alone are reported."""
    has_matrix = any(p.ndim > 1 for p in module.parameters(recurse=False))
    return hasattr(module, "in_features") or (has_matrix and not isinstance(module, NOT_LINEAR))


def looks_like_mlp(module: nn.Module) -> bool:
    if sum(map(looks_linear, module.children())) < 2:
        return False
    if re.search("mlp|ffn|feedforward", type(module).__name__, re.IGNORECASE):
        return True
    forward = inspect.getattr_static(type(module), "forward")
    return inspect.isfunction(forward) and forward.__code__.co_argcount == 2
