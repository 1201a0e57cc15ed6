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


def mlp_sizes() -> list[tuple[int, int]]:
    """(width, hidden size) of each model's dense MLP and experts."""
    rows, columns = read_rows("models.csv"), ("intermediate", "moe_intermediate")
    return sorted({(int(x[y]), int(x["hidden"])) for x in rows for y in columns if int(x[y])})


def fused_suite() -> list[tuple[str, GemmProblem]]:
    """The up-projection of each dense, gated MLP: twice for many tokens, and twice for few."""
    dense = (x for x in read_rows("models.csv") if int(x["gated"]) and int(x["intermediate"]))
    sizes = sorted({(int(x["hidden"]), 2 * int(x["intermediate"])) for x in dense})
    regimes = {"swiglu": (2048, 8192, 4096, 16_384), "swiglu-decode": (1, 16, 4, 64, 8, 32)}
    return [
        (regime, GemmProblem(tokens[(2 * i + j) % len(tokens)], n, k, epilogue="gated"))
        for regime, tokens in regimes.items()
        for i, (k, n) in enumerate(sizes)
        for j in range(2)
    ]
