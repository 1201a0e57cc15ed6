"""Files of results, with a JSON record on each line. A kill can tear only the last line."""

import functools
import json
import threading
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from quack_aot.core.files import append_line, rewrite_lines
from quack_aot.core.progress import console

T = TypeVar("T")

SUSPECTS = 50
"""A process that uses the GPU now and then may have been missed during so many measurements."""


def line_of(record: object) -> bytes:
    return json.dumps(record, separators=(",", ":")).encode()


def append_record(path: Path, record: object) -> None:
    append_line(path, line_of(record))


class RecentRecords:
    """The last records that each of a run's workers gave, which can still be taken back."""

    def __init__(self) -> None:
        self._lines: dict[int, deque[tuple[Path, bytes]]] = {}
        self.lock = threading.Lock()
        self.is_withdrawn = False

    def note(self, path: Path, record: object) -> None:
        """Each worker has a thread of its own."""
        own = self._lines.setdefault(threading.get_ident(), deque(maxlen=SUSPECTS))
        own.append((path, line_of(record)))

    def withdraw(self) -> int:
        """Take them out of their files, and return how many they were."""
        with self.lock:
            self.is_withdrawn = True
            suspects = {x for own in self._lines.values() for x in own}
            for path in {path for path, _ in suspects}:
                rewrite_lines(path, functools.partial(without, suspects, path))
        return len(suspects)


def without(suspects: set[tuple[Path, bytes]], path: Path, lines: list[bytes]) -> list[bytes]:
    return [x for x in lines if (path, x) not in suspects]


def parse_records(lines: Iterable[bytes], parse: Callable[[Any], T], path: Path) -> list[T]:
    """A line that is not JSON, or that `parse` refuses, is reported and skipped."""
    records = []
    for number, line in enumerate(lines, 1):
        try:
            records.append(parse(json.loads(line)))
        except (ValueError, TypeError, AttributeError, RecursionError):
            if line.strip():
                console.print(f"{path}, line {number}: not a whole measurement; skipped")
    return records
