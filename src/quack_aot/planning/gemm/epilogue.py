"""An epilogue's parameters, and the launches that end it. See `generator/spaces/gemm_args.py`."""

import functools
import math
from collections.abc import Mapping
from typing import Any

from ...core.epilogue import RUN_COLUMNS, Epilogue, Kind
from ...core.problem import BY_HALF, BY_ROW
from ...core.rounding import ceil_div
from ...core.tracing import maximum, minimum, opaque
from ...packs.pack import Kernel
from ..launch import MAX_BLOCKS, Launch, fast_divisor, float_bits
from .call import ABSENT, GemmCall, Indices, Matrix
from .groups import index_values
from .operands import MAX_TMA_STRIDE, Scratch

Values = dict[str, Any]
ONE = float_bits(1.0)
NO_ACTIVATION = -1
PARTIALS_PER_LANE = 8
FUSED_TENSORS = ("out", "c", "bias", "post")
"""Every fused kernel has parameters for these, whether or not its epilogue uses them."""
NO_ADDENDS: Values = {
    **dict.fromkeys(("c", "c_row", "c_col", "c_batch", "c_fp32"), 0),
    **dict.fromkeys(("bias", "bias_col", "bias_batch", "bias_fp32"), 0),
    **{"alpha": ONE, "alpha_at": 0, "beta": ONE, "beta_at": 0},
}
"""The parameters of a call with no C, no bias and no scalars."""


def is_wide(x: Matrix, n: int) -> bool:
    """Whether its rows are contiguous, and whole, aligned 16-byte units."""
    size, strides = 4 if x.fp32 else 2, x.row | x.batch
    whole_units = (size * n | strides) % 16 == 0
    return x.aligned and x.col == size and whole_units and strides < MAX_TMA_STRIDE


def epilogue_values(call: GemmCall) -> Values:
    """All but the activation's number, which is each kernel's own, and a reduction's scratch."""
    out, c, bias = call.tensor("out"), call.tensor("c"), call.tensor("bias")
    values = NO_ADDENDS | {
        "m": call.m,
        "n": call.n,
        "out": out.address,
        "out_row": out.row,
        "out_col": out.col,
        "out_batch": out.batch,
        "out_fp32": out.fp32,
        "out_wide": is_wide(out, call.n) and (not c.address or is_wide(c, call.n)),
    }
    if c is not ABSENT:
        values.update(c=c.address, c_row=c.row, c_col=c.col, c_batch=c.batch, c_fp32=c.fp32)
    if bias is not ABSENT:
        values.update(
            bias=bias.address, bias_col=bias.col, bias_batch=bias.batch, bias_fp32=bias.fp32
        )
    if call.is_fused:
        values |= fused_values(call)
    for param, scalar in call.scalars.items():
        values[param] = 0 if scalar.on_device else scalar.slot
        values[f"{param}_at"] = scalar.slot if scalar.on_device else 0
    if not c.address:
        values.update(beta=0, beta_at=0)
    return values


