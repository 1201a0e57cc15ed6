"""The GEMMs to tune on: the layers of public models, and random shapes."""

import functools
import random
from collections.abc import Iterator

from quack_aot.core.epilogue import Epilogue
from quack_aot.core.problem import LAYOUTS, GemmProblem, Variant
from quack_aot.dispatch.cost import MAX_TIMED_FLOPS
from quack_aot.workloads.shapes import operand_bytes
from quack_aot.workloads.suites import (
    benchmark_suite,
    expert_sizes,
    fused_suite,
    grouped_suite,
    mlp_sizes,
    read_rows,
)

from .sampling import any_size_between, size_between
from .variants import tuned_variants

KNOWN_CAPS = {
    ("nt", None): 156,
    ("nn", None): 110,
    ("tn", None): 80,
    ("tt", None): 54,
    ("nt", "gated"): 30,
    ("nt", "act"): 20,
    ("nn", "dgated"): 13,
    ("nn", "dact"): 11,
}
DEFAULT_CAP = 10
CAPS = {x: KNOWN_CAPS.get((x.layout, x.epilogue), DEFAULT_CAP) for x in tuned_variants("gemm")}
"""The most kernels of each variant, for each dtype. Fused ones are drawn in that proportion."""
SHARDS = (1, 1, 2, 4, 8)
MAX_TOKENS = 32_768
MAX_ELEMENTS = 5e8
"""Larger problems take long to time, and rank the kernels as these do."""
MIN_TRAINING_TOKENS, MIN_TRAINING_FLOPS = 4096, 1.2e11
MAX_SIZE, MAX_BATCH, MAX_BATCHED_SIZE = 131_072, 8192, 8192
MAX_ROUTED_ROWS, MAX_EXPERT_BYTES = 131_072, 2e9

LATENT_ATTENTION = {"DeepSeek-V3": ((2112, 7168), (24576, 1536), (32768, 512), (7168, 16384))}
"""(N, K) of the attention projections that a row of `models.csv` cannot describe."""


