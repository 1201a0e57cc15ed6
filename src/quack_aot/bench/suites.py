"""The shapes that `bench` runs, each with its regime."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from ..core.ops import Problem
from ..core.rows import RowProblem
from ..workloads.shapes import is_plain_gemm, nearest_timed, read_workload
from ..workloads.suites import (
    CLIFF_GEMMS,
    CLIFF_ROWS,
    benchmark_suite,
    fused_suite,
    grouped_suite,
    row_suite,
    scaled_suite,
)
from ..workloads.workload import Workload
from .models.workloads import MODEL_SUITES

STEP_SUITES = (
    "host",
    "linear-loss",
    "quantize",
    "4bit",
    "experts",
    "experts-decode",
    *MODEL_SUITES,
)
"""Those that time no single shape."""
CLIFFS = "cliffs"
Shapes = Sequence[tuple[str, Problem]]


def suite_shapes(suites: Sequence[str], dtype: str) -> Shapes:
    gemms, rows = benchmark_suite() + fused_suite() + grouped_suite() + scaled_suite(), row_suite()
    gemms += [(CLIFFS, x) for x in CLIFF_GEMMS]
    rows += [(CLIFFS, x) for x in CLIFF_ROWS]
    known = ["all", *dict([*gemms, *rows]), *STEP_SUITES]
    if unknown := [name for name in suites if name not in known]:
        raise ValueError(f"--suite names {unknown[0]!r}; it takes {', '.join(known)}")
    shapes = [
        (name, x._replace(dtype=dtype))
        for name, x in gemms
        if name in suites or ("all" in suites and is_plain_gemm(x) and name != CLIFFS)
    ]
    typed = [(name, RowProblem.plain(x.variant.kind, x.rows, x.n, dtype)) for name, x in rows]
    return [*shapes, *((name, x) for name, x in typed if name in suites)]


def file_workload(path: Path, say: Callable[[str], None]) -> Workload:
    """With the problems that can be timed. `say` hears of each that is ignored or changed."""

    def timed(problem: Problem) -> Problem:
        nearest = nearest_timed(problem) if isinstance(problem, RowProblem) else problem
        if nearest != problem:
            say(f"{problem} is timed as the nearest that bench can make, {nearest}")
        return nearest

    return read_workload(path, say).renamed(timed)


def with_regimes(problems: Iterable[Problem]) -> Shapes:
    return [("fused" if getattr(x, "epilogue", None) else x.variant.op, x) for x in problems]


def of_op(shapes: Shapes, kind: str, source: str) -> Shapes:
    own = [(name, x) for name, x in shapes if isinstance(x, RowProblem) and x.variant.kind == kind]
    if not own:
        raise ValueError(f"{source} has no {kind}")
    return own
