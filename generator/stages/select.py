"""Select: choose the kernels to ship and write the table. It reads timings, and needs no GPU."""

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from quack_aot.core.archs import ARCHS, DEFAULT_ARCH, STAND_INS
from quack_aot.core.cost import Array
from quack_aot.core.errors import QuackError
from quack_aot.core.gpu import Gpu
from quack_aot.core.progress import console, track
from quack_aot.core.table import Table

from ..ops import Op, named_ops, op_of
from ..ops.problems import is_choosy, suitable
from .fit import Fitted, fit_gpu, races_of
from .folders import Folders
from .prune import by_group
from .timings import Race, current, faults, read_races

MIN_GAIN = 0.00005
"""A kernel is added while it saves this share of the time, averaged over its group's problems."""
MIN_RACED = 0.005
"""The share of its group's races that a kernel must have run. Else its price is mostly a guess."""
UNTIMED_PENALTY = 0.02
"""An option that was not timed on a problem is taken to be this much slower than predicted."""
UNTIMED_PROBLEMS = 4000
"""Problems that only the model prices, so that the set also covers what lies between races."""
HANDICAP = 100
"""On the time of an option that dispatch keeps from a problem while there is any other."""
PIN_GAIN = 0.04

Menu = list[tuple[str, str]]
"""(kernel, option) pairs."""
Pins = dict[str, list[tuple[int, int, str]]]


def select(
    folders: Folders,
    gpu: Gpu,
    max_kernels: int | None = None,
    shared: bool = False,
    op_names: Sequence[str] = (),
    estimate: bool = False,
) -> Table:
    """With `shared`, only kernels of other cards' tables are chosen, so the wheel gains none.

    `max_kernels` holds for each op. With `op_names`, the other ops keep what the old table has.
    With `estimate`, the card needs no timings.
    """
    ops, old = named_ops(op_names, gpu.arch), folders.table(gpu) or Table(gpu, {})
    races = current(read_races(folders.timings(gpu)))
    if not (races or estimate):
        remedy = "run `quack-aot measure`, or pass --estimate"
        raise QuackError(f"{folders.timings(gpu)} has no timings: {remedy}")
    broken = faults(races)
    passed = {x.kernel: x.cubin for race in races for x in race.entries() if x.kernel not in broken}
    lent = lent_kernels(folders, gpu, races)
    if shared:
        passed = {x: y for x, y in passed.items() if x in lent}
        if not passed:
            raise QuackError(f"no other table in {folders.tables} has a kernel that was timed")
    table = without(old, list(ops.values()), gpu)
    table = replace(table, source="measured" if races else "estimated")
    for op_name, op in ops.items():
        fitted, timed = fit_gpu(folders, op, gpu), [x for x in races_of(op, races) if x.times()]
        table.networks.update({op_name: fitted.network} if fitted.network else {})
        table.estimated.extend([] if timed else [op_name])
        groups = by_group(op, op.problems(UNTIMED_PROBLEMS, -1))
        if timed:
            rivals = well_raced(op, timed).intersection(passed)
        else:
            rivals = lent | {x for x in fitted.rows if is_opt_in(fitted, x)}
        for problems in track(groups.values(), "select"):
            add_group(table, fitted, timed, problems, rivals, broken, max_kernels)

    # The old record stays whole, as it also covers what the wheel ships for other cards.
    table.verified.update(old.verified | {x: y for x, y in passed.items() if x in table.kernels})
    table.retired.extend(sorted({*old.retired, *old.kernels} - set(table.kernels)))
    folders.save_table(table)
    for name, fault in broken.items():
        console.print(f"left out {name}: {fault}")
    contents = f"{len(table.kernels)} kernels and {len(table.pins)} pins"
    console.print(f"{gpu.name}: {contents}, from {len(races)} races")
    return table


