"""Choosing a kernel, for any op: a pure function of the packs, the GPU and the problem."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..core.archs import ARCHS, CARD_ARCHS
from ..core.config import GemmConfig
from ..core.errors import PackError, QuackError, UnsupportedDeviceError
from ..core.gpu import Gpu
from ..core.joined import PREFIX as JOINED
from ..core.ops import AnyVariant, Problem
from ..core.problem import GemmProblem, Variant
from ..core.rows import RowConfig, RowProblem
from ..core.tracing import minimum, opaque
from ..packs.layers import Layer
from ..packs.pack import Kernel, Pack
from ..packs.table import Table
from .cost import MAX_TIMED_FLOPS, SHORTLIST, Array, GemmModel, pack_network, rounded_m, rounded_n
from .counterparts import counterpart, describe_counterpart, sum_alike
from .estimators import ESTIMATORS
from .row_cost import RowModel, as_asked, rounded

FORCED = "forced by config="
MODELLED = "cost model"
SMALL_TILE_PENALTY = 1.1
"""See `at_power_limit`."""


class Choice(NamedTuple):
    kernel: Kernel
    config: Any
    """A `GemmConfig` or a `RowConfig`, as suits the problem."""
    reason: str
    """For people to read."""
    pack: Path
    """The one whose table chose it; if it was forced, the one that holds the kernel."""
    is_pinned: bool = False

    def __hash__(self) -> int:
        """A kernel's metadata has none, and a config's is slow."""
        return hash(self.kernel.name)


class Pin(NamedTuple):
    """A choice for a range of a problem's first size, which is M or the rows."""

    low: int
    high: int
    choice: Choice


class PricedChoices(NamedTuple):
    """The candidates for one variant's problems, and the cost model that ranks them."""

    choices: list[Choice]
    model: GemmModel | RowModel

    def times_us(self, problem: Problem, shortlist: int) -> Array:
        """The predicted time of each choice, by which dispatch ranks them."""
        packed = ESTIMATORS[type(problem.variant)].pack_problem(problem)
        return at_power_limit(problem, self.choices, self.model.time_us(packed, shortlist))


class ModelMetadata(NamedTuple):
    objective: str
    """What its table was tuned for."""
    estimated: bool
    """Its op was never timed on its table's GPU."""


def is_heavy(problem: Problem) -> bool:
    """Whether it is a GEMM of many waves of long tiles, for persistent kernels with multicast only.

    The others tie in the tuner's short measurements. But they draw more power, and where the
    operands far exceed the L2 they wait for memory. Only persistent blocks stay together.
    """
    if not isinstance(problem, GemmProblem) or problem.variant.varlen:
        return False
    m, n, k = problem.m, problem.n, problem.k
    return (k >= 2048) & (m * n >= 2**25) & (minimum(m, n) >= 1024)  # `and` would fork a trace


def at_power_limit(problem: Problem, choices: list[Choice], times: Array) -> Array:
    """The choices' predicted times, with what a long grouped GEMM loses to a lower clock.

    Small tiles, and those without multicast, move more bytes for each product. That costs no time
    in the tuner's short measurements, but it costs power.
    """
    if not isinstance(problem, GemmProblem) or problem.variant.op != "grouped":
        return times
    if problem.flops_in_16_bits <= MAX_TIMED_FLOPS:
        return times
    frugal = [x.config.suits_heavy and x.config.tile_m * x.config.tile_n >= 2**15 for x in choices]
    return np.where(frugal, times, SMALL_TILE_PENALTY * times)


