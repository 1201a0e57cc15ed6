"""A kernel's edge cases, thinned and shrunk, as a sanitizer is slow."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from quack_aot.core.config import SplitKMode
from quack_aot.core.epilogues import GATHER_ONLY
from quack_aot.core.formats import DENSE
from quack_aot.core.problem import DTYPES, GEMM_VARIANTS, GemmProblem, Variant, parse_kernel_name
from quack_aot.core.untuned import untuned_family
from quack_aot.packs.pack import Pack
from quack_aot.testing import edges
from quack_aot.testing.cases import edge_cases, is_right, is_row_kernel
from quack_aot.testing.edges import GemmEdge
from quack_aot.testing.row_case import RowCase
from quack_aot.testing.trials import trial_of
from quack_aot.testing.untuned.case import UntunedCase

from .families import SUPPORT, member

FEW = 2
"""A larger batch is there to give each block several tiles."""
UNALIGNED = {
    "repack": "gemm_bf16_nt_33x65x129_general",
    "repack_bytes": "scaled_bf16_nt_33x65x129_general",
}
"""A problem that launches each of these support kernels."""
SUMMED = {
    "sum_columns_bf16": "rows_layernorm_backward_bf16",
    "sum_columns_fp16": "rows_layernorm_backward_fp16",
    "sum_losses": "rows_cross_entropy_bf16",
}
"""How the names of the row kernels that launch each of these start."""
SPLIT = {"clear": ([Variant("bf16", x) for x in DENSE.layouts], SplitKMode.PARALLEL)} | {
    "_".join(filter(None, ("reduce", x.epilogue, x.dtype))): (
        [x._replace(layout=layout) for layout in DENSE.layouts],
        SplitKMode.SEPARATE,
    )
    for x in GEMM_VARIANTS
    if x.operands is DENSE
}
"""The variants that launch each of these, and the way to split K in which they do."""
SPLIT |= {
    f"finish_{x.epilogue}_{reduced.param}": ([x], SplitKMode.SERIAL)
    for x in GEMM_VARIANTS
    for reduced in x.fusion.reductions
    if reduced.finish
}
AFTER_GEMM = {
    f"reduce_{x.name}_{dtype}": Variant(dtype, x.layout, x.name)
    for x in GATHER_ONLY
    for dtype in DTYPES
}
"""A batched call of the variant launches each of these."""
AFTER_GEMM["finish_sum"] = next(iter(AFTER_GEMM.values()))


class Check(NamedTuple):
    label: str
    work: int
    """Roughly, in elements that are loaded."""
    is_right: Callable[[], bool | None]
    """Runs it. None if the kernel cannot take it."""
    required: bool = False
    """It runs however slow the tool is."""


def shrunk(edge: GemmEdge) -> GemmEdge:
    """To two clusters each way, with the same remainders."""
    if edge.batch > FEW:
        return edge
    rows, cols = edge.config.span
    m, n = (min(x, (x - 1) % y + 1 + y) for x, y in ((edge.m, rows), (edge.n, cols)))
    return edge._replace(m=edge.m if edge.a_skew else m, n=n)


def thinned(kernel: str) -> list[GemmEdge]:
    """Of the cases that differ only by an element or so, the last."""
    variant, config = parse_kernel_name(kernel)
    depth = edges.k_tile(variant, config)
    alike = {
        x._replace(m=0, n=x.n % 8 == 0, k=(x.k - 1) // depth): x
        for x in edges.gemm_edges(variant, config)
    }
    return [shrunk(x) for x in alike.values()]


def gemm_check(variant: Variant, edge: GemmEdge, turn: int) -> Check:
    case, (rows, cols) = edges.gemm_case(variant, edge, turn), edge.config.span
    tiles = edge.batch * math.ceil(case.m / rows) * math.ceil(case.n / cols)
    work = tiles * (case.k * (rows + cols) + rows * cols)
    return Check(f"{variant}: {case}, {edge.mode.name}", work, functools.partial(is_right, case))


def gemm_checks(kernel: str) -> list[Check]:
    """Required: the smallest case that wraps the pipeline, that gathers, that sums in a cluster."""
    variant, config = parse_kernel_name(kernel)
    chosen = thinned(kernel)
    checks = [gemm_check(variant, x, turn) for turn, x in enumerate(chosen)]
    pipeline = (config.stages or 1) * edges.k_tile(variant, config)
    for fits in (
        [x.k > pipeline and x.config.split_k == 1 for x in chosen],
        [x.gathers for x in chosen],
        [config.sums_in_cluster and x.config.split_k > 1 for x in chosen],
    ):
        if places := [i for i, x in enumerate(fits) if x]:
            least = min(places, key=lambda i: checks[i].work)
            checks[least] = checks[least]._replace(required=True)
    return checks


def row_checks(kernel: str) -> Iterator[Check]:
    """Required: a row that one block shares, and a row that two do."""
    for case in edge_cases(kernel):
        assert isinstance(case, RowCase) and case.config
        blocks = case.config.lanes // case.config.threads
        run = functools.partial(is_right, case)
        yield Check(f"{case.variant}: {case}", math.prod(case.shape), run, blocks in (1, 2))


def untuned_checks(kernel: str) -> Iterator[Check]:
    """Required: the first, which reaches all the kernel's barriers."""
    for number, case in enumerate(edge_cases(kernel)):
        assert isinstance(case, UntunedCase)
        yield Check(f"{kernel}: {case}", case.work, functools.partial(is_right, case), number == 0)


def support_check(pack: Pack, kernel: str) -> Check:
    """A case of the smallest kernel that launches this one."""

    def smallest(*prefixes: str) -> str:
        names = (x for x in pack.kernels if x.startswith(prefixes) and member(x).family != "gemv")
        return min(names, key=lambda x: (member(x).size, x))

    if name := UNALIGNED.get(kernel):
        return Check(name, 0, lambda: trial_of(GemmProblem.parse(name)).is_right(None))
    if kernel in SUMMED:
        return next(x for x in row_checks(smallest(f"{SUMMED[kernel]}_")) if x.required)
    if kernel == "widen_scales":
        variant, config = parse_kernel_name(smallest("scaled_bf16_"))
        return gemm_check(variant, GemmEdge(9, 72, 272, config), edges.NARROW_TURN)
    if fused := AFTER_GEMM.get(kernel):
        _, config = parse_kernel_name(smallest(f"{fused._replace(epilogue=None)}_"))
        return gemm_check(fused, GemmEdge(9, 72, 16, config, batch=FEW, bias=True), 0)
    variants, mode = SPLIT[kernel]
    gemm = smallest(*(f"{x}_" for x in variants))
    variant, _ = Variant.split(gemm)
    return gemm_check(variant, next(x for x in thinned(gemm) if x.mode == mode), 0)


def checks_of(pack: Pack, kernels: list[str]) -> list[Check]:
    """The required ones first; then the rest, the quickest first."""
    checks: list[Check] = []
    for x in kernels:
        if member(x).family == SUPPORT:
            checks.append(support_check(pack, x)._replace(required=True))
        elif untuned_family(x) or member(x).family == "w4":
            checks += untuned_checks(x)
        else:
            checks += row_checks(x) if is_row_kernel(x) else gemm_checks(x)
    return sorted(checks, key=lambda x: (not x.required, x.work))
