"""out = alpha * A @ B + bias + beta * C by single loads and FMAs, for any strides.

It is for GEMMs that would leave an MMA's tile nearly empty, or that would first copy a weight that
they read only once. Some lanes share each small tile of the result, and take turns along K. Their
sums meet in shared memory, across the one block barrier, and are added in the lanes' order.
"""

import itertools
from collections.abc import Sequence

import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from quack_aot.core.direct import THREADS

from ...spaces.direct import SUMS_PITCH, DirectArgs, DirectGeometry
from ..common import ptx
from ..common.floats import fold, instruction
from ..common.flow import Registers, least, loop, select, when
from ..common.target import start_next, wait_for_previous
from .epilogue import output

SUMS_IN_FLIGHT = 4


@cute.kernel
def kernel(args: DirectArgs, g: Constexpr) -> None:
    ptx.keep(*args)
    run(g, args)


def run(g: DirectGeometry, args: DirectArgs) -> None:
    unit = Unit(g, args)
    wait_for_previous()
    start_next()
    unit.share(unit.multiply())
    cute.arch.sync_threads()
    with when(unit.batch < args.batch):
        unit.finish()


class Unit:
    """A thread's tile of the result, and its lane among the threads that share that."""

    def __init__(self, g: DirectGeometry, args: DirectArgs) -> None:
        self.g, self.args, thread = g, args, cute.arch.thread_idx()[0]
        self.lanes, units = 1 << args.lanes_log2, THREADS >> args.lanes_log2
        self.lane = thread >> args.lane_shift & self.lanes - 1
        self.own_sums = ptx.shared_base() + 4 * thread
        block = cute.arch.block_idx()[0]
        self.part, block = ptx.divide(block, args.unit_blocks, args.per_unit_blocks)
        number = block * units + (thread >> args.unit_shift & units - 1)
        rest, tile = ptx.divide(number >> args.band_log2, args.token_tiles, args.per_token_tiles)
        self.batch, band = ptx.divide(rest, args.bands, args.per_bands)
        self.token, self.spacing = tile * g.tokens, 1 << args.band_log2
        self.row = band * g.rows * self.spacing + (number & self.spacing - 1)

    def multiply(self) -> list[Float32]:
        """This lane's sums, token by token. What lies past an edge repeats the last row."""
        g, args, batch = self.g, self.args, Int64(self.batch)
        tokens = (least(self.token + i, args.tokens - 1) for i in range(g.tokens))
        rows = (least(self.row + i * self.spacing, args.rows - 1) for i in range(g.rows))
        xs = [args.x + batch * args.x_batch + Int64(i) * args.x_row for i in tokens]
        ws = [args.w + batch * args.w_batch + Int64(i) * args.w_row for i in rows]
        end, turn = select(self.batch < args.batch, args.k, 0), g.depth * self.lanes
        sums = Registers(*[0.0] * (g.tokens * g.rows))
        # Loads that are used only in the next round of the loop are sure to be in flight together.
        held = [Registers(*[0] * (g.tokens + g.rows), kind=Int32) for _ in range(g.depth)]

        def load(start: Int32) -> None:
            with when(start < end):
                for i, bits in enumerate(held):
                    k = least(start + i * self.lanes, end - 1)
                    addresses = [ptx.offset(x, k, args.x_step) for x in xs]
                    addresses += [ptx.offset(w, k, args.w_step) for w in ws]
                    bits.set(*(ptx.load("ld.global.u16", x, Int32)[0] for x in addresses))

        load(first := self.part * turn + self.lane)
        for start in loop(first, end, args.parts * turn):
            for i, bits in enumerate(held):
                with when(start + i * self.lanes < end):
                    values = [ptx.widen(g.dtype, x) for x in bits.get()]
                    pairs = itertools.product(values[: g.tokens], values[g.tokens :])
                    terms = zip(pairs, sums.get(), strict=True)
                    sums.set(*(instruction("fma.rn", *pair, total) for pair, total in terms))
            load(start + args.parts * turn)
        return sums.get()

    def share(self, sums: Sequence[Float32]) -> None:
        for i, total in enumerate(sums):
            ptx.store("st.shared.f32", self.own_sums + 4 * SUMS_PITCH * i, [total])

    def finish(self) -> None:
        """The lanes take turns at the tile's elements."""
        g, args = self.g, self.args
        scales, swapped = output.load_scales(args), args.swapped != 0
        for i in loop(self.lane, g.tokens * g.rows, self.lanes):
            token = self.token + (i >> g.rows.bit_length() - 1)
            row = self.row + (i & g.rows - 1) * self.spacing
            with when((token < args.tokens) & (row < args.rows)):
                entry = self.part * args.batch + self.batch
                at = output.Place(entry, select(swapped, row, token), select(swapped, token, row))
                bias = output.load_bias(args, at.batch, at.col)
                output.finish_one(g.dtype, args, scales, self.total(i), bias, at)

    def total(self, element: Int32) -> Float32:
        step, total = 4 << self.args.lane_shift, Registers(0.0)
        first = self.own_sums - self.lane * step + 4 * SUMS_PITCH * element
        for start in loop(0, self.lanes, SUMS_IN_FLIGHT):
            lanes = (start + i for i in range(SUMS_IN_FLIGHT))
            loads = (
                ptx.load("ld.shared.f32", first + x * step, Float32, 1, x < self.lanes)
                for x in lanes
            )
            total.add(fold([x for (x,) in loads]))
        return total.get()[0]
