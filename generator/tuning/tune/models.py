"""One op's part of a table: choosing it, cutting it to what may be written, and putting it in."""

from collections import Counter
from dataclasses import replace

import numpy as np

from quack_aot.dispatch.cost import Array
from quack_aot.packs.table import Table

from ...spaces.ops import op_of
from ...spaces.ops.variants import original
from ..runner.timings import Measurement
from ..stages.kernel_set import UNTIMED_PROBLEMS, add_variant, candidates_of, cap_of
from ..stages.pins import Pins
from ..stages.prune import by_variant
from ..stages.select import without
from .study import Study

PROBLEMS_PER_S, MIN_PROBLEMS = 400, 300
"""How many problems `select` is given, of the measured and of the untimed."""
MIN_TIMINGS = 3
MAX_LOSS, SAMPLED_PROBLEMS = 0.02, 600
"""A variant is written without some of its kernels if that costs less than this share of the time,
on its part of so many of the op's problems."""


def choose_model(study: Study, measurements: list[Measurement], seconds: float) -> Table:
    """Choose from the kernels of the starting table, and those that were timed often enough."""
    session, op, fitted = study.session, study.op, study.fitted
    count = max(MIN_PROBLEMS, int(PROBLEMS_PER_S * seconds / 2))
    timings = Counter(
        x.kernel for measurement in study.measurements() for x in measurement.entries()
    )
    tried = [*study.known, *(x for x, times in timings.items() if times >= MIN_TIMINGS)]
    twins = {x: op.twins(x) for x in fitted.rows}
    broken = {x for x in fitted.rows if any(y in session.store.faults for y in (x, *twins[x]))}
    passed = {x for x in tried if session.is_ready(x) and x not in broken}
    table = Table(session.gpu, {}, networks={study.name: fitted.network} if fitted.network else {})
    for problems in by_variant(op, op.problems(min(count, UNTIMED_PROBLEMS), -1)).values():
        variant = op.variant(problems[0])
        required = op.required(variant, session.gpu.arch)
        if any(op.variant(x) == variant for x in passed) or not broken.issuperset(required):
            add_variant(
                table, fitted, measurements[-count:], problems, passed, broken, cap_of(op, variant)
            )
    if session.job.objective != "time":
        table.pins.clear()  # they would rest on estimates of power
    elif study.known and session.before.own_table:
        assert session.before.table is not None
        for key, ranges in session.before.table.pins.items():  # the new model will hide them
            if op_of(key) is op:
                table.pins.setdefault(key, ranges)
    return only(table, set(table.kernels))


def only(model: Table, kernels: set[str]) -> Table:
    pins: Pins = {}
    for key, ranges in model.pins.items():
        if own := [x for x in ranges if op_of(key).kernel_of(key, x.candidate) in kernels]:
            pins[key] = own
    return replace(
        model,
        kernels={name: x for name, x in model.kernels.items() if name in kernels},
        splits={name: x for name, x in model.splits.items() if name in kernels},
        pins=pins,
    )


def writable(study: Study, model: Table) -> tuple[Table, list[str]]:
    """The model with only the kernels that passed their checks, and notes on what that cost.

    In a pack, a variant that would miss the others much is left to the next layer. A whole table
    keeps the twins that could not be checked here, as unverified, but is no use with a variant
    missing.
    """
    session, op, kept, lacking = study.session, study.op, set(), []
    faults, whole = session.store.faults, session.job.out is None
    for variant in op.VARIANTS:
        own = [x for x in model.kernels if op.variant(x) == variant]
        own = [x for x in own if x not in faults and original(x) not in faults]
        passed = [x for x in own if session.has_passed(original(x) if whole else x)]
        runs_all = any(map(op.runs_anything, passed))
        if runs_all and (passed == own or (not whole and are_enough(study, passed, own))):
            kept.update(passed)
        else:
            lacking.append(variant)
    if not lacking:
        return only(model, kept), []
    cause = "have kernels that are not at hand, failed, or were not checked in time"
    fate = "its model stays" if whole or not kept else "they are left to the next pack"
    note = f"{len(lacking)} variants, such as {lacking[0]}, {cause}; {fate}"
    return only(model, set() if whole else kept), [note]


def are_enough(study: Study, some: list[str], chosen: list[str]) -> bool:
    """Whether some of a variant's chosen kernels are, by the model, about as fast as all."""
    op, variant = study.op, study.op.variant(original(chosen[0]))
    problems = [x for x in op.problems(SAMPLED_PROBLEMS, -1) if op.variant(x) == variant]
    if not problems:
        return False

    def least_us(kernels: list[str]) -> Array:
        candidates = candidates_of(op, list(map(original, kernels)))
        return np.asarray(study.fitted.price(problems, candidates).min(axis=1))

    return bool(np.log(least_us(some) / least_us(chosen)).mean() < MAX_LOSS)


def with_model(table: Table, study: Study, model: Table) -> Table:
    """In a user's pack the old pins stay, and go first: they are that user's shapes."""
    rest, pins = without(table, [study.op], table.gpu), dict(model.pins)
    for key, ranges in table.pins.items() if study.session.job.out else ():
        pins[key] = [*ranges, *(x for x in pins.get(key, ()) if x not in ranges)]
    return replace(
        table,
        kernels=rest.kernels | model.kernels,
        splits=rest.splits | model.splits,
        networks=rest.networks | model.networks,
        pins=rest.pins | pins,
        estimated=rest.estimated,
    )
