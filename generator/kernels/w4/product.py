"""The consumers of a w4 GEMM. They decode the weights into registers, as WGMMA's first operand.

The tokens are its second, in shared memory. While one batch of WGMMAs runs, the next is decoded.
"""

from typing import Any, cast

import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm
from cutlass.cute.nvgpu import warpgroup

from quack_aot.core.nibbles import UNIT, UNIT_BYTES

from ...spaces.w4 import PANEL, W4Args, W4Geometry
from ..common import nibbles, ptx
from ..common.flow import Registers, loop, when
from ..gemm.mainloop.pipeline import advance
from .formats import READERS
from .tiles import Stage, Work, stage_at

DESCRIPTOR_HIGH = 1 << 30 | 1024 // 16
"""A swizzle of 128 bytes, with 1,024 between groups of 8 tokens."""


def wgmma(g: W4Geometry, sums: Registers, fragment: list[Int32], descriptor: Int32) -> None:
    """Add a 64 x 16 fragment times 16 of every token's K. `descriptor` is its lower half."""
    count, kind = sums.count, {"bf16": "bf16", "fp16": "f16"}[g.dtype]
    own, given = (", ".join(f"${i}" for i in x) for x in (range(count), range(count, count + 4)))
    text = (
        "{ .reg .b64 tokens; .reg .pred adds; setp.eq.s32 adds, 0, 0;"
        f" mov.b64 tokens, {{${count + 4}, {DESCRIPTOR_HIGH}}};"
        f" wgmma.mma_async.sync.aligned.m64n{g.tokens}k16.f32.{kind}.{kind}"
        f" {{{own}}}, {{{given}}}, tokens, adds, 1, 1, 0; }}"
    )
    constraints = ",".join([*["=f"] * count, *["r"] * 5, *map(str, range(count)), "~{memory}"])
    inputs = [x.ir_value() for x in (*fragment, descriptor, *sums.get())]
    results = llvm.StructType.get_literal([Float32.mlir_type] * count)
    result = llvm.inline_asm(results, inputs, text, constraints, has_side_effects=True)
    places = (ir.DenseI64ArrayAttr.get([i]) for i in range(count))
    sums.set(*(llvm.extractvalue(Float32.mlir_type, result, x) for x in places))


def spread_halves(word: Int32) -> list[Int32]:
    """Each half of a word as a pair. The instructions that take them do that for nothing."""
    text = (
        "{ .reg .b16 low, high; mov.b32 {low, high}, $2;"
        " mov.b32 $0, {low, low}; mov.b32 $1, {high, high}; }"
    )
    return ptx.asm(text, word, out=[Int32] * 2, pure=True)


class Slice:
    """A warp's 16 rows of one MMA."""

    def __init__(self, g: W4Geometry, args: W4Args, first_row: Int32) -> None:
        self.g, self.reader, self.first_row = g, READERS[g.format](args), first_row
        self.sums = Registers(*[0.0] * (g.tokens // 2))
        lane = cute.arch.lane_idx()
        place = (first_row + (lane & 15)) * (g.depth // 2) + (lane >> 4) * UNIT_BYTES
        self.data = ptx.pin(place ^ place >> 3 & g.depth // 2 - UNIT_BYTES)
        self.scales = ptx.pin(16 * (first_row + (lane >> 2)))

    def load(self, stage: Stage, first_unit: int) -> list[list[tuple[Int32, Int32]]]:
        """For each of four units, and each of the lane's two rows: its word and its scale's."""
        words = []
        for unit in (first_unit, first_unit + 2):
            text = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];"
            words += ptx.asm(text, stage.data + (self.data ^ unit * UNIT_BYTES), out=[Int32] * 4)
        start = stage.scales + self.scales + 4 * first_unit * self.g.rows
        scales = [ptx.load("ld.shared.b32", start + 16 * row, Int32, 4) for row in (0, 8)]
        return [[(words[2 * i + row], scales[row][i]) for row in range(2)] for i in range(4)]

    def decode(self, unit: list[tuple[Int32, Int32]]) -> list[list[Int32]]:
        """The fragments of its two MMAs."""
        dtype, rows = self.g.dtype, []
        for word, packed in unit:
            scale, offset = spread_halves(packed)
            rows.append(nibbles.scaled(dtype, self.reader.pairs(dtype, word, offset), scale))
        return [[ptx.pin(row[j + i]) for i in range(2) for row in rows] for j in (0, 2)]


def multiply(g: W4Geometry, args: W4Args, work: Work) -> list[Slice]:
    """A warp's sums are then in its slices."""
    first_row = 16 * ptx.warp_index()
    slices = [Slice(g, args, first_row + 64 * g.consumers * i) for i in range(g.slices)]
    position = Registers(0, 0, -1, kind=Int32)
    for _ in loop(0, work.steps, 1):
        number, phase, previous = position.get()
        stage = stage_at(g, number)
        cute.arch.mbarrier_wait(stage.full, phase)
        descriptor = (stage.x & 0x3FFFF) >> 4 | 1 << 16
        loaded: list[Any] = []
        for first in range(0, g.units, g.batch):
            if first % 4 == 0:
                loaded = [x.load(stage, first) for x in slices]
            batch = [
                (x.sums, fragment, unit * UNIT + 16 * i)
                for unit in range(first, first + g.batch)
                for x, own in zip(slices, loaded, strict=True)
                for i, fragment in enumerate(x.decode(own[unit % 4]))
            ]
            warpgroup.fence()
            for sums, fragment, k in batch:
                wgmma(
                    g, sums, fragment, descriptor + (k // PANEL * PANEL * g.tokens + k % PANEL) // 8
                )
            warpgroup.commit_group()
            warpgroup.wait_group(1)
            if first == 0:
                release(g, previous)
        position.set(*advance(cast(Any, g), number, phase), number)
    warpgroup.wait_group(0)
    return slices


def release(g: W4Geometry, number: Int32) -> None:
    """Unless the number is negative."""
    cute.arch.sync_warp()
    with when((number >= 0) & (cute.arch.lane_idx() == 0)):
        cute.arch.mbarrier_arrive(stage_at(g, number).empty)
