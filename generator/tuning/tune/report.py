"""What a run did: as text, a CSV and a plot."""

import csv
import io
import statistics
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from quack_aot.bench.plots import can_plot, save_ratios
from quack_aot.core.files import replace_file
from quack_aot.workloads.workload import Workload, duration

from ...spaces.ops import op_of
from ...spaces.ops.problems import timed_as
from ..runner.timings import standings
from ..stages.space import count_limits
from .goal import ReportRow, TuneOutcome
from .session import Session
from .study import Study

COLUMNS = (
    "problem outcome before after before_us after_us before_uj after_uj noise options_raced "
    "calls share"
)
MAX_PRINTED = 40
"""The most rows, notes or failures that are printed. The files have all."""


def ratios(row: ReportRow) -> dict[str, float]:
    """Before over after."""
    if not (row.old and row.new):
        return {}
    energy = {"energy": row.old.uj / row.new.uj} if row.old.uj and row.new.uj else {}
    return {"time": row.old.us / row.new.us, **energy}


def before_us(row: ReportRow) -> float:
    return row.old.us if row.old else row.estimate_us


def shares_of(workload: Workload, rows: Sequence[ReportRow]) -> dict[str, float]:
    """Of the workload's time before. Empty unless its calls were counted."""
    times = {
        x.problem: workload.calls[x.problem] * before_us(x) for x in rows if workload.is_counted
    }
    total = sum(times.values())
    return {problem: x / total for problem, x in times.items()}


def workload_line(workload: Workload, rows: Sequence[ReportRow]) -> str:
    if not workload.is_counted:
        return "the file counts no calls, so the workload's gain is unknown"
    before_s = workload.total_s({x.problem: before_us(x) for x in rows})
    after_s = workload.total_s({x.problem: before_us(x) / ratios(x).get("time", 1) for x in rows})
    return (
        f"the workload's {sum(workload.calls.values()):,} calls took {duration(before_s)}; "
        f"expect {workload.gain(before_s, after_s, before_s)}"
    )


def table_lines(
    rows: Sequence[ReportRow], energy: bool, shares: Mapping[str, float]
) -> Iterator[str]:
    width = max(len(x.problem) for x in rows) + 2
    heads = (
        "before us",
        "after us",
        "ratio",
        *(("before uJ", "after uJ", "ratio") * energy),
        "noise",
        *["share"] * bool(shares),
    )
    yield f"{'problem':<{width}}{''.join(f'{x:>11}' for x in heads)}  outcome"
    for row in rows:
        cells = []
        for name, unit in [("time", "us"), ("energy", "uj")][: 1 + energy]:
            cells += [f"{getattr(x, unit):.2f}" if x else "" for x in (row.old, row.new)]
            cells.append(f"{ratios(row)[name]:.3f}" if ratios(row) else "")
        cells.append(f"{row.noise:.1%}" if row.noise else "")
        cells += [f"{shares[row.problem]:.1%}"] if shares else []
        change = f"{row.before} -> {row.after}" if row.before != row.after else row.before
        yield f"{row.problem:<{width}}{''.join(f'{x:>11}' for x in cells)}  {row.outcome}: {change}"


def summary_lines(rows: Sequence[ReportRow], energy: bool) -> Iterator[str]:
    counts = Counter(x.outcome for x in rows)
    yield f"{len(rows)} problems: " + ", ".join(f"{n} {outcome}" for outcome, n in counts.items())
    judged = [ratios(x) for x in rows if ratios(x) or x.outcome in ("same", "left")]
    for name in ("time", "energy")[: 1 + energy] if judged else ():
        mean = statistics.geometric_mean(x.get(name, 1) for x in judged)
        yield f"{name} before over after, as a geometric mean: {mean:.3f} ({1 / mean - 1:+.1%})"
    if energy and (pairs := [(x.old, x.new) for x in rows if x.old and x.new]):
        us = sum(new.us - old.us for old, new in pairs)
        uj = sum((new.uj or 0) - (old.uj or 0) for old, new in pairs)
        yield f"one call of each saves {0 - uj / 1e6:.4g} J, and takes {us:+.1f} us"


