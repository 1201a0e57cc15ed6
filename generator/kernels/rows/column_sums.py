"""A cluster's part of the sums down each column, which are a norm's weight and bias gradients.

A thread has the same columns in all its rows, and keeps their sums in shared memory. At the end,
after one block barrier, the teams' sums are added in order and stored in `partials`, which
`sum_columns` adds up. A row too long for that has one team to a cluster, whose threads add
straight into `partials`. Only one thread adds to each address, so every run gives the same bits.

`partials` is (clusters, sums, span) floats, with column c at c + the cluster's phase.
"""

from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from quack_aot.core.rows import UNIT

from ..common import ptx
from .flow import Registers, either, loop, when
from .team import Team, Unit

HALVES = (0, 1)
ZEROS = [0.0] * UNIT


class ColumnSums:
    def __init__(self, team: Team) -> None:
        self.team, self.args, self.half_bytes = team, team.args, 16 * team.g.threads
        self.on_chip = team.args.sums_at != 0
        self.first = ptx.shared_base() + team.args.sums_at + 16 * team.thread
        cute.arch.griddepcontrol_wait()
        for which in loop(0, self.args.sums, 1):
            for col in team.columns():
                self.clear(which, col)

    def in_shared(self, which: Any, col: Int32) -> Int32:
        index = col - self.team.first_col >> self.args.lanes_log2 + 3
        return self.first + (index * self.args.sums + which) * (2 * self.half_bytes)

    def in_partials(self, which: Any, col: Int32) -> Int64:
        line = Int64(self.team.cluster * self.args.sums + which) * Int64(self.args.span)
        return self.args.partials + 4 * (line + Int64(col + self.team.phase))

    def load(self, address: Int32) -> list[Float32]:
        loads = (
            ptx.load("ld.shared.f32", address + i * self.half_bytes, Float32, 4) for i in HALVES
        )
        return [x for four in loads for x in four]

    def clear(self, which: Int32, col: Int32) -> None:
        either(
            self.on_chip,
            lambda: put("st.shared.f32", self.in_shared(which, col), self.half_bytes, ZEROS),
            lambda: put("st.global.f32", self.in_partials(which, col), 16, ZEROS),
        )

    def add(self, unit: Unit, *terms: list[Float32]) -> None:
        for which, values in enumerate(terms):
            with when(self.args.sums > which):
                self.add_one(which, unit.col, values)

    def add_one(self, which: int, col: Int32, values: list[Float32]) -> None:
        def in_shared() -> None:
            address = self.in_shared(which, col)
            sums = [x + y for x, y in zip(self.load(address), values, strict=True)]
            put("st.shared.f32", address, self.half_bytes, sums)

        def in_partials() -> None:
            put("red.global.add.f32", self.in_partials(which, col), 16, values)

        either(self.on_chip, in_shared, in_partials)

    def finish(self) -> None:
        """The block's teams take turns along the row, and each adds up the sums of all."""
        team, step = self.team, 16 << self.args.lanes_log2
        with when(self.on_chip):
            cute.arch.sync_threads()
            start = team.first_col + team.number * team.col_step
            for which in loop(0, self.args.sums, 1):
                for col in loop(start, self.args.n, team.teams * team.col_step):
                    first, total = (
                        self.in_shared(which, col) - team.number * step,
                        Registers(*ZEROS),
                    )
                    for other in loop(0, team.teams, 1):
                        total.add(*self.load(first + other * step))
                    put("st.global.f32", self.in_partials(which, col), 16, total.get())


def put(opcode: str, address: Any, half_bytes: int, values: list[Any]) -> None:
    for i in HALVES:
        ptx.store(opcode, address + i * half_bytes, [Float32(x) for x in values[4 * i : 4 * i + 4]])
