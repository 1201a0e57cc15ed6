"""The kinds of scale, and what the kernels that quantise share with their planner."""

from typing import NamedTuple

BLOCK = 128
"""The side of a block of scales, and of a kernel's tile."""
LEAST_SCALE = 2.0**-126
"""The least normal float, whose reciprocal is finite."""


class Block(NamedTuple):
    """The elements that share a scale. None is all that there are."""

    rows: int | None
    columns: int | None


SCALINGS = {
    "row": Block(1, None),
    "tensor": Block(None, None),
    "1x128": Block(1, BLOCK),
    "128x128": Block(BLOCK, BLOCK),
}
LARGEST = {"e4m3": 448.0, "e5m2": 57344.0}

THREADS = 256
SLOT_BYTES = 16 * THREADS
"""Shared memory for 8 elements of 16 bits from each thread."""
TILE_BYTES = 2 * BLOCK * BLOCK
TILE_WORK_BYTES = BLOCK * BLOCK + 4 * THREADS
"""What the tile kernel needs beside its inputs."""
TILE_BLOCKS_PER_SM = 4


def quantize_kernel(kind: str, dtype: str) -> str:
    return f"quantize_{kind}_{dtype}"
