"""The launch of a GEMM kernel itself. `generator/spaces/gemm_args.py` defines each parameter."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...core.config import GemmConfig
from ...core.gpu import Gpu
from ...core.rounding import ceil_div
from ...core.tracing import maximum, minimum, opaque
from ...dispatch.dispatcher import Choice
from ...packs.pack import Kernel
from ..launch import UNUSED_MAP, Launch, fast_divisor, tensor_map
from .call import GemmCall
from .groups import gathers, group_values
from .operands import Operand
from .scales import scale_values
from .split import LARGE_OUT_BYTES, Split

PREFETCH_BYTES = 6 * 2**20
"""What memory delivers between the end of one kernel and the first load of the next."""
MAX_PREFETCH_STEPS = 16
LEAD_BYTES, LEAD_US, LEAD_SHARE = 7.0 * 2**20, 2.1, 1 / 6
"""See `lead_bytes`."""
SHORT_K, SMALL_B_BYTES = 256, 8 * 2**20
"""See `goes_by_rows`."""


class Grid(NamedTuple):
    """How a launch's blocks share out its tiles."""

    blocks: int
    cluster: int
    running: int
    """The blocks that are resident at once."""
    values: Mapping[str, Any]


def tiled_launch(
    gpu: Gpu,
    choice: Choice,
    call: GemmCall,
    operands: list[Operand],
    epilogue: dict[str, Any],
    split: Split,
) -> Launch:
    """Of any family but `gemv`."""
    kernel, config, cuts_m = choice.kernel, choice.config, call.varlen == "m"
    m, n = (call.n, call.m) if config.swap_ab else (call.m, call.n)
    rows = ceil_div(m, config.tile_m * config.cluster_m)
    cols = ceil_div(n, config.tile_n * config.cluster_n)
    grid = plan_grid(gpu, choice, split, rows, cols, ceil_div(call.k, config.tile_k), cuts_m)

    a, b = operands[1::-1] if config.swap_ab else operands[:2]
    sources = by_map if "a_box" in kernel.metadata else by_pointer
    loads, a_rows, b_rows = sources(choice, call, a, b, operands[2:])
    if call.groups:
        loads |= group_values(kernel, call, a, b, loads)
    if call.scales:
        loads |= scale_values(call, config.swap_ab)
    loaded_rows = (
        config.tile_m * ("gather_box" in kernel.metadata) if gathers(kernel, call) else a_rows
    )
    values: dict[str, Any] = {
        **epilogue,
        **loads,
        **grid.values,
        **streaming(config, rows, cols, grid.running, a_rows, b_rows, lead_bytes(gpu, call)),
    }
    values["stage_bytes"] = 2 * config.tile_k * (loaded_rows + (b_rows >> config.pair))
    values["skew_pitch"], values["skew_k"] = operands[0].skew
    if config.is_persistent:
        values |= store_values(kernel, call, epilogue, 1 if cuts_m else call.batch)
    return Launch(kernel.name, grid.blocks, grid.cluster, values)


def plan_grid(
    gpu: Gpu, choice: Choice, split: Split, rows: int, cols: int, steps: int, cuts_m: bool
) -> Grid:
    """For so many rows and columns of clusters' tiles, and k-tiles."""
    kernel, config, parts = choice.kernel, choice.config, split.parts
    cluster = config.cluster_m * config.cluster_n * split.cluster_k
    resident = opaque(resident_clusters, gpu, kernel, cluster)
    work = split.tiles + split.cut_tiles * (split.clusters - 1)
    along_m, group, grouped, swept = opaque(tile_order, config, rows, cols, steps, resident, cuts_m)
    running = minimum(work, resident) * cluster
    values = {
        "grouped": grouped,
        "swept": swept,
        "per_tiles": fast_divisor(split.tiles),
        "per_entry": fast_divisor(rows * cols),
        "per_band": fast_divisor(group * swept),
        "per_group": fast_divisor(group),
        "per_last_group": fast_divisor((grouped - 1) % group + 1),
        "raster_group": group,
        "along_m": along_m,
        "tiles": split.tiles,
        "steps": steps,
        "parts": parts,
        "part_steps": steps // parts,
        "longer_parts": steps % parts,
        "cluster_k": split.cluster_k,
        "groups": split.clusters,
        "partials": split.partials,
        "counters": split.counters,
        "atomic": split.atomic,
        "part_batches": split.part_batches,
    }
    if not config.is_persistent:
        return Grid(work * cluster, cluster, running, values)

    values.update(whole_tiles=split.tiles - split.cut_tiles, work=work)
    values.update(ticket=split.ticket, steals=split.steals, extra_steps=1, helpers=0)
    if split.long_steps:
        short = steps - (parts - 1) * split.long_steps
        values.update(
            part_steps=short, longer_parts=parts - 1, extra_steps=split.long_steps - short
        )
        values["helpers"] = resident - (parts - 1) * split.cut_tiles
    return Grid(work * cluster if split.steals else running, cluster, running, values)


