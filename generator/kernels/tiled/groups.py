"""Groups: from a work index to a job, by offsets on the device. `args` holds `signatures.GROUPS`.

    cut "m"   Each group's rows are tiled from its first. A last tile also multiplies the next
              group's rows, but does not store them. The job's `part` is where the group ends.
    cut "k"   K is tiled from the group's end, backwards. An operand's map takes the group's start
              as its batch entry, so what lies before that has a negative K, and reads as zeros.
              An empty group takes one such step. The job's `part` is the group.

Offsets are clamped to the tensor. If they decrease, the result is unspecified, but nothing strays.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64

from ...spaces.tiled import Geometry
from ..common import ptx
from ..common.raster import choose, first_rows, locate
from .ring import Slab

FIRST, START, END, PASSED = range(4)
"""A window is 32 groups, a lane each. It holds the first one's number, and of the lane's own, the
bounds and the rows of tiles up to its end."""


def load_index(args: Any, name: str, place: Int32, wanted: Any) -> Int32:
    """Of an int32 or int64 tensor; or 0. A value that needs over 32 bits saturates."""
    start, step, wide = (getattr(args, name + x) for x in ("", "_step", "_wide"))
    address = start + Int64(place) * step
    (low,) = ptx.load("ld.global.b32", address, Int32, when=wanted)
    (high,) = ptx.load("ld.global.b32", address + 4, Int32, when=wanted & (wide != 0))
    return choose((wide == 0) | (high == low >> 31), low, high >> 31 ^ 2**31 - 1)


def offset(args: Any, place: Int32, wanted: Any) -> Int32:
    """With no offsets, one group takes everything."""
    value = load_index(args, "offsets", place, wanted & (args.offsets != 0))
    value = choose(wanted & (args.offsets == 0), place * args.total, value)
    return cutlass.max(cutlass.min(value, args.total), 0)


def bounds(args: Any, group: Int32) -> tuple[Int32, Int32]:
    start, end = (offset(args, group + i, group < args.group_count) for i in (0, 1))
    return start, cutlass.max(start, end)


def running_sum(value: Int32) -> Int32:
    """Over the warp's lanes, up to and with this one."""
    lane = cute.arch.lane_idx()
    for reach in (1, 2, 4, 8, 16):
        value += choose(lane >= reach, cute.arch.shuffle_sync(value, lane - reach & 31), 0)
    return value


def open_window() -> cute.Tensor:
    window = cute.make_rmem_tensor(4, Int32)
    window.fill(0)
    window[FIRST] = Int32(-32)
    return window


def tile_rows(g: Geometry, start: Int32, end: Int32) -> Int32:
    return (end - start + g.config.span[0] - 1) // g.config.span[0]


@cute.jit
def slide(g: Constexpr, args: Any, window: cute.Tensor, row: Int32) -> None:
    """On to the groups that hold this row of tiles, or to the last. It never goes back."""
    first, passed = window[FIRST], cute.arch.shuffle_sync(window[PASSED], 31)
    while (passed <= row) & (first + 32 < args.group_count):
        first += 32
        start, end = bounds(args, first + cute.arch.lane_idx())
        window[FIRST], window[START], window[END] = first, start, end
        window[PASSED] = passed + running_sum(tile_rows(g, start, end))
        passed = cute.arch.shuffle_sync(window[PASSED], 31)


def cut_along_m(g: Geometry, args: Any, index: Int32, position: Int32, window: Any) -> tuple:
    """In a group, tiles sweep N in bands of `raster_group` rows."""
    row_of_all = ptx.divide(index, args.swept)[0]
    slide(g, args, window, row_of_all)
    owner = cute.arch.popc(cute.arch.vote_ballot_sync(window[PASSED] <= row_of_all))
    start, end, passed = (cute.arch.shuffle_sync(window[x], owner & 31) for x in range(START, 4))
    exists, rows = (owner < 32) & (index < args.work), tile_rows(g, start, end)
    inside = choose(exists, index - (passed - rows) * args.swept, 0)
    band, in_band = ptx.divide(inside, args.raster_group * args.swept)
    top = band * args.raster_group
    col, down = ptx.divide(in_band, cutlass.max(cutlass.min(rows - top, args.raster_group), 1))
    a_row, b_row = first_rows(g.config, top + down, col, cute.arch.lane_idx())
    steps = choose(exists, args.steps, 0)
    return Slab(window[FIRST] + owner, start + a_row, b_row, Int32(0), steps, position), end


def cut_along_k(g: Geometry, args: Any, index: Int32, position: Int32, window: Any) -> tuple:
    exists = index < args.work
    group, a_row, b_row = locate(g.config, args, choose(exists, index, 0), cute.arch.lane_idx())
    start, end = bounds(args, group)
    steps = choose(exists, cutlass.max((end - start + g.a.depth - 1) // g.a.depth, 1), 0)
    first = choose(exists, end - start - steps * g.a.depth, 0)
    return Slab(start, a_row, b_row, first, steps, position), group


def describe(g: Geometry, args: Any, index: Int32, position: Int32, window: Any) -> tuple:
    """The slab and the `part` of job `index`. The whole warp calls this; lane r serves block r."""
    return (cut_along_m if g.cut == "m" else cut_along_k)(g, args, index, position, window)


def as_dense(g: Geometry, args: Any, slab: Slab, part: Int32) -> tuple[Any, Slab]:
    """A job as an epilogue sees it: the group is a batch entry, and its last row is the last."""
    if g.cut == "m":
        return args._replace(m=part), slab
    return args, slab._replace(batch=part) if g.cut else slab


@cute.jit
def blank_span(start: Int64, end: Int64, thread: Int32, threads: Int32, row_bytes: Int64) -> None:
    size = Int64(choose(row_bytes & 15 == 0, 16, 2))
    address = start + Int64(thread) * size
    while address < end:
        ptx.store("st.global.b32", address, [Int32(0)] * 4, when=size == 16)
        ptx.store("st.global.b16", address, [Int32(0)], when=size == 2)
        address += Int64(threads) * size


def blank_margins(g: Geometry, args: Any, thread: Int32, threads: Int32) -> None:
    """Zero the rows before the first group and after the last, in results that the op allocated."""
    first, last = (offset(args, x, cutlass.Boolean(True)) for x in (Int32(0), args.group_count))
    for name in ("out", "post")[: 2 if g.epilogue else 1]:
        start, row_bytes = getattr(args, name), getattr(args, f"{name}_blank")
        for rows in ((Int32(0), first), (last, args.total)):
            blank_span(*(start + Int64(x) * row_bytes for x in rows), thread, threads, row_bytes)
