"""The pipeline of a decode GEMM, which `cp.async` fills and `mma.sync` empties.

A stage has a piece of the weights for each warp: 16 rows of 128 bytes, swizzled. Unless x stays in
shared memory, the k-tile of each token follows. What lies past K or outside the tile is zeros. The
k-tiles run on from one tile to the next, so the pipeline does not drain between them.
"""

from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from quack_aot.core.linear import PIECE_BYTES, THREADS, UNIT, WARP_DEPTH, WARPS

from ...spaces.linear import LinearArgs, LinearGeometry
from ..common import ptx
from ..common.flow import Registers, least, select, when
from ..gemm.warp_mma.fragments import mma
from .linear_tiles import Share, held, own_part, parts, tile_depth, weight_row

ROW_BYTES = 2 * WARP_DEPTH
COPIED_ROWS = range(0, 16, 4)
"""One copy of a warp takes four rows."""


def copy(
    target: Int32, source: Int64, is_inside: Any, is_wanted: Any = True, size: int = 16
) -> None:
    """So many bytes, or zeros. Only 16 can pass the L1 by."""
    text = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$0], [$1], {size}, $2;"
    inputs = target, source, select(is_inside, Int32(size), 0), Int32(Boolean(is_wanted))
    ptx.asm(f"{{ .reg .pred p; setp.ne.s32 p, $3, 0; @p {text} }}", *inputs)


def commit() -> None:
    ptx.asm("cp.async.commit_group;")


def wait_for_copies(pending: Int32, most: int) -> None:
    """Until only so many groups are on their way. The instruction takes only a constant."""
    ptx.asm(f"cp.async.wait_group {most};")
    if most:
        with when(pending < most):
            wait_for_copies(pending, most - 1)


def load_matrices(address: Int32) -> list[Int32]:
    text = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];"
    return ptx.asm(text, address, out=[Int32] * 4)


def place_in_piece(row: Int32, unit: Int32) -> Int32:
    """In the warp's piece of the first stage."""
    piece = ptx.shared_base() + ptx.warp_index() * PIECE_BYTES
    return piece + row * ROW_BYTES + 16 * (unit ^ row & 7)


def step_on(args: LinearArgs, stage: Registers) -> Int32:
    """Moves the offset of a stage to the next, and returns where it was."""
    (at,) = stage.get()
    stage.set(
        select(at + args.stage_bytes < args.stages * args.stage_bytes, at + args.stage_bytes, 0)
    )
    return at


class Loader:
    def __init__(self, g: LinearGeometry, args: LinearArgs, share: Share, keeps_rows: Any) -> None:
        self.g, self.args, self.share = g, args, share
        self.wave, self.k, self.stage = (Registers(0, kind=Int32) for _ in range(3))
        """Those of the next request."""
        self.sources = Registers(*(0 for _ in COPIED_ROWS), kind=Int64)
        self.depths = Registers(*(0 for _ in COPIED_ROWS), kind=Int32)
        """For each of a lane's rows: its address, and how much of K lies from there on."""
        self.aim(Int32(0))
        thread, lane = cute.arch.thread_idx()[0], cute.arch.lane_idx()
        self.targets = [held(place_in_piece(x + (lane >> 3), lane & 7)) for x in COPIED_ROWS[:2]]
        self.tile_depth = held(tile_depth(args))

        token, unit = thread >> args.parts_log2 + 3, thread & 8 * parts(args) - 1
        line = ptx.shared_base() + WARPS * PIECE_BYTES + token * args.line_bytes
        self.token_target, self.token_depth = held(line + 16 * unit), held(args.k - UNIT * unit)
        self.token_source = held(share.row(args.x, args.x_row, token) + Int64(16 * unit))
        self.tokens_left = held(select(keeps_rows, Int32(0), share.tokens - token))
        self.token_step = Int32(THREADS // 8) >> args.parts_log2

    def aim(self, wave: Int32) -> None:
        args, lane = self.args, cute.arch.lane_idx()
        k = own_part(args) * WARP_DEPTH + UNIT * (lane & 7)
        rows = [weight_row(args, self.share, wave, x + (lane >> 3)) for x in COPIED_ROWS]
        weights = args.weight0, args.weight1, args.weight2
        pitches = args.weight0_row, args.weight1_row, args.weight2_row
        starts = (x.choose(args, weights) + x.number(args) * x.choose(args, pitches) for x in rows)
        self.sources.set(*(held(x + Int64(2 * k)) for x in starts))
        self.depths.set(*(held(select(x.is_inside, args.k - k, 0)) for x in rows))

    def request(self) -> None:
        """The next k-tile, as one group of copies. After the last, the group is empty."""
        args, (wave,), (k,) = self.args, self.wave.get(), self.k.get()
        stage, exists = step_on(args, self.stage), wave < args.waves
        for i, (source, depth) in enumerate(
            zip(self.sources.get(), self.depths.get(), strict=True)
        ):
            target = self.targets[i % 2] + stage + i // 2 * 8 * ROW_BYTES
            copy(target, ptx.offset(source, k, 2), k < depth, exists)
        target, source = self.token_target + stage, ptx.offset(self.token_source, k, 2)
        for i in range(self.g.tokens * WARPS * WARP_DEPTH // UNIT // THREADS):
            is_wanted = exists & (i * self.token_step < self.tokens_left)
            copy(target, source, k < self.token_depth, is_wanted)
            target += self.token_step * args.line_bytes
            source += Int64(self.token_step) * args.x_row
        commit()

    def move_on(self) -> None:
        self.k.add(self.tile_depth)
        with when(self.k.get()[0] >= self.args.k):
            self.k.set(0)
            self.wave.add(1)
            with when(self.wave.get()[0] < self.args.waves):
                self.aim(*self.wave.get())


class Multiplier:
    """Past the block's tokens the last is repeated, and nothing uses those sums."""

    def __init__(self, g: LinearGeometry, args: LinearArgs, share: Share, keeps_rows: Any) -> None:
        self.g, self.args, self.stage = g, args, Registers(0, kind=Int32)
        lane = cute.arch.lane_idx()
        self.slices = [held(place_in_piece(lane & 15, 2 * i + (lane >> 4))) for i in range(4)]
        lines = ptx.shared_base() + select(keeps_rows, args.rows_at, WARPS * PIECE_BYTES)
        start = lines + own_part(args) * ROW_BYTES + 16 * (lane >> 3)
        tokens = (least(x + (lane & 7), share.tokens - 1) for x in range(0, g.tokens, 8))
        self.lines = [held(start + x * args.line_bytes) for x in tokens]
        self.row_step = held(select(keeps_rows, 2 * tile_depth(args), 0))
        """The bytes from one k-tile of x to the next, if x stays in shared memory."""

    def multiply(self, k_tile: Int32, sums: list[Float32]) -> list[Float32]:
        """Adds the warp's piece of the next stage. Each 8 tokens have four sums."""
        stage = step_on(self.args, self.stage)
        weights = [load_matrices(x + stage) for x in self.slices]
        offset, results = select(self.row_step != 0, k_tile * self.row_step, stage), []
        for number, line in enumerate(self.lines):
            words = load_matrices(line + offset) + load_matrices(line + offset + ROW_BYTES // 2)
            own = sums[4 * number : 4 * number + 4]
            for i, fragments in enumerate(weights):
                own = mma(self.g.dtype, [*fragments, *words[2 * i : 2 * i + 2]], own)
            results += own
        return results
