"""The end of a w4 GEMM's tile. Its sums pass through shared memory, where the parts of K meet.

There each row has four tokens together. A thread then takes the same row of both halves of the
tile, which under an activation are a gate's and its up's. So a warp stores neighbouring columns.
"""

from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from quack_aot.core.activations import activate

from ...spaces.w4 import ACTIVATIONS, W4Args, W4Geometry, WeightArgs
from ..common import ptx, target
from ..common.flow import Registers, least, loop, select, when
from ..decoding.linear_epilogue import load_bits
from ..gemm.epilogue.dual import Dual
from .product import Slice
from .tiles import Half, Work, row_of

QUAD = 4
PARTS_AT_ONCE = 3


def stage_sums(g: W4Geometry, slices: list[Slice]) -> None:
    lane = cute.arch.lane_idx()
    own = ptx.shared_base() + 16 * (lane >> 2) + (lane >> 1 & 1) * g.sums_pitch + 8 * (lane & 1)
    for x in slices:
        sums = x.sums.get()
        for i in range(0, len(sums), 2):
            place = 16 * (x.first_row + i % 4 * 4) + i // 4 * 2 * g.sums_pitch
            ptx.store("st.shared.f32", own + place, sums[i : i + 2])


class Column(NamedTuple):
    """A row of a weight, which is a column of the other tensors."""

    row: Int32
    is_inside: Any
    bias_bits: Int32
    bias_fp32: Int32
    c: Int64
    out: Int64
    """Its first elements, or 0."""
    c_row: Int64
    out_row: Int64


def column_of(args: W4Args, work: Work, half: Half, place: Int32) -> Column:
    weight, row = half.weight(args), half.first_row + place
    is_inside, biases = (row < weight.rows) & (work.steps > 0), half.stack(args, "bias")
    c, out = (
        ptx.pin(select(is_inside & (start != 0), start + Int64(row) * step, 0))
        for start, step in ((weight.c, args.c_col), (weight.out, args.out_col))
    )
    bits = load_bits(
        biases.address, row_of(biases, work.tokens.expert, row), weight.bias_fp32, is_inside
    )
    return Column(row, is_inside, bits, weight.bias_fp32, c, out, weight.c_row, weight.out_row)


class Epilogue:
    """It is made early, so that little is left to do or to wait for at the end."""

    def __init__(self, g: W4Geometry, args: W4Args, work: Work) -> None:
        self.g, self.args, self.tokens = g, args, work.tokens
        thread = cute.arch.thread_idx()[0]
        self.team, self.place = thread // (g.rows // 2), thread % (g.rows // 2)
        self.columns = [column_of(args, work, x, self.place) for x in work.halves]

    def finish(self, gain: Any) -> None:
        """The teams of all the cluster's blocks take turns at four tokens."""
        g, args = self.g, self.args
        teams = 128 * g.consumers // (g.rows // 2)
        biases = [ptx.either_value(g.dtype, x.bias_fp32, x.bias_bits) for x in self.columns]
        own = QUAD * (self.team * args.parts + target.rank_in_cluster())
        for token in loop(own, self.tokens.count, QUAD * teams * args.parts):
            first, left = Int64(self.tokens.first + token), self.tokens.count - token
            elements = [(x, i) for x in self.columns for i in range(QUAD)]
            addends = Registers(*[0] * len(elements), kind=Int32)
            with when(WeightArgs.of(args, "weight0").c != 0):
                addends.set(
                    *(
                        load_bits(x.c, x.c + (first + i) * x.c_row, args.c_fp32, left > i)
                        for x, i in elements
                    )
                )
            values = [
                total * gain + biases[i // QUAD] + ptx.either_value(g.dtype, args.c_fp32, addend)
                for i, (total, addend) in enumerate(
                    zip(self.sums(token), addends.get(), strict=True)
                )
            ]
            for is_fp32 in (False, True):
                with when((args.out_fp32 != 0) == is_fp32):
                    for (x, i), value in zip(elements, values, strict=True):
                        address = x.out + (first + i) * x.out_row
                        self.store(address, value, is_fp32, (x.out != 0) & (left > i))
            with when(args.activation != 0):
                self.store_activated(values, first, left)

    def sums(self, token: Int32) -> list[Float32]:
        """Of both columns, over the parts of K in order."""
        g, parts = self.g, self.args.parts
        start = ptx.shared_base() + (token >> 2) * g.sums_pitch + 16 * self.place
        totals = Registers(*[0.0] * (2 * QUAD))
        with when(parts == 1):
            totals.set(*self.load("ld.shared.f32", start, True))
        for first in loop(select(parts == 1, parts, 0), parts, PARTS_AT_ONCE):
            ranks = [first + i for i in range(PARTS_AT_ONCE)]
            starts = [(ptx.in_block(start, least(x, parts - 1)), x < parts) for x in ranks]
            for terms in [self.load("ld.shared::cluster.f32", *x) for x in starts]:
                totals.add(*terms)
        return totals.get()

    def load(self, opcode: str, start: Int32, is_wanted: Any) -> list[Float32]:
        addresses = start, start + 8 * self.g.rows
        return [x for y in addresses for x in ptx.load(opcode, y, Float32, QUAD, is_wanted)]

    def store(self, address: Int64, value: Float32, is_fp32: bool, is_inside: Any) -> None:
        if is_fp32:
            ptx.store("st.global.f32", address, [value], is_inside)
        else:
            ptx.store("st.global.u16", address, [ptx.pack(self.g.dtype, value, value)], is_inside)

    def store_activated(self, values: list[Float32], first: Int64, left: Int32) -> None:
        args, gate, results = self.args, self.columns[0], Registers(*values[:QUAD])
        for number, name in enumerate(ACTIVATIONS[1:], 1):
            with when(args.activation == number):
                pairs = ([Dual(values[i]), Dual(values[QUAD + i])] for i in range(QUAD))
                results.set(*(activate(name, x, args.limit).value for x in pairs))
        for i, value in enumerate(results.get()):
            address = args.post + (first + i) * args.post_row + 2 * Int64(gate.row)
            self.store(address, value, False, gate.is_inside & (left > i))
