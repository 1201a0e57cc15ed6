"""What one block of a w4 GEMM multiplies, and where that lies in its shared memory."""

from typing import Any, NamedTuple, cast

import cutlass.cute as cute
from cutlass import Int32, Int64

from quack_aot.core.nibbles import MAX_WEIGHTS

from ...spaces.args import Lookup
from ...spaces.unpack import StackArgs
from ...spaces.w4 import W4Args, W4Geometry, WeightArgs
from ..common import ptx, target
from ..common.flow import Registers, least, repeat, select
from ..gemm.scheduler.groups import running_sum


class Half(NamedTuple):
    """Half of a tile's rows. They are all of one weight."""

    number: Int32
    """That weight's."""
    first_row: Int32

    def choose(self, values: list[Any]) -> Any:
        """From a value for each weight."""
        chosen = values[0]
        for i, value in enumerate(values[1:], 1):
            chosen = select(self.number == i, value, chosen)
        return chosen

    def field(self, kind: Any, args: W4Args, suffix: str = "") -> Any:
        records = [kind.of(args, f"weight{i}{suffix}") for i in range(MAX_WEIGHTS)]
        return Lookup(lambda name: self.choose([getattr(x, name) for x in records]))

    def weight(self, args: W4Args) -> WeightArgs:
        return cast(WeightArgs, self.field(WeightArgs, args))

    def stack(self, args: W4Args, name: str) -> StackArgs:
        """Its `scale` or its `bias`."""
        return cast(StackArgs, self.field(StackArgs, args, f"_{name}"))


def row_of(stack: StackArgs, expert: Int32, row: Int32) -> Int64:
    return stack.address + Int64(expert) * stack.expert + Int64(row) * stack.row


class Tokens(NamedTuple):
    expert: Int32
    first: Int32
    count: Int32
    """0 for a block that the groups leave nothing to do."""


class Work(NamedTuple):
    halves: list[Half]
    tokens: Tokens
    first_step: Int32
    steps: Int32
    """This block's k-tiles."""


def find_work(g: W4Geometry, args: W4Args) -> Work:
    """In groups, it waits for the previous kernel."""
    index, rank = target.cluster_index(), target.rank_in_cluster()
    token_tile, tile = ptx.divide(index, args.weight_tiles, args.per_weight_tiles)
    starts = [WeightArgs.of(args, f"weight{i}").first_tile for i in range(MAX_WEIGHTS)]
    number = sum((Int32(tile >= x) for x in starts[1:]), Int32(0))
    first_row = (tile - Half(number, Int32(0)).choose(starts)) * g.rows
    is_gated, size = args.activation != 0, g.rows // 2
    halves = [
        Half(
            select(is_gated, Int32(i), number), select(is_gated, tile * size, first_row + i * size)
        )
        for i in range(2)
    ]
    if g.grouped:
        ptx.keep(args.prefetch_steps)
        tokens = find_group(g, args, token_tile)
    else:
        stacks = (f"weight{i}_{x}" for i in range(MAX_WEIGHTS) for x in ("scale", "bias"))
        ptx.keep(args.offsets, args.experts, *(StackArgs.of(args, x).expert for x in stacks))
        first = token_tile * g.tokens
        tokens = Tokens(Int32(0), first, least(args.m - first, g.tokens))
    steps = select(tokens.count > 0, args.part_steps + Int32(rank < args.longer_parts), 0)
    return Work(halves, tokens, rank * args.part_steps + least(rank, args.longer_parts), steps)


def find_group(g: W4Geometry, args: W4Args, token_tile: Int32) -> Tokens:
    """Each warp scans 32 groups at a time, for the one that has this tile."""
    lane = cute.arch.lane_idx()
    place, found = Registers(0, 0, kind=Int32), Registers(0, 0, 0, kind=Int32)
    target.wait_for_previous()

    def offset(expert: Int32, is_wanted: Any) -> Int32:
        (x,) = ptx.load("ld.global.b32", ptx.offset(args.offsets, expert, 4), Int32, when=is_wanted)
        return least(select(x > 0, x, 0), args.m)

    def scan() -> Any:
        first, passed = place.get()
        start, end = (offset(first + lane + i, first + lane < args.experts) for i in range(2))
        tiles = select(end > start, (end - start + g.tokens - 1) // g.tokens, 0)
        through = passed + running_sum(tiles)
        owner = Int32(cute.arch.popc(cute.arch.vote_ballot_sync(through <= token_tile)))
        token = start + (token_tile - through + tiles) * g.tokens
        token, end = (cute.arch.shuffle_sync(x, owner & 31) for x in (token, end))
        own = first + owner, token, least(end - token, g.tokens)
        found.set(*(select(owner < 32, x, 0) for x in own))
        place.set(first + 32, cute.arch.shuffle_sync(through, 31))
        return (owner == 32) & (first + 32 < args.experts)

    repeat(scan)
    return Tokens(*map(cute.arch.make_warp_uniform, found.get()))


class Stage(NamedTuple):
    """Addresses in shared memory."""

    x: Int32
    data: Int32
    full: cute.Pointer
    empty: cute.Pointer


def stage_at(g: W4Geometry, number: Any) -> Stage:
    base = ptx.shared_base()
    data = base + g.stages * g.x_bytes
    full = base + g.barriers_offset + 16 * number
    return Stage(
        base + number * g.x_bytes,
        data + number * g.data_bytes,
        ptx.shared(full),
        ptx.shared(full + 8),
    )
