"""Planned launches as the bytes that `csrc/launcher.c` reads."""

import functools
import operator
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..core.errors import PackError
from ..core.tracing import fixed, opaque
from ..packs.pack import Kernel
from ..planning.launch import SLOT_SHIFT, TENSOR_MAP, Launch

EARLY_ONLY = ("prefetch_steps", "prefetch_clusters")
"""Parameters that the launcher zeroes when a kernel will not start before the previous one ends."""

HEADER = struct.Struct("<8Q4i")
"""The start of a plan: the launcher's `Context`."""

_SLOTTED, _IF_EARLY = 1, 2
_CELL = struct.Struct("<Q")
_STEP = struct.Struct("<Q6I")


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


class Parameters:
    """Those of a kernel, as a step holds them."""

    def __init__(self, declaration: str) -> None:
        declared = [param.split(":") for param in declaration.split()]
        names, kinds = zip(*declared, strict=True)
        self.maps = kinds.count("map")
        self.cells = len(kinds) - self.maps
        self.flags = bytes(
            _IF_EARLY if x in EARLY_ONLY else y in ("ptr", "f32") for x, y in declared[self.maps :]
        )
        self.values = operator.itemgetter(*names)
        self.layout = _step_layout(self.maps, self.cells)


_parameters = functools.cache(Parameters)
"""Kernels that share a list of parameters can share a trace."""


class Loaded:
    """A kernel on a device."""

    def __init__(self, kernel: Kernel, handle: int) -> None:
        self.kernel, self.handle, self.parameters = kernel, handle, _parameters(kernel.params)
        _names[handle] = kernel.name


def pack_step(loaded: Loaded, launch: Launch) -> bytes:
    kernel, own = loaded.kernel, fixed(loaded.parameters)
    block = kernel.threads, launch.smem_bytes or kernel.smem_bytes
    head = loaded.handle, *block, own.maps, own.cells, launch.blocks, launch.cluster
    try:
        return opaque(own.layout.pack, *head, own.flags, *own.values(launch.values))
    except KeyError as error:
        wanted = f"{kernel.name} takes {error}, which this release does not pass"
        raise PackError(f"{wanted}: tune the packs of QUACK_AOT_PACKS again") from error


@functools.cache
def _step_layout(maps: int, cells: int) -> struct.Struct:
    return struct.Struct(
        f"{_STEP.format}{-(-cells // 8) * 8}s{f'{TENSOR_MAP.size}s' * maps}{cells}q"
    )


def launches_in(plan: bytes, stream: int) -> Iterator[Launched]:
    at = HEADER.size
    while at < len(plan):
        handle, threads, smem_bytes, maps, cells, blocks, cluster = _STEP.unpack_from(plan, at)
        yield Launched(_names[handle], blocks, cluster, threads, smem_bytes, stream)
        at += _step_layout(maps, cells).size


def relocated(plan: bytes, bases: Sequence[int]) -> bytes:
    """A plan's steps, with `bases[i]` in the place of each slot i, for use in a longer plan."""
    steps, at = bytearray(plan[HEADER.size :]), 0
    while at < len(steps):
        _, _, _, maps, cells, _, _ = _STEP.unpack_from(steps, at)
        end, flags = at + _step_layout(maps, cells).size, at + _STEP.size
        first_cell = end - cells * _CELL.size
        addresses = range(first_cell - maps * TENSOR_MAP.size, first_cell, TENSOR_MAP.size)
        slotted = [
            first_cell + i * _CELL.size for i in range(cells) if steps[flags + i] == _SLOTTED
        ]
        for place in (*addresses, *slotted):
            index, offset = divmod(_CELL.unpack_from(steps, place)[0], 1 << SLOT_SHIFT)
            _CELL.pack_into(steps, place, bases[index] + offset)
        at = end
    return bytes(steps)
