"""One run of the tuner, from its job to its report."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from rich.console import RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table as Grid

from quack_aot.core.files import locked
from quack_aot.core.progress import console
from quack_aot.core.table import Table

from ..ops import named_ops
from ..spaces import support
from ..stages.bake import check_coverage, check_numbers
from .budget import Budget
from .crew import LocalLane
from .for_model import ModelGoal
from .for_shapes import ShapesGoal
from .goal import Goal
from .output import how_to_use, update_pack
from .report import write_report
from .session import Job, Machine, Session, scratch_folder
from .team import Team, is_launched

WRITING_S, WRITING_SHARE = 5, 0.15
"""Kept for the pack and the report; its most of the budget."""
INTERRUPTED_S = 22
"""After a Ctrl-C, torchrun waits 30 s."""


def tune(
    job: Job, machine: Machine, budget: Budget, load: Callable[[Job], Job] = lambda job: job
) -> None:
    """After a first Ctrl-C it writes what there is, and then raises KeyboardInterrupt.

    `load` reads the job's files. Only a leader calls it, as other hosts may not have them.
    """
    budget.shorten(budget.left_s - min(WRITING_S, WRITING_SHARE * budget.seconds))
    team = Team(machine.gpu) if is_launched() else None
    lane = LocalLane(machine.run_heat, machine.uuid, machine.limit_s)
    with contextlib.ExitStack() as stack:
        if team:
            stack.enter_context(team.present())
        scratch = stack.enter_context(scratch_folder(job.folders.build))
        if team and team.rank != team.leader:
            count = team.follow(lane, scratch)
            console.print(f"rank {team.rank} ran {count} heats for rank {team.leader}")
            return
        job = load(job)
        session = Session(job, machine, budget, [lane, *(team.lanes() if team else ())], scratch)
        if not machine.has_compiler:
            console.print("no compiler is installed, so only kernels that are baked take part")
        interrupted = False
        with session.crew, showing_progress(session):
            goal: Goal = ShapesGoal(session) if job.shapes else ModelGoal(session)
            try:
                goal.search()
                outcome = goal.finish()
            except KeyboardInterrupt:
                console.print("stopping: what was measured will be written. Ctrl-C again to quit")
                interrupted = True
                session.crew.cancel()
                budget.shorten(INTERRUPTED_S)
                outcome = goal.finish()
        result = write(session, outcome.change)
        print(write_report(session, goal.studies, outcome, job.out or session.ledger.folder))
        print(result, flush=True)
        if interrupted:
            raise KeyboardInterrupt


@contextlib.contextmanager
def showing_progress(session: Session) -> Iterator[None]:
    def line() -> RenderableType:
        budget, ledger, grid = session.budget, session.ledger, Grid.grid(padding=(0, 1))
        bar = ProgressBar(budget.end - budget.start, time.monotonic() - budget.start, width=30)
        races = f"{len(ledger.races) - ledger.earlier} races, {len(ledger.faults)} faults"
        grid.add_row(bar, f"{budget.left_s:.0f} s left; {races}; {session.activity}")
        return grid

    with Live(console=console, get_renderable=line, refresh_per_second=2, transient=True):
        yield


def write(session: Session, change: Callable[[Table], Table] | None) -> str:
    """Returns what to tell the user. A pack is written even if empty, so that it can be named."""
    job, gpu, stock = session.job, session.gpu, session.stock

    def stamped(old: Table) -> Table:
        table = change(old) if change else old
        check_numbers(table)
        passed = filter(session.has_passed, table.named_kernels())
        verified = table.verified | {x: stock.kernels[x].short_hash for x in passed}
        if change and table.source == "estimated":
            table = replace(table, gpu=gpu, source="measured")
        return replace(table, verified=verified, objective=job.objective)

    if job.out:
        news = "" if change else "Nothing was gained. "
        return news + how_to_use(update_pack(job.out, gpu, stock, stamped))
    if not change:
        return "Nothing was gained, so the table stays as it was"
    with locked(session.ledger.folder / "table.lock"):
        old = job.folders.table(gpu) or borrowed(session)
        check_coverage(table := stamped(old))
        baked = {*table.kernels, *support.recipes(gpu.arch)}
        retired = sorted({*old.retired, *old.kernels} - baked)
        job.folders.save_table(replace(table, retired=retired))
    return f"The table is in {job.folders.timings(gpu).parent}. To bake it: pip install ."


def borrowed(session: Session) -> Table:
    """A whole table for a card that has none in the folder: what the installed pack gives it."""
    table = session.before.table
    assert table is not None
    if session.before.own_table:
        return table
    parts = {name: getattr(table, name) for name in ("splits", "networks")}
    return Table(
        session.gpu, table.kernels, estimated=list(named_ops(arch=session.gpu.arch)), **parts
    )
