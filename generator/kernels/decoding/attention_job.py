"""What one block of attention works on: its heads, its keys, and what the mask makes of them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from quack_aot.core.attention import FAR, HIDING_BIAS

from ...spaces.attention import AttentionArgs
from ..common import ptx
from ..common.flow import either, least, select
from ..common.target import cluster_index, rank_in_cluster
from ..rows.softcap import capped
from .elements import Element, clamp, load_element, whole


class Job(NamedTuple):
    batch: Int32
    kv_head: Int32
    first_head: Int32
    queries: Int32
    part: Int32
    keys: Int64
    values: Int64
    """Where the KV head's slots start."""
    first_tile: Int32
    """This warp's. Neighbouring tiles go to different blocks, so a few tiles use many SMs."""
    tile_step: Int32
    writes_cache: Boolean


def own_job(args: AttentionArgs, warps: int) -> Job:
    rest, part = ptx.divide(cluster_index(), args.parts, args.per_parts)
    rest, subgroup = ptx.divide(rest, args.subgroups, args.per_subgroups)
    batch, kv_head = ptx.divide(rest, args.kv_heads, args.per_kv_heads)
    skipped, blocks = subgroup * args.queries, args.parts * args.cluster
    block = part * args.cluster + rank_in_cluster()
    return Job(
        batch=batch,
        kv_head=kv_head,
        first_head=kv_head * args.group + skipped,
        queries=least(args.group - skipped, args.queries),
        part=part,
        keys=args.keys + Int64(batch) * args.keys_batch + Int64(kv_head) * args.keys_head,
        values=args.values + Int64(batch) * args.values_batch + Int64(kv_head) * args.values_head,
        first_tile=ptx.warp_index() * blocks + block,
        tile_step=warps * blocks,
        writes_cache=(block == 0) & (subgroup == 0),
    )


class Span(NamedTuple):
    position: Int32
    """The new token's slot."""
    start: Int32
    end: Int32
    """The cached slots in its window."""


def load_length(args: AttentionArgs) -> Int32:
    """Lanes 0 and 1 take a word each. A load that all lanes share would be waited for at once."""
    offset = 4 * cute.arch.lane_idx()
    return ptx.load("ld.global.b32", args.length + offset, Int32, when=offset < args.length_bytes)[
        0
    ]


def span_of(args: AttentionArgs, length_word: Int32) -> Span:
    low, high = (cute.arch.shuffle_sync(length_word, x) for x in range(2))
    fits = (args.length_bytes != 8) | (high == low >> 31)
    length = clamp(select(fits, low, select(high < 0, Int32(-FAR), FAR)), -FAR, FAR)
    position = clamp(length + whole(args.position), -FAR, FAR)
    end = clamp(position, 0, args.capacity)
    return Span(position, clamp(position + 1 - args.window, 0, end), end)


def mask_place(args: AttentionArgs, job: Job, slot: Int32) -> tuple[Int64, Boolean]:
    """The address of a slot's element, and whether the mask has one."""
    column = slot - whole(args.mask_start)
    row = ptx.offset(args.mask, job.batch, whole(args.mask_pitch) * args.mask_bytes)
    inside = (column >= 0) & (column < whole(args.mask_columns))
    return ptx.offset(row, column, args.mask_bytes), inside


def load_mask(args: AttentionArgs, job: Job, slot: Int32) -> Element:
    def load() -> Element:
        address, inside = mask_place(args, job, slot)
        return load_element(address, select(inside, args.mask_bytes, 0))

    return Element(*either(args.mask_bytes != 0, load, lambda: [0, 0], [Int32] * 2))


def bias_of(dtype: str, args: AttentionArgs, job: Job, slot: Int32, mask: Element) -> Float32:
    """What is added to a slot's scores. It is -inf if the slot is hidden."""

    def from_mask() -> list[Float32]:
        (address, inside), adds = mask_place(args, job, slot), args.mask_adds != 0
        added = select(adds, mask.number(dtype, address, args.mask_bytes), 0)
        is_set = mask.bits(address, args.mask_bytes) | mask.high != 0
        return [select(inside & (adds | is_set) & ~(added <= HIDING_BIAS), added, -math.inf)]

    return either(args.mask_bytes != 0, from_mask, lambda: [0], [Float32])[0]


def is_visible(bias: Float32) -> Boolean:
    return ~(bias == -math.inf)


def scores_of(
    args: AttentionArgs, products: Sequence[Float32], biases: Sequence[Float32]
) -> list[Float32]:
    scaled = [args.scale * x for x in products]
    limited = either(
        args.softcap > 0,
        lambda: [capped(x, args.softcap, args.per_softcap).value for x in scaled],
        lambda: scaled,
        [Float32] * len(scaled),
    )
    return [x + bias for x, bias in zip(limited, biases, strict=True)]
