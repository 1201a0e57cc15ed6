"""Draws into the L2 what a decode GEMM reads first: the start of each row of its first tiles."""

import cutlass.cute as cute
from cutlass import Int64

from ...spaces.prefetch import PrefetchArgs
from ..common import ptx
from ..common.flow import loop, when


def prefetch_weights(args: PrefetchArgs, warps: int) -> None:
    """The first `warps` warps of every block call it. It waits for nothing."""
    blocks = cute.arch.grid_dim()[0]
    first = ptx.warp_index() * blocks + cute.arch.block_idx()[0]
    matrices = (
        (args.weight0, args.pitch0, args.rows0),
        (args.weight1, args.pitch1, args.rows1),
        (args.weight2, args.pitch2, args.rows2),
    )
    for weight, pitch, rows in matrices:
        for row in loop(first, rows, warps * blocks):
            with when(cute.arch.lane_idx() == 0):
                ptx.prefetch(weight + Int64(row) * pitch, args.bytes)
