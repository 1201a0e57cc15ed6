"""The shapes and model dimensions that ship with the package, in `workloads/`."""

import csv
from importlib import resources

from ..core.problem import FP8_SCALES, GemmProblem
from ..core.rows import KINDS, RowProblem
from .experts import ExpertsShape

ROW_SHAPES = (
    *((65_536, 768), (32_768, 1024), (32_768, 1537), (16_384, 2880), (16_384, 4096)),
    *((8192, 5120), (16_384, 8192), (4096, 12_289), (4096, 16_384), (2048, 32_000)),
    *((2048, 50_257), (1024, 65_536), (1024, 128_256), (512, 151_936), (512, 262_144)),
)
GROUPED_ROWS = (256, 1024, 4096, 16_384, 65_536)
FINE_EXPERTS = ExpertsShape(24_576, 1536, 256, 128, 8), ExpertsShape(32_768, 4096, 1024, 64, 4)
"""Many narrow experts, at sizes for which SonicMoE publishes its speed."""
GPT_OSS_EXPERTS = ExpertsShape(1, 2880, 2880, 32, 4)
TRAINING_TOKENS, DECODING_TOKENS = 16_384, (1, 2, 4, 8, 16)
MOST_EXPERTS_BYTES = 8 * 2**30
W4_SHAPES = tuple(
    (m, n, k)
    for n, k in ((10_240, 5120), (5120, 25_600), (4096, 4096))
    for m in (1, 16, 64, 256, 4096)
)
FEW_ROW_SHAPES = ((1, 4096), (8, 768), (16, 8192), (64, 4096), (1, 128_256), (32, 50_257))
CLIFF_GEMMS = (
    GemmProblem.dense(1, 1, 2**24),
    GemmProblem.dense(2**20, 1, 64),
    GemmProblem.dense(4, 4, 4, batch=65_536, layout="nn"),
    GemmProblem.dense(1, 4096, 16, batch=256, layout="nn"),
    GemmProblem.dense(1, 50_257, 768, layout="nn"),
    GemmProblem.dense(4, 768, 50_257),
)
CLIFF_ROWS = (
    *(RowProblem.plain("softmax", 2**24 // n, n) for n in (2, 3, 10)),
    RowProblem.plain("softmax_backward", 2**22, 4),
    RowProblem.plain("layernorm_backward", 512, 262_144),
)
"""With `CLIFF_GEMMS`, shapes that the tuned kernels alone would run badly."""


def read_rows(name: str) -> list[dict[str, str]]:
    text = resources.files("quack_aot").joinpath("workloads").joinpath(name).read_text("utf-8")
    return list(csv.DictReader(text.splitlines()))


def benchmark_suite() -> list[tuple[str, GemmProblem]]:
    """The shapes that speed is reported on, each with its regime. Tuning leaves them out."""
    suite = []
    for row in read_rows("gemm.csv"):
        m, n, k = (int(row[x]) for x in "mnk")
        suite.append((row["regime"], GemmProblem.dense(m, n, k, layout=row["layout"])))
    return suite


def row_suite() -> list[tuple[str, RowProblem]]:
    """Each row kernel on 64 MB or more, and each forward one on a few rows."""
    regimes = (
        ("rows", False, ROW_SHAPES),
        ("rows-backward", True, ROW_SHAPES),
        ("rows-few", False, FEW_ROW_SHAPES),
    )
    return [
        (regime, RowProblem.plain(kind, *shape))
        for regime, backward, shapes in regimes
        for kind in KINDS
        if KINDS[kind].backward == backward
        for shape in shapes
    ]


def mlp_sizes() -> list[tuple[int, int]]:
    """(width, hidden size) of each model's dense MLP and experts."""
    rows, columns = read_rows("models.csv"), ("intermediate", "moe_intermediate")
    return sorted({(int(x[y]), int(x["hidden"])) for x in rows for y in columns if int(x[y])})


def expert_sizes() -> list[tuple[int, int, int]]:
    """(experts, their width, hidden size) of each mixture of experts."""
    rows, columns = read_rows("models.csv"), ("experts", "moe_intermediate", "hidden")
    sizes = ([int(x[y]) for y in columns] for x in rows)
    return sorted({(count, width, hidden) for count, width, hidden in sizes if count})


def models_experts(tokens: int) -> list[ExpertsShape]:
    """Each model's layer. One whose weights are too large keeps a half or a quarter of them."""
    shapes, columns = [], ("hidden", "moe_intermediate", "experts", "top_k")
    for row in read_rows("models.csv"):
        hidden, width, experts, top_k = (int(row[x]) for x in columns)
        shape = ExpertsShape(tokens, hidden, width, experts, top_k)
        while shape.experts * shape.expert_bytes > MOST_EXPERTS_BYTES:
            shape = shape._replace(experts=shape.experts // 2)
        shapes += [shape] if shape.experts else []
    return shapes


def experts_suite() -> list[ExpertsShape]:
    return [*FINE_EXPERTS, *models_experts(TRAINING_TOKENS)]


def experts_decode_suite() -> list[ExpertsShape]:
    return [x._replace(tokens=tokens) for x in models_experts(1) for tokens in DECODING_TOKENS]


def mxfp4_experts_suite() -> list[ExpertsShape]:
    return [GPT_OSS_EXPERTS._replace(tokens=tokens) for tokens in DECODING_TOKENS]


def grouped_suite() -> list[tuple[str, GemmProblem]]:
    """Both projections of each model's experts and their weight gradients, on two row counts."""
    layers = [
        (count, *x)
        for count, width, hidden in expert_sizes()
        for x in ((2 * width, hidden), (hidden, width))
    ]
    runs = [
        (GROUPED_ROWS[(i + j) % len(GROUPED_ROWS)], *layer)
        for i, layer in enumerate(layers)
        for j in (0, 2)
    ]
    forward = [GemmProblem(rows, n, k, count, form="grouped") for rows, count, n, k in runs]
    backward = [x._replace(m=x.n, n=x.k, k=x.m, layout="tn") for x in forward]
    return [("grouped", x) for x in forward] + [("grouped-weights", x) for x in backward]


def scaled_suite() -> list[tuple[str, GemmProblem]]:
    """The benchmark's shapes that `torch._scaled_mm` takes; and the large ones, in every way."""
    taken = [
        (name, x) for name, x in benchmark_suite() if x.layout == "nt" and not (x.n | x.k) % 16
    ]
    large = [x for regime, x in taken if regime == "large"]
    kinds = ("fp8", "rows", [x for _, x in taken]), ("fp8-large", "rows", large)
    return [
        (regime, x.formed(False, False, scales))
        for regime, scales, problems in (*kinds, *((f"fp8-{x}", x, large) for x in FP8_SCALES[1:]))
        for x in problems
    ]


def fused_suite() -> list[tuple[str, GemmProblem]]:
    """The up-projection of each dense, gated MLP: twice for many tokens, and twice for few."""
    dense = (x for x in read_rows("models.csv") if int(x["gated"]) and int(x["intermediate"]))
    sizes = sorted({(int(x["hidden"]), 2 * int(x["intermediate"])) for x in dense})
    regimes = {"swiglu": (2048, 8192, 4096, 16_384), "swiglu-decode": (1, 16, 4, 64, 8, 32)}
    return [
        (regime, GemmProblem(tokens[(2 * i + j) % len(tokens)], n, k, epilogue="gated"))
        for regime, tokens in regimes.items()
        for i, (k, n) in enumerate(sizes)
        for j in range(2)
    ]
