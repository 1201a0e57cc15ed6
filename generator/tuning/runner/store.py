"""The results store: all that was measured on one model of GPU, kept so that a rerun resumes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from quack_aot.core.files import digest, read_lines
from quack_aot.core.gpu import Gpu
from quack_aot.core.progress import console
from quack_aot.core.settings import print_autotuning

from ...spaces.ops import op_of
from .folders import Folders
from .gpu_work import CHECK, KINDS, Reading, Readings
from .kernel_cache import KernelCache
from .records import RecentRecords, append_record, parse_records
from .timings import Entry, Measurement, current, entries_of, faults


class ResultsStore:
    """A result is on the disk before it is used. Only those of the cubins at hand count.

    Threads add to it while the planner reads, so the planner copies what it walks through.
    """

    def __init__(self, folders: Folders, gpu: Gpu, kernel_cache: KernelCache, cold: bool) -> None:
        self.timings, self.folder = folders.timings(gpu), folders.build / "tune" / gpu.slug
        self.kernel_cache, self.recent = kernel_cache, RecentRecords()
        timed = [] if cold else self.timings.read()
        read = [(kind, x) for kind in KINDS if not cold for x in read_readings(self.path(kind))]
        named = {x.kernel for measurement in timed for x in measurement.entries()}
        kernel_cache.fetch(named | {x.kernel for _, y in read for x in failures(y)}, until=0)
        cubins = {name: x.short_hash for name, x in kernel_cache.kernels.items()}
        self.measurements = current(timed, cubins)
        self.earlier = len(self.measurements)
        self.by_problem: dict[str, list[Measurement]] = defaultdict(list)
        for measurement in self.measurements:
            self.by_problem[measurement.problem].append(measurement)
        self.faults = faults(self.measurements)
        """What went wrong with each kernel."""
        self.skipped: dict[str, str] = {}
        """Problems that could not be run in this process, and why."""
        self._readings: dict[tuple[str, str, frozenset[str]], Readings] = {}
        for kind, readings in read:
            self._note(kind, readings)

    def path(self, kind: str) -> Path:
        return self.folder / f"{kind}.jsonl"

    def add(self, kind: str, result: Measurement | Readings) -> None:
        with self.recent.lock:
            if not self.recent.is_withdrawn:  # or another worker has found the GPU in use
                self._add(kind, result)

    def _add(self, kind: str, result: Measurement | Readings) -> None:
        if kind != CHECK:
            is_timing = isinstance(result, Measurement)
            path = self.timings.unsealed if is_timing else self.path(kind)
            self.recent.note(path, result._asdict())
        if isinstance(result, Measurement):
            self.timings.append(result)
            announce(result)
            self.faults.update(faults([result]))
            self.by_problem[result.problem].append(result)
            self.measurements.append(result)
        else:
            append_record(self.path(kind), result._asdict())
            self._note(kind, result)

    def sound(self, problem: str, candidates: Iterable[str]) -> dict[str, str]:
        """Those whose kernels are at hand and have no fault, each with its cubin's hash."""
        op, kernels = op_of(problem), self.kernel_cache.kernels
        named = ((x, op.kernel_of(problem, x)) for x in candidates)
        return {x: kernels[y].short_hash for x, y in named if y in kernels and y not in self.faults}

    def find(self, kind: str, problem: str, candidates: Sequence[str]) -> dict[str, list[Reading]]:
        """The readings of an earlier request for exactly the sound ones among the candidates."""
        keys = {f"{x}@{cubin}": x for x, cubin in self.sound(problem, candidates).items()}
        readings = self._readings.get((kind, problem, frozenset(keys)))
        results = readings.results.items() if readings else ()
        return {keys[key]: x for key, x in results if not isinstance(x, str)}

    def _note(self, kind: str, readings: Readings) -> None:
        kernels, problem = self.kernel_cache.kernels, readings.problem
        for x in failures(readings):
            if x.kernel in kernels and kernels[x.kernel].short_hash == x.cubin:
                where = "" if x.kernel == problem else f", as {x.candidate} on {problem}"
                self.faults[x.kernel] = x.result + where
        right = frozenset(key for key, x in readings.results.items() if not isinstance(x, str))
        self._readings[kind, problem, right] = readings


class FunctionResults:
    """The store's file for one `@autotune` function. Its key is all that a result depends on."""

    def __init__(self, folders: Folders, gpu: Gpu, function: str, cold: bool) -> None:
        self.path = folders.build / "functions" / gpu.slug / f"{function}.jsonl"
        self.recent = RecentRecords()
        if cold:
            self.path.unlink(missing_ok=True)
        records = parse_records(read_lines(self.path), dict, self.path)
        self._results: dict[str, Any] = {k: x for record in records for k, x in record.items()}

    def get(self, key: object) -> Any:
        return self._results.get(digest(repr(key).encode()))

    def put(self, key: object, result: Any) -> Any:
        append_record(self.path, record := {digest(repr(key).encode()): result})
        self.recent.note(self.path, record)
        self._results.update(record)
        return result


def failures(readings: Readings) -> list[Entry]:
    return [x for x in entries_of(readings.problem, readings.results) if isinstance(x.result, str)]


def read_readings(path: Path) -> list[Readings]:
    return parse_records(read_lines(path), Readings.from_json, path)


def announce(measurement: Measurement) -> None:
    for x in measurement.entries() if print_autotuning() else ():
        outcome = x.result if isinstance(x.result, str) else f"{x.result:.2f} us"
        console.print(f"{measurement.problem} {x.candidate}: {outcome}")
