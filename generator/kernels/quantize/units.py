"""Moving a unit, which is 8 neighbouring elements of a row, to and from a matrix of any strides.

A thread keeps its units in slots of shared memory that no other thread touches. The second half of
an fp32 unit lies `second` bytes after the first.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from cutlass import Float32, Int32, Int64

from quack_aot.core.rows import UNIT

from ...spaces.quantize import QuantizeGeometry, StridedArgs
from ..common import ptx
from ..common.flow import either, least, loop, select
from ..rows.units import FLOATS, by_size, load_bits

Floats = list[Float32]


def branch(g: QuantizeGeometry, is_wide: Int32, body: Callable[[QuantizeGeometry], None]) -> None:
    """The general branch has too many instructions to keep up with memory."""
    either(is_wide != 0, lambda: body(replace(g, is_wide=True)), lambda: body(g))


def each(g: QuantizeGeometry, stop: int, step: int = 1) -> Iterable[Any]:
    """A loop, which the quick branch unrolls."""
    return range(0, stop, step) if g.is_wide else loop(0, stop, step)


def row_of(matrix: StridedArgs, batch: Any, row: Int32) -> Int64:
    return matrix.address + Int64(batch) * matrix.batch + Int64(row) * matrix.row


def count_inside(matrix: StridedArgs, col: Int32, is_row: Any) -> Int32:
    """Of a unit's elements."""
    return select(is_row & (col < matrix.columns), least(matrix.columns - col, UNIT), 0)


def request(
    g: QuantizeGeometry,
    matrix: StridedArgs,
    row: Int64,
    col: Int32,
    is_row: Any,
    slot: Int32,
    second: Any,
    gaps: Any,
) -> None:
    """Start to fill a slot, with zeros for what lies outside.

    With `gaps`, a warp's copy takes half of each sector, so it goes through the L1.
    """
    first, count = row + Int64(col) * matrix.col, count_inside(matrix, col, is_row)
    if g.is_wide:
        first, count = row + 2 * Int64(col), select(is_row & (col < matrix.columns), Int32(UNIT), 0)

    def copy(cache: str, target: Int32, source: Int64, size: Int32) -> None:
        ptx.asm(f"cp.async.{cache}.shared.global [$0], [$1], 16, $2;", target, source, size)

    def by_vectors(size: int) -> None:
        if size == 2:
            vector = slot, first, 2 * count
            either(gaps, lambda: copy("ca", *vector), lambda: copy("cg", *vector))
        else:
            copy("ca", slot, first, least(4 * count, 16))
            copy("ca", slot + second, first + 16, 4 * count - least(4 * count, 16))

    def by_elements() -> None:
        bits = [load_bits(first + i * matrix.col, matrix.fp32, count > i) for i in range(UNIT)]
        pairs = [low | high << 16 for low, high in zip(bits[::2], bits[1::2], strict=True)]
        is_fp32 = matrix.fp32 != 0
        words = [select(is_fp32, x, y) for x, y in zip(bits, pairs, strict=False)]
        ptx.store("st.shared.b32", slot, words)
        ptx.store("st.shared.b32", slot + second, bits[4:], is_fp32)

    either(
        g.is_wide or matrix.wide != 0,
        lambda: by_size(0 if g.is_wide else matrix.fp32, by_vectors),
        by_elements,
    )


def wait_for_slots() -> None:
    ptx.asm("cp.async.wait_all;")


def read(g: QuantizeGeometry, slot: Int32, fp32: Any = 0, second: Any = 0) -> Floats:
    def of_size(size: int) -> Floats:
        if size == 4:
            return [
                x for at in (0, second) for x in ptx.load("ld.shared.f32", slot + at, Float32, 4)
            ]
        return widened(g, read_words(slot))

    return by_size(0 if g.is_wide else fp32, of_size, FLOATS)


def read_words(slot: Int32) -> list[Int32]:
    return ptx.load("ld.shared.b32", slot, Int32, 4)


def widened(g: QuantizeGeometry, words: Iterable[Int32]) -> Floats:
    return [x for word in words for x in ptx.unpack(g.dtype, word)]


def rounded(dtype: str, values: Floats) -> list[Int32]:
    return [ptx.pack(dtype, *values[i : i + 2]) for i in range(0, UNIT, 2)]


def store(
    g: QuantizeGeometry,
    matrix: StridedArgs,
    row: Int64,
    col: Int32,
    is_row: Any,
    words: list[Int32],
) -> None:
    """The number of words tells the size of an element."""
    bits = 32 * len(words) // UNIT
    if g.is_wide:
        is_inside = is_row & (col < matrix.columns)
        ptx.store("st.global.b32", row + Int64(col) * (bits // 8), words, is_inside)
        return
    first, count = row + Int64(col) * matrix.col, count_inside(matrix, col, is_row)

    def by_vectors() -> None:
        for i in range(0, len(words), 4):
            ptx.store("st.global.b32", first + 4 * i, words[i : i + 4])

    def by_elements() -> None:
        for i in range(UNIT):
            word = words[i * bits // 32] >> i * bits % 32
            ptx.store(f"st.global.b{bits}", first + i * matrix.col, [word], count > i)

    either((matrix.wide != 0) & (count == UNIT), by_vectors, by_elements)
