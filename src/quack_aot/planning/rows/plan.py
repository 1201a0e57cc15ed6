"""From a call's tensors to its launches: the row kernel, then any that adds up its rows.

Little of a plan depends on the number of rows. So the rest is kept: a `RowSetup` for each way in
which tensors lie, and a `BlockPlan` for each config that runs one.
"""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...core.formats import HALF
from ...core.gpu import Gpu
from ...core.rounding import ceil_div
from ...core.rows import (
    FORMS,
    INPUTS,
    KINDS,
    LOOSE_LANES,
    OUTPUTS,
    UNIT,
    RowConfig,
    RowProblem,
    RowVariant,
    assumptions,
)
from ...core.tracing import fixed, maximum, minimum, opaque
from ...dispatch.dispatcher import Dispatcher
from ...dispatch.row_cost import (
    NUMBERS,
    SUM_BYTES,
    RowCandidate,
    RowLaunchShape,
    RowWork,
    count_clusters,
    shape_of,
)
from ..launch import Launch, float_bits
from ..tensors import Layout, type_name
from .extreme import columns_launch, is_short, short_launch
from .layout import Pattern, pattern_of, place_rows

POINTERS = (
    *INPUTS,
    *OUTPUTS,
    *("weight", "bias", "statistics", "d_weight", "d_bias", "target", "loss", "grad"),
)
ABSENT = dict.fromkeys((*POINTERS, "x_plane", "ignore_index", "grad_row", "weight_offset"), 0)
ABSENT |= {f"{name}_fp32": 0 for name in POINTERS}
"""The parameters of what a call lacks."""
PARTS_A_THREAD, MAX_DEPTH_LOG2 = 8, 5
LOSSES_A_BLOCK = 8192
MAX_SETUPS = 1024
PREFETCH_BYTES = 4 * 2**20
"""About what memory could deliver between the end of one kernel and the start of the next."""


class UnfitError(ValueError):
    """A forced config needs clusters that the card lacks, or rows that fit shared memory."""


class RowCall(NamedTuple):
    kind: str
    layouts: Mapping[str, Layout]
    """The tensors that are present, by the kernels' names for them."""
    values: Mapping[str, Any]
    """The address of each of those and of `partials`, and the kind's own parameters."""
    config: RowConfig | None
    invariant: bool


class RowPlan(NamedTuple):
    problem: RowProblem
    config: RowConfig | None
    """None if no tuned kernel runs."""
    launches: list[Launch]
    scratch_bytes: int


@dataclass(frozen=True, eq=False)
class RowSetup:
    """All that depends neither on the config nor on the number of rows."""

    problem: RowProblem
    """With 0 rows."""
    dtype: str
    """The kernel's, which may not be the problem's."""
    input_bytes: Mapping[str, int]
    """Of an element of each input."""
    values: dict[str, Any]


class BlockPlan(NamedTuple):
    """How a config runs a `RowSetup`, on any number of rows."""

    kernel: str
    work: RowWork
    candidate: RowCandidate
    shape: RowLaunchShape
    """For no rows."""
    values: dict[str, Any]


def plan_rows(dispatcher: Dispatcher, call: RowCall) -> RowPlan:
    gpu, (setup, problem, counts) = dispatcher.gpu, read_call(call)
    is_free = not call.config and problem.rows and problem.n
    if is_free and opaque(is_short, problem):
        return RowPlan(problem, None, [short_launch(problem, setup.values | counts)], 0)
    config = opaque(choose, dispatcher, call.config, call.invariant, setup, problem)
    kernel, work, candidate, shape, values = opaque(plan_block, gpu, setup, config)
    clusters, has_all_rows = opaque(
        count_clusters, problem.rows, work, candidate, shape.teams, shape.resident, NUMBERS
    )
    if config.fits and not (shape.fits and has_all_rows):
        raise UnfitError(f"config {config} cannot run {problem}")
    if is_free and problem.column_sums and not shape.sums_on_chip:
        return plan_sums_apart(dispatcher, call)
    # Only a forced config comes to this.
    if problem.column_sums and not shape.sums_on_chip and shape.teams > 1:
        return plan_rows(dispatcher, call._replace(config=fixed(config)._replace(lanes=0)))
    parts = clusters if problem.rows else 0
    values = values | (counts | {"row_step": clusters * shape.teams, "parts": parts})

    traits, launches = KINDS[call.kind], []
    sums_losses = "loss" in call.layouts and not call.layouts["loss"].shape and problem.rows != 1
    if problem.rows:
        cluster = shape.blocks if traits.passes > traits.outputs else 1
        own = values | {"loss": 0, "mean": 0} if sums_losses else values
        launches.append(Launch(kernel, clusters * shape.blocks, cluster, own, shape.smem_bytes))
    if sums_losses:
        launches.append(sum_losses(values, gpu.cluster_sizes))
    if problem.column_sums and problem.n:
        launches.append(sum_columns(dispatcher, setup.dtype, values))
    scratch_bytes = 4 * parts * problem.column_sums * values["sums_pitch"]
    return RowPlan(problem, config, launches, scratch_bytes)


