"""A CSV of sizes as people and spreadsheets save it: its delimiter, its header and its numbers."""

import contextlib
import csv
import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from decimal import Decimal
from itertools import chain, compress, filterfalse, islice, repeat
from operator import add, itemgetter, length_hint
from pathlib import Path
from typing import NamedTuple

from ..core.messages import quoted
from ..core.problem import DTYPES
from .columns import DIMENSIONS, NOTHING, RESULTS, SIZES, columns_of, is_header, is_vague, word_of
from .notes import Notes, error_at

DELIMITERS = "\t;|, "
MAX_ROWS = 50_000
MAX_CELLS = 2**14
"""Of a row. A spreadsheet has no more columns."""
MAX_ROW_LENGTHS = 32
"""Under one header, rows of so many lengths get the shortcut for repeats."""
MAX_DIGITS = 30
HEAD_LINES, HEAD_CHARS = 100, 2**16
"""The delimiter is told from this much."""

_ASIDE = re.compile(r"#\s|(#|```\w{0,20}|((grand |sub)?totals?|sum|average):?)$", re.IGNORECASE)
"""The first cell of a comment or a total."""
_RULE = re.compile(r":?[-=+]{3,200}:?")
_NUMBERS = {
    mark: re.compile(
        rf"'?([+-]?(?:\d{{1,{MAX_DIGITS}}}|[1-9]\d{{0,2}}(?:[{other}'\u2019_\s]\d{{3}}){{1,9}}))"
        rf"(?:[{mark}](\d{{0,{MAX_DIGITS}}}))?([eE][+-]?\d\d?)?"
    )
    for mark, other in (".,", ",.")
}
_NOT_DIGITS = re.compile(r"[^-\d]")


class SheetRow(NamedTuple):
    line: int
    cells: dict[str, str]
    marks: str
    """The decimal marks that the file's sizes leave possible."""
    repeats: int = 1
    """How many rows have these cells, if one of them is `calls`."""

    def size(self, column: str) -> int:
        if (text := self.cells[column]).isdecimal() and len(text) <= MAX_DIGITS:
            return int(text)
        found, name = readings(text), column if column[1:] else column.upper()
        values = sorted({found[x] for x in self.marks if x in found} or set(found.values()))
        if not values:
            shown = quoted(text, 40) if text else "empty"
            raise ValueError(f"{name} is {shown}; it must be a whole number, with all its digits")
        if len(values) > 1:
            raise ValueError(f"{name} is {text!r}; write {values[0]} or {values[1]}")
        return values[0]


@functools.lru_cache(maxsize=2**17)
def readings(text: str) -> dict[str, int]:
    """The whole number that the text is with a point for a decimal mark, and with a comma.

    Not 1.28E+05: that is how a spreadsheet rounds 128256.
    """
    if text.isdecimal() and len(text) <= MAX_DIGITS:
        return dict.fromkeys(_NUMBERS, int(text))
    if text.endswith(".0") and text[:-2].isdecimal() and len(text) <= MAX_DIGITS:  # from pandas
        return {".": int(text[:-2])}
    found = {}
    for mark, pattern in _NUMBERS.items():
        if match := pattern.fullmatch(text):
            whole, fraction, exponent = match.groups("")
            value = Decimal(_NOT_DIGITS.sub("", whole) + f".{fraction}{exponent}")
            if value == int(value) and len(str(abs(int(value)))) <= len(value.as_tuple().digits):
                found[mark] = int(value)
    return found


def split(line: str, delimiter: str) -> list[str]:
    with contextlib.suppress(csv.Error):
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return []


def find_delimiter(lines: list[str]) -> tuple[str, bool]:
    """And whether there is a header."""
    first = (x[:HEAD_CHARS] for x in islice(filter(str.strip, lines), HEAD_LINES))
    head = "\n".join(first)[:HEAD_CHARS].split("\n")
    for delimiter in DELIMITERS[:-1]:
        if any(is_header(split(x, delimiter)) for x in head):
            return delimiter, True
    numbers = [x.strip() for x in head if re.match(r"""[\s"';,|]*\d""", x)]
    default = " " if any(is_header(split(x, " ")) for x in head) else ","
    delimiter = next((x for x in DELIMITERS if any(y.count(x) > 1 for y in numbers)), default)
    return delimiter, any(is_header(split(x, delimiter)) for x in head)


