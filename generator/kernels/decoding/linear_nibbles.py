"""`linear.py`'s GEMM on 4-bit weights. `linear_scaled.py` has its stages.

A warp's piece is cut along K into spans, each of which lies within one group. The warp decodes a
span in registers, multiplies, and adds the product times the groups' scales to its sums.

The four lanes that hold the same two rows share the work on their scales: a lane takes every second
span of one row. It copies the aligned word that has the scale, and notes beside it where in the
word that lies. Later it converts the scale, and the others get it by a shuffle.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from quack_aot.core.linear import DECODE_FORMATS, NIBBLE_STAGES, SLOT_BYTES, THREADS
from quack_aot.core.nibbles import UNIT

from ...spaces.groups import GroupArgs
from ...spaces.linear import LinearArgs, NibbleGeometry
from ..common import nibbles, ptx
from ..common.flow import Registers, least, select, when
from ..gemm.warp_mma.fragments import mma
from .groups import int4_group, scale_address
from .linear import WeightReader, run
from .linear_pipeline import copy, load_matrices, step_on
from .linear_scaled import SCALES_AT, ScaledLoader, ScaledMultiplier, scale_argument
from .linear_tiles import Share, held, own_part, share_of_block, weight_row


@cute.kernel
def kernel(args: LinearArgs, g: Constexpr) -> None:
    ptx.keep(*args)
    args = args._replace(stages=Int32(NIBBLE_STAGES))
    run(g, args, share_of_block(args), WeightReader(NibbleLoader, NibbleMultiplier, step))


def step(loader: ScaledLoader, multiply: Callable[[], None]) -> None:
    """With no branch between them, the request's instructions fill the gaps in the product's."""
    loader.request_later_tokens()
    multiply()
    loader.request_rest()


class Group(NamedTuple):
    scale: Float32
    """That of `pairs`."""
    offset: Int32 | None
    """For the zero point. MXFP4 has none."""

    def pairs(self, dtype: str, word: Int32) -> list[Int32]:
        if self.offset is None:
            return nibbles.mxfp4_pairs(dtype, word)
        return nibbles.small_int4_pairs(dtype, word, self.offset)

    def of_lane(self, lane: int) -> "Group":
        """That which one of the four lanes has."""
        text = f"shfl.sync.idx.b32 $0, $1, {lane}, 0x1c1f, -1;"
        return Group(*(x if x is None else ptx.asm(text, x, out=[type(x)])[0] for x in self))


def slots(g: NibbleGeometry) -> list[Int32]:
    """Those of the thread's scales, in the first stage."""
    first = held(ptx.shared_base() + SCALES_AT + SLOT_BYTES * cute.arch.thread_idx()[0])
    return [first + x for x in range(0, DECODE_FORMATS[g.stored].scale_bytes, SLOT_BYTES * THREADS)]


class NibbleLoader(ScaledLoader):
    def __init__(self, g: NibbleGeometry, args: LinearArgs, share: Share, keeps_rows: Any) -> None:
        stored, self.slots = DECODE_FORMATS[g.stored], slots(g)
        self.scale_row, self.scale_depth = Registers(0, kind=Int64), Registers(0, kind=Int32)
        span, self.group_args = cute.arch.lane_idx() >> 1 & 1, GroupArgs.of(args, "")
        self.scale_k = held(own_part(args) * stored.warp_depth + span * stored.span)
        super().__init__(stored, g, args, share, keeps_rows)
        with when(self.scale_k < self.scale_depth.get()[0]):  # or the weights would wait for these
            first = scale_address(self.group_args, self.scale_row.get()[0], self.scale_k)
            ptx.asm("prefetch.global.L2 [$0];", first)

    def aim(self, wave: Int32) -> None:
        super().aim(wave)
        args, lane = self.args, cute.arch.lane_idx()
        row = weight_row(args, self.share, wave, (lane >> 2) + 8 * (lane & 1))
        first, pitch = (scale_argument(args, row, name) for name in ("address", "row"))
        self.scale_row.set(held(first + row.number(args) * pitch))
        self.scale_depth.set(held(select(row.is_inside, self.depth, 0)))

    def request_scales(self, stage: Int32, k: Int32) -> None:
        (row,), (depth,) = self.scale_row.get(), self.scale_depth.get()
        for i, slot in enumerate(self.slots):
            own = k + self.scale_k + 2 * i * self.stored.span
            address = scale_address(self.group_args, row, own)
            copy(slot + stage, address & -4, own < depth, k < self.depth, 4)
            ptx.store("st.shared.b32", slot + stage + 4, [8 * (Int32(address) & 3)])


class NibbleMultiplier(ScaledMultiplier):
    def __init__(self, g: NibbleGeometry, args: LinearArgs, share: Share, keeps_rows: Any) -> None:
        self.stored, self.dtype, self.slots = DECODE_FORMATS[g.stored], g.dtype, slots(g)
        super().__init__(self.stored, args, keeps_rows)
        lane, self.group_args = cute.arch.lane_idx(), GroupArgs.of(args, "")
        tokens = (least(x + (lane & 7), share.tokens - 1) for x in range(0, g.tokens, 8))
        start = self.first_line + 16 * (lane >> 3)
        self.lines = [held(start + x * args.line_bytes) for x in tokens]

    def group(self, bits: Int32) -> Group:
        if self.stored.values == "mxfp4":
            return Group(nibbles.mxfp4_scale(bits & 0xFF), None)
        own, dtype = int4_group(self.group_args, bits), self.dtype
        return Group(
            own.scale * nibbles.INT4_FACTOR[dtype], nibbles.small_int4_offset(dtype, own.zero_point)
        )

    def groups(self, stage: Int32) -> list[list[Group]]:
        """For each span, those of the lane's two rows."""
        found = []
        for slot in self.slots:
            word, shift = ptx.load("ld.shared.b32", slot + stage, Int32, 2)
            own = self.group(word >> shift)
            found += [[own.of_lane(2 * span + row) for row in range(2)] for span in range(2)]
        return found

    def multiply(self, k_tile: Int32, sums: list[Float32]) -> list[Float32]:
        dtype, stage, per_span = (
            self.dtype,
            step_on(self.args, self.stage),
            self.stored.span // UNIT,
        )
        spans, units, offset = (
            self.groups(stage),
            self.units(stage),
            self.line_offset(k_tile, stage),
        )
        for span, groups in enumerate(spans):
            products = [[Float32(0)] * 4 for _ in self.lines]
            for unit in range(span * per_span, (span + 1) * per_span):
                upper, lower = (x.pairs(dtype, y) for x, y in zip(groups, units[unit], strict=True))
                for own, line in zip(products, self.lines, strict=True):
                    x = load_matrices(line + offset + 2 * UNIT * unit)
                    for i in 0, 2:
                        fragments = upper[i], lower[i], upper[i + 1], lower[i + 1], *x[i : i + 2]
                        own[:] = mma(dtype, fragments, own)
            terms = (x * groups[i // 2].scale for own in products for i, x in enumerate(own))
            sums = [x + y for x, y in zip(sums, terms, strict=True)]
        return sums
