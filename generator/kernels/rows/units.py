"""Moving a unit, which is 8 neighbouring elements of a row, between memory and floats.

A unit starts at column `col`, from -7 to n - 1, so the first and the last may reach outside the
row. Loads take whole, aligned 16-byte vectors that hold at least one of the row's elements, and so
cannot fault. What they bring from outside the row may be anything. Stores stay inside the row.
"""

from collections.abc import Callable, Sequence
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64

from quack_aot.core.rows import UNIT

from ...spaces.rows import Geometry
from ..common import ptx
from .flow import either, select

FLOATS = [Float32] * UNIT
WORD_LOADS = {2: "ld.global.u16", 4: "ld.global.b32"}


def by_size(fp32: Any, body: Callable[[int], Any], kinds: Sequence[Any] = ()) -> list[Any]:
    """`body(bytes of an element)`, for a tensor's type."""
    return either(fp32 != 0, lambda: body(4), lambda: body(2), kinds)


def vectors(size: int) -> range:
    """A unit's 16-byte vectors."""
    return range(size * UNIT // 16)


def floats_of(g: Geometry, words: Sequence[Int32]) -> list[Float32]:
    if len(words) == UNIT:
        return [word.bitcast(Float32) for word in words]
    if g.dtype == "bf16":  # a third fewer instructions than `cvt` takes
        return [x.bitcast(Float32) for word in words for x in (word << 16, word & -0x10000)]
    return [x for word in words for x in ptx.unpack(g.dtype, word)]


def words_of(g: Geometry, values: Sequence[Float32], size: int) -> list[Int32]:
    if size == 4:
        return [x.bitcast(Int32) for x in values]
    return [ptx.pack(g.dtype, *values[i : i + 2]) for i in range(0, UNIT, 2)]


def inside(col: Int32, n: Int32) -> Boolean:
    return (col >= 0) & (col < n)


def is_whole(g: Geometry, col: Int32, n: Int32) -> Any:
    return g.whole_units or (col >= 0) & (col + UNIT <= n)


def masked(g: Geometry, values: list[Float32], col: Int32, n: Int32, fill: float) -> list[Float32]:
    """With `fill` for what lies outside the row."""
    return either(
        is_whole(g, col, n),
        lambda: values,
        # Pinned, or the compiler would drop the branch and select in every unit.
        lambda: [select(inside(ptx.pin(col) + i, n), x, fill) for i, x in enumerate(values)],
        FLOATS,
    )


def copy_async(g: Geometry, slot: Int32, row: Int64, col: Int32, n: Int32, size: int) -> None:
    """Start to copy a unit of a wide tensor into shared memory."""
    source = ptx.offset(row, col, size)
    if size == 2:
        ptx.asm("cp.async.cg.shared.global [$0], [$1], 16;", slot, source)
        return
    # Through the L1, as the halves share each sector. A half outside the row repeats the other.
    for i, second in enumerate((col <= -4, col + 4 < n)):
        half = ptx.offset(source, Int32(second), 16)
        ptx.asm("cp.async.ca.shared.global [$0], [$1], 16;", slot + i * 16 * g.threads, half)


def gather(
    g: Geometry, slot: Int32, row: Int64, col_bytes: Int64, col: Int32, n: Int32, size: int
) -> None:
    """As `copy_async`, for any strides: an element at a time, and at once."""
    first = row + Int64(col) * col_bytes
    words = [
        ptx.load(WORD_LOADS[size], first + i * col_bytes, Int32, when=inside(col + i, n))[0]
        for i in range(UNIT)
    ]
    if size == 2:
        words = [low | high << 16 for low, high in zip(words[::2], words[1::2], strict=True)]
    for i in vectors(size):
        ptx.store("st.shared.b32", slot + i * 16 * g.threads, words[4 * i : 4 * i + 4])


def read_slot(g: Geometry, slot: Int32, size: int) -> list[Float32]:
    loads = (ptx.load("ld.shared.b32", slot + i * 16 * g.threads, Int32, 4) for i in vectors(size))
    return floats_of(g, [word for four in loads for word in four])


def load(g: Geometry, row: Int64, col: Int32, n: Int32, size: int) -> list[Float32]:
    """A unit of a contiguous row at any alignment, such as a weight, straight from memory."""
    first = ptx.offset(row, col, size)
    if g.whole_units:
        loads = (ptx.load("ld.global.b32", first + 16 * i, Int32, 4) for i in vectors(size))
        return floats_of(g, [word for four in loads for word in four])

    # Load the aligned vectors that the unit touches, and shift their words into place.
    skew, words, each = Int32(first) & 15, [], 16 // size
    start = col - (skew >> size // 2)
    for i in range(len(vectors(size)) + 1):
        wanted = (start + i * each < n) & (start + (i + 1) * each > 0)
        wanted = wanted if i in vectors(size) else wanted & (skew != 0)
        words += ptx.load("ld.global.b32", (first & -16) + 16 * i, Int32, 4, wanted)
    for by in (2, 1):
        words = [select(skew & 4 * by != 0, x, y) for x, y in zip(words[by:], words, strict=False)]
    if size == 2:
        funnel = "shf.r.wrap.b32 $0, $1, $2, $3;"
        pairs = (words[i : i + 2] for i in range(4))
        words = [ptx.asm(funnel, *x, 8 * skew, out=[Int32], pure=True)[0] for x in pairs]
    return floats_of(g, words[: 2 * size])


def store(
    g: Geometry, row: Int64, wide: Any, col: Int32, n: Int32, values: list[Float32], size: int
) -> None:
    first, words = ptx.offset(row, col, size), words_of(g, values, size)

    def by_vectors() -> None:
        for i in vectors(size):
            ptx.store("st.global.b32", first + 16 * i, words[4 * i : 4 * i + 4])

    def by_elements() -> None:
        for i in range(UNIT):
            word = words[i] if size == 4 else words[i // 2] >> 16 * (i % 2)
            ptx.store(f"st.global.b{8 * size}", first + i * size, [word], inside(col + i, n))

    either((wide != 0) & is_whole(g, col, n), by_vectors, by_elements)
