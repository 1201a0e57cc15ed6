"""Running `tasks` one at a time in a worker, and keeping their results so that a rerun resumes."""

import contextlib
import functools
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from quack_aot.core.files import append_line, digest, read_lines

from ..pool import Failure
from ..tuner.crew import LocalLane
from .tasks import Setup, serve

STEP_LIMIT_S = 60
"""A user's function may compile something of its own on a first call."""

Ask = Callable[..., Any]
"""`ask(task, *arguments)` gives its result or a `Failure`, or raises `TimeoutError`."""


@contextlib.contextmanager
def worker(setup: Setup, until: float) -> Iterator[Ask]:
    """Its process starts with the first task, and again after a failure."""
    lane: Any = LocalLane(serve, setup.uuid, STEP_LIMIT_S)

    def check_time() -> None:
        if time.monotonic() > until:
            raise TimeoutError

    def ask(task: Callable[..., Any], *arguments: Any) -> Any:
        check_time()
        result = lane.run(functools.partial(task, setup, *arguments), check_time)
        if isinstance(result, Failure):
            return result._replace(reason=result.reason.removeprefix("RuntimeError: "))
        return result

    with contextlib.closing(lane):
        yield ask


class Journal:
    """A line a result, under the hash of all that it depends on."""

    def __init__(self, path: Path, cold: bool) -> None:
        self.path = path
        self.results: dict[str, Any] = {}
        if cold:
            path.unlink(missing_ok=True)
        for line in read_lines(path):
            with contextlib.suppress(ValueError, TypeError):  # a kill tore it
                self.results.update(json.loads(line))

    def get(self, what: object) -> Any:
        return self.results.get(digest(repr(what).encode()))

    def put(self, what: object, result: Any) -> Any:
        entry = {digest(repr(what).encode()): result}
        append_line(self.path, json.dumps(entry).encode())
        self.results.update(entry)
        return result
