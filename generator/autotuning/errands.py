"""Running `tasks` one at a time in a worker, and keeping their results so that a rerun resumes."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from quack_aot.core.files import append_line, digest, read_lines

from ..pool import Failure, run_tasks
from .tasks import Setup, serve

STEP_LIMIT_S = 60
"""A user's function may compile something of its own on a first call."""

Ask = Callable[..., Any]
"""`ask(task, *arguments)` gives its result or a `Failure`, or raises `TimeoutError`."""


@contextlib.contextmanager
def worker(setup: Setup, until: float) -> Iterator[Ask]:
    """Its process starts with the first task, and again after a failure."""
    waiting: list[Any] = []
    results: Any = run_tasks(serve, waiting, 1, STEP_LIMIT_S, until)

    def ask(task: Callable[..., Any], *arguments: Any) -> Any:
        waiting.append(functools.partial(task, setup, *arguments))
        for _, result in results:
            if isinstance(result, Failure):
                return result._replace(reason=result.reason.removeprefix("RuntimeError: "))
            return result
        raise TimeoutError

    with contextlib.closing(results):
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
