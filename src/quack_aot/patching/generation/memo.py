"""Keeping what was read from some modules for as long as nothing about them has changed.

Reading a decoder layer's children takes longer than its kernels do on one token. A `Memo` instead
compares everything that they hold with what it was, in loops that run in C. It keeps no module and
no weight alive: each call takes the tensors from the modules anew.
"""

import functools
import weakref
from collections.abc import Callable, Hashable, Iterator
from itertools import chain, repeat, starmap
from operator import attrgetter, contains, getitem
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..recipe import MEMO, NAME, RECIPE

FORWARD_HOOKS = "_forward_hooks", "_forward_pre_hooks"
MEMBERS = "_parameters", "_buffers", "_modules"
LABELS = NAME, "_is_hf_initialized", "in_features", "out_features"
BOOKKEEPING = {*vars(nn.Module()), *LABELS} - {"training", *FORWARD_HOOKS}
"""Attributes on which no forward pass without gradients depends, or that are watched otherwise."""
UNREAD_SETTING = "_experts_implementation_internal"
"""Of a config. Swapped experts ignore it, and `generate` may switch it there and back."""
METHODS = "forward", "__call__", "_apply_gate"
DTYPE = (attrgetter("dtype"),)
LAYOUT = (*DTYPE, attrgetter("shape"), Tensor.stride, Tensor.data_ptr)

flatten = chain.from_iterable


class Sources(NamedTuple):
    """What a reading depends on, beside a module and its descendants."""

    tables: list[dict[Any, Any]]
    """Such as a config's attributes."""
    names: list[tuple[Any, str]]
    """Attributes of classes and of Python modules."""
    properties: tuple[Callable[[Tensor], Any], ...] = DTYPE
    """Of each tensor that was found."""


class Found(NamedTuple):
    value: Any
    """None if the modules are not for this path."""
    groups: list[dict[str, Tensor]]
    """Their parameters and buffers, for each native call."""


NOTHING = Found(None, [])


class Memo:
    def __init__(self, root: nn.Module, key: Hashable, sources: Sources, found: Found) -> None:
        modules = list(root.modules())
        self.root, self.key, self.value = id(root), key, found.value
        forget = functools.partial(forget_memo, weakref.ref(self))
        self.modules = [weakref.ref(x, forget) for x in modules]
        self.types = list(map(type, modules))
        self.watch_attributes(modules, sources)
        self.watch_tensors(modules, found.groups)
        self.properties = sources.properties
        self.described = self.describe(list(map(getitem, self.holders, self.keys)))

    def watch_attributes(self, modules: list[nn.Module], sources: Sources) -> None:
        """Children and tensors are known by their ids. A child that dies ends the memo."""
        hooks = [vars(x)[name] for x in modules for name in FORWARD_HOOKS]
        wrappers = [vars(x._hf_hook) for x in modules if "_hf_hook" in vars(x)]
        tables = {id(x): x for x in (*filter(None, hooks), *wrappers, *sources.tables)}
        self.no_hooks = [x for x in hooks if not x]
        self.tables, self.copies = list(tables.values()), [x.copy() for x in tables.values()]

        self.dicts = list(map(vars, modules))
        self.sizes = list(map(len, self.dicts))
        watched = [(own, name) for own in self.dicts for name in own if is_watched(own, name)]
        self.places, self.attributes = [own for own, _ in watched], [name for _, name in watched]
        self.values = list(map(getitem, self.places, self.attributes))
        self.kept = [(own, name) for own in self.dicts for name in own if is_activation(own[name])]
        self.members = [own[name].values() for own, name in watched if name in MEMBERS]
        self.ids = list(map(id, flatten(self.members)))

        names = dict.fromkeys((*sources.names, *flatten(map(class_attributes, modules))))
        self.owners, self.names = [owner for owner, _ in names], [name for _, name in names]
        self.bound = [getattr(owner, name, None) for owner, name in names]

    def watch_tensors(self, modules: list[nn.Module], groups: list[dict[str, Tensor]]) -> None:
        holders = [table for x in modules for table in (x._parameters, x._buffers)]
        places = {id(x): (table, key) for table in holders for key, x in table.items()}
        found = [places[id(x)] for group in groups for x in group.values()]
        self.holders, self.keys = [table for table, _ in found], [key for _, key in found]
        self.labels = [list(group) for group in groups]

    def describe(self, tensors: list[Any]) -> list[list[Any]]:
        return [list(map(x, tensors)) for x in self.properties]

    def recall(self, root: nn.Module, key: Hashable) -> Found | None:
        """None if anything has changed."""
        try:
            if self.root != id(root) or self.key != key or not self.is_unchanged():
                return None
            tensors: list[Any] = list(map(getitem, self.holders, self.keys))
            if self.describe(tensors) != self.described:
                return None
        except (KeyError, RuntimeError, ValueError):  # such as from `==` on two tensors
            return None
        rest = iter(tensors)
        return Found(self.value, [dict(zip(x, rest, strict=False)) for x in self.labels])

    def is_unchanged(self) -> bool:
        return (
            list(map(len, self.dicts)) == self.sizes
            and list(map(getitem, self.places, self.attributes)) == self.values
            and all(starmap(contains, self.kept))  # or another attribute may have its place
            and not any(self.no_hooks)
            and list(map(id, flatten(self.members))) == self.ids
            and (self.tables == self.copies or self.has_like_tables())
            and list(map(type, map(weakref.ref.__call__, self.modules))) == self.types
            and list(map(getattr, self.owners, self.names, repeat(None))) == self.bound
        )

    def has_like_tables(self) -> bool:
        for table, copy in zip(self.tables, self.copies, strict=True):
            if UNREAD_SETTING in table:
                copy[UNREAD_SETTING] = table[UNREAD_SETTING]
        return self.tables == self.copies


def is_watched(attributes: dict[str, Any], name: str) -> bool:
    """A forward cannot have read a child or a tensor from an empty table."""
    if name in MEMBERS:
        return bool(attributes[name])
    return name not in BOOKKEEPING and not is_activation(attributes[name])


def is_activation(x: Any) -> bool:
    """What a hook keeps on its module, anew at each step. No step reads such an attribute."""
    return any(map(is_activation, x)) if type(x) is tuple else isinstance(x, Tensor) and x.ndim > 1


def forget_memo(reference: "weakref.ref[Memo]", dead_module: Any) -> None:
    if (memo := reference()) is not None:
        memo.__dict__ = {"root": None}


class Holder:
    """The attribute of a module. It stays the same object, as a memo watches the attributes."""

    memo: Memo | None = None

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy of the module starts with none."""
        return type(None), ()


def class_attributes(module: nn.Module) -> Iterator[tuple[Any, str]]:
    yield from ((type(module), name) for name in METHODS if hasattr(type(module), name))
    if recipe := vars(module).get(RECIPE):
        yield from ((x.owner, x.name) for x in recipe.bindings)
        for watch in recipe.watches:
            yield from ((watch.kind, name) for name, _ in (*watch.methods, *watch.values))


def recall(module: nn.Module, key: Hashable) -> Found | None:
    """What `remember` was given, if it still holds."""
    holder = module.__dict__.get(MEMO)
    return holder and holder.memo and holder.memo.recall(module, key)


def remember(module: nn.Module, key: Hashable, sources: Sources, found: Found) -> Found:
    holder = vars(module)[MEMO] = vars(module).get(MEMO) or Holder()
    holder.memo = Memo(module, key, sources, found)
    return found