def plan_sums_apart(dispatcher: Dispatcher, call: RowCall) -> RowPlan:
    """To read the inputs again costs less than to add each row to sums in global memory.

    The sums come first, as the result may overwrite an input.
    """
    layouts = {x: y for x, y in call.layouts.items() if x not in ("d_weight", "d_bias")}
    others = {**call.values, "d_weight": 0, "d_bias": 0}
    plan = plan_rows(dispatcher, call._replace(layouts=layouts, values=others))
    setup, problem, counts = read_call(call)
    columns = columns_launch(dispatcher.gpu, problem, setup.values | counts)
    own = columns.values
    launches = [columns, sum_columns(dispatcher, problem.variant.dtype, own), *plan.launches]
    scratch_bytes = 4 * own["parts"] * own["sums"] * own["sums_pitch"]
    return plan._replace(launches=launches, scratch_bytes=scratch_bytes)


def choose(
    dispatcher: Dispatcher,
    forced: RowConfig | None,
    invariant: bool,
    setup: RowSetup,
    problem: RowProblem,
) -> RowConfig:
    config = forced or dispatcher.choose(problem, invariant=invariant).config
    if setup.dtype != problem.variant.dtype and not forced:  # only the stored sum is fp16
        variant = problem.variant._replace(dtype=setup.dtype)
        if variant.kernel(config) not in dispatcher.pack.kernels:
            other = problem._replace(variant=variant)
            config = dispatcher.choose(other, invariant=invariant).config
    is_misaligned = problem.n % UNIT or setup.values["first_phase"] or setup.values["phase_step"]
    if is_misaligned and 0 < config.lanes < LOOSE_LANES:
        config = config._replace(lanes=LOOSE_LANES)
    return config


@functools.lru_cache(maxsize=MAX_SETUPS)
def plan_block(gpu: Gpu, setup: RowSetup, config: RowConfig) -> BlockPlan:
    problem, candidate = setup.problem, RowCandidate.of(config, gpu)
    work = RowWork.of(problem)._replace(period=1 << setup.values["period_log2"])
    shape = RowLaunchShape._make(map(int, shape_of(work, candidate, NUMBERS)))
    if not candidate.cluster_fits:
        needs = f"config {config} needs clusters of {shape.blocks}"
        raise UnfitError(f"{needs}, and the {gpu.name} has none")
    values = {
        **setup.values,
        **shared_memory_values(setup, config, shape),
        **walk_values(problem, candidate.lanes, shape),
    }
    kernel = problem.variant._replace(dtype=setup.dtype).kernel(config)
    return BlockPlan(kernel, work, candidate, shape, values)


def shared_memory_values(
    setup: RowSetup, config: RowConfig, shape: RowLaunchShape
) -> dict[str, int]:
    """Where a block keeps its units of each input, and its column sums."""
    values, slot_bytes = {}, 0
    for name in INPUTS:
        values[f"{name}_plane"] = slot_bytes
        slot_bytes += UNIT * config.threads * setup.input_bytes.get(name, 0)
    sums_at = shape.kept * slot_bytes
    sums_step = setup.problem.column_sums * SUM_BYTES * config.threads
    if config.fits:  # each slot also has its unit's column sums
        sums_at = slot_bytes
        slot_bytes = sums_step = slot_bytes + sums_step
    sums_at *= shape.sums_on_chip
    return values | {"slot_bytes": slot_bytes, "sums_at": sums_at, "sums_step": sums_step}


