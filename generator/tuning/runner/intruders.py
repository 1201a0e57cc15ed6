"""Noticing that another process runs kernels on this GPU.

The GPU shares its time between processes in slices. So among short, equal kernels that are queued
back to back, one seems longer by each slice that went elsewhere. That needs no process ids, which
a container hides. A process that only holds memory, such as a tuner awaiting its turn, is not seen.
"""

import contextlib
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

from quack_aot.core.errors import QuackError
from quack_aot.core.settings import shared_gpu

from ...toolchain.pool import Failure

SPINS, SPIN_CYCLES = 32, 200_000
"""A glance: about 3 ms, which is longer than a slice."""
GAP_US = 100
"""A kernel that is late by more was interrupted."""
WATCH_S, MAX_LOST = 0.25, 0.03
"""After a gap it watches for so long. The GPU is in use if that share of the time is lost."""
IN_USE = "another process is using the GPU"


class GpuInUseError(QuackError):
    @classmethod
    def stopping(cls, failure: Failure, dropped: int) -> "GpuInUseError":
        cause = failure.reason[failure.reason.index(IN_USE) :].splitlines()[0]
        return cls(
            f"{cause}, which spoils the timings. The tuner has stopped, and has dropped that "
            f"measurement and the {dropped} before it. Run it again when the GPU is idle, or "
            "name another in CUDA_VISIBLE_DEVICES. "
            "With QUACK_AOT_SHARED_GPU=1 it measures regardless"
        )


def met_intruder(failure: Failure) -> bool:
    return IN_USE in failure.reason


def spin_times_us() -> list[float]:
    """Of those kernels that were queued in time: a late host leaves gaps too."""
    import torch  # noqa: PLC0415

    events, in_time = [torch.cuda.Event(enable_timing=True) for _ in range(SPINS + 1)], []
    events[0].record()
    for start, end in itertools.pairwise(events):
        torch.cuda._sleep(SPIN_CYCLES)
        end.record()
        if not start.query():
            in_time.append((start, end))
    events[-1].synchronize()
    return [1000 * start.elapsed_time(end) for start, end in in_time]


def lost_share(seconds: float) -> float:
    """Of the GPU's time, over so many seconds and at least one glance."""
    lost_us, total_us, until = 0.0, 0.0, time.monotonic() + seconds
    while True:
        times = spin_times_us()
        usual = statistics.median(times or [0])  # for each glance, as the clock changes
        lost_us += sum(x - usual for x in times if x > usual + GAP_US)
        total_us += sum(times)
        if time.monotonic() >= until:
            return lost_us / (total_us or 1)


def watch() -> None:
    if (lost := lost_share(WATCH_S)) > MAX_LOST:
        raise GpuInUseError(f"{IN_USE} for {lost:.0%} of the time")


first_watch = functools.cache(watch)


@contextlib.contextmanager
def undisturbed(report: Callable[[Any], None]) -> Iterator[None]:
    """Around a measurement, in a worker. It raises `GpuInUseError`."""
    if shared_gpu():
        yield
        return
    first_watch()
    yield
    report("looking for other processes")  # so that no candidate is blamed
    if lost_share(0):
        watch()