def well_raced(op: Op, races: Sequence[Race]) -> set[str]:
    held = Counter(op.group(race.problem) for race in races)
    run = Counter(kernel for race in races for kernel in {x.kernel for x in race.entries()})
    return {kernel for kernel, count in run.items() if count >= MIN_RACED * held[op.group(kernel)]}


def lent_kernels(folders: Folders, gpu: Gpu, races: Sequence[Race]) -> set[str]:
    """Those of the other tables. A card that never ran takes only what its stand-in has run."""
    others = [table for x in folders.gpus() if x.slug != gpu.slug and (table := folders.table(x))]
    source = ARCHS[gpu.arch].source
    stand_ins = [
        x for x in others if x.gpu.arch in STAND_INS and ARCHS[x.gpu.arch].source == source
    ]
    lenders = others if races or gpu.arch == DEFAULT_ARCH else stand_ins or others
    return {name for table in lenders for name in table.kernels}


def add_group(
    table: Table,
    fitted: Fitted,
    races: Sequence[Race],
    untimed: list[str],
    passed: Container[str],
    broken: Container[str],
    max_kernels: int | None = None,
) -> None:
    """Add the kernels and the pins for the group of the `untimed` problems, and their twins."""
    op, group = fitted.op, fitted.op.group(untimed[0])
    own = [race for race in races if op.group(race.problem) == group]
    rivals = [x for x in fitted.rows if op.group(x) == group and x in passed]
    required = [x for x in op.required(group, fitted.gpu.arch) if x not in broken]
    cap = int((max_kernels or op.MAX_KERNELS) * op.GROUPS[group] + 1e-9)
    problems, usual = (
        [x.problem for x in own] + untimed,
        [x for x in rivals if not is_opt_in(fitted, x)],
    )
    chosen = choose_set(fitted, usual, required, own, untimed, cap)
    menu = useful_options(fitted, chosen, problems)
    if opt_in := [x for x in rivals if x not in usual]:  # the others must serve without them
        chosen = choose_set(fitted, opt_in, chosen, own, untimed, len(chosen) + (cap + 1) // 2)
        useful = {*menu, *useful_options(fitted, chosen, problems)}
        menu = [x for x in options_of(op, chosen) if x in useful]
    add_menu(table, fitted, menu)
    for key, ranges in find_pins(fitted, menu, own).items():
        table.pins.update(dict.fromkeys((key, *op.twins(key)), ranges))


def is_opt_in(fitted: Fitted, kernel: str) -> bool:
    return "opt_in" in fitted.op.recipe(kernel, fitted.gpu.arch).facts


def without(old: Table, ops: list[Op], gpu: Gpu) -> Table:
    """A new table, with what the old one chose for the other ops."""

    def others(entries: dict[str, Any]) -> dict[str, Any]:
        return {name: x for name, x in entries.items() if op_of(name) not in ops}

    chosen = {x: others(getattr(old, x)) for x in ("kernels", "pins", "splits", "networks")}
    return Table(gpu, estimated=[x for x in old.estimated if op_of(x) not in ops], **chosen)  # type: ignore[arg-type]


def options_of(op: Op, kernels: Sequence[str]) -> Menu:
    return [x for kernel in kernels for x in _options_of(op, kernel)]


@functools.cache
def _options_of(op: Op, kernel: str) -> Menu:
    return [(kernel, option) for option in op.options(kernel)]


def handicaps(problems: Sequence[str], options: Menu) -> Array:
    """Factors on the model's times that put them in dispatch's order, with a row a problem."""
    factors = np.ones((len(problems), len(options)))
    for problem, row in zip(problems, factors, strict=True):
        if is_choosy(problem):
            suits = suitable(problem)
            row[[not suits(option) for _, option in options]] = HANDICAP
    return factors


def choices(fitted: Fitted, problems: Sequence[str], options: Menu) -> Menu:
    """What dispatch would take for each problem, with no pins."""
    rows = zip(fitted.price(problems, options), handicaps(problems, options), strict=True)
    return [options[(times * factors).argmin()] for times, factors in rows]


def useful_options(fitted: Fitted, kernels: list[str], problems: list[str]) -> Menu:
    """Each kernel's first option, and any other that the model chooses for some problem."""
    options = options_of(fitted.op, kernels)
    winners = set(choices(fitted, problems, options))
    winners |= {(kernel, fitted.op.options(kernel)[0]) for kernel in kernels}
    return [option for option in options if option in winners]


def add_menu(table: Table, fitted: Fitted, menu: Menu) -> None:
    op = fitted.op
    for kernel, entries in itertools.groupby(menu, key=lambda entry: entry[0]):
        first, *others = (option for _, option in entries)
        values = [float(f"{x:.4g}") for x in fitted.coefficients[fitted.rows[kernel]]]
        for name in (kernel, *op.twins(kernel)):
            table.kernels[name] = dict(zip(op.COEFFICIENTS, values, strict=True))
            if others:
                table.splits[name] = [option.removeprefix(first) for option in others]


def choose_set(
    fitted: Fitted,
    rivals: list[str],
    required: list[str],
    races: list[Race],
    untimed: list[str],
    cap: int,
) -> list[str]:
    """Greedily, by what dispatch would gain: it takes the option that the model ranks first."""
    kernels = list(dict.fromkeys(required + rivals))
    options = options_of(fitted.op, kernels)
    problems = [race.problem for race in races] + untimed
    predicted = np.log(fitted.price(problems, options))
    believed = beliefs(predicted, [option for _, option in options], races)
    predicted += np.log(handicaps(problems, options))

    # Each kernel's option for each problem: its place in the model's order, and its real time.
    owners, every = np.array([kernel for kernel, _ in options]), np.arange(len(predicted))
    own = (np.flatnonzero(owners == kernel) for kernel in kernels)
    picks = [columns[predicted[:, columns].argmin(axis=1)] for columns in own]
    rank = np.array([predicted[every, pick] for pick in picks])
    time = np.array([believed[every, pick] for pick in picks])

    chosen = list(range(len(required))) or [int(time.mean(axis=1).argmin())]
    while len(chosen) < cap:
        winner = np.array(chosen)[rank[chosen].argmin(axis=0)]
        gains = np.where(rank < rank[winner, every], time[winner, every] - time, 0).mean(axis=1)
        if gains.max() < MIN_GAIN:
            break
        chosen.append(int(gains.argmax()))
    return [kernels[i] for i in chosen]


def beliefs(predicted: Array, options: list[str], races: list[Race]) -> Array:
    """Log times: measured where they were, on the model's scale, and predicted elsewhere."""
    believed = predicted + UNTIMED_PENALTY
    columns = {option: i for i, option in enumerate(options)}
    for row, race in enumerate(races):
        if timed := {columns[x]: math.log(us) for x, us in race.times().items() if x in columns}:
            where, times = list(timed), np.array(list(timed.values()))
            believed[row, where] = times - np.median(times - predicted[row, where])
    return believed


def find_pins(fitted: Fitted, options: Menu, races: list[Race]) -> Pins:
    """Where a shipped option beat the model's choice clearly, in every race that had both."""
    names = {option for _, option in options}
    results = defaultdict(list)
    for race in races:
        results[race.problem].append(race.times())
    pins: Pins = defaultdict(list)
    for problem, (_, choice) in zip(results, choices(fitted, list(results), options), strict=True):
        heats = [times for times in results[problem] if choice in times]
        ratios = {
            x: max(times[x] / times[choice] for times in heats if x in times)
            for x in filter(suitable(problem), sorted(names & set().union(*heats)))
        }
        if ratios and ratios[best := min(ratios, key=ratios.__getitem__)] < 1 - PIN_GAIN:
            key, low, high = fitted.op.pin(problem)
            pins[key] = sorted([*pins[key], (low, high, best)])
    return pins
