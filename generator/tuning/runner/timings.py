"""One GPU model's raw timings: a line for each measurement, only ever appended to.

New lines go to `timings.jsonl`. Sealing moves them into a numbered, compressed shard in `timings/`,
which never changes again, so that a table can name the shards that it was fitted to.
"""

import contextlib
import fcntl
import functools
import lzma
import math
import os
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from quack_aot.core.errors import QuackError
from quack_aot.core.files import digest, read_lines, replace_file

from ...spaces.ops.variants import kernel_of, variant
from .records import append_record, parse_records


class Entry(NamedTuple):
    """One candidate's part of a measurement."""

    candidate: str
    kernel: str
    cubin: str
    result: Any
    """What was measured, or a string that says what went wrong."""


class Measurement(NamedTuple):
    """Candidates timed in turn on one problem. Only times of one measurement can be compared."""

    problem: str
    baseline_us: float | None
    """Eager PyTorch's time in the same measurement, written in its fastest way."""
    us: dict[str, float | str]
    """`candidate@hash of its cubin`: its time, or what went wrong."""
    long: bool = False
    """Run by `measure --long` or `--sustained`."""
    sustained: bool = False
    """Run by the latter."""

    @classmethod
    def from_json(cls, fields: Any) -> "Measurement":
        """Raises for fields that are not those of a measurement."""
        measurement = cls(**fields)
        variant(measurement.problem)
        if not isinstance(measurement.us, dict):
            raise TypeError("`us` is not an object")
        return measurement

    def entries(self) -> list[Entry]:
        return entries_of(self.problem, self.us)

    def times(self) -> dict[str, float]:
        return {key.partition("@")[0]: x for key, x in self.us.items() if not isinstance(x, str)}


def entries_of(problem: str, results: Mapping[str, Any]) -> list[Entry]:
    own = variant(problem)
    return [Entry(*parse_key(own, key), result) for key, result in results.items()]


@functools.cache
def parse_key(variant_name: str, key: str) -> tuple[str, str, str]:
    """The candidate, its kernel and the cubin's hash."""
    candidate, _, cubin = key.partition("@")
    return candidate, kernel_of(f"{variant_name}_", candidate), cubin


class Timings:
    """Any number of processes may append, read and seal at once, and be killed at any point."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.unsealed, self.shard_folder = folder / "timings.jsonl", folder / "timings"

    def exists(self) -> bool:
        return self.unsealed.exists() or any(self.shard_folder.glob("*.jsonl*"))

    def append(self, measurement: Measurement) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._locked(fcntl.LOCK_SH):
            append_record(self.unsealed, measurement._asdict())

    def read(self) -> list[Measurement]:
        """All of them, sealed or not, from the oldest."""
        if not self.exists():
            return []
        with self._locked(fcntl.LOCK_SH):
            found = self.read_shards(self.shards())
            for path in (*self._uncompressed(), self.unsealed):
                found += parse_records(read_lines(path), Measurement.from_json, path)
        return found

    def shards(self) -> dict[str, str]:
        """Each shard's name and SHA-256, from the oldest."""
        return {x.name: digest(x.read_bytes()) for x in sorted(self.shard_folder.glob("*.xz"))}

    def read_shards(self, hashes: Mapping[str, str]) -> list[Measurement]:
        found: list[Measurement] = []
        for name, sha256 in sorted(hashes.items()):
            path = self.shard_folder / name
            if not path.exists() or digest(data := path.read_bytes()) != sha256:
                raise QuackError(f"{path} is missing, or does not have the hash {sha256}")
            found += parse_shard(path, data)
        return found

    def seal(self) -> None:
        """One rename takes the lines out of `timings.jsonl`, so none is lost or counted twice."""
        if not self.exists():
            return
        with self._locked(fcntl.LOCK_EX):
            self.shard_folder.mkdir(exist_ok=True)
            if self.unsealed.exists():
                taken = (int(x.name[:4]) for x in self.shard_folder.glob("[0-9]" * 4 + "*"))
                self.unsealed.rename(self.shard_folder / f"{max(taken, default=0) + 1:04}.jsonl")
            for path in self._uncompressed():
                replace_file(path.with_suffix(".jsonl.xz"), lzma.compress(path.read_bytes()))
            for path in self.shard_folder.glob("*.jsonl"):
                path.unlink()

    def _uncompressed(self) -> list[Path]:
        """Shards whose sealing was cut short."""
        paths = sorted(self.shard_folder.glob("*.jsonl"))
        return [x for x in paths if not x.with_suffix(".jsonl.xz").exists()]

    @contextlib.contextmanager
    def _locked(self, mode: int) -> Iterator[None]:
        """The lock is on the folder, so that a reader creates no file."""
        handle = os.open(self.folder, os.O_RDONLY)
        try:
            fcntl.flock(handle, mode)
            yield
        finally:
            fcntl.flock(handle, fcntl.LOCK_UN)  # a child forked meanwhile shares the lock
            os.close(handle)


@functools.lru_cache(maxsize=64)
def parse_shard(path: Path, data: bytes) -> list[Measurement]:
    try:
        return parse_records(lzma.decompress(data).splitlines(), Measurement.from_json, path)
    except lzma.LZMAError as error:
        raise QuackError(f"{path} is damaged: {error}") from error


def latest_cubins(measurements: Iterable[Measurement]) -> dict[str, str]:
    return {x.kernel: x.cubin for measurement in measurements for x in measurement.entries()}


def current(
    measurements: Sequence[Measurement], cubins: Mapping[str, str] | None = None
) -> list[Measurement]:
    """Without the results of cubins that were replaced, by a later one or by one of `cubins`."""
    latest, kept = latest_cubins(measurements) | dict(cubins or {}), []
    for measurement in measurements:
        pairs = zip(measurement.us, measurement.entries(), strict=True)
        if us := {key: x.result for key, x in pairs if latest[x.kernel] == x.cubin}:
            kept.append(measurement._replace(us=us))
    return kept


def faults(measurements: Iterable[Measurement]) -> dict[str, str]:
    """What went wrong with each kernel, and where, in measurements that are `current`.

    A later time of the same candidate on the same problem clears a fault.
    """
    wrong: dict[tuple[str, str], Entry] = {}
    for measurement in measurements:
        for x in measurement.entries():
            if isinstance(x.result, str):
                wrong[measurement.problem, x.candidate] = x
            else:
                wrong.pop((measurement.problem, x.candidate), None)
    return {
        x.kernel: f"{x.result}, as {x.candidate} on {problem}" for (problem, _), x in wrong.items()
    }


def standings(measurements: Sequence[Measurement]) -> dict[str, float]:
    """One problem's candidates, fastest first, timed on the scale of its first measurement.

    Each measurement is scaled by the candidates that it shares with those before it.
    """
    logs: dict[str, list[float]] = {}
    for measurement in measurements:
        times = {candidate: math.log(us) for candidate, us in measurement.times().items()}
        shifts = [
            x - statistics.fmean(logs[candidate])
            for candidate, x in times.items()
            if candidate in logs
        ]
        shift = statistics.median(shifts or [0])
        for candidate, x in times.items():
            logs.setdefault(candidate, []).append(x - shift)
    means = {candidate: math.exp(statistics.fmean(x)) for candidate, x in logs.items()}
    return dict(sorted(means.items(), key=lambda item: item[1]))
