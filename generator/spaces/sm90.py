"""Hopper's two WGMMA families: their limits, and what follows from a config."""

from dataclasses import dataclass, replace
from typing import Any

from quack_aot.core.config import GemmConfig
from quack_aot.core.gpu import BLOCK_SMEM_BYTES, RESERVED_SMEM_BYTES, SM_SMEM_BYTES

from .recipe import Pruned, Recipe, params
from .signatures import LOADS, OUTPUT, RASTER, SPLIT

ARCH = "sm_90a"
BARRIER_BYTES = 512  # two barriers a stage, and the scheduler's mailboxes
MAX_STAGES = 16
STORE_BUFFER_BYTES = 2048  # a warp's 16 rows, 128 bytes each
STORE_COLUMNS = 64
SPARE_REGISTERS = 32  # what a consumer thread needs beside its accumulators
WGMMA_SPARE_REGISTERS = 26  # what ptxas demands beside one instruction's

SUM_REGISTERS: dict[str | None, int] = {"dact": 96, "dgated": 128}
"""What the split kernel's epilogue needs, where that is over 80."""

# (consumer, producer) registers a thread after `setmaxnreg`, by the number of consumers.
REGISTER_SPLIT = {1: (248, 0), 2: (240, 24), 3: (160, 32)}


@dataclass(frozen=True)
class OperandTile:
    """One operand's share of a stage: `rows` x `depth`, cut into panels `width` elements wide.

    A panel's contiguous side is one swizzled row of shared memory, and one TMA box fills a panel.
    The `sharers` blocks that need the same tile each load a slice of every panel, for all of them.
    """

    rows: int
    depth: int
    k_major: bool
    sharers: int
    halves: bool = False
    """The first half of its rows is a gate's weight, and the second is up's."""

    @property
    def slices(self) -> int:
        """The boxes that fill a panel."""
        return 2 if self.halves else self.sharers

    @property
    def width(self) -> int:
        return 32 if (self.depth if self.k_major else self.rows) % 64 else 64

    @property
    def panels(self) -> int:
        return (self.depth if self.k_major else self.rows) // self.width

    @property
    def box(self) -> tuple[int, int]:
        return self.width, (self.rows if self.k_major else self.depth) // self.slices

    @property
    def size_bytes(self) -> int:
        return 2 * self.rows * self.depth


@dataclass(frozen=True)
class Geometry:
    """What follows from a dtype, a layout and a config. `a` is the MMA's row operand."""

    dtype: str
    config: GemmConfig
    a: OperandTile
    b: OperandTile
    stages: int
    consumers: int
    team: int
    """The warpgroups that share one tile: all the consumers, or one in ping-pong."""
    store_buffers: int = 0
    """Staging buffers of each consumer warp (`persistent`)."""
    registers: tuple[int, int] | None = None
    """(consumer, producer) registers, where an even share would not hold the accumulators."""
    epilogue: str | None = None

    @property
    def accumulators(self) -> int:
        return self.a.rows * self.b.rows // (128 * self.team)

    @property
    def overlap_steps(self) -> bool:
        """Keep one step's WGMMAs in flight. A narrow tile gains more by freeing its stage early."""
        return self.b.rows > 32

    @property
    def multicast(self) -> int:
        return self.config.cluster_m * self.config.cluster_n

    @property
    def ring_bytes(self) -> int:
        return self.stages * (self.a.size_bytes + self.b.size_bytes)

    @property
    def out_tile(self) -> tuple[int, int]:
        """A block's rows and columns of the output."""
        return (self.b.rows, self.a.rows) if self.config.swap_ab else (self.a.rows, self.b.rows)

    @property
    def sum_pitch(self) -> int:
        """Floats between rows of a block's partial sum (`split`), padded against bank conflicts."""
        return self.out_tile[1] + (4 if self.config.swap_ab else 8)

    @property
    def barriers_offset(self) -> int:
        if self.config.family == "split":
            return max(self.ring_bytes, 4 * self.out_tile[0] * self.sum_pitch)
        return self.ring_bytes + 4 * self.consumers * self.store_buffers * STORE_BUFFER_BYTES

    @property
    def smem_bytes(self) -> int:
        return self.barriers_offset + BARRIER_BYTES


