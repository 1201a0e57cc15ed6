"""The FP8 GEMMs for one kind of scale, as the stages see them. What is not here is as in `gemm`."""

import functools
import random
from collections.abc import Iterator

from quack_aot.core.archs import DEFAULT_ARCH
from quack_aot.core.formats import FP8_FAST
from quack_aot.core.problem import GemmProblem, Variant
from quack_aot.planning.gemm.fp8 import is_large

from . import gemm, grouped, scaled
from .variants import budget, tuned_variants, variant_record

__getattr__ = functools.partial(getattr, gemm)
runs_anything = grouped.runs_anything

ALONE, ALONG_M, ALONG_N = (f"persistent_128x256x64_{x}_s4" for x in ("c1x1", "c2x1", "c1x2"))
PINGPONG = "persistent_128x192x64_c2x1_s5_pingpong"
ROUND, ROUNDS = 256, 2**16
"""The problems that are drawn at a time, and the most such draws for one seed."""


def baked(variant: Variant) -> tuple[str, ...]:
    """A small group fills only the first tile of a cluster that lies along M."""
    if variant.operands is FP8_FAST and not variant.epilogue:
        return ALONG_M, PINGPONG
    if not variant.varlen:
        return (ALONG_M,)
    return (ALONG_N,) if variant.epilogue else (ALONG_N, ALONG_M)


CAPS = {x: len(baked(x)) for x in tuned_variants("fp8")}
MAX_KERNELS, VARIANTS = budget(CAPS)


def kernels(arch: str) -> Iterator[str]:
    yield from (x.kernel(config) for x in CAPS for config in (ALONE, ALONG_M, ALONG_N, PINGPONG))


def required(variant: str, arch: str = DEFAULT_ARCH) -> list[str]:
    return [f"{variant}_{x}" for x in baked(variant_record(variant))]


def problems(count: int, seed: int) -> list[str]:
    """The large ones among the scaled op's."""
    rng, chosen, turn = random.Random(seed), dict[str, bool](), 0
    while len(chosen) < count:
        for x in map(GemmProblem.parse, scaled.problems(ROUND, seed * ROUNDS + turn)):
            if is_large(x) and x.n % 32 == 0:
                variant = rng.choice([y for y in CAPS if y.varlen == x.variant.varlen])
                chosen[str(x._replace(**variant._asdict(), feature=None))] = True
        turn += 1
    return list(chosen)[:count]
