"""The norms before a decode GEMM. They leave the block's rows of x in shared memory.

A thread copies, reads and writes the same columns of every row. So each norm needs one barrier, at
which the warps' sums of squares meet. Their order depends on nothing but K.
"""

from collections.abc import Callable, Iterator
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from quack_aot.core.linear import LINE_PADDING, THREADS, UNIT, WARPS

from ...spaces.linear import LinearArgs, LinearGeometry, NormArgs
from ..common import floats, ptx
from ..common.flow import Registers, loop, when
from .linear_pipeline import copy
from .linear_tiles import Share


class Norms:
    def __init__(self, g: LinearGeometry, args: LinearArgs, share: Share) -> None:
        self.g, self.args, self.share = g, args, share
        self.of_rows, self.of_branch = NormArgs.of(args, "norm"), NormArgs.of(args, "branch")

    @property
    def are_present(self) -> Any:
        return (self.of_rows.weight != 0) | (self.of_branch.weight != 0)

    def offsets(self) -> Iterator[Int32]:
        """Of the thread's units in a line, in bytes."""
        first, end = 2 * UNIT * cute.arch.thread_idx()[0], self.args.line_bytes - LINE_PADDING
        return loop(first, end, 2 * UNIT * THREADS)

    def place(self, lines_at: Int32, token: Int32 | int, offset: Int32) -> Int32:
        return ptx.shared_base() + lines_at + token * self.args.line_bytes + offset

    def read(self, lines_at: Int32, token: Int32 | int, offset: Int32) -> list[Float32]:
        words = ptx.load("ld.shared.b32", self.place(lines_at, token, offset), Int32, 4)
        return [x for word in words for x in ptx.unpack(self.g.dtype, word)]

    def prefetch_weights(self) -> None:
        for norm in self.of_rows, self.of_branch:
            is_first = (cute.arch.thread_idx()[0] == 0) & (cute.arch.block_idx()[0] == 0)
            with when(is_first & (norm.weight != 0)):
                ptx.prefetch(norm.weight, 2 * self.args.k)

    def request(self) -> None:
        args, share = self.args, self.share

        def copy_line(lines_at: Int32, token: Int32 | int, source: Int64, offset: Int32) -> None:
            copy(self.place(lines_at, token, offset), source + Int64(offset), offset < 2 * args.k)

        for offset in self.offsets():
            for token in loop(0, share.tokens, 1):
                copy_line(args.rows_at, token, share.row(args.x, args.x_row, token), offset)
                with when(args.branch != 0):
                    source = share.row(args.branch, args.branch_row, token)
                    copy_line(args.branch_at, token, source, offset)
            for norm in self.of_rows, self.of_branch:
                with when(norm.weight != 0):
                    copy_line(norm.weight_at, 0, norm.weight, offset)

    def apply(self) -> None:
        args = self.args

        def add_to_row(token: Int32, offset: Int32, values: list[Float32]) -> None:
            pairs = zip(self.read(args.rows_at, token, offset), values, strict=True)
            self.write(args.hidden, token, offset, [x + y for x, y in pairs])

        with when(self.of_branch.weight != 0):
            second_squares = args.squares_at + 4 * WARPS * args.block_tokens
            self.normalise(self.of_branch, args.branch_at, second_squares, add_to_row)
        with when(self.of_rows.weight != 0):
            self.normalise(
                self.of_rows, args.rows_at, args.squares_at, lambda *x: self.write(args.normed, *x)
            )

    def normalise(
        self,
        norm: NormArgs,
        lines_at: Int32,
        squares_at: Int32,
        use: Callable[[Int32, Int32, list[Float32]], None],
    ) -> None:
        squares = ptx.shared_base() + squares_at
        for token in loop(0, self.share.tokens, 1):
            total = Registers(0)
            for offset in self.offsets():
                total.add(floats.fold([x * x for x in self.read(lines_at, token, offset)]))
            for lanes in 16, 8, 4, 2, 1:
                total.add(cute.arch.shuffle_sync_bfly(total.get()[0], lanes))
            place = squares + 4 * (WARPS * token + ptx.warp_index())
            ptx.store("st.shared.f32", place, total.get(), cute.arch.lane_idx() == 0)
        cute.arch.sync_threads()
        for token in loop(0, self.share.tokens, 1):
            places = (squares + 4 * (WARPS * token + x) for x in range(0, WARPS, 4))
            sums = [y for x in places for y in ptx.load("ld.shared.f32", x, Float32, 4)]
            scale = floats.rsqrt(floats.fold(sums) * self.args.inverse_k + norm.eps)
            for offset in self.offsets():
                row, weights = (
                    self.read(lines_at, token, offset),
                    self.read(norm.weight_at, 0, offset),
                )
                pairs = zip(row, weights, strict=True)
                use(token, offset, [x * scale * (w + norm.offset) for x, w in pairs])

    def write(self, result: Int64, token: Int32, offset: Int32, values: list[Float32]) -> None:
        """Over x in shared memory. The first of the tokens' blocks also stores to `result`."""
        args = self.args
        words = [ptx.pack(self.g.dtype, *values[i : i + 2]) for i in range(0, UNIT, 2)]
        ptx.store("st.shared.b32", self.place(args.rows_at, token, offset), words)
        address = self.share.row(result, Int64(2 * args.k), token) + Int64(offset)
        is_wanted = (result != 0) & (self.share.block == 0) & (offset < 2 * args.k)
        ptx.store("st.global.b32", address, words, is_wanted)