def resident_clusters(gpu: Gpu, kernel: Kernel, cluster: int) -> int:
    return gpu.resident(gpu.occupancy(kernel.blocks_per_sm, kernel.smem_bytes), cluster)


def store_values(
    kernel: Kernel, call: GemmCall, epilogue: dict[str, Any], batch: int
) -> dict[str, Any]:
    """The maps by which a persistent kernel stores its results."""
    values = {"d": UNUSED_MAP, "d_edge": UNUSED_MAP}
    if box := kernel.metadata.get("store_box"):
        values |= gated_store_values(epilogue, batch, box)
    if epilogue["out_wide"] and not (epilogue["out_fp32"] or call.is_fused):
        sizes = epilogue["n"], epilogue["m"], batch
        pitch = epilogue["out_row"] or 2 * epilogue["n"]
        target = epilogue["out"], sizes, (pitch, epilogue["out_batch"] or pitch)
        values["d"] = tensor_map(*target, kernel.metadata["d_box"], 128)
        if all(box := kernel.metadata["d_edge_box"]):
            values["d_edge"] = tensor_map(*target, box, kernel.metadata["d_edge_swizzle"])
    return values


def gated_store_values(values: dict[str, Any], batch: int, box: tuple[int, int]) -> dict[str, Any]:
    """For a gated kernel that can store by TMA: whether this launch does, and its maps."""
    m, n = values["m"], values["n"]
    by_tma = bool(values["packed"]) and not values["bias"]
    maps = dict.fromkeys(("preact", "postact"), UNUSED_MAP)
    for name, param, columns in (("preact", "out", n), ("postact", "post", n // 2)):
        if by_tma and values[param]:
            pitch = values[f"{param}_row"] or 2 * columns
            strides = pitch, values[f"{param}_batch"] or pitch
            maps[name] = tensor_map(values[param], (columns, m, batch), strides, box, 128)
    return maps | {"by_tma": by_tma}


def by_map(
    choice: Choice, call: GemmCall, a: Operand, b: Operand, ups: list[Operand]
) -> tuple[dict[str, Any], int, int]:
    """The parameters of a kernel that loads by TMA, and each operand's rows in a tile."""
    config, metadata = choice.config, choice.kernel.metadata
    a_map, a_rows = operand_map(a, call.batch, metadata["a_box"], config.tile_m)
    b_map, b_rows = operand_map(b, call.batch, metadata["b_box"], config.tile_n)
    values = {"a": a_map, "b": b_map, "up": UNUSED_MAP, "up_batched": False}
    values["a_batched"], values["b_batched"] = a.batch_bytes > 0, b.batch_bytes > 0
    for up in ups:
        box = metadata["a_box" if config.swap_ab else "b_box"]
        values.update(up=operand_map(up, call.batch, box, 0)[0], up_batched=up.batch_bytes > 0)
    return values, a_rows, b_rows


def by_pointer(
    choice: Choice, call: GemmCall, a: Operand, b: Operand, ups: list[Operand]
) -> tuple[dict[str, Any], int, int]:
    """As `by_map`, for `cp.async`."""
    values = {"k": call.k, "up": 0, "up_row": 0, "up_batch": 0}
    for name, x in zip(("a", "b", "up"), (a, b, *ups), strict=False):
        values |= {name: x.address, f"{name}_row": x.pitch_bytes, f"{name}_batch": x.batch_bytes}
    a_rows, b_rows = (x.outer if x.k_major else x.inner for x in (a, b))
    values.update(a_rows=a_rows, b_rows=b_rows)
    return values, minimum(a_rows, choice.config.tile_m), minimum(b_rows, choice.config.tile_n)


def operand_map(x: Operand, batch: int, box: list[int], tile_rows: int) -> tuple[bytes, int]:
    """An operand's tensor map, and the rows of it that arrive in a stage."""
    width, height = box
    if x.k_major and x.outer < height == tile_rows:
        # Boxes that lie mostly out of bounds are slow. The rows left stale reach no output.
        height = tile_rows = x.outer
    sizes = x.inner, x.outer, batch if x.batch_bytes else 1
    strides = x.pitch_bytes, x.batch_bytes or x.pitch_bytes
    return tensor_map(x.address, sizes, strides, (width, height), 2 * width), tile_rows


def tile_order(
    config: GemmConfig, rows: int, cols: int, steps: int, resident: int, cuts_m: bool
) -> tuple[int, int, int, int]:
    """The parameters `along_m`, `raster_group`, `grouped` and `swept`."""
    if not cuts_m and goes_by_rows(config, rows, cols, steps):
        along_m, group = (True, rows) if config.swap_ab else (False, cols)
    else:
        along_m, group = raster(config, rows, cols, resident, cuts_m)
    return (1, group, rows, cols) if along_m else (0, group, cols, rows)


def raster(
    config: GemmConfig, rows: int, cols: int, resident: int, in_groups: bool = False
) -> tuple[bool, int]:
    """Whether bands of tiles run along the MMA's M, and their width in clusters.

    A wave reads least when it covers a square. Bands cut the shorter side, evenly; or M, where
    groups do. But neighbouring clusters should share the operand that multicast does not, which is
    worth up to 20% where the L2 sets the pace. So the side that clusters lie along counts more.
    """
    height, width = config.tile_m * config.cluster_m, config.tile_n * config.cluster_n
    along_m = rows * height * config.cluster_m**3 <= cols * width * config.cluster_n**3
    if config.raster_order:
        along_m = (config.raster_order == "m") != config.swap_ab
    along_m |= in_groups
    length, extent = (rows, height) if along_m else (cols, width)
    if config.raster_group:
        return along_m, min(length, config.raster_group)
    bands = max(1, round(length * extent / math.sqrt(resident * height * width)))
    return along_m, ceil_div(length, bands)


def goes_by_rows(config: GemmConfig, rows: int, cols: int, steps: int) -> bool:
    """Whether tiles should cover the output row after row, which memory writes fastest.

    With a short K that gains up to 14%, if the output outgrows the L2 and all of B stays there.
    """
    if config.raster_order or config.raster_group or (k := steps * (config.tile_k or 0)) > SHORT_K:
        return False
    (height, width), (down, across) = config.span, (cols, rows) if config.swap_ab else (rows, cols)
    m, n = down * height, across * width
    return 2 * k * n <= SMALL_B_BYTES and 2 * m * n >= LARGE_OUT_BYTES


def lead_bytes(gpu: Gpu, call: GemmCall) -> float:
    """What is left to load when the next kernel starts.

    Sooner, its prefetch would compete. Later, its blocks would be placed as the first of these
    leave, and so unevenly, launch after launch. Faster memory needs more, unless the call is short.
    """
    operand_bytes = 2 * call.batch * call.k * (call.m + call.n)
    delivered_bytes = 1000 * LEAD_US * gpu.memory_gbps
    return maximum(LEAD_BYTES, minimum(delivered_bytes, LEAD_SHARE * operand_bytes))


def streaming(
    config: GemmConfig, rows: int, cols: int, blocks: int, a_rows: int, b_rows: int, lead: float
) -> dict[str, int]:
    """How to overlap the launch with the kernels before and after.

    Loads have no L2 policy: to evict first what is read once costs up to 3%.
    """
    step_bytes = 2 * (config.tile_k or 1) * blocks * (a_rows / cols + b_rows / rows)
    return {
        "prefetch_steps": minimum(round(PREFETCH_BYTES / step_bytes), MAX_PREFETCH_STEPS),
        "lead_steps": round(lead / step_bytes),
        "a_readers": cols,
        "b_readers": rows,
    }


def gemv_launch(
    gpu: Gpu, choice: Choice, call: GemmCall, operands: list[Operand], epilogue: dict[str, Any]
) -> Launch:
    config, (a, b) = choice.config, operands
    rows, cols = ceil_div(call.n, config.tile_m), ceil_div(call.m, config.tile_n)
    blocks = rows * cols * call.batch
    running = minimum(blocks, gpu.sms * choice.kernel.blocks_per_sm)
    values = {
        "a": b.address,
        "a_row": b.pitch_bytes,
        "a_batch": b.batch_bytes,
        "b": a.address,
        "b_row": a.pitch_bytes,
        "b_batch": a.batch_bytes,
        "k": ceil_div(call.k, 8) * 8,
        "row_blocks": rows,
        "token_blocks": cols,
        "per_row_blocks": fast_divisor(rows),
        "per_token_blocks": fast_divisor(cols),
        **epilogue,
        **streaming(config, rows, cols, running, config.tile_m, 1, lead_bytes(gpu, call)),
    }
    return Launch(choice.kernel.name, blocks, 1, values)
