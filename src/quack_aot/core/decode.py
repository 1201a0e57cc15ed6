"""What the kernels and the planner agree on about a layer of experts on a few tokens."""

from .activations import GATED, PLAIN

THREADS = 256
WARPS = THREADS // 32
MAX_CHOICES = THREADS
"""Of all tokens together. A block orders them by expert, with a thread for each."""
MAX_EXPERTS = 2**22
BATCH_ROWS = 8
"""A batch is up to so many choices of one expert. They are the narrow side of an MMA."""

TABLE_BYTES = 7 * 4 * MAX_CHOICES
"""The shared memory in which a block orders the choices. The sums come after it."""
MAX_SUMS_BYTES = 64 << 10
PREFETCH_CHUNK_BYTES = 4096
NIBBLE_DEPTH = 128
"""The 4-bit elements along K that four lanes take at once."""

ACTIVATIONS = [*PLAIN, *GATED]
"""An activation's number is its place in this list."""


def decode_kernel(product: str, layout: str, dtype: str) -> str:
    """`product` is `up` or `down`. A weight's rows are contiguous in `nt`, its columns in `nn`.

    `fp8`, `int4` and `mxfp4` are `nt` for such weights. `dtype` is x's.
    """
    return f"decode_{product}_{layout}_{dtype}"
