"""A CSV of sizes as people and spreadsheets save it: its delimiter, its header and its numbers."""

import contextlib
import csv
import functools
import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

DELIMITERS = "\t;|, "
SIZES = ("m", "n", "k", "batch", "rows")
COLUMNS = (*SIZES, "dtype", "layout", "epilogue", "store", "op", "form", "grouped", "gather", "fp8")
MAX_ROWS = 50_000
HEAD_LINES = 100
"""The delimiter is told from these."""

_ASIDE = re.compile(r"#(\s.*)?|```\w*|((grand |sub)?totals?|sum|average):?", re.IGNORECASE)
"""What starts a row that is no shape."""


class Row(NamedTuple):
    line: int
    cells: dict[str, str]
    marks: str
    """The decimal marks that the file's sizes leave possible."""

    def size(self, column: str) -> int:
        text, name = self.cells[column], column if column[1:] else column.upper()
        found = readings(text)
        values = sorted({found[x] for x in self.marks if x in found} or set(found.values()))
        if not values:
            shown = repr(text[:40]) if text else "empty"
            raise ValueError(f"{name} is {shown}; it must be a whole number, with all its digits")
        if len(values) > 1:
            raise ValueError(f"{name} is {text!r}; write {values[0]} or {values[1]}")
        return values[0]


@functools.lru_cache(maxsize=4096)
def readings(text: str) -> dict[str, int]:
    """The whole number that the text is with a point for a decimal mark, and with a comma.

    Not 1.28E+05: that is how a spreadsheet rounds 128256.
    """
    found = {}
    for mark, other in (".,", ",."):
        digits = rf"\d{{1,30}}|[1-9]\d{{0,2}}(?:[{other}'\u2019_\s]\d{{3}}){{1,9}}"
        pattern = rf"'?([+-]?(?:{digits}))(?:[{mark}](\d{{0,30}}))?([eE][+-]?\d\d?)?"
        if match := re.fullmatch(pattern, text):
            whole, fraction, exponent = match.groups("")
            value = Decimal(re.sub(r"[^-\d]", "", whole) + f".{fraction}{exponent}")
            if value == int(value) and len(str(abs(int(value)))) <= len(value.as_tuple().digits):
                found[mark] = int(value)
    return found


@contextlib.contextmanager
def at_line(path: Path | str, line: int) -> Iterator[None]:
    try:
        yield
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}, line {line}: {error}") from None


def split(line: str, delimiter: str) -> list[str]:
    with contextlib.suppress(csv.Error):
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return []


def header_of(cells: list[str]) -> list[str] | None:
    """The columns' names, if the row is a header. A note, as in `M (tokens)`, does not count."""
    names = [re.split(r"[(\[]", x)[0].strip("#*:\ufeff \xa0").lower() for x in cells]
    enough = ({"m", "n", "k"}, {"op", "m", "n"}, {"op", "rows", "n"})
    return names if any(x <= set(names) for x in enough) else None


def find_delimiter(lines: list[str]) -> tuple[str, bool]:
    """And whether there is a header."""
    head = [x for x in lines if x.strip()][:HEAD_LINES]
    for delimiter in DELIMITERS[:-1]:
        if any(header_of(split(x, delimiter)) for x in head):
            return delimiter, True
    numbers = [x.strip() for x in head if re.match(r"""[\s"';,|]*\d""", x)]
    delimiter = next((x for x in DELIMITERS if any(line.count(x) > 1 for line in numbers)), ",")
    return delimiter, any(header_of(split(x, delimiter)) for x in head)


def read_sheet(path: Path | str, lines: list[str]) -> list[Row]:
    """Without a header, the columns are M, N and K. Titles, notes and totals are passed over."""
    delimiter, headed = find_delimiter(lines)
    ended = (f"{x}\n" for x in (*lines, ""))
    reader = csv.reader(ended, delimiter=delimiter, skipinitialspace=True)
    names: list[str] = []
    rows: dict[tuple[tuple[str, str], ...], int] = {}
    while (line := reader.line_num + 1) <= len(lines):
        with at_line(path, line):
            cells = [x.strip() for x in next(reader)]
            if reader.line_num > len(lines):
                raise ValueError("a quote opens here, and is never closed")
            if header := header_of(cells):
                names = header
                if twice := [x for x in COLUMNS if names.count(x) > 1]:
                    raise ValueError(f"two columns are called {twice[0]}")
            elif any(cells) and not _ASIDE.fullmatch(next(filter(None, cells))):
                named = name_cells(cells, names) if names else unnamed(cells, headed, bool(rows))
                if any(named.get(x) for x in "mnk"):
                    check_commas(named, delimiter)
                    rows.setdefault(tuple(named.items()), line)
            if len(rows) > MAX_ROWS:
                raise ValueError(f"the limit is {MAX_ROWS} distinct shapes")
    sizes = [readings(text) for row in rows for name, text in row if name in SIZES]
    marks = "".join(x for x in ".," if all(x in found for found in sizes if found))
    marks = "." if delimiter == "," and "." in marks else marks
    return [Row(line, dict(row), marks) for row, line in rows.items()]


def name_cells(cells: list[str], names: list[str]) -> dict[str, str]:
    if any(cells[len(names) :]):
        raise ValueError(f"it has {len(cells)} cells, but the header has {len(names)}")
    padded = cells + [""] * len(names)
    return {name: x for name, x in zip(names, padded, strict=False) if name in COLUMNS}


def unnamed(cells: list[str], headed: bool, started: bool) -> dict[str, str]:
    """A row under no header: M, N and K, or nothing for a title."""
    filled = [x for x in cells if x]
    numbers = sum(bool(readings(x)) for x in filled)
    if headed:
        if numbers >= 3:
            raise ValueError("it holds sizes, but comes before the header")
        return {}
    if not (numbers or started):
        if len(filled) >= 3 and all(len(x.split()) == 1 for x in filled):
            raise ValueError("a header must name the columns M, N and K, in UTF-8")
        return {}
    if len(filled) != 3:
        raise ValueError(f"with no header, a row is M, N and K; this has {len(filled)} cells")
    return dict(zip("mnk", filled, strict=True))


def check_commas(cells: dict[str, str], delimiter: str) -> None:
    for name in SIZES if delimiter in ", " else ():
        if re.fullmatch(r"0\d\d", cells.get(name, "")):
            raise ValueError(
                f"{cells[name]} seems to follow a thousands separator; leave those out"
            )
