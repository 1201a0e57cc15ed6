"""The grouped GEMMs that gather A, as the stages see them. What is not here is as in `gemm`."""

import functools
import random
from collections.abc import Iterator

from quack_aot.core.archs import ARCHS, DEFAULT_ARCH
from quack_aot.core.problem import Variant

from ..configs import configs_of
from . import gemm, grouped
from .gemm_shapes import expert_problem
from .grouped import TMEM, Allowance
from .variants import budget, tuned_variants, variant_record

__getattr__ = functools.partial(getattr, gemm)
runs_anything = grouped.runs_anything

WIDE, WIDE_PAIRED = "persistent_128x256x64_c1x1_s4", "persistent_128x256x64_c2x1_s4"
LARGE, LARGE_PAIRED = (f"persistent_128x192x64_{x}_s5_pingpong" for x in ("c1x1", "c2x1"))
SQUARE, SQUARE_PAIRED = (f"persistent_128x128x64_{x}_s6_pingpong" for x in ("c1x1", "c2x1"))
SHORT, SHORT_PAIRED = (f"persistent_64x256x64_{x}_s5_pingpong" for x in ("c1x1", "c2x1"))
SMALL = "persistent_64x64x64_c1x1_s10_pingpong"

KNOWN = {
    ("tn", None): Allowance(4, (WIDE_PAIRED, LARGE_PAIRED, SQUARE_PAIRED, SQUARE)),
    ("nt", "gated"): Allowance(5, (WIDE, LARGE, SQUARE, SHORT_PAIRED, SMALL)),
    ("nn", "gated"): Allowance(3, (WIDE, LARGE, SHORT_PAIRED)),
    ("nn", "colvec_dgated"): Allowance(4, (WIDE, SQUARE, SQUARE_PAIRED, SHORT_PAIRED)),
    ("nt", "colvec_dact"): Allowance(1, (SQUARE,)),
    ("nt", "dact"): Allowance(1, (SQUARE,)),
}
OTHERS = Allowance(2, (SQUARE, SHORT_PAIRED))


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
    rng, chosen = random.Random(seed), dict[str, bool]()
    while len(chosen) < count:
        variant = rng.choices(list(CAPS), list(CAPS.values()))[0]
        chosen[str(expert_problem(rng, variant)._replace(feature=None))] = True
    return list(chosen)
