"""Keeping what was read from some modules for as long as nothing about them has changed.

Reading a decoder layer's children takes longer than its kernels do on one token. A `Memo` instead
compares everything that they hold with what it was, in loops that run in C. It keeps no module and
no weight alive: each call takes the tensors from the modules anew.
"""

import functools
import weakref
from collections.abc import Hashable, Iterator
from itertools import chain, repeat
from operator import attrgetter, getitem
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..recipe import MEMO, RECIPE

HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
METHODS = "forward", "__call__", "_apply_gate"

dtype_of = attrgetter("dtype")
flatten = chain.from_iterable


class Sources(NamedTuple):
    """What a reading depends on, beside a module and its descendants."""

    tables: list[dict[Any, Any]]
    """Such as a config's attributes."""
    names: list[tuple[Any, str]]
    """Attributes of classes and of Python modules."""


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
        self.watch_members(modules, found.groups)

    def watch_attributes(self, modules: list[nn.Module], sources: Sources) -> None:
        hooks = [vars(x)[name] for x in modules for name in HOOKS]
        wrappers = [vars(x._hf_hook) for x in modules if "_hf_hook" in vars(x)]
        tables = *map(vars, modules), *filter(None, hooks), *wrappers, *sources.tables
        self.empty = [x for x in hooks if not x]
        self.tables = list({id(x): x for x in tables}.values())
        self.copies = [x.copy() for x in self.tables]
        names = dict.fromkeys((*sources.names, *flatten(map(class_attributes, modules))))
        self.owners, self.names = [owner for owner, _ in names], [name for _, name in names]
        self.bound = [getattr(owner, name, None) for owner, name in names]

    def watch_members(self, modules: list[nn.Module], groups: list[dict[str, Tensor]]) -> None:
        """Children and tensors are known by their ids. A child that dies ends the memo."""
        holders = [table for x in modules for table in (x._parameters, x._buffers)]
        tables = *holders, *(x._modules for x in modules)
        self.empty += [x for x in tables if not x]
        self.members = [x.values() for x in tables if x]
        self.ids = list(map(id, flatten(self.members)))
        places = {id(x): (table, key) for table in holders for key, x in table.items()}
        tensors = [x for group in groups for x in group.values()]
        self.labels = [list(group) for group in groups]
        self.holders = [places[id(x)][0] for x in tensors]
        self.keys = [places[id(x)][1] for x in tensors]
        self.dtypes = list(map(dtype_of, tensors))

    def recall(self, root: nn.Module, key: Hashable) -> Found | None:
        """None if anything has changed."""
        try:
            if self.root != id(root) or self.key != key or not self.is_unchanged():
                return None
            tensors: list[Any] = list(map(getitem, self.holders, self.keys))
        except (KeyError, RuntimeError, ValueError):  # such as from `==` on two tensors
            return None
        if list(map(dtype_of, tensors)) != self.dtypes:
            return None
        rest = iter(tensors)
        return Found(self.value, [dict(zip(x, rest, strict=False)) for x in self.labels])

    def is_unchanged(self) -> bool:
        return (
            not any(self.empty)
            and list(map(id, flatten(self.members))) == self.ids
            and self.tables == self.copies
            and list(map(type, map(weakref.ref.__call__, self.modules))) == self.types
            and list(map(getattr, self.owners, self.names, repeat(None))) == self.bound
        )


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
