"""A user's shapes: what `QUACK_AOT_RECORD` wrote, or a CSV of M, N and K."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from itertools import filterfalse
from operator import length_hint
from pathlib import Path
from typing import NamedTuple

from ..core import rows
from ..core.epilogue import Epilogue, Kind
from ..core.epilogues import EPILOGUES, GATHER_ONLY
from ..core.formats import DENSE, FORMS, FP8_FAST, GATHER, W4_FORMS
from ..core.messages import clipped, listed, quoted
from ..core.nibbles import UNIT
from ..core.ops import OPS, Problem
from ..core.problem import DTYPES, FP8_SCALES, LAYOUTS, GemmProblem
from ..core.rows import KINDS, RowProblem
from .columns import NOTHING, word_of
from .experts import ExpertsShape, check_experts
from .notes import Notes, error_at
from .sheet import DELIMITERS, MAX_DIGITS, SheetRow, read_sheet
from .workload import ELAPSED, Workload

MAX_FILE_BYTES = 16 * 2**20
MAX_LINES = 3_000_000
"""More than fit the largest file, if each is a shape."""
MAX_GEMM_SIZE = 2**31 - 2**12
MAX_OPERAND_BYTES = 2**40
YES, NO = ("true", "yes", "1"), ("false", "no", "0")
NAMED_FORMS = tuple(name for name, x in FORMS.items() if x.op in (GATHER.op, FP8_FAST.op, "w4"))
"""Those that the other columns cannot tell from another op's."""
GEMM_DEFAULTS = {
    "batch": ("1", "1.0"),
    "layout": (),
    "epilogue": (),
    "store": ("plain",),
    "grouped": NO,
    "gather": NO,
    "fp8": (),
}
"""The columns that only a GEMM has, and what an op on rows may hold there with nothing lost."""

_ALL_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_OPS = tuple(f"{name}_" for name in OPS)
_NAME = re.compile(
    rf"\n[ \t]{{0,200}}(?:{'|'.join(_OPS)})(?=\w{{1,40}}?_\d{{1,30}}x\d)\w{{1,200}}"
    r"(?:[ \t]{1,200}[-\d.,]{1,40})?[ \t]{0,200}\n"
)
"""A line that makes the file a record. Its repeats are bounded, so a search takes linear time."""


class Counted(NamedTuple):
    """What a line holds."""

    name: Problem | str
    """A problem, or `ELAPSED`."""
    calls: int | None


def read_shapes(path: Path | str, say: Callable[[str], object] = warnings.warn) -> list[Problem]:
    return list(read_workload(path, say).calls)


def read_workload(path: Path | str, say: Callable[[str], object] = warnings.warn) -> Workload:
    """The file's distinct problems, in order. A ValueError names the line of a bad one.

    `say` gets a line for each kind of thing in the file that was ignored.
    """
    text, notes = read_text(path), Notes()
    lines = text.split("\n")
    if name := _NAME.search(f"\n{text}\n"):
        first_name = text.count("\n", 0, name.start()) + 1
        # A long record has few lines that differ in more than their digits. Trying those first
        # finds most mistakes at once.
        outlines = text.encode().translate(_ALL_ZEROS).split(b"\n")
        list(read_record(path, lines, new_lines(outlines), first_name, Notes()))
        found = read_record(path, lines, new_lines(lines), first_name, notes)
    else:
        found = read_csv(path, lines, notes)
    calls: dict[Problem | str, int | None] = {}
    for x in found:
        known = calls.get(x.name)
        calls[x.name] = known if x.calls is None else (known or 0) + x.calls
    elapsed_s, is_counted = (calls.pop(ELAPSED, 0) or 0) / 1000, any(calls.values())
    for note in notes.text(path):
        say(note)
    if is_counted and (uncounted := [x for x, count in calls.items() if count is None]):
        say(f"{path}: no calls are given for {listed(uncounted)}, so each counts once")
    if unused := [x for x, count in calls.items() if count == 0]:
        say(f"{path}: ignored {listed(unused)}, with 0 calls")
    if not (problems := {x: count or 1 for x, count in calls.items() if count != 0}):
        raise ValueError(
            f"{path} holds no shapes; it must be a record, or a UTF-8 CSV of M, N and K"
        )
    return Workload(problems, is_counted, elapsed_s, is_recorded=name is not None)


