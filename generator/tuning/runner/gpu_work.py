"""What a worker process does on its GPU. It loads torch only when it runs a request."""

import functools
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from quack_aot.core.ops import parse_problem
from quack_aot.core.untuned import untuned_family
from quack_aot.runtime.device import Device, use_pack

from ...spaces.ops import op_of
from ...spaces.ops.variants import split_name
from .intruders import undisturbed
from .timings import Measurement
from .turns import gpu_uuid, local_ordinal

if TYPE_CHECKING:
    from quack_aot.testing.timer import Call, Trial

TIME = "time"
"""A short measurement of many candidates."""
CHECK = "check"
"""One kernel's edge cases. The request's problem is the kernel."""
PLAYOFF, SECOND = "playoff", "second"
"""Longer ones, in which each runs twice: of a problem's leaders; of its old and new choice."""
ENERGY, SECOND_ENERGY = "energy", "second-energy"
"""The same two under sustained load, with energy. The leaders run once."""
KINDS = (CHECK, PLAYOFF, SECOND, ENERGY, SECOND_ENERGY)
"""The kinds of request that give `Readings`."""

SHORT, LONG, SUSTAINED = "short", "long", "sustained"
"""The efforts of a measurement, from the least."""

OBJECTIVES = {"time": (1, 0), "energy": (0, 1), "edp": (1, 1)}
"""The powers of the time and of the energy in the score."""

Report = Callable[[Any], None]


class GpuRequest(NamedTuple):
    """A measurement or a check that is still to be run."""

    pack: Path
    problem: str
    candidates: dict[str, str]
    """Each with the hash of its cubin."""
    kind: str = TIME
    effort: str = SHORT
    """Of a request of the kind `TIME`."""

    def keyed(self, results: dict[str, Any]) -> dict[str, Any]:
        """The candidates' results, under `candidate@hash of its cubin`."""
        return {f"{x}@{self.candidates[x]}": result for x, result in results.items()}

    def measured(self, baseline_us: float, us: dict[str, float | str]) -> Measurement:
        long, sustained = self.effort != SHORT, self.effort == SUSTAINED
        return Measurement(self.problem, baseline_us, us, long, sustained)


def stands_for(measurement: Measurement, effort: str) -> bool:
    """Whether it took at least that effort."""
    return {SHORT: True, LONG: measurement.long, SUSTAINED: measurement.sustained}[effort]


class Reading(NamedTuple):
    """The microseconds and the microjoules of one call."""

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
    """`candidate@hash of its cubin`: what was read, or what went wrong."""

    @classmethod
    def from_json(cls, fields: Any) -> "Readings":
        """Raises for fields that are not those of readings."""
        raw: Any = cls(**fields)
        op_of(raw.problem).variant(raw.problem)
        items = raw.results.items()
        results = {k: x if isinstance(x, str) else [Reading(*y) for y in x] for k, x in items}
        return cls(raw.problem, results)


@functools.lru_cache(maxsize=1)
def open_device(pack: Path) -> Device:
    import torch  # noqa: PLC0415

    torch.cuda.set_device(local_ordinal())
    return use_pack(local_ordinal(), pack)


def trial_for(name: str) -> "Trial":
    """A problem's operands on the GPU, to be checked and timed."""
    from quack_aot.testing import timer, trials  # noqa: PLC0415

    return trials.trial_of(parse_problem(name), timer.TUNING)


def first_fault(kernel: str) -> str | None:
    """Run a kernel on its edge cases, and say which it got wrong."""
    from quack_aot.testing import cases  # noqa: PLC0415

    return cases.first_fault(kernel)


def check_of(kernel: str) -> tuple[str, list[str]]:
    """The problem and the candidates of the request that checks a kernel."""
    return kernel, [untuned_family(kernel) or split_name(kernel)[1]]


def run_request(request: GpuRequest, report: Report) -> Measurement | Readings:
    open_device(request.pack)
    if request.kind == CHECK:
        return Readings(request.problem, request.keyed(check(request, report)))
    with undisturbed(report):
        if request.kind == TIME:
            return time_candidates(request, report)
        return Readings(request.problem, request.keyed(read(request, report)))


class WithBaselines:
    """A trial whose candidates include the other ways to write its work in PyTorch.

    A gated MLP is usually two GEMMs there, which may beat the baseline's one.
    """

    def __init__(self, trial: "Trial", calls: int) -> None:
        trial.calls = self.calls = calls  # before its operands are made
        self.trial, self.estimate_us, self.baseline = trial, trial.estimate_us, trial.baseline
        self.others: dict[str, Call] = getattr(trial, "other_baselines", dict)()

    def is_right(self, option: str | None) -> bool:
        return option in self.others or self.trial.is_right(option)

    def ours(self, option: str | None) -> "Call":
        return self.others.get(option or "") or self.trial.ours(option)


def time_candidates(request: GpuRequest, report: Report) -> Measurement:
    from quack_aot.testing import timer  # noqa: PLC0415

    report(timer.BASELINE)  # from here on, a failure is this problem's and not the GPU's
    efforts = {SHORT: timer.TUNING, LONG: timer.LONG, SUSTAINED: timer.SUSTAINED_TUNING}
    trial, effort = trial_for(request.problem), efforts[request.effort]
    entered = WithBaselines(trial, effort.calls(trial.estimate_us))
    results = timer.time_candidates(entered, [*entered.others, *request.candidates], report, effort)
    baseline_us = min(float(results.pop(x)) for x in (timer.BASELINE, *entered.others))
    return request.measured(baseline_us, request.keyed(results))


def check(request: GpuRequest, report: Report) -> dict[str, list[Reading] | str]:
    (candidate,) = request.candidates
    report(candidate)
    return {candidate: first_fault(request.problem) or []}


def read(request: GpuRequest, report: Report) -> dict[str, list[Reading] | str]:
    from quack_aot.testing import energy, timer  # noqa: PLC0415

    timed = request.kind in (PLAYOFF, SECOND)
    meter = None if timed else energy.open_meter(gpu_uuid(local_ordinal()))
    report(timer.BASELINE)
    trial, calls = trial_for(request.problem), {}
    trial.calls = (timer.SECOND if timed else timer.BENCHMARK).calls(trial.estimate_us)
    for candidate in request.candidates:
        report(candidate)
        if trial.is_right(candidate):
            calls[candidate] = trial.ours(candidate)
    right: dict[str, list[Reading]] = {candidate: [] for candidate in calls}
    if meter is None:
        for candidate, pair in timer.time_twice(calls, trial.estimate_us, report).items():
            right[candidate] += [Reading(float(f"{us:.5g}")) for us in pair]
    else:
        report(timer.BASELINE)  # a counter that fails is no kernel's fault
        for candidate in [*calls, *reversed(calls)] if request.kind == SECOND_ENERGY else calls:
            figures = energy.sustained(calls[candidate], trial.estimate_us, meter)
            right[candidate].append(Reading(*(float(f"{x:.5g}") for x in figures)))
    return {candidate: right.get(candidate, "wrong") for candidate in request.candidates}
