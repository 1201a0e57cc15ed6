"""What a run did: as text, a CSV and a plot."""

import csv
import io
import statistics
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from quack_aot.core.files import replace_file
from quack_aot.harness.plots import can_plot, save_ratios

from ..ops import op_of
from ..ops.problems import timed_as
from ..stages.space import count_limits
from ..stages.timings import standings
from .goal import Outcome, Row
from .session import Session
from .study import Study

COLUMNS = "problem outcome before after before_us after_us before_uj after_uj noise options_raced"
MAX_PRINTED = 40
"""Of the rows, and of the failures. The files have all."""


def ratios(row: Row) -> dict[str, float]:
    """Before over after."""
    if not (row.old and row.new):
        return {}
    energy = {"energy": row.old.uj / row.new.uj} if row.old.uj and row.new.uj else {}
    return {"time": row.old.us / row.new.us, **energy}


def table_lines(rows: Sequence[Row], energy: bool) -> Iterator[str]:
    width = max(len(x.problem) for x in rows) + 2
    heads = (
        "before us",
        "after us",
        "ratio",
        *(("before uJ", "after uJ", "ratio") * energy),
        "noise",
    )
    yield f"{'problem':<{width}}{''.join(f'{x:>11}' for x in heads)}  outcome"
    for row in rows:
        cells = []
        for i, name in enumerate(("time", "energy")[: 1 + energy]):
            cells += [f"{x[i]:.2f}" if x else "" for x in (row.old, row.new)]
            cells.append(f"{ratios(row)[name]:.3f}" if ratios(row) else "")
        cells.append(f"{row.noise:.1%}" if row.noise else "")
        change = f"{row.before} -> {row.after}" if row.before != row.after else row.before
        yield f"{row.problem:<{width}}{''.join(f'{x:>11}' for x in cells)}  {row.outcome}: {change}"


def summary_lines(rows: Sequence[Row], energy: bool) -> Iterator[str]:
    counts = Counter(x.outcome for x in rows)
    yield f"{len(rows)} problems: " + ", ".join(f"{n} {outcome}" for outcome, n in counts.items())
    judged = [ratios(x) for x in rows if ratios(x) or x.outcome == "same"]
    for name in ("time", "energy")[: 1 + energy] if judged else ():
        mean = statistics.geometric_mean(x.get(name, 1) for x in judged)
        yield f"{name} before over after, as a geometric mean: {mean:.3f} ({1 / mean - 1:+.1%})"
    if energy and (pairs := [(x.old, x.new) for x in rows if x.old and x.new]):
        us, uj = (sum((new[i] or 0) - (old[i] or 0) for old, new in pairs) for i in (0, 1))
        yield f"one call of each saves {0 - uj / 1e6:.4g} J, and takes {us:+.1f} us"


def pruned_lines(session: Session, studies: Sequence[Study]) -> Iterator[str]:
    raced = {x.kernel for study in studies for race in study.races() for x in race.entries()}
    for study in studies:
        limits, kernels = count_limits(study.space), study.kernels
        causes = {f"by {limit}": count for limit, count in limits.most_common()}
        legal = [x for x, pruned in study.space.items() if not pruned]
        absent = "as only the table's may be pinned" if session.stock.cubins else "with no compiler"
        causes[absent] = len(set(legal) - set(kernels))
        causes["by the cost model or the budget"] = len(set(kernels) - raced)
        pruned = ", ".join(f"{count} {cause}" for cause, count in causes.items() if count)
        total = f"{len(raced.intersection(kernels))} of {len(study.space)} kernels raced"
        yield f"{study.name}: {total}. Pruned: {pruned or 'none'}"


def failure_lines(session: Session) -> list[str]:
    failures = session.stock.failed | session.ledger.faults | session.ledger.skipped
    return [f"  {name}: {why.splitlines()[0]}" for name, why in sorted(failures.items())]


def text_of(
    session: Session, studies: Sequence[Study], outcome: Outcome, limit: int | None = None
) -> str:
    ledger, crew, energy = session.ledger, session.crew, session.job.objective != "time"
    took_s = time.monotonic() - session.budget.start
    lines = [
        f"{session.gpu.name}, tuned for {session.job.objective} in {took_s:.0f} s: "
        f"{len(ledger.races) - ledger.earlier} new races and {ledger.earlier} earlier ones; "
        f"{crew.lanes} GPU{'s' * (crew.lanes > 1)} measured for {crew.busy_s:.0f} s",
        "",
    ]
    if rows := sorted(outcome.rows, key=lambda x: x.outcome != "replaced"):
        lines += [*table_lines(rows[:limit], energy), *["..."] * (rows[:limit] != rows), ""]
        lines += summary_lines(rows, energy)
    lines += [*outcome.notes[:limit], *pruned_lines(session, studies)]
    failures = failure_lines(session)
    lines += [f"Failed: {len(failures) or 'nothing'}", *failures[:limit]]
    return "\n".join(lines) + "\n"


def csv_of(session: Session, rows: Sequence[Row]) -> str:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(COLUMNS.split())
    for row in rows:
        figures = *(x and x[i] for i in (0, 1) for x in (row.old, row.new)), row.noise
        raced = len(standings(session.ledger.by_problem.get(timed_as(row.problem), [])))
        writer.writerow([*row[:4], *(f"{x:.5g}" if x else "" for x in figures), raced])
    return text.getvalue()


def write_report(session: Session, studies: Sequence[Study], outcome: Outcome, folder: Path) -> str:
    """Returns the text to print."""
    paths = [folder / f"report-{session.gpu.slug}.{x}" for x in ("txt", "csv", "svg")]
    replace_file(paths[0], text_of(session, studies, outcome).encode())
    replace_file(paths[1], csv_of(session, outcome.rows).encode())
    dots = [(op_of(x.problem).group(x.problem), x.problem, ratios(x)) for x in outcome.rows]
    dots, remark = [x for x in dots if x[2]], ""
    if dots and can_plot():
        title = f"{session.gpu.name}, tuned for {session.job.objective}"
        save_ratios(draft := session.scratch / "plot.svg", title, dots, "before over after")
        replace_file(paths[2], draft.read_bytes())
    else:
        paths.pop().unlink(missing_ok=True)
        remark = "; a plot needs matplotlib" if dots else ""
    where = f"The report is in {', '.join(map(str, paths))}{remark}"
    return text_of(session, studies, outcome, MAX_PRINTED) + where
