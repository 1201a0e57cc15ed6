"""Carrying a shape's winner to the sizes of M beside it, as far as it is seen to win.

Today's choice varies along the way. The winner meets each such choice in a second measurement,
at the size where the cost model favours that choice most. A range ends at a size where it won.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from quack_aot.core.ops import parse_problem

from ...spaces.ops import op_of
from ...spaces.ops.problems import pin_place, resized, suitable, timed_as
from ...spaces.ops.variants import original
from .finals import Pair, Rematch
from .study import Study

TILE_STEP, EVERY_SIZE = 8, 64
"""Every tile is a multiple of the first. Up to the second, each size is priced."""
MAX_STEPS = 256

Found = Mapping[Pair, Rematch]


class Span:
    """The sizes from a shape's own to one of the workload's, on one side."""

    def __init__(self, study: Study, shape: str, winner: str, ends: Sequence[int]) -> None:
        """`ends` are the workload's sizes on that side, outward."""
        self.study, self.shape, self.winner, self.ends = study, shape, winner, ends
        self.start = pin_place(shape)[1]
        self.old: dict[int, str] = {}
        """Today's choice at each size, outward, as far as the winner may run."""
        sizes = self.sizes()
        prices = dict(zip(sizes, self.prices(winner, sizes), strict=True))
        for size, us in prices.items():
            if us == math.inf or not suitable(name := resized(shape, size))(winner):
                break
            self.old[size] = study.session.old_choice(name)
        rivals = defaultdict(list)
        for size, old in self.old.items():
            rivals[old].append(size)
        rivals.pop(winner, None)
        self.hardest: dict[str, int] = {}
        """For each of today's choices, the size at which it is the hardest to beat."""
        for old, own in rivals.items():
            # Another size may be repacked, which would hide the kernels' difference.
            own = [x for x in own if x % TILE_STEP == 0 or x <= EVERY_SIZE] or own
            odds = [prices[x] / us for x, us in zip(own, self.prices(old, own), strict=True)]
            if min(odds) > 0:
                self.hardest[old] = own[odds.index(max(odds))]

    def distance(self, size: int) -> int:
        return abs(size - self.start)

    def sizes(self) -> list[int]:
        """Those at which a choice or a count of tiles may change, and the workload's own."""
        low, high = sorted((self.start, self.ends[-1]))
        step = (
            1 if high <= EVERY_SIZE else TILE_STEP * math.ceil((high - low) / TILE_STEP / MAX_STEPS)
        )
        problem = parse_problem(self.shape)
        pins = self.study.session.before.pins(type(problem), problem[1:])
        edges = (x for pin in pins for x in (pin.low, pin.high))
        sizes = {*range(0, high + 1, step)[low // step :], *edges, *self.ends} - {self.start}
        return sorted((x for x in sizes if low <= x <= high), key=self.distance)

    def prices(self, candidate: str, sizes: Sequence[int]) -> list[float]:
        """Infinite where it cannot run, or cannot be timed. All alike if no model has it."""
        kernel = op_of(self.shape).kernel_of(original(self.shape), candidate)
        if kernel not in self.study.fitted.rows:
            return [1.0] * len(sizes)
        names = [resized(self.shape, x) for x in sizes]
        problems = [original(x) for name in names for x in (name, timed_as(name))]
        times = self.study.fitted.price(problems, [(kernel, candidate)])
        return list(times.reshape(-1, 2).max(axis=1))

    @functools.cached_property
    def pairs(self) -> dict[int, Pair]:
        """What to measure, by size. Nothing where the winner is today's choice."""
        end = [x for x in self.ends if x in self.old][-1:]
        sizes = [x for x in (*self.hardest.values(), *end) if self.old[x] in self.hardest]
        return {x: self.pair_at(x) for x in sizes}

    def pair_at(self, size: int) -> Pair:
        return Pair(timed_as(resized(self.shape, size)), self.old[size], self.winner)

    def wins(self, found: Found) -> dict[int, Rematch]:
        return {x: found[y] for x, y in self.pairs.items() if y in found and found[y].verdict.wins}

    def reached(self, found: Found) -> int:
        """The far end of the range. A loss that another span met with this winner counts too."""
        wins, end = self.wins(found), self.start
        for size, old in self.old.items():
            if old != self.winner and self.hardest.get(old) not in wins:
                break
            if (seen := found.get(self.pair_at(size))) and not seen.verdict.wins:
                break
            end = size if size in wins else end
        return end

    def shorter(self, found: Found) -> "Span | None":
        """After a loss, another try on the workload's sizes in the nearer half of the way to it."""
        if not (lost := self.pairs.keys() - self.wins(found).keys()):
            return None
        done, limit = self.distance(self.reached(found)), min(map(self.distance, lost))
        ends = [x for x in self.ends if self.distance(x) <= (done + limit) / 2]
        is_further = ends and self.distance(ends[-1]) > done
        return Span(self.study, self.shape, self.winner, ends) if is_further else None
