"""A kernel's edge cases from the harness, thinned and shrunk, as a sanitizer is slow."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ...core.config import SplitKMode
from ...core.pack import Pack
from ...core.problem import GemmProblem, Group, parse_kernel_name
from ...core.rows import UNIT, RowConfig, RowGroup
from .. import edges, row_edges, side_edges
from ..edges import Case
from ..side_edges import Cut
from ..trials import trial_of
from .families import SUPPORT, member

FEW = 2
"""A larger batch is there to give each block several tiles."""
UNALIGNED = {
    "repack": "gemm_bf16_nt_33x65x129_general",
    "repack_bytes": "scaled_bf16_nt_33x65x129_general",
}
SUMMED = {"sum_columns": "rows_layernorm_backward", "sum_losses": "rows_cross_entropy"}
"""What launches each of these support kernels."""


class Check(NamedTuple):
    label: str
    work: int
    """Roughly, in elements that are loaded."""
    is_right: Callable[[], bool | None]
    """Runs it. None if the kernel cannot take it."""
    required: bool = False
    """It runs however slow the tool is."""


def shrunk(case: Case) -> Case:
    """To two clusters each way, with the same edges."""
    if case.batch > FEW:
        return case
    m, n = (min(x, (x - 1) % y + 1 + y) for x, y in zip(case[:2], case.config.span, strict=True))
    return case._replace(m=case.m if case.a_skew else m, n=n)


def gemm_cuts(kernel: str) -> list[Cut]:
    """The last of those cases that differ only by an element or so."""
    group, config = parse_kernel_name(kernel)
    if group.form == "gemm":
        every = [Cut(x) for x in edges.cases(config, 2 if group.epilogue == "gated" else 1)]
    else:
        every = list(side_edges.cases(group, config))
    step = (config.tile_k or 1) * (1 + group.is_scaled)
    alike = {(x.case[3:], x.case.n % 8 == 0, (x.case.k - 1) // step, *x[1:]): x for x in every}
    return [x._replace(case=shrunk(x.case)) for x in alike.values()]


def gemm_is_right(group: Group, cut: Cut, turn: int) -> bool:
    if group.form == "gemm":
        return edges.case_is_right(cut.case, group.dtype, group.layout, group.epilogue, turn)
    return side_edges.cut_is_right(group, cut, turn)


def gemm_check(group: Group, cut: Cut, turn: int) -> Check:
    (m, n, k), config, batch = cut.whole(group), cut.case.config, cut.case.batch
    (rows, cols), sizes = config.span, side_edges.spelt(group, cut)
    work = batch * math.ceil(m / rows) * math.ceil(n / cols) * (k * (rows + cols) + rows * cols)
    label = f"{group}_{config}: {sizes}, {cut.case.mode.name}"
    return Check(label, work, functools.partial(gemm_is_right, group, cut, turn))


def gemm_checks(kernel: str) -> list[Check]:
    """Required: the least that goes round the ring, that gathers, and that sums in a cluster."""
    group, config = parse_kernel_name(kernel)
    cuts = gemm_cuts(kernel)
    checks = [gemm_check(group, cut, turn) for turn, cut in enumerate(cuts)]
    ring = (config.stages or 1) * (config.tile_k or 1) * (1 + group.is_scaled)
    for fits in (
        [x.case.k > ring and x.case.config.split_k == 1 for x in cuts],
        [x.gathers for x in cuts],
        [config.sums_in_cluster and x.case.config.split_k > 1 for x in cuts],
    ):
        if places := [i for i, x in enumerate(fits) if x]:
            least = min(places, key=lambda i: checks[i].work)
            checks[least] = checks[least]._replace(required=True)
    return checks


def row_checks(kernel: str) -> Iterator[Check]:
    """Required: a row that a block shares, and one that two do."""
    group, rest = RowGroup.split(kernel)
    config, variants = RowConfig.parse(rest), row_edges.VARIANTS[group.form]
    for i, edge in enumerate(row_edges.cases(config, UNIT if group.form == "aligned" else 1)):
        variant = variants[i % len(variants)]
        label = f"{group}_{edge.config}: {edge.rows} rows of {edge.n}, {variant}"
        run = functools.partial(row_edges.is_right, group, edge, variant)
        yield Check(label, edge.rows * edge.n, run, edge.config.lanes // config.threads in (1, 2))


def support_check(pack: Pack, kernel: str) -> Check:
    """A case of the smallest kernel that launches this one."""

    def host(prefix: str) -> str:
        names = (x for x in pack.kernels if x.startswith(prefix) and "_gemv_" not in x)
        return min(names, key=lambda x: (member(x).size, x))

    if name := UNALIGNED.get(kernel):
        return Check(name, 0, lambda: trial_of(GemmProblem.parse(name)).is_right(None))
    job, _, dtype = kernel.rpartition("_") if kernel.endswith("16") else (kernel, "", "bf16")
    if job in SUMMED:
        return next(x for x in row_checks(host(f"{SUMMED[job]}_{dtype}_")) if x.required)
    mode = SplitKMode.PARALLEL if job == "clear" else SplitKMode.SEPARATE
    gemm = host(f"{'gemm' if job == 'clear' else job.replace('reduce', 'gemm')}_{dtype}_")
    cut = next(x for x in gemm_cuts(gemm) if x.case.mode == mode)
    return gemm_check(Group.split(gemm)[0], cut, 0)


def checks_of(pack: Pack, kernels: list[str]) -> list[Check]:
    """The required ones first; then the rest, the quickest first."""
    checks: list[Check] = []
    for x in kernels:
        if member(x).family == SUPPORT:
            checks.append(support_check(pack, x)._replace(required=True))
        else:
            checks += row_checks(x) if x.startswith("rows_") else gemm_checks(x)
    return sorted(checks, key=lambda x: (not x.required, x.work))
