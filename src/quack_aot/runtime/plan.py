"""A launch as the planner describes it, and as bytes in the layout of `csrc/launcher.c`."""

import ctypes
import functools
import operator
import struct
from typing import Any, NamedTuple

from ..core.pack import Kernel

EARLY_ONLY = ("prefetch_steps",)
"""Parameters that the launcher zeroes when a kernel will not start before the previous one ends."""

_IF_EARLY = 2
_MAP = struct.Struct("<6Q6I")
UNUSED_MAP = bytes(_MAP.size)
_UINT16 = 1
_SWIZZLE = {0: 0, 32: 1, 64: 2, 128: 3}
_PROMOTE_128_BYTES = 2


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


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
    """A map of 16-bit elements, innermost dimension first; the last is the batch."""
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


class Loaded:
    """A kernel on a device."""

    def __init__(self, kernel: Kernel, handle: int) -> None:
        self.kernel, self.handle = kernel, handle
        declared = [param.split(":") for param in kernel.params.split()]
        names, kinds = zip(*declared, strict=True)
        maps = kinds.count("map")
        cells = len(kinds) - maps
        self._counts = maps, cells
        flags = (_IF_EARLY if x in EARLY_ONLY else y in ("ptr", "f32") for x, y in declared[maps:])
        self._flags = bytes(flags)
        self._values = operator.itemgetter(*names)
        self._layout = struct.Struct(f"<Q6I{-(-cells // 8) * 8}s{f'{_MAP.size}s' * maps}{cells}q")

    def step(self, launch: Launch) -> bytes:
        _, blocks, cluster, values, smem_bytes = launch
        head = self.handle, self.kernel.threads, smem_bytes or self.kernel.smem_bytes, *self._counts
        return self._layout.pack(*head, blocks, cluster, self._flags, *self._values(values))
