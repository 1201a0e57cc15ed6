"""`tune`: from the GPU present to a pack."""

import enum
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..core.messages import listed
from ..core.ops import OPS, op_named
from ..core.problem import GemmProblem
from ..core.settings import force_cache_update
from ..packs.pack import shipped_packs
from ..workloads.shapes import is_plain_gemm, read_shapes, read_workload
from ..workloads.workload import Workload
from . import options, stages

if TYPE_CHECKING:
    from quack_aot.generator.tuning.tune.budget import Budget
    from quack_aot.generator.tuning.tune.session import Machine, TuneJob

OUT = Path("tuned")
Objective = enum.Enum("Objective", {x: x for x in ("time", "energy", "edp")})  # type: ignore[misc]
ObjectiveOption = Annotated[Objective, typer.Option(help="edp is energy times time.")]


def path_option(text: str) -> typer.models.OptionInfo:
    return typer.Option(help=text, show_default=False)


def tune(
    function: Annotated[
        str | None,
        typer.Argument(help="module:function, to time the configs of its @autotune."),
    ] = None,
    shapes: Annotated[
        Path | None, path_option("A record, or a CSV of M, N, K. Default: a whole cost model.")
    ] = None,
    out: Annotated[Path | None, path_option(f"The pack's folder. Default: {OUT}.")] = None,
    tables: Annotated[
        Path | None, path_option("In a checkout: write the table here, and no pack.")
    ] = None,
    op: Annotated[list[str] | None, typer.Option(help=f"Only this op: {', '.join(OPS)}.")] = None,
    budget: Annotated[str, typer.Option(help="The whole command's time: 90s, 10m, 1h.")] = "10m",
    objective: ObjectiveOption = Objective["time"],
    cold: stages.Cold = False,
    from_nothing: Annotated[
        bool, typer.Option("--from-nothing", help="Start from the priors, not from a table.")
    ] = False,
    candidates: Annotated[
        Path | None, path_option("A pack of more kernels, as `compile` writes it.")
    ] = None,
    problems: Annotated[
        int | None, typer.Option(min=1, help="End the search once each op has measured so many.")
    ] = None,
    cache: Annotated[
        Path | None, path_option("Cubins and timings. Default: ~/.cache/quack_aot, or build.")
    ] = None,
) -> None:
    """Tune for the GPU present, and write a pack for QUACK_AOT_PACKS."""
    from quack_aot.generator.tuning.tune.budget import Budget, parse_budget

    clock = Budget(parse_budget(budget))  # the imports count too
    os.environ.pop("QUACK_AOT_RECORD", None)  # the tuner's problems are no part of a workload
    from quack_aot.generator.spaces.ops import named_ops
    from quack_aot.generator.tuning.runner.folders import Folders
    from quack_aot.generator.tuning.runner.ranks import is_launched
    from quack_aot.generator.tuning.tune import run
    from quack_aot.generator.tuning.tune.session import TuneJob

    if out and tables:
        raise ValueError("--out writes a pack and --tables a checkout's table: give one of them")
    if shapes and problems:
        raise ValueError("--problems counts the problems that are drawn, and --shapes draws none")
    if function and (tables or op or from_nothing or candidates or problems):
        raise ValueError(
            "a function takes none of --tables, --op, --from-nothing, --candidates and --problems"
        )
    ops = list(named_ops(op or ()))
    cache = cache or (stages.BUILD if tables else default_cache())
    job = TuneJob(
        Folders(cache, tables or cache / "tables"),
        None if tables else out or OUT,
        (),
        ops,
        objective.value,
        cold or force_cache_update(),
        from_nothing,
        candidates,
        problems,
    )

    def load(job: TuneJob) -> TuneJob:
        if tables and not tables.is_dir():
            raise ValueError(f"--tables is {tables}, which is no folder")
        if not shapes:
            return job
        workload = workload_of(shapes, ops)
        return replace(job, shapes=[*workload.calls], workload=workload)

    if function:
        run_function(function, shapes, job, clock)
    elif is_launched():
        run.tune(job, present_machine(objective.value), clock, load)
    else:
        run.tune(load(job), present_machine(objective.value), clock)


def run_function(target: str, shapes: Path | None, job: "TuneJob", clock: "Budget") -> None:
    from quack_aot.generator.tuning.functions.tuning import tune_function
    from quack_aot.generator.tuning.runner.ranks import is_launched

    from ..core.errors import QuackError

    if not (own := gemms_of(shapes) if shapes else []):
        raise ValueError(f"tuning {target} needs --shapes, with at least one GEMM")
    if is_launched():
        raise ValueError("a function is tuned by one process: run it without torchrun")
    if not tune_function(target, own, job, present_machine(job.objective), clock).tuned:
        raise QuackError(f"no key of {target} was tuned")


def gemms_of(path: Path) -> list[GemmProblem]:
    """The shapes that a function is tuned on. It is given plain A and B, whatever the file says."""
    problems = read_shapes(path, options.say)
    gemms = [x for x in problems if isinstance(x, GemmProblem)]
    if others := [x for x in problems if not isinstance(x, GemmProblem)]:
        options.say(f"{path}: a function is tuned on GEMMs, so this ignored {listed(others)}")
    if formed := [x for x in gemms if not is_plain_gemm(x)]:
        what = "the epilogue, groups or FP8"
        options.say(f"{path}: a function gets plain A and B, without {what} of {listed(formed)}")
    return gemms


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "quack_aot"


def workload_of(path: Path, ops: Sequence[str]) -> Workload:
    from quack_aot.generator.spaces.ops.problems import dispatched

    from ..ops.tuned_problem import tuned_problem

    workload = read_workload(path, options.say)
    if not workload.is_recorded:
        tuned = {x: tuned_problem(x) for x in workload.calls}
        if untuned := [x for x in tuned if tuned[x] is None]:
            options.say(f"{path}: ignored {listed(untuned)}, as no tuned kernel runs such a shape")
        calls = {x: count for x, count in workload.calls.items() if tuned[x]}
        workload = workload._replace(calls=calls).renamed(tuned.get)
    workload = workload.renamed(dispatched)
    if not (own := {x: count for x, count in workload.calls.items() if op_named(x).name in ops}):
        raise ValueError(f"{path} has no shape of {' or '.join(ops)} to tune")
    return workload._replace(calls=own)


def present_machine(objective: str = "time") -> "Machine":
    """It opens only the shipped pack: QUACK_AOT_PACKS may name the one that is still to come."""
    from quack_aot.generator.tuning.runner.turns import gpu_uuid, local_ordinal
    from quack_aot.generator.tuning.tune.session import Machine

    from ..generator.toolchain.cache import has_compiler
    from ..runtime.device import Device, arch_for

    options.require_gpu("tune")
    ordinal = local_ordinal()
    arch = arch_for(ordinal) or ""
    gpu, uuid = Device(ordinal, shipped_packs().get(arch)).gpu, gpu_uuid(ordinal)
    if objective != "time":
        from ..testing.energy import open_meter

        open_meter(uuid)
    return Machine(gpu, uuid, has_compiler())
