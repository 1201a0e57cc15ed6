"""Worker processes that may hang or crash, at the cost of one task each time.

The standard pools cannot kill one task, and lose all of them when a worker dies.
"""

import multiprocessing
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

Work = Callable[[Any, Callable[[Any], None]], Any]
"""`work(task, report)`. Each `report(step)` restarts the clock, and names what is about to run."""

START_LIMIT_S = 300


class Failure(NamedTuple):
    """A task that raised, crashed or ran out of time. Its worker is not used again."""

    reason: str
    step: Any
    """What the task last reported, or None."""


def run_tasks(
    work: Work, tasks: list[Any], workers: int, limit_s: float
) -> Iterator[tuple[Any, Any]]:
    """Yield (task, result or Failure) as tasks end. The caller may add to `tasks` meanwhile."""
    busy: list[Worker] = []
    idle: list[Worker] = []
    try:
        while tasks or busy:
            while tasks and len(busy) < workers:
                busy.append(idle.pop() if idle else Worker(work, limit_s))
                busy[-1].give(tasks.pop(0))
            wait([x.pipe for x in busy], min(x.deadline for x in busy) - time.monotonic())
            for worker in busy[:]:
                ended, result = worker.poll()
                if not ended:
                    continue
                busy.remove(worker)
                if isinstance(result, Failure):
                    worker.stop()
                else:
                    idle.append(worker)
                yield worker.task, result
    finally:
        for worker in busy + idle:
            worker.stop()


class Worker:
    def __init__(self, work: Work, limit_s: float) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(work, theirs), daemon=True)
        self.process.start()
        theirs.close()
        self.limit_s = limit_s

    def give(self, task: Any) -> None:
        self.task, self.step = task, None
        self.deadline = time.monotonic() + START_LIMIT_S  # imports do not count against a task
        self.pipe.send(task)

    def poll(self) -> tuple[bool, Any]:
        """Whether the task has ended, and how."""
        try:
            while self.pipe.poll():
                kind, value = self.pipe.recv()
                if kind != "step":
                    return True, value if kind == "result" else Failure(value, self.step)
                self.step, self.deadline = value, time.monotonic() + self.limit_s
        except (EOFError, ConnectionError):
            self.process.join()
            return True, Failure(f"crashed with exit code {self.process.exitcode}", self.step)
        if time.monotonic() > self.deadline:
            return True, Failure(f"hung for {self.limit_s:g} s", self.step)
        return False, None

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


def serve(work: Work, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its workers
    try:
        while True:
            task = pipe.recv()
            pipe.send(("step", None))
            try:
                message = "result", work(task, lambda step: pipe.send(("step", step)))
            except Exception as error:
                message = "error", "".join(traceback.format_exception_only(error)).strip()
            pipe.send(message)
    except (EOFError, ConnectionError):
        return  # the parent was killed