def read_text(path: Path | str) -> str:
    with open(path, "rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(
            f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB; record fewer steps"
        )
    text = data.decode("utf-8-sig", errors="replace").replace("\r\n", "\n").replace("\r", "\n")
    if text.count("\n") > MAX_LINES:
        raise ValueError(f"{path} is over the limit of {MAX_LINES} lines")
    # UTF-16 is full of NULs, which Python 3.10's csv refuses before a header can be looked for.
    return text.replace("\0", "\ufffd")


def new_lines(lines: Sequence[Hashable]) -> Iterator[int]:
    """The number of each line that repeats no earlier one."""
    seen: set[Hashable] = set()
    rest = iter(lines)
    for text in filterfalse(seen.__contains__, rest):
        seen.add(text)
        yield len(lines) - length_hint(rest)


def read_record(
    path: Path | str, lines: list[str], numbers: Iterable[int], first_name: int, notes: Notes
) -> Iterator[Counted]:
    """The lines of these numbers. `first_name` is the one that shows the file to be a record."""
    repeats = Counter(lines)
    for line in numbers:
        text = lines[line - 1].strip()
        try:
            if not text or text.startswith("#"):
                notes.count_aside(len(lines[line - 1]))
                notes.pass_over(line, text, "a comment")
            elif not text.startswith((*_OPS, ELAPSED)) and any(x in text for x in DELIMITERS):
                raise ValueError(
                    f"{quoted(text)} is not a problem's name, as line {first_name} is; "
                    "a record and a CSV each need a file of their own"
                )
            elif x := recorded(text, line, line == len(lines), notes):
                yield x._replace(calls=x.calls and x.calls * repeats[lines[line - 1]])
        except ValueError as error:
            raise error_at(path, line, error) from None


def recorded(text: str, line: int, is_unended: bool, notes: Notes) -> Counted | None:
    """None for a call on empty tensors, and for a last line that a kill cut short."""
    torn = "it has no line ending, so it may be cut short"
    name, *counts = text.split(maxsplit=1)
    try:
        calls = calls_in(*counts) if counts else None
        if name == ELAPSED:
            return Counted(name, calls)
        problem = (RowProblem if name.startswith("rows") else GemmProblem).parse(name)
    except ValueError:
        if not is_unended:
            raise
        notes.add(line, f"{torn}; left out")
        return None
    if is_unended:
        notes.add(line, f"{torn}; read as {text}")
    if all(sizes_of(problem).values()):
        return Counted(check_problem(problem), calls)
    notes.add(line, "ignored, as a size of 0 leaves nothing to time")
    return None


def calls_in(text: str) -> int:
    if not text.isdecimal() or len(text) > MAX_DIGITS:
        raise ValueError(f"the count is {quoted(text, 40)}; it must be a whole number, in digits")
    return int(text)


def read_csv(path: Path | str, lines: list[str], notes: Notes) -> Iterator[Counted]:
    for row in read_sheet(path, lines, notes):
        try:
            is_layer = word_of(row.cells.get("op", "")) == "experts"
            if holds(row, "top_k") and not is_layer:
                notes.add(row.line, "ignored the column 'top_k', as the op is not experts")
            problems = experts_problems(row, notes) if is_layer else [problem_of(row, notes)]
            if (calls := row.size("calls") if holds(row, "calls") else None) is not None:
                if calls < 0:
                    raise ValueError(f"calls is {calls}; it must be 0 or more")
                calls *= row.repeats
            yield from (Counted(check_problem(x), calls) for x in problems)
        except ValueError as error:
            raise error_at(path, row.line, error) from None


def word(row: SheetRow, column: str, allowed: Collection[str]) -> str | None:
    """One of the allowed words, or None for the column's default."""
    if not (cell := row.cells.get(column)):
        return None
    if (text := word_of(cell)) in allowed:
        return text
    if text not in NOTHING:
        raise ValueError(f"{column} is {quoted(cell, 40)}; it takes {', '.join(allowed)}")
    return None