def pruned_lines(session: Session, studies: Sequence[Study]) -> Iterator[str]:
    measured = {
        x.kernel
        for study in studies
        for measurement in study.measurements()
        for x in measurement.entries()
    }
    for study in studies:
        limits, kernels = count_limits(study.space), study.kernels
        causes = {f"by {limit}": count for limit, count in limits.most_common()}
        legal = [x for x, pruned in study.space.items() if not pruned]
        absent = (
            "as only the table's may be pinned"
            if session.kernel_cache.cubins
            else "with no compiler"
        )
        causes[absent] = len(set(legal) - set(kernels))
        causes["by the cost model or the budget"] = len(set(kernels) - measured)
        pruned = ", ".join(f"{count} {cause}" for cause, count in causes.items() if count)
        total = f"{len(measured.intersection(kernels))} of {len(study.space)} kernels measured"
        yield f"{study.name}: {total}. Pruned: {pruned or 'none'}"


def failure_lines(session: Session) -> list[str]:
    failures = session.kernel_cache.failed | session.store.faults | session.store.skipped
    return [f"  {name}: {why.splitlines()[0]}" for name, why in sorted(failures.items())]


def first_lines(lines: Sequence[str], limit: int | None) -> list[str]:
    left = len(lines) - len(lines[:limit])
    return [*lines[:limit], *[f"... and {left} more lines in the report"] * bool(left)]


def text_of(
    session: Session, studies: Sequence[Study], outcome: TuneOutcome, limit: int | None = None
) -> str:
    store, pool, energy = session.store, session.pool, session.job.objective != "time"
    took_s = time.monotonic() - session.budget.start
    lines = [
        f"{session.gpu.name}, tuned for {session.job.objective} in {took_s:.0f} s: "
        f"{len(store.measurements) - store.earlier} new measurements "
        f"and {store.earlier} earlier ones; "
        f"{pool.workers} GPU{'s' * (pool.workers > 1)} measured for {pool.busy_s:.0f} s",
        "",
    ]
    shares = shares_of(session.workload, outcome.rows)
    if rows := sorted(
        outcome.rows, key=lambda x: (x.outcome != "replaced", -shares.get(x.problem, 0))
    ):
        lines += [*table_lines(rows[:limit], energy, shares), *["..."] * (rows[:limit] != rows), ""]
        lines += summary_lines(rows, energy)
        lines += [workload_line(session.workload, rows)] if session.job.shapes else []
    lines += [*first_lines(outcome.notes, limit), *pruned_lines(session, studies)]
    failures = failure_lines(session)
    lines += [f"Failed: {len(failures) or 'nothing'}", *first_lines(failures, limit)]
    return "\n".join(lines) + "\n"


def csv_of(session: Session, rows: Sequence[ReportRow]) -> str:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(COLUMNS.split())
    calls, shares = session.workload.calls, shares_of(session.workload, rows)
    for row in rows:
        figures = (
            *(x and getattr(x, y) for y in ("us", "uj") for x in (row.old, row.new)),
            row.noise,
        )
        measured = len(standings(session.store.by_problem.get(timed_as(row.problem), [])))
        writer.writerow(
            [
                row.problem,
                row.outcome,
                row.before,
                row.after,
                *(f"{x:.5g}" if x else "" for x in figures),
                measured,
                *((calls[row.problem], f"{shares[row.problem]:.5g}") if shares else ("", "")),
            ]
        )
    return text.getvalue()


def write_report(
    session: Session, studies: Sequence[Study], outcome: TuneOutcome, folder: Path
) -> str:
    """Returns the text to print."""
    paths = [folder / f"report-{session.gpu.slug}.{x}" for x in ("txt", "csv", "svg")]
    replace_file(paths[0], text_of(session, studies, outcome).encode())
    replace_file(paths[1], csv_of(session, outcome.rows).encode())
    dots = [(op_of(x.problem).variant(x.problem), x.problem, ratios(x)) for x in outcome.rows]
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
