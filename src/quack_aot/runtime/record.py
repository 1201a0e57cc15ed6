"""`QUACK_AOT_RECORD`: each distinct problem of a process, as a line of a file.

It holds no lock in memory, which a fork could leave held.
"""

import os
import warnings
from pathlib import Path

from ..core.files import append_line

MAX_REMEMBERED = 2**16
"""After so many distinct problems they are forgotten, and one may be written again."""

_paths: dict[str, str] = {}
"""Where each name led when it was first used. The process may change its folder later."""
_done: dict[tuple[str, ...], object] = {}


def record_problem(file: str, problem: object) -> None:
    if not _is_first(file, str(problem)):
        return
    try:
        path = _paths.setdefault(file, os.path.abspath(os.path.expanduser(file)))
        append_line(Path(path), str(problem).encode())
    except OSError as error:
        if _is_first(file):
            cause = f"cannot write to QUACK_AOT_RECORD's {file}: {error.strerror}"
            warnings.warn(f"{cause}. The record will be incomplete", RuntimeWarning, stacklevel=2)


def _is_first(*key: str) -> bool:
    """True once, however many threads ask."""
    token = object()
    if len(_done) >= MAX_REMEMBERED and key not in _done:
        _done.clear()
    return _done.setdefault(key, token) is token