class Dispatcher:
    def __init__(self, pack: Pack, gpu: Gpu, ahead: Sequence[Pack] = ()) -> None:
        """The tables of the packs `ahead` come first. But a kernel that `pack` has too is taken
        from there: it is this release's build, with its fixes."""
        last = Layer.of(pack, gpu, lends=True)
        self.layers = [*(Layer.of(x, gpu, lends=False) for x in ahead), last]
        self.pack = pack.joined(ahead)
        self._folders = [x.pack.folder for x in self.layers]
        self.table, self.own_table = last.table, last.own
        self.own_tables = [x.table for x in self.layers if x.table and x.own]
        # Cards of one model differ in which SMs are fused off, and so in how many clusters they
        # hold. The table's record makes them all choose alike, and so give the same bits. But a
        # size of cluster that this very card does not hold is never used.
        measured = [x.gpu for x in self.own_tables if x.source == "measured"]
        self.gpu = measured[-1].with_cluster_sizes(gpu.cluster_sizes) if measured else gpu
        self.candidates = functools.lru_cache(maxsize=128)(self._candidates)
        self.cheapest = functools.lru_cache(maxsize=8192)(self._cheapest)
        self.joined = functools.cache(self._joined)
        self.pins: Callable[..., list[Pin]] = functools.lru_cache(maxsize=2048)(self._pins)
        self.pinned_widths = functools.cache(self._pinned_widths)
        self.pinning_layers = functools.cache(self._pinning_layers)
        self.baked = functools.cache(self._baked)
        self.winners = functools.cache(self._winners)
        self.all_have = functools.cache(self._all_have)

    @functools.cached_property
    def last_layer(self) -> "Dispatcher":
        """This dispatcher with no pack ahead."""
        return Dispatcher(self.layers[-1].pack, self.gpu)

    def choose(
        self,
        problem: Problem,
        config: GemmConfig | RowConfig | None = None,
        split_k: int | None = None,
        invariant: bool = False,
    ) -> Choice:
        """The caller's config, else a pin, else the least time under the cost model.

        With `invariant`, a row's bits do not depend on the other rows: a GEMM sums all of K in
        order, and an op on rows gets one config for any number of them. Only GEMMs have `split_k`.
        """
        if config is not None:
            return self._forced(problem.variant, config, split_k)
        if isinstance(problem, RowProblem):
            problem = as_asked(problem, invariant)
            _, rows = rounded(problem.rows)
            return self._pinned(problem) or self.cheapest(RowProblem, rows, problem[1:])
        if problem.epilogue and not invariant and (other := counterpart(problem)):
            return opaque(self._beside_counterpart, problem, other, split_k)
        pinned = self._pinned(problem) if split_k is None and not invariant else None
        return pinned or self._fastest_gemm(problem, split_k, invariant)

    def ranking(
        self,
        problem: Problem,
        split_k: int | None = None,
        invariant: bool = False,
        shortlist: int = SHORTLIST,
    ) -> list[tuple[Choice, float]]:
        """Choices with their predicted microseconds, fastest first. A shortlist of 0 is all."""
        choices, times = self._priced(problem, split_k, invariant, shortlist)
        order = times.argsort(kind="stable")
        return [(choices[i], float(times[i])) for i in order if times[i] < np.inf]

    def least_us(self, problem: Problem, invariant: bool) -> float:
        """The predicted time of the first of the `ranking`."""
        return float(self._priced(problem, None, invariant, SHORTLIST)[1].min())

    def _priced(
        self, problem: Problem, split_k: int | None, invariant: bool, shortlist: int
    ) -> tuple[list[Choice], Any]:
        if isinstance(problem, RowProblem):
            problem = as_asked(problem, invariant)
            priced = self.candidates(problem.variant)
        else:
            heavy = bool(shortlist) and is_heavy(problem)
            priced = self.candidates(problem.variant, split_k, invariant, heavy)
        return priced.choices, priced.times_us(problem, shortlist)

    def predict_us(self, problem: Problem, choice: Choice) -> float | None:
        """None for a kernel that no cost model has, or that cannot run the problem as it is."""
        packed = ESTIMATORS[type(problem.variant)].pack_problem(problem)
        for layer in self.layers:
            if layer.table and choice.kernel.name in layer.table.kernels:
                (time_us,) = self._model(layer.table, problem.variant, [choice]).time_us(packed)
                return float(time_us) if time_us < np.inf else None
        return None

    def find(self, variant: AnyVariant, config: GemmConfig | RowConfig) -> Choice | None:
        """The baked kernel that a caller's config names, with its open fields filled in."""
        if isinstance(config, RowConfig):
            kernel = self.pack.kernels.get(variant.kernel(str(config)))
            return kernel and Choice(kernel, config, FORCED, self.pack.home(kernel.name))
        baked, exact = self.baked(variant), config.compiled()
        for compiled in [exact] if exact in baked else baked:
            kernel = baked[compiled]
            if (filled := config.on(compiled)) and (config.family or self.may_choose(kernel)):
                return Choice(kernel, filled, FORCED, self.pack.home(kernel.name))
        return None

    def may_choose(self, kernel: Kernel) -> bool:
        """Whether a kernel runs without being asked for by name."""
        trusted = not kernel.is_opt_in or any(x.has_verified(kernel) for x in self.own_tables)
        return trusted and self.gpu.holds(kernel)

    def model_metadata(self, variant: AnyVariant) -> ModelMetadata:
        """That of the cost model that serves a variant."""
        for layer in self.layers:
            if layer.table and layer.has_model(variant):
                estimated = layer.table.is_estimated(variant)
                return ModelMetadata(layer.table.objective, estimated)
        return ModelMetadata("time", False)

    def _baked(self, variant: AnyVariant) -> dict[Any, Kernel]:
        """A variant's kernels, by their configs."""
        prefix, parse = variant.kernel(""), ESTIMATORS[type(variant)].parse_config
        names = (name for name in self.pack.kernels if name.startswith(prefix))
        return {parse(name.removeprefix(prefix)): self.pack.kernels[name] for name in names}

    def _winners(self, function: str) -> dict[str, str]:
        """For a function's `module:qualname`: each key's config, from the first layer with one."""
        tables = reversed(self.own_tables)
        return {key: x for table in tables for key, x in table.functions.get(function, {}).items()}

    def _all_have(self, variant: Variant, activation: str | None) -> bool:
        """Whether every kernel of a variant has this activation. An older pack's may lack it."""
        kernels = self.baked(variant).values() if variant.fusion.activations else ()
        return all(activation in x.metadata["activations"] for x in kernels)

    def _forced(
        self, variant: AnyVariant, config: GemmConfig | RowConfig, split_k: int | None
    ) -> Choice:
        if not (baked := self.baked(variant)):
            raise self._why_no_candidate(variant, False)
        if isinstance(config, GemmConfig):
            if split_k is not None and split_k != config.split_k:
                config = replace(config, split_k=split_k, cluster_k=None)
            blocks, sizes = config.cluster_m * config.cluster_n, self.gpu.cluster_sizes
            if blocks not in sizes and any(map(config.on, baked)):
                raise ValueError(
                    f"config {config} needs clusters of {blocks} blocks; this {self.gpu.name} "
                    f"holds only clusters of {', '.join(map(str, sorted(sizes)))}"
                )
        if (choice := self.find(variant, config)) is None:
            raise ValueError(
                f"config {config} is not baked for {variant}. These are; "
                f"{type(config).__name__}.parse reads them:\n  " + "\n  ".join(map(str, baked))
            )
        if not self.gpu.holds(choice.kernel):
            raise ValueError(
                f"config {config} needs {choice.kernel.smem_bytes} bytes of shared memory; a "
                f"block on the {self.gpu.name} has {self.gpu.block_smem_bytes}"
            )
        return choice

    def _pinned(self, problem: Problem) -> Choice | None:
        if not opaque(operator.contains, self.pinned_widths(problem.variant), problem.n):
            return None
        return opaque(self._pin_in_range, problem)

    def _pin_in_range(self, problem: Problem) -> Choice | None:
        """Any problem's first field is the size that pins range over, and the rest are the key."""
        for pin in self.pins(type(problem), problem[1:]):
            if pin.low <= problem[0] <= pin.high:
                return pin.choice
        return None

    def _pinned_widths(self, variant: AnyVariant) -> frozenset[int]:
        """Each N that has a pin. A call with any other is spared the spelling of its problem."""
        return frozenset(x.n for table in self.own_tables for x in table.pinned_problems(variant))

    def _pins(self, problem_type: Any, key: tuple[Any, ...]) -> list[Pin]:
        """Those that this card can run, in the layers' order."""
        problem, pins = problem_type(0, *key), []
        variant, name = problem.variant, str(problem)
        estimator = ESTIMATORS[type(variant)]
        for layer in self.pinning_layers(variant):
            for low, high, text in layer.table.pins.get(name, ()) if layer.table else ():
                config = estimator.parse_config(text)
                kernel = self.pack.kernels[variant.kernel(text)]
                if estimator.fits_unchanged(config, self.gpu) and self.may_choose(kernel):
                    reason = estimator.pin_reason.format(low, high)
                    choice = Choice(kernel, config, reason, layer.pack.folder, is_pinned=True)
                    pins.append(Pin(low, high, choice))
        return pins

    def _pinning_layers(self, variant: AnyVariant) -> list[Layer]:
        """Those tuned on this model of GPU, up to the first with a cost model for the variant."""
        *ahead, _ = self.layers
        last = next((i for i, x in enumerate(ahead) if x.has_model(variant)), len(ahead))
        return [x for x in self.layers[: last + 1] if x.own]

    def _beside_counterpart(
        self, problem: GemmProblem, other: GemmProblem, split_k: int | None
    ) -> Choice:
        pinned, other_pinned = (
            self._pinned(x) if split_k is None else None for x in (problem, other)
        )
        if self._precedence(other, other_pinned) < self._precedence(problem, pinned):
            leader = other_pinned or self._fastest_gemm(other, split_k, False)
            return self._follow(leader, problem, pinned)
        return pinned or self._fastest_gemm(problem, split_k, False)

    def _precedence(self, problem: GemmProblem, pinned: Choice | None) -> tuple[int, bool]:
        """The lesser of two counterparts leads: by the layer of its pin, then the plain one."""
        layer = self._folders.index(pinned.pack) if pinned else len(self._folders)
        return layer, not problem.plain_store

    def _follow(self, leader: Choice, problem: GemmProblem, pinned: Choice | None) -> Choice:
        """The problem's best choice among those that sum K as its counterpart's does."""
        if pinned and sum_alike(pinned.config, leader.config):
            return pinned
        other = describe_counterpart(problem)
        if leader.config.sums_in_order:
            reason = f"cost model, summing K in order as {other} does"
            return self._fastest_gemm(problem, None, True)._replace(reason=reason)
        return leader._replace(reason=f"{leader.reason}, for {other}")

    def _fastest_gemm(self, problem: GemmProblem, split_k: int | None, in_order: bool) -> Choice:
        m, n, heavy = rounded_m(problem.m), rounded_n(problem.n), is_heavy(problem)
        return opaque(self.cheapest, GemmProblem, m, (n, *problem[2:]), split_k, in_order, heavy)

    def _cheapest(self, problem_type: Any, size: int, key: tuple[Any, ...], *limits: Any) -> Choice:
        """The problem comes in parts, as for `_pins`, with its sizes rounded."""
        problem = problem_type(size, *key)
        priced = self.candidates(problem.variant, *limits)
        return priced.choices[priced.times_us(problem, SHORTLIST).argmin()]

    def _candidates(
        self,
        variant: AnyVariant,
        split_k: int | None = None,
        in_order: bool = False,
        heavy: bool = False,
    ) -> PricedChoices:
        """Those of the first layer that has any within these limits, which only GEMMs have."""
        for layer in self.layers:
            if not layer.table:
                continue
            choices = [
                Choice(kernel, config, MODELLED, layer.pack.folder)
                for compiled, kernel in self.baked(variant).items()
                if kernel.name in layer.table.kernels and self.may_choose(kernel)
                for config in launches(variant, compiled, layer.table, split_k, in_order)
            ]
            if heavy:
                choices = [x for x in choices if x.config.suits_heavy] or choices
            if choices:
                return PricedChoices(choices, self._model(layer.table, variant, choices))
        raise self._why_no_candidate(variant, in_order)

    def _joined(self, variant: Variant, in_order: bool) -> PricedChoices | None:
        """The last layer's candidates that have a joined kernel too; see `joined.py`."""
        pack, table = self.layers[-1].pack, self.table
        if table is None:
            return None
        choices = [
            Choice(kernel, config, MODELLED, pack.folder)
            for compiled, kernel in self.baked(variant).items()
            if JOINED + kernel.name in pack.kernels
            if kernel.name in table.kernels and self.may_choose(kernel)
            for config in launches(variant, compiled, table, None, in_order)
        ]
        return PricedChoices(choices, self._model(table, variant, choices)) if choices else None

    def _model(
        self, table: Table, variant: AnyVariant, choices: list[Choice]
    ) -> GemmModel | RowModel:
        estimator = ESTIMATORS[type(variant)]
        packed = (estimator.pack_candidate(x.config, variant, x.kernel, self.gpu) for x in choices)
        names = [x.kernel.name for x in choices]
        rows = {name: [table.kernels[name][x] for x in estimator.coefficients] for name in {*names}}
        network = pack_network(table.networks.get(variant.op, ()))
        return estimator.model_type(b"".join(packed), np.array([rows[x] for x in names]), network)

    def _why_no_candidate(self, variant: AnyVariant, in_order: bool) -> QuackError | ValueError:
        card, baked = self.gpu, self.baked(variant).values()
        what = "groups or A_idx"
        if isinstance(variant, Variant) and (variant.is_scaled or variant.has_4bit_weight):
            what = variant.operands.b.title
        if variant.op not in ARCHS[card.arch].ops:
            others = " and ".join(x for x, y in CARD_ARCHS.items() if variant.op in y.ops)
            message = f"the {card.name} is {card.arch}, which has no kernels for {what}"
            return UnsupportedDeviceError(f"{message}; there are some for {others}")
        if baked and not any(map(card.holds, baked)):
            lacking = f"the clusters or the shared memory of every kernel for {variant}"
            return UnsupportedDeviceError(f"this {card.name} lacks {lacking}")
        if baked and all(x.is_opt_in for x in baked):
            if in_order:
                return ValueError(f"on the {card.name}, no kernel for {what} is batch-invariant")
            return UnsupportedDeviceError(
                f"the kernels for {what} on the {card.name} are opt-in: run `quack-aot verify "
                "--out tuned`, and name that folder in QUACK_AOT_PACKS"
            )
        return PackError(f"{self.pack.folder} has no table for {variant}")


def launches(
    variant: AnyVariant, compiled: Any, table: Table, split_k: int | None, in_order: bool
) -> list[Any]:
    """A kernel's config with each set of launch arguments that dispatch tries."""
    if in_order:
        return [compiled] if compiled.sums_in_order else []
    if split_k is not None:
        allowed = split_k == 1 or compiled.family != "gemv"
        return [replace(compiled, split_k=split_k)] if allowed else []
    stem, parse = str(compiled), ESTIMATORS[type(variant)].parse_config
    return [compiled, *(parse(stem + x) for x in table.splits.get(variant.kernel(stem), ()))]
