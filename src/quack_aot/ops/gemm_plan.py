"""Planning a GEMM: choose its kernel, and list the launches around it.

    clear    zero the counters, if a split or the dynamic scheduler has any
    repack   copy operands that are not aligned, or that a fused kernel wants in another layout
    gemm     see `gemm_launch`
    reduce   sum the parts of a SEPARATE split; alone, it is the GEMM of K = 0

Nothing here touches a GPU, so `explain` runs it for any card.
"""

import itertools
from typing import Any, NamedTuple

from ..core.config import SplitKMode
from ..core.cost import cluster_parts
from ..core.dispatch import Choice, Dispatcher
from ..core.problem import EPILOGUES, GemmProblem, Group
from ..runtime.plan import Launch, ceil_div, inverse
from .gemm_call import SCRATCH, Call, Matrix, Request
from .gemm_launch import Split, count_tiles, gemv_launch, tiled_launch
from .gemm_operands import MAX_BLOCKS, Operand, Scratch, layout_of, orient, readings, repack
from .gemm_outputs import has_plain_store, output_values, raw_values, with_activation

MAX_SPLIT_SCRATCH_BYTES = 256 * 2**20
"""K is cut into fewer parts than were asked for, rather than take more than this."""
DRIFT_WAVES, DRIFT_DEPTH = 64, 2048
"""Over this many waves of this K, blocks on the static schedule drift apart and stop sharing
operands in the L2. The dynamic one keeps them together."""


class GemmPlan(NamedTuple):
    problem: GemmProblem
    choice: Choice | None
    launches: list[Launch]
    scratch_bytes: int = 0
    parts: int = 1


def plan_gemm(dispatcher: Dispatcher, call: Call, request: Request) -> GemmPlan:
    m, n, k, batch = call[:4]
    operands, output = orient_all(dispatcher, call, request), output_values(call)
    problem = problem_of(call, operands, output)
    if not (m and n and batch):
        return GemmPlan(problem, None, [])
    if not k:
        return GemmPlan(problem, None, [reduce_launch(dispatcher, call, output, 0, 0)])

    choice = dispatcher.choose(problem, request.config, request.split_k, request.invariant)
    if call.fused and call.fused.activation not in choice.kernel.facts["activations"]:
        shipped = dispatcher.last_layer  # the activation is newer than a user's pack
        choice = shipped.choose(problem, request.config, request.split_k, request.invariant)
    if request.invariant and not choice.config.sums_in_order:
        raise ValueError(f"config {choice.config} splits K, which batch_invariant() forbids")
    gpu, kernels, scratch, launches = dispatcher.gpu, dispatcher.pack.kernels, Scratch(), []
    split = plan_split(dispatcher, choice, call, request, scratch)
    if split.cleared_bytes:
        units = split.cleared_bytes // 16
        blocks = ceil_div(units, kernels["clear"].threads)
        launches.append(Launch("clear", blocks, 1, {"start": SCRATCH, "units": units}))
    padded = k % choice.kernel.facts.get("k_multiple", 1) != 0
    if padded or not all([x.addressable for x in operands]):
        operands, copies = repack(kernels["repack"], operands, batch, padded, scratch)
        launches += copies

    if choice.config.family == "gemv":
        launches.append(gemv_launch(gpu, choice, call, operands, output))
    elif split.part_batches:
        parts = Matrix(split.partials, m * part_pitch_bytes(n), part_pitch_bytes(n), 4, fp32=True)
        launches.append(tiled_launch(gpu, choice, call, operands, raw_values(call, parts), split))
        launches.append(reduce_launch(dispatcher, call, output, split.partials, split.groups))
    else:
        output = with_activation(output, call, choice.kernel)
        launches.append(tiled_launch(gpu, choice, call, operands, output, split))
    if max(split.tiles * split.parts, *[x.blocks for x in launches]) > MAX_BLOCKS:
        raise ValueError(f"{batch} GEMMs of {m} x {n} x {k} need over {MAX_BLOCKS} blocks")
    return GemmPlan(problem, choice, launches, scratch.size_bytes, split.parts)


def problem_of(call: Call, operands: list[Operand], output: dict[str, Any]) -> GemmProblem:
    kind = layout_of(*operands[:2]), has_plain_store(call, output)
    return GemmProblem(*call[:5], *kind, call.fused and call.fused.epilogue)


def orient_all(dispatcher: Dispatcher | None, call: Call, request: Request) -> list[Operand]:
    """A and B, then the up weight if B is a gate's."""
    m, n, k = call[:3]
    if call.fused:
        weights = [x for x in (call.b, call.fused.b_up) if x.address]
        k_major = EPILOGUES[call.fused.epilogue] == "nt"
        rows = n // len(weights)
        return [orient(call.a, m, k, True), *(orient(x, rows, k, k_major) for x in weights)]
    a, b = orient(call.a, m, k), orient(call.b, n, k)
    if request.config is not None and dispatcher and 1 in (m, n, k):
        for pair in itertools.product(readings(call.a, a), readings(call.b, b)):
            if dispatcher.find(Group(call.dtype, layout_of(*pair)), request.config):
                return list(pair)
    return [a, b]


def plan_split(
    dispatcher: Dispatcher, choice: Choice, call: Call, request: Request, scratch: Scratch
) -> Split:
    """Cut K as the config asks, within its length and the scratch's bound. Takes scratch first."""
    config, mode = choice.config, request.split_k_mode
    if config.family == "gemv" and config.split_k > 1:
        raise ValueError(f"split_k is {config.split_k}, but a gemv config cannot split K")
    persistent = config.is_persistent
    multicast = config.cluster_m * config.cluster_n
    tiles = count_tiles(config, call)
    drifts = not request.config and tiles * multicast >= DRIFT_WAVES * dispatcher.gpu.sms
    asked = request.dynamic_scheduler or config.is_dynamic_persistent
    dynamic = persistent and (asked or (drifts and call.k >= DRIFT_DEPTH))
    if config.split_k == 1 and not dynamic:
        return Split(tiles, 0, 1, 1, 0, False, 0)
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

    steals = dynamic and config.family == "tmem"
    ticket = scratch.take(4) if dynamic and not steals else 0
    if groups == 1:
        return Split(tiles, 0, cluster_k, 1, ticket, steals, scratch.size_bytes)
    counters = 0 if separate else scratch.take(4 * warps)
    cleared_bytes = scratch.size_bytes
    partials = scratch.take(copy_bytes * (1 if atomic else groups))
    cleared_bytes = scratch.size_bytes if atomic else cleared_bytes
    summing = partials, counters, atomic, call.batch if separate else 0
    return Split(tiles, cut, cluster_k, groups, ticket, steals, cleared_bytes, *summing)


def part_pitch_bytes(n: int) -> int:
    return 16 * ceil_div(n, 4)


def reduce_launch(
    dispatcher: Dispatcher, call: Call, output: dict[str, Any], partials: int, parts: int
) -> Launch:
    name = f"reduce_{call.fused.epilogue}_{call.dtype}" if call.fused else f"reduce_{call.dtype}"
    kernel, row_units = dispatcher.pack.kernels[name], ceil_div(call.n, 4)
    units = call.batch * call.m * row_units
    if units > MAX_BLOCKS:
        raise ValueError(f"K is 0, and the result has over {4 * MAX_BLOCKS} elements")
    values = {"partials": partials, "parts": parts, "units": units, "row_units": row_units}
    values.update(with_activation(output, call, kernel))
    values.update(per_row_units=inverse(row_units), per_m=inverse(call.m))
    return Launch(kernel.name, ceil_div(units, kernel.threads), 1, values)
