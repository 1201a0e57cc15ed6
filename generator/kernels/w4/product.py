"""The consumers of a w4 GEMM. They decode the weights into registers, as WGMMA's first operand.

The tokens are its second, in shared memory. While one unit's WGMMAs run, the next is decoded.
"""

from typing import Any, cast

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm
from cutlass.cute.nvgpu import warpgroup

from quack_aot.core.nibbles import UNIT, UNIT_BYTES

from ...spaces.w4 import PANEL, W4Args, W4Geometry
from ..common import ptx
from ..common.flow import Registers, loop, when
from ..gemm.mainloop.pipeline import advance
from .formats import Reader
from .scales import CHUNK, Scales, scale_rows, slide_if_due
from .tiles import Stage, Work, stage_at

DESCRIPTOR = 1 << 62 | 1024 // 16 << 32 | 1 << 16
"""A swizzle of 128 bytes, with 1,024 between groups of 8 tokens."""


def wgmma(g: W4Geometry, sums: Registers, fragment: list[Int32], descriptor: Int64) -> None:
    """Add a 64 x 16 fragment times 16 of every token's K."""
    count, kind = sums.count, {"bf16": "bf16", "fp16": "f16"}[g.dtype]
    own, given = (", ".join(f"${i}" for i in x) for x in (range(count), range(count, count + 4)))
    text = (
        "{ .reg .pred adds; setp.eq.s32 adds, 0, 0;"
        f" wgmma.mma_async.sync.aligned.m64n{g.tokens}k16.f32.{kind}.{kind}"
        f" {{{own}}}, {{{given}}}, ${count + 4}, adds, 1, 1, 0; }}"
    )
    constraints = ",".join([*["=f"] * count, *"rrrrl", *map(str, range(count)), "~{memory}"])
    inputs = [x.ir_value() for x in (*fragment, descriptor, *sums.get())]
    results = llvm.StructType.get_literal([Float32.mlir_type] * count)
    result = llvm.inline_asm(results, inputs, text, constraints, has_side_effects=True)
    places = (ir.DenseI64ArrayAttr.get([i]) for i in range(count))
    sums.set(*(llvm.extractvalue(Float32.mlir_type, result, x) for x in places))


class Slice:
    """A warp's 16 rows of one MMA."""

    def __init__(self, g: W4Geometry, args: W4Args, work: Work, first_row: Int32) -> None:
        self.first_row, self.scale_rows = first_row, scale_rows(g, args, work, first_row)
        self.sums = Registers(*[0.0] * (g.tokens // 2))
        lane = cute.arch.lane_idx()
        place = (first_row + (lane & 15)) * (g.depth // 2) + (lane >> 4) * UNIT_BYTES
        self.data = ptx.pin(place ^ place >> 3 & g.depth // 2 - UNIT_BYTES)

    def load(self, stage: Stage, first_unit: int) -> list[list[Int32]]:
        """For each unit of a chunk, the words of the lane's two rows."""
        units = []
        for unit in range(first_unit, first_unit + CHUNK, 2):
            text = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];"
            words = ptx.asm(text, stage.data + (self.data ^ unit * UNIT_BYTES), out=[Int32] * 4)
            units += [words[:2], words[2:]]
        return units


def slices_of(g: W4Geometry, args: W4Args, work: Work) -> list[Slice]:
    first_row = 16 * ptx.warp_index()
    return [Slice(g, args, work, first_row + 64 * g.consumers * i) for i in range(g.slices)]


def fragments(reader: Reader, words: list[Int32], factors: list[Any]) -> list[list[Int32]]:
    """Those of a unit's two MMAs. They are pinned, as the fence must come after them."""
    rows = [reader.decode(*x) for x in zip(words, factors, strict=True)]
    return [[ptx.pin(row[j + i]) for i in range(2) for row in rows] for j in (0, 2)]


def multiply(g: W4Geometry, args: W4Args, work: Work, slices: list[Slice], reader: Reader) -> Any:
    """Into the slices' sums. Returns the factor that those lack."""
    chunks = g.units // CHUNK
    first_chunk = work.first_step * chunks
    windows = [Scales(args, reader, x.scale_rows, first_chunk) for x in slices]
    position, window_end = Registers(0, 0, -1, kind=Int32), Registers(0, kind=Int32)
    for chunk in loop(first_chunk, first_chunk + work.steps * chunks, chunks):
        number, phase, previous = position.get()
        stage = stage_at(g, number)
        descriptor = ptx.pin(Int64((stage.x & 0x3FFFF) >> 4) + DESCRIPTOR)
        for unit in range(g.units):
            if unit % CHUNK == 0:
                slide_if_due(windows, chunk + unit // CHUNK, window_end)
                factors = [x.of_chunk(chunk + unit // CHUNK) for x in windows]
                if unit == 0:
                    cute.arch.mbarrier_wait(stage.full, phase)
                words = [x.load(stage, unit) for x in slices]
            batch = [
                (x.sums, fragment, unit * UNIT + 16 * i)
                for x, own, scale in zip(slices, words, factors, strict=True)
                for i, fragment in enumerate(
                    fragments(reader, own[unit % CHUNK], scale[unit % CHUNK])
                )
            ]
            warpgroup.fence()
            for sums, fragment, k in batch:
                panel, inside = divmod(k, PANEL)
                wgmma(g, sums, fragment, descriptor + (panel * PANEL * g.tokens + inside) // 8)
            warpgroup.commit_group()
            warpgroup.wait_group(1)
            if unit == 0:
                release(g, previous)
        position.set(*advance(cast(Any, g), number, phase), number)
    warpgroup.wait_group(0)
    return [reader.gain]


def release(g: W4Geometry, number: Int32) -> None:
    """Unless the number is negative."""
    cute.arch.sync_warp()
    with when((number >= 0) & (cute.arch.lane_idx() == 0)):
        cute.arch.mbarrier_arrive(stage_at(g, number).empty)
