"""A GEMM of a decode layer, with the norms before it. All but x is optional:

    hidden = x + rmsnorm(branch)        normed = rmsnorm(hidden)
    out = activation(normed @ cat(weights).T + cat(biases)) + residual

There is a block for each SM, and all have equal shares of the weights' rows, in tiles of up to 16,
32 or 64. Each warp takes 16 rows and a part of each k-tile; the weight is the 16-row operand of
`mma.sync`. All warps copy and all multiply. The norms run while the first k-tiles are on their way.

Only the block's barrier is used. At the one before a k-tile, its copies have landed and the last
k-tile's stage is free. At the one after a tile, and in each norm, the warps' sums meet.

A block that starts before the previous kernel has ended prefetches its weights while it waits.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64

from quack_aot.core.linear import MAX_STAGES, WARPS

from ...spaces.linear import LinearArgs, LinearGeometry
from ...spaces.prefetch import PrefetchArgs
from ..common import ptx
from ..common.flow import Registers, loop, when
from ..common.target import start_next, wait_for_previous
from .linear_epilogue import Epilogue
from .linear_norms import Norms
from .linear_pipeline import Loader, Multiplier, commit, wait_for_copies
from .linear_tiles import Share, share_of_block
from .prefetch import prefetch_weights


def request_and_multiply(loader: Loader, multiply: Callable[[], None]) -> None:
    loader.request()
    multiply()


class WeightReader(NamedTuple):
    """The parts that depend on the weights' format. `linear_pipeline.py` has the 16-bit ones."""

    loader: Callable[..., Loader]
    multiplier: Callable[..., Any]
    step: Callable[[Any, Callable[[], None]], None] = request_and_multiply
    """The work between two barriers."""


@cute.kernel
def kernel(args: LinearArgs, g: Constexpr) -> None:
    ptx.keep(*args)
    run(g, args, share_of_block(args), WeightReader(Loader, Multiplier))


def run(g: LinearGeometry, args: LinearArgs, share: Share, reader: WeightReader) -> None:
    with when(args.start_step < 0):
        start_next()
    norms = Norms(g, args, share)
    norms.prefetch_weights()
    prefetch_weights(PrefetchArgs.of(args, "own"), WARPS)
    loader = reader.loader(g, args, share, norms.are_present)
    multiplier = reader.multiplier(g, args, share, norms.are_present)

    # Outside a loop, the assembler would move the wait up, before all that is prepared above.
    for group in loop(0, args.stages, 1):
        wait_for_previous()
        with when(group == 0):
            with when(norms.are_present):
                norms.request()
            commit()
        with when(group > 0):
            loader.request()
            loader.move_on()
    with when(args.start_step == 0):
        start_next()
    advance(args)
    with when(norms.are_present):
        wait_for_copies(args.stages - 1, MAX_STAGES - 1)
        norms.apply()

    for wave in loop(0, args.waves, 1):
        epilogue, sums = Epilogue(g, args, share, wave), Registers(*[0] * (g.tokens // 2))
        for k_tile in loop(0, args.k_tiles, 1):
            wait_for_copies(args.stages - 2, MAX_STAGES - 2)
            cute.arch.sync_threads()
            reader.step(loader, functools.partial(add_product, multiplier, k_tile, sums))
            loader.move_on()
            with when(wave * args.k_tiles + k_tile + 1 == args.start_step):
                start_next()
        epilogue.finish(loader.stage.get()[0], sums.get())


def add_product(multiplier: Any, k_tile: Int32, sums: Registers) -> None:
    sums.set(*multiplier.multiply(k_tile, sums.get()))


def advance(args: LinearArgs) -> None:
    is_first = (cute.arch.thread_idx()[0] == 0) & (cute.arch.block_idx()[0] == 0)
    with when(is_first & (args.advance != 0)):
        ptx.store("red.global.add.u64", args.advance, [Int64(1)], args.advance_int64 != 0)
        ptx.store("red.global.add.u32", args.advance, [Int32(1)], args.advance_int64 == 0)
