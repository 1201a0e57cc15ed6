"""From a call's tensors to its launches: the row kernel, then any that adds up its rows."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ...core.rounding import ceil_div
from ...core.row_cost import SUM_BYTES, Option, Work, shape_of
from ...core.row_dispatch import RowDispatcher
from ...core.rows import (
    FORMS,
    INPUTS,
    KINDS,
    LOOSE_LANES,
    OUTPUTS,
    UNIT,
    RowConfig,
    RowGroup,
    RowProblem,
    assumptions,
)
from ...runtime.plan import Launch, float_bits
from ...runtime.tensors import Layout
from ..gemm_call import DTYPE_NAMES
from .layout import place_rows

POINTERS = (
    *INPUTS,
    *OUTPUTS,
    *("weight", "bias", "statistics", "d_weight", "d_bias", "target", "loss", "grad"),
)
INVARIANT_ROWS = 4096
"""Under `batch_invariant`, every call gets the config of this many rows."""
PARTS_A_THREAD, MAX_DEPTH_LOG2 = 8, 5
LOSSES_A_BLOCK = 8192
PREFETCH_BYTES = 4 * 2**20
"""About what memory could deliver between the end of one kernel and the start of the next."""


class UnfitError(ValueError):
    """A forced config needs clusters that the card lacks, or rows that fit shared memory."""


class Call(NamedTuple):
    kind: str
    layouts: Mapping[str, Layout]
    """The tensors that are present, by the kernels' names for them."""
    values: Mapping[str, Any]
    """The address of each of those and of `partials`, and the kind's own parameters."""
    config: RowConfig | None
    invariant: bool


class Plan(NamedTuple):
    problem: RowProblem
    config: RowConfig
    launches: list[Launch]
    scratch_bytes: int


def plan_rows(dispatcher: RowDispatcher, call: Call) -> Plan:
    layouts, gpu = call.layouts, dispatcher.shared.gpu
    values = parameters(call)
    problem = problem_of(call, values)
    rows, n, group, _, _, sums = problem
    config = call.config or dispatcher.choose(as_asked(problem, call.invariant))

    if 0 < config.lanes < LOOSE_LANES and (
        n % UNIT or values["first_phase"] or values["phase_step"]
    ):
        config = config._replace(lanes=LOOSE_LANES)  # forced, or rows not priced as they lie
    work = Work.of(problem)._replace(period=1 << values["period_log2"])
    option = Option.of(config, gpu)
    blocks, teams, units, kept, on_chip, smem_bytes, _, resident, clusters, fits = map(
        int, shape_of(work, option)
    )
    if blocks > gpu.max_cluster:
        raise UnfitError(f"config {config} needs clusters, and the {gpu.name} has none")
    if config.fits and not fits:
        raise UnfitError(f"config {config} cannot run {problem}")
    if sums and not on_chip and teams > 1:  # only a forced config, or rows not priced as they lie
        return plan_rows(dispatcher, call._replace(config=config._replace(lanes=0)))
    slot_bytes, step = 0, UNIT * option.lanes
    for name in INPUTS:
        values[f"{name}_plane"] = slot_bytes
        slot_bytes += UNIT * config.threads * layouts[name].dtype.itemsize if name in layouts else 0
    first_bytes = teams * min(n, kept * step) * problem.read_bytes
    # In a kernel for rows that fit, each slot also has its unit's column sums.
    sums_at, sums_step = kept * slot_bytes, sums * SUM_BYTES * config.threads
    if config.fits:
        sums_at, slot_bytes, sums_step = slot_bytes, *[slot_bytes + sums_step] * 2
    values.update(
        lanes_log2=option.lanes.bit_length() - 1,
        blocks_log2=blocks.bit_length() - 1,
        row_step=clusters * teams,
        span=units * step,
        kept_span=kept * step,
        slot_bytes=slot_bytes,
        prefetch_clusters=min(resident, PREFETCH_BYTES // max(1, first_bytes)),
        sums_pitch=UNIT * (ceil_div(n, UNIT) + 1),
        sums=sums,
        sums_at=sums_at * on_chip,
        sums_step=sums_step,
        parts=clusters if rows else 0,
    )

    reduced = call.kind == "cross_entropy" and not layouts["loss"].shape and rows != 1
    cluster = blocks if KINDS[call.kind].passes > KINDS[call.kind].outputs else 1
    own = values | {"loss": 0, "mean": 0} if reduced else values
    launches = [Launch(group.kernel(config), clusters * blocks, cluster, own, smem_bytes)]
    launches = launches if rows else []
    if reduced:
        launches.append(sum_losses(values, gpu.max_cluster))
    if sums and n:
        launches.append(sum_columns(dispatcher, group.dtype, values))
    return Plan(problem, config, launches, 4 * values["parts"] * sums * values["sums_pitch"])


def parameters(call: Call) -> dict[str, Any]:
    """All that does not depend on the config."""
    layouts = call.layouts
    values = dict.fromkeys((*POINTERS, "x_plane", "ignore_index", "grad_row", "weight_offset"), 0)
    values.update(call.values)
    values.update(place_rows(layouts, not call.invariant))
    for name in POINTERS:
        values[f"{name}_fp32"] = int(name in layouts and layouts[name].dtype == torch.float32)
    shifted = "norm" in call.kind and any(
        layouts[x].misalignment for x in ("weight", "bias") if x in layouts
    )
    values.update(
        ragged=int(values["n"] % UNIT > 0 or shifted), per_n=float_bits(1 / max(1, values["n"]))
    )
    return values


def problem_of(call: Call, values: Mapping[str, Any]) -> RowProblem:
    layouts = call.layouts
    dtype = next((DTYPE_NAMES[x.dtype] for x in layouts.values() if x.dtype in DTYPE_NAMES), "bf16")
    fitting = (x for x in FORMS if assumptions(call.kind, x).items() <= values.items())
    # Forms may round differently, and the first that fits depends on the number of rows.
    group = RowGroup(call.kind, dtype, "general" if call.invariant else next(fitting))
    read, written = (
        sum(layouts[x].dtype.itemsize for x in names if x in layouts) for names in (INPUTS, OUTPUTS)
    )
    sums = 2 if "d_bias" in layouts else int("d_weight" in layouts)
    return RowProblem(values["rows"], values["n"], group, read, written, sums)


def as_asked(problem: RowProblem, invariant: bool) -> RowProblem:
    """An invariant choice ignores the rows, and whether a sum is saved for the backward pass."""
    if not invariant:
        return problem._replace(rows=max(1, problem.rows))
    written = 2 * KINDS[problem.group.kind].outputs
    return problem._replace(rows=INVARIANT_ROWS, written_bytes=written)


def sum_losses(values: dict[str, Any], max_cluster: int) -> Launch:
    blocks = min(max_cluster, 1 << (max(0, values["rows"] - 1) // LOSSES_A_BLOCK).bit_length())
    return Launch("sum_losses", blocks, blocks, values | {"blocks_log2": blocks.bit_length() - 1})


def sum_columns(dispatcher: RowDispatcher, dtype: str, values: dict[str, Any]) -> Launch:
    name = f"sum_columns_{dtype}"
    depth_log2 = min(MAX_DEPTH_LOG2, (max(0, values["parts"] - 1) // PARTS_A_THREAD).bit_length())
    blocks = ceil_div(values["n"], dispatcher.shared.pack.kernels[name].threads >> depth_log2)
    own = values | {"depth_log2": depth_log2, "sum_blocks": blocks}
    return Launch(name, blocks * values["sums"], 1, own)
