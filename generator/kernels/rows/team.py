"""How threads share rows, and stream them through shared memory. The width is a run-time value.

A team is the `lanes` threads that share a row: part of a warp, some warps, or the blocks of a
cluster. Lane l takes the row's units l, l + lanes, and so on.

Units are cut where the output is aligned, so a row whose address is not starts `phase` elements
into its first unit. Rows `period` apart have the same phase, and a cluster takes only such rows.
So a thread has the same columns in all its rows.

Each thread has its own slots in shared memory, which it fills with `cp.async`. No other thread
reads them, so they need no barrier. A sweep reads each slot, and at once refills it with what is
needed there next:

    a row that fits   stays for all its sweeps. The last one brings in the team's next row.
    a longer row      goes round the slots in every sweep, the later ones reading it from the L2.

Every thread of a cluster makes the same number of turns, so all reach the barriers of `exchange`.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from quack_aot.core.rows import EXCHANGE_BYTES, UNIT

from ...spaces.rows import Geometry
from ..common import ptx
from . import units
from .exchange import Exchange
from .flow import either, loop, select, when

NO_COLUMNS = -UNIT


class Source(NamedTuple):
    """Where a row is in each input."""

    addresses: list[Int64]
    end: Int32
    """n, or `NO_COLUMNS` past the last row."""


class Team:
    def __init__(self, g: Geometry, args: Any, inputs: Sequence[str]) -> None:
        """`inputs` names the tensors to stream. `addend` may be absent from a launch."""
        ptx.keep(*args)
        self.g, self.args = g, args._replace(**dict(g.assumed))
        self.inputs = [x for x in inputs if (x, 0) not in g.assumed]
        args, block = self.args, cute.arch.block_idx()[0]
        self.thread = cute.arch.thread_idx()[0]
        self.cluster, rank = block >> args.blocks_log2, block & (1 << args.blocks_log2) - 1
        self.exchange = Exchange(args.lanes_log2 - args.blocks_log2, args.blocks_log2)

        self.teams = (g.threads << args.blocks_log2) >> args.lanes_log2
        self.number = self.thread >> args.lanes_log2
        self.lane = rank * g.threads + self.thread & (1 << args.lanes_log2) - 1
        residue = self.cluster & (1 << args.period_log2) - 1
        self.first_lead = residue + (self.cluster - residue) * self.teams
        self.phase = args.first_phase + residue * args.phase_step & UNIT - 1
        self.first_col, self.col_step = UNIT * self.lane - self.phase, UNIT << args.lanes_log2
        self.first_slot = ptx.shared_base() + EXCHANGE_BYTES + 16 * self.thread

    def __getitem__(self, name: str) -> Any:
        return getattr(self.args, name)

    def rows(self) -> Iterator["Row"]:
        """This team's rows, once the previous kernel has ended. Some may be past the last."""
        args, behind = self.args, self.number << self.args.period_log2
        first = self.source(self.first_lead + behind)
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()
        for ahead, slot in self.slots():
            self.fetch(first, self.first_col + ahead, slot)
        for lead in loop(self.first_lead, args.rows, args.row_step):
            yield Row(self, lead + behind)

    def columns(self) -> Iterator[Int32]:
        """Where each of this thread's units starts."""
        return loop(self.first_col, self.args.n, self.col_step)

    def slots(self) -> Iterator[tuple[Int32, Int32]]:
        """How many columns each slot is ahead of the first, and its address."""
        for ahead in loop(0, self.args.kept_span, self.col_step):
            yield (
                ahead,
                self.first_slot + (ahead >> self.args.lanes_log2 + 3) * self.args.slot_bytes,
            )

    def source(self, row: Int32) -> Source:
        args = self.args

        def flat() -> list[Int64]:
            return [self[x] + Int64(row) * self[f"{x}_row"] for x in self.inputs]

        def nested() -> list[Int64]:
            outer, inner = map(Int64, ptx.divide(row, args.inner, args.per_inner))
            return [
                self[x] + outer * self[f"{x}_outer"] + inner * self[f"{x}_row"] for x in self.inputs
            ]

        addresses = either(args.nested != 0, nested, flat, [Int64] * len(self.inputs))
        return Source(addresses, self.end_of(row))

    def end_of(self, row: Int32) -> Int32:
        return select(row < self.args.rows, self.args.n, NO_COLUMNS)

    def fetch(self, source: Source, col: Int32, slot: Int32) -> None:
        with when(col < source.end):
            for name, row in zip(self.inputs, source.addresses, strict=True):
                with when(name != "addend" or self.args.addend != 0):
                    self.fetch_input(name, row, col, slot + self[f"{name}_plane"])

    def fetch_input(self, name: str, row: Int64, col: Int32, slot: Int32) -> None:
        g, n = self.g, self.args.n
        units.by_size(
            self[f"{name}_fp32"],
            lambda size: either(
                self[f"{name}_wide"] != 0,
                lambda: units.copy_async(g, slot, row, col, n, size),
                lambda: units.gather(g, slot, row, self[f"{name}_col"], col, n, size),
            ),
        )


