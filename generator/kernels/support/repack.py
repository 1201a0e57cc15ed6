"""Copy operands of any strides into rows that TMA can address, padded with zeros.

One launch serves both operands: the first `a_blocks` blocks copy A and the rest copy B.
Neighbouring threads take neighbouring pairs of elements, so the accesses coalesce at any
alignment.
"""

from typing import Any

import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64

from ..common import ptx
from ..common.target import start_next, wait_for_previous


@cute.kernel
def kernel(args: Any, constants: Constexpr) -> None:
    block = cute.arch.block_idx()[0]
    if block < args.a_blocks:
        copy(args, "a", block, *constants)
    else:
        copy(args, "b", block - args.a_blocks, *constants)


def copy(args: Any, operand: str, block: Int32, threads: int, pairs: int, size: int) -> None:
    def fields(*names: str) -> list[Any]:
        return [getattr(args, f"{operand}_{name}") for name in names]

    source, row_bytes, col_bytes, batch_bytes = fields("from", "row", "col", "batch")
    target, pitch, rows, cols, all_rows = fields("to", "pitch", "rows", "cols", "all_rows")
    shift, blocks = fields("lanes_log2", "row_blocks")
    thread, lanes = cute.arch.thread_idx()[0], 1 << shift
    row_block, col_block = ptx.divide(block, blocks)
    line = row_block * (threads >> shift) + (thread >> shift)
    batch, row = ptx.divide(line, rows)
    first = 2 * (col_block * pairs * lanes + (thread & lanes - 1))
    source += Int64(batch) * batch_bytes + Int64(row) * row_bytes + Int64(first) * col_bytes
    target += size * (Int64(line) * Int64(pitch) + Int64(first))
    # How many columns remain to read and to write, counting from `first`.
    readable, writable = (Int32(line < all_rows) * (end - first) for end in (cols, pitch))
    wait_for_previous()
    start_next()

    words, opcode = [], f"ld.global.u{8 * size}"
    for pair in range(pairs):
        ahead = 2 * pair * lanes
        start = source + Int64(ahead) * col_bytes
        low = ptx.load(opcode, start, Int32, when=ahead < readable)[0]
        high = ptx.load(opcode, start + col_bytes, Int32, when=ahead + 1 < readable)[0]
        words.append((ahead, low | high << 8 * size))
    for ahead, word in words:
        address = target + size * Int64(ahead)
        ptx.store(f"st.global.b{16 * size}", address, [word], when=ahead < writable)
