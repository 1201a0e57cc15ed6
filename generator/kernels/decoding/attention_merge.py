"""Sums the parts of attention, in their order, where several clusters shared a head's keys.

A thread takes 4 elements of one head. There is no barrier.
"""

import cutlass.cute as cute
from cutlass import Constexpr

from quack_aot.core.attention import TERM_UNIT

from ...spaces.attention import MergeArgs, SmallGeometry
from ..common import ptx
from ..common.flow import when
from ..common.target import start_next, wait_for_previous
from .attention_terms import merged, partial_at, read_terms, write_result


@cute.kernel
def kernel(args: MergeArgs, g: Constexpr) -> None:
    ptx.keep(*args)
    wait_for_previous()
    start_next()
    merge(g, args)


def merge(g: SmallGeometry, args: MergeArgs) -> None:
    thread = cute.arch.block_idx()[0] * g.threads + cute.arch.thread_idx()[0]
    row, unit = ptx.divide(thread, args.units, args.per_units)
    with when(row < args.rows):
        terms = read_terms(
            "global", partial_at(args, row, 0), args.head_dim, TERM_UNIT * unit, args.parts
        )
        write_result(g.dtype, args, row, TERM_UNIT * unit, merged(terms))
