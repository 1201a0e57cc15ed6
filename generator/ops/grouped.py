"""The GEMM in groups, as the stages see it. What is not here is as in `gemm`."""

import functools
import random
from collections.abc import Iterator, Mapping
from typing import Any

from quack_aot.core.archs import ARCHS, DEFAULT_ARCH
from quack_aot.core.problem import DTYPES, Group

from ..spaces.configs import configs_of
from . import gemm
from .gemm_shapes import expert_problem
from .sampling import TUNED_DTYPE

__getattr__ = functools.partial(getattr, gemm)

MAX_KERNELS = 102
WIDE, SQUARE = "persistent_128x256x64_c1x1_s4", "persistent_128x128x64_c1x2_s6_pingpong"
SHORT = "persistent_64x256x64_c1x1_s5_pingpong"
KINDS: dict[tuple[str, str | None], tuple[Any, ...]] = {
    ("nt", None): (14, WIDE, SQUARE, SHORT),
    ("nn", None): (10, WIDE, SQUARE, SHORT),
    ("tn", None): (8, "persistent_128x256x64_c2x1_s4", SQUARE),
    ("nt", "gated"): (8, WIDE, SQUARE, SHORT),
    ("nt", "act"): (4, SQUARE),
    ("nn", "dgated"): (4, SQUARE),
    ("nn", "dact"): (3, SQUARE),
}
"""For a layout and an epilogue: its weight in the choice of kernels, and Hopper's required ones."""
TMEM = "tmem_128x256x64_c1x1_s4"
GROUPS: Mapping[str, float] = {
    str(Group(dtype, *kind, "grouped")): weight / sum(x[0] for x in KINDS.values()) / len(DTYPES)
    for dtype in DTYPES
    for kind, (weight, *_) in KINDS.items()
}


def kernels(arch: str) -> Iterator[str]:
    for config in (x for x in configs_of(arch) if x.is_persistent and not x.swap_ab):
        yield from (Group(TUNED_DTYPE, *kind, "grouped").kernel(config) for kind in KINDS)


def runs_anything(kernel: str) -> bool:
    """An opt-in kernel counts, as no other family can take its place."""
    return True


def required(group: str, arch: str = DEFAULT_ARCH) -> list[str]:
    _, *configs = KINDS[Group.split(f"{group}_")[0][1:3]]
    return [f"{group}_{x}" for x in ([TMEM] if "tmem" in ARCHS[arch].families else configs)]


def problems(count: int, seed: int) -> list[str]:
    rng, chosen = random.Random(seed), dict[str, bool]()
    while len(chosen) < count:
        kind = rng.choices(list(KINDS), [x[0] for x in KINDS.values()])[0]
        chosen[str(expert_problem(rng, Group(TUNED_DTYPE, *kind, "grouped")))] = True
    return list(chosen)
