"""One launch of a kernel, and the values that its parameters can have."""

import ctypes
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..core.tracing import opaque

MAX_BLOCKS = 2**31 - 2**12
SLOT_SHIFT = 56
MAX_ARGUMENTS = 126
"""The tensors and floats of one native call, beside its scratch."""

TENSOR_MAP = struct.Struct("<6Q6I")
"""The `MapSpec` of `csrc/launcher.c`."""
UNUSED_MAP = bytes(TENSOR_MAP.size)
_UINT16 = 1
_SWIZZLE = {0: 0, 32: 1, 64: 2, 128: 3}
_PROMOTE_128_BYTES = 2


class Launch(NamedTuple):
    kernel: str
    blocks: int
    cluster: int
    values: dict[str, Any]
    """At least the kernel's parameters, by name."""
    smem_bytes: int = 0
    """Less than the kernel's own, so that more blocks fit an SM. 0 is all of that."""


def slot(index: int) -> int:
    """Stands for the launcher's argument `index`, from 1, which each call fills in.

    It is an address or a float. Add a byte offset to it as to an address.
    """
    return index << SLOT_SHIFT


SCRATCH = slot(1)
_ARGUMENT_SLOTS = tuple(map(slot, range(2, 2 + MAX_ARGUMENTS)))


def slots_for(names: Iterable[str]) -> dict[str, int]:
    """A slot for each of a call's arguments. The launcher takes them in this order."""
    return dict(zip(names, _ARGUMENT_SLOTS, strict=False))


def float_bits(value: float) -> int:
    """A constant as the value of an `f32` parameter. Otherwise such a value is a `slot`."""
    return ctypes.c_uint32.from_buffer(ctypes.c_float(value)).value


def fast_divisor(divisor: int) -> int:
    """A shift, above a 32-bit factor: `x * factor >> shift` is `x // divisor` for x below 2^31."""
    shift = 31 + (divisor - 1).bit_length()
    return shift << 32 | -(-(1 << shift) // divisor)


def tensor_map(
    address: int,
    sizes: tuple[int, int, int],
    strides_bytes: tuple[int, int],
    box: tuple[int, int],
    swizzle_bytes: int,
) -> bytes:
    """A map of 16-bit elements, innermost dimension first; the last is the batch, or 0 for 2-D."""
    options = _UINT16, opaque(_SWIZZLE.__getitem__, swizzle_bytes), _PROMOTE_128_BYTES
    return opaque(TENSOR_MAP.pack, address, *sizes, *strides_bytes, *box, 1, *options)
