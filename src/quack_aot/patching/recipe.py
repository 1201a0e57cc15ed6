"""What `patch` established about a module, and whether that still holds.

Every call checks it again, and `torch.compile` traces those checks.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..nn.children import has_hooks
from ..ops.rows.norm import Formula

RECIPE, NAME = "_quack_aot_recipe", "_quack_aot_name"
"""The attributes of a swapped module: its `Recipe`, and its name in the model."""
MEMO = "_quack_aot_memo"
"""The attribute in which a decoder layer or a model keeps what its decode steps have read."""
FP8 = "_quack_aot_fp8"
"""The attribute of a decoder layer, and of its experts, whose GEMMs run in FP8."""
FORWARDS: list[Any] = []
"""The forward of each patched class."""
PACKED = "packed"
"""The kind of a linear layer or of experts whose weights are packed."""
ORIGINAL = "_quack_aot_original"
"""The attribute of a patched class that holds the class that it stands for."""


class Binding(NamedTuple):
    """A name in a class or a Python module, and the object that the forward found there."""

    owner: Any
    name: str
    value: Any


class Watch(NamedTuple):
    """What a fused forward assumes of one descendant, or with no name of the module itself."""

    name: str
    kind: type
    methods: tuple[tuple[str, Callable[..., Any]], ...]
    values: tuple[tuple[str, Any], ...]
    children: tuple[str, ...] | None = None
    """Their names in order, if the forward loops over them."""


class NormPlan(NamedTuple):
    formula: Formula
    dtype: torch.dtype
    keeps_order: bool
    """The original result's dimensions lie in memory as the input's do."""


class Norm(NamedTuple):
    weight: str | None
    bias: str | None
    width: int | None
    plans: dict[tuple[Any, ...], NormPlan]
    """By `Setting`, as a plain tuple. With no parameters, their dtype is taken as the input's."""


class Ungated(NamedTuple):
    """The descendants of an MLP with no gate, or of its first half, by their dotted names."""

    layers: tuple[str, ...]
    """The one or two linear layers, in the order in which they run."""
    transposed: tuple[bool, ...]
    """For each of those, whether its weight is (inputs, outputs)."""
    inner_dropouts: tuple[str, ...]
    """Those between the layers. It is fused only while they do nothing."""
    last_dropouts: tuple[str, ...]
    last_norm: str | None = None
    """In BERT's layer, the norm of the result's sum with the input."""


class Recipe(NamedTuple):
    kind: str
    """`linear`, `transposed`, `mlp`, `ungated`, `rmsnorm`, `layernorm`, `decoder`, `loss`,
    `experts`, `router` or `packed`."""
    keyword: str | None
    """The name of the forward's input."""
    bindings: tuple[Binding, ...]
    watches: tuple[Watch, ...] = ()
    activation: str | None = None
    layers: tuple[str, ...] = ()
    """An MLP's children: (down, gate, up) or (down, gate_up)."""
    norm: Norm | None = None
    whole: Any = None
    """For the last five kinds: an object whose `run` takes all the forward's arguments."""
    ungated: Ungated | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Recipe":
        """A module's copy must run as it does, or their results would differ in the last bits."""
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """It is pickled as None, as it holds only for the code that this process has loaded."""
        return type(None), ()


def comparable(value: Any) -> Any:
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    return value


def descendant(module: Any, name: str) -> Any:
    """As `get_submodule`, but far quicker. It gives None if only the last step is missing."""
    if "." not in name:
        return module._modules.get(name)
    for part in name.split("."):
        module = module._modules.get(part)
    return module


def still_holds(module: Any, recipe: Recipe) -> bool:
    for owner, name, value in recipe.bindings:
        if getattr(owner, name, None) is not value:
            return False
    for name, kind, methods, values, children in recipe.watches:
        owner = descendant(module, name) if name else module
        if name and (type(owner) is not kind or has_hooks(owner)):
            return False
        if children is not None and tuple(owner._modules) != children:
            return False
        for method, function in methods:
            if method in owner.__dict__ or getattr(type(owner), method) is not function:
                return False
        for key, value in values:
            found = getattr(owner, key, None)
            if found is not value and comparable(found) != value:
                return False
    return True