def even_registers(warps: int) -> int:
    """Registers a thread, when each of an SM's four schedulers holds a quarter of the warps."""
    return min(248, 512 // -(-warps // 4) // 8 * 8)


def derive(dtype: str, layout: str, config: GemmConfig, epilogue: str | None) -> Geometry:
    """The geometry of a config, or `Pruned` with the limit that it breaks."""
    if not (config.tile_k and config.stages):
        raise Pruned("tile_k and stages must be given")
    k_major = layout[0] == "n", layout[1] == "t"
    a_k_major, b_k_major = k_major[::-1] if config.swap_ab else k_major
    gated = epilogue == "gated"
    a = OperandTile(
        config.tile_m, config.tile_k, a_k_major, config.cluster_n, gated and config.swap_ab
    )
    b = OperandTile(
        config.tile_n, config.tile_k, b_k_major, config.cluster_m, gated and not config.swap_ab
    )
    team = 1 if config.pingpong else {64: 1, 192: 3}.get(config.tile_m, 2)
    geometry = Geometry(
        dtype, config, a, b, config.stages, 2 if config.pingpong else team, team, epilogue=epilogue
    )
    check_tile(geometry)

    persistent = config.family == "persistent"
    available = even_registers(4 * geometry.consumers + (4 if persistent else 1))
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
    if persistent:
        chunks = config.tile_m // (64 * team) * -(-config.tile_n // STORE_COLUMNS)
        room = (BLOCK_SMEM_BYTES - geometry.smem_bytes) // (4 * geometry.consumers)
        buffers = 1 if epilogue else max(1, min(chunks, room // STORE_BUFFER_BYTES))
        geometry = replace(geometry, store_buffers=buffers)
    if geometry.smem_bytes > BLOCK_SMEM_BYTES:
        raise Pruned(
            f"shared memory: needs {geometry.smem_bytes} bytes, and a block has {BLOCK_SMEM_BYTES}"
        )
    return geometry


def check_tile(geometry: Geometry) -> None:
    """Prune tiles that WGMMA, TMA or a family's epilogue cannot take."""
    config = geometry.config
    if config.tile_m not in (64, 128, 192, 256) or config.tile_n % 8 or config.tile_n > 256:
        raise Pruned("WGMMA: tile_m is a multiple of 64, and tile_n of 8, up to 256")
    if geometry.a.depth % 64 or geometry.a.depth > 256 or not 2 <= geometry.stages <= MAX_STAGES:
        raise Pruned(f"ring: 2 to {MAX_STAGES} stages, each a multiple of 64 deep, up to 256")
    for operand in (geometry.a, geometry.b):
        if not operand.k_major and operand.rows % 32:
            raise Pruned("swizzle: a tile of an operand that is not K-major is a multiple of 32")
        if operand.sharers > 2 or operand.box[1] % 8:
            raise Pruned("multicast: at most two blocks share a tile, in slices of 8 rows")
    if config.family == "persistent" and config.tile_n % 16:
        raise Pruned("store: the persistent epilogue takes 16 columns at a time")
    if config.family == "split" and config.pingpong:
        raise Pruned("ping-pong needs more than one tile a block")


def recipe(
    name: str, dtype: str, layout: str, config: GemmConfig, epilogue: str | None = None
) -> Recipe:
    geometry = derive(dtype, layout, config, epilogue)
    signature = params(map="a b") + OUTPUT + LOADS + RASTER + SPLIT
    facts: dict[str, Any] = {
        "a_box": geometry.a.box,
        "b_box": geometry.b.box,
        "consumer_warps": 4 * geometry.team,
    }
    if config.family == "persistent":
        # `d` stores 64 of tile_n at a time, and `d_edge` the rest. The first `whole_tiles`
        # are not split. `work` counts those and the parts of the rest. `ticket` is the dynamic
        # scheduler's counter.
        signature = params(map="d d_edge") + signature
        signature += params(ptr="ticket", i32="steps whole_tiles work")
        for box, share in (("d_box", STORE_COLUMNS), ("d_edge_box", config.tile_n % STORE_COLUMNS)):
            facts[box] = (64, share) if config.swap_ab else (share, 16)
        facts["d_edge_swizzle"] = 128 if config.swap_ab else 0
        threads, blocks = 128 * (geometry.consumers + 1), 1
    else:
        # `groups` clusters of `cluster_k` parts each cover K.
        signature += params(i32="cluster_k groups")
        threads = 128 * geometry.consumers + 32
        blocks = min(4, SM_SMEM_BYTES // (geometry.smem_bytes + RESERVED_SMEM_BYTES))
        needed = max(SUM_REGISTERS.get(epilogue, 80), geometry.accumulators + SPARE_REGISTERS)
        while blocks > 1 and even_registers(blocks * threads // 32) < needed:
            blocks -= 1
    module = f"sm90.{config.family}"
    return Recipe(
        name, ARCH, module, geometry, signature, threads, geometry.smem_bytes, blocks, facts
    )
