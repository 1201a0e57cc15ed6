"""The GEMM, as the stages see it. `TunableOp` says what each function means."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from quack_aot.core.archs import ARCHS, DEFAULT_ARCH
from quack_aot.core.config import parse_config
from quack_aot.core.formats import DENSE
from quack_aot.core.gpu import Gpu
from quack_aot.core.problem import GemmProblem, parse_kernel_name
from quack_aot.dispatch import cost
from quack_aot.dispatch.cost import Array

from .. import fp8, fused, gather, gemv, joined, sm90, sm100, warp_mma
from ..configs import configs_of, narrow_configs
from ..spec import KernelSpec, Pruned
from .gemm_prior import prior
from .gemm_shapes import CAPS, problems
from .variants import TUNED_DTYPE, budget, kernel_of, original, twins, variant, variant_record

__all__ = ["kernel_of", "prior", "problems", "twins", "variant"]

COEFFICIENTS: Sequence[str] = cost.COEFFICIENTS
MAX_KERNELS, VARIANTS = budget(CAPS)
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


def kernels(arch: str) -> Iterator[str]:
    for config in configs_of(arch):
        fuses = config.family != "gemv" and not (config.is_persistent and config.swap_ab)
        yield from (x.kernel(config) for x in CAPS if fuses or not x.epilogue)
    for config in narrow_configs() if "persistent" in ARCHS[arch].families else ():
        yield from (x.kernel(config) for x in CAPS if not x.epilogue)


def spec(kernel: str, arch: str) -> KernelSpec:
    return _spec(kernel, arch)


@functools.cache
def _spec(kernel: str, arch: str) -> KernelSpec:
    kind, config = parse_kernel_name(kernel)
    if kind.operands is not DENSE and SPACES[config.family or ""] not in (sm90, sm100):
        raise Pruned("family: mma.sync has no kernel for groups or FP8")
    if config.family not in (families := ARCHS[arch].families):
        raise Pruned(f"family: {arch} has {', '.join(families)}")
    space = fp8 if kind.is_special_fp8 else SPACES[config.family]
    own: KernelSpec = space.spec(kernel, arch, kind, config)
    if kind.always_gathers:
        own = gather.adapted(own, kind)
    if kind.epilogue:
        own = replace(own, metadata={**own.metadata, **fused.metadata(kind.epilogue)})
    # tcgen05 takes the type as bits of a constant, which no renaming reaches.
    renamed = kind.dtype != TUNED_DTYPE and config.family != "tmem"
    twin = _spec(original(kernel), arch) if renamed else None
    return replace(own, bf16_twin=twin)


def runs_anything(kernel: str) -> bool:
    return parse_kernel_name(kernel)[1].family not in ("gemv", "tmem")


def required(variant: str, arch: str = DEFAULT_ARCH) -> list[str]:
    families, record = ARCHS[arch].families, variant_record(variant)
    configs = [REQUIRED[x] for x in families if x in REQUIRED]
    if "persistent" in families:
        default = [] if record.epilogue else [DEFAULT_CONFIG]
        # A joined kernel is priced as the ordinary one of its config.
        configs = [*default, *configs, *joined.CONFIGS.get(record._replace(dtype=TUNED_DTYPE), ())]
    return [f"{variant}_{x}" for x in dict.fromkeys(configs)]


def candidates(kernel: str) -> list[str]:
    kind, config = parse_kernel_name(kernel)
    return [str(x) for x in ([config] if kind.varlen else cost.splits(config))]


def pin(problem: str) -> tuple[str, int, int]:
    """Sizes of M that fill the same tiles, whatever the tile."""
    parsed = GemmProblem.parse(problem)
    unit = 8 if parsed.m <= 64 else 32
    return str(parsed._replace(m=0)), (parsed.m - 1) // unit * unit + 1, parsed.m


def pack_candidate(spec: KernelSpec, candidate: str, gpu: Gpu) -> bytes:
    layout = parse_kernel_name(spec.name)[0].layout
    return cost.Candidate.of(parse_config(candidate), layout, spec, gpu).pack(gpu)


def pack_problem(problem: str) -> bytes:
    return cost.pack_problem(GemmProblem.parse(problem))


def model(candidates: bytes, coefficients: Array, network: list[list[float]]) -> cost.GemmModel:
    return cost.GemmModel(candidates, coefficients, cost.pack_network(network))
