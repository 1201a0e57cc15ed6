"""Raw timings: a file a GPU model, a line a race, only ever appended to."""

import json
import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from quack_aot.core.files import append_line, read_lines
from quack_aot.core.progress import console

from ..ops import op_of


class Race(NamedTuple):
    """Options timed in turn on one problem. Only times of one race can be compared."""

    problem: str
    baseline_us: float | None
    """PyTorch's time in the same race."""
    us: dict[str, float | str]
    """`option@hash of its cubin`: its time, or what went wrong."""
    long: bool = False
    """Run by `measure --long`."""

    def entries(self) -> Iterator["Entry"]:
        op = op_of(self.problem)
        for key, result in self.us.items():
            option, _, cubin = key.partition("@")
            yield Entry(option, op.kernel_of(self.problem, option), cubin, result)

    def times(self) -> dict[str, float]:
        return {x.option: x.result for x in self.entries() if not isinstance(x.result, str)}


class Entry(NamedTuple):
    option: str
    kernel: str
    cubin: str
    result: float | str


def append_race(path: Path, race: Race) -> None:
    append_line(path, json.dumps(race._asdict(), separators=(",", ":")).encode())


def read_races(path: Path) -> list[Race]:
    races = []
    for number, line in enumerate(read_lines(path), 1):
        try:
            race = Race(**json.loads(line))
            race.times()
        except (ValueError, TypeError, AttributeError):
            if line.strip():
                console.print(f"{path}, line {number}: not a whole race; skipped")
        else:
            races.append(race)
    return races


def latest_cubins(races: Iterable[Race]) -> dict[str, str]:
    return {x.kernel: x.cubin for race in races for x in race.entries()}


def current(races: Iterable[Race], cubins: Mapping[str, str] | None = None) -> list[Race]:
    """The races without the results of cubins that were replaced, later or by one of `cubins`."""
    races = list(races)
    latest = latest_cubins(races) | dict(cubins or {})
    kept = [
        {f"{x.option}@{x.cubin}": x.result for x in race.entries() if latest[x.kernel] == x.cubin}
        for race in races
    ]
    return [race._replace(us=us) for race, us in zip(races, kept, strict=True) if us]


def faults(races: Iterable[Race]) -> dict[str, str]:
    """What went wrong with each kernel, and where, in races that are `current`."""
    results = {(race.problem, x.option): x for race in races for x in race.entries()}
    return {
        x.kernel: f"{x.result}, as {x.option} on {problem}"
        for (problem, _), x in results.items()
        if isinstance(x.result, str)
    }


def standings(races: Sequence[Race]) -> dict[str, float]:
    """One problem's options, fastest first, with their times on the scale of its first race.

    Each race is scaled by the options that it shares with those before it.
    """
    logs: dict[str, list[float]] = {}
    for race in races:
        times = {option: math.log(us) for option, us in race.times().items()}
        shifts = [
            x - statistics.fmean(logs[option]) for option, x in times.items() if option in logs
        ]
        shift = statistics.median(shifts or [0])
        for option, x in times.items():
            logs.setdefault(option, []).append(x - shift)
    means = {option: math.exp(statistics.fmean(x)) for option, x in logs.items()}
    return dict(sorted(means.items(), key=lambda item: item[1]))
