"""Writing files so that a kill or a full disk leaves the old content or the new, never a part."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

DRAFT_AGE_S = 600
"""A draft this old was left by a process that was killed."""


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Add the path to an OSError. That of a failed write has none."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error


def replace_file(path: Path, data: bytes, mode: int | None = None) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}.draft")
    try:
        with naming(path):
            draft.write_bytes(data)
            if mode is not None:
                draft.chmod(mode)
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
    fcntl.flock(file, mode)
    try:
        yield
    finally:
        fcntl.flock(file, fcntl.LOCK_UN)  # closing it would not do: a forked child may share it


@contextlib.contextmanager
def holding_lines(path: Path) -> Iterator[IO[bytes]]:
    """The file, to be changed by no other process. It may be replaced while this one waits."""
    while True:
        with naming(path), path.open("a+b", buffering=0) as file, holding(file):
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                yield file
                return


def rewrite_lines(path: Path, change: Callable[[list[bytes]], list[bytes]]) -> None:
    """Replace the lines of a regular file, while other processes go on appending to it."""
    if not path.is_file():
        return
    with holding_lines(path) as file:
        file.seek(0)
        lines = change(file.read().splitlines())
        replace_file(path, b"".join(x + b"\n" for x in lines), path.stat().st_mode)


def append_line(path: Path, line: bytes) -> None:
    """Many processes may append at once. A line that does not fit the disk is taken back."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with holding_lines(path) as file:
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
    with naming(path), path.open("rb") as file, holding(file, fcntl.LOCK_SH):
        return file.read().splitlines()


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait until no other process is in such a block. The file stays."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file, holding(file):
        yield


@contextlib.contextmanager
def holding_folder(folder: Path) -> Iterator[None]:
    """No other process replaces the folder meanwhile. One that a kill left aside is put back."""
    with locked(_beside(folder, "lock")):
        _recover(folder)
        yield


@contextlib.contextmanager
def replacing_folder(folder: Path) -> Iterator[Path]:
    """A draft to fill, which then takes the folder's place in two renames."""
    with holding_folder(folder):
        try:
            yield (draft := _beside(folder, "new"))
            if folder.exists():
                folder.rename(_beside(folder, "old"))
            draft.rename(folder)
        finally:
            _recover(folder)


def _beside(folder: Path, ending: str) -> Path:
    return folder.with_name(f".{folder.name}.{ending}")


def _recover(folder: Path) -> None:
    """Undo a replacement that stopped between its renames, and remove what any has left."""
    if (old := _beside(folder, "old")).exists() and not folder.exists():
        old.rename(folder)
    for stale in (old, _beside(folder, "new")):
        shutil.rmtree(stale, ignore_errors=True)
