"""Planning a GEMM: choose its kernel, and list the launches around it.

    clear    zero the counters, if a split or the dynamic scheduler has any
    repack   copy operands that are not aligned (but see `gemm_skew`), or are in another layout
    gemm     see `gemm_launch`
    reduce   sum the parts of a SEPARATE split; alone, it is the GEMM of K = 0

Nothing here touches a GPU, so `explain` runs it for any card.
"""

import itertools
from typing import Any, NamedTuple

from ..core.config import SplitKMode
from ..core.cost import cluster_parts, long_part
from ..core.dispatch import Choice, Dispatcher
from ..core.problem import EPILOGUES, GemmProblem, Group
from ..core.rounding import ceil_div
from ..runtime.plan import Launch, inverse
from .gemm_call import SCRATCH, Call, Matrix, Request
from .gemm_launch import Split, count_tiles, gemv_launch, tiled_launch
from .gemm_operands import MAX_BLOCKS, Operand, Scratch, layout_of, orient, readings, repack
from .gemm_outputs import has_plain_store, output_values, raw_values, with_activation
from .gemm_skew import count_classes, in_classes
from .side_call import Scale

MAX_SPLIT_SCRATCH_BYTES = 256 * 2**20
"""K is cut into fewer parts than were asked for, rather than take more than this."""
DRIFT_WAVES, DRIFT_DEPTH = 64, 2048
"""Over this many waves of this K, blocks on the static schedule drift apart and stop sharing
operands in the L2. The dynamic one keeps them together."""
ZERO_ROWS = 256
"""Of what stands for an empty operand: the tallest box, as a shorter one leaves stale rows."""


class GemmPlan(NamedTuple):
    problem: GemmProblem
    choice: Choice | None
    launches: list[Launch]
    scratch_bytes: int = 0
    parts: int = 1


def plan_gemm(
    dispatcher: Dispatcher, call: Call, request: Request, scratch: Scratch | None = None
) -> GemmPlan:
    (m, n, k, batch), scratch = call[:4], scratch or Scratch()
    if call.fused and call.cut == "k":
        return plan_fused_after(dispatcher, call, request)
    operands, output = orient_all(dispatcher, call, request), output_values(call)
    if (classes := count_classes(dispatcher, call, request, *operands[:2])) > 1:
        operands[1] = orient(call.b, n, k, False)
    problem = problem_of(call, operands, output)
    if not (m and n and (batch or call.cut == "m")):
        return GemmPlan(problem, None, [])
    if not k and call.cut != "m":
        return GemmPlan(problem, None, [reduce_launch(dispatcher, call, output, 0, 0)])

    if call.groups and (parts := request.split_k or getattr(request.config, "split_k", 1)) > 1:
        raise ValueError(f"split_k is {parts}, but K is not split with groups or A_idx")
    priced = problem if k and batch else problem._replace(k=k or 1, batch=batch or 1)
    choice = dispatcher.choose(priced, request.config, request.split_k, request.invariant)
    if call.fused and call.fused.activation not in choice.kernel.facts["activations"]:
        shipped = dispatcher.last_layer  # the activation is newer than a user's pack
        choice = shipped.choose(priced, request.config, request.split_k, request.invariant)
    if request.invariant and not choice.config.sums_in_order:
        raise ValueError(f"config {choice.config} splits K, which batch_invariant() forbids")
    gpu, launches, start = dispatcher.gpu, [], scratch.size_bytes
    if classes > 1 and "skew_pitch:" in choice.kernel.params:
        call, operands[0] = in_classes(call, operands[0], classes)
        m, output = call.m, output_values(call)
    if call.groups:
        call, operands = without_empties(call, operands, scratch)
    if call.scales:
        call = call._replace(k=ceil_div(call.k, 2))
    split = plan_split(dispatcher, choice, call, request, scratch)
    if units := (split.cleared_bytes - start) // 16:
        blocks = ceil_div(units, dispatcher.pack.kernels["clear"].threads)
        launches.append(Launch("clear", blocks, 1, {"start": SCRATCH + start, "units": units}))
    padded = k % choice.kernel.facts.get("k_multiple", 1) != 0
    if padded or not all([x.addressable for x in operands]):
        kernel = dispatcher.pack.kernels["repack_bytes" if call.scales else "repack"]
        operands, copies = repack(kernel, operands, batch, padded, scratch)
        launches += copies
    if call.scales:
        operands = [x.in_pairs() for x in operands]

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
        raise ValueError(f"{batch} GEMMs of {problem.m} x {n} x {k} need over {MAX_BLOCKS} blocks")
    return GemmPlan(problem, choice, launches, scratch.size_bytes, split.parts)


def without_empties(call: Call, operands: list[Operand], scratch: Scratch) -> tuple[Call, Any]:
    """No tensor map is empty, but groups still have a bias to add: zeros stand in."""
    is_empty = [not (x.inner and x.outer and call.batch) for x in operands]
    if not any(is_empty):
        return call, operands
    zeros, size = scratch.take(16 * ZERO_ROWS), operands[0].element_bytes
    rows = 16 // size, ZERO_ROWS, size, 16, 0, True, size
    pairs = zip(operands, is_empty, strict=True)
    operands = [Operand(zeros, x.k_major, *rows) if empty else x for x, empty in pairs]
    if not call.k:
        assert call.groups is not None
        scales = call.scales and call.scales._replace(a=Scale(zeros), b=Scale(zeros))
        call = call._replace(k=1, groups=call.groups._replace(source_rows=0), scales=scales)
    return call, operands


