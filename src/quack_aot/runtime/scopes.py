"""Modes that hold for the whole process while a `with` block on any thread is open."""

import contextlib
from collections.abc import Iterator

Scopes = list[None]
"""An entry for each open block. A plain list is safe between threads, and quickest to test."""


@contextlib.contextmanager
def opened(scopes: Scopes) -> Iterator[None]:
    scopes.append(None)
    try:
        yield
    finally:
        scopes.pop()
