"""Measure: check, then time, each problem's candidates on the GPU. It needs no compiler.

The races run in a worker process, so a candidate that hangs or faults costs only the worker.
"""

import functools
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from quack_aot.core.errors import QuackError
from quack_aot.core.gpu import Gpu
from quack_aot.core.pack import Pack
from quack_aot.core.progress import console, track
from quack_aot.core.settings import force_cache_update, print_autotuning
from quack_aot.runtime.device import Device, use_pack

from ..ops import op_of
from ..pool import Failure, Work, run_tasks
from .folders import Folders
from .timings import Race, append_race, current, faults, read_races, standings
from .turns import local_ordinal

STEP_LIMIT_S = 20
ANCHORS = 3
"""So many of a problem's leaders run beside its new candidates, which ties the races together."""


class Heat(NamedTuple):
    """A race that is still to be run."""

    pack: Path
    problem: str
    options: dict[str, str]
    """Each with the hash of its cubin."""
    kind: str = "time"
    """`tuner.heats` has the others."""
    long: bool = False


@functools.lru_cache(maxsize=1)
def open_device(pack: Path) -> Device:
    import torch  # noqa: PLC0415

    torch.cuda.set_device(local_ordinal())
    return use_pack(local_ordinal(), pack)


def run_heat(heat: Heat, report: Callable[[Any], None]) -> Race:
    from quack_aot.harness import timer  # noqa: PLC0415  (it loads torch)

    open_device(heat.pack)
    report(timer.BASELINE)  # from here on, a failure is this problem's and not the GPU's
    trial = op_of(heat.problem).trial(heat.problem)
    effort = timer.LONG if heat.long else timer.TUNING
    results = timer.tuning_race(trial, list(heat.options), report, effort)
    baseline_us = results.pop(timer.BASELINE)
    assert isinstance(baseline_us, float)
    us = {f"{x}@{heat.options[x]}": y for x, y in results.items()}
    return Race(heat.problem, baseline_us, us, heat.long)


def measure(
    folders: Folders,
    gpu: Gpu,
    cold: bool = False,
    seconds: float | None = None,
    long: bool = False,
    work: Work = run_heat,
    limit_s: float = STEP_LIMIT_S,
) -> dict[str, str]:
    """Append the missing races to the GPU's timings, for at most `seconds`. Returns the faults."""
    path, start = folders.timings(gpu), time.monotonic()
    folders.note_gpu(gpu)
    heats = plan_heats(folders, [] if cold or force_cache_update() else read_races(path), long)
    for heat, result in track(run_tasks(work, heats, 1, limit_s), "measure", len(heats)):
        if isinstance(result, Failure):
            if result.step not in heat.options or result.killed:
                raise QuackError(f"measuring {heat.problem} failed: {result.reason}")
            heats[:] = without(heat, result.step, [heat, *heats])
            key = f"{result.step}@{heat.options[result.step]}"
            result = Race(heat.problem, None, {key: result.reason.splitlines()[0]})
        append_race(path, result)
        announce(result)
        if seconds is not None and time.monotonic() - start > seconds:
            console.print(f"time is up, with {len(heats)} problems left; a rerun resumes")
            break
    found = faults(current(read_races(path)))
    for kernel, fault in found.items():
        console.print(f"{kernel}: {fault}")
    return found


def announce(race: Race) -> None:
    for x in race.entries() if print_autotuning() else ():
        outcome = x.result if isinstance(x.result, str) else f"{x.result:.2f} us"
        console.print(f"{race.problem} {x.option}: {outcome}")


def plan_heats(folders: Folders, races: list[Race], long: bool) -> list[Heat]:
    """The candidates that have no result for today's cubin, each problem's with its anchors.

    A short race does not stand for a `long` one.
    """
    kernels = Pack(folders.candidate_pack).kernels
    earlier = defaultdict(list)
    for race in current(races, {name: x.short_hash for name, x in kernels.items()}):
        earlier[race.problem].append(race)
    broken = {x.cubin for race in races if race.baseline_us is None for x in race.entries()}
    heats = []
    for problem, options in folders.load("prune")["candidates"].items():
        built = {x: kernels.get(op_of(problem).kernel_of(problem, x)) for x in options}
        hashes = {x: y.short_hash for x, y in built.items() if y and y.short_hash not in broken}
        enough = [race for race in earlier[problem] if race.long or not long]
        known = {x.option for race in enough for x in race.entries()}
        if new := [x for x in hashes if x not in known]:
            anchors = [x for x in standings(earlier[problem]) if x in hashes][:ANCHORS]
            entered = {x: hashes[x] for x in (*anchors, *new)}
            heats.append(Heat(folders.candidate_pack, problem, entered, long=long))
    return heats


def without(failed: Heat, option: str, heats: list[Heat]) -> list[Heat]:
    """The heats without the cubin that hung or faulted: each such run costs a new process."""
    cubin = failed.options[option]
    rest = [x._replace(options={k: v for k, v in x.options.items() if v != cubin}) for x in heats]
    return [heat for heat in rest if heat.options]
