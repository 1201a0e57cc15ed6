"""Planning a GEMM: choose its kernel, and list the launches around it.

    clear    zero the counters, if a split or the dynamic scheduler has any
    repack   copy operands that TMA cannot address
    gemm     see `gemm_launch`
    reduce   sum the parts of a SEPARATE split; alone, it is the GEMM of K = 0

Nothing here touches a GPU, so `explain` runs it for any card.
"""

import itertools
from typing import Any, NamedTuple

from ..core.config import SplitKMode
from ..core.cost import cluster_parts
from ..core.dispatch import Choice, Dispatcher
from ..core.problem import GemmProblem
from ..runtime.plan import ONE, Launch
from .gemm_call import ALPHA, BETA, SCRATCH, Call, Matrix, Request
from .gemm_launch import Operand, Split, ceil_div, count_tiles, gemv_launch, inverse, tiled_launch

MAX_SPLIT_SCRATCH_BYTES = 256 * 2**20
"""K is cut into fewer parts than were asked for, rather than take more than this."""
MAX_TMA_STRIDE = 2**40
MAX_BLOCKS = 2**31 - 2**12


class GemmPlan(NamedTuple):
    problem: GemmProblem
    choice: Choice | None
    launches: list[Launch]
    scratch_bytes: int = 0
    parts: int = 1


class Scratch:
    """Hands out pieces of the one allocation that a call makes."""

    def __init__(self) -> None:
        self.size_bytes = 0

    def take(self, size_bytes: int) -> int:
        address = SCRATCH + self.size_bytes
        self.size_bytes += ceil_div(size_bytes, 256) * 256
        return address


def plan_gemm(dispatcher: Dispatcher, call: Call, request: Request) -> GemmPlan:
    m, n, k, batch = call[:4]
    a, b = orient(call.a, m, k), orient(call.b, n, k)
    if request.config is not None and 1 in (m, n, k):
        pairs = itertools.product(readings(call.a, a), readings(call.b, b))
        baked = (x for x in pairs if dispatcher.find(call.dtype, layout_of(*x), request.config))
        a, b = next(baked, (a, b))
    output, layout = output_values(call), layout_of(a, b)
    plain_store = output["out_wide"] and not (call.out.fp32 or call.c.address)
    problem = GemmProblem(m, n, k, batch, call.dtype, layout, plain_store)
    if not (m and n and batch):
        return GemmPlan(problem, None, [])
    if not k:
        return GemmPlan(problem, None, [reduce_launch(dispatcher, call, output, 0, 0)])

    choice = dispatcher.choose(problem, request.config, request.split_k)
    scratch, launches = Scratch(), []
    split = plan_split(dispatcher, choice, call, request, scratch)
    if split.cleared_bytes:
        units = split.cleared_bytes // 16
        blocks = ceil_div(units, dispatcher.pack.kernels["clear"].threads)
        launches.append(Launch("clear", blocks, 1, {"start": SCRATCH, "units": units}))
    padded = k % choice.kernel.facts.get("k_multiple", 1) != 0
    if padded or not (a.addressable and b.addressable):
        a, b, launch = repack(dispatcher, a, b, batch, padded, scratch)
        launches.append(launch)

    if choice.config.family == "gemv":
        launches.append(gemv_launch(dispatcher.gpu, choice, call, a, b, output))
    elif split.part_batches:
        parts = Matrix(split.partials, m * part_pitch_bytes(n), part_pitch_bytes(n), 4, fp32=True)
        raw = output_values(Call(*call[:7], parts)) | {"alpha": ONE}
        launches.append(tiled_launch(dispatcher.gpu, choice, call, a, b, parts, raw, split))
        launches.append(reduce_launch(dispatcher, call, output, split.partials, split.groups))
    else:
        launches.append(tiled_launch(dispatcher.gpu, choice, call, a, b, call.out, output, split))
    if max(split.tiles * split.parts, *[x.blocks for x in launches]) > MAX_BLOCKS:
        raise ValueError(f"{batch} GEMMs of {m} x {n} x {k} need over {MAX_BLOCKS} blocks")
    return GemmPlan(problem, choice, launches, scratch.size_bytes, split.parts)


