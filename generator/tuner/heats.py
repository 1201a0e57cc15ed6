"""What a tuner's worker does on its GPU. Each kind of result is kept in a file of its own."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..ops import op_of
from ..stages.measure import Heat, open_device, run_heat
from ..stages.timings import Race
from ..stages.turns import gpu_uuid, local_ordinal

TIME = "time"
"""A short race of many options."""
CHECK = "check"
"""One kernel's edge cases. The heat's problem is the kernel."""
PLAYOFF, SECOND = "playoff", "second"
"""Longer races, in which each runs twice: of a problem's leaders; of its old and new choice."""
ENERGY, SECOND_ENERGY = "energy", "second-energy"
"""The same two under sustained load, with energy. The leaders run once."""
KINDS = (CHECK, PLAYOFF, SECOND, ENERGY, SECOND_ENERGY)
"""Those that give `Readings`."""

OBJECTIVES = {"time": (1, 0), "energy": (0, 1), "edp": (1, 1)}
"""The powers of the time and of the energy in the score."""


class Reading(NamedTuple):
    """Of one call."""

    us: float
    uj: float | None = None

    def score(self, objective: str) -> float:
        time, energy = OBJECTIVES[objective]
        return float(self.us**time * (self.uj or 1) ** energy)

    @classmethod
    def mean(cls, readings: Sequence["Reading"]) -> "Reading":
        energies = [x.uj for x in readings if x.uj]
        us = statistics.geometric_mean(x.us for x in readings)
        return cls(us, statistics.geometric_mean(energies) if energies else None)


class Readings(NamedTuple):
    problem: str
    results: dict[str, list[Reading] | str]
    """`option@hash of its cubin`: what was read, or what went wrong."""

    @classmethod
    def from_json(cls, problem: str, results: dict[str, Any]) -> "Readings":
        read = {
            k: x if isinstance(x, str) else [Reading(*y) for y in x] for k, x in results.items()
        }
        return cls(problem, read)


def run_any_heat(heat: Heat, report: Callable[[Any], None]) -> Race | Readings:
    if heat.kind == TIME:
        return run_heat(heat, report)
    open_device(heat.pack)
    results = check(heat, report) if heat.kind == CHECK else read(heat, report)
    return Readings(heat.problem, {f"{x}@{heat.options[x]}": y for x, y in results.items()})


def check(heat: Heat, report: Callable[[Any], None]) -> dict[str, list[Reading] | str]:
    (option,) = heat.options
    report(option)
    return {option: op_of(heat.problem).first_fault(heat.problem) or []}


def read(heat: Heat, report: Callable[[Any], None]) -> dict[str, list[Reading] | str]:
    from quack_aot.harness import energy, timer  # noqa: PLC0415  (they load torch)

    timed = heat.kind in (PLAYOFF, SECOND)
    meter = None if timed else energy.open_meter(gpu_uuid(local_ordinal()))
    report(timer.BASELINE)
    trial, calls = op_of(heat.problem).trial(heat.problem), {}
    trial.calls = (timer.SECOND if timed else timer.BENCHMARK).calls(trial.estimate_us)
    for option in heat.options:
        report(option)
        if trial.is_right(option):
            calls[option] = trial.ours(option)
    right: dict[str, list[Reading]] = {option: [] for option in calls}
    if meter is None:
        for option, pair in timer.race_twice(calls, trial.estimate_us, report).items():
            right[option] += [Reading(float(f"{us:.5g}")) for us in pair]
    else:
        report(timer.BASELINE)  # a counter that fails is no kernel's fault
        for option in [*calls, *reversed(calls)] if heat.kind == SECOND_ENERGY else calls:
            figures = energy.sustained(calls[option], trial.estimate_us, meter)
            right[option].append(Reading(*(float(f"{x:.5g}") for x in figures)))
    return {option: right.get(option, "wrong") for option in heat.options}
