"""What `bench` prints for whole models, and their CSV."""

import csv
import functools
import importlib.util
import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..bench.models.processes import NotRun, in_processes
from ..bench.models.workloads import Workload
from ..core.errors import QuackError
from .options import say

if TYPE_CHECKING:
    from ..bench.models.results import WorkloadResult

WORKLOAD_BYTES = 8 * 2**30
"""Of the GPU's memory, for each of the workloads that compile at once."""
FIGURES = {
    "step_ms": ("ms", ".3f"),
    "over_eager": ("vs eager", ".3f"),
    "over_best_rival": ("vs best", ".3f"),
    "added_mib": ("added MiB", ".0f"),
    "first_step_s": ("first step s", ".2f"),
    "error": ("error", ".4f"),
}
"""By its column in the CSV, each one's title and format."""
RATES = "tokens_per_s", "bandwidth_share"
"""Only decode workloads have them."""
COLUMNS = ("workload", "side", "gpu", *FIGURES, "right", "failure", *RATES)
SIDE_WIDTH, FIGURE_WIDTH = 16, 13


def check_packages(workloads: Sequence[Workload]) -> None:
    for workload in workloads:
        for package in workload.packages:
            if not importlib.util.find_spec(package):
                raise QuackError(f"{workload.name} needs {package}: pip install {package}")


def print_models(workloads: Sequence[Workload], compiles: bool, path: Path | None) -> None:
    """A run that is stopped keeps its rows. It fails if a workload or a side of ours does."""
    import torch

    from ..bench.models.measure import Benchmark
    from ..bench.models.sides import RIVALS

    # With nothing to compile, each has the machine to itself, and so an undisturbed first step.
    room = torch.cuda.get_device_properties(0).total_memory // WORKLOAD_BYTES
    at_once = max(1, room) if compiles else 1
    results = in_processes([functools.partial(Benchmark, x, compiles) for x in workloads], at_once)
    gpu, faults = torch.cuda.get_device_name(), []
    with closing(results), Path(path or os.devnull).open("w", 1, "utf-8", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()
        for result, workload in zip(results, workloads, strict=True):
            say(heading(workload))
            for row in rows_of(result, workload.batch):
                say(line_of(row))
                writer.writerow({"workload": workload.name, "gpu": gpu, **row})
                if not row.get("right") and row["side"] not in RIVALS:
                    fault = "could not run" if "failure" in row else "differs from eager"
                    faults.append(f"{workload.name} ({row['side']}) {fault}")
    if faults:
        raise QuackError("; ".join(faults))


def rows_of(result: "WorkloadResult | NotRun", batch: int) -> Iterator[dict[str, Any]]:
    from ..bench.models.sides import OURS_FP8, OURS_INT4

    if isinstance(result, NotRun):
        yield {"side": "all", "failure": result.reason}
        return
    for name, x in result.sides.items():
        figures = {
            "step_ms": x.step_ms,
            "over_eager": result.over_eager(name),
            "over_best_rival": result.over_best_rival(name),
            "added_mib": x.added_bytes / 2**20,
            "first_step_s": x.first_step_s,
            "error": x.error,
        }
        cells = {column: format(figures[column], form) for column, (_, form) in FIGURES.items()}
        if result.reading_ms and name not in (OURS_FP8, OURS_INT4):  # which read fewer bytes
            cells["tokens_per_s"] = f"{1000 * batch / x.step_ms:.0f}"
            cells["bandwidth_share"] = f"{result.reading_ms / x.step_ms:.2f}"
        yield {"side": name, **cells, "right": x.right}
    for name, reason in result.failures.items():
        yield {"side": name, "failure": reason}


def heading(workload: Workload) -> str:
    titles = "".join(f"{title:>{FIGURE_WIDTH}}" for title, _ in FIGURES.values())
    what = f"{workload.job.value}; {workload.batch} x {workload.length} tokens"
    return f"\n{workload.name}: {what}\n{'':{SIDE_WIDTH}}{titles}"


def line_of(row: dict[str, Any]) -> str:
    if "failure" in row:
        return f"{row['side']:<{SIDE_WIDTH}}could not run: {row['failure']}"
    figures = "".join(f"{row[column]:>{FIGURE_WIDTH}}" for column in FIGURES)
    if "tokens_per_s" in row:
        share = float(row["bandwidth_share"])
        figures += f"  {row['tokens_per_s']} tokens/s, at {share:.0%} of the card's bandwidth"
    return f"{row['side']:<{SIDE_WIDTH}}{figures}{'' if row['right'] else '  wrong'}"
