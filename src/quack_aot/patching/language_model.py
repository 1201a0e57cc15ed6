"""A `transformers` language model as a whole. A call may take our loss, or our decode step."""

import inspect
import sys
from dataclasses import dataclass
from typing import Any

from torch import nn

from .generation.model import decode_model
from .loss import HOME, NO_LOGITS, DeferringHead, causal_lm_loss, is_as_known
from .probing import names_in
from .recipe import RECIPE, Binding, Recipe, still_holds
from .trace import UnsupportedPattern
from .wrappers import WithChild, own_class, reaches_class_forward


@dataclass(frozen=True)
class LanguageModel:
    theirs: Any
    """The loss function that ours stands for."""
    head: str | None
    """The child that computes the logits, if the forward is seen to call it."""

    def run(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """None for a call that the original forward must take as it is."""
        if self.head is None:
            return None
        if kwargs.get("labels") is None:
            return decode_model(model, self.head, args, kwargs)
        if not getattr(model, NO_LOGITS, False):  # the compiler would not guard a test with `in`
            return None
        if model.loss_function is not causal_lm_loss:
            return None
        view = WithChild(model, self.head, DeferringHead(model._modules[self.head]))
        return own_class(model).forward(view, *args, **kwargs)


def can_leave_out_logits(model: Any) -> bool:
    recipe = vars(model).get(RECIPE)
    if recipe is None or recipe.kind != "loss" or recipe.whole.head is None:
        return False
    return reaches_class_forward(model) and RECIPE in vars(model._modules[recipe.whole.head])


def loss_property(original: Any) -> property:
    """For the patched class. A loss that the user sets, before or after, stays theirs."""
    own = original.loss_function

    def get(model: Any) -> Any:
        function, recipe = own.fget(model), model.__dict__.get(RECIPE)
        is_known = recipe is not None and function is recipe.whole.theirs
        return causal_lm_loss if is_known and still_holds(model, recipe) else function

    return property(get, own.fset)


def has_loss(kind: Any) -> bool:
    """Whether it is a transformers model whose forward calls its `loss_function`."""
    is_property = isinstance(inspect.getattr_static(kind, "loss_function", None), property)
    return is_property and HOME in sys.modules and "loss_function" in names_in(kind.forward)


def find_language_model(model: Any) -> Recipe:
    home = sys.modules[HOME]
    theirs = home.ForCausalLMLoss
    chosen = home.LOSS_MAPPING.get(getattr(model, "loss_type", None), theirs)
    if vars(model).get("_loss_function", chosen) is not theirs:
        raise UnsupportedPattern("its loss is not that of a causal language model")
    names = (home, "fixed_cross_entropy"), (nn.functional, "cross_entropy")
    bindings = tuple(Binding(owner, name, getattr(owner, name, None)) for owner, name in names)
    if not is_as_known(theirs, bindings):
        raise UnsupportedPattern("on tiny tensors, its loss differs from the cross-entropy")
    called, output = names_in(own_class(model).forward), model.get_output_embeddings()
    if "super" in called:  # which would refuse a `WithChild` as `self`
        called = ()
    head = next(
        (name for name, x in model._modules.items() if x is output and name in called), None
    )
    return Recipe("loss", None, bindings, whole=LanguageModel(theirs, head))
