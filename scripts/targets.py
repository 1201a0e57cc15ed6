"""Measure how good the tuner is. docs/tuning.md has the commands. A rerun resumes."""

import contextlib
import functools
import json
import math
import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import typer

from quack_aot.cli.tune import present_machine
from quack_aot.core.archs import DEFAULT_ARCH
from quack_aot.core.dispatch import Dispatcher
from quack_aot.core.files import replace_file
from quack_aot.core.pack import Pack, shipped_packs
from quack_aot.core.workloads import benchmark_suite
from quack_aot.generator.ops import gemm
from quack_aot.generator.ops.problems import Chooser, floor_us
from quack_aot.generator.stages.folders import Folders
from quack_aot.generator.stages.measure import open_device
from quack_aot.generator.stages.space import space_of
from quack_aot.generator.stages.timings import standings
from quack_aot.generator.tuner.budget import Budget, parse_budget
from quack_aot.generator.tuner.crew import LocalLane
from quack_aot.generator.tuner.finals import Pair, duels, play_off, race_again
from quack_aot.generator.tuner.for_shapes import ShapesGoal
from quack_aot.generator.tuner.heats import TIME
from quack_aot.generator.tuner.session import Job, Session, scratch_folder
from quack_aot.generator.tuner.stock import Stock
from quack_aot.generator.tuner.study import Study
from quack_aot.harness import timer

GROUP = "gemm_bf16_nt"
RACE_OPTIONS = 60
SCREEN_OPTIONS, SCREEN_CALLS = 100, 3
CACHE = Path("build/targets")

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@contextlib.contextmanager
def session_for(job: Job, budget: Budget) -> Iterator[Session]:
    machine = present_machine()._replace(has_compiler=False)
    with scratch_folder(job.folders.build) as scratch:
        session = Session(
            job, machine, budget, [LocalLane(machine.run_heat, machine.uuid)], scratch
        )
        with session.crew:
            yield session


def job_in(cache: Path, pack: Path) -> Job:
    return Job(Folders(cache, cache / "tables"), cache / "unused", candidates=pack)


def speeds(session: Session, pairs: list[Pair]) -> dict[Pair, float]:
    """The old choice's time over the new one's, in a second race."""
    race_again(session, pairs, session.budget.end)
    found = duels(session, pairs)
    ratios = {x: math.exp(duel.verdict.gain) for x, duel in found.items() if duel.old}
    return {x: ratios.get(x, 1.0) for x in pairs if x in ratios or x.old == x.new}


@app.command()
def table(pack: Path, budget: str = "1m", cache: Path = CACHE) -> None:
    """A pack's speed on gemm.csv, as a share of the shipped table's."""
    with session_for(job_in(cache / "table", pack), Budget(parse_budget(budget))) as session:
        old, new = (Chooser(Dispatcher(x, session.gpu)) for x in (session.base, Pack(pack)))
        regimes = {str(problem): regime for regime, problem in benchmark_suite()}
        found = speeds(session, [Pair(x, old(x), new(x)) for x in regimes])
    for x, speed in found.items():
        print(f"{x.problem:<44}{speed:.3f}  {x.old} -> {x.new}")
    for regime in (*dict.fromkeys(regimes.values()), "all"):
        if own := [y for x, y in found.items() if regime in (regimes[x.problem], "all")]:
            mean = statistics.geometric_mean(own)
            print(f"{regime:<8}{len(own):4} shapes: {mean:.1%} of the speed; worst {min(own):.1%}")


@app.command("compile")
def compile_space(pack: Path, cubins: Path = Path("build/cubins")) -> None:
    """With no GPU: the pack of every kernel that `pruning` races."""
    kernels = [
        x for x, y in space_of(gemm, DEFAULT_ARCH).items() if gemm.group(x) == GROUP and not y
    ]
    stock = Stock([Pack(shipped_packs()[DEFAULT_ARCH])], cubins)
    stock.fetch(kernels)
    stock.write(pack, built := [x for x in kernels if x in stock.kernels])
    print(f"packed {len(built)} of {len(kernels)} kernels")


