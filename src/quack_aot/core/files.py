"""Writing files so that a kill or a full disk leaves the old content or the new, never a part."""

import contextlib
import ctypes
import fcntl
import hashlib
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

DRAFT_AGE_S = 600
"""A draft this old was left by a process that was killed."""
AT_FDCWD, RENAME_EXCHANGE = -100, 2


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """A failed write does not say which file it was for."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error


def replace_file(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}.draft")
    try:
        with naming(path):
            draft.write_bytes(data)
            draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise


def remove_old_drafts(folder: Path) -> None:
    for draft in folder.glob(".*.draft"):
        with contextlib.suppress(FileNotFoundError):
            if draft.stat().st_mtime < time.time() - DRAFT_AGE_S:
                draft.unlink()


@contextlib.contextmanager
def holding(file: IO[bytes], mode: int = fcntl.LOCK_EX) -> Iterator[None]:
    with contextlib.ExitStack() as end:
        with contextlib.suppress(OSError):  # some shared file systems have no locks
            fcntl.flock(file, mode)
            end.callback(fcntl.flock, file, fcntl.LOCK_UN)  # a child forked meanwhile shares it
        yield


def append_line(path: Path, line: bytes) -> None:
    """Many processes may append at once. A line that does not fit the disk is taken back."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with naming(path), path.open("a+b", buffering=0) as file, holding(file):
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - 1))
        start = b"" if file.read() in (b"", b"\n") else b"\n"  # a kill tore the last line
        rest = start + line + b"\n"
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except OSError:
            file.truncate(size)
            raise


def read_lines(path: Path) -> list[bytes]:
    """What `append_line` has written; nothing if there is no file."""
    if not path.exists():
        return []
    with path.open("rb") as file, holding(file, fcntl.LOCK_SH):
        return file.read().splitlines()


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait until no other process is in such a block. The file stays."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file, holding(file):
        yield


@contextlib.contextmanager
def holding_folder(folder: Path) -> Iterator[tuple[Path, Path]]:
    """No other process replaces it meanwhile. Gives two free names beside it."""
    draft, aside, lock = (folder.with_name(f".{folder.name}.{x}") for x in ("new", "old", "lock"))
    with locked(lock):
        if aside.exists() and not folder.exists():  # a kill fell between two renames
            aside.rename(folder)
        for stale in (draft, aside):
            shutil.rmtree(stale, ignore_errors=True)
        yield draft, aside


@contextlib.contextmanager
def replacing_folder(folder: Path) -> Iterator[Path]:
    """A draft to fill, which then takes the folder's place."""
    with holding_folder(folder) as (draft, aside):
        try:
            yield draft
            if not folder.exists():
                draft.rename(folder)
            elif not exchange(draft, folder):
                folder.rename(aside)
                draft.rename(folder)
                shutil.rmtree(aside)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def exchange(first: Path, second: Path) -> bool:
    """Swap two names in one step. False where the file system cannot, as NFS cannot."""
    names = AT_FDCWD, bytes(first), AT_FDCWD, bytes(second)
    return bool(ctypes.CDLL(None).renameat2(*names, RENAME_EXCHANGE) == 0)
