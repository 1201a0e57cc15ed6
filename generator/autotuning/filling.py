"""Filling in a config's open fields, so that it names one kernel in each group that it runs in."""

import contextlib
import functools
from collections.abc import Collection, Container, Iterator
from dataclasses import replace

from quack_aot.core.config import GemmConfig
from quack_aot.core.problem import Group

from ..ops import gemm
from ..spaces import gemv
from ..spaces.recipe import Pruned
from ..spaces.sm90 import MAX_STAGES
from ..spaces.sm90_configs import persistent_configs, split_configs


@functools.cache
def known_configs() -> list[GemmConfig]:
    """Persistent ones first, and the deepest ring first."""
    families = persistent_configs(), split_configs(), gemv.configs()
    return [x for own in families for x in sorted(own, key=lambda x: (x.tile_k, -(x.stages or 0)))]


def fillings(config: GemmConfig) -> Iterator[GemmConfig]:
    """Those of the generator's own space, and then any other."""
    tile = config.tile_m, config.tile_n
    for known in known_configs():
        if (known.tile_m, known.tile_n) == tile and (filled := config.on(known)):
            yield filled
    for family in [config.family] if config.family else ["persistent", "split"]:
        for stages in [config.stages] if config.stages else range(MAX_STAGES, 1, -1):
            yield replace(config, family=family, tile_k=config.tile_k or 64, stages=stages)


def fill(
    config: GemmConfig, groups: Collection[Group], baked: Container[str], arch: str
) -> GemmConfig:
    """A filling that is baked, else the first that the hardware holds. Raises `Pruned`."""
    every = list(fillings(config))

    def lacking(filled: GemmConfig) -> list[str]:
        return [x.kernel(filled) for x in groups if x.kernel(filled) not in baked]

    for filled in sorted(every, key=lambda x: bool(lacking(x))):
        with contextlib.suppress(Pruned):
            for name in lacking(filled):
                gemm.recipe(name, arch)
            return filled
    # The shallowest ring of the first family shows a limit that no filling gets round.
    least = min((x for x in every if x.family == every[0].family), key=lambda x: x.stages or 0)
    for name in lacking(least):
        gemm.recipe(name, arch)
    return least
