"""The new token's heads: normed, clipped and rotated in fp32, and rounded into shared memory.

A team of lanes takes a head, 8 elements a lane. Past the head's end they write zeros.
"""

from collections.abc import Iterator
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from quack_aot.core.rows import UNIT

from ...spaces.attention import AttentionArgs, AttentionGeometry
from ..common import floats, ptx
from ..common.flow import Registers, either, loop, select, when
from .attention_job import Job, Span
from .elements import load_unit, packed, unit_values, unpacked

KEY, VALUE, FIRST_QUERY = range(3)
"""The heads' order in shared memory."""


def team_lanes(g: AttentionGeometry) -> int:
    return g.tile.head_dim // UNIT


def team_count(g: AttentionGeometry) -> int:
    return 32 * g.tile.warps // team_lanes(g)


def own_team(g: AttentionGeometry) -> Int32:
    return cute.arch.thread_idx()[0] >> team_lanes(g).bit_length() - 1


def own_column(g: AttentionGeometry) -> Int32:
    return UNIT * (cute.arch.thread_idx()[0] & team_lanes(g) - 1)


def team_turns(g: AttentionGeometry, count: Int32) -> Iterator[Int32]:
    """A team's numbers below `count`; and as a warp's teams go together, perhaps one past it.

    The last warps come first, as with few keys they have no tiles.
    """
    in_warp = 32 // team_lanes(g)
    for first in loop((g.tile.warps - 1 - ptx.warp_index()) * in_warp, count, team_count(g)):
        yield first + (own_team(g) & in_warp - 1)


def summed(x: Float32, lanes: int) -> Float32:
    for level in range(lanes.bit_length() - 1):
        x += cute.arch.shuffle_sync_bfly(x, 1 << level)
    return x


def place(g: AttentionGeometry, head: Any, column: Any) -> Int32:
    return ptx.shared_base() + head * g.tile.head_pitch + 2 * column


def read_unit(g: AttentionGeometry, head: Any, column: Any) -> list[Int32]:
    return ptx.load("ld.shared.b32", place(g, head, column), Int32, 4)


def token_row(args: AttentionArgs, job: Job) -> Int64:
    return args.qkv + Int64(job.batch) * args.qkv_batch


def table_rows(args: AttentionArgs, job: Job) -> list[Int64]:
    batch = Int64(job.batch)
    return [args.cos + batch * args.cos_batch, args.sin + batch * args.sin_batch]


def prefetch_small_inputs(g: AttentionGeometry, args: AttentionArgs, job: Job) -> None:
    """The weights have streamed through the L2 since these were last read."""
    column = own_column(g)
    has_weight = (args.q_weight_bytes != 0) & (column < args.head_dim)
    has_table = column < args.pairs + args.second_column
    lines = [(args.length, args.length_bytes != 0)]
    for row in args.q_weight, args.k_weight:
        lines.append((ptx.offset(row, column, args.q_weight_bytes), has_weight))
    lines += [(ptx.offset(x, column, args.cos_bytes), has_table) for x in table_rows(args, job)]
    for address, wanted in lines:
        with when(wanted & (own_team(g) == 0)):
            ptx.asm("prefetch.global.L2 [$0];", address)


def prepare_heads(g: AttentionGeometry, args: AttentionArgs, job: Job) -> None:
    squares = either(
        args.norm_over_heads != 0,
        lambda: row_squares(g, args, job),
        lambda: [Float32(0)] * 2,
        [Float32] * 2,
    )
    for own in team_turns(g, FIRST_QUERY + job.queries):
        prepare_head(g, args, job, own, squares)


