"""Layers whose weight their parent reads itself. Packed, they would make it raise."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Iterator

from torch import nn

from ..wrappers import own_class

READ_BY_PARENT = "its parent reads its weight, and does not only call it"
METADATA = "dtype", "device"


def is_read_by_parent(model: nn.Module, name: str) -> bool:
    parent, _, own = name.rpartition(".")
    return own in children_read(own_class(model.get_submodule(parent)))


@functools.lru_cache(maxsize=1024)
def children_read(kind: type) -> set[str]:
    """Each `x` of a `self.x.weight` in its forward, or in a method that the forward calls.

    Reads under an `if` do not count: most are for an option that is off, as `pretraining_tp` is.
    If one does run, `ops.packed.guarded` refuses it.
    """
    found, methods = set(), ["forward"]
    for method in methods:
        for node in usual_path(syntax_of(kind, method)):
            match node:
                case ast.Attribute(ast.Attribute(ast.Name("self"), child), "weight"):
                    found.add(child)
                case ast.Call(ast.Attribute(ast.Name("self"), called)) if called not in methods:
                    methods.append(called)
    return found


def syntax_of(kind: type, method: str) -> ast.AST:
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(getattr(kind, method))))
    except (AttributeError, OSError, SyntaxError, TypeError):  # it is no method, or has no source
        return ast.Pass()


def usual_path(node: ast.AST) -> Iterator[ast.AST]:
    """Its nodes, less the body of each `if`, and those of which only the metadata is read."""
    if not (isinstance(node, ast.Attribute) and node.attr in METADATA):
        yield node
        for field, value in ast.iter_fields(node):
            if not (isinstance(node, (ast.If, ast.IfExp)) and field == "body"):
                for child in value if isinstance(value, list) else [value]:
                    yield from usual_path(child) if isinstance(child, ast.AST) else ()
