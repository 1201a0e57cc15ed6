"""What dispatch will run once a run's table is written."""

from dataclasses import replace

from quack_aot.dispatch.dispatcher import Dispatcher
from quack_aot.packs.table import Table

from ...spaces.ops import named_ops
from ...spaces.ops.problems import Chooser, counterpart_of
from .goal import ReportRow, TuneOutcome
from .models import only
from .session import Session


def table_so_far(session: Session) -> Table:
    """The table that the run is about to change."""
    job, gpu = session.job, session.gpu
    if not job.out:
        return job.folders.table(gpu) or borrowed(session)
    own = (x for x in session.ahead if x.folder == job.out / gpu.arch and gpu.slug in x.gpus)
    return next((x.table(gpu.slug) for x in own), Table(gpu, {}))


def borrowed(session: Session) -> Table:
    """A whole table for a card that has none in the folder: what the installed pack gives it."""
    table = session.before.table
    assert table is not None
    if session.before.own_table:
        return table
    parts = {name: getattr(table, name) for name in ("splits", "networks", "source")}
    return Table(
        session.gpu, table.kernels, estimated=list(named_ops(arch=session.gpu.arch)), **parts
    )


def changed(session: Session, outcome: TuneOutcome, old: Table) -> Table:
    """The table with the run's choices and checks. `select` can no longer rebuild it."""
    table = outcome.change(old) if outcome.change else old
    passed = filter(session.has_passed, table.named_kernels())
    verified = table.verified | {x: session.kernel_cache.kernels[x].short_hash for x in passed}
    if outcome.change and table.source == "estimated":
        table = replace(table, gpu=session.gpu, source="measured")
    return replace(table, verified=verified, objective=session.job.objective, provenance={})


def final_choices(session: Session, outcome: TuneOutcome) -> Chooser:
    if not outcome.change:
        return session.old_choice
    table, out = changed(session, outcome, table_so_far(session)), session.job.out
    draft = session.draft("after", only(table, set(session.kernel_cache.kernels)))
    if not out:
        return Chooser(Dispatcher(draft, session.gpu))
    others = [x for x in session.ahead if x.folder != out / session.gpu.arch]
    return Chooser(Dispatcher(session.base, session.gpu, [draft, *others]))


def as_dispatched(row: ReportRow, choice: Chooser) -> ReportRow:
    """A fused GEMM loses its own winner where its counterpart's sums K in another order."""
    if counterpart_of(row.problem) and (after := choice(row.problem)) != row.after:
        return row._replace(outcome="follows", after=after, old=None, new=None, noise=None)
    return row
