"""Planning a GEMM: choose its kernel, and list the launches around it.

    widen    convert FP8's scales, unless they are fp32
    clear    zero the counters, if a split or the dynamic scheduler has any
    repack   copy operands that are not aligned (but see `skew.py`), or are in another layout
    gemm     see `kernel_launch.py`
    reduce   sum the parts of a SEPARATE split; alone, it is the GEMM of K = 0
    finish   add up each row's partial sums, if the epilogue has a reduction

`direct.py` and `reorient.py` have the calls that go another way.
Nothing here touches a GPU, so `explain` runs it for any card.
"""

import itertools
from typing import NamedTuple

from ...core.formats import GATHER, GATHER_TRANSPOSED, SCALED
from ...core.problem import GemmProblem, Variant
from ...core.rounding import ceil_div
from ...core.skew import SKEWING_FAMILIES
from ...core.tracing import maximum, opaque
from ...dispatch.dispatcher import Choice, Dispatcher
from ..launch import MAX_BLOCKS, SCRATCH, Launch
from .call import BlockScale, GemmCall, Matrix, Request
from .direct import direct_tile, plan_direct
from .epilogue import (
    Values,
    epilogue_values,
    has_plain_store,
    plan_reductions,
    reduce_launch,
    storing_sums,
    sums_pitch_bytes,
    with_activation,
)
from .fp8 import best_problem
from .gather import as_copied, in_best_form, variant_of
from .kernel_launch import gemv_launch, tiled_launch
from .operands import Operand, Scratch, layout_of, orient, readings, repack
from .reorient import plain_products, spares_copy, with_bias_as_c
from .scales import widened
from .skew import count_classes, in_classes
from .split import plan_split

ZERO_ROWS = 256
"""Of what stands for an empty operand: the tallest box, as a shorter one leaves stale rows."""
REPACK_KERNELS = {1: "repack_bytes", 2: "repack"}
"""By the bytes of an element."""


class GemmPlan(NamedTuple):
    problem: GemmProblem
    choice: Choice | None
    launches: list[Launch]
    scratch_bytes: int = 0
    parts: int = 1


def plan_gemm(
    dispatcher: Dispatcher, call: GemmCall, request: Request, scratch: Scratch | None = None
) -> GemmPlan:
    scratch, kernels = scratch or Scratch(), dispatcher.pack.kernels
    call = with_bias_as_c(in_best_form(dispatcher, call, request), request)
    if has_epilogue_after(call) or (call.is_fused and spares_copy(call, request)):
        return plan_epilogue_after(dispatcher, call, request)
    operands, values = orient_all(dispatcher, call, request), stored_values(call)
    if tile := direct_tile(call, request, operands[0], operands[1]):
        launches, parts = plan_direct(dispatcher, call, tile, scratch)
        problem = problem_of(call, operands, values)
        return GemmPlan(problem, None, launches, scratch.size_bytes, parts)
    if (classes := count_classes(dispatcher, call, request, operands[0], operands[1])) > 1:
        operands[1] = orient(call.b, call.n, call.k, False)
    problem = problem_of(call, operands, values)
    if call.scales:
        problem = best_problem(dispatcher, problem, call.scales, request)
        call = call._replace(form=problem.variant.operands)
    partials, finishes = plan_reductions(kernels, call, values, scratch)
    values |= partials
    if not (call.m and call.n and (call.batch or call.varlen == "m")):
        return GemmPlan(problem, None, finishes)
    if not call.k and call.varlen != "m":
        values = epilogue_values(call) | partials
        launches = [reduce_launch(kernels, call, values, 0, 0), *finishes]
        return GemmPlan(problem, None, launches, scratch.size_bytes)

    choice = choose(dispatcher, problem, call, request)
    if classes > 1 and choice.config.family in SKEWING_FAMILIES:
        call, operands[0] = in_classes(call, operands[0], classes)
        values = epilogue_values(call)
    if call.form is GATHER_TRANSPOSED and "transposes" not in choice.kernel.metadata:
        values = epilogue_values(call)
    conversions: list[Launch] = []
    if call.scales:
        scales, conversions = widened(kernels, call.scales, scratch)
        call = call._replace(scales=scales)
    launches, parts = plan_product(dispatcher, choice, call, request, operands, values, scratch)
    return GemmPlan(problem, choice, conversions + launches + finishes, scratch.size_bytes, parts)