def orient(x: Matrix, rows: int, k: int) -> Operand:
    """An operand with its contiguous dimension innermost, K first where both would do."""
    aligned = x.aligned and x.batch % 16 == 0 and x.batch < MAX_TMA_STRIDE
    orders = (True, k, rows, x.col, x.row), (False, rows, k, x.row, x.col)
    for k_major, inner, outer, step, pitch in orders if aligned else ():
        stride = pitch if outer > 1 else ceil_div(inner, 8) * 16
        if (step == 2 or inner == 1) and stride % 16 == 0 and 2 * inner <= stride < MAX_TMA_STRIDE:
            return Operand(x.address, k_major, inner, outer, 2, stride, x.batch, True)
    # It will be repacked, reading along the smaller stride.
    k_major, inner, outer, step, pitch = orders[0 < x.row < x.col]
    return Operand(x.address, k_major, inner, outer, step, pitch, x.batch, False)


def layout_of(a: Operand, b: Operand) -> str:
    return ("n" if a.k_major else "t") + ("t" if b.k_major else "n")


def readings(x: Matrix, first: Operand) -> list[Operand]:
    """A single row or column has both orders, though one of them may need repacking."""
    if 1 not in (first.inner, first.outer):
        return [first]
    step, pitch = (x.row, x.col) if first.k_major else (x.col, x.row)
    sizes = first.outer, first.inner
    return [first, Operand(x.address, not first.k_major, *sizes, step, pitch, x.batch, False)]


def is_wide(x: Matrix, n: int) -> bool:
    """Whether its rows are contiguous, and whole, aligned 16-byte units."""
    size, strides = 4 if x.fp32 else 2, x.row | x.batch
    whole_units = (size * n | strides) % 16 == 0
    return x.aligned and x.col == size and whole_units and strides < MAX_TMA_STRIDE


def output_values(call: Call) -> dict[str, Any]:
    """The parameters in `signatures.OUTPUT`."""
    out, c, bias = call.out, call.c, call.bias
    return {
        "m": call.m,
        "n": call.n,
        "out": out.address,
        "out_row": out.row,
        "out_col": out.col,
        "out_batch": out.batch,
        "out_fp32": out.fp32,
        "out_wide": is_wide(out, call.n) and (not c.address or is_wide(c, call.n)),
        "c": c.address,
        "c_row": c.row,
        "c_col": c.col,
        "c_batch": c.batch,
        "c_fp32": c.fp32,
        "bias": bias.address,
        "bias_col": bias.col,
        "bias_batch": bias.batch,
        "bias_fp32": bias.fp32,
        "alpha": 0 if call.alpha_on_device else ALPHA,
        "alpha_at": ALPHA if call.alpha_on_device else 0,
        "beta": BETA if c.address and not call.beta_on_device else 0,
        "beta_at": BETA if c.address and call.beta_on_device else 0,
    }