def row_squares(g: AttentionGeometry, args: AttentionArgs, job: Job) -> list[Float32]:
    """The sums of squares over all heads of q, and of k. It has a barrier."""
    q_end, k_end = (x * args.head_dim for x in (args.heads, args.heads + args.kv_heads))
    sums, step, at_once = Registers(0, 0), 32 * g.tile.warps * UNIT, 4
    for first in loop(UNIT * cute.arch.thread_idx()[0], k_end, at_once * step):
        row, columns = ptx.offset(token_row(args, job), first, 2), range(0, at_once * step, step)
        units = [
            ptx.load("ld.global.b32", row + 2 * x, Int32, 4, first + x < k_end) for x in columns
        ]
        for column, words in zip(columns, units, strict=True):
            total, is_q = (
                floats.fold([x * x for x in unpacked(g.dtype, words)]),
                first + column < q_end,
            )
            sums.add(select(is_q, total, 0), select(~is_q, total, 0))
    base, totals = ptx.shared_base() + g.tile.squares_start, [summed(x, 32) for x in sums.get()]
    ptx.store("st.shared.f32", base + 8 * ptx.warp_index(), totals, cute.arch.lane_idx() == 0)
    cute.arch.sync_threads()
    of_warps = (ptx.load("ld.shared.f32", base + 8 * x, Float32, 2) for x in range(g.tile.warps))
    return [floats.fold(x) for x in zip(*of_warps, strict=True)]


def prepare_head(
    g: AttentionGeometry, args: AttentionArgs, job: Job, own: Int32, squares: list[Float32]
) -> None:
    """`own` is its place in shared memory."""
    column, is_q, exists = own_column(g), own >= FIRST_QUERY, own < FIRST_QUERY + job.queries
    inside = exists & (column < args.head_dim)
    head = select(is_q, job.first_head + own - FIRST_QUERY, job.kv_head)
    in_row = head * args.head_dim + column
    skipped = select(~is_q, (args.heads + own * args.kv_heads) * args.head_dim, 0)
    address = ptx.offset(token_row(args, job), skipped + in_row, 2)
    words = ptx.load("ld.global.b32", address, Int32, 4, inside)

    over_heads = args.norm_over_heads != 0
    is_normed = inside & (own != VALUE) & (args.q_weight_bytes != 0)
    weight_row = select(is_q, args.q_weight, args.k_weight)
    weights = load_unit(
        weight_row, select(over_heads, in_row, column), args.q_weight_bytes, is_normed
    )
    is_turned, is_first = inside & (own != VALUE) & (column < 2 * args.pairs), column < args.pairs
    in_table = select(is_first, column, column - args.pairs + args.second_column)
    tables = [load_unit(x, in_table, args.cos_bytes, is_turned) for x in table_rows(args, job)]

    values = unpacked(g.dtype, words)

    def normed() -> list[Float32]:
        total = summed(floats.fold([x * x for x in values]), team_lanes(g))
        total = select(over_heads, select(is_q, *squares), total)
        rstd = floats.rsqrt(total * select(is_q, args.q_mean, args.k_mean) + args.eps)
        both = zip(values, unit_values(g.dtype, weights, args.q_weight_bytes), strict=True)
        return [select(is_normed, x * rstd * (w + args.weight_offset), x) for x, w in both]

    values = either(args.q_weight_bytes != 0, normed, lambda: values, [Float32] * UNIT)
    values = [floats.instruction("min.NaN", x, args.clip) for x in values]
    values = [floats.instruction("max.NaN", x, -args.clip) for x in values]
    partner = cute.arch.lane_idx() + (select(is_first, args.pairs, -args.pairs) >> 3) & 31
    sign, results = select(is_first, Float32(-1), 1), []
    cosines, sines = (unit_values(g.dtype, x, args.cos_bytes) for x in tables)
    for x, cos, sin in zip(values, cosines, sines, strict=True):
        other = cute.arch.shuffle_sync(x, partner)
        results.append(select(is_turned, x * cos + sign * other * sin, x))
    ptx.store("st.shared.b32", place(g, own, column), packed(g.dtype, results), exists)


def append_to_cache(g: AttentionGeometry, args: AttentionArgs, job: Job, span: Span) -> None:
    """No block reads that slot."""
    own, column = team_count(g) - 1 - own_team(g), own_column(g)
    has_room = (span.position >= 0) & (span.position < args.capacity)
    with when(job.writes_cache & has_room & (own < FIRST_QUERY) & (column < args.head_dim)):
        row = ptx.offset(select(own == KEY, job.keys, job.values), span.position, 2 * args.head_dim)
        ptx.store("st.global.b32", ptx.offset(row, column, 2), read_unit(g, own, column))