def fused_values(call: GemmCall) -> Values:
    values = {"limit": float_bits(call.limit), "activation": NO_ACTIVATION}
    widths = {x.param: x.width for x in call.epilogue.slots}
    packed = takes_fast_path(call)
    for param in FUSED_TENSORS:
        x, cols = call.tensor(param), opaque(int, call.n * widths.get(param, 1))
        if param in call.halves:
            col, pair, reach = x.col * (cols // 2), x.col, BY_HALF * is_wide(x, cols // 2)
        else:
            # A thread's columns must all be in range, or none.
            col, pair, reach = x.col, 2 * x.col, BY_ROW * (is_wide(x, cols) and call.n % 4 == 0)
        wide = reach == BY_ROW or (reach == BY_HALF and param == "out")
        packed = packed and (not x.address or (wide and not x.fp32 and x.row < 2**31))
        fields = {"row": x.row, "col": col, "pair": pair, "batch": x.batch, "fp32": x.fp32}
        values |= {param: x.address, f"{param}_wide": reach}
        values |= {f"{param}_{field}": value for field, value in fields.items()}
    for given in call.epilogue.inputs:
        param, x = given.param, call.tensor(given.param)
        if given.kind is Kind.COLUMN_VECTOR:
            values |= {param: x.address, f"{param}_row": x.row, f"{param}_batch": x.batch}
        elif given.kind is Kind.SCALAR:
            values |= {param: float_bits(given.absent or 0.0), f"{param}_at": 0}
    for reduced in call.epilogue.reductions:
        values |= {f"{reduced.param}_partials": 0, f"{reduced.param}_pitch": 0}
    return values | {"packed": packed}


def takes_fast_path(call: GemmCall) -> bool:
    """Whether the call has every tile that a kernel's fast path needs, and no other input."""
    epilogue, present = call.epilogue, call.tensors
    return all(x.param in present for x in epilogue.required_tiles) and all(
        x.fast or x.param not in present for x in epilogue.inputs
    )


def with_activation(values: Values, call: GemmCall, kernel: Kernel) -> Values:
    if not call.epilogue.activations:
        return values
    return values | {"activation": kernel.metadata["activations"].index(call.activation)}


def has_plain_store(call: GemmCall, values: Values) -> bool:
    """Whether the call reads no tile, and writes one, which is 16-bit and aligned."""
    tiles = [x for x in call.tensors if x in tile_params(call.epilogue)]
    return (
        len(tiles) == 1 and values[f"{tiles[0]}_wide"] == BY_ROW and not values[f"{tiles[0]}_fp32"]
    )


@functools.cache
def tile_params(epilogue: Epilogue) -> frozenset[str]:
    return frozenset(x.param for x in epilogue.slots if x.kind is Kind.TILE)


def storing_sums(call: GemmCall, sums: Matrix) -> GemmCall:
    """The same product, which only stores its sums. A later launch runs the epilogue."""
    param = call.epilogue.slot(call.epilogue.sums_output).param
    return call._replace(tensors={param: sums}, scalars={}, halves=())


def sums_pitch_bytes(call: GemmCall) -> int:
    """From one row of stored sums to the next."""
    unit = RUN_COLUMNS if call.epilogue.reductions else 4
    return 4 * unit * ceil_div(call.n, unit)


def reduce_launch(
    kernels: Mapping[str, Kernel], call: GemmCall, values: Values, partials: int, parts: int
) -> Launch:
    """It adds up stored sums and runs the epilogue. With no parts, it is the GEMM of K = 0."""
    kernel = kernels["_".join(filter(None, ("reduce", call.epilogue.name, call.dtype)))]
    row_units = sums_pitch_bytes(call) // 16
    units = call.batch * call.m * row_units
    if units > MAX_BLOCKS:
        raise ValueError(f"K is 0, and the result has over {4 * MAX_BLOCKS} elements")
    own = {"partials": partials, "parts": parts, "units": units, "row_units": row_units}
    own.update(with_activation(values, call, kernel))
    own.update(per_row_units=fast_divisor(row_units), per_m=fast_divisor(call.m))
    return Launch(kernel.name, ceil_div(units, kernel.threads), 1, own)


def plan_reductions(
    kernels: Mapping[str, Kernel], call: GemmCall, values: Values, scratch: Scratch
) -> tuple[Values, list[Launch]]:
    """Where the epilogue leaves each row's partial sums, and the launches that add those up."""
    if not call.epilogue.reductions:
        return {}, []
    rows = call.m * (1 if call.varlen == "m" else call.batch)
    pitch, places, launches = ceil_div(call.n, RUN_COLUMNS), Values(), []
    for reduced in (x for x in call.epilogue.reductions if rows and x.param in call.tensors):
        if rows > MAX_BLOCKS:
            raise ValueError(f"{reduced.name} has {rows} elements; the limit is {MAX_BLOCKS}")
        partials = scratch.take(4 * rows * pitch)
        places |= {f"{reduced.param}_partials": partials, f"{reduced.param}_pitch": pitch}
        own = {
            "partials": partials,
            "out": call.tensor(reduced.param).address,
            "rows": rows,
            "pitch": pitch,
        }
        if reduced.finish is None:
            launches.append(sum_launch(kernels["finish_sum"], call, reduced.param, own))
            continue
        kernel = kernels[f"finish_{call.epilogue.name}_{reduced.param}"]
        own["per_n"] = opaque(float_bits, 1 / call.n if call.n else math.inf)
        blocks = ceil_div(rows, kernel.metadata["rows_per_block"])
        launches.append(Launch(kernel.name, blocks, 1, values | own))
    return places, launches


def sum_launch(kernel: Kernel, call: GemmCall, param: str, values: Values) -> Launch:
    """The order of a row's sum depends only on N."""
    groups = call.groups if call.varlen == "m" else None
    lanes = minimum(32, ceil_div(values["pitch"], PARTIALS_PER_LANE))
    lanes_log2 = maximum(0, lanes - 1).bit_length()
    own = {
        **index_values("offsets", groups.offsets if groups else Indices()),
        "group_count": call.batch if groups else 1,
        "total": values["rows"],
        "lanes_log2": lanes_log2,
        "blank": bool(groups and param in groups.blank_row_bytes),
    }
    blocks = ceil_div(values["rows"], kernel.threads >> lanes_log2)
    return Launch(kernel.name, blocks, 1, values | own)