def plan_product(
    dispatcher: Dispatcher,
    choice: Choice,
    call: GemmCall,
    request: Request,
    operands: list[Operand],
    values: Values,
    scratch: Scratch,
) -> tuple[list[Launch], int]:
    """The launches from `clear` to `reduce`, and the number of parts of K."""
    gpu, kernels, launches, start = dispatcher.gpu, dispatcher.pack.kernels, [], scratch.size_bytes
    k, padded = call.k, call.k % choice.kernel.metadata.get("k_multiple", 1) != 0
    if call.groups:
        call, operands = without_empties(call, operands, scratch)
    if (per_word := call.form.a.per_word) > 1:
        call = call._replace(k=ceil_div(call.k, per_word))
    split = plan_split(gpu, choice, call, request, scratch)
    if units := (split.cleared_bytes - start) // 16:
        blocks = ceil_div(units, kernels["clear"].threads)
        launches.append(Launch("clear", blocks, 1, {"start": SCRATCH + start, "units": units}))
    if padded or not all([x.addressable for x in operands]):
        repacker = kernels[REPACK_KERNELS[operands[0].element_bytes]]
        operands, copies = repack(repacker, operands, call.batch, padded, scratch)
        launches += copies
    if call.scales:
        operands = [x.in_words() for x in operands]

    if choice.config.family == "gemv":
        launches.append(gemv_launch(gpu, choice, call, operands, values))
    elif split.part_batches:
        pitch = sums_pitch_bytes(call)
        raw = storing_sums(call, Matrix(split.partials, call.m * pitch, pitch, 4, fp32=True))
        launches.append(tiled_launch(gpu, choice, call, operands, epilogue_values(raw), split))
        launches.append(reduce_launch(kernels, call, values, split.partials, split.clusters))
    else:
        values = with_activation(values, call, choice.kernel)
        launches.append(tiled_launch(gpu, choice, call, operands, values, split))
    if maximum(split.tiles * split.parts, *[x.blocks for x in launches]) > MAX_BLOCKS:
        sizes = f"{call.batch} GEMMs of {call.m} x {call.n} x {k}"
        raise ValueError(f"{sizes} need over {MAX_BLOCKS} blocks")
    return launches, split.parts


def choose(
    dispatcher: Dispatcher, problem: GemmProblem, call: GemmCall, request: Request
) -> Choice:
    if call.groups and (parts := request.split_k or getattr(request.config, "split_k", 1)) > 1:
        raise ValueError(f"split_k is {parts}, but K is not split with groups or A_idx")
    if not (problem.k and problem.batch):
        problem = problem._replace(k=problem.k or 1, batch=problem.batch or 1)
    options = request.config, request.split_k, request.invariant
    choice = dispatcher.choose(problem, *options)
    if call.epilogue.activations and len(dispatcher.layers) > 1:
        # An activation that is newer than a user's pack is left to the shipped one. That holds for
        # the whole variant, or only one of two counterparts might leave the user's pack.
        if request.config:
            has_it = call.activation in choice.kernel.metadata["activations"]
        else:
            has_it = dispatcher.all_have(problem.variant, call.activation)
        choice = choice if has_it else opaque(dispatcher.last_layer.choose, problem, *options)
    if request.invariant and not choice.config.sums_in_order:
        raise ValueError(f"config {choice.config} splits K, which batch_invariant() forbids")
    return choice


def without_empties(
    call: GemmCall, operands: list[Operand], scratch: Scratch
) -> tuple[GemmCall, list[Operand]]:
    """No tensor map is empty, but groups still have a bias to add: zeros stand in."""
    is_empty = [not (x.inner and x.outer and call.batch) for x in operands]
    if not any(is_empty):
        return call, operands
    zeros, size = scratch.take(16 * ZERO_ROWS), operands[0].element_bytes
    blank = Operand(
        address=zeros,
        k_major=True,
        inner=16 // size,
        outer=ZERO_ROWS,
        step_bytes=size,
        pitch_bytes=16,
        batch_bytes=0,
        addressable=True,
        element_bytes=size,
    )
    pairs = zip(operands, is_empty, strict=True)
    operands = [blank._replace(k_major=x.k_major) if empty else x for x, empty in pairs]
    if not call.k:
        assert call.groups is not None
        zero, own = BlockScale(zeros), call.scales
        scales = own and own._replace(a=zero, b=zero, up=own.up and zero)
        call = call._replace(k=1, groups=call.groups._replace(source_rows=0), scales=scales)
    return call, operands


