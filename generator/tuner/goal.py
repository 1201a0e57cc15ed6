"""What the two kinds of tuning share: for a user's shapes, and for a whole cost model."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple, Protocol

from quack_aot.core.table import Table

from ..ops import op_of
from .heats import Reading
from .study import Study


class Row(NamedTuple):
    """One problem in the report."""

    problem: str
    outcome: str
    before: str
    after: str
    old: Reading | None = None
    new: Reading | None = None
    noise: float | None = None


class Outcome(NamedTuple):
    change: Callable[[Table], Table] | None
    """From the table that is there to the one to write. None if nothing was gained."""
    rows: list[Row]
    notes: list[str]


class Goal(Protocol):
    studies: list[Study]

    def search(self) -> None:
        """It leaves enough of the budget to finish."""

    def finish(self) -> Outcome:
        """If a Ctrl-C cuts it short, it is called again with less time."""


def with_pins(table: Table, pins: Mapping[str, str]) -> Table:
    """Each holds for its problem alone, as only that had a second race, and goes before ranges."""
    ranges = dict(table.pins)
    for problem, option in pins.items():
        key, _, size = op_of(problem).pin(problem)
        others = [x for x in ranges.get(key, ()) if (x[0], x[1]) != (size, size)]
        ranges[key] = sorted([(size, size, option), *others], key=lambda x: (x[0] != x[1], x[1]))
    return replace(table, pins=ranges)
