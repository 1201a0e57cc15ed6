"""The shapes and model dimensions that ship with the package, in `workloads/`."""

import csv
from importlib import resources

from .problem import GemmProblem


def read_rows(name: str) -> list[dict[str, str]]:
    text = resources.files("quack_aot").joinpath("workloads").joinpath(name).read_text("utf-8")
    return list(csv.DictReader(text.splitlines()))


def benchmark_suite() -> list[tuple[str, GemmProblem]]:
    """The shapes that speed is reported on, each with its regime. Tuning leaves them out."""
    suite = []
    for row in read_rows("gemm.csv"):
        m, n, k = (int(row[x]) for x in "mnk")
        suite.append((row["regime"], GemmProblem.dense(m, n, k, layout=row["layout"])))
    return suite
