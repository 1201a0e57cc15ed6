"""The row kernels, as the stages see them. `Op`, in this package, says what each function means."""

import functools
import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from quack_aot.core import row_cost
from quack_aot.core.archs import DEFAULT_ARCH
from quack_aot.core.cost import Array
from quack_aot.core.gpu import Gpu
from quack_aot.core.problem import DTYPES
from quack_aot.core.row_dispatch import rounded
from quack_aot.core.rows import FORMS, KINDS, UNIT, RowConfig, RowGroup, RowProblem
from quack_aot.core.workloads import read_rows, row_suite

from ..spaces import rows as space
from ..spaces.recipe import Recipe
from .sampling import TUNED_DTYPE, size_between, twins

if TYPE_CHECKING:
    from quack_aot.harness.timer import Trial

__all__ = ["twins"]

COEFFICIENTS: Sequence[str] = row_cost.COEFFICIENTS
_GROUPS = [RowGroup(*x) for x in itertools.product(KINDS, DTYPES, FORMS)]
FORM_KERNELS = {"aligned": 6, "odd": 5, "general": 3}
MAX_KERNELS = sum(FORM_KERNELS[x.form] for x in _GROUPS)
GROUPS: Mapping[str, float] = {str(x): FORM_KERNELS[x.form] / MAX_KERNELS for x in _GROUPS}
MAX_ELEMENTS = 2**26

UNIT_INSTRUCTIONS = {
    "rmsnorm": 85,
    "layernorm": 120,
    "softmax": 120,
    "cross_entropy": 65,
    "rmsnorm_backward": 190,
    "layernorm_backward": 240,
    "softmax_backward": 90,
    "cross_entropy_backward": 65,
}
"""Roughly, in the aligned form, over all sweeps."""
FORM_INSTRUCTIONS = {"aligned": 1.0, "odd": 1.15, "general": 1.4}
SM_INSTRUCTIONS_PER_US = 170_000  # of single threads, at three quarters of the peak


def group(name: str) -> str:
    return str(RowGroup.split(name)[0])


def kernels(arch: str) -> Iterator[str]:
    return (
        x.kernel(config) for x in _GROUPS if x.dtype == TUNED_DTYPE for config in space.configs()
    )


def _parse(kernel: str) -> tuple[RowGroup, RowConfig]:
    own, config = RowGroup.split(kernel)
    return own, RowConfig.parse(config)


def recipe(kernel: str, arch: str) -> Recipe:
    return _recipe(kernel, arch)


@functools.cache
def _recipe(kernel: str, arch: str) -> Recipe:
    return space.recipe(kernel, arch, *_parse(kernel))


def runs_anything(kernel: str) -> bool:
    return not _parse(kernel)[1].fits


def required(group: str, arch: str = DEFAULT_ARCH) -> list[str]:
    return [f"{group}_{RowConfig(256, 2 if 'norm' in group else 4)}"]


def options(kernel: str) -> list[str]:
    return [str(config) for config in space.launches(_parse(kernel)[1])]


def kernel_of(problem: str, option: str) -> str:
    return RowGroup.split(problem)[0].kernel(option)


def problems(count: int, seed: int) -> list[str]:
    """The groups take turns. Half the widths are those of public models."""
    rng, models = random.Random(seed), read_rows("models.csv")
    widths = sorted({int(x[y]) for x in models for y in ("hidden", "head_dim", "vocab")} - {0})
    held_out = {problem[:2] for _, problem in row_suite()}
    chosen: dict[str, None] = {}
    groups = [x for x in _GROUPS if x.dtype == TUNED_DTYPE]
    while len(chosen) < count:
        kind, _, form = groups[len(chosen) % len(groups)]
        n = rng.choice(widths) if rng.random() < 0.5 else size_between(rng, 32, 2**18)
        n += rng.randrange(1, UNIT) if form == "odd" and n % UNIT == 0 else 0
        n -= n % UNIT if form == "aligned" else 0
        most = MAX_ELEMENTS // n
        rows = size_between(rng, *rng.choice(((1, most), (most // 8, most))))
        if (rows, n) not in held_out:
            make = RowProblem.general if form == "general" else RowProblem.plain
            chosen[str(make(kind, rows, n))] = None
    return list(chosen)


def pin(problem: str) -> tuple[str, int, int]:
    parsed = RowProblem.parse(problem)
    return str(parsed._replace(rows=0)), rounded(parsed.rows)[0], parsed.rows


def prior(recipe: Recipe, gpu: Gpu) -> tuple[list[float], list[float]]:
    (kind, _, form), (threads, blocks, *_, fits) = _parse(recipe.name)
    passes = KINDS[kind].passes
    unit = UNIT_INSTRUCTIONS[kind] * FORM_INSTRUCTIONS[form] + 12 * passes * (not fits)
    per_instruction = 1e6 / SM_INSTRUCTIONS_PER_US
    estimate = {
        "dram": 1e3 / (0.9 * gpu.memory_gbps),
        "reread": 0.08,
        "partials": 0.2,
        "static": 0.03,
        "alone": 0.08,
        "narrow": 0.3,
        "sparse": 20.0,
        "port": 15.0,
        "block": 90 * per_instruction,
        "row": (60 + (30 if fits else 60) * passes) * per_instruction,
        "unit": unit * per_instruction,
        "latency": 0.9,
        "step": unit * 1.5e-3,
        "barrier": 0.15,
        "cluster": 0.6,
        "launch": 1.2,
        "drain": 0.3,
    }
    features = [
        1.0,
        math.log(threads / 256),
        math.log(threads * blocks / 1024),
        float(fits),
        *(float(kind == x) for x in KINDS),
        *(float(form == x) for x in FORMS),
    ]
    return [estimate[name] for name in COEFFICIENTS], features


def pack_option(recipe: Recipe, option: str, gpu: Gpu) -> bytes:
    return row_cost.pack(row_cost.Option.of(RowConfig.parse(option), gpu))


def pack_problem(problem: str) -> bytes:
    return row_cost.pack(row_cost.Work.of(RowProblem.parse(problem)))


def model(options: bytes, coefficients: Array, network: list[list[float]]) -> row_cost.Model:
    return row_cost.Model(options, coefficients, network)


def trial(problem: str) -> "Trial":
    from quack_aot.harness.row_trial import RowTrial  # noqa: PLC0415
    from quack_aot.harness.timer import TUNING  # noqa: PLC0415

    return RowTrial(RowProblem.parse(problem), TUNING)


def first_fault(kernel: str) -> str | None:
    from quack_aot.harness import row_edges  # noqa: PLC0415

    return row_edges.first_fault(*_parse(kernel))
