"""`QUACK_AOT_RECORD`: each distinct problem of a process, as a line of a file.

A line is one write to a file opened for appending. There is no lock in memory, which a fork could
leave held.
"""

import contextlib
import errno
import fcntl
import os
import warnings

_paths: dict[str, str] = {}
"""Where each name led when it was first used. The process may change its folder later."""
_done: dict[tuple[str, ...], object] = {}


def record_problem(file: str, problem: object) -> None:
    if not _is_first(file, str(problem)):
        return
    try:
        path = _paths.setdefault(file, os.path.abspath(os.path.expanduser(file)))
        _append(path, f"{problem}\n".encode())
    except OSError as error:
        if _is_first(file):
            cause = f"cannot write to QUACK_AOT_RECORD's {file}: {error.strerror}"
            warnings.warn(f"{cause}. The record will be incomplete", RuntimeWarning, stacklevel=2)


def _is_first(*key: str) -> bool:
    """True once, however many threads ask."""
    token = object()
    return _done.setdefault(key, token) is token


def _append(path: str, line: bytes) -> None:
    descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
    try:
        _flock(descriptor, fcntl.LOCK_EX)  # or the file may seem to end inside another's line
        size = os.fstat(descriptor).st_size
        if size and os.pread(descriptor, 1, size - 1) != b"\n":  # as an editor may leave it
            line = b"\n" + line
        if (written := os.write(descriptor, line)) < len(line):
            # The start of a name can be the name of a smaller problem.
            os.ftruncate(descriptor, os.lseek(descriptor, 0, os.SEEK_CUR) - written)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    finally:
        _flock(descriptor, fcntl.LOCK_UN)  # a child forked meanwhile shares the descriptor
        os.close(descriptor)


def _flock(descriptor: int, operation: int) -> None:
    with contextlib.suppress(OSError):  # some shared file systems have no locks
        fcntl.flock(descriptor, operation)
