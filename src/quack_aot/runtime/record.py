"""`QUACK_AOT_RECORD`: the calls of each problem, as lines of a file that processes may share.

A process appends what it has counted since it last wrote, so the lines of one problem add up.
"""

import contextlib
import functools
import os
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

import torch

from ..core.files import append_line, rewrite_lines
from ..workloads.workload import ELAPSED

WRITE_S = 2.0
"""A count is in the file after so long. A kill loses no more."""
MERGE_BYTES = 2**16
"""The lines are added up once the file has grown by this much, and has doubled."""


class Tally:
    """One process's counts for one file."""

    def __init__(self, path: Path, name: str) -> None:
        self.path, self.name = path, name
        self._calls: Counter[str] = Counter()
        self._counting, self._writing = threading.Lock(), threading.Lock()
        self._last_call: float | None = None
        self._elapsed_s, self._merged_bytes = 0.0, 0
        self._is_due = self._has_warned = False
        # Unlike `atexit`, it also runs in the children of multiprocessing.
        Finalize(None, self.write, (True,), exitpriority=0)

    def add(self, problems: Iterable[str] | Counter[str], on_gpu: bool) -> None:
        with self._counting:
            self._calls.update(problems)
            if on_gpu:
                now = time.monotonic()
                self._elapsed_s += now - (self._last_call or now)
                self._last_call = now
            was_due, self._is_due = self._is_due, True
        if not was_due:
            (timer := threading.Timer(WRITE_S, self._write_due)).daemon = True
            with contextlib.suppress(RuntimeError):  # no thread starts while Python exits
                timer.start()

    def _write_due(self) -> None:
        self._is_due = False
        self.write()

    def write(self, is_last: bool = False) -> None:
        with self._writing:
            with self._counting:
                calls, self._calls = self._calls, Counter()
                calls[ELAPSED] = int(1000 * self._elapsed_s)
                self._elapsed_s -= calls[ELAPSED] / 1000
            try:
                if lines := [f"{name} {count}" for name, count in calls.items() if count]:
                    append_line(self.path, "\n".join(lines).encode())
            except OSError as error:
                return self._warn(error)
            with contextlib.suppress(OSError):  # the record is whole without it
                if is_last or self.path.stat().st_size > 2 * self._merged_bytes + MERGE_BYTES:
                    self._merged_bytes = self.path.stat().st_size
                    rewrite_lines(self.path, added_up)
                    self._merged_bytes = self.path.stat().st_size

    def _warn(self, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            cause = f"cannot write to QUACK_AOT_RECORD's {self.name}: {error.strerror}"
            warnings.warn(f"{cause}. The record will be incomplete", RuntimeWarning, stacklevel=2)


def added_up(lines: list[bytes]) -> list[bytes]:
    """One line for each name that has counts. Other lines stay, ahead of those."""
    others, counts = [], Counter[bytes]()
    for line in lines:
        name, _, count = line.partition(b" ")
        if count.isdigit() and name[:1].isalpha():
            counts[name] += int(count)
        else:
            others.append(line)
    return others + [b"%s %d" % item for item in counts.items()]


_tallies: dict[str, Tally] = {}
os.register_at_fork(after_in_child=_tallies.clear)  # a child has neither their calls nor threads


@functools.cache
def path_of(name: str) -> Path:
    """Where the name led when it was first used. The process may change its folder later."""
    return Path(os.path.realpath(os.path.expanduser(name)))


def tally_of(name: str) -> Tally:
    return _tallies.get(name) or _tallies.setdefault(name, Tally(path_of(name), name))


def counting(
    file: str, problems: Sequence[object], on_gpu: bool, check: Callable[[Any], None] | None
) -> Callable[[Any], None]:
    """What runs before each call of a plan: its own `check`, and then the count."""
    names, is_new = list(map(str, problems)), True

    def count(arguments: Any) -> None:
        nonlocal is_new
        if check:
            check(arguments)
        (tally := tally_of(file)).add(names, on_gpu)
        if on_gpu and is_capturing():
            captured_calls().setdefault(file, Counter()).update(names)
        if is_new:  # so that even a process that is killed at once leaves its problems
            is_new = False
            tally.write()

    return count


def is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


@functools.cache
def captured_calls() -> dict[str, Counter[str]]:
    """By file, those of the capture in progress.

    A replay runs none of our code. So from now on, PyTorch's graphs keep and count their calls.
    """
    captured: dict[str, Counter[str]] = {}
    graph_type: Any = torch.cuda.CUDAGraph
    capture_end, replay = graph_type.capture_end, graph_type.replay

    @functools.wraps(capture_end)
    def end_and_keep(graph: Any) -> None:
        graph._quack_aot_calls = captured.copy()
        captured.clear()
        capture_end(graph)

    @functools.wraps(replay)
    def replay_and_count(graph: Any) -> None:
        replay(graph)
        for file, calls in getattr(graph, "_quack_aot_calls", {}).items():
            tally_of(file).add(calls, True)

    graph_type.capture_end, graph_type.replay = end_and_keep, replay_and_count
    return captured
