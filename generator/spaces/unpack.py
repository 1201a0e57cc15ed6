"""The kernels that write a 4-bit weight's values in 16 bits. They are not tuned."""

from collections.abc import Iterator
from dataclasses import dataclass

from quack_aot.core.formats import NIBBLE_FORMATS
from quack_aot.core.problem import DTYPES

from .args import I32, I64, Args, Ptr
from .spec import KernelSpec

THREADS = 256
WARP_SPAN = 1024
"""The elements of a row that a warp takes."""


class StackArgs(Args):
    """A matrix for each expert, whose rows are contiguous."""

    address: Ptr
    row: I64
    expert: I64


class GroupArgs(Args):
    """How to read a weight's scales."""

    group_shift: I32
    """From a unit's number to its group's."""
    scales_bf16: I32
    has_zero_points: I32


class UnpackArgs(GroupArgs):
    rows: I32
    """Of one expert."""
    per_rows: I64
    k: I32
    spans: I32
    """Of a row."""
    per_spans: I64
    warps: I32


@dataclass(frozen=True)
class UnpackGeometry:
    format: str
    dtype: str


def specs(arch: str) -> Iterator[KernelSpec]:
    stacks = (x for name in ("data", "scale", "out") for x in StackArgs.params(name))
    params, metadata = (*stacks, *GroupArgs.params(), *UnpackArgs.params()), {"span": WARP_SPAN}
    for g in (UnpackGeometry(x, dtype) for x in NIBBLE_FORMATS for dtype in DTYPES):
        name = f"unpack_{g.format}_{g.dtype}"
        yield KernelSpec(name, arch, "w4.unpack", g, params, THREADS, 0, 6, metadata)
