"""The GEMM, as the stages see it. `Op`, in this package, says what each function means."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from quack_aot.core import cost
from quack_aot.core.archs import ARCHS, DEFAULT_ARCH
from quack_aot.core.config import parse_config
from quack_aot.core.cost import Array
from quack_aot.core.gpu import Gpu
from quack_aot.core.problem import DTYPES, EPILOGUES, LAYOUTS, GemmProblem, Group, parse_kernel_name

from ..spaces import fused, gemv, sm90, sm100, warp_mma
from ..spaces.configs import configs_of
from ..spaces.recipe import Pruned, Recipe
from .gemm_prior import prior
from .gemm_shapes import problems
from .sampling import TUNED_DTYPE, twins

if TYPE_CHECKING:
    from quack_aot.harness.timer import Trial

__all__ = ["prior", "problems", "twins"]

COEFFICIENTS: Sequence[str] = cost.COEFFICIENTS
MAX_KERNELS = 918
WEIGHTS = {
    "nt": 156,
    "nn": 110,
    "tn": 80,
    "tt": 39,
    "gated": 30,
    "act": 20,
    "dgated": 13,
    "dact": 11,
}
"""Of each layout, and of each fused epilogue, in the choice of kernels."""
GROUPS: Mapping[str, float] = {
    str(Group(dtype, EPILOGUES.get(x, x), x if x in EPILOGUES else None)): (
        weight / sum(WEIGHTS.values()) / len(DTYPES)
    )
    for dtype in DTYPES
    for x, weight in WEIGHTS.items()
}
REQUIRED = {
    "persistent": "persistent_128x128x64_c2x1_s6_pingpong",
    "warp": "warp_128x128x64_c1x1_s3",
    "warpcp": "warpcp_128x128x64_c1x1_s3",
}
"""On each architecture that has the family. They fit all of its cards."""
DEFAULT_CONFIG = "persistent_128x256x64_c2x1_s4"
"""What `GemmConfig(cluster_m=2)` names. Hopper's tables have it too, but not fused."""
SPACES = {
    **dict.fromkeys(("persistent", "split"), sm90),
    **dict.fromkeys(("warp", "warpcp"), warp_mma),
    "tmem": sm100,
    "gemv": gemv,
}


@functools.lru_cache(maxsize=2**16)
def group(name: str) -> str:
    return str(Group.split(name)[0])


def kernels(arch: str) -> Iterator[str]:
    for config in configs_of(arch):
        yield from (Group(TUNED_DTYPE, layout).kernel(config) for layout in LAYOUTS)
        if config.family != "gemv" and not (config.is_persistent and config.swap_ab):
            yield from (Group(TUNED_DTYPE, y, x).kernel(config) for x, y in EPILOGUES.items())


def recipe(kernel: str, arch: str) -> Recipe:
    return _recipe(kernel, arch)


@functools.cache
def _recipe(kernel: str, arch: str) -> Recipe:
    kind, config = parse_kernel_name(kernel)
    dtype, _, epilogue, form = kind
    if form != "gemm" and SPACES[config.family or ""] not in (sm90, sm100):
        raise Pruned("family: mma.sync has no kernel for groups or FP8")
    if config.family not in (families := ARCHS[arch].families):
        raise Pruned(f"family: {arch} has {', '.join(families)}")
    own: Recipe = SPACES[config.family].recipe(kernel, arch, kind, config)
    own = replace(own, facts={**own.facts, **fused.facts(epilogue)}) if epilogue else own
    # tcgen05 takes the type as bits of a constant, which no renaming reaches.
    renamed = dtype == "fp16" and config.family != "tmem"
    twin = _recipe(kernel.replace(dtype, "bf16"), arch) if renamed else None
    return replace(own, bf16_twin=twin)


def runs_anything(kernel: str) -> bool:
    return parse_kernel_name(kernel)[1].family not in ("gemv", "tmem")


def required(group: str, arch: str = DEFAULT_ARCH) -> list[str]:
    families, is_fused = ARCHS[arch].families, any(x in group for x in EPILOGUES)
    default = [DEFAULT_CONFIG] if "persistent" in families and not is_fused else []
    return [f"{group}_{x}" for x in (*default, *(REQUIRED[x] for x in families if x in REQUIRED))]


def options(kernel: str) -> list[str]:
    kind, config = parse_kernel_name(kernel)
    return [str(x) for x in ([config] if kind.cut else cost.splits(config))]


def kernel_of(problem: str, option: str) -> str:
    return f"{group(problem)}_{option.partition('+')[0]}"


def pin(problem: str) -> tuple[str, int, int]:
    """Sizes of M that fill the same tiles, whatever the tile."""
    parsed = GemmProblem.parse(problem)
    unit = 8 if parsed.m <= 64 else 32
    return str(parsed._replace(m=0)), (parsed.m - 1) // unit * unit + 1, parsed.m


def pack_option(recipe: Recipe, option: str, gpu: Gpu) -> bytes:
    layout = Group.split(recipe.name)[0].layout
    return cost.Option.of(parse_config(option), layout, recipe, gpu).pack(gpu)


def pack_problem(problem: str) -> bytes:
    return cost.pack_problem(GemmProblem.parse(problem))


def model(options: bytes, coefficients: Array, network: list[list[float]]) -> cost.Model:
    return cost.Model(options, coefficients, cost.pack_network(network))


def trial(problem: str) -> "Trial":
    from quack_aot.harness.timer import TUNING  # noqa: PLC0415
    from quack_aot.harness.trials import trial_of  # noqa: PLC0415

    return trial_of(GemmProblem.parse(problem), TUNING)


def first_fault(kernel: str) -> str | None:
    from quack_aot.harness import edges, side_edges  # noqa: PLC0415

    return (edges if Group.split(kernel)[0].form == "gemm" else side_edges).first_fault(kernel)
