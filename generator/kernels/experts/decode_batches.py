"""How each block of the decode kernels orders a few choices by expert, in its shared memory.

A choice's key is its expert and then its own number, and its row is the count of smaller keys. So
the rows are those that `order_by_expert` gives. Each expert's rows are cut into batches.
"""

from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from quack_aot.core.decode import BATCH_ROWS, MAX_CHOICES

from ...spaces.decode import ProductArgs
from ..common import ptx
from ..common.flow import Registers, least, loop, select, when

KEYS, FIRST_KEYS, CHOICES, EXPERTS, SPANS, COUNT, SCALES = range(7)
"""The arrays of words that fill `TABLE_BYTES`."""
NO_KEY = 2**31 - 1


def table(array: int, index: Any) -> Int32:
    return ptx.shared_base() + 4 * (array * MAX_CHOICES + index)


def read(array: int, index: Any, kind: Any = Int32) -> Any:
    return ptx.load("ld.shared.b32", table(array, index), kind)[0]


def write(array: int, index: Any, value: Any, present: Any = True) -> None:
    ptx.store("st.shared.b32", table(array, index), [value], present)


class Batch(NamedTuple):
    expert: Int32
    first_row: Int32
    rows: Int32

    def choice(self, row: Int32) -> Int32:
        """That of one of its own rows, from 0."""
        return read(CHOICES, self.first_row + row)


def batch_at(number: Int32) -> Batch:
    span = read(SPANS, number)
    return Batch(read(EXPERTS, number), span & 0xFFFF, span >> 16)


def own_element(args: ProductArgs, base: Int64, token_stride: Int64, choice_stride: Int64) -> Int64:
    """The address of this thread's choice in a tensor of (tokens, top_k)."""
    token, place = ptx.divide(cute.arch.thread_idx()[0], args.top_k, args.per_top_k)
    return base + Int64(token) * token_stride + Int64(place) * choice_stride


def order_choices(args: ProductArgs) -> tuple[Int32, Boolean]:
    """The number of batches, and whether this thread's choice has a row. It has three barriers."""
    thread = cute.arch.thread_idx()[0]
    present = thread < args.choices
    address = own_element(args, args.index, args.index_token, args.index_choice)
    (expert,) = ptx.load("ld.global.b32", address, Int32, when=present)
    (high,) = ptx.load("ld.global.b32", address + 4, Int32, when=present & (args.index_int64 != 0))
    has_row = present & (high == 0) & (expert >= 0) & (expert < args.experts)
    least_key = select(has_row, expert, 0) * MAX_CHOICES
    key = select(has_row, least_key + thread, NO_KEY)
    write(KEYS, thread, key)
    cute.arch.sync_threads()

    start, row, end = count_below(args, KEYS, least_key, key, least_key + MAX_CHOICES)
    is_first = has_row & ((row - start) & BATCH_ROWS - 1 == 0)
    write(CHOICES, row, thread, has_row)
    write(FIRST_KEYS, thread, select(is_first, key, NO_KEY))
    cute.arch.sync_threads()

    number, batches = count_below(args, FIRST_KEYS, key, Int32(NO_KEY))
    with when(is_first):
        write(EXPERTS, number, expert)
        write(SPANS, number, row | least(end - row, BATCH_ROWS) << 16)
    write(COUNT, 0, batches, thread == 0)
    cute.arch.sync_threads()
    return read(COUNT, 0), has_row


def count_below(args: ProductArgs, array: int, *bounds: Int32) -> list[Int32]:
    """How many of an array's keys are under each bound. A thread with no choice counts none."""
    counts = Registers(*(0 for _ in bounds), kind=Int32)
    for first in loop(0, select(cute.arch.thread_idx()[0] < args.choices, args.choices, 0), 4):
        keys = ptx.load("ld.shared.b32", table(array, first), Int32, 4)
        counts.add(*(sum(select(key < bound, Int32(1), 0) for key in keys) for bound in bounds))
    return counts.get()