def stored_values(call: GemmCall) -> Values:
    """The epilogue's parameters, for a result that is stored in the call's form."""
    return epilogue_values(call.transposed() if call.form is GATHER_TRANSPOSED else call)


def has_epilogue_after(call: GemmCall) -> bool:
    """No kernel for groups along K is fused, and some epilogues have no dense ones."""
    return call.is_fused and not variant_of(call).has_kernels


def plan_epilogue_after(dispatcher: Dispatcher, call: GemmCall, request: Request) -> GemmPlan:
    """A plain GEMM's sums go to scratch, and `reduce` ends them."""
    scratch, launches = Scratch(), []
    sums = scratch.take(call.batch * call.m * sums_pitch_bytes(call))
    for plain in plain_products(call, sums):
        plan = plan_gemm(dispatcher, plain, request, scratch)
        launches += plan.launches
    kernels, values = dispatcher.pack.kernels, epilogue_values(call)
    partials, finishes = plan_reductions(kernels, call, values, scratch)
    if launches:
        launches.append(reduce_launch(kernels, call, values | partials, sums, 1))
    return plan._replace(launches=launches + finishes, scratch_bytes=scratch.size_bytes)


def problems_without_gpu(call: GemmCall, request: Request) -> list[GemmProblem]:
    """The problem that a call on the CPU would be on a GPU, unless no tuned kernel would run."""
    call = with_bias_as_c(in_best_form(None, call, request), request)
    if call.is_fused and spares_copy(call, request):
        call = plain_products(call, SCRATCH)[-1]
    operands = orient_all(None, call, request)
    if direct_tile(call, request, operands[0], operands[1]):
        return []
    problem = problem_of(call, operands, stored_values(call))
    return [best_problem(None, problem, call.scales, request) if call.scales else problem]


def problem_of(call: GemmCall, operands: list[Operand], values: Values) -> GemmProblem:
    feature = None
    if call.scales and call.scales.by_blocks and call.form.op == SCALED.op:
        feature = "blocks"
    elif call.groups and call.groups.gather.address and call.form.op != GATHER.op:
        feature = "gather"
    return GemmProblem(
        m=call.m,
        n=call.n,
        k=call.k,
        batch=call.batch,
        dtype=call.dtype,
        layout=layout_of(operands[0], operands[1]),
        plain_store=has_plain_store(call, values),
        epilogue=None if has_epilogue_after(call) else call.epilogue.name,
        form=call.form.name,
        feature=feature,
    )


def orient_all(dispatcher: Dispatcher | None, call: GemmCall, request: Request) -> list[Operand]:
    """A and B, then the up weight if B is a gate's."""
    operands = oriented(dispatcher, call, request)
    if call.form.op == GATHER.op:
        operands[0] = as_copied(operands[0])
    return operands


def oriented(dispatcher: Dispatcher | None, call: GemmCall, request: Request) -> list[Operand]:
    m, n, k = call.m, call.n, call.k
    if call.scales:
        a_bytes, b_bytes = call.form.a.bits // 8, call.form.b.bits // 8
        weights = (orient(x, n // len(call.weights), k, True, b_bytes) for x in call.weights)
        return [orient(call.a, m, k, True, a_bytes), *weights]
    if call.groups and call.varlen == "k":
        return [orient(call.a, m, call.groups.source_rows, False), orient(call.b, n, k, False)]
    m = call.groups.source_rows if call.groups else m
    if call.is_fused:
        rows, k_major = n // len(call.weights), call.fused_layout == "nt"
        return [orient(call.a, m, k, True), *(orient(x, rows, k, k_major) for x in call.weights)]
    a, b = orient(call.a, m, k, True if call.groups else None), orient(call.b, n, k)
    if request.config is not None and dispatcher and 1 in (m, n, k):
        firsts = [a] if call.groups else readings(call.a, a)
        for pair in itertools.product(firsts, readings(call.b, b)):
            variant = Variant(call.dtype, layout_of(*pair), form=call.form.name)
            if dispatcher.find(variant, request.config):
                return list(pair)
    return [a, b]
