"""out = alpha * A @ B + bias + beta * C by plain loads and FMAs, for any strides.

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
        band_units, self.token = 1 << args.band_log2, tile * g.tokens
        # Its rows are `row_step` apart, and its elements of K `k_step`.
        self.row_step, self.k_step = band_units, 1 if g.by_vectors else self.lanes
        self.row = band * g.rows * band_units + (number & band_units - 1)
        k_gap = g.depth if g.by_vectors else 1
        self.first_k = self.part * g.depth * self.lanes + self.lane * k_gap

    def multiply(self) -> list[Float32]:
        """This lane's sums, token by token."""
        g, args = self.g, self.args
        end, turn = select(self.batch < args.batch, args.k, 0), args.parts * g.depth * self.lanes
        sums, held = Registers(*[0.0] * (g.tokens * g.rows)), Operands(self, end)
        # Loads that are used only in the next round of the loop are sure to be in flight together.
        held.load(self.first_k)
        for start in loop(self.first_k, end, turn):
            for i in range(g.depth):
                with when(g.by_vectors or start + i * self.k_step < end):
                    terms = zip(itertools.product(*held.values(i)), sums.get(), strict=True)
                    sums.set(*(instruction("fma.rn", *pair, total) for pair, total in terms))
            held.load(start + turn)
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
            row = self.row + (i & g.rows - 1) * self.row_step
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


class Operands:
    """What a thread holds of x and of the weight. Past an edge, it repeats what lies before."""

    def __init__(self, unit: Unit, end: Int32) -> None:
        self.unit, self.end, g, args = unit, end, unit.g, unit.args
        tokens = (least(unit.token + i, args.tokens - 1) for i in range(g.tokens))
        rows = [least(unit.row + i * unit.row_step, args.rows - 1) for i in range(g.rows)]
        batch = Int64(unit.batch)
        self.xs = [args.x + batch * args.x_batch + Int64(i) * args.x_row for i in tokens]
        self.ws = [args.w + batch * args.w_batch + Int64(i) * args.w_row for i in rows]
        self.x = Registers(*[0] * (g.depth * g.tokens), kind=Int32)
        self.w = Registers(*[0] * (g.depth * g.rows // (2 if g.by_vectors else 1)), kind=Int32)

    def load(self, start: Int32) -> None:
        g, args = self.unit.g, self.unit.args
        with when(start < self.end):
            ks = [start + i * self.unit.k_step for i in range(g.depth)]
            ks = ks if g.by_vectors else [least(k, self.end - 1) for k in ks]
            firsts = ks[:1] if g.by_vectors else ks
            weights = (ptx.offset(w, k, args.w_step) for k in firsts for w in self.ws)
            opcode, words = ("ld.global.b32", 4) if g.by_vectors else ("ld.global.u16", 1)
            self.w.set(*(x for address in weights for x in ptx.load(opcode, address, Int32, words)))
            tokens = (ptx.offset(x, k, args.x_step) for k in ks for x in self.xs)
            self.x.set(*(ptx.load("ld.global.u16", x, Int32)[0] for x in tokens))

    def values(self, depth: int) -> list[list[Float32]]:
        """The tokens' and the rows', at one of its elements of K."""
        g = self.unit.g
        x = [ptx.widen(g.dtype, x) for x in self.x.get()[depth * g.tokens :][: g.tokens]]
        if not g.by_vectors:
            return [x, [ptx.widen(g.dtype, w) for w in self.w.get()[depth * g.rows :][: g.rows]]]
        w = [y for word in self.w.get() for y in ptx.unpack(g.dtype, word)]
        return [x, w[depth :: g.depth]]
