"""Run a few installed kernels of each family under compute-sanitizer, on a Hopper GPU.

    python scripts/sanitize.py [--tool memcheck] [--family gemv] [--logs FOLDER]

The warp-MMA families run as stand-ins, if their packs are installed. Each tool must also catch an
error that is planted for it, the canary, or its silence on the kernels counts for nothing.

racecheck's reports are summed up in races.txt. With cuobjdump and nvdisasm, each access there has
its instruction, and the nearest barrier or fence on either side of it in the code.
"""

import contextlib
import functools
import os
import shlex
import shutil
import subprocess
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer
from sanitizer import false_races, races
from sanitizer.families import families
from sanitizer.jobs import CANARY, TOOLS, ToolRun, ToolRunner
from sanitizer.verdict import ToolVerdict, judge

from quack_aot.core.archs import DEFAULT_ARCH, STAND_INS
from quack_aot.packs.pack import Pack, shipped_packs

NO_CODE = typer.BadParameter, subprocess.CalledProcessError


def chosen(names: Sequence[str] | None, known: Collection[str], option: str) -> list[str]:
    if unknown := [x for x in names or () if x not in known]:
        raise typer.BadParameter(f"{option} names {unknown[0]!r}; it takes {', '.join(known)}")
    return [x for x in known if not names or x in names]


def plan(tools: Sequence[str] | None, wanted: Sequence[str] | None) -> list[ToolRun]:
    if DEFAULT_ARCH not in shipped_packs():
        raise typer.BadParameter(f"this installation has no pack for {DEFAULT_ARCH}")
    found: dict[str, tuple[str, list[str]]] = {}
    for arch in (DEFAULT_ARCH, *STAND_INS):
        if folder := shipped_packs().get(arch):
            found |= {name: (arch, x) for name, x in families(Pack(folder)).items()}
        elif not wanted:
            print(f"No pack for {arch} is installed, so its warp-MMA family is left out.")
    names, jobs = chosen(wanted, found, "--family"), []
    for tool in chosen(tools, TOOLS, "--tool"):
        jobs += [ToolRun(tool, CANARY, DEFAULT_ARCH), *(ToolRun(tool, x, *found[x]) for x in names)]
    return jobs


def find(sanitizer: str) -> list[str]:
    program, *options = shlex.split(sanitizer)
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    if not (path := shutil.which(program) or shutil.which(program, path=toolkit)):
        raise typer.BadParameter(f"{program} is neither on the PATH nor in {toolkit}")
    return [path, *options]


def print_table(results: Sequence[tuple[ToolRun, ToolVerdict]]) -> None:
    print(f"{'tool':<11}{'family':<15}{'kernels':>8}{'cases':>8}{'errors':>8}")
    blind = {job.tool for job, x in results if job.family == CANARY and not x.passed}
    for job, x in results:
        word = "FAILED" if not x.passed else "unproven" if job.tool in blind else "ok"
        counts = f"{f'{x.kernels}/{len(job.kernels)}':>8}{x.cases:>8}{x.reports.total():8}"
        if job.family == CANARY:
            counts, word = " " * len(counts), "caught" if x.passed else word
        print(f"{job.tool:<11}{job.family:<15}{counts}  {word}")
        for kind, count in x.reports.most_common():
            first, *others = sorted(x.blamed[kind])
            print(f"    {count} x {kind}, in {first}{f' and {len(others)} more' * bool(others)}")
        if x.false_reports:
            print(f"    {x.false_reports} reports are of the false kind; see false_races.py")
        for fault in x.faults:
            print(f"    {fault}")


@functools.cache
def code_of(arch: str, kernel: str) -> races.Code:
    (cuobjdump,) = find("cuobjdump")
    return races.disassemble(cuobjdump, shipped_packs()[arch] / "kernels" / f"{kernel}.fatbin")


def is_false(job: ToolRun, message: str) -> bool:
    """With no instructions to go by, a report stands."""
    with contextlib.suppress(*NO_CODE):
        is_known = job.family == false_races.FAMILY
        return is_known and false_races.is_false_race(message, functools.partial(code_of, job.arch))
    return False


def race_lines(job: ToolRun, log: str, folder: Path) -> Iterator[str]:
    """It also saves each blamed kernel's whole code in the folder."""
    found = races.races_in(log)
    for kernel in sorted({x.kernel for x in found}):
        yield f"{kernel}, of {job.family}"
        code: races.Code = {}
        try:
            code = code_of(job.arch, kernel)
            listing = "".join(f"{races.spelt(code, x)}\n" for x in code)
            (folder / f"{job.arch}-{kernel}.sass").write_text(listing)
        except NO_CODE as error:
            yield f"  no instructions: {getattr(error, 'stderr', '').strip() or error}"
        own = {race: x for race, x in found.items() if race.kernel == kernel}
        yield from (f"  {x}" for x in races.summary(own, code))


def main(
    tool: Annotated[list[str] | None, typer.Option(help="Only this one. Repeatable.")] = None,
    family: Annotated[list[str] | None, typer.Option(help="Only this one. Repeatable.")] = None,
    logs: Annotated[Path, typer.Option(help="The folder for full logs.")] = Path("build/sanitize"),
    jobs: Annotated[int | None, typer.Option(min=1, help="Processes. Default: the cores.")] = None,
    budget: Annotated[
        float, typer.Option(min=0, help="Seconds after which a process skips its optional cases.")
    ] = 8,
    timeout: Annotated[
        float, typer.Option(min=0, help="Seconds after which a process is stopped, and fails.")
    ] = 90,
    sanitizer: Annotated[
        str, typer.Option(help="The program, with any further options.")
    ] = "compute-sanitizer",
) -> None:
    """Run a few kernels of each family under memcheck, racecheck and synccheck."""
    planned, runner = plan(tool, family), ToolRunner(find(sanitizer), logs, budget, timeout)
    logs.mkdir(parents=True, exist_ok=True)
    statuses, results = runner.run(planned, jobs or len(os.sched_getaffinity(0))), []
    raced: list[str] = []
    for job, status in zip(planned, statuses, strict=True):
        log, output = (x.read_text(errors="replace") for x in runner.logs(job))
        results.append((job, judge(job, log, output, status, functools.partial(is_false, job))))
        if job.tool == "racecheck" and job.family != CANARY:
            raced += race_lines(job, f"{log}\n{output}", logs)
    print_table(results)
    if any(job.tool == "racecheck" for job in planned):
        (logs / "races.txt").write_text(text := "".join(f"{x}\n" for x in raced))
        print(f"\n{text}\n" * bool(text), end="")
    failed = sum(not x.passed for _, x in results)
    print(f"{failed} of {len(results)} failed. The logs are in {logs}")
    raise typer.Exit(bool(failed))


if __name__ == "__main__":
    typer.run(main)
