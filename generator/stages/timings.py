"""Raw timings: a file a GPU model, a line a race, only ever appended to."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from quack_aot.core.progress import console

from ..ops import op_of


class Race(NamedTuple):
    """Options timed in turn on one problem. Only times of one race can be compared."""

    problem: str
    baseline_us: float | None
    """PyTorch's time in the same race."""
    us: dict[str, float | str]
    """`option@hash of its cubin`: its time, or what went wrong."""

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
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 1))
        start = b"" if file.read() in (b"", b"\n") else b"\n"  # a kill tore the last line
        file.write(start + json.dumps(race._asdict(), separators=(",", ":")).encode() + b"\n")


def read_races(path: Path) -> list[Race]:
    races = []
    for number, line in enumerate(path.read_bytes().splitlines() if path.exists() else (), 1):
        try:
            race = Race(**json.loads(line))
            race.times()
        except (ValueError, TypeError, AttributeError):
            if line.strip():
                console.print(f"{path}, line {number}: not a whole race; skipped")
        else:
            races.append(race)
    return races


def current(races: Iterable[Race]) -> list[Race]:
    """The races without the results of cubins that were later replaced."""
    races = list(races)
    latest = {x.kernel: x.cubin for race in races for x in race.entries()}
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
