"""Whether a process's memory stays flat."""

import ctypes
import gc
import itertools
import mmap
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from ...runtime.device import get_device
from ..caches import bounded_caches

WARM_UP, FEWEST = 2, 3
"""The reading that ends the warm-up, and the steps that a verdict needs after it."""
MIB = 2**20
LIBC = ctypes.CDLL(None)


def statm_bytes(field: int) -> int:
    return int(Path("/proc/self/statm").read_text().split()[field]) * mmap.PAGESIZE


def device_bytes() -> int:
    """With the driver's own, and any other process's."""
    free, total = torch.cuda.mem_get_info()
    return total - free


def tensor_bytes() -> int:
    """With cuBLAS's workspaces."""
    return torch.cuda.memory_allocated()


def spare_bytes() -> int:
    """What PyTorch's allocator cannot give back: pools of graphs, and gaps between tensors."""
    return torch.cuda.memory_reserved() - tensor_bytes()


def driver_bytes() -> int:
    """Code, local memory, the driver's own tables, and other processes."""
    return device_bytes() - torch.cuda.memory_reserved()


def stack_bytes() -> int:
    device = get_device(torch.cuda.current_device())
    return device.driver.stack_bytes(device.context)


class Gauge(NamedTuple):
    title: str
    """Of its column."""
    read: Callable[[], int]
    noise: int | None = None
    """How much it may grow from one reading to the next. None if it only explains another gauge."""
    unit: str = "bytes"


GAUGES = {
    "Python's objects": Gauge("objects", sys.getallocatedblocks, 500, "blocks"),
    "resident memory": Gauge("resident", lambda: statm_bytes(1), 4 * MIB),
    "resident pages of files": Gauge("files", lambda: statm_bytes(2)),
    "all of the GPU's memory": Gauge("GPU", device_bytes, 4 * MIB),
    "tensors on the GPU": Gauge("tensors", tensor_bytes, 0),
    "the allocator's spare memory": Gauge("spare", spare_bytes),
    "the GPU's memory outside the allocator": Gauge("driver", driver_bytes),
    "a GPU thread's local memory": Gauge("local", stack_bytes),
}
LEGEND = (
    "In bytes, but for objects. Files, such as code, are part of resident. GPU is the sum of",
    "tensors, the allocator's spare memory, and the driver's: code, local memory, other processes.",
    "Local is for each thread that the GPU can hold.",
)


class Growth(NamedTuple):
    gauge: str
    first: int
    last: int
    step: int
    """The growth that three readings in four reached. Loading code grows only a few of them."""

    @property
    def leaks(self) -> bool:
        noise = GAUGES[self.gauge].noise
        return noise is not None and self.step > noise

    def __str__(self) -> str:
        change = f"{self.first:,} to {self.last:,} {GAUGES[self.gauge].unit}"
        return f"{self.gauge}: {change}, steadily by {max(0, self.step):,} a reading"


class MemoryMeter:
    def __init__(self) -> None:
        self.readings: list[list[int]] = []

    def read(self) -> list[int]:
        """Empty torch's cache and our bounded ones first, so an unbounded one shows as a leak."""
        for cache in bounded_caches():
            cache.cache_clear()
        gc.collect()
        torch.cuda.empty_cache()
        if trim := getattr(LIBC, "malloc_trim", None):  # glibc keeps freed pages resident
            trim(ctypes.c_size_t(0))
        self.readings.append([x.read() for x in GAUGES.values()])
        return self.readings[-1]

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
