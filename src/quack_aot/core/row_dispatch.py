"""Choosing a row kernel: a pure function of the tables and the problem."""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .dispatch import Dispatcher
from .errors import PackError
from .row_cost import COEFFICIENTS, Model, Option, Work, pack
from .rows import RowConfig, RowGroup, RowProblem
from .table import Table

ROW_BITS = 4
"""Counts of rows that agree in so many leading bits share a choice."""


class RowChoice(NamedTuple):
    config: RowConfig
    reason: str
    pack: Path
    """The one whose table chose it."""


class RowDispatcher:
    def __init__(self, shared: Dispatcher) -> None:
        """It takes the layers and the GPU from the GEMM's dispatcher."""
        self.shared = shared
        self.menu = functools.cache(self._menu)
        self.cheapest = functools.lru_cache(maxsize=4096)(lambda x: self.ranking(x)[0][0])

    def choose(self, problem: RowProblem) -> RowConfig:
        return self.choice(problem).config

    def choice(self, problem: RowProblem) -> RowChoice:
        """A pin, else the least time under the cost model."""
        pins = self.shared.pins_of(problem.group, str(problem._replace(rows=0)))
        for low, high, text, folder in pins:
            if low <= problem.rows <= high:
                return RowChoice(RowConfig.parse(text), f"pinned for {low} to {high} rows", folder)
        config = self.cheapest(problem._replace(rows=rounded(problem.rows)[1]))
        return RowChoice(config, "cost model", self.menu(problem.group)[2])

    def ranking(self, problem: RowProblem, count: int = 1) -> list[tuple[RowConfig, float]]:
        """The best configs with their predicted microseconds, fastest first."""
        configs, model, _ = self.menu(problem.group)
        times = model.time_us(pack(Work.of(problem)))
        best = times.argsort(kind="stable")[:count]
        return [(configs[i], float(times[i])) for i in best if times[i] < np.inf]

    def predict_us(self, problem: RowProblem, config: RowConfig) -> float | None:
        """None for a kernel that no cost model has."""
        for _, table, _ in self.shared.layers:
            if table and problem.group.kernel(config) in table.kernels:
                model = self._model(table, problem.group, [config])
                time_us = model.time_us(pack(Work.of(problem)))[0]
                return float(time_us) if time_us < np.inf else None
        return None

    def _menu(self, group: RowGroup) -> tuple[list[RowConfig], Model, Path]:
        prefix = group.kernel("")
        for holder, table, _ in self.shared.layers:
            if table and (names := [x for x in table.kernels if x.startswith(prefix)]):
                configs = [
                    RowConfig.parse(name.removeprefix(prefix) + arguments)
                    for name in names
                    for arguments in ("", *table.splits.get(name, ()))
                ]
                return configs, self._model(table, group, configs), holder.folder
        raise PackError(f"{self.shared.pack.folder} has no table for {group}")

    def _model(self, table: Table, group: RowGroup, configs: list[RowConfig]) -> Model:
        kernels = (table.kernels[group.kernel(x)] for x in configs)
        coefficients = [[kernel[name] for name in COEFFICIENTS] for kernel in kernels]
        options = b"".join(pack(Option.of(x, self.shared.gpu)) for x in configs)
        return Model(options, np.array(coefficients), table.networks.get("rows", ()))


def rounded(rows: int) -> tuple[int, int]:
    """The least and the most rows that share a choice with so many."""
    step = 1 << max(0, (rows - 1).bit_length() - ROW_BITS)
    below = (rows - 1) // step * step
    return below + 1, below + step
