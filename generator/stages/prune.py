"""Prune: for each problem, keep the options that the cost model ranks highest."""

import fnmatch
import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from quack_aot.core.cost import Array
from quack_aot.core.gpu import Gpu
from quack_aot.core.progress import console, track

from ..ops import Op, named_ops
from .fit import Fitted, fit_gpu
from .folders import Folders

DOUBT = 0.05
"""Predictions are blurred by this much, so that near misses get their turn."""
OPTIONS_PER_KERNEL = 3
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
) -> None:
    """`top_k` is a count, or below 1 a share. With `baked`, only kernels of some table compete.

    Of the problems drawn for each op, those whose names match the pattern `only` are kept.
    """
    if not top_k > 0:
        raise ValueError(f"top_k must be a count, or a share below 1; got {top_k}")
    tables = [table for x in folders.gpus() if (table := folders.table(x))]
    in_tables = {name for table in tables for name in table.kernels}
    candidates = {}
    for op in named_ops(arch=gpu.arch).values():
        if not (sample := fnmatch.filter(op.problems(problems, seed), only)):
            continue
        fitted, groups = fit_gpu(folders, op, gpu), by_group(op, sample)
        kernels = [name for name in fitted.rows if name in in_tables or not baked]
        for group, members in track(groups.items(), "prune"):
            share = op.GROUPS[group] / sum(op.GROUPS[x] for x in groups)
            rivals = [name for name in kernels if op.group(name) == group]
            cap = math.ceil(max_kernels * share) if max_kernels else len(rivals)
            candidates.update(leaders(fitted, rivals, members, top_k, cap, seed))
        candidates.update({problem: candidates.pop(problem) for problem in sample})
    if not candidates:
        raise ValueError(f"none of the {problems} problems drawn matches {only!r}")
    folders.save("prune", {"arch": gpu.arch, "candidates": candidates})
    total = sum(map(len, candidates.values()))
    console.print(f"kept {total} candidates for {len(candidates)} problems")


def by_group(op: Op, problems: Sequence[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for problem in problems:
        groups[op.group(problem)].append(problem)
    return groups


def leaders(
    fitted: Fitted, kernels: list[str], problems: list[str], top_k: float, cap: int, seed: int
) -> dict[str, list[str]]:
    """Each problem's best options, from at most `cap` kernels and the required ones."""
    op = fitted.op
    options = [(kernel, option) for kernel in kernels for option in op.options(kernel)]
    owners = [kernel for kernel, _ in options]
    count = math.ceil(top_k * len(options)) if top_k < 1 else int(top_k)
    times = fitted.price(problems, options)
    for problem, row in zip(problems, times, strict=True):
        row *= np.random.default_rng([seed, zlib.crc32(problem.encode())]).lognormal(
            0, DOUBT, len(row)
        )

    required = op.required(op.group(problems[0]), fitted.gpu.arch)
    kept = {*cover(times, owners, cap), *required}
    times[:, [owner not in kept for owner in owners]] = np.inf
    chosen = [best_of(row, owners, count) for row in times]
    for kernel in set(required) & set(owners):  # each is timed at least where it does best
        i = owners.index(kernel)
        picks = chosen[np.argmin(times[:, i] / times.min(axis=1))]
        picks += [] if i in picks else [i]
    return {x: [options[i][1] for i in picks] for x, picks in zip(problems, chosen, strict=True)}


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


def best_of(times: Array, owners: list[str], count: int) -> list[int]:
    best: list[int] = []
    taken: Counter[str] = Counter()
    for i in times.argsort():
        if len(best) == count or times[i] == np.inf:
            break
        taken[owners[i]] += 1
        if taken[owners[i]] <= OPTIONS_PER_KERNEL:
            best.append(i)
    return best
