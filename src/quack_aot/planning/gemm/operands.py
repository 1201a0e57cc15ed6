"""A GEMM's operands in memory order, and the copy of those that a kernel cannot read in place."""

from typing import Any, NamedTuple

from ...core.formats import WORD_BITS
from ...core.rounding import ceil_div
from ...core.tracing import minimum
from ...packs.pack import Kernel
from ..launch import MAX_BLOCKS, SCRATCH, Launch
from .call import Matrix

MAX_TMA_STRIDE = 2**40
WORD_BYTES = WORD_BITS // 8


class Operand(NamedTuple):
    """A or B in memory order: `outer` rows of `inner` elements."""

    address: int
    k_major: bool
    inner: int
    outer: int
    step_bytes: int
    pitch_bytes: int
    batch_bytes: int
    """0 if the whole batch shares it."""
    addressable: bool
    """By TMA."""
    element_bytes: int = 2
    skew: tuple[int, int] = (0, 0)
    """The parameters of a kernel that reads it in classes of rows; see `skew.py`."""

    def in_words(self) -> "Operand":
        """An addressable operand as the kernels load it: in 16-bit words, whatever its elements."""
        if self.element_bytes == WORD_BYTES:
            return self
        inner = ceil_div(self.inner * self.element_bytes, WORD_BYTES)
        return self._replace(inner=inner, step_bytes=WORD_BYTES, element_bytes=WORD_BYTES)


class Scratch:
    """Hands out pieces of the one allocation that a call makes."""

    def __init__(self) -> None:
        self.size_bytes = 0

    def take(self, size_bytes: int) -> int:
        address = SCRATCH + self.size_bytes
        self.size_bytes += ceil_div(size_bytes, 256) * 256
        return address


def orient(x: Matrix, rows: int, k: int, wanted: bool | None = None, size: int = 2) -> Operand:
    """An operand with its contiguous dimension innermost, K first where both would do.

    `wanted` says whether it must be K-major, for a kernel that is baked in one layout. `size` is
    an element's bytes. TMA takes two at a time.
    """
    aligned = x.aligned and x.batch % 16 == 0 and x.batch < MAX_TMA_STRIDE
    orders = [(True, k, rows, x.col, x.row), (False, rows, k, x.row, x.col)]
    if wanted is not None:
        del orders[wanted]
    for k_major, inner, outer, step, pitch in orders if aligned else ():
        stride = pitch if outer > 1 else ceil_div(size * inner, 16) * 16
        is_whole = (step == size or inner == 1) and size * inner % 2 == 0
        if is_whole and stride % 16 == 0 and size * inner <= stride < MAX_TMA_STRIDE:
            return Operand(x.address, k_major, inner, outer, size, stride, x.batch, True, size)
    # It will be repacked, reading along the smaller stride if there is a choice.
    k_major, inner, outer, step, pitch = orders[-1 if 0 < x.row < x.col else 0]
    return Operand(x.address, k_major, inner, outer, step, pitch, x.batch, False, size)


def layout_of(a: Operand, b: Operand) -> str:
    return ("n" if a.k_major else "t") + ("t" if b.k_major else "n")


def readings(x: Matrix, first: Operand) -> list[Operand]:
    """A single row or column has both orders, though one of them may need repacking."""
    if 1 not in (first.inner, first.outer):
        return [first]
    step, pitch = (x.row, x.col) if first.k_major else (x.col, x.row)
    sizes = first.outer, first.inner
    return [first, Operand(x.address, not first.k_major, *sizes, step, pitch, x.batch, False)]


def repack(
    kernel: Kernel, operands: list[Operand], batch: int, every: bool, scratch: Scratch
) -> tuple[list[Operand], list[Launch]]:
    """Copy the operands that need it, or every one, to aligned rows that are padded with zeros."""
    results, copies, launches = [], [], []
    for x in operands:
        if every or not x.addressable:
            x, *copy = plan_copy(kernel, x, batch, scratch)
            copies.append(copy)
        results.append(x)
    if len(copies) % 2:  # a launch makes two copies
        copies.append([0, copies[-1][1] | {"all_rows": 0}])
    for (a_blocks, a), (b_blocks, b) in zip(copies[::2], copies[1::2], strict=True):
        values = {f"{x}_{name}": y[name] for x, y in (("a", a), ("b", b)) for name in y}
        launches.append(
            Launch(kernel.name, a_blocks + b_blocks, 1, values | {"a_blocks": a_blocks})
        )
    return results, launches


def plan_copy(kernel: Kernel, x: Operand, batch: int, scratch: Scratch) -> tuple[Operand, Any, Any]:
    """The copy, the blocks that make it, and their parameters."""
    each, size = kernel.metadata["thread_elements"], x.element_bytes
    unit = (128 if x.inner > 256 else 16) // size  # long rows start on cache lines
    pitch = ceil_div(x.inner, unit) * unit
    rows = x.outer * (batch if x.batch_bytes else 1)
    if rows > MAX_BLOCKS:
        raise ValueError(f"an unaligned operand has {rows} rows; the limit is {MAX_BLOCKS}")
    # To transpose, a block takes more rows, so that it reads whole sectors as well as writes them.
    lanes = 8 if 0 < x.pitch_bytes < x.step_bytes else 32
    lanes_log2 = (minimum(ceil_div(pitch, each), lanes) - 1).bit_length()
    row_blocks = ceil_div(pitch, each << lanes_log2)
    target = scratch.take(size * pitch * rows)
    values = {
        "from": x.address,
        "to": target,
        "row": x.pitch_bytes,
        "col": x.step_bytes,
        "batch": x.batch_bytes,
        "rows": x.outer,
        "cols": x.inner,
        "all_rows": rows,
        "pitch": pitch,
        "lanes_log2": lanes_log2,
        "row_blocks": row_blocks,
    }
    batch_bytes = size * pitch * x.outer if x.batch_bytes else 0
    copy = Operand(target, x.k_major, x.inner, x.outer, size, size * pitch, batch_bytes, True, size)
    return copy, ceil_div(rows, kernel.threads >> lanes_log2) * row_blocks, values
