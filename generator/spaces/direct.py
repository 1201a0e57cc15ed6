"""The direct kernels. `args.py` has the conventions of their arguments."""

from collections.abc import Iterator
from dataclasses import dataclass

from quack_aot.core.direct import ROWS, THREADS, TILES
from quack_aot.core.problem import DTYPES

from .args import I32, I64, Ptr
from .gemm_args import OutputArgs
from .spec import KernelSpec

SUMS_PITCH = THREADS + 1
"""Floats in shared memory from one of a thread's sums to its next, which is in another bank."""


class DirectArgs(OutputArgs):
    """A unit is one thread's tile. `x` has the tokens, and `w` the weight's rows."""

    x: Ptr
    w: Ptr
    x_batch: I64
    x_row: I64
    w_batch: I64
    w_row: I64
    per_unit_blocks: I64
    per_token_tiles: I64
    per_bands: I64
    x_step: I32  # along K
    w_step: I32
    k: I32
    batch: I32
    tokens: I32
    rows: I32
    swapped: I32  # the tokens are the result's columns
    unit_blocks: I32  # the blocks that cover one part of K
    token_tiles: I32
    bands: I32  # of the weight's rows, in a batch entry
    band_log2: I32  # the units that take turns at a band's rows
    lanes_log2: I32  # the threads that share a unit's K
    lane_shift: I32  # where a thread's number has its lane
    unit_shift: I32  # and its unit
    parts: I32  # of K. Part p stores its sums as the batch entries from `p * batch` on


@dataclass(frozen=True)
class DirectGeometry:
    dtype: str
    tokens: int
    rows: int
    depth: int
    by_vectors: bool


def specs(arch: str) -> Iterator[KernelSpec]:
    params = OutputArgs.params() + DirectArgs.params()
    for x in TILES:
        for dtype in DTYPES:
            yield KernelSpec(
                x.kernel(dtype),
                arch,
                "gemm.direct",
                DirectGeometry(dtype, x.tokens, ROWS, x.depth, x.by_vectors),
                params,
                THREADS,
                smem_bytes=4 * SUMS_PITCH * x.tokens * ROWS,
                blocks_per_sm=x.blocks_per_sm,
            )
