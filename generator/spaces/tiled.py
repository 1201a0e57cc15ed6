"""What the tiled GEMM families share: their geometry, and the parameters that follow from it."""

import math
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from quack_aot.core.archs import ARCHS, RESERVED_SMEM_BYTES, SM_SMEM_BYTES
from quack_aot.core.config import MAX_CLUSTER_BLOCKS, GemmConfig
from quack_aot.core.epilogue import RUN_COLUMNS, Epilogue
from quack_aot.core.formats import Form
from quack_aot.core.problem import Variant

from . import fused, gemm_args
from .args import Params, maps
from .spec import KernelSpec, Pruned

BARRIER_BYTES = 512  # two barriers a stage, and the scheduler's mailboxes
MAX_STAGES = 16
STORE_BUFFER_BYTES = 2048  # a warp's 16 rows, 128 bytes each
STORE_COLUMNS = 64

Own = TypeVar("Own", bound="Geometry")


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
    def in_turns(self) -> bool:
        """Whether the sharers take turns to load whole k-tiles, as slices would be too thin."""
        return self.sharers > 2 or self.lines % (8 * self.sharers) != 0

    @property
    def slices(self) -> int:
        """The boxes that fill a panel."""
        return 2 if self.halves else 1 if self.in_turns else self.sharers

    @property
    def width(self) -> int:
        return 32 if (self.depth if self.k_major else self.rows) % 64 else 64

    @property
    def lines(self) -> int:
        """The swizzled rows of a panel."""
        return self.rows if self.k_major else self.depth

    @property
    def panels(self) -> int:
        return (self.depth if self.k_major else self.rows) // self.width

    @property
    def box(self) -> tuple[int, int]:
        return self.width, self.lines // self.slices

    @property
    def size_bytes(self) -> int:
        return 2 * self.rows * self.depth


