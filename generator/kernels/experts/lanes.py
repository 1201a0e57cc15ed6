"""What the 32 lanes of a warp compute together. All of them must make each call."""

from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from ...spaces.routing import RoutingGeometry
from ..common import ptx
from ..common.flow import select

WARP = 32


def lane_index() -> Int32:
    return cute.arch.thread_idx()[0] & WARP - 1


def warp_in_grid(g: RoutingGeometry) -> Int32:
    return cute.arch.block_idx()[0] * (g.threads // WARP) + ptx.warp_index()


def reduced(operation: str, x: Int32) -> Int32:
    """The `add`, `min` or `max` of all lanes' integers."""
    return ptx.asm(f"redux.sync.{operation}.s32 $0, $1, -1;", x, out=[Int32])[0]


def summed(x: Float32) -> Float32:
    for level in range(5):
        x += cute.arch.shuffle_sync_bfly(x, 1 << level)
    return x


def running_sum(x: Int32) -> Int32:
    """Of the lanes up to and with this one."""
    for step in (1, 2, 4, 8, 16):
        x += select(lane_index() >= step, cute.arch.shuffle_sync(x, lane_index() - step), 0)
    return x


def ballot(condition: Any) -> Int32:
    """A bit for each lane."""
    text = "{ .reg .pred p; setp.ne.s32 p, $1, 0; vote.sync.ballot.b32 $0, p, -1; }"
    return ptx.asm(text, Int32(Boolean(condition)), out=[Int32])[0]


def count_bits(x: Int32) -> Int32:
    return ptx.asm("popc.b32 $0, $1;", x, out=[Int32], pure=True)[0]
