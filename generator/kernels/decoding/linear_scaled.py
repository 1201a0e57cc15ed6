"""What the decode GEMMs on weights with scales share. x stays in 16 bits, and the barriers stay.

A warp's piece of a stage is still 16 rows of 128 bytes, so it reaches further along K. In a stage,
the scales come between the pieces and x.
"""

from dataclasses import replace
from typing import Any

import cutlass.cute as cute
from cutlass import Int32, Int64

from quack_aot.core.linear import MAX_WEIGHTS, PIECE_BYTES, THREADS, UNIT, WARPS, DecodeFormat

from ...spaces.linear import LinearArgs, LinearGeometry, ScaleArgs
from ..common import ptx
from ..common.flow import Registers, loop, select
from .linear_pipeline import Loader, copy, load_matrices, place_in_piece
from .linear_tiles import Share, WeightRow, held, own_part, parts

SCALES_AT = WARPS * PIECE_BYTES


def scale_argument(args: LinearArgs, row: WeightRow, name: str) -> Any:
    """A field of the `ScaleArgs` of a row's weight."""
    records = (ScaleArgs.of(args, f"scale{i}") for i in range(MAX_WEIGHTS))
    return row.choose(args, [getattr(x, name) for x in records])


class ScaledLoader(Loader):
    """Its base copies the weights, as rows of 16-bit words that have no tokens."""

    def __init__(
        self,
        stored: DecodeFormat,
        g: LinearGeometry,
        args: LinearArgs,
        share: Share,
        keeps_rows: Any,
    ) -> None:
        self.stored, self.depth = stored, args.k
        words = args.k >> stored.per_word.bit_length() - 1
        super().__init__(replace(g, tokens=0), args._replace(k=words), share, keeps_rows)

        thread, per_piece = cute.arch.thread_idx()[0], stored.warp_depth // UNIT
        units_log2 = args.parts_log2 + per_piece.bit_length() - 1
        token, unit = thread >> units_log2, thread & parts(args) * per_piece - 1
        line = ptx.shared_base() + SCALES_AT + stored.scale_bytes + token * args.line_bytes
        self.x_target, self.x_depth = held(line + 16 * unit), held(args.k - UNIT * unit)
        self.x_source = held(share.row(args.x, args.x_row, token) + Int64(16 * unit))
        self.x_left = held(select(keeps_rows, Int32(0), share.tokens - token))
        self.x_step = Int32(THREADS) >> units_log2

    def request_scales(self, stage: Int32, k: Int32) -> None:
        """Those of the k-tile that starts at k. After the last, k is past the end of a row."""
        raise NotImplementedError

    def request(self) -> None:
        self.request_later_tokens()
        self.request_rest()

    def request_later_tokens(self) -> None:
        """A thread's tokens after its first. This loop is all the branches of a request."""
        args, (stage,), k = self.args, self.stage.get(), self.stored.per_word * self.k.get()[0]
        for token in loop(
            self.x_step, select(self.wave.get()[0] < args.waves, self.x_left, 0), self.x_step
        ):
            source = ptx.offset(self.x_source, k, 2) + Int64(token) * args.x_row
            copy(self.x_target + stage + token * args.line_bytes, source, k < self.x_depth)

    def request_rest(self) -> None:
        (stage,), exists = self.stage.get(), self.wave.get()[0] < self.args.waves
        k = select(exists, self.stored.per_word * self.k.get()[0], self.depth)
        self.request_scales(stage, k)
        target, source = self.x_target + stage, ptx.offset(self.x_source, k, 2)
        copy(target, source, k < self.x_depth, exists & (self.x_left > 0))
        super().request()


class ScaledMultiplier:
    """It finds the warp's operands in the pipeline."""

    def __init__(self, stored: DecodeFormat, args: LinearArgs, keeps_rows: Any) -> None:
        self.args, self.stage, lane = args, Registers(0, kind=Int32), cute.arch.lane_idx()
        self.slices = [held(place_in_piece(lane & 15, 2 * i + (lane >> 4))) for i in range(4)]
        lines = ptx.shared_base() + select(keeps_rows, args.rows_at, SCALES_AT + stored.scale_bytes)
        self.first_line = lines + own_part(args) * 2 * stored.warp_depth
        self.row_step = held(select(keeps_rows, 2 * stored.warp_depth * parts(args), 0))

    def units(self, stage: Int32) -> list[list[Int32]]:
        """Of each 16 bytes along K, a word of the lane's row and one of the eighth after it."""
        words = [word for x in self.slices for word in load_matrices(x + stage)]
        return [words[i : i + 2] for i in range(0, len(words), 2)]

    def line_offset(self, k_tile: Int32, stage: Int32) -> Int32:
        return select(self.row_step != 0, k_tile * self.row_step, stage)
