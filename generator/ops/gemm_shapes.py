"""The GEMMs to tune on: the layers of public models, and random shapes."""

import functools
import random
from collections.abc import Iterator

from quack_aot.core.problem import EPILOGUES, GemmProblem, Group
from quack_aot.core.shapes import operand_bytes
from quack_aot.core.workloads import (
    benchmark_suite,
    expert_sizes,
    fused_suite,
    grouped_suite,
    mlp_sizes,
    read_rows,
)

from .sampling import size_between

SHARDS = (1, 1, 2, 4, 8)
MAX_TOKENS = 32_768
MAX_FLOPS = 1.2e12
MAX_ELEMENTS = 5e8
"""Larger problems take long to time, and rank the kernels as these do."""
MAX_ROUTED_ROWS, MAX_EXPERT_BYTES = 131_072, 2e9

LATENT_ATTENTION = {"DeepSeek-V3": ((2112, 7168), (24576, 1536), (32768, 512), (7168, 16384))}
"""(N, K) of the attention projections that a row of `models.csv` cannot describe."""


def problems(count: int, seed: int) -> list[str]:
    rng = random.Random(seed)
    layers = sorted({layer for row in read_rows("models.csv") for layer in model_layers(row)})
    mlps = sorted({(n // shards, k) for n, k in mlp_sizes() for shards in SHARDS})
    held_out = {problem[:3] for _, problem in (*benchmark_suite(), *fused_suite())}
    chosen: dict[str, None] = {}
    while len(chosen) < count:
        kind = rng.random()
        if kind < 0.25:
            x = fused_problem(rng, mlps)
        else:
            x = model_problem(rng, layers) if kind < 0.74 else random_problem(rng)
        flops, elements = 2 * x.m * x.n * x.k, x.k * (x.m + x.n) + x.m * x.n
        small = x.batch * flops <= MAX_FLOPS and x.batch * elements <= MAX_ELEMENTS
        # Repacking costs every kernel the same, so it would only blur their differences.
        pitches = x.k if x.layout[0] == "n" else x.m, x.k if x.layout[1] == "t" else x.n
        if small and x[:3] not in held_out and not any(pitch % 8 for pitch in pitches):
            chosen[str(x)] = None
    return list(chosen)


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
    epilogue = rng.choices(("gated", "act", "dgated", "dact"), (8, 5, 4, 3))[0]
    backward = epilogue.startswith("d")
    width, hidden = rng.choice(mlps)
    if rng.random() < 0.3:
        width, hidden = (8 * size_between(rng, 16, x) for x in (2048, 1024))
    m = size_between(rng, 32 if backward else 1, MAX_TOKENS)
    alone = not backward and (m < 128 or rng.random() < 0.5)
    n = 2 * width if epilogue == "gated" else width
    return GemmProblem(m, n, hidden, 1, "bf16", EPILOGUES[epilogue], alone, epilogue)


@functools.cache
def known_experts() -> tuple[list[tuple[int, int, int]], set[tuple[int, ...]]]:
    """The models' sizes, and the benchmark's problems, which are never drawn."""
    return expert_sizes(), {x[:4] for _, x in grouped_suite()}


def expert_problem(rng: random.Random, group: Group) -> GemmProblem:
    """Public models' experts, or random ones; whole, or shared out over GPUs."""
    (models, held_out), (dtype, layout, epilogue, form) = known_experts(), group
    while True:
        experts, width, hidden = rng.choice(models)
        if rng.random() < 0.3:
            experts = size_between(rng, 2, 256)
            width, hidden = (16 * size_between(rng, 16, 512) for _ in range(2))
        experts = max(1, experts // rng.choice((1, 1, 2, 4, 8, 16)))
        n, k = rng.choice(((2 * width, hidden), (hidden, width)))
        rows = size_between(rng, 16 if layout == "nt" else 256, MAX_ROUTED_ROWS)
        sizes = {"nt": (rows, n, k), "nn": (rows, k, n), "tn": (n, k, rows)}[layout]
        if epilogue:
            sizes = rows, 2 * width if epilogue == "gated" else width, hidden
        alone = not epilogue or (layout == "nt" and rng.random() < 0.5)
        variant = rng.choice((None, "blocks" if group.is_scaled else "gather"))
        x = GemmProblem(*sizes, experts, dtype, layout, alone, epilogue, form, variant)
        small = x.narrow_flops <= MAX_FLOPS and operand_bytes(x) <= MAX_EXPERT_BYTES
        if small and x[:4] not in held_out:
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
