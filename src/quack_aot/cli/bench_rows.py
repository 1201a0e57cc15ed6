"""The part of `bench` for the ops on rows."""

import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..core.rows import RowProblem
from .bench_report import Report
from .options import column_width

if TYPE_CHECKING:
    from ..harness.row_bench import RowResult

COLUMNS = "regime gpu op rows n dtype config right bytes our_us eager_us compiled_us copy_tbps form"


def run_rows(shapes: Sequence[tuple[str, RowProblem]], compiled: bool, report: Report) -> None:
    from ..harness.row_bench import bench_rows

    print(f"{report.title}. TB/s count what the op must read and write, once.\n")
    titles = "".join(f"{x:>9}" for x in ("our us", "eager", "compiled", "our TB/s", "copy"))
    margin = column_width(x.group.kind for _, x in shapes)
    width = column_width(sizes_of(x) for _, x in shapes)
    print(f"{'':{margin}}{'shape':<{width}}{'check':<6}{titles}  config")
    results: dict[tuple[str, str], list[RowResult]] = {}
    for regime, problem, x in report.measure(shapes, lambda x: bench_rows(x, compiled)):
        rows, n, (kind, dtype, form) = problem[:3]
        results.setdefault((regime, kind), []).append(x)
        times = "".join(f" {y:8.1f}" if y else f"{'-':>9}" for y in x[3:6])
        check, speeds = "right" if x.right else "WRONG", f"{x.tbps:9.2f}{x.copy_tbps:9.2f}"
        shape, config = sizes_of(problem), x.config + ", general form" * (form == "general")
        print(f"{kind:<{margin}}{shape:<{width}}{check:<6}{times}{speeds}  {config}", flush=True)
        cells = regime, report.gpu, kind, rows, n, dtype, *x, form
        report.add(problem, COLUMNS, cells, {"eager PyTorch": x.eager_us})
    if len(shapes) > 1:
        print_summary(results)


def sizes_of(problem: RowProblem) -> str:
    return "{} x {}".format(*problem[:2])


def print_summary(results: dict[tuple[str, str], list["RowResult"]]) -> None:
    margin, width = (column_width(x[i] for x in results) for i in range(2))
    print(f"\n{'':{margin + width}}{'mean TB/s':>10}{'worst':>7}  geomean of their time over ours")
    for (regime, kind), own in results.items():
        speeds = [x.tbps for x in own]
        ratios = {
            "eager": [x.eager_us / x.our_us for x in own],
            "compiled": [x.compiled_us / x.our_us for x in own if x.compiled_us],
        }
        rivals = ", ".join(
            f"{k} {statistics.geometric_mean(x):.2f}" for k, x in ratios.items() if x
        )
        label = f"{regime:<{margin}}{kind:<{width}}"
        print(f"{label}{statistics.mean(speeds):10.2f}{min(speeds):7.2f}  {rivals}")
