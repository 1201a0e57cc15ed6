"""What the kernels and the planner agree on about the GEMMs of a decode layer."""

from typing import NamedTuple

from .activations import GATED

THREADS = 256
WARPS = THREADS // 32
UNIT = 8
"""The elements of one copy. K is a multiple of it."""
MAX_WEIGHTS = 3

WARP_ROWS, WARP_DEPTH = 16, 64
"""A warp's piece of a stage of the pipeline, in rows of the weights and in elements along K."""
PIECE_BYTES = 2 * WARP_ROWS * WARP_DEPTH
MAX_STAGES = 6
MAX_ROW_WARPS = 4
"""The most warps that lie side by side in a tile. The others take other parts of K."""
LINE_PADDING = 16
"""The bytes between two tokens in shared memory, which put them in different banks."""

TOKEN_TILES = (8, 16, 32)
"""The most tokens that a block takes. There is a kernel for each."""

ACTIVATIONS = [None, *GATED]
"""An activation's number is its place in this list."""


class DecodeFormat(NamedTuple):
    """How the weights are stored. Each format has kernels of its own, with a `WeightReader`."""

    name: str
    """It starts the names of its kernels, and names their module."""
    per_word: int = 1
    """The elements in 16 bits."""
    scale_bytes: int = 0
    """Of a stage."""
    line_padding: int = LINE_PADDING
    token_tiles: tuple[int, ...] = TOKEN_TILES

    @property
    def warp_depth(self) -> int:
        return self.per_word * WARP_DEPTH


HALF_WEIGHTS = DecodeFormat("linear")
FP8_WEIGHTS = DecodeFormat("linear_fp8", 2, 4 * WARPS * WARP_ROWS, 2 * LINE_PADDING, (8, 16))


def linear_kernel(tokens: int, dtype: str, weights: DecodeFormat = HALF_WEIGHTS) -> str:
    return f"{weights.name}_{tokens}_{dtype}"