class Section:
    """A header, and the distinct rows under it."""

    def __init__(self, titles: tuple[str, ...]) -> None:
        self.titles, self.columns = titles, columns_of(titles)
        self.rows: dict[tuple[str, ...], int] = {}
        """The cells of the columns that are read, and the first line that has them."""
        self.is_counted = "calls" in self.columns.values()
        """If so, the calls of rows that are alike add up, and no repeat may be passed over."""
        self.repeats: Counter[int] = Counter()
        """For each of those first lines."""
        self.seen_lines = {""}
        self.seen_keys: set[object] = set()
        self.keys: dict[int, Callable[[list[str]], object]] = {}
        """For each length of a row, what picks the cells that can make it differ from another."""
        self._dimensions = [place for place, x in self.columns.items() if x in DIMENSIONS]
        self._blank = {place for place, x in enumerate(titles) if x in ("", "#")}
        """The columns that have no name, and so far no data."""

    def remember(self, cells: list[str]) -> None:
        """From now on, a row that differs only in ignored cells is passed over at little cost."""
        if (count := len(cells)) not in self.keys:
            if len(self.keys) >= MAX_ROW_LENGTHS:
                return
            read = [x for x in self.columns if x < count]
            empty = [x for x in range(count) if x in self._blank or x >= len(self.titles)]
            self.keys[count] = itemgetter(*read, *empty)
        self.seen_keys.add(self.keys[count](cells))

    def dimensions(self, cells: list[str]) -> list[str]:
        """A row's M, N and K, as far as it has them."""
        return [cells[x] for x in self._dimensions if x < len(cells)]

    def add(self, cells: list[str], line: int) -> bool:
        """Returns whether the row is a new one."""
        if self._blank and (used := self._blank.intersection(filled_places(cells))):
            self._blank -= used
            self.keys.clear()
        picked = tuple([cells[x] if x < len(cells) else "" for x in self.columns])
        self.repeats[first := self.rows.setdefault(picked, line)] += 1
        return first == line

    def misfits(self) -> set[int]:
        """The places of vaguely named columns that hold something else, as `B` may hold shapes."""
        misfits = set()
        for i, (place, column) in enumerate(self.columns.items()):
            if is_vague(self.titles[place]):
                words = {word_of(x[i]) for x in self.rows}.difference(NOTHING)
                if words and not any(
                    readings(x) if column in SIZES else x in DTYPES for x in words
                ):
                    misfits.add(place)
        return misfits

    def ignored(self, misfits: set[int]) -> Iterator[str]:
        results = RESULTS if {"our_us", "right"} <= set(self.titles) else ()
        for place, title in enumerate(self.titles):
            if place in misfits or not (place in self.columns or place in self._blank):
                if not title:
                    yield f"{place + 1} (no name)"
                elif title not in results:
                    yield quoted(title, 40)

    def named(self, cells: tuple[str, ...], misfits: set[int]) -> dict[str, str]:
        """A row's cells by column. Those that mean the same must agree."""
        named = dict(zip(self.columns.values(), cells, strict=True))
        if len(named) == len(cells) and not misfits:
            return named
        named, titles = dict.fromkeys(named, ""), {}
        for (place, column), cell in zip(self.columns.items(), cells, strict=True):
            if place in misfits:
                continue
            if (other := named[column]).lower() in NOTHING:
                named[column], titles[column] = cell, self.titles[place]
            elif cell.lower() not in NOTHING and not agree(cell, other):
                first, second = (quoted(x, 40) for x in (titles[column], self.titles[place]))
                raise ValueError(
                    f"{first} is {quoted(other, 40)} and {second} is {quoted(cell, 40)}, but both "
                    f"mean {column}; call the right one {column}"
                )
        return named


