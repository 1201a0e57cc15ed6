"""All that was measured on one model of GPU. A result is on the disk before it is used."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from quack_aot.core.files import append_line, read_lines
from quack_aot.core.gpu import Gpu
from quack_aot.core.progress import console

from ..ops import op_of
from ..stages.folders import Folders
from ..stages.measure import announce
from ..stages.timings import Race, append_race, current, faults, read_races
from .heats import KINDS, Reading, Readings
from .stock import Stock


class Ledger:
    """Threads add to it while the planner reads, so the planner copies what it walks through."""

    def __init__(self, folders: Folders, gpu: Gpu, stock: Stock, cold: bool) -> None:
        self.timings, self.folder = folders.timings(gpu), folders.build / "tune" / gpu.slug
        self.stock = stock
        races = [] if cold else read_races(self.timings)
        sheets = [(kind, x) for kind in KINDS if not cold for x in read_sheets(self.path(kind))]
        stock.fetch({x.kernel for race in races for x in race.entries()}, until=0)
        self.races = current(races, {name: x.short_hash for name, x in stock.kernels.items()})
        self.earlier = len(self.races)
        self.by_problem: dict[str, list[Race]] = defaultdict(list)
        for race in self.races:
            self.by_problem[race.problem].append(race)
        self.faults = faults(self.races)
        """What went wrong with each kernel."""
        self.skipped: dict[str, str] = {}
        """Problems that could not be run in this process, and why."""
        self._sheets: dict[tuple[str, str, frozenset[str]], Readings] = {}
        wrong = (self._faults_in(*sheet) for _, sheet in sheets)
        stock.fetch([kernel for own in wrong for kernel, _, _ in own], until=0)
        for kind, sheet in sheets:
            self._note(kind, sheet)

    def path(self, kind: str) -> Path:
        return self.folder / f"{kind}.jsonl"

    def add(self, kind: str, result: Race | Readings) -> None:
        if isinstance(result, Race):
            append_race(self.timings, result)
            announce(result)
            self.faults.update(faults([result]))
            self.by_problem[result.problem].append(result)
            self.races.append(result)
        else:
            append_line(self.path(kind), json.dumps(result._asdict()).encode())
            self._note(kind, result)

    def sound(self, problem: str, options: Iterable[str]) -> dict[str, str]:
        """The options whose kernels are at hand and have no fault, each with its cubin's hash."""
        op, kernels = op_of(problem), self.stock.kernels
        named = ((option, op.kernel_of(problem, option)) for option in options)
        return {x: kernels[y].short_hash for x, y in named if y in kernels and y not in self.faults}

    def find(self, kind: str, problem: str, options: Sequence[str]) -> dict[str, list[Reading]]:
        """What a heat of just the sound ones among these options read, if there was one."""
        keys = {f"{x}@{cubin}": x for x, cubin in self.sound(problem, options).items()}
        sheet = self._sheets.get((kind, problem, frozenset(keys)))
        results = sheet.results.items() if sheet else ()
        return {keys[key]: x for key, x in results if not isinstance(x, str)}

    def _note(self, kind: str, sheet: Readings) -> None:
        for kernel, cubin, fault in self._faults_in(*sheet):
            if kernel in self.stock.kernels and self.stock.kernels[kernel].short_hash == cubin:
                self.faults[kernel] = fault
        right = frozenset(key for key, x in sheet.results.items() if not isinstance(x, str))
        self._sheets[kind, sheet.problem, right] = sheet

    @staticmethod
    def _faults_in(
        problem: str, results: dict[str, list[Reading] | str]
    ) -> list[tuple[str, str, str]]:
        """(kernel, cubin, what went wrong)."""
        found = []
        for key, result in results.items():
            if isinstance(result, str):
                option, _, cubin = key.partition("@")
                kernel = op_of(problem).kernel_of(problem, option)
                where = "" if kernel == problem else f", as {option} on {problem}"
                found.append((kernel, cubin, result + where))
        return found


def read_sheets(path: Path) -> list[Readings]:
    sheets = []
    for number, line in enumerate(read_lines(path), 1):
        try:
            sheet = Readings.from_json(**json.loads(line))
            op_of(sheet.problem).group(sheet.problem)
        except (ValueError, TypeError, AttributeError):
            console.print(f"{path}, line {number}: not a whole result; skipped")
        else:
            sheets.append(sheet)
    return sheets
