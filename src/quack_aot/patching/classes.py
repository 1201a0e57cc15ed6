"""The classes that `patch` gives to modules.

Each is a subclass of the original with the same name and module, as wrapping policies, saved
configs and tracers go by those. A module whose recipe is gone or no longer holds runs the original.
"""

import contextlib
import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import nn

from ..nn.children import LINEAR_FORWARDS
from ..nn.linear import Linear
from ..nn.packed_modules import HoldsPacked
from ..pickling import patched_module
from . import forwards
from .feed_forward import METHOD, feed_forward_for, has_feed_forward
from .generation.uncompiled import generation_methods
from .judge import judge
from .language_model import has_loss, loss_property
from .loss import NO_LOGITS
from .packed.match import is_theirs
from .recipe import FORWARDS, FP8, MEMO, NAME, ORIGINAL, RECIPE, Recipe, still_holds
from .trace import UnsupportedPattern
from .wrappers import change_class, is_sharded_class, own_class


def forward_for(original: Any) -> Callable[..., Any]:
    """It reads no global. So it can have the original's, in which `jit.script` looks up the names
    of the source that it compiles, which is the original's too."""
    run, holds, attribute = forwards.run, still_holds, RECIPE

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        recipe, result = self.__dict__.get(attribute), None
        if recipe is not None and recipe.whole is not None:
            result = recipe.whole.run(self, args, kwargs) if holds(self, recipe) else None
        elif recipe is not None and len(args) + len(kwargs) == 1:
            result = run(self, recipe, args[0] if args else kwargs.get(recipe.keyword))
        return original.forward(self, *args, **kwargs) if result is None else result

    scope = getattr(original.forward, "__globals__", forward.__globals__)
    moved = FunctionType(forward.__code__, scope, closure=forward.__closure__)
    return functools.wraps(original.forward)(moved)


@functools.cache
def patched_class(original: Any) -> Any:
    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        self.__class__ = original  # nothing has been established about a new instance
        original.__init__(self, *args, **kwargs)

    def reduce(self: Any, protocol: int) -> Any:
        if type(self) is not patched:  # such as FSDP's subclass
            return original.__reduce_ex__(self, protocol)
        return patched_module, (original,), self.__getstate__()

    def set_state(self: Any, state: dict[str, Any]) -> None:
        """An unpickled module is judged anew, as its class and PyTorch may have changed."""
        original.__setstate__(self, state)
        if not isinstance(vars(self).get(RECIPE), Recipe):
            vars(self).pop(RECIPE, None)
            # In a cycle of references, a child may have no attributes yet.
            with contextlib.suppress(UnsupportedPattern, AttributeError):
                vars(self)[RECIPE] = judge(self)

    members = {
        "__init__": functools.wraps(original.__init__)(initialise),
        "forward": forward_for(original),
        "__reduce_ex__": reduce,
        "__setstate__": set_state,
        "__module__": original.__module__,
        ORIGINAL: original,
        FP8: False,  # a missing attribute of a module is slow to look up
    }
    if has_loss(original):
        members["loss_function"] = loss_property(original)
        members |= generation_methods(original)
    if has_feed_forward(original):  # its recipe is for that method alone
        members[METHOD] = feed_forward_for(original)
        del members["forward"]
    base = original
    if original is nn.Linear:
        base, members["fuse_grad_accum"] = Linear, False
        LINEAR_FORWARDS.append(members["forward"])
    if is_theirs(original):  # a cast would otherwise part its weights from their scales
        members |= {name: vars(HoldsPacked)[name] for name in ("_apply", "compute_dtype")}
    patched = type(original)(original.__name__, (base,), members)
    FORWARDS.append(patched.forward)
    return patched


def swap(module: Any, name: str, recipe: Recipe) -> None:
    kind = module.__class__
    if not hasattr(kind, ORIGINAL):
        patched = patched_class(own_class(module))
        change_class(
            module,
            rebased(kind, (kind.__bases__[0], patched)) if is_sharded_class(kind) else patched,
        )
    vars(module).update({RECIPE: recipe, NAME: name})


def restore(module: Any) -> None:
    if hasattr(type(module), ORIGINAL):
        change_class(module, unpatched_class(type(module)))
    for attribute in RECIPE, NAME, NO_LOGITS, MEMO, FP8:
        vars(module).pop(attribute, None)


def unpatched_class(kind: Any) -> Any:
    """FSDP and parametrizations derive a class from ours, which is made again on the original."""
    if not hasattr(kind, ORIGINAL):
        return kind
    if ORIGINAL in vars(kind):
        return getattr(kind, ORIGINAL)
    return rebased(kind, tuple(map(unpatched_class, kind.__bases__)))


def rebased(kind: Any, bases: tuple[type, ...]) -> Any:
    """FSDP's class has a forward only if transformers gave it one, which calls the old base's."""
    left_out = "__dict__", "__weakref__", *["forward"] * is_sharded_class(kind)
    members = {name: x for name, x in vars(kind).items() if name not in left_out}
    return type(kind)(kind.__name__, bases, members)
