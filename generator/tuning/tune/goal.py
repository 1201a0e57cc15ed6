"""What the two kinds of tuning share: for a user's shapes, and for a whole cost model."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple, Protocol

from quack_aot.packs.table import PinRange, Table

from ...spaces.ops.problems import pin_place
from ..runner.gpu_work import Reading
from ..stages.pins import without_overruled
from .study import Study


class ReportRow(NamedTuple):
    """One problem in the report."""

    problem: str
    outcome: str
    before: str
    after: str
    old: Reading | None = None
    new: Reading | None = None
    noise: float | None = None
    estimate_us: float = 0.0
    """The cost model's, for a shape that has no readings."""


class TuneOutcome(NamedTuple):
    change: Callable[[Table], Table] | None
    """From the table that is there to the one to write. None if nothing was gained."""
    rows: list[ReportRow]
    notes: list[str]


class Goal(Protocol):
    studies: list[Study]

    def search(self) -> None:
        """It leaves enough of the budget to finish."""

    def finish(self) -> TuneOutcome:
        """If a Ctrl-C cuts it short, it is called again with less time."""


def with_pins(
    table: Table, pins: Mapping[str, str], spans: Iterable[tuple[str, PinRange]] = ()
) -> Table:
    """Pin problems' own sizes, and ranges under their keys.

    A single size goes before any range, and a new range before the older ones, which it has beaten.
    """
    ranges, places = dict(table.pins), ((pin_place(x), y) for x, y in pins.items())
    for key, pin in (*spans, *((key, PinRange(size, size, x)) for (key, size), x in places)):
        others = [x for x in ranges.get(key, ()) if (x.low, x.high) != (pin.low, pin.high)]
        ranges[key] = sorted(
            [pin, *others], key=lambda x: (0, x.low) if x.low == x.high else (1, 0)
        )
    return replace(table, pins=without_overruled(ranges))
