"""The launches of the kernels that take tiles."""

import math
from typing import Any

from ...core.activations import GATED
from ...core.quantize import BLOCK, SCALINGS, TILE_BLOCKS_PER_SM, TILE_BYTES, TILE_WORK_BYTES
from ...core.rounding import ceil_div
from ...core.rows import UNIT
from ..launch import SCRATCH, Launch, float_bits
from .call import QuantizeCall, Strided, Target, TileOptions, are_wide, grid_values
from .rows import plan_by_row

BY_ROW = {"x", "out_rows", "out_rows_scale"}
"""The tensors of a call that the kernel on whole rows can take."""


def plan_tiles(call: QuantizeCall, options: TileOptions) -> None:
    x, block = call["x"], SCALINGS[options.scaling]
    is_plain = not options.activation and "index" not in call.tensors
    is_by_row = is_plain and options.scaling == "row" and set(call.tensors) == BY_ROW
    if is_by_row and not x.is_column_major and plan_by_row(call):
        return
    names = [f"{name}_{form}" for name in ("out", "postact") for form in ("rows", "transposed")]
    targets = {name: call.target(name) for name in names}
    if is_plain and x.is_column_major:  # its transpose is read by vectors
        x = x.transposed()
        targets |= {"out_rows": targets["out_transposed"], "out_transposed": targets["out_rows"]}
    if block.columns is None:
        targets = {name: with_maxima(call, y) for name, y in targets.items()}

    up, one_scale, is_backward = Strided(), block.rows != 1, "grad" in call.tensors
    postact_one_scale = SCALINGS[options.scaling_of("postact")].rows != 1
    width = x.columns // 2 if options.activation else x.columns
    if options.activation and options.interleaved:
        up = x.moved(UNIT * x.col)._replace(columns=x.columns - UNIT)
    elif options.activation:
        x = x._replace(columns=width)
        up = x.moved(width * x.col)
    written = [call["out_values"], call["postact_values"], *(y.data for y in targets.values())]
    rows = call["index"].columns if "index" in call.tensors else x.rows
    is_wide = are_wide(x, up, call["grad"])
    first_wave = TILE_BLOCKS_PER_SM * call.dispatcher.gpu.sms
    values = grid_values(x.entries, rows, width) | {
        "index": call["index"].address,
        "index_row": call["index"].col,
        "source_rows": x.rows,
        "outputs": 1 + is_backward + any(name.startswith("postact") for name in call.tensors),
        "activation": list(GATED).index(options.activation) if options.activation else -1,
        "limit": float_bits(options.limit or math.inf),
        "interleaved": bool(options.activation) and options.interleaved,
        "one_scale": 0b11 * one_scale | 0b100 * postact_one_scale,
        "prefetch_blocks": first_wave if is_plain and is_wide else 0,
        "measures": False,
        "is_measured": False,
        "wide_inputs": is_wide,
        "wide_outputs": x.element_bytes == 2 and width % UNIT == 0 and are_wide(*written),
    }
    values |= x.values("x") | up.values("up") | call["grad"].values("grad")
    values |= call["postact_values"].values("postact_values")
    for name in names[2:]:
        values |= targets[name].values(name, postact_one_scale)
    out = call["out_values"], targets["out_rows"], targets["out_transposed"]
    values |= out_values(*out, width, is_backward, one_scale)

    inputs = 2 + is_backward if options.activation else x.element_bytes // 2
    smem_bytes, passes = TILE_WORK_BYTES + inputs * TILE_BYTES, [values]
    if units := call.scratch_bytes // 16:
        blocks = ceil_div(units, call.dispatcher.pack.kernels["clear"].threads)
        call.launches.append(Launch("clear", blocks, 1, {"start": SCRATCH, "units": units}))
        passes = [values | {"measures": True}, values | {"is_measured": True}]
    for own in passes:
        call.launch("tiles", x.type, values["tiles"], own, smem_bytes)


def with_maxima(call: QuantizeCall, target: Target) -> Target:
    entries, rows, start = target.scale.entries, target.scale.rows, SCRATCH + call.scratch_bytes
    call.scratch_bytes += 16 * ceil_div(entries * rows, 4)
    maxima = Strided(start, batch=4 * rows * (entries > 1), row=4 * (rows > 1))
    return target._replace(maxima=maxima)


def out_values(
    plain: Strided, rows: Target, transposed: Target, width: int, has_halves: bool, one_scale: bool
) -> dict[str, Any]:
    """Those of `out`, and the addresses of its second half, which is up's gradient."""
    start, blocks = width * has_halves, width * has_halves // BLOCK
    scale_rows = blocks if one_scale else start
    halves = {
        "values": plain.moved(start * plain.col),
        "rows": rows.data.moved(start * rows.data.col),
        "rows_scale": rows.scale.moved(blocks * rows.scale.col),
        "rows_maxima": rows.maxima,
        "transposed": transposed.data.moved(start * transposed.data.row),
        "transposed_scale": transposed.scale.moved(scale_rows * transposed.scale.row),
        "transposed_maxima": transposed.maxima.moved(start * transposed.maxima.row),
    }
    values = plain.values("out_values") | rows.values("out_rows", one_scale)
    values |= transposed.values("out_transposed", one_scale)
    values |= {"out_values_columns": width} | ({"out_rows_columns": width} if has_halves else {})
    for form in "values", "rows", "transposed":
        values[f"out_{form}_wide"] &= halves[form].is_wide
    return values | {f"half_{name}": x.address for name, x in halves.items()}


def plan_dequantize(call: QuantizeCall, options: Any) -> None:
    data, scale, out = call["data"], call["scale"], call["out"]
    if data.is_column_major and out.is_column_major:
        data, scale, out = data.transposed(), scale.transposed(), out.transposed()
    coarse = BLOCK.bit_length() - 1
    col_shift = 0 if scale.columns == data.columns else coarse
    values = grid_values(data.entries, data.rows, data.columns) | {
        "e5m2": data.type == "e5m2",
        "row_shift": 0 if scale.rows == data.rows else coarse,
        "col_shift": col_shift,
        "by_units": data.is_wide and out.is_wide and data.columns % UNIT == 0 and col_shift > 0,
    }
    values |= data.values("data") | scale.values("scale") | out.values("out")
    call.launch("inverse", out.type, values["tiles"] if out.address else 0, values)