def walk_values(problem: RowProblem, lanes: int, shape: RowLaunchShape) -> dict[str, int]:
    """How a team's threads share out the columns of a row."""
    step = UNIT * lanes
    first_bytes = shape.teams * min(problem.n, shape.kept * step) * problem.read_bytes
    return {
        "lanes_log2": lanes.bit_length() - 1,
        "blocks_log2": shape.blocks.bit_length() - 1,
        "span": shape.units * step,
        "kept_span": shape.kept * step,
        "prefetch_clusters": min(shape.resident, PREFETCH_BYTES // max(1, first_bytes)),
        "sums_pitch": UNIT * (ceil_div(problem.n, UNIT) + 1),
        "sums": problem.column_sums,
    }


def read_call(call: RowCall) -> tuple[RowSetup, RowProblem, dict[str, int]]:
    """Its setup, its problem, and the parameters that count its rows."""
    pattern, counts = pattern_of(call.layouts)
    setup = opaque(set_up, call.kind, pattern, call.invariant, *call.values.items())
    return setup, RowProblem(counts["rows"], *setup.problem[1:]), counts


@functools.lru_cache(maxsize=MAX_SETUPS)
def set_up(kind: str, pattern: Pattern, invariant: bool, *given: tuple[str, int]) -> RowSetup:
    """`given` are the items of a `RowCall`'s values."""
    dtypes = {name: dtype for name, dtype, _ in pattern.tensors}
    values = {**ABSENT, **dict(given), **place_rows(pattern, not invariant)}
    values |= {f"{name}_fp32": 1 for name, x in dtypes.items() if type_name(x) == "fp32"}
    shifted = KINDS[kind].is_norm and any(
        misalignment for name, _, misalignment in pattern.tensors if name in ("weight", "bias")
    )
    values.update(
        ragged=int(pattern.n % UNIT > 0 or shifted), per_n=float_bits(1 / max(1, pattern.n))
    )
    problem = problem_of(kind, dtypes, values, invariant)
    input_bytes = {x: dtypes[x].itemsize for x in INPUTS if x in dtypes}
    return RowSetup(problem, half_type(dtypes.values()), input_bytes, values)


def dtype_of(layouts: Iterable[Layout]) -> str:
    return half_type(x.dtype for x in layouts)


def half_type(dtypes: Iterable[Any]) -> str:
    """The 16-bit type among them. With none, bf16's kernels run."""
    return next((name for x in dtypes if (name := type_name(x)) in HALF.types), "bf16")


def problem_of(
    kind: str, dtypes: Mapping[str, Any], values: Mapping[str, Any], invariant: bool
) -> RowProblem:
    """With 0 rows. RMSNorm's sum with a residual always counts as stored, in the residual's type.

    A call that needs a gradient stores it. As another problem, it could get other bits.
    """
    if kind == "rmsnorm" and "addend" in dtypes:
        dtypes = {**dtypes, "second": dtypes["addend"]}
    fitting = (x for x in FORMS if assumptions(kind, x).items() <= values.items())
    # Forms may round differently, and the first that fits depends on the number of rows.
    form = "general" if invariant else next(fitting)
    variant = RowVariant(kind, half_type(dtypes.values()), form)
    read, written = (
        sum(dtypes[x].itemsize for x in names if x in dtypes) for names in (INPUTS, OUTPUTS)
    )
    sums = 2 if "d_bias" in dtypes else int("d_weight" in dtypes)
    return RowProblem(0, values["n"], variant, read, written, sums)


def sum_losses(values: dict[str, Any], cluster_sizes: frozenset[int]) -> Launch:
    """One cluster, whose size is a power of two."""
    wanted = 1 << (maximum(0, values["rows"] - 1) // LOSSES_A_BLOCK).bit_length()
    blocks = max(x for x in cluster_sizes if x <= wanted and x.bit_count() == 1)
    return Launch("sum_losses", blocks, blocks, values | {"blocks_log2": blocks.bit_length() - 1})


def sum_columns(dispatcher: Dispatcher, dtype: str, values: dict[str, Any]) -> Launch:
    name = f"sum_columns_{dtype}"
    wanted_log2 = (maximum(0, values["parts"] - 1) // PARTS_A_THREAD).bit_length()
    depth_log2 = minimum(MAX_DEPTH_LOG2, wanted_log2)
    blocks = ceil_div(values["n"], dispatcher.pack.kernels[name].threads >> depth_log2)
    own = values | {"depth_log2": depth_log2, "sum_blocks": blocks}
    return Launch(name, blocks * values["sums"], 1, own)