def filled_places(cells: list[str]) -> Iterator[int]:
    return compress(range(len(cells)), cells)


def agree(first: str, second: str) -> bool:
    same_number = readings(first).items() & readings(second).items()
    return bool(same_number) or word_of(first) == word_of(second)


class Sheet:
    """Reads the lines in turn. One that it has seen under the same header costs next to nothing."""

    def __init__(self, lines: list[str], notes: Notes) -> None:
        self.lines, self.notes = lines, notes
        self.delimiter, self.headed = find_delimiter(lines)
        self.section = self.bare = Section(("m", "n", "k"))
        """`bare` holds the rows that come before any header."""
        self.sections: dict[tuple[str, ...], Section] = {(): self.bare}
        self.count = 0
        """Of distinct rows, under all the headers."""

    def read(self, path: Path | str) -> None:
        """A trace may have a million rows and few shapes, so this loop does little for a repeat."""
        total, delimiter = len(self.lines), self.delimiter
        rest = iter(self.lines)
        later = chain(map(add, rest, repeat("\n")), unclosed())
        while length_hint(rest):
            section = self.section
            seen, keys, seen_keys = section.seen_lines, section.keys, section.seen_keys
            for text in filterfalse(seen.__contains__, rest):
                left = length_hint(rest)
                try:
                    if len(text) >= MAX_CELLS or '"' in text:
                        cells = self.split_quoted(text, later)
                    else:
                        cells = text.split(delimiter)
                        if delimiter == " " and "" in cells:
                            cells = list(filter(None, cells))
                    if not ((key := keys.get(len(cells))) and key(cells) in seen_keys):
                        self.take(cells, total - left)
                except (ValueError, csv.Error) as error:
                    raise error_at(path, total - left, error) from None
                if self.section is not section:
                    break
                if (
                    len(seen) < 2 * MAX_ROWS
                    and left == length_hint(rest)
                    and not section.is_counted
                ):
                    seen.add(text)

    def split_quoted(self, text: str, later: Iterator[str]) -> list[str]:
        """A quoted cell may go on in later lines."""
        lines = chain((text + "\n",), later)
        cells = next(csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True))
        if len(cells) > MAX_CELLS:
            raise ValueError(f"it has {len(cells)} cells; the limit is {MAX_CELLS}")
        return cells

    def take(self, raw: list[str], line: int) -> None:
        """Read a row that is new: a shape, a header, or something to pass over."""
        cells, section = list(map(str.strip, raw)), self.section
        first = next(filter(None, cells), "")
        # The mark of a header in a comment, as NumPy writes it, is no column.
        is_marked = self.delimiter == " " and section.titles[0] == "#" != first
        shift = int(is_marked and len(cells) == len(section.titles) - 1)
        cells = [""] * shift + cells
        is_bare = section is self.bare
        sizes = list(filter(None, cells)) if is_bare else section.dimensions(cells)
        numbers = sum([x.isdecimal() or bool(readings(x)) for x in sizes])
        is_aside = _ASIDE.match(first)
        if is_aside or numbers < 2 or (is_bare and (self.headed or len(sizes) != 3)):
            self.notes.count_aside(sum(map(len, raw)) + len(raw))
            if is_header(cells):
                return self.start_section(cells[shift:])
        if is_aside or not first or (not numbers and _RULE.fullmatch(first)):
            self.pass_over(
                cells, line, "a total" if first[:1].isalpha() else "a comment", numbers > 1
            )
        elif is_bare:
            self.take_bare(sizes, numbers, line)
        else:
            self.check_width(cells, line, shift)
            if not any(sizes):
                return self.pass_over(cells, line, "a row with no M, N or K", False)
            self.add(cells, line)
            if not (shift or section.is_counted):
                section.remember(raw)

    def start_section(self, cells: list[str]) -> None:
        """A header in a comment counts, as NumPy writes it so, unless it follows a plain one."""
        titles = tuple(cells[: max(filled_places(cells)) + 1] if self.delimiter == " " else cells)
        if titles not in self.sections:
            self.sections[titles] = Section(titles)
        new, old = self.sections[titles], self.section
        is_comment = cells[0].startswith("# ") or (cells[0] == "#" and self.delimiter == " ")
        plain_before = old is not self.bare and not old.titles[0].startswith("#")
        if is_comment and plain_before and [*new.columns.values()] != [*old.columns.values()]:
            raise ValueError("this comment names other columns than the header; delete it or its #")
        if not (is_comment and plain_before):
            self.section = new

    def pass_over(self, cells: list[str], line: int, kind: str, holds_sizes: bool) -> None:
        words = [x for x in cells if x not in ("", "#")]
        if len(words) == 3 and not (self.headed or self.count or holds_sizes):
            self.notes.add(line, "ignored; with no header, the columns are read as M, N and K")
        else:
            self.notes.pass_over(line, self.delimiter.join(words), kind, holds_sizes)

    def take_bare(self, filled: list[str], numbers: int, line: int) -> None:
        """A row under no header: M, N and K, or a title."""
        if self.headed and numbers >= 3:
            raise ValueError("it holds sizes, but comes before the header")
        if self.headed or not (numbers or self.count):
            if not self.headed and len(filled) >= 3 and all(len(x.split()) == 1 for x in filled):
                raise ValueError("a header must name the columns M, N and K, in UTF-8")
            self.pass_over(filled, line, "a title", False)
        elif len(filled) != 3:
            raise ValueError(f"with no header, a row is M, N and K; this has {len(filled)} cells")
        else:
            self.add(filled, line)

    def check_width(self, cells: list[str], line: int, shift: int) -> None:
        """Between spaces an empty cell cannot be seen, so a short row may be out of place."""
        columns, width = self.section.columns, len(self.section.titles)
        if any(cells[width:]):
            raise ValueError(f"it has {len(cells)} cells, but the header has {width}")
        if shift and columns.get(width - 1) not in DIMENSIONS:
            self.notes.add(line, "one cell short, so the header's # is taken to be no column")
        elif self.delimiter == " " and len(cells) < width and max(columns) >= len(columns):
            self.notes.add(line, "shorter than the header, whose last columns are taken as empty")

    def add(self, cells: list[str], line: int) -> None:
        self.count += self.section.add(cells, line)
        if self.count > MAX_ROWS:
            raise ValueError(f"the limit is {MAX_ROWS} distinct shapes")


