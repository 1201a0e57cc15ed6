"""Choosing a row kernel: a pure function of the table and the problem."""

import functools

import numpy as np

from .dispatch import Dispatcher
from .errors import PackError
from .row_cost import COEFFICIENTS, Model, Option, Work, pack
from .rows import RowConfig, RowGroup, RowProblem

ROW_BITS = 4
"""Counts of rows that agree in so many leading bits share a choice."""


class RowDispatcher:
    def __init__(self, shared: Dispatcher) -> None:
        """It takes the pack, the table and the GPU from the GEMM's dispatcher."""
        self.shared = shared
        self.menu = functools.cache(self._menu)
        self.cheapest = functools.lru_cache(maxsize=4096)(lambda x: self.ranking(x)[0][0])

    def choose(self, problem: RowProblem) -> RowConfig:
        """A pin, else the least time under the cost model."""
        table = self.shared.table
        pins = table.pins if table and self.shared.own_table else {}
        for low, high, text in pins.get(str(problem._replace(rows=0)), ()):
            if low <= problem.rows <= high:
                return RowConfig.parse(text)
        return self.cheapest(problem._replace(rows=rounded(problem.rows)[1]))

    def ranking(self, problem: RowProblem, count: int = 1) -> list[tuple[RowConfig, float]]:
        """The best configs with their predicted microseconds, fastest first."""
        configs, model = self.menu(problem.group)
        times = model.time_us(pack(Work.of(problem)))
        best = times.argsort(kind="stable")[:count]
        return [(configs[i], float(times[i])) for i in best if times[i] < np.inf]

    def _menu(self, group: RowGroup) -> tuple[list[RowConfig], Model]:
        table, prefix = self.shared.table, group.kernel("")
        if table is None or not (names := [x for x in table.kernels if x.startswith(prefix)]):
            raise PackError(f"{self.shared.pack.folder} has no table for {group}")
        configs, coefficients = [], []
        for name in names:
            for arguments in ("", *table.splits.get(name, ())):
                configs.append(RowConfig.parse(name.removeprefix(prefix) + arguments))
                coefficients.append([table.kernels[name][x] for x in COEFFICIENTS])
        options = b"".join(pack(Option.of(x, self.shared.gpu)) for x in configs)
        return configs, Model(options, np.array(coefficients))


def rounded(rows: int) -> tuple[int, int]:
    """The least and the most rows that share a choice with so many."""
    step = 1 << max(0, (rows - 1).bit_length() - ROW_BITS)
    below = (rows - 1) // step * step
    return below + 1, below + step
