"""`fused.finish` for the common case, `args.packed`, in half the instructions and with no wait.

Few warps run an epilogue, so its time is its count of instructions, and any load that it waits
for. The caller therefore fetches one block's inputs while it finishes the block before.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from quack_aot.core.problem import BY_HALF

from . import fused, ptx
from .output import Place


class Rows(NamedTuple):
    """Where a thread's block is. Its rows are `spacing` apart."""

    first: Place
    left: Int32
    """From `first` to the last row; none, if the block is out of range."""


def addresses(args: Any, name: str, at: Place, spacing: int, column_bytes: int, count: int) -> list:
    """Of a block's rows, in a tensor that has `column_bytes` for each column of the sums."""
    base, batch, row = (getattr(args, name + x) for x in ("", "_batch", "_row"))
    first = ptx.offset(base + Int64(at.batch) * batch, at.col, column_bytes)
    return [ptx.offset(first, at.row + spacing * i, row) for i in range(count)]


def make_inputs(epilogue: str, height: int) -> cute.Tensor:
    """Registers for a block's pre-activation; or forward, for its bias, which is one row."""
    shape = (2 * fused.inputs(epilogue), height) if fused.is_backward(epilogue) else (2, 1)
    return cute.make_rmem_tensor(shape, Int32)


def fetch(epilogue: str, args: Any, rows: Rows, spacing: int, words: cute.Tensor) -> None:
    """Nothing waits for these loads until `widened`."""
    (width, height), backward = words.shape, fused.is_backward(epilogue)
    name, opcode = ("c", "ld.global.cs.b32") if backward else ("bias", "ld.global.b32")
    for i, address in enumerate(addresses(args, name, rows.first, spacing, width, height)):
        wanted = rows.left > spacing * i if backward else (rows.left > 0) & (args.bias != 0)
        for j, value in enumerate(ptx.load(opcode, address, Int32, width, wanted)):
            words[j, i] = value


def widened(dtype: str, words: cute.Tensor) -> cute.Tensor:
    values = cute.make_rmem_tensor((2 * words.shape[0], words.shape[1]), Float32)
    for i in range(cute.size(words)):
        values[2 * i], values[2 * i + 1] = ptx.unpack(dtype, words[i])
    return values


def write(
    dtype: str,
    args: Any,
    name: str,
    rows: Rows,
    spacing: int,
    values: cute.Tensor,
    columns: Sequence[int] = (),
) -> None:
    """All of the block's columns; or the even or the odd ones, to their half of the tensor."""
    order, height = list(columns or range(values.shape[0])), values.shape[1]
    for i, address in enumerate(
        addresses(args, name, rows.first, spacing, len(order) // 2, height)
    ):
        pairs = zip(order[::2], order[1::2], strict=True)
        words = [ptx.pack(dtype, values[low, i], values[high, i]) for low, high in pairs]
        address = address + args.out_col if order[0] else address
        ptx.store("st.global.cs.b32", address, words, when=rows.left > spacing * i)


@cute.jit
def finish(
    dtype: Constexpr,
    epilogue: Constexpr,
    args: Any,
    alpha: Float32,
    inputs: cute.Tensor,
    sums: cute.Tensor,
    rows: Any,
    spacing: Constexpr,
) -> None:
    post = sums
    if cutlass.const_expr(fused.is_backward(epilogue)):
        fused.activate_chosen(epilogue, args, inputs, post)
        if cutlass.const_expr(epilogue == "dact"):
            write(dtype, args, "out", rows, spacing, inputs)
        elif args.out_wide == BY_HALF:
            write(dtype, args, "out", rows, spacing, inputs, (0, 2, 4, 6))
            write(dtype, args, "out", rows, spacing, inputs, (1, 3, 5, 7))
        else:
            write(dtype, args, "out", rows, spacing, inputs)
    else:
        for i in cutlass.range_constexpr(cute.size(sums)):
            sums[i] = alpha * sums[i] + inputs[i % 4]
        if args.out != 0:
            write(dtype, args, "out", rows, spacing, sums)
        if cutlass.const_expr(epilogue == "gated"):
            post = fused.zeros(2, sums.shape[1])
        fused.activate_chosen(epilogue, args, sums, post)
    write(dtype, args, "post", rows, spacing, post)
