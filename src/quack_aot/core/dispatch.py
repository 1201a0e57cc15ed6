"""Choosing a kernel: a pure function of the packs, the GPU and the problem."""

import functools
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .archs import ARCHS, CARD_ARCHS
from .config import GemmConfig, parse_config
from .cost import COEFFICIENTS, SHORTLIST, Model, Option, pack_network, pack_problem
from .errors import PackError, UnsupportedDeviceError
from .gpu import Gpu
from .layers import Layer
from .pack import Kernel, Pack
from .problem import GemmProblem, Group, parse_kernel_name
from .table import Table

Pin = tuple[int, int, str, Path]
"""The lowest and the highest size, the option, and the pack that says so."""


class Choice(NamedTuple):
    kernel: Kernel
    config: GemmConfig
    reason: str
    pack: Path
    """The one whose table chose it; if it was forced, the one that holds the kernel."""


class Menu(NamedTuple):
    """Every way to run one group's problems."""

    choices: list[Choice]
    model: Model


def packed(problem: GemmProblem) -> bytes:
    """Every tile is a multiple of 8 rows, so past the first 8, eight sizes of M share a choice."""
    m = problem[0]
    return pack_problem((m + 7 & -8 if m > 8 else m, *problem[1:]))


def is_heavy(problem: GemmProblem) -> bool:
    """Many waves of long tiles, which take only persistent kernels with multicast.

    The others tie in the tuner's short races. But they draw more power, and where the operands far
    exceed the L2 they wait for memory. Only persistent blocks can be kept together over many waves.
    """
    m, n, k = problem[:3]
    return m * n >= 2**25 and min(m, n) >= 1024 and k >= 2048 and not problem.group.cut


