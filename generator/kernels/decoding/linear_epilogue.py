"""The end of a decode GEMM's tile. The warps that share its rows take 8 tokens each.

A lane has the four sums of an MMA: two tokens of one row of the weights, and of the eighth after
it. Under an activation those rows are a gate's and its up's.
"""

from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from quack_aot.core.activations import activate
from quack_aot.core.linear import ACTIVATIONS, PIECE_BYTES, WARPS

from ...spaces.linear import LinearArgs, LinearGeometry
from ..common import floats, ptx
from ..common.flow import Registers, loop, select, when
from ..gemm.epilogue.dual import Dual
from .linear_tiles import Share, WeightRow, held, own_part, parts, weight_row

TOKEN_BYTES = 64
"""A token's sums in a warp's piece of a stage."""


def element_bytes(is_fp32: Int32) -> Int64:
    return Int64(2 + 2 * is_fp32)


def load_bits(base: Int64, address: Int64, is_fp32: Int32, is_inside: Any) -> Int32:
    """Of an element of an optional tensor, or 0."""
    wanted = is_inside & (base != 0)
    return ptx.load_either(address, select(wanted, is_fp32, 0), select(wanted, 1 - is_fp32, 0))


class Cursor:
    """Where a lane's four elements lie in a matrix."""

    def __init__(self, first: Int64, pitch: Int64, is_fp32: Int32) -> None:
        self.first, self.pitch, self.is_fp32 = Registers(held(first), kind=Int64), pitch, is_fp32

    def addresses(self) -> list[Int64]:
        (first,) = self.first.get()
        return [
            first + x + y for x in (0, 8 * element_bytes(self.is_fp32)) for y in (0, self.pitch)
        ]


class Epilogue:
    """It is made at a tile's start, so that little is left to do or to wait for at the end."""

    def __init__(self, g: LinearGeometry, args: LinearArgs, share: Share, wave: Int32) -> None:
        self.g, self.args, self.share, lane = g, args, share, cute.arch.lane_idx()
        upper, lower = (weight_row(args, share, wave, (lane >> 2) + x) for x in (0, 8))
        self.biases = [self.load_bias(x) for x in (upper, lower)]
        token = 8 * own_part(args) + 2 * (lane & 3)

        def cursor(matrix: Int64, pitch: Int64, is_fp32: Int32) -> Cursor:
            offset = Int64(upper.column) * element_bytes(is_fp32)
            return Cursor(share.row(matrix, pitch, token) + offset, pitch, is_fp32)

        self.out = cursor(args.out, args.out_row, args.out_fp32)
        self.residual = cursor(args.residual, args.residual_row, args.residual_fp32)
        is_column = upper.is_inside, lower.is_inside & (args.activation == 0)
        counts = (held(select(x, share.tokens - token, 0)) for x in is_column)
        self.tokens_left = Registers(*counts, kind=Int32)
        """For each of the two rows: the results from the lane's first token on."""
        self.residuals = Registers(*self.load_residuals(), kind=Int32)
        first_piece = ptx.shared_base() + (ptx.warp_index() - own_part(args)) * PIECE_BYTES
        self.first_sums = held(first_piece + 16 * lane)
        self.own_sums = held(self.first_sums + own_part(args) * PIECE_BYTES)

    def are_inside(self) -> list[Any]:
        return [x > i for x in self.tokens_left.get() for i in range(2)]

    def load_bias(self, row: WeightRow) -> Int32:
        args = self.args
        bias = row.choose(args, (args.bias0, args.bias1, args.bias2))
        address = bias + row.number(args) * element_bytes(args.bias_fp32)
        return load_bits(bias, address, args.bias_fp32, row.is_inside)

    def load_residuals(self) -> list[Int32]:
        elements = zip(self.residual.addresses(), self.are_inside(), strict=True)
        return [load_bits(self.args.residual, x, self.residual.is_fp32, y) for x, y in elements]

    def finish(self, stage: Int32, sums: list[Float32]) -> None:
        """The sums meet in `stage`, where each warp overwrites the piece that only it has read."""
        args, step = self.args, 8 * parts(self.args)
        cute.arch.sync_warp()
        for first in range(0, self.g.tokens, 8):
            place = self.own_sums + stage + first * TOKEN_BYTES
            ptx.store("st.shared.f32", place, sums[first // 2 : first // 2 + 4])
        cute.arch.sync_threads()

        for token in loop(8 * own_part(args), self.share.tokens, step):
            start = self.first_sums + stage + token * TOKEN_BYTES
            terms = [
                ptx.load("ld.shared.f32", start + i * PIECE_BYTES, Float32, 4, parts(args) > i)
                for i in range(WARPS)
            ]
            self.store([floats.fold(x) for x in zip(*terms, strict=True)])
            with when(token + step < self.share.tokens):
                for cursor in self.out, self.residual:
                    cursor.first.add(Int64(step) * cursor.pitch)
                self.tokens_left.add(-step, -step)
                self.residuals.set(*self.load_residuals())

    def store(self, totals: list[Float32]) -> None:
        args, dtype = self.args, self.g.dtype
        biases = [ptx.either_value(dtype, args.bias_fp32, x) for x in self.biases]
        residuals = [ptx.either_value(dtype, args.residual_fp32, x) for x in self.residuals.get()]
        values = [x + biases[i // 2] + residuals[i] for i, x in enumerate(totals)]
        results = Registers(*values)
        with when(args.activation != 0):
            for number, name in enumerate(ACTIVATIONS[1:], 1):
                with when(args.activation == number):
                    pairs = ([Dual(values[i]), Dual(values[i + 2])] for i in range(2))
                    results.set(*(activate(name, x, args.limit).value for x in pairs))
        elements = zip(self.out.addresses(), results.get(), self.are_inside(), strict=True)
        for address, value, is_inside in elements:
            ptx.store("st.global.f32", address, [value], is_inside & (args.out_fp32 != 0))
            word = ptx.pack(dtype, value, value)
            ptx.store("st.global.u16", address, [word], is_inside & (args.out_fp32 == 0))
