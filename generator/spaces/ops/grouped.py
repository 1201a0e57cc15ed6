"""The GEMM in groups, as the stages see it. What is not here is as in `gemm`."""

import functools
import random
from collections.abc import Iterator
from typing import NamedTuple

from quack_aot.core.archs import ARCHS, DEFAULT_ARCH
from quack_aot.core.problem import Variant

from ..configs import configs_of
from . import gemm
from .gemm_shapes import expert_problem
from .variants import budget, tuned_variants, variant_record

__getattr__ = functools.partial(getattr, gemm)

WIDE, SQUARE = "persistent_128x256x64_c1x1_s4", "persistent_128x128x64_c1x2_s6_pingpong"
SHORT = "persistent_64x256x64_c1x1_s5_pingpong"
TMEM = "tmem_128x256x64_c1x1_s4"


class Allowance(NamedTuple):
    cap: int = 3
    """The most kernels, for each dtype. Problems are drawn in that proportion."""
    required: tuple[str, ...] = (SQUARE,)
    """On Hopper."""


KNOWN = {
    ("nt", None): Allowance(14, (WIDE, SQUARE, SHORT)),
    ("nn", None): Allowance(10, (WIDE, SQUARE, SHORT)),
    ("tn", None): Allowance(8, ("persistent_128x256x64_c2x1_s4", SQUARE)),
    ("nt", "gated"): Allowance(8, (WIDE, SQUARE, SHORT)),
    ("nt", "act"): Allowance(4),
    ("nn", "dgated"): Allowance(4),
}


def allowance(variant: Variant) -> Allowance:
    return KNOWN.get((variant.layout, variant.epilogue), Allowance())


CAPS = {x: allowance(x).cap for x in tuned_variants("grouped")}
MAX_KERNELS, VARIANTS = budget(CAPS)


def kernels(arch: str) -> Iterator[str]:
    for config in (x for x in configs_of(arch) if x.is_persistent and not x.swap_ab):
        yield from (x.kernel(config) for x in CAPS)


def runs_anything(kernel: str) -> bool:
    """An opt-in kernel counts, as no other family can take its place."""
    return True


def required(variant: str, arch: str = DEFAULT_ARCH) -> list[str]:
    configs = allowance(variant_record(variant)).required
    return [f"{variant}_{x}" for x in ([TMEM] if "tmem" in ARCHS[arch].families else configs)]


def problems(count: int, seed: int) -> list[str]:
    return expert_problems(CAPS, count, seed)


def expert_problems(caps: dict[Variant, int], count: int, seed: int) -> list[str]:
    rng, chosen = random.Random(seed), dict[str, bool]()
    while len(chosen) < count:
        variant = rng.choices(list(caps), list(caps.values()))[0]
        chosen[str(expert_problem(rng, variant))] = True
    return list(chosen)
