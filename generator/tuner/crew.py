"""The GPUs of one tuner. A thread feeds each from one queue, while the main thread plans."""

import contextlib
import queue
import shutil
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Protocol

from quack_aot.core.errors import QuackError
from quack_aot.core.progress import console

from ..ops import op_of
from ..pool import Failure, Work, Worker
from ..stages.measure import STEP_LIMIT_S, Heat
from ..stages.timings import Race
from ..stages.turns import gpu_turn
from .heats import TIME, Readings
from .ledger import Ledger

POLL_S = 0.05
SWITCH_S = 1e-4
"""With Python's 5 ms, each of a thread's system calls would cost its GPU as much."""
FIRST_HEAT_S = 0.08

Result = Race | Readings | Failure
Entry = tuple[str, Sequence[str]]
"""A problem, and the options to run on it."""


class Gone(Exception):
    """The lane takes no more heats: the tuner is ending, or the lane's process has left."""


class Lane(Protocol):
    def run(self, heat: Heat, check: Callable[[], None]) -> Result:
        """`check` is called while it waits, and may raise `Gone`."""

    def close(self) -> None: ...


class LocalLane:
    """This process's GPU, in a worker that is replaced after a failure."""

    def __init__(self, work: Work, uuid: str, limit_s: float = STEP_LIMIT_S) -> None:
        self.work, self.uuid, self.limit_s = work, uuid, limit_s
        self.worker: Worker | None = None

    def run(self, heat: Heat, check: Callable[[], None]) -> Result:
        with gpu_turn(self.uuid, check):
            worker = self.worker = self.worker or Worker(self.work, self.limit_s)
            ended, result = False, None
            try:
                worker.give(heat)
                while not ended:
                    check()
                    wait([worker.pipe], POLL_S)
                    ended, result = worker.poll()
            finally:
                if not ended or isinstance(result, Failure):
                    self.close()
            assert result is not None
            return result

    def close(self) -> None:
        if self.worker:
            self.worker.stop()
        self.worker = None


class Crew:
    """A context manager. What goes wrong in a thread is raised by the next `wait`.

    The main thread goes on after a Ctrl-C, so it locks and waits only in C. A `Condition` does both
    in Python, where a Ctrl-C can leave its lock held for good.
    """

    def __init__(self, lanes: Sequence[Lane], ledger: Ledger, scratch: Path) -> None:
        self.ledger, self.lanes, self.scratch = ledger, len(lanes), scratch
        self.busy_s = 0.0
        """Over all lanes."""
        self._heat_s, self._closed = FIRST_HEAT_S, False
        self._running: list[Path] = []
        """The pack of each heat that is running."""
        self._queue: deque[Heat] = deque()
        self._groups: set[str] = set()
        self._packs: list[Path] = []
        self._error: BaseException | None = None
        self._lock = threading.RLock()
        self._wake_lanes = threading.Condition(self._lock)
        self._wake_main: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._threads = [threading.Thread(target=self._feed, args=(x,), daemon=True) for x in lanes]

    def __enter__(self) -> "Crew":
        self._switch_s = sys.getswitchinterval()
        sys.setswitchinterval(SWITCH_S)
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._closed = True
            self._wake_lanes.notify_all()
        for thread in self._threads:
            thread.join()
        sys.setswitchinterval(self._switch_s)

    @property
    def pending(self) -> int:
        with self._lock:
            return len(self._queue) + len(self._running)

    def races_in(self, seconds: float) -> int:
        return int(self.lanes * seconds / self._heat_s)

    @property
    def pending_s(self) -> float:
        return self.pending * self._heat_s / self.lanes

    def submit(self, kind: str, entries: Iterable[Entry], first: bool = False) -> None:
        """But for races, a heat whose result is known is left out."""
        ledger = self.ledger
        if not (new := [x for x in entries if kind == TIME or not ledger.find(kind, *x)]):
            return
        self._groups.update(f"{op_of(problem).group(problem)}_" for problem, _ in new)
        pack = self._pack()
        heats = [Heat(pack, x, ledger.sound(x, options), kind) for x, options in new]
        with self._lock:
            self._queue = deque([*heats, *self._queue] if first else [*self._queue, *heats])
            self._wake_lanes.notify_all()

    def wait(self, until: float, below: int = 0) -> None:
        """For at most `below` heats to be left, or for a monotonic time."""
        while not self._error and self.pending > below and (left_s := until - time.monotonic()) > 0:
            with contextlib.suppress(queue.Empty):
                self._wake_main.get(timeout=left_s)
        if self._error:
            raise self._error

    def cancel(self) -> None:
        """Those that have not started."""
        with self._lock:
            self._queue.clear()

    def run(self, kind: str, entries: Iterable[Entry], until: float) -> None:
        if time.monotonic() < until:
            self.submit(kind, entries)
        self.wait(until)
        self.cancel()

    def _pack(self) -> Path:
        """Of the stock's kernels in all groups so far, so each holds all that the last did."""
        stock, groups = self.ledger.stock, tuple(self._groups)
        names = [x for x in stock.kernels if x.startswith(groups)]
        if (folder := self.scratch / f"candidates-{len(names)}") not in self._packs:
            self._packs.append(stock.write(folder, names))
            with self._lock:
                unused = [x for x in self._packs[:-1] if x not in self._running]
            for old in unused:
                shutil.rmtree(old, ignore_errors=True)
        return folder

    def _check(self) -> None:
        if self._closed:
            raise Gone

    def _feed(self, lane: Lane) -> None:
        try:
            while True:
                with self._lock:
                    self._wake_lanes.wait_for(lambda: self._queue or self._closed)
                    self._check()
                    heat = self._queue.popleft()._replace(pack=self._packs[-1])
                    self._running.append(heat.pack)
                again: Heat | None = heat
                try:
                    again = self._run(lane, heat)
                finally:
                    with self._lock:
                        self._queue.extendleft([again] if again else [])
                        self._running.remove(heat.pack)
                        self._wake_lanes.notify_all()
                    self._wake_main.put(None)
        except Gone as reason:
            if reason.args:
                console.print(f"{reason}; the others take its share")
                self.lanes -= 1
        except BaseException as error:
            with self._lock:
                self._error, self._closed = error, True
                self._wake_lanes.notify_all()
            self._wake_main.put(None)
        finally:
            lane.close()

    def _run(self, lane: Lane, heat: Heat) -> Heat | None:
        """Returns the heat if it must run again, without a kernel that hung or faulted."""
        ledger, problem, began = self.ledger, heat.problem, time.monotonic()
        heat = heat._replace(options=ledger.sound(problem, heat.options))
        if not heat.options or problem in ledger.skipped:
            return None
        result = lane.run(heat, self._check)
        self.busy_s += (took_s := time.monotonic() - began)
        if not isinstance(result, Failure):
            ledger.add(heat.kind, result)
            if heat.kind == TIME:  # a worker's start is not a race's time
                self._heat_s += 0.02 * (min(took_s, 4 * self._heat_s) - self._heat_s)
            return None
        reason = result.reason.splitlines()[0]
        if result.step is None:
            raise QuackError(f"the GPU could not be used for {problem}: {result.reason}")
        if "out of memory" in reason.lower():
            ledger.skipped[problem] = "it does not fit the GPU's free memory"
        elif result.step not in heat.options or result.killed:
            ledger.skipped[problem] = reason
        else:
            key = f"{result.step}@{heat.options[result.step]}"
            timed = heat.kind == TIME
            fault = (
                Race(problem, None, {key: reason}) if timed else Readings(problem, {key: reason})
            )
            ledger.add(heat.kind, fault)
        return heat
