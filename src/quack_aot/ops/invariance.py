"""`batch_invariant`: a mode in which a row's result depends on that row alone."""

import contextlib
from collections.abc import Iterator

from torch.compiler import is_dynamo_compiling

from ..runtime.launch import invariant_scopes
from ..runtime.scopes import Scopes, opened

traced_scopes: Scopes = []
"""The scopes that dynamo has followed a function into. Each run of the graph writes back a list
that its trace changed, which in `invariant_scopes` would lose another thread's entry."""


def is_invariant() -> bool:
    """Dynamo guards on the answer, so a function is compiled once for each mode."""
    return len(invariant_scopes) > 0 or len(traced_scopes) > 0


@contextlib.contextmanager
def batch_invariant() -> Iterator[None]:
    """Inside, a row's result has the same bits whatever the other rows, and however many.

    K is then never split, and every kernel sums it in the same order. The mode holds for the whole
    process, as autograd runs backward passes on threads of its own. A CUDA graph or an exported
    program that is made inside keeps the mode.
    """
    with opened(traced_scopes if is_dynamo_compiling() else invariant_scopes):
        yield
