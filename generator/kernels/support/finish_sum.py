"""The end of a row reduction that is a plain sum: out = sum(a row's partials), in groups or not.

A few neighbouring lanes take a row. Each adds its share in order, and shuffles add the lanes. The
partials of a row in no group are not read.
"""

from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64

from ...spaces.gemm_args import FinishSumArgs
from ...spaces.support import SupportGeometry
from ..common import ptx
from ..common.flow import Registers, loop, select
from ..common.target import start_next, wait_for_previous
from ..gemm.scheduler import groups
from .finish import LOADS_IN_FLIGHT


@cute.kernel
def kernel(args: FinishSumArgs, g: Constexpr) -> None:
    ptx.keep(*args)
    run(g, args)


def run(g: SupportGeometry, args: FinishSumArgs) -> None:
    thread, lanes = cute.arch.thread_idx()[0], Int32(1) << args.lanes_log2
    rows_per_block, lane = Int32(g.threads) >> args.lanes_log2, thread & lanes - 1
    row = cute.arch.block_idx()[0] * rows_per_block + (thread >> args.lanes_log2)
    first = args.partials + 4 * Int64(row) * Int64(args.pitch)
    start_next()  # first, so that the next kernel can prefetch
    wait_for_previous()

    grouping: Any = args  # it has the fields of a GEMM's that `offset` reads
    top, end = (groups.offset(grouping, x, Boolean(True)) for x in (Int32(0), args.group_count))
    is_grouped, own = (row >= top) & (row < end), Registers(0.0)
    for start in loop(0, args.pitch, lanes * LOADS_IN_FLIGHT):
        runs = [start + lanes * i + lane for i in range(LOADS_IN_FLIGHT)]
        places = [(ptx.offset(first, x, 4), is_grouped & (x < args.pitch)) for x in runs]
        for loaded in [ptx.load("ld.global.f32", at, Float32, 1, wanted) for at, wanted in places]:
            own.add(*loaded)
    (total,) = own.get()
    for distance in (1, 2, 4, 8, 16):
        other = cute.arch.shuffle_sync_bfly(total, distance)
        total = select(lanes > distance, total + other, total)
    is_wanted = is_grouped | ((args.blank != 0) & (row < args.total))
    ptx.store("st.global.f32", ptx.offset(args.out, row, 4), [total], is_wanted & (lane == 0))
