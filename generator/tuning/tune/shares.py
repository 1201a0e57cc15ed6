"""Which of a workload's shapes are searched, and for what share of its time each one stands."""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterator

from quack_aot.core.ops import parse_problem

from ...spaces.ops.problems import floor_us, pin_place
from .session import Session

REACH = 1.2
"""A winner is tried on the workload's other sizes of M within this factor of its own."""
OWN_SEARCH = 0.2
"""A size with this share of its band's calls is searched, as the band's most called one is."""


def within_reach(sizes: list[int], size: int) -> tuple[int, int]:
    """A slice of the sorted sizes."""
    return bisect.bisect_left(sizes, size / REACH), bisect.bisect(sizes, size * REACH)


class Shares:
    """A band is the sizes of one problem within reach of a size that is called more than they."""

    def __init__(self, session: Session) -> None:
        self.workload = workload = session.workload
        self.names: dict[str, dict[int, str]] = defaultdict(dict)
        """For each key of a pin, the workload's shapes by their sizes, from the least."""
        for (key, size), shape in sorted((pin_place(x), x) for x in workload.calls):
            self.names[key][size] = shape
        self._sizes = {key: list(names) for key, names in self.names.items()}
        self.estimates_us: dict[str, float] = {}
        times: dict[str, float] = {}
        for band in (x for names in self.names.values() for x in self.bands(names)):
            us = session.before.least_us(parse_problem(band[0]), False)
            us = us if us < math.inf else floor_us(band[0], session.gpu)
            self.estimates_us |= dict.fromkeys(band, us)
            calls = sum(workload.calls[x] for x in band)
            least = OWN_SEARCH * calls if workload.is_counted else 0
            others = {x: workload.calls[x] for x in band[1:] if workload.calls[x] >= least}
            for shape, count in {band[0]: calls - sum(others.values()), **others}.items():
                times[shape] = us * count if workload.is_counted else 1
        total = sum(times.values())
        self.searched = {x: times[x] / total for x in workload.calls if x in times}
        """Each with its share. Those of a workload that was not counted are all equal."""

    def bands(self, names: dict[int, str]) -> Iterator[list[str]]:
        """Each starts with its most called shape."""
        left = list(names)
        for size in sorted(names, key=lambda x: (-self.workload.calls[names[x]], -x)):
            start, end = within_reach(left, size)
            if size in (band := left[start:end]):
                del left[start:end]
                yield [names[size], *(names[x] for x in band if x != size)]

    def beside(self, shape: str) -> Iterator[list[int]]:
        """The workload's sizes within reach on each side, outward, up to one that is searched."""
        key, size = pin_place(shape)
        names, sizes = self.names[key], self._sizes[key]
        (start, end), own = within_reach(sizes, size), bisect.bisect_left(sizes, size)
        for side in sizes[start:own][::-1], sizes[own + 1 : end]:
            last = next((i for i, x in enumerate(side) if names[x] in self.searched), len(side))
            if side and (last or abs(side[0] - size) > 1):
                yield side[: last + 1]
