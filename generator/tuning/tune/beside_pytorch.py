"""What a run's measurements say of PyTorch's speed: for `patch`, and for the report."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from quack_aot.dispatch.speedups import Speedups, parse_timed
from quack_aot.packs.table import Table, Timing
from quack_aot.runtime.takeover import is_ours_by_default, verdict_of

from ...spaces.ops import op_of
from ...spaces.ops.problems import Chooser, timed_as
from ..stages.speedups import thinned, timing_of, timings_of
from .session import Session
from .study import Study


class Comparison(NamedTuple):
    """A change to a table's `speedups`."""

    fresh: dict[str, Timing]
    stale: set[str]
    """Problems whose timing is of a choice that this run replaced."""

    def applied(self, table: Table) -> Table:
        kept = {name: x for name, x in table.speedups.items() if name not in self.stale}
        return replace(table, speedups=kept | self.fresh)


def compare(session: Session, studies: Sequence[Study], old: Table, choice: Chooser) -> Comparison:
    """Set against PyTorch the user's shapes, or else a sample, and the problems that `old` has.

    A card that is wholly ours by its own measured table gets no sample. A few short measurements
    of other sizes always lose, and each would cost the decoder layers near it their fusion.
    """
    measurements, shapes = session.store.measurements[:], session.job.shapes
    is_wholly_ours = session.before.own_table and verdict_of(session.before).always
    ops = [] if shapes or is_wholly_ours else [x.op for x in studies]
    wanted = (x for x in measurements if x.problem in old.speedups or op_of(x.problem) in ops)
    fresh = thinned(timings_of(wanted, choice), old.speedups)
    for shape in sorted(shapes, key=lambda x: timed_as(x) == x):  # a problem's own choice goes last
        timed = timed_as(shape)
        timing = timing_of(session.store.by_problem.get(timed, ()), choice(shape))
        if timing and parse_timed(timed):
            fresh[timed] = timing
    known = filter(parse_timed, old.speedups)
    return Comparison(fresh, {x for x in known if choice(x) != session.old_choice(x)})


def patch_note(session: Session, table: Table) -> str:
    speedups = Speedups(table.speedups)
    count, losses = len(speedups.timings), speedups.losses
    elsewhere = "takes over" if is_ours_by_default(session.before) else "leaves the work to PyTorch"
    if not count:
        return f"patch: the table has no timings beside PyTorch, so it {elsewhere}"
    return (
        f"patch: of {count} problems timed beside PyTorch, ours win or tie {count - losses} and "
        f"lose {losses}. It follows those timings, and far from them it {elsewhere}"
    )