class Dispatcher:
    def __init__(self, pack: Pack, gpu: Gpu, ahead: Sequence[Pack] = ()) -> None:
        """The tables of the packs `ahead` come first. But a kernel that `pack` has too is taken
        from there: it is this release's build, with its fixes."""
        self.layers = [*(Layer.of(x, gpu, False) for x in ahead), Layer.of(pack, gpu, True)]
        self.pack = pack.joined(ahead)
        _, self.table, self.own_table = self.layers[-1]
        self.own_tables = [x.table for x in self.layers if x.table and x.own]
        # Cards of one model differ in which SMs are fused off, and so in how many clusters they
        # hold. The table's record makes them all choose alike, and so give the same bits.
        measured = [x.gpu for x in self.own_tables if x.source == "measured"]
        self.gpu = measured[-1] if measured else gpu
        self.menu = functools.lru_cache(maxsize=64)(self._menu)
        self.cheapest = functools.lru_cache(maxsize=4096)(self._cheapest)
        self.pins = functools.lru_cache(maxsize=1024)(self._pins)
        self.baked = functools.cache(self._baked)
        self.pinning = functools.cache(self._pinning)
        self.winners = functools.cache(self._winners)

    @functools.cached_property
    def last_layer(self) -> "Dispatcher":
        """With no pack ahead."""
        return Dispatcher(self.layers[-1].pack, self.gpu)

    def choose(
        self,
        problem: GemmProblem,
        config: GemmConfig | None = None,
        split_k: int | None = None,
        invariant: bool = False,
    ) -> Choice:
        """The caller's config, else a pin, else the least time under the cost model.

        `invariant` leaves only the choices that sum all of K in order.
        """
        if (
            config is not None
            and self.baked(problem.group)
            and (forced := self._forced(problem, config, split_k))
        ):
            return forced
        if split_k is None and not invariant and (pinned := self._pinned(problem)):
            return pinned
        return self.cheapest(packed(problem), problem.group, split_k, invariant, is_heavy(problem))

    def ranking(
        self,
        problem: GemmProblem,
        split_k: int | None = None,
        invariant: bool = False,
        shortlist: int = SHORTLIST,
    ) -> list[tuple[Choice, float]]:
        """Choices with their predicted microseconds, fastest first. A shortlist of 0 is all."""
        heavy = bool(shortlist) and is_heavy(problem)
        choices, model = self.menu(problem.group, split_k, invariant, heavy)
        times = model.time_us(packed(problem), shortlist)
        return [
            (choices[i], float(times[i])) for i in times.argsort(kind="stable") if times[i] < np.inf
        ]

    def find(self, group: Group, config: GemmConfig) -> Choice | None:
        """The baked kernel that a caller's config names, with its open fields filled in."""
        baked = self.baked(group)
        exact = config.compiled()
        for candidate in [exact] if exact in baked else baked:
            kernel = baked[candidate]
            if (filled := config.on(candidate)) and (config.family or self.may_choose(kernel)):
                return Choice(kernel, filled, "forced by config=", self.pack.home(kernel.name))
        return None

    def may_choose(self, kernel: Kernel) -> bool:
        """Whether a kernel runs without being asked for by name."""
        trusted = not kernel.is_opt_in or any(x.has_verified(kernel) for x in self.own_tables)
        return trusted and self.gpu.holds(kernel)

    def model_facts(self, group: object) -> tuple[str, bool]:
        """The objective of the cost model that serves any op's group, and if it is estimated."""
        tables = (x.table for x in self.layers if x.table and x.has_model(f"{group}_"))
        op = str(group).partition("_")[0]
        return next(((x.objective, op in x.estimated) for x in tables), ("time", False))

    def predict_us(self, problem: GemmProblem, choice: Choice) -> float | None:
        """None for a kernel that only another GPU's table has, or that needs K padded."""
        for _, table, _ in self.layers:
            if table and choice.kernel.name in table.kernels:
                time_us = self._model(table, [choice], problem.group).time_us(packed(problem))[0]
                return float(time_us) if time_us < np.inf else None
        return None

    def pins_of(self, group: object, key: str) -> list[Pin]:
        """Those of any op's problem, whose first size is written as 0, in the layers' order."""
        layers = self.pinning(group)
        return [(*pin, folder) for pins, folder in layers for pin in pins.get(key, ())]

    def _pinning(self, group: object) -> list[tuple[dict[str, list[tuple[int, int, str]]], Path]]:
        """The pins of each layer up to the first with a cost model for the group."""
        found = []
        for layer in self.layers:
            if layer.table and layer.own:
                found.append((layer.table.pins, layer.pack.folder))
            if layer is not self.layers[-1] and layer.has_model(f"{group}_"):
                break
        return found

    def _winners(self, function: str) -> dict[str, str]:
        """For a function's `module:qualname`: each key's config, from the first layer with one."""
        tables = reversed(self.own_tables)
        return {key: x for table in tables for key, x in table.functions.get(function, {}).items()}

    def _cheapest(self, problem: bytes, *kind: Any) -> Choice:
        choices, model = self.menu(*kind)
        return choices[model.time_us(problem, SHORTLIST).argmin()]

    def _baked(self, group: Group) -> dict[GemmConfig, Kernel]:
        prefix = group.kernel("")
        kernels = (kernel for name, kernel in self.pack.kernels.items() if name.startswith(prefix))
        return {parse_kernel_name(kernel.name)[1]: kernel for kernel in kernels}

    def _menu(self, group: Group, split_k: int | None, invariant: bool, heavy: bool) -> Menu:
        for pack, table, _ in self.layers:
            if table and (choices := self._choices(pack.folder, table, group, split_k, invariant)):
                shared = [x for x in choices if x.config.suits_heavy]
                choices = shared if heavy and shared else choices
                return Menu(choices, self._model(table, choices, group))
        what, card = "FP8" if group.is_scaled else "groups or A_idx", self.gpu
        if group.op not in ARCHS[card.arch].ops:
            others = " and ".join(x for x, y in CARD_ARCHS.items() if group.op in y.ops)
            message = f"the {card.name} is {card.arch}, which has no kernels for {what}"
            raise UnsupportedDeviceError(f"{message}; there are some for {others}")
        if (baked := self.baked(group).values()) and all(x.is_opt_in for x in baked):
            if invariant:
                raise ValueError(f"on the {card.name}, no kernel for {what} is batch-invariant")
            raise UnsupportedDeviceError(
                f"the kernels for {what} on the {card.name} are opt-in: run `quack-aot verify "
                "--out tuned`, and name that folder in QUACK_AOT_PACKS"
            )
        raise PackError(f"{self.pack.folder} has no table for {group}")

    def _choices(
        self, folder: Path, table: Table, group: Group, split_k: int | None, invariant: bool
    ) -> list[Choice]:
        choices = []
        for config, kernel in self.baked(group).items():
            if kernel.name not in table.kernels or not self.may_choose(kernel):
                continue
            if invariant:
                configs = [config] if config.sums_in_order else []
            elif split_k is None:
                stem, splits = str(config), table.splits.get(kernel.name, ())
                configs = [config, *(parse_config(stem + x) for x in splits)]
            else:
                allowed = split_k == 1 or config.family != "gemv"
                configs = [replace(config, split_k=split_k)] if allowed else []
            choices += [Choice(kernel, x, "cost model", folder) for x in configs]
        return choices

    def _model(self, table: Table, choices: list[Choice], group: Group) -> Model:
        options, coefficients = [], []
        for kernel, config, _, _ in choices:
            options.append(Option.of(config, group.layout, kernel, self.gpu).pack(self.gpu))
            coefficients.append([table.kernels[kernel.name][name] for name in COEFFICIENTS])
        network = pack_network(table.networks.get(group.op, ()))
        return Model(b"".join(options), np.array(coefficients), network)

    def _pins(self, all_but_m: tuple[Any, ...]) -> list[Pin]:
        problem = GemmProblem(0, *all_but_m)
        pins, kernels = self.pins_of(problem.group, str(problem)), self.pack.kernels
        return [x for x in pins if self.may_choose(kernels[problem.group.kernel(x[2])])]

    def _pinned(self, problem: GemmProblem) -> Choice | None:
        for low, high, text, folder in self.pins(problem[1:]):
            if low <= problem.m <= high:
                kernel = self.pack.kernels[problem.group.kernel(text)]
                reason = f"pinned for M of {low} to {high}"
                return Choice(kernel, parse_config(text), reason, folder)
        return None

    def _forced(
        self, problem: GemmProblem, config: GemmConfig, split_k: int | None
    ) -> Choice | None:
        if split_k is not None and split_k != config.split_k:
            config = replace(config, split_k=split_k, cluster_k=None)
        if choice := self.find(problem.group, config):
            if not self.gpu.holds(choice.kernel):
                raise ValueError(
                    f"config {config} needs {choice.kernel.smem_bytes} bytes of shared memory; a "
                    f"block on the {self.gpu.name} has {self.gpu.block_smem_bytes}"
                )
            return choice
        tables = (x.pack.table(slug) for x in self.layers for slug in x.pack.gpus)
        for name in (name for table in tables for name in table.retired):
            if name.startswith(problem.group.kernel("")) and config.on(parse_kernel_name(name)[1]):
                message = f"config {config} is no longer baked; running the table's choice"
                warnings.warn(message, stacklevel=7)  # the caller of `gemm`
                return None
        raise ValueError(
            f"config {config} is not baked for {problem.group}. These are; "
            f"GemmConfig.parse reads them:\n  " + "\n  ".join(map(str, self.baked(problem.group)))
        )