def problems(count: int, seed: int) -> list[str]:
    rng = random.Random(seed)
    layers = known_layers()
    mlps = sorted({(n // shards, k) for n, k in mlp_sizes() for shards in SHARDS})
    chosen: dict[str, None] = {}
    while len(chosen) < count:
        kind = rng.random()
        if kind < 0.25:
            x = fused_problem(rng, mlps)
        else:
            x = model_problem(rng, layers) if kind < 0.74 else random_problem(rng)
        if is_worth_timing(x):
            chosen[str(x)] = None
    return list(chosen)


def anywhere(count: int, seed: int) -> list[str]:
    """Plain GEMMs from the whole space: every layout alike, sizes from 8, and large batches.

    In half of them no size is round, so most rows start inside a cache line.
    """
    rng = random.Random(seed)
    chosen: dict[str, None] = {}
    while len(chosen) < count:
        batch = size_between(rng, 2, MAX_BATCH) if rng.random() < 0.35 else 1
        largest = MAX_SIZE if batch == 1 else MAX_BATCHED_SIZE
        draw = rng.choice((size_between, any_size_between))
        m, n, k = (8 * draw(rng, 1, largest // 8) for _ in range(3))
        if is_worth_timing(x := GemmProblem.dense(m, n, k, batch, layout=rng.choice(LAYOUTS))):
            chosen[str(x)] = None
    return list(chosen)


def in_training(count: int, seed: int) -> list[str]:
    """Plain GEMMs of the models' layers that are long enough to hold a card at its power limit."""
    rng, layers = random.Random(seed), known_layers()
    chosen: dict[str, None] = {}
    while len(chosen) < count:
        (n, k), m = rng.choice(layers), size_between(rng, MIN_TRAINING_TOKENS, MAX_TOKENS)
        layout, sizes = rng.choice((("nt", (m, n, k)), ("nn", (m, k, n)), ("tn", (n, k, m))))
        x = GemmProblem.dense(*sizes, layout=layout)
        if 2 * m * n * k >= MIN_TRAINING_FLOPS and is_worth_timing(x):
            chosen[str(x)] = None
    return list(chosen)


def is_worth_timing(x: GemmProblem) -> bool:
    flops, elements = 2 * x.m * x.n * x.k, x.k * (x.m + x.n) + x.m * x.n
    small = x.batch * flops <= MAX_TIMED_FLOPS and x.batch * elements <= MAX_ELEMENTS
    # Repacking costs every kernel the same, so it would only blur their differences.
    pitches = x.k if x.layout[0] == "n" else x.m, x.k if x.layout[1] == "t" else x.n
    return small and not in_benchmark(x) and not any(pitch % 8 for pitch in pitches)


def known_layers() -> list[tuple[int, int]]:
    return sorted({layer for row in read_rows("models.csv") for layer in model_layers(row)})


def model_layers(row: dict[str, str]) -> Iterator[tuple[int, int]]:
    """(outputs, inputs) of each linear layer, whole and in tensor-parallel shards."""
    size = {name: int(value) for name, value in row.items() if value.isdecimal()}
    hidden, queries = size["hidden"], size["heads"] * size["head_dim"]
    widths = [x for x in (size["intermediate"], size["moe_intermediate"]) if x]
    by_column = [queries, queries + 2 * size["kv_heads"] * size["head_dim"], size["vocab"]]
    by_column += [x * fused for x in widths for fused in {1, 1 + size["gated"]}]
    for shards in SHARDS:
        yield from ((n // shards, hidden) for n in by_column if n and n % shards == 0)
        yield from ((hidden, k // shards) for k in (queries, *widths))
    yield from LATENT_ATTENTION.get(row["model"], ())
    if size["experts"]:
        yield size["experts"], hidden


def model_problem(rng: random.Random, layers: list[tuple[int, int]]) -> GemmProblem:
    outputs, inputs = rng.choice(layers)
    kind = rng.random()
    if kind < 0.62:
        return GemmProblem.dense(size_between(rng, 1, MAX_TOKENS), outputs, inputs, layout="nt")
    if kind < 0.84:
        return GemmProblem.dense(size_between(rng, 16, MAX_TOKENS), inputs, outputs, layout="nn")
    return GemmProblem.dense(outputs, inputs, size_between(rng, 256, MAX_TOKENS), layout="tn")


def fused_problem(rng: random.Random, mlps: list[tuple[int, int]]) -> GemmProblem:
    fused = {x: cap for x, cap in CAPS.items() if x.epilogue}
    variant = rng.choices(list(fused), list(fused.values()))[0]
    width, hidden = rng.choice(mlps)
    if rng.random() < 0.3:
        width, hidden = (8 * size_between(rng, 16, x) for x in (2048, 1024))
    in_inference = variant.fusion.has_plain_store  # the others read what training saved
    m = size_between(rng, 1 if in_inference else 32, MAX_TOKENS)
    alone = in_inference and (m < 128 or rng.random() < 0.5)
    n, k = fused_sizes(variant.fusion, width, hidden)
    return GemmProblem(m, n, k, plain_store=alone, **variant._asdict())


def fused_sizes(epilogue: Epilogue, width: int, hidden: int) -> tuple[int, int]:
    """N and K in an MLP. A reduction with no activation feeds a norm: it follows `down`."""
    if epilogue.reductions and not epilogue.activations:
        return hidden, width
    return 2 * width if epilogue.gated_weight else width, hidden


def in_benchmark(x: GemmProblem) -> bool:
    """Whether a benchmark has these sizes, in any layout, dtype or epilogue."""
    return (x.m, x.n, x.k, x.batch if x.variant.varlen else None) in benchmark_sizes()


@functools.cache
def benchmark_sizes() -> set[tuple[int, int, int, int | None]]:
    problems = (x for _, x in (*benchmark_suite(), *fused_suite(), *grouped_suite()))
    return {(x.m, x.n, x.k, x.batch if x.variant.varlen else None) for x in problems}


known_experts = functools.cache(expert_sizes)


def expert_problem(rng: random.Random, variant: Variant) -> GemmProblem:
    """Public models' experts, or random ones; whole, or shared out over GPUs."""
    layout, fusion = variant.layout, variant.fusion
    while True:
        experts, width, hidden = rng.choice(known_experts())
        if rng.random() < 0.3:
            experts = size_between(rng, 2, 256)
            width, hidden = (16 * size_between(rng, 16, 512) for _ in range(2))
        experts = max(1, experts // rng.choice((1, 1, 2, 4, 8, 16)))
        n, k = rng.choice(((2 * width, hidden), (hidden, width)))
        rows = size_between(rng, 16 if layout == "nt" else 256, MAX_ROUTED_ROWS)
        sizes = {"nt": (rows, n, k), "nn": (rows, k, n), "tn": (n, k, rows)}[layout]
        if variant.always_gathers:  # along K, what is gathered is always a token's hidden state
            sizes = hidden, n if k == hidden else k, rows
        if variant.epilogue:
            sizes = rows, *fused_sizes(fusion, width, hidden)
        alone = not variant.epilogue or (fusion.has_plain_store and rng.random() < 0.5)
        feature = rng.choice((None, "blocks" if variant.is_scaled else "gather"))
        feature = None if variant.always_gathers else feature
        x = GemmProblem(*sizes, experts, plain_store=alone, feature=feature, **variant._asdict())
        small = x.flops_in_16_bits <= MAX_TIMED_FLOPS and operand_bytes(x) <= MAX_EXPERT_BYTES
        if small and not in_benchmark(x):
            return x


def random_problem(rng: random.Random) -> GemmProblem:
    layout = rng.choices(("nt", "nn", "tn", "tt"), (3, 3, 3, 2))[0]
    kind, batch = rng.random(), 1
    if kind < 0.18:  # deep
        limits = (8, 1024), (8, 1024), (1024, 131_072)
    elif kind < 0.25:  # deep, and bound by the tensor cores
        limits = (192, 1536), (192, 1536), (4096, 131_072)
    elif kind < 0.35:
        limits, batch = ((16, 1024), (32, 1024), (32, 1024)), size_between(rng, 2, 256)
    elif kind < 0.65:
        limits = (128, 8192), (128, 8192), (128, 8192)
    elif kind < 0.72:
        limits = (1024, 16_384), (1024, 16_384), (2048, 32_768)
    else:
        limits = (1, 16_384), (8, 16_384), (32, 16_384)
    m, n, k = (size_between(rng, *limit) for limit in limits)
    problem = GemmProblem.dense(m, n, k, batch, layout=layout)
    return problem._replace(plain_store=False) if rng.random() < 0.15 else problem
