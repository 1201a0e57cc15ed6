"""Quantises a tile of a matrix, of a gated activation, or of that activation's gradients.

    inputs          outputs
    x               x[index], or x
    x, up           activation(x, up)
    x, up, grad     the gradients of x and of up, and the activation

Each thread copies its 8 x 8 elements of each input into its own slots, and puts the outputs in
their place, in 16 bits. That needs no barrier. `copies.py` then writes each, and has the barriers.

A scale that spans tiles takes two launches. The first only gathers the maxima. The second takes the
tiles backward, so that it starts with those that are still in the L2.
"""

import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64

from quack_aot.core.activations import GATED
from quack_aot.core.quantize import BLOCK, TILE_BYTES
from quack_aot.core.rows import UNIT

from ...spaces.quantize import QuantizeGeometry, StridedArgs, TilesArgs
from ..common import ptx
from ..common.flow import Registers, either, loop, select, when
from ..common.target import start_next, wait_for_previous
from ..gemm.epilogue.activation import ChosenActivation
from . import units
from .copies import Output, slot
from .grid import SIDE, Tile, tile_at


@cute.kernel
def kernel(args: TilesArgs, g: Constexpr) -> None:
    ptx.keep(*args)
    run(g, args)


def run(g: QuantizeGeometry, args: TilesArgs) -> None:
    block = cute.arch.block_idx()[0]
    tile = tile_at(args, select(args.is_measured != 0, args.tiles - 1 - block, block))
    with when(block < args.prefetch_blocks):
        prefetch(args, tile)
    wait_for_previous()
    start_next()
    units.branch(g, args.wide_inputs, lambda own: request(own, args, tile))
    units.wait_for_slots()
    with when(args.activation >= 0):
        either(args.outputs > 1, lambda: activate(g, args, True), lambda: activate(g, args, False))
    units.branch(g, args.wide_outputs, lambda own: write(own, args, tile))


def write(g: QuantizeGeometry, args: TilesArgs, tile: Tile) -> None:
    for number in loop(0, args.outputs, 1):
        Output(g, args, tile, number).write()


def prefetch(args: TilesArgs, tile: Tile) -> None:
    """Each thread draws 128 bytes of x's tile into the L2. Its rows are contiguous, in 16 bits."""
    x, thread = StridedArgs.of(args, "x"), cute.arch.thread_idx()[0]
    row, col = BLOCK * tile.down + (thread >> 1), BLOCK * tile.across + BLOCK // 2 * (thread & 1)
    with when((row < args.rows) & (col < x.columns)):
        ptx.asm("prefetch.global.L2 [$0];", units.row_of(x, tile.batch, row) + 2 * Int64(col))


def request(g: QuantizeGeometry, args: TilesArgs, tile: Tile) -> None:
    """Interleaved, the first two inputs are the first and the second half of 8 pairs."""
    lane = cute.arch.lane_idx()
    own = tile.first_row + (lane & UNIT - 1)
    is_row, is_indexed = own < args.rows, args.index != 0
    place = args.index + Int64(own) * args.index_row
    (index,) = ptx.load("ld.global.b32", place, Int32, when=is_row & is_indexed)
    source = select(is_indexed, index, own)
    source = select(is_row & (source < args.source_rows), source, -1)

    is_given = {"x": True, "up": args.activation >= 0, "grad": args.outputs > 1}
    for number, name in enumerate(is_given):
        x, pairs = StridedArgs.of(args, name), Int32(0) if name == "grad" else args.interleaved
        with when(is_given[name]):
            for i in units.each(g, UNIT):
                row = cute.arch.shuffle_sync(source, (lane & SIDE) + i)
                start, col = units.row_of(x, tile.batch, row), tile.first_column << pairs
                units.request(g, x, start, col, row >= 0, slot(number, i), TILE_BYTES, pairs != 0)


def activate(g: QuantizeGeometry, args: TilesArgs, backward: bool) -> None:
    activation = ChosenActivation(list(GATED), args)  # type: ignore[arg-type]
    for i in loop(0, UNIT, 1):
        first, second = (units.read(g, slot(x, i)) for x in range(2))
        in_turn = [x for pair in zip(first, second, strict=True) for x in pair]
        both = zip(first + second, in_turn, strict=True)
        pre = Registers(*(select(args.interleaved != 0, x, y) for x, y in both))
        post = Registers(*(units.read(g, slot(2, i)) if backward else [0] * UNIT))
        activation.apply(pre.tensor, post.tensor, backward)
        outputs = [pre.get()[::2], pre.get()[1::2], post.get()] if backward else [post.get()]
        for number, values in enumerate(outputs):
            ptx.store("st.shared.b32", slot(number, i), units.rounded(g.dtype, values))
