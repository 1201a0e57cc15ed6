"""A user's shapes: what `QUACK_AOT_RECORD` wrote, or a CSV of M, N and K."""

import re
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path

from . import rows
from .problem import DTYPES, EPILOGUES, FP8_SCALES, LAYOUTS, GemmProblem
from .rows import KINDS, RowProblem
from .sheet import Row, at_line, read_sheet

Problem = GemmProblem | RowProblem

MAX_FILE_BYTES = 16 * 2**20
MAX_GEMM_SIZE = 2**31 - 2**12
MAX_OPERAND_BYTES = 2**40
DTYPE_WORDS = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "f16": "fp16"}
FLAGS = ("true", "yes", "1", "false", "no", "0")
NOTHING = ("", "none", "-", "na", "n/a", "nan", "null")
"""What a cell of an optional column may hold for its default."""

_NAME = re.compile(r"(gemm|grouped|scaled|rows)_\w+_\d+x\d+\w*")


def read_shapes(path: Path | str) -> list[Problem]:
    """The file's distinct problems, in order. A ValueError names the line of a bad one."""
    with open(path, "rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(
            f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB; "
            "`sort -u` takes the repeats out of a record"
        )
    lines = re.split(r"\r\n?|\n", data.decode("utf-8-sig", errors="replace"))
    read = read_record if any(_NAME.fullmatch(x.strip()) for x in lines) else read_csv
    if not (problems := list(dict.fromkeys(read(path, lines)))):
        raise ValueError(
            f"{path} holds no shapes; it must be a record, or a UTF-8 CSV of M, N and K"
        )
    return problems


def read_record(path: Path | str, lines: list[str]) -> Iterator[Problem]:
    """Calls on empty tensors are left out, as there is nothing to time."""
    seen = {""}
    for number, line in enumerate(map(str.strip, lines), 1):
        if line in seen or line.startswith("#"):
            continue
        seen.add(line)
        torn = f"{path}, line {number}: it has no line ending, so it may be cut short"
        with at_line(path, number):
            try:
                problem = (RowProblem if line.startswith("rows") else GemmProblem).parse(line[:200])
            except ValueError:
                if number < len(lines):
                    raise
                warnings.warn(f"{torn}; left out", stacklevel=3)
                return
            if number == len(lines):
                warnings.warn(f"{torn}; read as {problem}", stacklevel=3)
            if all(sizes_of(problem).values()):
                yield check_problem(problem)


def read_csv(path: Path | str, lines: list[str]) -> Iterator[Problem]:
    # UTF-16 is full of NULs, which Python 3.10's csv refuses before a header can be looked for.
    for row in read_sheet(path, [x.replace("\0", "\ufffd") for x in lines]):
        with at_line(path, row.line):
            yield check_problem(problem_of(row))


def problem_of(row: Row) -> Problem:
    def word(column: str, allowed: Collection[str]) -> str | None:
        text = row.cells.get(column, "").lower().removeprefix("torch.")
        if (text := DTYPE_WORDS.get(text, text)) in allowed:
            return text
        if text not in NOTHING:
            found = row.cells[column][:40]
            raise ValueError(f"{column} is {found!r}; it takes {', '.join(allowed)}")
        return None

    m = row.size("rows" if "rows" in row.cells and not row.cells.get("m") else "m")
    n, dtype = row.size("n"), word("dtype", DTYPES) or "bf16"
    if "k" not in row.cells or (not row.cells["k"] and row.cells.get("op", "").lower() in KINDS):
        if not (kind := word("op", KINDS)):
            raise ValueError(f"op is empty; it takes {', '.join(KINDS)}")
        general = word("form", rows.FORMS) == "general"
        return (RowProblem.general if general else RowProblem.plain)(kind, m, n, dtype)
    batch = 1 if row.cells.get("batch", "").lower() in NOTHING else row.size("batch")
    epilogue = word("epilogue", EPILOGUES)
    layout = word("layout", LAYOUTS) or EPILOGUES.get(epilogue or "", "nt")
    problem = dense_problem(m, n, row.size("k"), batch, dtype, layout, epilogue)
    flags = (word(x, FLAGS) in FLAGS[:3] for x in ("grouped", "gather"))
    problem = problem.formed(next(flags), next(flags), word("fp8", FP8_SCALES))
    general = word("store", ("plain", "general")) == "general"
    return problem._replace(plain_store=False) if general else problem


def dense_problem(
    m: int, n: int, k: int, batch: int, dtype: str, layout: str, epilogue: str | None
) -> GemmProblem:
    """What dispatch sees for contiguous results in the inputs' dtype, with no C."""
    aligned = n % (16 if epilogue == "gated" else 8) == 0
    plain_store = aligned and epilogue not in ("dact", "dgated")
    return GemmProblem(m, n, k, batch, dtype, layout, plain_store, epilogue)


def sizes_of(problem: Problem) -> dict[str, int]:
    if isinstance(problem, RowProblem):
        return {"M": problem.rows, "N": problem.n}
    return {"M": problem.m, "N": problem.n, "K": problem.k, "batch": problem.batch}


def operand_bytes(problem: Problem) -> int:
    """At least this much memory holds one call's inputs and outputs."""
    if isinstance(problem, RowProblem):
        return problem.rows * problem.n * (problem.read_bytes + problem.written_bytes)
    m, n, k = problem[:3]
    a, b, out = problem.entries
    written = 2 * out * m * (n // 2 if problem.epilogue == "gated" else n)
    return (a * m * k + b * k * n) * (2 - problem.group.is_scaled) + written


def check_problem(problem: Problem) -> Problem:
    """Raise for one that no kernel takes, or no GPU holds."""
    limit = rows.MAX_SIZE if isinstance(problem, RowProblem) else MAX_GEMM_SIZE
    for name, size in sizes_of(problem).items():
        if not 0 < size <= limit:
            raise ValueError(f"{name} is {size}; it must be from 1 to {limit}")
    if problem.group.dtype not in DTYPES:
        raise ValueError(f"dtype is {problem.group.dtype!r}; it takes {', '.join(DTYPES)}")
    if isinstance(problem, GemmProblem) and problem.epilogue == "gated" and problem.n % 2:
        raise ValueError(f"N is {problem.n}; a gated epilogue needs an even number")
    if isinstance(problem, GemmProblem) and problem.formed(**problem.form_options) != problem:
        raise ValueError(f"{problem} ends in {problem.variant}, which that op does not take")
    if (size_bytes := operand_bytes(problem)) > MAX_OPERAND_BYTES:
        raise ValueError(f"{problem} has {size_bytes >> 30} GiB of operands, which no GPU holds")
    return problem


def is_plain_gemm(problem: Problem) -> bool:
    return isinstance(problem, GemmProblem) and not problem.epilogue and problem.form == "gemm"


def nearest_timed(problem: RowProblem) -> RowProblem:
    """The `plain` or `general` problem that is timed in place of a recorded one."""
    kind, dtype, form = problem.group
    if form != "general":
        return RowProblem.plain(kind, *problem[:2], dtype)
    # All but RMSNorm are timed in fp32, which runs on bf16's kernels.
    return RowProblem.general(kind, *problem[:2], dtype if kind.startswith("rmsnorm") else "bf16")