def plan_split(
    dispatcher: Dispatcher, choice: Choice, call: Call, request: Request, scratch: Scratch
) -> Split:
    """Cut K as the config asks, within its length and the scratch's bound. Takes scratch first."""
    config, mode = choice.config, request.split_k_mode
    if config.family == "gemv" and config.split_k > 1:
        raise ValueError(f"split_k is {config.split_k}, but a gemv config cannot split K")
    persistent = config.family == "persistent"
    dynamic = persistent and (request.dynamic_scheduler or config.is_dynamic_persistent)
    multicast = config.cluster_m * config.cluster_n
    tiles = count_tiles(config, call)
    separate = config.separate_sum or mode == SplitKMode.SEPARATE
    atomic = not separate and mode == SplitKMode.PARALLEL
    cut = tiles
    if persistent and config.split_tail and not separate:
        cut %= dispatcher.gpu.resident(1, multicast)

    copy_bytes = 4 * cut * multicast * config.tile_m * config.tile_n
    if separate:
        copy_bytes = call.batch * call.m * part_pitch_bytes(call.n)
    parts = min(config.split_k, ceil_div(call.k, config.tile_k or 1)) if cut else 1
    cluster_k = 1 if mode == SplitKMode.SEPARATE else cluster_parts(config, parts)
    groups = parts // cluster_k
    warps = cut * multicast * cluster_k * choice.kernel.facts.get("consumer_warps", 0)
    room_bytes = MAX_SPLIT_SCRATCH_BYTES - (0 if separate else 4 * warps)
    if groups > 1 and copy_bytes * (1 if atomic else groups) > room_bytes:
        groups = max(1, room_bytes // copy_bytes)

    ticket = scratch.take(4) if dynamic else 0
    if groups == 1:
        return Split(tiles, 0, cluster_k, 1, ticket, scratch.size_bytes)
    counters = 0 if separate else scratch.take(4 * warps)
    cleared_bytes = scratch.size_bytes
    partials = scratch.take(copy_bytes * (1 if atomic else groups))
    cleared_bytes = scratch.size_bytes if atomic else cleared_bytes
    summing = partials, counters, atomic, call.batch if separate else 0
    return Split(tiles, cut, cluster_k, groups, ticket, cleared_bytes, *summing)


def repack(
    dispatcher: Dispatcher, a: Operand, b: Operand, batch: int, both: bool, scratch: Scratch
) -> tuple[Operand, Operand, Launch]:
    """Copy the operands that need it, or both, to rows that are aligned and padded with zeros."""
    kernel = dispatcher.pack.kernels["repack"]
    each, values, results, blocks = kernel.facts["thread_elements"], {}, [], []
    for name, x in (("a", a), ("b", b)):
        copied = both or not x.addressable
        unit = 64 if x.inner > 256 else 8  # long rows start on cache lines
        pitch = ceil_div(x.inner, unit) * unit
        rows = x.outer * (batch if x.batch_bytes else 1) if copied else 0
        if rows > MAX_BLOCKS:
            raise ValueError(f"an unaligned operand has {rows} rows; the limit is {MAX_BLOCKS}")
        lanes_log2 = (min(ceil_div(pitch, each), 32) - 1).bit_length()
        row_blocks = ceil_div(pitch, each << lanes_log2)
        target = scratch.take(2 * pitch * rows)
        fields = {
            "from": x.address,
            "to": target,
            "row": x.pitch_bytes,
            "col": x.step_bytes,
            "batch": x.batch_bytes,
            "rows": x.outer,
            "cols": x.inner,
            "all_rows": rows,
            "pitch": pitch,
            "lanes_log2": lanes_log2,
            "row_blocks": row_blocks,
        }
        values.update({f"{name}_{field}": value for field, value in fields.items()})
        blocks.append(ceil_div(rows, kernel.threads >> lanes_log2) * row_blocks)
        batch_bytes = 2 * pitch * x.outer if x.batch_bytes else 0
        copy = Operand(target, x.k_major, x.inner, x.outer, 2, 2 * pitch, batch_bytes, True)
        results.append(copy if copied else x)
    values["a_blocks"] = blocks[0]
    return results[0], results[1], Launch("repack", sum(blocks), 1, values)


def part_pitch_bytes(n: int) -> int:
    return 16 * ceil_div(n, 4)


def reduce_launch(
    dispatcher: Dispatcher, call: Call, output: dict[str, Any], partials: int, parts: int
) -> Launch:
    kernel, row_units = dispatcher.pack.kernels[f"reduce_{call.dtype}"], ceil_div(call.n, 4)
    units = call.batch * call.m * row_units
    if units > MAX_BLOCKS:
        raise ValueError(f"K is 0, and the result has over {4 * MAX_BLOCKS} elements")
    values = {"partials": partials, "parts": parts, "units": units, "row_units": row_units}
    values.update(output, per_row_units=inverse(row_units), per_m=inverse(call.m))
    return Launch(kernel.name, ceil_div(units, kernel.threads), 1, values)
