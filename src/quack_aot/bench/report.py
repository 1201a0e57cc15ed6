"""What `bench` measured, kept for its CSV, its JSON and its plot."""

import csv
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from ..core.errors import QuackError
from ..core.ops import Problem
from .plots import Ratios, save_ratios

P = TypeVar("P", bound=Problem)
R = TypeVar("R")


class ReportFiles(NamedTuple):
    csv: Path | None = None
    json: Path | None = None
    plot: Path | None = None


class Report:
    """A context manager. A run that is stopped keeps what it measured; one that was wrong fails."""

    def __init__(
        self,
        outputs: ReportFiles,
        columns: str,
        conditions: Mapping[str, bool],
        calls: Mapping[Problem, int],
    ) -> None:
        """`calls` is empty unless the shapes are those of a workload that was counted."""
        self.calls = calls
        self.outputs, self.gpu = outputs, torch.cuda.get_device_name()
        self.title = f"{self.gpu}, torch {torch.__version__}"
        self.run = {"gpu": self.gpu, "torch": torch.__version__, "conditions": conditions}
        self.rows: list[dict[str, Any]] = []
        self.ratios: list[Ratios] = []
        self.not_run: dict[str, str] = {}
        self.file = Path(outputs.csv or os.devnull).open("w", 1, "utf-8", newline="")  # noqa: SIM115
        names = dict.fromkeys(["regime", "gpu", *columns.split(), *["calls"] * bool(calls)])
        self.writer = csv.DictWriter(self.file, names, extrasaction="ignore", lineterminator="\n")
        self.writer.writeheader()

    def measure(
        self, shapes: Sequence[tuple[str, P]], run: Callable[[P], R], say: Callable[[str], None]
    ) -> Iterator[tuple[str, R]]:
        """A shape that the GPU or the kernels cannot hold does not stop the others."""
        for regime, problem in shapes:
            try:
                yield regime, run(problem)
            except (torch.OutOfMemoryError, ValueError) as error:
                cause = "it does not fit the GPU's free memory, with the reference that checks it"
                self.not_run[str(problem)] = str(error) if isinstance(error, ValueError) else cause
                say(f"{problem} was not run: {self.not_run[str(problem)]}")

    def add(
        self,
        problem: Problem,
        regime: str,
        cells: Mapping[str, Any],
        rivals_us: Mapping[str, float | None],
    ) -> None:
        row = {"regime": regime, "gpu": self.gpu, **cells}
        if self.calls:
            row["calls"] = self.calls[problem]
        self.writer.writerow({k: f"{x:.2f}" if isinstance(x, float) else x for k, x in row.items()})
        self.rows.append({"problem": str(problem), **row})
        rivals_us = {**rivals_us, "torch.compile": row["compiled_us"]}
        ratios = {name: x / row["our_us"] for name, x in rivals_us.items() if x}
        self.ratios.append((row["regime"], str(problem), ratios))

    def __enter__(self) -> "Report":
        return self

    def __exit__(self, stopped: object, *_: object) -> None:
        self.file.close()
        if self.outputs.json:
            whole = self.run | {"rows": self.rows, "not_run": self.not_run}
            self.outputs.json.write_text(json.dumps(whole, indent=1) + "\n", "utf-8")
        if self.outputs.plot and self.ratios:
            save_ratios(self.outputs.plot, self.title, self.ratios)
        if stopped:
            return
        if wrong := [x["problem"] for x in self.rows if not x["right"]]:
            raise QuackError(f"wrong results on {', '.join(wrong)}")
        if self.not_run:
            raise QuackError(f"could not run {', '.join(self.not_run)}")
