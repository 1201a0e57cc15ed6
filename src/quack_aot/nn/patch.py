"""Putting our layers into an existing model."""

import inspect
import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from .linear import Linear
from .mlp import MLP
from .norm import LayerNorm, RMSNorm
from .patch_layers import PatchedLinear, Recipe, has_hooks, restore, swap
from .patch_match import check_linear, find_recipe
from .patch_norm_match import Known, describe_norm, find_norm
from .patch_trace import Unestablished

NOT_LINEAR = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.modules.conv._ConvNd)


@dataclass
class PatchReport:
    """Keys are names from `named_modules`, so the model's own is ""."""

    swapped: dict[str, str] = field(default_factory=dict)
    """What each module now runs."""
    skipped: dict[str, str] = field(default_factory=dict)
    """Why each module was left alone that looks like a linear layer, an MLP or a norm."""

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
    """Make the model's linear layers, gated MLPs and norms run our kernels, in place.

    Only their classes change: modules, parameters and hooks stay the objects that they were. A
    call that our kernels do not take, such as a GEMM in fp32 outside autocast, runs the
    original forward. Patching again judges every module anew.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    uncalled = {id(x) for mlp in model.modules() if type(mlp) is MLP for x in mlp.children()}
    modules = {name: x for name, x in model.named_modules() if id(x) not in uncalled}
    swapped, reasons = {}, {}
    norms: Known = {}
    for name in sorted(modules, key=lambda name: not isinstance(modules[name], nn.Linear)):
        try:
            swapped[name] = swap_module(modules[name], norms)
        except Unestablished as reason:
            reasons[name] = str(reason)
    report = PatchReport()
    for name, module in modules.items():
        if name in swapped:
            report.swapped[name] = swapped[name]
        elif looks_linear(module) or looks_like_mlp(module) or looks_like_norm(module):
            report.skipped[name] = reasons[name]
    return report


def swap_module(module: Any, norms: Known) -> str:
    if "forward" in vars(module):
        raise Unestablished("the instance has a forward of its own")
    if type(module) in (Linear, MLP, LayerNorm, RMSNorm):
        raise Unestablished("it runs quack_aot's kernels already")
    restore(module)
    if hasattr(module, "_is_fsdp_managed_module"):
        raise Unestablished("FSDP shards it")
    if isinstance(module, nn.Linear):
        check_linear(module)
        module.__class__ = PatchedLinear
        return "linear" + conditions(module)
    recipe = judge(module, norms)
    swap(module, recipe)
    if recipe.norm:
        return describe_norm(recipe.norm)
    kind = f"{recipe.activation} MLP" if recipe.layers else "transposed linear"
    return kind + conditions(module)


def judge(module: nn.Module, norms: Known) -> Recipe:
    try:
        return find_recipe(module)
    except Unestablished as reason:
        try:
            return find_norm(module, norms)
        except Unestablished:
            if looks_like_norm(module):
                raise
        raise reason


def conditions(module: nn.Module) -> str:
    text = ""
    if any(p.dtype is torch.float32 for p in module.parameters()):
        text += ", only under autocast: it is fp32"
    if not isinstance(module, nn.Linear) and any(map(has_hooks, module.children())):
        text += ", unfused while a child has hooks"
    return text


def looks_linear(module: nn.Module) -> bool:
    """This and the two below only choose which modules left alone are reported, and how."""
    has_matrix = any(p.ndim > 1 for p in module.parameters(recurse=False))
    return hasattr(module, "in_features") or (has_matrix and not isinstance(module, NOT_LINEAR))


def looks_like_mlp(module: nn.Module) -> bool:
    if sum(map(looks_linear, module.children())) < 2:
        return False
    if re.search("mlp|ffn|feedforward", type(module).__name__, re.IGNORECASE):
        return True
    forward = inspect.getattr_static(type(module), "forward")
    return inspect.isfunction(forward) and forward.__code__.co_argcount == 2


def looks_like_norm(module: nn.Module) -> bool:
    if isinstance(module, nn.LayerNorm | nn.RMSNorm):
        return True
    name = type(module).__name__.lower()
    is_block = any(True for child in module.children() for _ in child.parameters())
    return "norm" in name and not is_block and not re.search("batch|group|instance", name)
