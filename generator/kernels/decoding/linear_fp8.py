"""`linear.py`'s GEMM on e4m3 weights with fp32 scales. x stays in 16 bits, and the barriers stay.

A warp's piece of a stage is still 16 rows of 128 bytes, so each of its rows has one scale. The warp
widens the piece in registers, multiplies, and adds the product times the scales to its sums. In a
stage, the scales come between the pieces and x.
"""

from dataclasses import replace
from typing import Any

import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from quack_aot.core.linear import (
    FP8_WEIGHTS,
    MAX_WEIGHTS,
    PIECE_BYTES,
    THREADS,
    UNIT,
    WARP_ROWS,
    WARPS,
)

from ...spaces.linear import LinearArgs, LinearGeometry, ScaleArgs
from ..common import ptx
from ..common.flow import Registers, least, select, when
from ..common.fp8 import widened
from ..gemm.warp_mma.fragments import SLICE, mma
from .linear import WeightReader, run
from .linear_pipeline import Loader, copy, load_matrices, place_in_piece, step_on
from .linear_tiles import Share, held, own_part, parts, share_of_block, weight_row

DEPTH = FP8_WEIGHTS.warp_depth
SCALES_AT = WARPS * PIECE_BYTES
TOKENS_AT = SCALES_AT + FP8_WEIGHTS.scale_bytes
PIECE_UNITS_LOG2 = (DEPTH // UNIT).bit_length() - 1
"""Of x, for each token."""


@cute.kernel
def kernel(args: LinearArgs, g: Constexpr) -> None:
    ptx.keep(*args)
    run(g, args, share_of_block(args), WeightReader(Fp8Loader, Fp8Multiplier))


def scale_place(row: Int32) -> Int32:
    """Of one of the warp's rows, in the first stage."""
    return ptx.shared_base() + SCALES_AT + 4 * (WARP_ROWS * ptx.warp_index() + row)


class Fp8Loader(Loader):
    """Its base copies the weights, as rows of 16-bit words that have no tokens."""

    def __init__(self, g: LinearGeometry, args: LinearArgs, share: Share, keeps_rows: Any) -> None:
        thread, self.tokens, self.depth = cute.arch.thread_idx()[0], g.tokens, args.k
        self.scales = [ScaleArgs.of(args, f"scale{i}") for i in range(MAX_WEIGHTS)]
        self.scale_source, self.scale_step = Registers(0, kind=Int64), Registers(0, kind=Int32)
        self.scale_depth = Registers(0, kind=Int32)
        self.scale_target = held(scale_place(thread & WARP_ROWS - 1))
        super().__init__(replace(g, tokens=0), args._replace(k=args.k >> 1), share, keeps_rows)
        with when(self.scale_depth.get()[0] > 0):  # or the prefetched weights would wait for these
            ptx.asm("prefetch.global.L2 [$0];", *self.scale_source.get())

        units_log2 = args.parts_log2 + PIECE_UNITS_LOG2
        token, unit = thread >> units_log2, thread & (parts(args) << PIECE_UNITS_LOG2) - 1
        line = ptx.shared_base() + TOKENS_AT + token * args.line_bytes
        self.x_target, self.x_depth = held(line + 16 * unit), held(args.k - UNIT * unit)
        self.x_source = held(share.row(args.x, args.x_row, token) + Int64(16 * unit))
        self.x_left = held(select(keeps_rows, Int32(0), share.tokens - token))
        self.x_step = Int32(THREADS) >> units_log2

    def aim(self, wave: Int32) -> None:
        super().aim(wave)
        args, part = self.args, own_part(self.args)
        row = weight_row(args, self.share, wave, cute.arch.lane_idx() & WARP_ROWS - 1)
        first, pitch, shift, step = (
            row.choose(args, [getattr(x, name) for x in self.scales])
            for name in ("address", "row", "shift", "k")
        )
        start = first + Int64(Int32(row.number(args)) >> shift) * pitch
        self.scale_source.set(held(ptx.offset(start, part, step)))
        self.scale_step.set(held(step))
        self.scale_depth.set(held(select(row.is_inside, self.depth - part * DEPTH, 0)))

    def request(self) -> None:
        args, (stage,), (words,) = self.args, self.stage.get(), self.k.get()
        k, exists = 2 * words, self.wave.get()[0] < args.waves
        (first,), (step,) = self.scale_source.get(), self.scale_step.get()
        source = ptx.offset(first, k >> DEPTH.bit_length() - 1, step)
        with when(exists & (cute.arch.lane_idx() < WARP_ROWS)):
            size = select(k < self.scale_depth.get()[0], Int32(4), 0)
            text = "cp.async.ca.shared.global [$0], [$1], 4, $2;"
            ptx.asm(text, self.scale_target + stage, source, size)
        target, source = self.x_target + stage, ptx.offset(self.x_source, k, 2)
        for i in range(self.tokens * WARPS * DEPTH // UNIT // THREADS):
            copy(target, source, k < self.x_depth, exists & (i * self.x_step < self.x_left))
            target += self.x_step * args.line_bytes
            source += Int64(self.x_step) * args.x_row
        super().request()


class Fp8Multiplier:
    """Of each 16 along K, a lane gets four neighbours of the weight, and loads the same of x."""

    def __init__(self, g: LinearGeometry, args: LinearArgs, share: Share, keeps_rows: Any) -> None:
        self.g, self.args, self.stage = g, args, Registers(0, kind=Int32)
        lane = cute.arch.lane_idx()
        self.slices = [held(place_in_piece(lane & 15, 2 * i + (lane >> 4))) for i in range(4)]
        self.scales = held(scale_place(lane >> 2))
        lines = ptx.shared_base() + select(keeps_rows, args.rows_at, TOKENS_AT)
        start = lines + own_part(args) * 2 * DEPTH + 8 * (lane & 3)
        tokens = (least(x + (lane >> 2), share.tokens - 1) for x in range(0, g.tokens, 8))
        self.lines = [held(start + x * args.line_bytes) for x in tokens]
        self.row_step = held(select(keeps_rows, 2 * DEPTH * parts(args), 0))

    def multiply(self, k_tile: Int32, sums: list[Float32]) -> list[Float32]:
        dtype, stage = self.g.dtype, step_on(self.args, self.stage)
        words = [word for x in self.slices for word in load_matrices(x + stage)]
        scales = [ptx.load("ld.shared.f32", self.scales + stage + x, Float32)[0] for x in (0, 32)]
        offset = select(self.row_step != 0, k_tile * self.row_step, stage)
        products = [[Float32(0)] * 4 for _ in self.lines]
        for i in range(DEPTH // SLICE):
            upper, lower = (widened(dtype, x) for x in words[2 * i : 2 * i + 2])
            for own, line in zip(products, self.lines, strict=True):
                x = ptx.load("ld.shared.b32", line + offset + 2 * SLICE * i, Int32, 2)
                own[:] = mma(dtype, [upper[0], lower[0], upper[1], lower[1], *x], own)
        terms = (x * scales[i // 2] for own in products for i, x in enumerate(own))
        return [x + y for x, y in zip(sums, terms, strict=True)]
