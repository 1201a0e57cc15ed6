"""How a 4-bit weight lies in memory, for every kernel that reads one.

Its data is row-major, (N, K / 2) bytes. Within each unit of 32 values along K, word t holds what
lane t of a quad needs for two MMAs. The word's pair j, which is k = 8j + 2t and the next, lies in
nibbles j and j + 4. So `word >> 4 * j & 0x000F000F` puts that pair in the halves of a register.

Its scales are row-major too, with one for each group of a row:

    int4                    (N, groups)      fp16 or bf16; the zero point is 8
    int4 with zero points   (N, groups, 2)   a scale and then its zero point, in that dtype
    MXFP4                   (N, K / 32)      bytes, in e8m0
"""

from .rounding import ceil_div

UNIT = 32
UNIT_BYTES = UNIT // 2
GROUP_SIZES = (32, 64, 128)
"""The last group of a row may be short. A row may also be one group."""
MAX_WEIGHTS = 3
"""That lie side by side in one GEMM."""

ORDER = tuple(8 * (i % 4) + 2 * t + i // 4 for t in range(4) for i in range(8))
"""The k of each nibble of a unit, from the lowest."""


def group_size(k: int, groups: int) -> int | None:
    """That which cuts a row into so many groups, if there is one."""
    return next((x for x in (*GROUP_SIZES, k) if x and ceil_div(k, x) == groups), None)


def group_shift(k: int, groups: int) -> int:
    """How far to shift a unit's number, to get its group's."""
    size = group_size(k, groups)
    return GROUP_SIZES.index(size) if size in GROUP_SIZES else 30
