"""Prune: for each problem, keep the candidates that the cost model ranks highest."""

import fnmatch
import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from quack_aot.core.errors import QuackError
from quack_aot.core.gpu import Gpu
from quack_aot.core.progress import console, track
from quack_aot.dispatch.cost import Array

from ...spaces.ops import TunableOp, gemm_shapes, named_ops, op_of
from ..runner.folders import Folders
from .fit import Fitted
from .sources import Sources, choose_teacher, measurements_of
from .space import runs_on, why_pruned

DOUBT = 0.05
"""Predictions are blurred by this much, so that near misses get their turn."""
CANDIDATES_PER_KERNEL = 3
RIVALS = 3
"""With a cap on kernels, each problem should still have this many good ones."""


def prune(
    folders: Folders,
    gpu: Gpu,
    problems: int,
    top_k: float,
    seed: int = 0,
    max_kernels: int | None = None,
    baked: bool = False,
    only: str = "*",
    anywhere: bool = False,
) -> None:
    """`top_k` is a count, or below 1 a share. With `baked`, only kernels of some table compete.

    Of the problems drawn for each op, those whose names match the pattern `only` are kept.
    With `anywhere`, they are plain GEMMs from the whole space.
    """
    if not top_k > 0:
        raise ValueError(f"top_k must be a count, or a share below 1; got {top_k}")
    tables = [table for x in folders.gpus() if (table := folders.table(x))]
    in_tables = {name for table in tables for name in table.kernels}
    kept_for = {}
    for op in named_ops(["gemm"] * anywhere, gpu.arch).values():
        draw = gemm_shapes.anywhere if anywhere else op.problems
        if not (sample := fnmatch.filter(draw(problems, seed), only)):
            continue
        fitted, variants = fit_gpu(folders, op, gpu), by_variant(op, sample)
        kernels = [name for name in fitted.rows if name in in_tables or not baked]
        for variant, members in track(variants.items(), "prune"):
            share = op.VARIANTS[variant] / sum(op.VARIANTS[x] for x in variants)
            rivals = [name for name in kernels if op.variant(name) == variant]
            cap = math.ceil(max_kernels * share) if max_kernels else len(rivals)
            kept_for.update(leaders(fitted, rivals, members, top_k, cap, seed))
        kept_for.update({problem: kept_for.pop(problem) for problem in sample})
    if not kept_for:
        raise ValueError(f"none of the {problems} problems drawn matches {only!r}")
    folders.save("prune", {"arch": gpu.arch, "candidates": kept_for})
    total = sum(map(len, kept_for.values()))
    console.print(f"kept {total} candidates for {len(kept_for)} problems")


def fit_gpu(folders: Folders, op: TunableOp, gpu: Gpu) -> Fitted:
    """One fit of the kernels that the `space` stage listed, to all the folder's timings so far."""
    listed = [x for x, pruned in folders.load("space").items() if not pruned and op_of(x) is op]
    if not listed or any(why_pruned(op, x, gpu.arch) for x in listed):
        raise QuackError(
            f"the space is not that of {next(iter(op.VARIANTS))} on {gpu.arch}: "
            f"run `quack-aot space --arch {gpu.arch}`"
        )
    kernels = [x for x in listed if runs_on(op, x, gpu)]
    cards = {x.slug: x for x in (*folders.gpus(), gpu)}.values()
    timed = {x: measurements_of(op, folders.timings(x).read()) for x in cards}
    teacher = choose_teacher(gpu, kernels, timed)
    sources = Sources(timed[gpu], teacher, timed[teacher] if teacher else [])
    return sources.fits(op, gpu, kernels, [0])[0]


def by_variant(op: TunableOp, problems: Sequence[str]) -> dict[str, list[str]]:
    variants = defaultdict(list)
    for problem in problems:
        variants[op.variant(problem)].append(problem)
    return variants


def leaders(
    fitted: Fitted, kernels: list[str], problems: list[str], top_k: float, cap: int, seed: int
) -> dict[str, list[str]]:
    """Each problem's best candidates, from at most `cap` kernels and the required ones."""
    op = fitted.op
    candidates = [(kernel, candidate) for kernel in kernels for candidate in op.candidates(kernel)]
    owners = [kernel for kernel, _ in candidates]
    count = math.ceil(top_k * len(candidates)) if top_k < 1 else int(top_k)
    times = fitted.price(problems, candidates)
    for problem, row in zip(problems, times, strict=True):
        row *= np.random.default_rng([seed, zlib.crc32(problem.encode())]).lognormal(
            0, DOUBT, len(row)
        )

    required = op.required(op.variant(problems[0]), fitted.gpu.arch)
    kept = {*cover(times, owners, cap), *required}
    times[:, [owner not in kept for owner in owners]] = np.inf
    chosen = [best_of(row, owners, count) for row in times]
    for kernel in set(required) & set(owners):  # each is timed at least where it does best
        i = owners.index(kernel)
        picks = chosen[np.argmin(times[:, i] / times.min(axis=1))]
        picks += [] if i in picks else [i]
    return {x: [candidates[i][1] for i in picks] for x, picks in zip(problems, chosen, strict=True)}


def cover(times: Array, owners: list[str], cap: int) -> list[str]:
    """Greedily, the kernels that give every problem a few good ones, whatever its kind."""
    kernels, starts = np.unique(owners, return_index=True)
    if cap >= len(kernels):
        return owners
    order = starts.argsort()
    speeds = times.min(axis=1)[:, None] / np.minimum.reduceat(times, starts[order], axis=1)
    leading, chosen = np.zeros((len(times), RIVALS)), []
    for _ in range(cap):
        best = np.maximum(speeds - leading[:, :1], 0).sum(axis=0).argmax()
        leading = np.sort(np.column_stack([leading, speeds[:, best]]))[:, 1:]
        speeds[:, best] = 0
        chosen.append(str(kernels[order[best]]))
    return chosen


def best_of(
    times: Array, owners: list[str], count: int, per_kernel: int = CANDIDATES_PER_KERNEL
) -> list[int]:
    best: list[int] = []
    taken: Counter[str] = Counter()
    for i in times.argsort():
        if len(best) == count or times[i] == np.inf:
            break
        taken[owners[i]] += 1
        if taken[owners[i]] <= per_kernel:
            best.append(i)
    return best
