"""`quack-aot tune module:function`: survey, compile, check, race, and write the winners."""

import inspect
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from quack_aot.core.errors import QuackError
from quack_aot.core.files import digest
from quack_aot.core.gpu import Gpu
from quack_aot.core.layers import open_packs
from quack_aot.core.pack import Pack, shipped_packs
from quack_aot.core.problem import GemmProblem
from quack_aot.core.progress import console, track
from quack_aot.core.settings import pack_folders
from quack_aot.core.shapes import Problem
from quack_aot.core.table import Table

from ..pool import Failure
from ..toolchain.cache import has_compiler
from ..tuner.budget import Budget
from ..tuner.output import old_pack, update_pack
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
    target: str,
    shapes: Sequence[Problem],
    gpu: Gpu,
    out: Path,
    cache: Path,
    budget: Budget,
    cold: bool = False,
) -> Outcome:
    """Add the winner of each of the shapes' keys to the pack in `out`."""
    space, old = load_space(target), old_pack(out, gpu.arch)
    if not (problems := [x for x in shapes if isinstance(x, GemmProblem)]):
        raise ValueError(f"tuning {target} needs --shapes with at least one GEMM")
    others = [x for x in pack_folders() if x.resolve() not in (out.resolve(), old and old.folder)]
    layers = [old.folder, *others] if old else others
    shipped = Pack(shipped_packs()[gpu.arch])
    cubins = cache / "cubins" if has_compiler() else None
    stock = Stock([shipped, *open_packs(layers, gpu.arch)], cubins, cold)
    journal = Journal(
        cache / "functions" / gpu.slug / f"{space.name.replace(':', '.')}.jsonl", cold
    )
    before = old.table(gpu.slug).functions if old and gpu.slug in old.gpus else {}
    outcome = Outcome(space.name, gpu.name, [], {}, out)

    try:
        with worker(tasks.Setup(target, layers), budget.after(SURVEY_SHARE)) as ask:
            survey_all(ask, problems, outcome)
    except TimeoutError:
        outcome.unfinished = True
    fetch_kernels(stock, outcome, budget.after(COMPILE_SHARE))
    new = sorted({x for each in outcome.contests for y in each.kernels.values() for x in y})
    new = [x for x in new if x not in shipped.kernels]
    try:
        with tempfile.TemporaryDirectory(prefix="quack-aot-") as folder:
            setup = tasks.Setup(target, [stock.write(Path(folder), new), *layers])
            with worker(setup, budget.end) as ask:
                referee = Referee(ask, journal, stock, source_of(space))
                race_all(referee, new, before.get(space.name, {}), outcome)
    except TimeoutError:
        outcome.unfinished = True
    settle(outcome.contests)
    write_winners(outcome, gpu, stock, new)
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
    wanted = dict.fromkeys(x for each in outcome.contests for y in each.kernels.values() for x in y)
    if (lacking := [x for x in wanted if x not in stock.kernels]) and stock.cubins:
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
    usual = usual_noise(pair for x in contests for pair in x.second_us.values())
    for x in contests:
        if x.second_us and judge(x.second_us[x.old], x.second_us[x.best], usual).wins:
            x.winner = x.best


def write_winners(outcome: Outcome, gpu: Gpu, stock: Stock, checked: list[str]) -> None:
    winners = {x.key: x.winner for x in outcome.contests if x.winner}
    kernels = {name for x in outcome.contests for name in x.kernels.get(x.winner or "", ())}
    passed = {x: stock.kernels[x].short_hash for x in checked if x in kernels}

    def add(table: Table) -> Table:
        own = table.functions.get(outcome.function, {}) | winners
        functions = table.functions | {outcome.function: own}
        return replace(table, functions=functions, verified=table.verified | passed)

    if winners:
        update_pack(outcome.out, gpu, stock, add, kernels)
