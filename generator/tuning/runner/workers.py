"""The one way in which work reaches a GPU: in a process that a hang or a fault may cost."""

import contextlib
from collections.abc import Callable
from multiprocessing.connection import wait
from typing import Any, Protocol

from quack_aot.core.errors import QuackError

from ...toolchain.pool import Failure, Work, Worker
from .gpu_work import TIME, GpuRequest, Readings
from .intruders import GpuInUseError, met_intruder
from .store import ResultsStore
from .timings import Measurement
from .turns import gpu_turn

POLL_S = 0.05
STEP_LIMIT_S = 20

Result = Measurement | Readings | Failure


class Gone(Exception):
    """The worker takes no more requests: the tuner is ending, or the worker's rank has left."""


class GpuWorker(Protocol):
    def run(self, request: GpuRequest, check: Callable[[], None]) -> Result:
        """`check` is called while it waits, and may raise to give up."""

    def close(self) -> None: ...


class LocalWorker:
    """This process's GPU. The worker process starts on first use, and again after a failure."""

    def __init__(self, work: Work, uuid: str | None, limit_s: float = STEP_LIMIT_S) -> None:
        """It takes a turn on the GPU `uuid` for each request. With None, the caller holds one."""
        self.work, self.uuid, self.limit_s = work, uuid, limit_s
        self.process: Worker | None = None

    def run(self, request: Any, check: Callable[[], None] = lambda: None) -> Any:
        with gpu_turn(self.uuid, check) if self.uuid else contextlib.nullcontext():
            process = self.process = self.process or Worker(self.work, self.limit_s)
            ended, result = False, None
            try:
                process.give(request)
                while not ended:
                    check()
                    wait([process.pipe], POLL_S)
                    ended, result = process.poll()
            finally:
                if not ended or isinstance(result, Failure):
                    self.close()
            return result

    def close(self) -> None:
        if self.process:
            self.process.stop()
        self.process = None


def run_and_store(
    worker: GpuWorker, request: GpuRequest, store: ResultsStore, check: Callable[[], None]
) -> bool:
    """Run the candidates that have no fault. False if one failed, and the rest must run again.

    A failure that is no candidate's fault puts the problem in `store.skipped`.
    """
    problem = request.problem
    request = request._replace(candidates=store.sound(problem, request.candidates))
    if not request.candidates or problem in store.skipped:
        return True
    if not isinstance(result := worker.run(request, check), Failure):
        store.add(request.kind, result)
        return True
    if met_intruder(result):
        raise GpuInUseError.stopping(result, store.recent.withdraw())
    if result.step is None:
        raise QuackError(f"the GPU could not be used for {problem}: {result.reason}")
    reason = result.reason.splitlines()[0]
    if result.is_fault_of(request.candidates):
        fault, timed = request.keyed({result.step: reason}), request.kind == TIME
        store.add(
            request.kind, Measurement(problem, None, fault) if timed else Readings(problem, fault)
        )
    else:
        too_large = "it does not fit the GPU's free memory"
        store.skipped[problem] = too_large if result.is_out_of_memory else reason
    return False
