"""Whether a process's memory stays flat."""

import functools
import gc
import itertools
import mmap
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

WARM_UP, FEWEST = 2, 3
"""The reading that ends the warm-up, and the steps that a verdict needs after it."""
MIB = 2**20


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def device_bytes() -> int:
    """With the driver's own, and any other process's."""
    free, total = torch.cuda.mem_get_info()
    return total - free


class Gauge(NamedTuple):
    read: Callable[[], int]
    noise: int
    """How much it may grow from one reading to the next."""
    unit: str = "bytes"


GAUGES = {
    "Python's objects": Gauge(sys.getallocatedblocks, 500, "blocks"),
    "resident memory": Gauge(resident_bytes, 4 * MIB),
    "tensors on the GPU": Gauge(lambda: torch.cuda.memory_allocated(), 0),  # noqa: PLW0108
    "all of the GPU's memory": Gauge(device_bytes, 4 * MIB),
}


class Growth(NamedTuple):
    gauge: str
    first: int
    last: int
    step: int
    """Three steps in four were as large. A leak grows at all of them; code that loads, at few."""

    @property
    def leaks(self) -> bool:
        return self.step > GAUGES[self.gauge].noise

    def __str__(self) -> str:
        change = f"{self.first:,} to {self.last:,} {GAUGES[self.gauge].unit}"
        return f"{self.gauge}: {change}, steadily by {max(0, self.step):,} a reading"


class Meter:
    def __init__(self) -> None:
        self.readings: list[list[int]] = []

    def read(self) -> None:
        """With our bounded caches empty, and torch's. So one that has no bound shows as a leak."""
        for x in gc.get_objects():
            is_ours = type(x) is functools._lru_cache_wrapper and "quack_aot" in str(x.__module__)
            if is_ours and x.cache_info().maxsize is not None:
                x.cache_clear()
        gc.collect()
        torch.cuda.empty_cache()
        self.readings.append([x.read() for x in GAUGES.values()])

    def growths(self) -> list[Growth]:
        """There are none if the readings are too few."""
        settled = self.readings[WARM_UP - 1 :]
        if len(settled) <= FEWEST:
            return []
        found = []
        for name, values in zip(GAUGES, zip(*settled, strict=True), strict=True):
            steps = sorted(y - x for x, y in itertools.pairwise(values))
            found.append(Growth(name, values[0], values[-1], steps[len(steps) // 4]))
        return found
