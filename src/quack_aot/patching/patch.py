"""Putting our layers into an existing model, and taking them out."""

import fnmatch
import warnings
from collections.abc import Iterable
from typing import Any

from torch import nn

from ..nn.linear import Linear
from ..nn.mlp import MLP
from ..nn.norm import LayerNorm, RMSNorm
from ..nn.packed_modules import PackedMoE
from .classes import restore, swap
from .decoder.families import family_of
from .decoder.fp8 import check_cards, choose_fp8
from .experts.match import is_experts
from .judge import judge, looks_swappable
from .language_model import can_leave_out_logits, has_loss
from .loss import NO_LOGITS
from .recipe import RECIPE, Recipe, still_holds
from .report import PatchReport
from .trace import UnsupportedPattern
from .wrappers import own_class, parallel_forward, reaches_class_forward


def patch(
    model: nn.Module, *, skip: str | Iterable[str] = (), logits: bool = True, fp8: bool = False
) -> PatchReport:
    """Make a model's decoder layers, loss, experts, linear layers, MLPs and norms run our kernels.

    Only their classes change: modules, parameters and hooks stay the objects that they were. A
    call that our kernels do not take, or are not known to win on its card, runs the original
    forward. Patching again takes in what has changed, and never undoes a swap.

    Args:
        skip: Patterns of module names, as `fnmatch` takes them. A module that matches is left
            alone, with all that it holds.
        logits: False promises that a call with `labels` reads only the loss. The logits then
            never all exist, and using them raises an error.
        fp8: The decoder layers' GEMMs run in FP8, forward and backward, on the model's own
            weights. On a GPU that has no such kernels, it raises an error.
    """
    check_model(model)
    for name, value in ("logits", logits), ("fp8", fp8):
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, got {value!r}")
    if fp8:
        check_cards(model.modules())
    left_out, modules, reasons = matching(model, skip), dict(model.named_modules()), {}
    # An MLP is judged by its swapped children, so those go first.
    for name in sorted(
        reversed(modules), key=lambda name: not isinstance(modules[name], nn.Linear)
    ):
        try:
            if modules[name] in left_out:
                raise UnsupportedPattern("skip= names it")
            if family_of(own_class(modules[name])) and left_out.intersection(
                modules[name].modules()
            ):
                raise UnsupportedPattern("skip= names a part of it")
            swap(modules[name], name, find(modules[name]))
        except UnsupportedPattern as reason:
            reasons[name] = str(reason)
    choose_logits(modules.values(), logits)
    choose_fp8(modules.values(), [x for name, x in modules.items() if name not in reasons], fp8)

    report, first = PatchReport(), next(model.parameters(), None)
    for name, module in modules.items():
        recipe = vars(module).get(RECIPE)
        if recipe and (name not in reasons or still_holds(module, recipe)):
            report.add_swapped(name, module, recipe, next(module.parameters(), first))
        elif looks_swappable(module):
            report.skipped[name] = reasons[name]
    return report


def choose_logits(modules: Iterable[nn.Module], logits: bool) -> None:
    takers = []
    for module in modules:
        vars(module).pop(NO_LOGITS, None)
        if not logits and can_leave_out_logits(module):
            vars(module)[NO_LOGITS] = True
            takers.append(module)
    if not (logits or takers):
        warnings.warn(
            "logits=False changes nothing here: it needs a causal language model of transformers, "
            "with its own forward and loss, whose head is a swapped linear layer",
            stacklevel=3,
        )


def unpatch(model: nn.Module) -> None:
    """Give every module that `patch` swapped its own class back."""
    check_model(model)
    for module in model.modules():
        restore(module)


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def matching(model: nn.Module, skip: str | Iterable[str]) -> set[nn.Module]:
    """The modules that a pattern names, by any of their names, and all that those hold."""
    named, found = list(model.named_modules(remove_duplicate=False)), set[nn.Module]()
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"skip takes patterns of module names, not a {type(pattern).__name__}")
        matches = [module for name, module in named if fnmatch.fnmatchcase(name, pattern)]
        if not matches:
            message = f"skip has {pattern!r}, which matches the whole name of no module"
            warnings.warn(message, stacklevel=3)
        found.update(*(module.modules() for module in matches))
    return found


def find(module: nn.Module) -> Recipe:
    # A model's loss is found by whatever forward runs, such as one that accelerate has wrapped.
    if not (
        reaches_class_forward(module) or parallel_forward(module) or has_loss(own_class(module))
    ):
        remedy = '; experts_implementation="quack_aot" reaches inside it' * is_experts(module)
        raise UnsupportedPattern(f"the instance has a forward of its own{remedy}")
    if type(module) in (Linear, MLP, PackedMoE, LayerNorm, RMSNorm):
        raise UnsupportedPattern("it runs quack_aot's kernels already")
    return judge(module)