def holds(row: SheetRow, column: str, harmless: Collection[str] = ()) -> bool:
    """Whether the cell says something, and something other than the harmless words."""
    text = row.cells.get(column, "").lower()
    return text not in NOTHING and text not in harmless


def problem_of(row: SheetRow, notes: Notes) -> Problem:
    cells = row.cells
    m = row.size("rows" if "rows" in cells and not cells.get("m") else "m")
    if cells.get("m") and "rows" in cells and holds(row, "rows", (cells["m"],)):
        notes.add(row.line, "ignored the column 'rows', as M is given")
    n, dtype = row.size("n"), word(row, "dtype", DTYPES) or "bf16"
    if "k" not in cells or (word_of(cells.get("op", "")) in KINDS and not holds(row, "k")):
        return row_problem(row, m, n, dtype, notes)
    return gemm_problem(row, m, n, dtype, notes)


def experts_problems(row: SheetRow, notes: Notes) -> Iterable[Problem]:
    """The GEMMs of a training step of a layer of experts."""
    columns = "m", "k", "n", "batch", "top_k"
    if missing := [x.upper() if len(x) == 1 else x for x in columns if not holds(row, x)]:
        needs = "a layer of experts needs M, N, K, batch and top_k"
        raise ValueError(f"{needs}; this row has no {' or '.join(missing)}")
    tokens, hidden, width, experts, top_k = map(row.size, columns)
    for column, defaults in GEMM_DEFAULTS.items():
        if column != "batch" and holds(row, column, defaults):
            notes.add(row.line, f"ignored the column {column!r}, which experts do not take")
    dtype = word(row, "dtype", DTYPES) or "bf16"
    shape = check_experts(ExpertsShape(tokens, hidden, width, experts, top_k, dtype))
    return shape.problems().values()


def row_problem(row: SheetRow, m: int, n: int, dtype: str, notes: Notes) -> RowProblem:
    if not (kind := word(row, "op", KINDS)):
        raise ValueError(f"op is empty; it takes {', '.join(KINDS)}")
    form = word(row, "form", rows.FORMS)
    problem = (RowProblem.general if form == "general" else RowProblem.plain)(kind, m, n, dtype)
    if form not in (None, problem.variant.form):
        notes.add(row.line, "ignored the column 'form', as N decides between aligned and odd")
    for column, defaults in GEMM_DEFAULTS.items():
        if column in row.cells and holds(row, column, defaults):
            notes.add(row.line, f"ignored the column {column!r}, which an op on rows does not take")
    return problem


def gemm_problem(row: SheetRow, m: int, n: int, dtype: str, notes: Notes) -> GemmProblem:
    if holds(row, "op", ("gemm", "matmul", "mm")):
        notes.add(row.line, "ignored the column 'op', as a row with a K is a GEMM")
    if holds(row, "form", ("gemm", *NAMED_FORMS)):
        notes.add(row.line, f"ignored the column 'form'; a GEMM's are {', '.join(NAMED_FORMS)}")
    batch = row.size("batch") if holds(row, "batch") else 1
    epilogue = word(row, "epilogue", EPILOGUES)
    layout = word(row, "layout", LAYOUTS) or (epilogue and EPILOGUES[epilogue].layout) or "nt"
    problem = dense_problem(m, n, row.size("k"), batch, dtype, layout, epilogue)
    grouped, gather = word(row, "grouped", YES + NO), word(row, "gather", YES + NO)
    forms = grouped in YES, gather in YES, word(row, "fp8", FP8_SCALES)
    if (form := row.cells.get("form", "").lower()) in NAMED_FORMS:
        if grouped in YES and f"{form}_grouped" in FORMS:
            form += "_grouped"
        is_plain = problem.plain_store or FORMS[form] in W4_FORMS  # which store any N alike
        problem = problem._replace(form=form, plain_store=is_plain)
        for (column, own), given in zip(problem.form_options.items(), forms, strict=True):
            if given and given != own:
                notes.add(row.line, f"ignored the column {column!r}, as the form is {form}")
    elif any(forms):
        problem = problem.formed(*forms)
    general = word(row, "store", ("plain", "general")) == "general"
    return problem._replace(plain_store=False) if general else problem


