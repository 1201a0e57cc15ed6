"""What the kernels and the planner agree on about the GEMMs of a decode layer."""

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


def linear_kernel(tokens: int, dtype: str) -> str:
    return f"linear_{tokens}_{dtype}"
