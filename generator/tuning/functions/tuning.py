"""`quack-aot tune module:function`: survey, compile, check, measure, and write the winners."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from quack_aot.core.errors import QuackError
from quack_aot.core.files import digest
from quack_aot.core.gpu import Gpu
from quack_aot.core.problem import GemmProblem
from quack_aot.core.progress import console, track
from quack_aot.dispatch.dispatcher import Dispatcher
from quack_aot.packs.pack import Pack, shipped_packs
from quack_aot.packs.table import Table

from ...toolchain.pool import Failure
from ..runner.intruders import GpuInUseError
from ..runner.kernel_cache import KernelCache
from ..runner.output import how_to_use, update_pack
from ..runner.store import FunctionResults
from ..tune.budget import Budget
from ..tune.session import Machine, TuneJob, check_destination, packs_ahead, scratch_folder
from ..tune.verdict import judge, usual_noise
from . import tasks
from .asking import Ask, asking
from .key_tuning import KeyResults, KeyTuner
from .report import FunctionReport
from .space import Space
from .target import load_space

MAX_SHAPES_A_KEY = 8
SURVEY_SHARE = COMPILE_SHARE = 0.6
"""The share of the remaining budget that each step may take."""


def tune_function(
    target: str, shapes: Sequence[GemmProblem], job: TuneJob, machine: Machine, budget: Budget
) -> FunctionReport:
    """Add the winner of each of the shapes' keys to the job's pack, and print the report.

    After a Ctrl-C it writes those that it has, and then raises KeyboardInterrupt.
    """
    assert job.out is not None
    space, shipped = load_space(target), Pack(shipped_packs()[machine.gpu.arch])
    ahead = packs_ahead(job.out, shipped.arch)
    gpu = Dispatcher(shipped, machine.gpu, ahead).gpu
    check_destination(job, gpu, ahead)
    cubins = job.folders.cubins if machine.has_compiler else None
    kernel_cache = KernelCache([shipped, *ahead], cubins, job.cold, machine.compile)
    name = space.name.replace(":", ".")
    store = FunctionResults(job.folders, gpu, name, job.cold)
    own = [x for x in ahead if x.folder == job.out / gpu.arch and gpu.slug in x.gpus]
    before = own[0].table(gpu.slug).functions.get(space.name, {}) if own else {}
    setup = tasks.Setup(target, [x.folder for x in ahead], job.objective, machine.uuid)
    outcome, interrupted = FunctionReport(space.name, gpu.name, job.objective), False

    with scratch_folder(job.folders.build) as scratch:
        try:
            with outcome.timed(), asking(setup, budget.after(SURVEY_SHARE)) as ask:
                survey_all(ask, shapes, outcome)
            fetch_kernels(kernel_cache, outcome, budget.after(COMPILE_SHARE))
            new = [x for x in outcome.kernels() if x not in shipped.kernels]
            setup = setup._replace(packs=[kernel_cache.write(scratch / "pack", new), *setup.packs])
            with outcome.timed(), asking(setup, budget.end) as ask:
                tuner = KeyTuner(ask, store, kernel_cache, f"{job.objective} {source_of(space)}")
                measure_all(tuner, new, before, outcome)
        except KeyboardInterrupt:
            interrupted = outcome.unfinished = True
        settle(outcome.keys)
        print(outcome, flush=True)
        if outcome.tuned:
            write_winners(outcome, job.out, gpu, kernel_cache, shipped)
            outcome.save(job.out, f"report-{gpu.slug}-{name}", scratch)
    if interrupted:
        raise KeyboardInterrupt
    return outcome


def source_of(space: Space) -> str:
    """A change to the function's file makes its timings stale."""
    file = inspect.getsourcefile(inspect.unwrap(space.function))
    return f"{space.name} {digest(Path(file).read_bytes()) if file else ''}"


def survey_all(ask: Ask, problems: Sequence[GemmProblem], outcome: FunctionReport) -> None:
    """A key that several shapes share is timed on some of them together, from least to largest."""
    shapes: dict[str, dict[object, GemmProblem]] = {}
    for problem in problems:
        found = ask(tasks.find_key, problem)
        key, cause = (None, found.reason) if isinstance(found, Failure) else found
        if key is None:
            outcome.failed[str(problem)] = cause
        else:
            shapes.setdefault(key, {}).setdefault(
                (problem.m, problem.n, problem.k, problem.batch, problem.dtype, problem.layout),
                problem,
            )
    for key, own in track(shapes.items(), "survey"):
        ordered = sorted(own.values(), key=lambda x: x.m * x.n * x.k)
        places = (i * (len(own) - 1) // (MAX_SHAPES_A_KEY - 1) for i in range(MAX_SHAPES_A_KEY))
        sample = [ordered[i] for i in dict.fromkeys(places)]
        if isinstance(found := ask(tasks.survey, sample), tasks.Survey):
            outcome.keys.append(KeyResults(key, sample, found.kernels, found.table, found.left_out))
        else:
            outcome.failed[key] = found.reason if isinstance(found, Failure) else found


def fetch_kernels(kernel_cache: KernelCache, outcome: FunctionReport, until: float) -> None:
    if (
        lacking := [x for x in outcome.kernels() if x not in kernel_cache.kernels]
    ) and kernel_cache.cubins:
        console.print(f"compiling {len(lacking)} kernels, unless they are cached")
        kernel_cache.fetch(lacking, until)
    why = "not baked, and there is no compiler: pip install 'quack-aot[tune]'"
    why = "not compiled within the budget" if kernel_cache.cubins else why
    faults = {x: kernel_cache.failed.get(x, why) for x in lacking if x not in kernel_cache.kernels}
    outcome.unfinished |= bool(kernel_cache.cubins and set(faults) - set(kernel_cache.failed))
    for results in outcome.keys:
        results.drop_users(faults)


def measure_all(
    tuner: KeyTuner, new: list[str], before: dict[str, str], outcome: FunctionReport
) -> None:
    faults = {x: fault for x in track(new, "check") if (fault := tuner.edge_fault(x))}
    for results in track(outcome.keys, "measurement"):
        results.drop_users(faults)
        try:
            if not results.kernels:
                raise QuackError("none of its configs is left")
            tuner.run(results, before.get(results.key))
        except GpuInUseError:
            raise
        except QuackError as error:
            outcome.failed[results.key] = str(error)


def settle(keys: Sequence[KeyResults]) -> None:
    """The best of a first measurement wins only if it took the second by more than the noise."""
    usual = usual_noise(pair for x in keys for pair in x.second.values())
    for x in keys:
        if x.second and judge(x.second[x.old], x.second[x.best], usual).wins:
            x.winner = x.best


def write_winners(
    outcome: FunctionReport, out: Path, gpu: Gpu, kernel_cache: KernelCache, shipped: Pack
) -> None:
    winners = {x.key: x.winner for x in outcome.keys if x.winner}
    kernels = {name for x in outcome.keys for name in x.kernels.get(x.winner or "", ())}
    passed = {x: kernel_cache.kernels[x].short_hash for x in kernels if x not in shipped.kernels}

    def add(table: Table) -> Table:
        own = {outcome.function: table.functions.get(outcome.function, {}) | winners}
        functions, verified = table.functions | own, table.verified | passed
        return replace(table, functions=functions, verified=verified, objective=outcome.objective)

    print(how_to_use(update_pack(out, gpu, kernel_cache, add, kernels)))
