"""The grouped GEMMs that gather A, as the stages see them. What is not here is as in `gemm`."""

import functools
from collections.abc import Iterator

from quack_aot.core.archs import ARCHS, DEFAULT_ARCH
from quack_aot.core.problem import Variant

from ..configs import configs_of
from . import gemm, grouped
from .grouped import TMEM, WIDE, Allowance
from .variants import budget, tuned_variants, variant_record

__getattr__ = functools.partial(getattr, gemm)
runs_anything = grouped.runs_anything

WIDE_PAIRED, SHORT_PAIRED = "persistent_128x256x64_c2x1_s4", "persistent_64x256x64_c2x1_s5_pingpong"

KNOWN = {
    ("tn", None): Allowance(4, (WIDE_PAIRED,)),
    ("nt", "gated"): Allowance(5, (WIDE, SHORT_PAIRED)),
    ("nn", "gated"): Allowance(3, (WIDE, SHORT_PAIRED)),
    ("nt", "act"): Allowance(2, (WIDE, SHORT_PAIRED)),
    ("nn", "act"): Allowance(2, (WIDE, SHORT_PAIRED)),
    ("nn", "colvec_dgated"): Allowance(3, (SHORT_PAIRED,)),
    ("nt", "colvec_dact"): Allowance(1, (SHORT_PAIRED,)),
    ("nt", "dact"): Allowance(1, (SHORT_PAIRED,)),
}
OTHERS = Allowance(2, (SHORT_PAIRED,))
"""A derivative's epilogue needs ping-pong. Of those tiles, this one gathers least."""


def allowance(variant: Variant) -> Allowance:
    return KNOWN.get((variant.layout, variant.epilogue), OTHERS)


CAPS = {x: allowance(x).cap for x in tuned_variants("gather")}
MAX_KERNELS, VARIANTS = budget(CAPS)


def kernels(arch: str) -> Iterator[str]:
    """`tmem` has a single config, as no card has timed any."""
    if "tmem" in ARCHS[arch].families:
        yield from (x.kernel(TMEM) for x in CAPS)
    for config in configs_of(arch):
        is_small_cluster = config.cluster_m * config.cluster_n <= 2
        if config.family == "persistent" and not config.swap_ab and is_small_cluster:
            yield from (x.kernel(config) for x in CAPS if config.tile_n % 64 == 0)


def required(variant: str, arch: str = DEFAULT_ARCH) -> list[str]:
    configs = allowance(variant_record(variant)).required
    return [f"{variant}_{x}" for x in ([TMEM] if "tmem" in ARCHS[arch].families else configs)]


def problems(count: int, seed: int) -> list[str]:
    return grouped.expert_problems(CAPS, count, seed)
