"""The configs that the tuner tries for Hopper's WGMMA families. No cubin depends on this file."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from quack_aot.core.config import GemmConfig

from .sm90 import (
    BARRIER_BYTES,
    BLOCK_SMEM_BYTES,
    MAX_STAGES,
    RESERVED_SMEM_BYTES,
    SM_SMEM_BYTES,
    STORE_BUFFER_BYTES,
)

CLUSTERS = ((1, 1), (2, 1), (1, 2), (2, 2))


def deepest(config: GemmConfig, budget_bytes: int) -> int:
    """The most stages that fit a budget; at least two, so that the limits can speak."""
    stage_bytes = 2 * (config.tile_m + config.tile_n) * (config.tile_k or 64)
    return max(2, min(MAX_STAGES, (budget_bytes - BARRIER_BYTES) // stage_bytes))


def persistent_configs() -> Iterator[GemmConfig]:
    for tile_m, tile_n, pingpong, swap_ab, (cluster_m, cluster_n) in itertools.product(
        (64, 128, 192, 256), range(64, 257, 16), (False, True), (False, True), CLUSTERS
    ):
        config = GemmConfig(
            family="persistent",
            tile_m=tile_m,
            tile_n=tile_n,
            tile_k=64,
            cluster_m=cluster_m,
            cluster_n=cluster_n,
            pingpong=pingpong,
            swap_ab=swap_ab,
        )
        if swap_ab and tile_n % 64 == 0:
            continue  # the same tile exists unswapped
        # Either the ring or the output's staging gets the last of the shared memory.
        warps = 12 if tile_m == 192 and not pingpong else 8
        for staging in {warps * STORE_BUFFER_BYTES, 2 * tile_m * tile_n}:
            yield replace(config, stages=min(10, deepest(config, BLOCK_SMEM_BYTES - staging)))


def split_configs() -> Iterator[GemmConfig]:
    narrow = (8, 16, 32, 48, 64)
    wide = (80, 96, 112, 128, 144, 160, 192, 208, 256)
    for swap_ab, tile_m, tile_n, tile_k, (cluster_m, cluster_n) in itertools.product(
        (True, False), (64, 128, 192), narrow + wide, (64, 128, 256), CLUSTERS
    ):
        if (tile_k == 256 and tile_n > 16) or (tile_k == 128 and tile_m + tile_n > 192):
            continue
        if cluster_m * cluster_n > 1 and (tile_n < 64 or tile_k > 64):
            continue
        config = GemmConfig(
            family="split",
            tile_m=tile_m,
            tile_n=tile_n,
            tile_k=tile_k,
            cluster_m=cluster_m,
            cluster_n=cluster_n,
            swap_ab=swap_ab,
        )
        # With several blocks an SM, the next kernel's prologue overlaps this one's end.
        for blocks in (1, 2, 3, 4) if cluster_m * cluster_n < 4 else (1,):
            stages = deepest(config, SM_SMEM_BYTES // blocks - RESERVED_SMEM_BYTES)
            if stages >= 3:
                yield replace(config, stages=stages)
