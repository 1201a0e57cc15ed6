"""Which FP8 calls run on the fp8 op's kernels, each of which is made for one kind of scale.

Those have large tiles only. The scaled op's kernels take every other call.
"""

from collections.abc import Mapping

from ...core.formats import FP8_BLOCKS, FP8_BLOCKS_GROUPED, FP8_FAST, FP8_LINES, SCALED, Form
from ...core.problem import SCALE_BLOCK, GemmProblem
from ...core.rounding import ceil_div
from ...dispatch.dispatcher import Dispatcher
from ..tensors import Layout
from .call import Request, Scales
from .scales import scales_of

LEAST_GROUP_ROWS = 256
DENSE_SPAN, GROUPED_SPAN = (256, 256), (128, 512)
"""The rows and columns of a cluster's tiles."""
LEAST_CLUSTERS = 54
"""Nearly a wave of them."""
LEAST_FILL = 0.85
"""The share of those tiles that must lie inside the result."""


def takes(form: Form, scales: Scales) -> bool:
    """Whether the form's kernels can apply these scales."""
    if scales.types not in form.type_pairs:
        return False
    if form is FP8_FAST:
        return not scales.by_blocks
    if form is FP8_LINES:
        return scales.up is None and not (scales.b.shift and scales.b.row)
    return form.op == SCALED.op or all(x.shift or not x.row for x in scales.weights)


def special_form(scales: Scales, grouped: bool, use_fast_accum: bool) -> Form | None:
    """The form of the fp8 op that is made for such a call, if there is one."""
    forms = [FP8_FAST] if use_fast_accum and not grouped else []
    if scales.by_blocks:
        forms = [FP8_BLOCKS_GROUPED] if grouped else [FP8_BLOCKS, FP8_LINES]
    return next((x for x in forms if takes(x, scales)), None)


def is_large(problem: GemmProblem) -> bool:
    """Whether it fills the card with the fp8 op's tiles."""
    m, n, grouped = problem.m, problem.n, problem.variant.operands.grouped
    if grouped and m < LEAST_GROUP_ROWS * problem.batch:
        return False
    height, width = GROUPED_SPAN if grouped else DENSE_SPAN
    tiles = ceil_div(m, height) * ceil_div(n, width)
    clusters = tiles * (1 if grouped else problem.batch)
    return clusters >= LEAST_CLUSTERS and m * n >= LEAST_FILL * tiles * height * width


def splits_on_blocks(columns: int) -> bool:
    """Whether the two halves of a gated weight each have whole blocks of scales."""
    return columns % (2 * SCALE_BLOCK) == 0


def gated_form(layouts: Mapping[str, Layout], use_fast_accum: bool, invariant: bool) -> Form | None:
    """The form that fuses a gated activation, if one suits a call on `B` and `B_up`.

    Inside `batch_invariant()` the rows have no say.
    """
    offsets = layouts.get("cu_seqlens_m")
    form = special_form(scales_of(SCALED, layouts, {}), offsets is not None, use_fast_accum)
    if form is None or invariant:
        return form
    (m, k), n = layouts["A"].shape, 2 * layouts["B"].shape[-1]
    groups = 1 if offsets is None else offsets.shape[0] - 1
    return form if is_large(GemmProblem(m, n, k, groups, form=form.name)) else None


def by_size(problem: GemmProblem) -> GemmProblem:
    """What a problem with scales by blocks becomes, unless a config or a pin keeps it."""
    if problem.feature != "blocks" or not is_large(problem):
        return problem
    return in_form(problem, FP8_BLOCKS_GROUPED if problem.variant.varlen else FP8_BLOCKS)


def in_form(problem: GemmProblem, form: Form) -> GemmProblem:
    return problem._replace(form=form.name, feature=None)


def best_problem(
    dispatcher: Dispatcher | None, problem: GemmProblem, scales: Scales, request: Request
) -> GemmProblem:
    """A call of the scaled op, on the fp8 op if that suits it.

    Scales by blocks give the same bits on both ops. Fast accumulation does not, so inside
    `batch_invariant()` the size has no say in it.
    """
    form = special_form(scales, problem.variant.operands.grouped, request.use_fast_accum)
    if form is None or problem.variant.is_special_fp8:
        return problem
    special = in_form(problem, form)
    if dispatcher and not dispatcher.baked(special.variant):
        return problem
    if dispatcher and request.config:
        own, other = (dispatcher.find(x.variant, request.config) for x in (problem, special))
        return special if other and not own else problem
    if form is FP8_FAST:
        return special if request.invariant or is_large(problem) else problem
    if not is_large(problem) or (dispatcher and dispatcher.choose(problem).is_pinned):
        return problem
    return special
