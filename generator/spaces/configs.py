"""The configs that the tuner tries for each GEMM family. No cubin depends on this file."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from quack_aot.core.archs import ARCHS, DEFAULT_ARCH, RESERVED_SMEM_BYTES, SM_SMEM_BYTES
from quack_aot.core.config import GemmConfig

from . import gemv
from .tiled import BARRIER_BYTES, MAX_STAGES, STORE_BUFFER_BYTES

BLOCK_SMEM_BYTES = SM_SMEM_BYTES - RESERVED_SMEM_BYTES
WARP_BUDGETS = (32_768, 49_664, 81_920, 101_376, 166_912)
"""Shared memory for three blocks, two and one on a card of 100 KB, and two and one on an A100."""
CLUSTERS = ((1, 1), (2, 1), (1, 2), (2, 2))
WIDE_CLUSTERS = ((4, 1), (1, 4), (4, 2), (2, 4))
"""They leave a tenth of the SMs idle, but a wave of small tiles would wait for the L2."""


def configs_of(arch: str) -> list[GemmConfig]:
    every = (config for family in ARCHS[arch].families for config in FAMILIES[family]())
    return list(dict.fromkeys(every))


def deepest(config: GemmConfig, budget_bytes: int) -> int:
    """The most stages that fit a budget; at least two, so that `spec` gives its reason."""
    stage_bytes = 2 * (config.tile_m + (config.tile_n >> config.pair)) * (config.tile_k or 64)
    return max(2, min(MAX_STAGES, (budget_bytes - BARRIER_BYTES) // stage_bytes))


def persistent(tile: tuple[int, int], staging_bytes: int, **others: Any) -> GemmConfig:
    """With the stages that fit beside the output's staging."""
    config = GemmConfig(family="persistent", tile_m=tile[0], tile_n=tile[1], tile_k=64, **others)
    return replace(config, stages=min(10, deepest(config, BLOCK_SMEM_BYTES - staging_bytes)))


