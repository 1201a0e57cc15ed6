"""`linear.py`'s GEMM on e4m3 weights with fp32 scales. `linear_scaled.py` has its stages.

Each row of a warp's piece has one scale. The warp widens the piece in registers, multiplies, and
adds the product times the scales to its sums.
"""

from typing import Any

import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from quack_aot.core.linear import FP8_WEIGHTS, WARP_ROWS

from ...spaces.linear import LinearArgs, LinearGeometry
from ..common import ptx
from ..common.flow import Registers, least, select, when
from ..common.fp8 import widened
from ..gemm.warp_mma.fragments import SLICE, mma
from .linear import WeightReader, run
from .linear_pipeline import copy, step_on
from .linear_scaled import SCALES_AT, ScaledLoader, ScaledMultiplier, scale_argument
from .linear_tiles import Share, held, own_part, share_of_block, weight_row

DEPTH = FP8_WEIGHTS.warp_depth


@cute.kernel
def kernel(args: LinearArgs, g: Constexpr) -> None:
    ptx.keep(*args)
    run(g, args, share_of_block(args), WeightReader(Fp8Loader, Fp8Multiplier))


def scale_place(row: Int32) -> Int32:
    """Of one of the warp's rows, in the first stage."""
    return ptx.shared_base() + SCALES_AT + 4 * (WARP_ROWS * ptx.warp_index() + row)


class Fp8Loader(ScaledLoader):
    def __init__(self, g: LinearGeometry, args: LinearArgs, share: Share, keeps_rows: Any) -> None:
        self.scale_source, self.scale_step = Registers(0, kind=Int64), Registers(0, kind=Int32)
        self.scale_depth = Registers(0, kind=Int32)
        self.scale_target = held(scale_place(cute.arch.lane_idx() & WARP_ROWS - 1))
        super().__init__(FP8_WEIGHTS, g, args, share, keeps_rows)
        with when(self.scale_depth.get()[0] > 0):  # or the prefetched weights would wait for these
            ptx.asm("prefetch.global.L2 [$0];", *self.scale_source.get())

    def aim(self, wave: Int32) -> None:
        super().aim(wave)
        args, part = self.args, own_part(self.args)
        row = weight_row(args, self.share, wave, cute.arch.lane_idx() & WARP_ROWS - 1)
        first, pitch, shift, step = (
            scale_argument(args, row, name) for name in ("address", "row", "shift", "k")
        )
        start = first + Int64(Int32(row.number(args)) >> shift) * pitch
        self.scale_source.set(held(ptx.offset(start, part, step)))
        self.scale_step.set(held(step))
        self.scale_depth.set(held(select(row.is_inside, self.depth - part * DEPTH, 0)))

    def request_scales(self, stage: Int32, k: Int32) -> None:
        (first,), (step,) = self.scale_source.get(), self.scale_step.get()
        source = ptx.offset(first, k >> DEPTH.bit_length() - 1, step)
        is_wanted = (k < self.depth) & (cute.arch.lane_idx() < WARP_ROWS)
        copy(self.scale_target + stage, source, k < self.scale_depth.get()[0], is_wanted, 4)


class Fp8Multiplier(ScaledMultiplier):
    """Of each 16 along K, a lane gets four neighbours of the weight, and loads the same of x."""

    def __init__(self, g: LinearGeometry, args: LinearArgs, share: Share, keeps_rows: Any) -> None:
        super().__init__(FP8_WEIGHTS, args, keeps_rows)
        self.g, lane = g, cute.arch.lane_idx()
        self.scales = held(scale_place(lane >> 2))
        tokens = (least(x + (lane >> 2), share.tokens - 1) for x in range(0, g.tokens, 8))
        self.lines = [held(self.first_line + 8 * (lane & 3) + x * args.line_bytes) for x in tokens]

    def multiply(self, k_tile: Int32, sums: list[Float32]) -> list[Float32]:
        dtype, stage = self.g.dtype, step_on(self.args, self.stage)
        units, offset = self.units(stage), self.line_offset(k_tile, stage)
        scales = [ptx.load("ld.shared.f32", self.scales + stage + x, Float32)[0] for x in (0, 32)]
        products = [[Float32(0)] * 4 for _ in self.lines]
        for i, words in enumerate(units):
            upper, lower = (widened(dtype, x) for x in words)
            for own, line in zip(products, self.lines, strict=True):
                x = ptx.load("ld.shared.b32", line + offset + 2 * SLICE * i, Int32, 2)
                own[:] = mma(dtype, [upper[0], lower[0], upper[1], lower[1], *x], own)
        terms = (x * scales[i // 2] for own in products for i, x in enumerate(own))
        return [x + y for x, y in zip(sums, terms, strict=True)]