@dataclass(frozen=True)
class Geometry:
    """What follows from a dtype, a layout and a config. `a` is the MMA's row operand."""

    dtype: str
    """Of the operands; with a form that has types of its own, of the output."""
    form: Form
    """Whatever its elements, the tiles count 16-bit words along K."""
    config: GemmConfig
    a: OperandTile
    b: OperandTile
    stages: int
    consumers: int
    team: int
    """The warpgroups that share one tile: all the consumers, or one in ping-pong."""
    store_buffers: int = 0
    """Staging buffers of each consumer warp of a persistent kernel."""
    registers: tuple[int, int] | None = None
    """(consumer, producer) registers, where an even share would not hold the accumulators."""
    epilogue: Epilogue | None = None
    """If it is fused."""
    varlen: str | None = None
    """With groups, the varlen dimension: `m` or `k`."""
    skews: bool = False
    """It can read an A whose rows are not aligned."""
    late_words: int = 0
    """Registers in which a thread keeps results while it multiplies the next tile."""

    @classmethod
    def of(cls: type[Own], variant: Variant, config: GemmConfig, **more: Any) -> Own:
        a, b = operand_tiles(variant, config)
        more.update(epilogue=variant.fusion if variant.epilogue else None, varlen=variant.varlen)
        return cls(variant.dtype, variant.operands, config, a, b, config.stages or 0, **more)

    @property
    def fusion(self) -> Epilogue:
        assert self.epilogue is not None
        return self.epilogue

    @property
    def scaled(self) -> bool:
        return self.form.is_scaled

    @property
    def accumulators(self) -> int:
        return self.a.rows * self.b.rows // (128 * self.team)

    @property
    def overlap_k_tiles(self) -> bool:
        """Keep one k-tile's WGMMAs in flight. A thin tile gains more by freeing a stage early."""
        return self.b.rows > 32

    @property
    def multicast(self) -> int:
        return self.config.cluster_m * self.config.cluster_n

    @property
    def held(self) -> OperandTile:
        """What a block holds of `b`."""
        return self.b

    @property
    def in_turns(self) -> bool:
        return self.a.in_turns or self.held.in_turns

    @property
    def releases(self) -> int:
        """The signals that free a stage."""
        return (1 if self.in_turns else 4 * self.team) * self.multicast

    @property
    def releases_late(self) -> bool:
        """Whether such a signal could still be on its way when the block's warps have ended."""
        return self.multicast > 1

    @property
    def job_readers(self) -> int:
        """The warps of a block that read each of the scheduler's jobs."""
        return 4 * self.team + 1

    @property
    def gathers_by_tma(self) -> bool:
        return self.config.family == "tmem"

    @property
    def gather_warps(self) -> int:
        return 1 if self.gathers_by_tma else 2

    @property
    def pipeline_bytes(self) -> int:
        return self.stages * (self.a.size_bytes + self.held.size_bytes)

    @property
    def out_tile(self) -> tuple[int, int]:
        """A block's rows and columns of the output."""
        return (self.b.rows, self.a.rows) if self.config.swap_ab else (self.a.rows, self.b.rows)

    @property
    def sum_pitch(self) -> int:
        """Floats between rows of a block's partial sum, padded against bank conflicts."""
        return self.out_tile[1] + (4 if self.config.swap_ab else 8)

    @property
    def barriers_offset(self) -> int:
        if not self.config.is_persistent:
            return max(self.pipeline_bytes, 4 * self.out_tile[0] * self.sum_pitch)
        return self.pipeline_bytes + 4 * self.consumers * self.store_buffers * STORE_BUFFER_BYTES

    @property
    def scales_offset(self) -> int:
        return self.barriers_offset + BARRIER_BYTES

    @property
    def scale_bytes(self) -> int:
        """The size of a stage's scales."""
        return 4 * (self.a.rows + self.b.rows) * self.a.panels * self.scaled

    @property
    def scale_run(self) -> int:
        """So many rows of `b` lie within one block of scales, wherever the tile is."""
        return math.gcd(self.b.rows, self.form.b.scale_block or 0)

    @property
    def smem_bytes(self) -> int:
        return self.scales_offset + self.stages * self.scale_bytes