def unclosed() -> Iterator[str]:
    """What follows the last line. The reader asks for it only from inside a quoted cell."""
    raise ValueError("a quote opens here, and is never closed")
    yield


def read_sheet(path: Path | str, lines: list[str], notes: Notes) -> list[SheetRow]:
    """Without a header, the columns are M, N and K. `notes` hears of what is passed over."""
    (sheet := Sheet(lines, notes)).read(path)
    rows, repeats = {}, Counter[int]()
    for section in filter(lambda x: x.rows, sheet.sections.values()):
        misfits = section.misfits()
        repeats.update(section.repeats)
        notes.columns.update(dict.fromkeys(section.ignored(misfits)))
        for cells, line in section.rows.items():
            try:
                rows[line] = section.named(cells, misfits)
            except ValueError as error:
                raise error_at(path, line, error) from None
    texts = {text: line for line, x in reversed(rows.items()) for y in SIZES if (text := x.get(y))}
    for text, line in texts.items() if sheet.delimiter in ", " else ():
        if len(text) == 3 and text[0] == "0" and text.isdecimal():
            cause = f"{text} seems to follow a thousands separator; leave those out"
            raise error_at(path, line, cause)
    sizes = [found for x in texts if not x.isdecimal() and (found := readings(x))]
    marks = "".join(x for x in ".," if all(x in found for found in sizes))
    marks = "." if sheet.delimiter == "," and "." in marks else marks
    return [SheetRow(line, rows[line], marks, repeats[line]) for line in sorted(rows)]
