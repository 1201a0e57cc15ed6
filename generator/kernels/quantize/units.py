"""Moving a unit, which is 8 neighbouring elements of a row, to and from a matrix of any strides.

A thread keeps its units in slots of shared memory that no other thread touches. The second half of
an fp32 unit lies `second` bytes after the first.
"""

from typing import Any

from cutlass import Float32, Int32, Int64

from quack_aot.core.rows import UNIT

from ...spaces.quantize import StridedArgs
from ..common import ptx
from ..common.flow import either, least, select
from ..rows.units import FLOATS, by_size, load_bits

Floats = list[Float32]


def row_of(matrix: StridedArgs, batch: Any, row: Int32) -> Int64:
    return matrix.address + Int64(batch) * matrix.batch + Int64(row) * matrix.row


def count_inside(matrix: StridedArgs, col: Int32, is_row: Any) -> Int32:
    """Of a unit's elements."""
    return select(is_row & (col < matrix.columns), least(matrix.columns - col, UNIT), 0)


def request(
    matrix: StridedArgs, row: Int64, col: Int32, is_row: Any, slot: Int32, second: Any, gaps: Any
) -> None:
    """Start to fill a slot, with zeros for what lies outside.

    With `gaps`, a warp's copy takes half of each sector, so it goes through the L1.
    """
    first, count = row + Int64(col) * matrix.col, count_inside(matrix, col, is_row)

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

    either(matrix.wide != 0, lambda: by_size(matrix.fp32, by_vectors), by_elements)


def wait_for_slots() -> None:
    ptx.asm("cp.async.wait_all;")


def read(dtype: str, slot: Int32, fp32: Any = 0, second: Any = 0) -> Floats:
    def of_size(size: int) -> Floats:
        if size == 4:
            return [
                x for at in (0, second) for x in ptx.load("ld.shared.f32", slot + at, Float32, 4)
            ]
        words = ptx.load("ld.shared.b32", slot, Int32, 4)
        return [x for word in words for x in ptx.unpack(dtype, word)]

    return by_size(fp32, of_size, FLOATS)


def rounded(dtype: str, values: Floats) -> list[Int32]:
    return [ptx.pack(dtype, *values[i : i + 2]) for i in range(0, UNIT, 2)]


def store(matrix: StridedArgs, row: Int64, col: Int32, is_row: Any, words: list[Int32]) -> None:
    """The number of words tells the size of an element."""
    first, count = row + Int64(col) * matrix.col, count_inside(matrix, col, is_row)
    bits = 32 * len(words) // UNIT

    def by_vectors() -> None:
        for i in range(0, len(words), 4):
            ptx.store("st.global.b32", first + 4 * i, words[i : i + 4])

    def by_elements() -> None:
        for i in range(UNIT):
            word = words[i * bits // 32] >> i * bits % 32
            ptx.store(f"st.global.b{bits}", first + i * matrix.col, [word], count > i)

    either((matrix.wide != 0) & (count == UNIT), by_vectors, by_elements)
