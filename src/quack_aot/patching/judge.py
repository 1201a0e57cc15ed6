"""Which of our layers a module is, if any."""

import inspect
import re
from typing import Any

from torch import nn

from .decoder.families import family_of
from .decoder.twin import find_decoder_layer
from .experts.forward import find_experts
from .experts.match import is_experts
from .experts.router import find_router, is_router
from .feed_forward import find_feed_forward, has_feed_forward
from .language_model import find_language_model, has_loss
from .match import find_linear, find_recipe
from .norm_match import find_norm
from .packed.match import find_packed, holds_packed
from .recipe import Recipe
from .trace import UnsupportedPattern
from .wrappers import own_class

NOT_LINEAR = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.modules.conv._ConvNd)


def judge(module: nn.Module) -> Recipe:
    """Raises `UnsupportedPattern` if it is none. A swapped module is judged as its original."""
    if (kind := own_class(module)) is not type(module):
        view: Any = object.__new__(kind)
        view.__dict__ = vars(module)
        module = view
    if family := family_of(kind):
        return find_decoder_layer(module, family)
    if has_loss(kind):
        return find_language_model(module)
    if has_feed_forward(kind):
        return find_feed_forward(module)
    if holds_packed(kind):
        return find_packed(module)
    if isinstance(module, nn.Linear):
        return find_linear(module)
    if is_experts(module):
        return find_experts(module)
    if is_router(module):
        return find_router(module)
    if looks_like_experts(module):
        raise UnsupportedPattern("it does not follow transformers' `experts_implementation`")
    try:
        return find_recipe(module)
    except UnsupportedPattern as reason:
        try:
            return find_norm(module)
        except UnsupportedPattern:
            if looks_like_norm(module):
                raise
        raise reason


def looks_swappable(module: nn.Module) -> bool:
    """This and those below only choose which modules left alone are reported, and how."""
    if family_of(kind := own_class(module)) or has_loss(kind) or looks_like_experts(module):
        return True
    return looks_linear(module) or looks_like_mlp(module) or looks_like_norm(module)


def looks_like_experts(module: nn.Module) -> bool:
    """Experts in one tensor, perhaps a quantised one."""
    is_stacked = any(p.ndim > 2 for p in module.parameters(recurse=False))
    return is_experts(module) or (is_stacked and "expert" in type(module).__name__.lower())


def looks_linear(module: nn.Module) -> bool:
    has_matrix = any(p.ndim > 1 for p in module.parameters(recurse=False))
    return hasattr(module, "in_features") or (has_matrix and not isinstance(module, NOT_LINEAR))


def looks_like_mlp(module: nn.Module) -> bool:
    if sum(map(looks_linear, module.children())) < 2 or "experts" in module._modules:
        return False
    if re.search("mlp|ffn|feedforward", type(module).__name__, re.IGNORECASE):
        return True
    forward = inspect.unwrap(inspect.getattr_static(type(module), "forward"))
    return inspect.isfunction(forward) and forward.__code__.co_argcount == 2


def looks_like_norm(module: nn.Module) -> bool:
    if isinstance(module, nn.LayerNorm | nn.RMSNorm):
        return True
    name = type(module).__name__.lower()
    is_block = any(True for child in module.children() for _ in child.parameters())
    return "norm" in name and not is_block and not re.search("batch|group|instance", name)
