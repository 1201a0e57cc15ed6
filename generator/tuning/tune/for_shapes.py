"""Tuning for a user's shapes. Each that is searched gets a pin: the new winner, or what held its
place. A winner's pin then grows over the workload's sizes beside it."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

from quack_aot.packs.table import PinRange

from ...spaces.ops import OPS, op_of
from ...spaces.ops.problems import Chooser, pin_place, resized, timed_as
from ..runner.gpu_work import Reading
from ..runner.timings import standings
from .finals import Pair, Rematch, measure_again, play_off, rematches
from .goal import ReportRow, TuneOutcome, with_pins
from .plan_shapes import ShapesPlanner
from .rounds import search
from .session import Session
from .shares import Shares
from .spans import Found, Span
from .study import Study
from .verdict import MIN_NOISE

FINALS = {True: (0.5, 0.5), False: (5.0, 0.8)}
"""By whether time is the objective: a shape's seconds of finals, and their greatest share."""
SPAN_FINALS = 1.5
"""The finals on one side of a shape take so many times as long as its own."""
SPAN_TRIES = 3
SETTLING_S = 2
FINALS_AT_ONCE = 8


class ShapesGoal:
    def __init__(self, session: Session) -> None:
        self.session, self.shares = session, Shares(session)
        shapes = self.shares.searched
        self.timed = {x: timed_as(x) for x in shapes}
        self.old = {x: session.old_choice(x) for x in shapes}
        ops = {op_of(x) for x in shapes}
        self.studies = [Study(session, name) for name, op in OPS.items() if op in ops]
        for shape, timed in self.timed.items():
            if timed != shape and not self.can_run(timed, self.old[shape]):
                session.store.skipped[timed] = f"it stands for {shape}, and cannot run its choice"

    def can_run(self, problem: str, candidate: str) -> bool:
        return all(x.can_run(problem, candidate) for x in self.studies if x.op is op_of(problem))

    def search(self) -> None:
        session, budget = self.session, self.session.budget
        shape_s, most = FINALS[session.job.objective == "time"]
        sides = sum(1 for x in self.old for _ in self.shares.beside(x))
        finals_s = (
            SETTLING_S + shape_s * (len(self.old) + SPAN_FINALS * sides) / session.pool.workers
        )
        old = {self.timed[x]: candidate for x, candidate in self.old.items()}
        shares: dict[str, float] = defaultdict(float)
        for shape, share in self.shares.searched.items():
            shares[self.timed[shape]] += share
        planner = ShapesPlanner(session, self.studies, old, shares)
        search(session, planner, budget.end - min(finals_s, most * budget.left_s))

    def promise(self, shape: str) -> float:
        """About the share of the workload's time that its leader saves. 0 if it has none."""
        if not (times := standings(self.session.store.by_problem[self.timed[shape]][:])):
            return 0
        saved = 1 - min(times.values()) / times.get(self.old[shape], float("inf"))
        return self.shares.searched[shape] * max(saved, MIN_NOISE)

    def finish(self) -> TuneOutcome:
        """A few shapes at a time, so that those with most to gain are done if time runs out."""
        session, budget = self.session, self.session.budget
        session.pool.cancel()
        until, step = budget.end, FINALS_AT_ONCE * session.pool.workers
        session.pool.wait(until)
        promises = {x: self.promise(x) for x in self.old}
        measured = sorted(filter(promises.get, self.old), key=promises.__getitem__, reverse=True)
        leaders: dict[str, dict[str, Reading]] = {}
        pairs: dict[str, Pair] = {}
        spans: list[Span] = []
        for some in (measured[i : i + step] for i in range(0, len(measured), step)):
            if time.monotonic() > until:
                break
            session.activity = "second measurements"
            waiting = some
            while waiting:  # again, if all of a shape's leaders failed their checks
                leaders |= self.checked_leaders(waiting, until)
                waiting = [
                    x
                    for x in waiting
                    if leaders[x] and not session.store.sound(self.timed[x], leaders[x])
                ]
            new = {x: self.winner(x, leaders[x]) for x in some}
            pairs.update({x: Pair(self.timed[x], self.old[x], y) for x, y in new.items() if y})
            measure_again(session, own := [pairs[x] for x in some if x in pairs], until)
            found = rematches(session, own)
            judged = [self.row(x, pairs.get(x), found, leaders.get(x, {})) for x in some]
            spans += self.widen(judged, until)

        found = rematches(session, [*pairs.values(), *(x for y in spans for x in y.pairs.values())])
        rows = [self.row(x, pairs.get(x), found, leaders.get(x, {})) for x in self.old]
        kept = ("replaced", "kept") if session.job.out else ("replaced",)
        pins = {x.problem: x.after for x in rows if x.outcome in kept}
        pins = {x: y for x, y in pins.items() if session.has_passed(self.kernel(x, y))}
        notes = [f"{x} was timed as {y}" for x, y in self.timed.items() if x != y]
        spans = sorted((x for x in spans if pins.get(x.shape) == x.winner), key=lambda x: x.shape)
        ranges = self.ranges(spans, found)
        notes += [
            f"{key} is pinned for {x.low} to {x.high} rows: {x.candidate}" for key, x in ranges
        ]
        rows += self.rows_beside(spans, found)
        rows = [x._replace(estimate_us=self.shares.estimates_us[x.problem]) for x in rows]
        return TuneOutcome((lambda x: with_pins(x, pins, ranges)) if pins else None, rows, notes)

    def widen(self, rows: Sequence[ReportRow], until: float) -> list[Span]:
        """Try the winners beside their shapes. One of an earlier run counts as a winner too."""
        session = self.session
        tried: list[Span] = []
        shipped = Chooser(session.before.last_layer)
        studies = {x.op: x for x in self.studies}
        spans = [
            Span(studies[op_of(x.problem)], x.problem, x.after, ends)
            for x in rows
            for ends in self.shares.beside(x.problem)
            if x.outcome == "replaced" or (x.outcome == "kept" and x.after != shipped(x.problem))
        ]
        for _ in range(SPAN_TRIES):
            measure_again(session, pairs := [x for y in spans for x in y.pairs.values()], until)
            tried, found = tried + spans, rematches(session, pairs)
            spans = [x for span in spans if time.monotonic() < until and (x := span.shorter(found))]
        return tried

    def ranges(self, spans: Sequence[Span], found: Found) -> list[tuple[str, PinRange]]:
        """With their keys. Where two overlap, the later holds. None takes in another's own size."""
        reached: dict[tuple[str, str], set[int]] = {}
        for x in spans:
            if (end := x.reached(found)) != x.start and resized(x.shape, end) in self.old:
                end += 1 if end < x.start else -1
            reached.setdefault((x.shape, x.winner), {x.start}).add(end)
        return [
            (pin_place(shape)[0], PinRange(min(sizes), max(sizes), winner))
            for (shape, winner), sizes in reached.items()
            if len(sizes) > 1
        ]

    def rows_beside(self, spans: Sequence[Span], found: Found) -> Iterator[ReportRow]:
        """Of the shapes that were not searched. One in a range has the nearest measured times."""
        covering: dict[str, Span] = {}
        for span in spans:
            names = self.shares.names[pin_place(span.shape)[0]]
            reach = span.distance(span.reached(found))
            covering |= {names[x]: span for x in span.ends if span.distance(x) <= reach}
        for shape in (x for x in self.session.job.shapes if x not in self.old):
            old, size = self.session.old_choice(shape), pin_place(shape)[1]
            if shape not in covering or covering[shape].winner == old:
                yield ReportRow(shape, "left", old, old)
                continue
            wins = covering[shape].wins(found)
            nearest = wins[min((abs(x - size), x) for x in wins)[1]]
            yield ReportRow(
                shape, "in range", old, covering[shape].winner, nearest.old, nearest.new
            )

    def checked_leaders(self, shapes: list[str], until: float) -> dict[str, dict[str, Reading]]:
        session = self.session
        ranked = play_off(session, list(dict.fromkeys(self.timed[x] for x in shapes)), until)
        leaders = {
            x: {y: z for y, z in ranked[self.timed[x]].items() if self.can_run(x, y)}
            for x in shapes
        }
        kernels = [self.kernel(x, y) for x in shapes for y in (self.old[x], *leaders[x])]
        session.fetch(kernels, until)
        while unchecked := self.unchecked(shapes, leaders):
            session.check(unchecked, until)
            if self.unchecked(shapes, leaders) == unchecked:
                break
        return leaders

    @staticmethod
    def kernel(shape: str, candidate: str) -> str:
        return op_of(shape).kernel_of(shape, candidate)

    def winner(self, shape: str, leaders: dict[str, Reading]) -> str | None:
        """The best leader that passed its check, and that the table may hold."""
        table = None if self.session.job.out else self.session.before.table
        kernels = {x: self.kernel(shape, x) for x in leaders}
        allowed = (x for x, y in kernels.items() if table is None or y in table.kernels)
        return next((x for x in allowed if self.session.has_passed(kernels[x])), None)

    def unchecked(self, shapes: list[str], leaders: dict[str, dict[str, Reading]]) -> list[str]:
        """The unchecked kernels of each shape's old choice and of its best sound leader."""
        sound = self.session.store.sound
        wanted = [
            self.kernel(x, candidate)
            for x in shapes
            for candidate in (*sound(x, [self.old[x]]), *list(sound(x, leaders[x]))[:1])
        ]
        return [x for x in wanted if not self.session.has_passed(x)]

    def row(
        self, shape: str, pair: Pair | None, found: dict[Pair, Rematch], leaders: dict[str, Reading]
    ) -> ReportRow:
        old, skipped = self.old[shape], self.timed[shape] in self.session.store.skipped
        if pair and pair.new == old:
            return ReportRow(shape, "kept", old, old, leaders[old], leaders[old])
        if pair is None or (rematch := found.get(pair)) is None:
            failed = skipped or bool(leaders and not self.session.store.sound(shape, leaders))
            return ReportRow(shape, "failed" if failed else "out of time", old, old)
        if rematch.verdict.wins:
            return ReportRow(
                shape, "replaced", old, pair.new, rematch.old, rematch.new, rematch.verdict.noise
            )
        return ReportRow(shape, "kept", old, old, rematch.old, rematch.old, rematch.verdict.noise)
