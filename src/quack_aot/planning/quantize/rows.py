"""The launch of the kernel that holds whole rows."""

from typing import Any

from ...core.quantize import BLOCK, SLOT_BYTES, THREADS
from ...core.rounding import ceil_div
from ...core.rows import EXCHANGE_BYTES, UNIT
from ..launch import float_bits
from ..tensors import type_name
from .call import NormOptions, QuantizeCall, Strided, Target, are_wide

THREAD_UNITS = 4
"""What a thread takes of each input, as long as a block has the threads."""


def layout_values(x: Strided, residual: Strided, weight: Strided) -> dict[str, int]:
    """How threads share a row, which depends only on its width; and their shared memory."""
    row_units = max(1, ceil_div(x.columns, UNIT))
    wanted = ceil_div(row_units, THREAD_UNITS)
    threads_log2 = (min(max(wanted, BLOCK // UNIT), THREADS) - 1).bit_length()
    units = ceil_div(row_units, 1 << threads_log2)
    sizes = [units * SLOT_BYTES * y.element_bytes // 2 for y in (x, residual, weight)]
    return {
        "threads_log2": threads_log2,
        "units": units,
        "residual_at": sizes[0],
        "weight_at": sum(sizes[:2]) if weight.type else 0,
        "smem_bytes": EXCHANGE_BYTES + sum(sizes),
    }


def plan_norm(call: QuantizeCall, options: NormOptions) -> None:
    x = call["x"]
    values = layout_values(x, call["residual"], call["weight"])
    if values["smem_bytes"] > call.dispatcher.gpu.block_smem_bytes:
        raise ValueError(f"x has rows of {x.columns} elements, which shared memory cannot hold")
    launch(call, x, call.target("out_rows"), values, options)


def plan_by_row(call: QuantizeCall) -> bool:
    """Scales by row in one pass, if the rows are evenly spaced and fit. Returns whether they do."""
    whole = call["x"], call["out_rows"], call["out_rows_scale"]
    values = layout_values(whole[0], Strided(), Strided())
    is_even = all(y.entries == 1 or y.rows == 1 or y.batch == y.rows * y.row for y in whole)
    if not is_even or values["smem_bytes"] > call.dispatcher.gpu.block_smem_bytes // 2:
        return False
    x, data, scale = (
        y._replace(rows=y.entries * y.rows, row=y.batch if y.rows == 1 else y.row) for y in whole
    )
    if x.rows >= 2**31 - THREADS:
        return False
    launch(call, x, Target(data, scale), values, NormOptions("row", None, 0.0, 0.0))
    return True


def launch(
    call: QuantizeCall, x: Strided, target: Target, values: dict[str, Any], options: NormOptions
) -> None:
    values |= x.values("x") | target.values("out_rows", one_scale=False)
    others = "residual", "weight", "total", "out_values"
    for name in others:
        values |= call[name].values(name)
    values |= {
        "statistics": call["statistics"].address,
        "statistics_row": call["statistics"].row,
        "statistics_col": call["statistics"].col,
        "rows": x.rows,
        "wide": are_wide(x, target.data, *(call[name] for name in others)),
        "by_blocks": options.scaling != "row",
        "eps": float_bits(options.eps),
        "weight_offset": float_bits(options.weight_offset),
        "per_columns": float_bits(1 / max(1, x.columns)),
    }
    dtype = type_name(options.dtype) if options.dtype else x.type
    blocks = ceil_div(x.rows, THREADS >> values["threads_log2"])
    call.launch("rows", dtype, blocks, values, values["smem_bytes"])
