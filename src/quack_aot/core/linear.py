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
NIBBLE_STAGES = 4
"""With 4-bit weights it is compiled in, as a step has no time for the branches of a wait."""
MAX_ROW_WARPS = 4
"""The most warps that lie side by side in a tile. The others take other parts of K."""
LINE_PADDING = 16
"""The bytes between two tokens in shared memory, which put them in different banks."""
SLOT_BYTES = 8
"""Of the scale of some 4-bit weights, in a stage."""

TOKEN_TILES = (8, 16, 32)
"""The most tokens that a block takes. There is a kernel for each."""

ACTIVATIONS = [None, *GATED]
"""An activation's number is its place in this list."""


class DecodeFormat(NamedTuple):
    """How the weights are stored. Each format has kernels of its own, with a `WeightReader`."""

    name: str
    """It starts the names of its kernels."""
    per_word: int = 1
    """The elements in 16 bits."""
    scale_bytes: int = 0
    """Of a stage."""
    line_padding: int = LINE_PADDING
    token_tiles: tuple[int, ...] = TOKEN_TILES
    values: str = ""
    """The format of a weight that has scales: `fp8`, `int4` or `mxfp4`."""
    span: int = 0
    """So many 4-bit elements along K are summed before they are scaled. No group is shorter."""

    @property
    def warp_depth(self) -> int:
        return self.per_word * WARP_DEPTH


def nibble_weights(name: str, values: str, span: int) -> DecodeFormat:
    """A stage has a slot for each span of each row."""
    slots = WARPS * WARP_ROWS * 4 * WARP_DEPTH // span
    return DecodeFormat(name, 4, SLOT_BYTES * slots, LINE_PADDING, (8,), values, span)


HALF_WEIGHTS = DecodeFormat("linear")
FP8_WEIGHTS = DecodeFormat("linear_fp8", 2, 4 * WARPS * WARP_ROWS, 2 * LINE_PADDING, (8, 16), "fp8")
DECODE_FORMATS = {
    x.name: x
    for x in (
        HALF_WEIGHTS,
        FP8_WEIGHTS,
        nibble_weights("linear_int4g128", "int4", 128),
        nibble_weights("linear_int4g32", "int4", 32),
        nibble_weights("linear_mxfp4", "mxfp4", 32),
    )
}
"""Of those that can read a weight, the first is the quickest."""


def linear_kernel(tokens: int, dtype: str, weights: DecodeFormat = HALF_WEIGHTS) -> str:
    return f"{weights.name}_{tokens}_{dtype}"