class Row:
    def __init__(self, team: Team, index: Int32) -> None:
        self.team, self.index, self.end = team, index, team.end_of(index)
        self.exists = index < team.args.rows
        self.leads = self.exists & (team.lane == 0)
        """True in one thread of each row."""

    def sweep(self, last: bool = False) -> Iterator["Unit"]:
        """This thread's units of the row. Every row needs a last sweep."""
        team, args = self.team, self.team.args
        for start in loop(0, args.span, args.kept_span):
            more = start + args.kept_span < args.span
            if last:
                coming = team.source(self.index + select(more, Int32(0), args.row_step))
            else:
                coming = team.source(select(args.kept_span < args.span, self.index, args.rows))
            coming_col = team.first_col + select(more, start + args.kept_span, 0)
            ptx.asm("cp.async.wait_all;")
            for ahead, slot in team.slots():
                col = team.first_col + start + ahead
                with when(col < self.end):
                    yield Unit(self, col, slot)
                team.fetch(coming, coming_col + ahead, slot)

    def save_statistics(self, *values: Float32) -> None:
        args = self.team.args
        address = ptx.offset(args.statistics, self.index, 4 * len(values))
        ptx.store("st.global.f32", address, values, self.leads & (args.statistics != 0))

    def load_statistics(self, count: int) -> list[Float32]:
        address = ptx.offset(self.team.args.statistics, self.index, 4 * count)
        return ptx.load("ld.global.f32", address, Float32, count, self.exists)


class Unit:
    def __init__(self, row: Row, col: Int32, slot: Int32) -> None:
        self.team, self.row, self.col, self.slot = row.team, row, col, slot
        self.g, self.n = row.team.g, row.team.args.n

    def read(self, name: str) -> list[Float32]:
        """From one of the team's inputs."""
        slot, fp32 = self.slot + self.team[f"{name}_plane"], self.team[f"{name}_fp32"]
        return units.by_size(fp32, lambda size: units.read_slot(self.g, slot, size), units.FLOATS)

    def load(self, name: str) -> list[Float32]:
        """From a tensor that all rows share."""
        arguments = self.g, self.team[name], self.col, self.n
        fp32 = self.team[f"{name}_fp32"]
        return units.by_size(fp32, lambda size: units.load(*arguments, size), units.FLOATS)

    def masked(self, values: list[Float32], fill: float = 0.0) -> list[Float32]:
        """With `fill` for the elements outside the row."""
        return units.masked(self.g, values, self.col, self.n, fill)

    def write(self, name: str, values: list[Float32]) -> None:
        args = self.team.args

        def store(size: int) -> None:
            row = self.team[name] + Int64(self.row.index) * args.pitch * size
            units.store(self.g, row, args.out_wide, self.col, self.n, values, size)

        units.by_size(self.team[f"{name}_fp32"], store)
