"""out[e, n, order[e, j]] = out[e, n, j], in place, on 16-bit elements.

A block takes two rows, and scatters them into shared memory with a word for each column. After its
one barrier, it copies them back. An entry of `order` that is out of range moves nothing.
"""

import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64

from quack_aot.core.rows import UNIT

from ...spaces.permute import PermuteArgs
from ...spaces.unpack import THREADS, StackArgs
from ..common import ptx
from ..common.flow import loop
from ..common.target import start_next, wait_for_previous


@cute.kernel
def kernel(args: PermuteArgs, g: Constexpr) -> None:
    permute(args)


def permute(args: PermuteArgs) -> None:
    expert, pair = ptx.divide(cute.arch.block_idx()[0], args.pairs, args.per_pairs)
    stack, staged = StackArgs.of(args, "out"), ptx.shared_base()
    first = stack.address + Int64(expert) * stack.expert + Int64(2 * pair) * stack.row
    rows = (first, True), (first + stack.row, 2 * pair + 1 < args.rows)
    order = args.order + Int64(expert) * args.order_expert
    columns = UNIT * cute.arch.thread_idx()[0], args.k, UNIT * THREADS
    wait_for_previous()
    start_next()

    for column in loop(*columns):
        upper, lower = (
            ptx.load("ld.global.b32", ptx.offset(row, column, 2), Int32, 4, exists)
            for row, exists in rows
        )
        places = unit_of_words("ld.global.b32", ptx.offset(order, column, 4))
        words = (y for x in map(transposed, upper, lower) for y in x)
        for place, word in zip(places, words, strict=True):
            ptx.store("st.shared.b32", staged + 4 * place, [word], (place >= 0) & (place < args.k))
    cute.arch.sync_threads()
    for column in loop(*columns):
        found = unit_of_words("ld.shared.b32", staged + 4 * column)
        by_row = zip(*map(transposed, found[::2], found[1::2]), strict=True)
        for (row, exists), own in zip(rows, by_row, strict=True):
            ptx.store("st.global.b32", ptx.offset(row, column, 2), own, exists)


def unit_of_words(opcode: str, address: Int32 | Int64) -> list[Int32]:
    return [
        x for start in range(0, 4 * UNIT, 16) for x in ptx.load(opcode, address + start, Int32, 4)
    ]


def transposed(a: Int32, b: Int32) -> list[Int32]:
    """Their low halves, and their high halves."""
    texts = (f"prmt.b32 $0, $1, $2, {selector};" for selector in ("0x5410", "0x7632"))
    return [ptx.asm(text, a, b, out=[Int32], pure=True)[0] for text in texts]
