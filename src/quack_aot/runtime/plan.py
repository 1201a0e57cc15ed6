"""A launch as the planner describes it, and as bytes in the layout of `csrc/launcher.c`."""

import ctypes
import functools
import operator
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..core.errors import PackError
from ..core.pack import Kernel

EARLY_ONLY = ("prefetch_steps", "prefetch_clusters")
"""Parameters that the launcher zeroes when a kernel will not start before the previous one ends."""

HEADER = struct.Struct("<8Q3i4x")
"""The start of a plan: the launcher's `Context`."""

_IF_EARLY = 2
_STEP = struct.Struct("<Q6I")
_MAP = struct.Struct("<6Q6I")
UNUSED_MAP = bytes(_MAP.size)
_UINT16 = 1
_SWIZZLE = {0: 0, 32: 1, 64: 2, 128: 3}
_PROMOTE_128_BYTES = 2


@functools.lru_cache(maxsize=4096)
def inverse(divisor: int) -> int:
    """A shift, above a 32-bit factor: `x * factor >> shift` is `x // divisor` for x below 2^31."""
    shift = 31 + (divisor - 1).bit_length()
    return shift << 32 | -(-(1 << shift) // divisor)


def float_bits(value: float) -> int:
    """A constant as the value of an `f32` parameter. Otherwise such a value is a `slot`."""
    return ctypes.c_uint32.from_buffer(ctypes.c_float(value)).value


def slot(index: int) -> int:
    """Stands for the call's argument `index`, from 1. Add a byte offset to it as to an address."""
    return index << 56


def tensor_map(
    address: int,
    sizes: tuple[int, int, int],
    strides_bytes: tuple[int, int],
    box: tuple[int, int],
    swizzle_bytes: int,
) -> bytes:
    """A map of 16-bit elements, innermost dimension first; the last is the batch, or 0 for 2-D."""
    swizzle = _SWIZZLE[swizzle_bytes]
    return _MAP.pack(address, *sizes, *strides_bytes, *box, 1, _UINT16, swizzle, _PROMOTE_128_BYTES)


class Launch(NamedTuple):
    kernel: str
    blocks: int
    cluster: int
    values: dict[str, Any]
    """At least the kernel's parameters, by name."""
    smem_bytes: int = 0
    """Less than the kernel's own, so that more blocks fit an SM. 0 is all of that."""


class Launched(NamedTuple):
    """A launch that was made."""

    kernel: str
    blocks: int
    """The grid, which has one dimension."""
    cluster: int
    threads: int
    smem_bytes: int
    stream: int


_names: dict[int, str] = {}
"""Of every loaded kernel, by its handle."""


class Loaded:
    """A kernel on a device."""

    def __init__(self, kernel: Kernel, handle: int) -> None:
        self.kernel, self.handle = kernel, handle
        _names[handle] = kernel.name
        declared = [param.split(":") for param in kernel.params.split()]
        names, kinds = zip(*declared, strict=True)
        maps = kinds.count("map")
        cells = len(kinds) - maps
        self._counts = maps, cells
        flags = (_IF_EARLY if x in EARLY_ONLY else y in ("ptr", "f32") for x, y in declared[maps:])
        self._flags = bytes(flags)
        self._values = operator.itemgetter(*names)
        self._layout = _step_layout(maps, cells)

    def step(self, launch: Launch) -> bytes:
        _, blocks, cluster, values, smem_bytes = launch
        head = self.handle, self.kernel.threads, smem_bytes or self.kernel.smem_bytes, *self._counts
        try:
            return self._layout.pack(*head, blocks, cluster, self._flags, *self._values(values))
        except KeyError as error:
            wanted = f"{self.kernel.name} takes {error}, which this release does not pass"
            raise PackError(f"{wanted}: tune the packs of QUACK_AOT_PACKS again") from error


@functools.cache
def _step_layout(maps: int, cells: int) -> struct.Struct:
    return struct.Struct(f"{_STEP.format}{-(-cells // 8) * 8}s{f'{_MAP.size}s' * maps}{cells}q")


def launches_in(plan: bytes, stream: int) -> Iterator[Launched]:
    at = HEADER.size
    while at < len(plan):
        handle, threads, smem_bytes, maps, cells, blocks, cluster = _STEP.unpack_from(plan, at)
        yield Launched(_names[handle], blocks, cluster, threads, smem_bytes, stream)
        at += _step_layout(maps, cells).size