def plan_fused_after(dispatcher: Dispatcher, call: Call, request: Request) -> GemmPlan:
    """No kernel that cuts K has an activation. Its sums go to scratch, and `reduce` ends them."""
    assert call.fused is not None
    weights, pitch = [x for x in (call.b, call.fused.b_up) if x.address], part_pitch_bytes(call.n)
    scratch, launches = Scratch(), []
    sums, sizes = scratch.take(call.batch * call.m * pitch), (call.m, call.n // len(weights))
    for i, weight in enumerate(weights):
        out = Matrix(sums + 4 * i, call.m * pitch, pitch, 4 * len(weights), fp32=True)
        plain = Call(*sizes, call.k, call.batch, call.dtype, call.a, weight, out, unit_alpha=True)
        plan = plan_gemm(dispatcher, plain._replace(groups=call.groups), request, scratch)
        launches += plan.launches
    if launches:
        launches.append(reduce_launch(dispatcher, call, output_values(call), sums, 1))
    return plan._replace(launches=launches, scratch_bytes=scratch.size_bytes)


def problem_of(call: Call, operands: list[Operand], output: dict[str, Any]) -> GemmProblem:
    kind = layout_of(*operands[:2]), has_plain_store(call, output)
    problem = GemmProblem(*call[:5], *kind, call.fused and call.fused.epilogue)
    if call.scales:
        variant = "blocks" if call.scales.a.k or call.scales.b.k else None
        return problem._replace(form="scaled_grouped" if call.groups else "scaled", variant=variant)
    if call.groups:
        variant = "gather" if call.groups.gather.address else None
        epilogue = problem.epilogue if call.cut == "m" else None
        return problem._replace(epilogue=epilogue, form="grouped", variant=variant)
    return problem


def orient_all(dispatcher: Dispatcher | None, call: Call, request: Request) -> list[Operand]:
    """A and B, then the up weight if B is a gate's."""
    m, n, k = call[:3]
    if call.scales:
        return [orient(call.a, m, k, True, 1), orient(call.b, n, k, True, 1)]
    if call.groups and call.cut == "k":
        return [orient(call.a, m, call.groups.source_rows, False), orient(call.b, n, k, False)]
    m = call.groups.source_rows if call.groups else m
    if call.fused:
        weights = [x for x in (call.b, call.fused.b_up) if x.address]
        k_major = EPILOGUES[call.fused.epilogue] == "nt"
        rows = n // len(weights)
        return [orient(call.a, m, k, True), *(orient(x, rows, k, k_major) for x in weights)]
    a, b = orient(call.a, m, k, True if call.groups else None), orient(call.b, n, k)
    if request.config is not None and dispatcher and 1 in (m, n, k):
        form, firsts = ("grouped", [a]) if call.groups else ("gemm", readings(call.a, a))
        for pair in itertools.product(firsts, readings(call.b, b)):
            if dispatcher.find(Group(call.dtype, layout_of(*pair), None, form), request.config):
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
    varied = call.groups is not None and tiles * multicast > dispatcher.gpu.sms
    dynamic = persistent and (asked or varied or (drifts and call.k >= DRIFT_DEPTH))
    if config.split_k == 1 and not dynamic:
        return Split(tiles, 0, 1, 1, 0, False, scratch.size_bytes)
    separate = config.separate_sum or mode == SplitKMode.SEPARATE
    atomic = not separate and mode == SplitKMode.PARALLEL
    has_tail = persistent and config.split_tail and not separate
    lanes, steps = dispatcher.gpu.resident(1, multicast), ceil_div(call.k, config.tile_k or 1)
    cut = tiles % lanes if has_tail else tiles

    copy_bytes = 4 * cut * multicast * config.tile_m * config.tile_n
    if separate:
        copy_bytes = call.batch * call.m * part_pitch_bytes(call.n)
    parts = min(config.split_k, steps) if cut else 1
    cluster_k = 1 if mode == SplitKMode.SEPARATE else cluster_parts(config, parts)
    groups = parts // cluster_k
    warps = cut * multicast * cluster_k * choice.kernel.facts.get("consumer_warps", 0)
    room_bytes = MAX_SPLIT_SCRATCH_BYTES - (0 if separate else 4 * warps)
    if groups > 1 and copy_bytes * (1 if atomic else groups) > room_bytes:
        groups = max(1, room_bytes // copy_bytes)
    uneven = has_tail and not call.scales and "helpers:" in choice.kernel.params
    long_steps = long_part(steps, groups, cut, lanes) if uneven else 0
    if long_steps * (groups - 1) >= steps:  # nothing is left for the short part
        groups, long_steps = groups - 1, 0

    steals = dynamic and config.family == "tmem" and not call.groups  # they need jobs in order
    ticket = scratch.take(4) if dynamic and not steals else 0
    if groups == 1:
        return Split(tiles, 0, cluster_k, 1, ticket, steals, scratch.size_bytes)
    counters = 0 if separate else scratch.take(4 * warps)
    cleared_bytes = scratch.size_bytes
    partials = scratch.take(copy_bytes * (1 if atomic else groups))
    cleared_bytes = scratch.size_bytes if atomic else cleared_bytes
    summing = partials, counters, atomic, call.batch if separate else 0
    return Split(tiles, cut, cluster_k, groups, ticket, steals, cleared_bytes, *summing, long_steps)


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
