"""`quack-aot tune module:function`: survey, compile, check, race, and write the winners."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from quack_aot.core.dispatch import Dispatcher
from quack_aot.core.errors import QuackError
from quack_aot.core.files import digest
from quack_aot.core.gpu import Gpu
from quack_aot.core.pack import Pack, shipped_packs
from quack_aot.core.problem import GemmProblem
from quack_aot.core.progress import console, track
from quack_aot.core.table import Table

from ..pool import Failure
from ..tuner.budget import Budget
from ..tuner.output import how_to_use, update_pack
from ..tuner.session import Job, Machine, check_destination, packs_ahead, scratch_folder
from ..tuner.stock import Stock
from ..tuner.verdict import judge, usual_noise
from . import tasks
from .contest import Contest, Referee
from .errands import Ask, Journal, worker
from .report import Outcome
from .space import Space
from .target import load_space

MAX_SHAPES_A_KEY = 8
SURVEY_SHARE = COMPILE_SHARE = 0.6
"""Of what is left of the budget."""


def tune_function(
    target: str, shapes: Sequence[GemmProblem], job: Job, machine: Machine, budget: Budget
) -> Outcome:
    """Add the winner of each of the shapes' keys to the job's pack, and print the report.

    After a Ctrl-C it writes those that it has, and then raises KeyboardInterrupt.
    """
    assert job.out is not None
    space, shipped = load_space(target), Pack(shipped_packs()[machine.gpu.arch])
    ahead = packs_ahead(job.out, shipped.arch)
    gpu = Dispatcher(shipped, machine.gpu, ahead).gpu
    check_destination(job, gpu, ahead)
    cubins = job.folders.cubins if machine.has_compiler else None
    stock = Stock([shipped, *ahead], cubins, job.cold, machine.compile)
    name = space.name.replace(":", ".")
    journal = Journal(job.folders.build / "functions" / gpu.slug / f"{name}.jsonl", job.cold)
    own = [x for x in ahead if x.folder == job.out / gpu.arch and gpu.slug in x.gpus]
    before = own[0].table(gpu.slug).functions.get(space.name, {}) if own else {}
    setup = tasks.Setup(target, [x.folder for x in ahead], job.objective, machine.uuid)
    outcome, interrupted = Outcome(space.name, gpu.name, job.objective), False

    with scratch_folder(job.folders.build) as scratch:
        try:
            with outcome.timed(), worker(setup, budget.after(SURVEY_SHARE)) as ask:
                survey_all(ask, shapes, outcome)
            fetch_kernels(stock, outcome, budget.after(COMPILE_SHARE))
            new = [x for x in outcome.kernels() if x not in shipped.kernels]
            setup = setup._replace(packs=[stock.write(scratch / "pack", new), *setup.packs])
            with outcome.timed(), worker(setup, budget.end) as ask:
                referee = Referee(ask, journal, stock, f"{job.objective} {source_of(space)}")
                race_all(referee, new, before, outcome)
        except KeyboardInterrupt:
            interrupted = outcome.unfinished = True
        settle(outcome.contests)
        print(outcome, flush=True)
        if outcome.tuned:
            write_winners(outcome, job.out, gpu, stock, shipped)
            outcome.save(job.out, f"report-{gpu.slug}-{name}", scratch)
    if interrupted:
        raise KeyboardInterrupt
    return outcome


def source_of(space: Space) -> str:
    """A change to the function's file makes its timings stale."""
    file = inspect.getsourcefile(inspect.unwrap(space.function))
    return f"{space.name} {digest(Path(file).read_bytes()) if file else ''}"


def survey_all(ask: Ask, problems: Sequence[GemmProblem], outcome: Outcome) -> None:
    """A key that several shapes share is timed on some of them together, from least to largest."""
    shapes: dict[str, dict[object, GemmProblem]] = {}
    for problem in problems:
        found = ask(tasks.find_key, problem)
        key, cause = (None, found.reason) if isinstance(found, Failure) else found
        if key is None:
            outcome.failed[str(problem)] = cause
        else:
            shapes.setdefault(key, {}).setdefault(problem[:6], problem)
    for key, own in track(shapes.items(), "survey"):
        ordered = sorted(own.values(), key=lambda x: x.m * x.n * x.k)
        places = (i * (len(own) - 1) // (MAX_SHAPES_A_KEY - 1) for i in range(MAX_SHAPES_A_KEY))
        sample = [ordered[i] for i in dict.fromkeys(places)]
        if isinstance(found := ask(tasks.survey, sample), tasks.Survey):
            outcome.contests.append(
                Contest(key, sample, found.kernels, found.table, found.left_out)
            )
        else:
            outcome.failed[key] = found.reason if isinstance(found, Failure) else found


def fetch_kernels(stock: Stock, outcome: Outcome, until: float) -> None:
    if (lacking := [x for x in outcome.kernels() if x not in stock.kernels]) and stock.cubins:
        console.print(f"compiling {len(lacking)} kernels, unless they are cached")
        stock.fetch(lacking, until)
    why = "not baked, and there is no compiler: pip install 'quack-aot[tune]'"
    why = "not compiled within the budget" if stock.cubins else why
    faults = {x: stock.failed.get(x, why) for x in lacking if x not in stock.kernels}
    outcome.unfinished |= bool(stock.cubins and set(faults) - set(stock.failed))
    for contest in outcome.contests:
        contest.drop_users(faults)


def race_all(referee: Referee, new: list[str], before: dict[str, str], outcome: Outcome) -> None:
    faults = {x: fault for x in track(new, "check") if (fault := referee.edge_fault(x))}
    for contest in track(outcome.contests, "race"):
        contest.drop_users(faults)
        try:
            if not contest.kernels:
                raise QuackError("none of its configs is left")
            referee.run(contest, before.get(contest.key))
        except QuackError as error:
            outcome.failed[contest.key] = str(error)


def settle(contests: Sequence[Contest]) -> None:
    """The best of a first race wins only if it took the second by more than the noise."""
    usual = usual_noise(pair for x in contests for pair in x.second.values())
    for x in contests:
        if x.second and judge(x.second[x.old], x.second[x.best], usual).wins:
            x.winner = x.best


def write_winners(outcome: Outcome, out: Path, gpu: Gpu, stock: Stock, shipped: Pack) -> None:
    winners = {x.key: x.winner for x in outcome.contests if x.winner}
    kernels = {name for x in outcome.contests for name in x.kernels.get(x.winner or "", ())}
    passed = {x: stock.kernels[x].short_hash for x in kernels if x not in shipped.kernels}

    def add(table: Table) -> Table:
        own = {outcome.function: table.functions.get(outcome.function, {}) | winners}
        functions, verified = table.functions | own, table.verified | passed
        return replace(table, functions=functions, verified=verified, objective=outcome.objective)

    print(how_to_use(update_pack(out, gpu, stock, add, kernels)))