def dense_problem(
    m: int, n: int, k: int, batch: int, dtype: str, layout: str, epilogue: str | None
) -> GemmProblem:
    """What dispatch sees for contiguous results in the inputs' dtype, with no C."""
    problem = GemmProblem(m, n, k, batch, dtype, layout, epilogue=epilogue)
    fusion = problem.variant.fusion
    is_aligned = n % round(8 / narrowest_output(fusion)) == 0
    return problem._replace(plain_store=is_aligned and fusion.has_plain_store)


def narrowest_output(epilogue: Epilogue) -> float:
    """The columns of its narrowest tile, for each column of the sums."""
    return min(x.width for x in epilogue.outputs if x.kind is Kind.TILE)


def sizes_of(problem: Problem) -> dict[str, int]:
    if isinstance(problem, RowProblem):
        return {"M": problem.rows, "N": problem.n}
    return {"M": problem.m, "N": problem.n, "K": problem.k, "batch": problem.batch}


def operand_bytes(problem: Problem) -> int:
    """At least this much memory holds one call's inputs and outputs."""
    if isinstance(problem, RowProblem):
        return problem.rows * problem.n * (problem.read_bytes + problem.written_bytes)
    m, n, k, form = problem.m, problem.n, problem.k, problem.variant.operands
    a, b, out = problem.entries
    written = 2 * out * m * int(n * narrowest_output(problem.variant.fusion))
    return (a * m * k * form.a.bits + b * k * n * form.b.bits) // 8 + written


def check_problem(problem: Problem) -> Problem:
    """Raise for one that no kernel takes, or no GPU holds."""
    limit = rows.MAX_SIZE if isinstance(problem, RowProblem) else MAX_GEMM_SIZE
    for name, size in sizes_of(problem).items():
        if not 0 < size <= limit:
            raise ValueError(f"{name} is {clipped(size, 40)}; it must be from 1 to {limit}")
    if (dtype := problem.variant.dtype) not in DTYPES:
        raise ValueError(f"dtype is {quoted(dtype, 40)}; it takes {', '.join(DTYPES)}")
    if isinstance(problem, GemmProblem):
        if problem.variant.fusion.gated_weight and problem.n % 2:
            raise ValueError(f"N is {problem.n}; a gated epilogue needs an even number")
        is_formed = problem.variant.operands is not DENSE or problem.feature
        if problem.form in NAMED_FORMS:
            if problem.feature or not problem.variant.has_kernels:
                raise ValueError(f"{problem} is no problem of the {problem.variant.op} op")
            is_batched = problem.batch > 1 and not problem.variant.varlen
            if problem.variant.has_4bit_weight and (problem.k % UNIT or is_batched):
                raise ValueError(f"{problem} needs a K that is a multiple of {UNIT}, and no batch")
        elif problem.variant.fusion in GATHER_ONLY:
            if problem.batch > 1:
                raise ValueError(f"the epilogue {problem.epilogue} takes a batch only as groups")
            return check_problem(problem._replace(form=GATHER.name))
        elif is_formed and problem.formed(**problem.form_options) != problem:
            raise ValueError(f"{problem} ends in {problem.feature}, which that op does not take")
    if (size_bytes := operand_bytes(problem)) > MAX_OPERAND_BYTES:
        raise ValueError(f"{problem} has {size_bytes >> 30} GiB of operands, which no GPU holds")
    return problem


def is_plain_gemm(problem: Problem) -> bool:
    if not isinstance(problem, GemmProblem):
        return False
    return not problem.epilogue and problem.variant.operands is DENSE


def nearest_timed(problem: RowProblem) -> RowProblem:
    """The `plain` or `general` problem that is timed in place of a recorded one."""
    kind, dtype = problem.variant.kind, problem.variant.dtype
    if problem.variant.form != "general":
        return RowProblem.plain(kind, problem.rows, problem.n, dtype)
    # All but RMSNorm are timed in fp32, which runs on bf16's kernels.
    return RowProblem.general(
        kind, problem.rows, problem.n, dtype if kind.startswith("rmsnorm") else "bf16"
    )