def split(
    tile: tuple[int, int, int], cluster: tuple[int, int], swap_ab: bool, blocks: Iterable[int]
) -> Iterator[GemmConfig]:
    """For each number of blocks an SM. With several, the next kernel starts before the end."""
    (tile_m, tile_n, tile_k), (cluster_m, cluster_n) = tile, cluster
    config = GemmConfig(
        family="split",
        tile_m=tile_m,
        tile_n=tile_n,
        tile_k=tile_k,
        cluster_m=cluster_m,
        cluster_n=cluster_n,
        swap_ab=swap_ab,
    )
    depths = (deepest(config, SM_SMEM_BYTES // x - RESERVED_SMEM_BYTES) for x in blocks)
    return (replace(config, stages=x) for x in depths if x >= 3)


def persistent_configs() -> Iterator[GemmConfig]:
    for tile_m, tile_n, pingpong, swap_ab, (cluster_m, cluster_n) in itertools.product(
        (64, 128, 192, 256), range(64, 257, 16), (False, True), (False, True), CLUSTERS
    ):
        if swap_ab and tile_n % 64 == 0:
            continue  # the same tile exists unswapped
        # Either the pipeline or the output's staging gets the last of the shared memory.
        warps = 12 if tile_m == 192 and not pingpong else 8
        for staging in {warps * STORE_BUFFER_BYTES, 2 * tile_m * tile_n}:
            yield persistent(
                (tile_m, tile_n),
                staging,
                cluster_m=cluster_m,
                cluster_n=cluster_n,
                pingpong=pingpong,
                swap_ab=swap_ab,
            )


def narrow_configs() -> Iterator[GemmConfig]:
    """For plain GEMMs with a very short M or N, and many tiles. A swapped store takes 32 rows.

    Every block reads all of the short operand, whose few cache lines can then set the pace. So in
    some, the blocks of a cluster share it.
    """
    staging = 16 * STORE_BUFFER_BYTES
    for tile_m, (tile_n, swap_ab), cluster_m in itertools.product(
        (64, 128, 256), ((16, False), (32, False), (32, True)), (1, 2)
    ):
        tile = tile_m, tile_n
        yield persistent(tile, staging, cluster_m=cluster_m, pingpong=True, swap_ab=swap_ab)
    for tile_m, cluster_m, swap_ab in itertools.product((64, 128, 192), (2, 4), (False, True)):
        yield from split((tile_m, 32, 64), (cluster_m, 1), swap_ab, blocks=(1, 2))


def split_configs() -> Iterator[GemmConfig]:
    thin = (8, 16, 32, 48, 64)
    # In a single wave, a block's time follows the rows that it loads, so the tile must fit closely.
    wide = (*range(72, 209, 8), 224, 256)
    for swap_ab, tile_m, tile_n, tile_k, cluster in itertools.product(
        (True, False), (64, 128, 192), thin + wide, (64, 128, 256), CLUSTERS + WIDE_CLUSTERS
    ):
        if (tile_k == 256 and tile_n > 16) or (tile_k == 128 and tile_m + tile_n > 192):
            continue
        if math.prod(cluster) > 1 and (tile_n < 64 or tile_k > 64):
            continue
        if max(cluster) > 2 and tile_m + tile_n > 256:
            continue
        blocks = (1, 2, 3, 4) if math.prod(cluster) < 4 else (1,)
        yield from split((tile_m, tile_n, tile_k), cluster, swap_ab, blocks)


def fp8_configs() -> list[GemmConfig]:
    """Hopper's configs with fewer stages, to fit the scales, and tile_n in multiples of 16."""
    found = []
    for x in configs_of(DEFAULT_ARCH):
        if x.family == "gemv" or x.pingpong or (x.tile_n > 8 and x.tile_n % 16):
            continue
        stages, depth, rows = x.stages or 0, x.tile_k or 0, x.tile_m + x.tile_n
        staging = (12 if x.tile_m == 192 else 8) * STORE_BUFFER_BYTES * x.is_persistent
        room = BLOCK_SMEM_BYTES - BARRIER_BYTES - staging
        found.append(
            replace(x, stages=max(2, min(stages, room // (rows * (2 * depth + depth // 16)))))
        )
    return list(dict.fromkeys(found))


def warp_configs(family: str) -> Iterator[GemmConfig]:
    large = [(64, 64), (64, 96), (96, 128), (128, 96), (128, 128), (128, 192), (128, 256)]
    large += [(64, 128), (128, 64), (256, 128)]
    # The weight takes the MMA's 16 rows, and the tokens its 8 columns.
    decode = [(rows, tokens) for rows in (32, 64) for tokens in (8, 16, 32, 64)] + [(128, 32)]
    tiles = [(*x, depth, False) for x in large for depth in (32, 64)]
    tiles += [(*x, depth, False) for x in ((32, 32), (64, 32), (32, 64)) for depth in (64, 128)]
    tiles += [(*x, depth, True) for x in decode for depth in (64, 128, 256)]
    for tile_m, tile_n, tile_k, swap_ab in tiles:
        sizes = {"tile_m": tile_m, "tile_n": tile_n, "tile_k": tile_k}
        config = GemmConfig(family=family, swap_ab=swap_ab, **sizes)  # type: ignore[arg-type]
        for budget in WARP_BUDGETS:
            if 3 <= (stages := deepest(config, budget)) <= 8:
                yield replace(config, stages=stages)


def tmem_configs() -> Iterator[GemmConfig]:
    for tile_n, (cluster_m, cluster_n), pair in itertools.product(
        (64, 128, 160, 192, 224, 256), CLUSTERS, (False, True)
    ):
        if pair and cluster_m == 1:
            continue
        config = GemmConfig(
            family="tmem",
            tile_m=128,
            tile_n=tile_n,
            tile_k=64,
            cluster_m=cluster_m,
            cluster_n=cluster_n,
            pair=pair,
        )
        stages = deepest(config, BLOCK_SMEM_BYTES - 16 * STORE_BUFFER_BYTES)
        yield replace(config, stages=min(10, stages))


FAMILIES: dict[str, Callable[[], Iterator[GemmConfig]]] = {
    "persistent": persistent_configs,
    "split": split_configs,
    "gemv": gemv.configs,
    "warp": functools.partial(warp_configs, "warp"),
    "warpcp": functools.partial(warp_configs, "warpcp"),
    "tmem": tmem_configs,
}
