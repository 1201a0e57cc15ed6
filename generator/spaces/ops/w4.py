"""The GEMMs on 4-bit weights, as the stages see them. What is not here is as in `gemm`."""

import functools
import math
import random
from collections.abc import Iterator
from dataclasses import replace

from quack_aot.core.archs import DEFAULT_ARCH
from quack_aot.core.config import MAX_CLUSTER_BLOCKS
from quack_aot.core.gpu import Gpu
from quack_aot.core.nibbles import UNIT
from quack_aot.core.problem import GemmProblem, Variant, parse_kernel_name
from quack_aot.dispatch.cost import COEFFICIENTS
from quack_aot.workloads.suites import W4_SHAPES, read_rows

from .. import w4
from ..spec import KernelSpec
from . import gemm
from .gemm_prior import CYCLES_PER_US, LOAD_LATENCY_US, SHARED_BYTES_PER_US
from .gemm_shapes import SHARDS, in_benchmark, known_experts, model_layers
from .sampling import size_between
from .variants import budget, tuned_variants, variant_record

__getattr__ = functools.partial(getattr, gemm)

COMMON = ("128x16x256_s4", "128x32x256_s3", "128x64x128_s4", "256x128x128_s4", "192x128x128_s5")
"""Tiles, each with its stages."""
DENSE_INT4 = (
    *("64x8x256_s4", "128x8x256_s5", "64x16x256_s3", "64x16x256_s4", "128x16x256_s3"),
    *("192x16x256_s3", "192x16x256_s7", "256x16x256_s5", "64x32x256_s3", "192x32x256_s5"),
    *("64x64x128_s3", "128x64x256_s4", "192x64x256_s4", "192x64x128_s8", "256x64x128_s7"),
    *("128x128x128_s5", "128x256x128_s3"),
)
"""The further ones of the variant that is used most."""
REQUIRED = "128x64x128_s4"
CAPS = {x: 16 if x.form == "w4_int4" else 5 for x in tuned_variants("w4")}
MAX_KERNELS, VARIANTS = budget(CAPS)
MAX_TOKENS, MAX_GROUP_TOKENS = 4096, 512
MAX_FLOPS, MAX_WEIGHTS = 2e11, 4e8
DECODE_CYCLES = {"int4": 26, "mxfp4": 34}
"""Of 64 x 16 weights."""


def kernel_named(variant: Variant, tile: str) -> str:
    return variant.kernel(f"split_{tile.replace('_', '_c1x1_')}_swap")


def kernels(arch: str) -> Iterator[str]:
    for x in CAPS:
        yield from (kernel_named(x, y) for y in COMMON + DENSE_INT4 * (x.form == "w4_int4"))


@functools.cache
def spec(kernel: str, arch: str) -> KernelSpec:
    return w4.spec(kernel, arch, *parse_kernel_name(kernel))


def required(variant: str, arch: str = DEFAULT_ARCH) -> list[str]:
    return [kernel_named(variant_record(variant), REQUIRED)]


def candidates(kernel: str) -> list[str]:
    variant, config = parse_kernel_name(kernel)
    most = 1 if variant.varlen else MAX_CLUSTER_BLOCKS
    return [str(replace(config, split_k=parts)) for parts in range(1, most + 1)]


def problems(count: int, seed: int) -> list[str]:
    """The layers and the experts of public models."""
    rng, chosen = random.Random(seed), dict[str, bool]()
    layers = sorted({layer for row in read_rows("models.csv") for layer in model_layers(row)})
    while len(chosen) < count:
        (variant,) = rng.choices(list(CAPS), [x * x for x in CAPS.values()])
        x = expert_problem(rng, variant) if variant.varlen else layer_problem(rng, variant, layers)
        is_small = x.flops_in_16_bits <= MAX_FLOPS and x.batch * x.n * x.k <= MAX_WEIGHTS
        is_benchmarked = in_benchmark(x) or (x.m, x.n, x.k) in W4_SHAPES
        if is_small and x.k % UNIT == 0 and not is_benchmarked:
            chosen[str(x)] = True
    return list(chosen)


def layer_problem(rng: random.Random, kind: Variant, layers: list[tuple[int, int]]) -> GemmProblem:
    return GemmProblem(size_between(rng, 1, MAX_TOKENS), *rng.choice(layers), **kind._asdict())


def expert_problem(rng: random.Random, kind: Variant) -> GemmProblem:
    experts, width, hidden = rng.choice(known_experts())
    experts = max(2, experts // rng.choice(SHARDS))
    n, k = rng.choice(((2 * width, hidden), (hidden, width)))
    rows = size_between(rng, max(32, experts), MAX_GROUP_TOKENS * experts)
    return GemmProblem(rows, n, k, experts, **kind._asdict())


def prior(spec: KernelSpec, gpu: Gpu) -> tuple[list[float], list[float]]:
    g = spec.geometry
    cycles = math.hypot(DECODE_CYCLES[g.format], g.tokens / 2)
    step_us = g.rows / 64 * g.depth / 16 * cycles / CYCLES_PER_US
    estimate = dict.fromkeys(COEFFICIENTS, 0.05) | {
        "chain": 0.8 * max(step_us * (1 + 0.5 / g.consumers), LOAD_LATENCY_US / (g.stages - 1)),
        "crowd": 0.8 * step_us,
        "total": 0.8 * max(step_us, (g.x_bytes + g.data_bytes) / SHARED_BYTES_PER_US),
        "dram": 1e3 / (0.9 * gpu.memory_gbps),
        "tile": (0.8 + 6e-5 * g.rows * g.tokens) / spec.blocks_per_sm,
        "launch": 1.5,
        "cluster": 0.5,
    }
    sizes = g.rows / 128, g.tokens / 64, g.depth / 128, g.stages / 4, spec.blocks_per_sm
    features = [1.0, *map(math.log, sizes), float(g.format == "mxfp4"), float(g.grouped)]
    return [estimate[name] for name in COEFFICIENTS], features