def even_registers(warps: int) -> int:
    """Registers a thread, when each of an SM's four schedulers holds a quarter of the warps."""
    return min(248, 512 // -(-warps // 4) // 8 * 8)


def operand_tiles(variant: Variant, config: GemmConfig) -> tuple[OperandTile, OperandTile]:
    if not (config.tile_k and config.stages):
        raise Pruned("tile_k and stages must be given")
    if config.tile_k % 32 or config.tile_k > 256 or not 2 <= config.stages <= MAX_STAGES:
        raise Pruned(f"pipeline: 2 to {MAX_STAGES} stages, each a multiple of 32 deep, up to 256")
    k_major = variant.layout[0] == "n", variant.layout[1] == "t"
    a_k_major, b_k_major = k_major[::-1] if config.swap_ab else k_major
    gated = variant.fusion.gated_weight
    a_halves, b_halves = (gated and config.swap_ab == x for x in (True, False))
    return (
        OperandTile(config.tile_m, config.tile_k, a_k_major, config.cluster_n, a_halves),
        OperandTile(config.tile_n, config.tile_k, b_k_major, config.cluster_m, b_halves),
    )


def check_boxes(geometry: Geometry, takes_turns: bool = False) -> None:
    if geometry.multicast not in (1, 2, 4, MAX_CLUSTER_BLOCKS):
        raise Pruned(f"multicast: a cluster has 1, 2, 4 or {MAX_CLUSTER_BLOCKS} blocks")
    for operand in (geometry.a, geometry.held):
        if not operand.k_major and operand.rows % 32:
            raise Pruned("swizzle: a tile of an operand that is not K-major is a multiple of 32")
        if (operand.in_turns and not takes_turns) or operand.lines % (8 * operand.slices):
            raise Pruned(
                "multicast: at most two blocks share a tile, in slices of 8 rows, "
                "except in a plain split kernel"
            )


def check_smem(geometry: Geometry, arch: str) -> None:
    if geometry.smem_bytes > (limit := ARCHS[arch].block_smem_bytes):
        raise Pruned(f"shared memory: needs {geometry.smem_bytes} bytes, and a block has {limit}")


def with_store_buffers(geometry: Geometry, arch: str) -> Geometry:
    """A persistent kernel's epilogue gets the shared memory that the pipeline leaves."""
    config = geometry.config
    chunks = config.tile_m // (64 * geometry.team) * -(-config.tile_n // STORE_COLUMNS)
    room = (ARCHS[arch].block_smem_bytes - geometry.smem_bytes) // (4 * geometry.consumers)
    buffers = 1 if geometry.epilogue else max(1, min(chunks, room // STORE_BUFFER_BYTES))
    return replace(geometry, store_buffers=buffers)


def occupancy(geometry: Geometry, threads: int, registers: int) -> int:
    """The blocks of a split kernel that the largest SM holds, if its main loop needs so many."""
    blocks = min(4, SM_SMEM_BYTES // (geometry.smem_bytes + RESERVED_SMEM_BYTES))
    needed = max(fused.sum_registers(geometry.epilogue), registers)
    while blocks > 1 and even_registers(blocks * threads // 32) < needed:
        blocks -= 1
    return blocks


def check_epilogue(geometry: Geometry) -> None:
    if geometry.epilogue and geometry.epilogue.reductions and geometry.out_tile[1] % RUN_COLUMNS:
        raise Pruned(f"row reduction: a tile is a multiple of {RUN_COLUMNS} columns wide")


def signature(g: Geometry) -> Params:
    is_fused, by_tma = g.epilogue is not None, g.config.family != "warpcp"
    records = {
        gemm_args.LoadArgs: by_tma,
        gemm_args.CopyArgs: not by_tma,
        gemm_args.RasterArgs: True,
        gemm_args.SplitArgs: True,
        gemm_args.PersistentArgs: g.config.is_persistent,
        gemm_args.ClusterArgs: not g.config.is_persistent,
        gemm_args.UpArgs: is_fused and by_tma,
        gemm_args.GroupArgs: g.varlen is not None,
        gemm_args.ScaleArgs: g.scaled,
        gemm_args.SkewArgs: g.skews,
    }
    # `d` stores 64 of tile_n at a time, and `d_edge` the rest.
    first = maps("up") if is_fused else maps("d", "d_edge") if g.config.is_persistent else ()
    own = tuple(x for record, wanted in records.items() if wanted for x in record.params())
    return (first + maps("a", "b") if by_tma else ()) + fused.signature(g.epilogue) + own


def spec(
    name: str, arch: str, folder: str, g: Geometry, threads: int, blocks: int = 1
) -> KernelSpec:
    """Of the kernel for the config's family, in a folder of `kernels/gemm`."""
    check_epilogue(g)
    config = g.config
    metadata: dict[str, Any] = {"consumer_warps": 4 * g.team}
    if config.family != "warpcp":
        metadata = {"a_box": g.a.box, "b_box": g.held.box, **metadata}
    if config.is_persistent and not g.epilogue:
        for box, share in (("d_box", STORE_COLUMNS), ("d_edge_box", config.tile_n % STORE_COLUMNS)):
            metadata[box] = (64, share) if config.swap_ab else (share, 16)
        metadata["d_edge_swizzle"] = 128 if config.swap_ab else 0
    if g.varlen and g.gathers_by_tma:
        metadata["gather_box"] = g.a.width, 1
    module = f"gemm.{folder}.{'fused' if g.epilogue else 'scaled' if g.scaled else 'plain'}"
    shape, function = (threads, g.smem_bytes, blocks), f"{config.family}_kernel"
    return KernelSpec(name, arch, module, g, signature(g), *shape, metadata, function)
