"""The FP8 GEMM, alone or in groups, as the stages see it. What is not here is as in `gemm`."""

import functools
import random
from collections.abc import Iterator, Mapping

from quack_aot.core.archs import DEFAULT_ARCH
from quack_aot.core.problem import DTYPES, GemmProblem, Group

from ..spaces.configs import fp8_configs
from . import gemm, gemm_shapes
from .sampling import TUNED_DTYPE

__getattr__ = functools.partial(getattr, gemm)

MAX_KERNELS = 96
DENSE, GROUPED = (Group(TUNED_DTYPE, "nt", None, x) for x in ("scaled", "scaled_grouped"))
GROUPED_SHARE = 0.25
GROUPS: Mapping[str, float] = {
    str(group._replace(dtype=dtype)): share / len(DTYPES)
    for dtype in DTYPES
    for group, share in ((DENSE, 1 - GROUPED_SHARE), (GROUPED, GROUPED_SHARE))
}
REQUIRED = {
    DENSE.form: (
        "persistent_256x128x64_c1x2_s4",
        "persistent_128x192x64_c2x1_s5",
        "persistent_128x128x64_c2x1_s6",
        "split_128x64x64_c1x1_s9",
        "split_64x64x64_c1x1_s7_swap",
        "split_64x16x128_c1x1_s5_swap",
    ),
    GROUPED.form: ("persistent_128x192x64_c1x1_s5", "persistent_64x128x64_c1x1_s8"),
}
DRAWN = 4
"""Of so many 16-bit problems, at least one has the layout and the alignment of FP8's."""


def kernels(arch: str) -> Iterator[str]:
    yield from map(DENSE.kernel, fp8_configs())
    yield from (GROUPED.kernel(x) for x in fp8_configs() if x.is_persistent and not x.swap_ab)


def required(group: str, arch: str = DEFAULT_ARCH) -> list[str]:
    return [f"{group}_{x}" for x in REQUIRED[Group.split(f"{group}_")[0].form]]


def problems(count: int, seed: int) -> list[str]:
    rng, chosen = random.Random(seed), {}
    for x in map(GemmProblem.parse, gemm_shapes.problems(DRAWN * count + 32, seed)):
        if x.layout == "nt" and not x.epilogue and x.batch == 1 and x.k % 16 == 0:
            x = x._replace(form=DENSE.form, variant=rng.choice((None, "blocks")))
            is_grouped = rng.random() < GROUPED_SHARE
            chosen[str(gemm_shapes.expert_problem(rng, GROUPED) if is_grouped else x)] = True
    return list(chosen)[:count]