@app.command()
def pruning(
    pack: Path,
    shapes: int = 30,
    most_us: float = 40,
    finalists: int = 1000,
    within: float = 1.25,
    budget: str = "30m",
    cache: Path = CACHE,
) -> None:
    """The winner of `tune --shapes` against that of the whole space, on gemm.csv's `nt` shapes.

    Only shapes whose floor is under MOST_US are taken. Every option is timed briefly, and the
    FINALISTS fastest then race. So do the option that the model likes best for each kernel, and all
    that it prices WITHIN so many times its best.
    """
    clock, gpu = Budget(parse_budget(budget)), present_machine().gpu
    names = [str(x) for _, x in benchmark_suite() if str(x.group) == GROUP]
    names = [x for x in names if floor_us(x, gpu) < most_us]
    names = list(dict.fromkeys(names[i * len(names) // shapes] for i in range(shapes)))
    with session_for(replace(job_in(cache / "pruned", pack), shapes=names), clock) as session:
        (goal := ShapesGoal(session)).search()
        winners = {x.problem: x.after for x in goal.finish().rows}
        pruned = {x: len(standings(session.ledger.by_problem[x])) for x in names}

    results = []
    with session_for(job_in(cache / "whole", pack), clock) as session:
        study = Study(session, "gemm")
        for name in names:
            if time.monotonic() > clock.end:
                break
            prices = relative_prices(study, name)
            order = screened(pack, name, list(prices), cache / "screened")
            bests = {gemm.kernel_of(name, x): x for x in reversed(prices)}.values()
            liked = [x for x in prices if prices[x] < within]
            raced = race_all(session, name, winners[name], [*order[:finalists], *liked, *bests])
            best = next(iter(play_off(session, [name], clock.end)[name]), None)
            if not (best and (speed := speeds(session, [Pair(name, winners[name], best)]))):
                continue
            results.append((*speed.values(), pruned[name], raced, len(order)))
            print(
                "{:<40}{:.3f} {:5}; {:5} of {:5}".format(name, *results[-1]),
                winners[name],
                f"{best}, priced at {prices[best]:.2f}, timed in place {order.index(best) + 1}",
                flush=True,
            )
    if results:
        ratios, few, many, whole = zip(*results, strict=True)
        mean, near = statistics.geometric_mean(ratios), sum(x <= 1.02 for x in ratios)
        print(f"the pruned winner's time over the whole space's: {mean:.3f}")
        print(f"{near} of {len(ratios)} shapes are within 2%; the worst is {max(ratios):.3f}")
        print(f"pruned, {sum(few)} options raced: {sum(few) / sum(whole):.1%} of the space")
        print(f"of the whole space, {sum(whole)} were timed, and {sum(many)} raced")


def relative_prices(study: Study, problem: str) -> dict[str, float]:
    """Of the legal options, over the least, which comes first."""
    menu, _ = study.menu(study.kernels_of(problem))
    prices = study.fitted.price([problem], menu)[0]
    order = prices.argsort(kind="stable")
    return {menu[i][1]: prices[i] / prices[order[0]] for i in order if prices[i] < math.inf}


def screened(pack: Path, problem: str, options: list[str], cache: Path) -> list[str]:
    """The options, from the fastest in a brief timing."""
    if not (path := cache / f"{problem}.json").exists():
        replace_file(path, json.dumps(time_briefly(pack, problem, options)).encode())
    return sorted(options, key=json.loads(path.read_bytes()).__getitem__)


def time_briefly(pack: Path, problem: str, options: list[str]) -> dict[str, float]:
    """Microseconds a call, with no check. One graph holds many options, with an event between."""
    open_device(pack)
    trial, track = gemm.trial(problem), timer.shared_track()
    trial.calls = SCREEN_OPTIONS * SCREEN_CALLS
    trial.ours(options[0])(0)
    marks = {}

    def run(batch: list[str], i: int) -> None:
        if not (i % SCREEN_CALLS):
            marks[batch[i // SCREEN_CALLS]] = [mark()]
        trial.ours(option := batch[i // SCREEN_CALLS])(i)
        if not ((i + 1) % SCREEN_CALLS):
            marks[option].append(mark())

    def mark() -> Any:
        (event := torch.cuda.Event(enable_timing=True, external=True)).record()
        return event

    torch.cuda.synchronize()
    with torch.cuda.stream(track.stream):
        graphs = []  # the GPU runs one while the next is captured
        for first in range(0, len(options), SCREEN_OPTIONS):
            batch = options[first : first + SCREEN_OPTIONS]
            graphs.append(track.capture(functools.partial(run, batch), SCREEN_CALLS * len(batch)))
            track.replay(graphs[-1])
    torch.cuda.synchronize()
    return {x: 1000 * start.elapsed_time(end) / SCREEN_CALLS for x, (start, end) in marks.items()}


def race_all(session: Session, problem: str, anchor: str, options: list[str]) -> int:
    """Returns how many options have raced."""
    known = standings(session.ledger.by_problem[problem])
    new = [x for x in dict.fromkeys(options) if x not in known and x != anchor]
    starts = range(0, len(new), RACE_OPTIONS)
    heats = [(problem, [anchor, *new[i : i + RACE_OPTIONS]]) for i in starts]
    session.crew.run(TIME, heats, session.budget.end)
    return len(standings(session.ledger.by_problem[problem]))


if __name__ == "__main__":
    app()
