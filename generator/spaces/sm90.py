"""Hopper's two WGMMA families: their limits, and what follows from a config."""

from dataclasses import replace

from quack_aot.core.config import GemmConfig

from . import tiled
from .recipe import Pruned, Recipe
from .tiled import Geometry

SPARE_REGISTERS = 32  # what a consumer thread needs beside its accumulators
WGMMA_SPARE_REGISTERS = 26  # what ptxas demands beside one instruction's

# (consumer, producer) registers a thread after `setmaxnreg`, by the number of consumers.
REGISTER_SPLIT = {1: (248, 0), 2: (240, 24), 3: (160, 32)}


def derive(dtype: str, layout: str, config: GemmConfig, epilogue: str | None) -> Geometry:
    """The geometry of a config, or `Pruned` with the limit that it breaks."""
    a, b = tiled.operand_tiles(layout, config, epilogue)
    team = 1 if config.pingpong else {64: 1, 192: 3}.get(config.tile_m, 2)
    consumers = 2 if config.pingpong else team
    geometry = Geometry(dtype, config, a, b, config.stages or 0, consumers, team, epilogue=epilogue)
    check_tile(geometry)

    persistent = config.family == "persistent"
    available = tiled.even_registers(4 * geometry.consumers + (4 if persistent else 1))
    needed = geometry.accumulators + SPARE_REGISTERS
    if config.tile_n // 2 + WGMMA_SPARE_REGISTERS > available:
        raise Pruned(
            f"registers: one WGMMA must fit the {available} that a thread is launched with"
        )
    if persistent and geometry.consumers > 1:
        geometry = replace(geometry, registers=REGISTER_SPLIT[geometry.consumers])
        available = REGISTER_SPLIT[geometry.consumers][0]
    if needed > available:
        raise Pruned(
            f"registers: a thread needs {geometry.accumulators} accumulators and "
            f"{SPARE_REGISTERS} more, and can have {available}"
        )
    return geometry


def check_tile(geometry: Geometry) -> None:
    """Prune tiles that WGMMA, TMA or a family's epilogue cannot take."""
    config = geometry.config
    if geometry.epilogue and config.family == "persistent" and config.swap_ab:
        raise Pruned("fused: the epilogue needs a split kernel, or a persistent one not swapped")
    if config.tile_m not in (64, 128, 192, 256) or config.tile_n % 8 or config.tile_n > 256:
        raise Pruned("WGMMA: tile_m is a multiple of 64, and tile_n of 8, up to 256")
    if geometry.a.depth % 64 or config.pair:
        raise Pruned("WGMMA: tile_k is a multiple of 64, and blocks do not pair")
    tiled.check_boxes(geometry)
    if config.family == "persistent" and config.tile_n % 16:
        raise Pruned("store: the persistent epilogue takes 16 columns at a time")
    if config.family == "split" and config.pingpong:
        raise Pruned("ping-pong needs more than one tile a block")


def recipe(
    name: str, arch: str, dtype: str, layout: str, config: GemmConfig, epilogue: str | None
) -> Recipe:
    geometry = derive(dtype, layout, config, epilogue)
    if config.is_persistent:
        geometry = tiled.with_store_buffers(geometry, arch)
    tiled.check_smem(geometry, arch)
    if config.is_persistent:
        return tiled.recipe(name, arch, "sm90", geometry, 128 * (geometry.consumers + 1))
    threads = 128 * geometry.consumers + 32
    blocks = tiled.crowd(geometry, threads, geometry.accumulators + SPARE_REGISTERS)
    return tiled.recipe(name, arch, "sm90", geometry, threads, blocks)
