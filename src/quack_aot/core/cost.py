"""The cost model: a GEMM's time in microseconds, for many ways to run it at once.

    estimate = launch + the cost of each tile and of summing parts + the 4-norm of four bounds

    chain   K steps that the slowest block takes one after another, over all its tiles
    crowd   K steps that the fullest SM takes, where blocks share SMs
    total   K steps of the mean SM: the L2's bandwidth, and power, are shared by all
    dram    bytes of the operands and the output

The norm is a soft maximum: bounds that are close slow each other. Each kernel has its own
coefficients. A small network, which all kernels share, then corrects the estimate for what it
leaves out, such as how the blocks of overlapping launches fall on the SMs. `csrc/cost.c` has the
arithmetic, and the records that this module packs.
"""

import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .config import MAX_CLUSTER_BLOCKS, GemmConfig
from .gpu import Gpu
from .problem import Group
from .rounding import ceil_div
from .skew import row_classes

Array = NDArray[np.float64]

BOUNDS = ("chain", "crowd", "total", "dram")
SUMMING = ("cluster", "cluster_part", "scratch", "scratch_part", "separate", "separate_dram")
COEFFICIENTS = (*BOUNDS, "tile", "general_tile", "ragged_tile", "launch", *SUMMING)

NETWORK_WIDTH = 64
MAX_CORRECTION = 0.5
"""Of the log time."""
SHORTLIST = 16
"""Dispatch runs the network only on this many options: those with the least estimates."""

TAIL_SPLITS = (2, 3, 4, 6, 8)
CLUSTER_GROUPS = (2, 4, 8, 16)
SEPARATE_GROUPS = {
    1: (2, 3, 4, 6, 8, 11, 16),
    2: (2, 3, 4, 5, 6, 8, 11, 16, 32),
    4: (2, 3, 5, 7, 10, 15),
}
"""By the blocks in a cluster. Small clusters can fill every SM, and larger ones store less."""
SCRATCH_SPLITS = (2, 3, 4, 6, 8, 12, 16, 32, 64)
"""Where there are no clusters."""

DEPOSIT_STEPS = 7
"""Putting a part of a tile in scratch takes about as long as so many steps of K."""
HALF_STEP = 32
"""Of K: what rounding a group up to whole steps adds, on average."""

_PROBLEM = struct.Struct("10d")


def cluster_parts(config: GemmConfig, parts: int) -> int:
    """How many of `parts` share a cluster: as many as fit and divide them."""
    if not config.sums_in_cluster:
        return 1
    room = MAX_CLUSTER_BLOCKS // (config.cluster_m * config.cluster_n)
    limit = min(config.cluster_k or parts, room)
    while parts % limit:
        limit -= 1
    return limit


def long_part(steps: int, parts: int, tiles: int, lanes: int) -> int:
    """The steps of each part but the last, if only that one overflows a wave of `lanes`; else 0.

    The last part is then short, and the lanes that the others leave take several of it each. FP8
    neither runs nor prices this: its tables were measured with even parts.
    """
    if not (parts - 1) * tiles < lanes < parts * tiles:
        return 0
    turns = ceil_div(tiles, lanes - (parts - 1) * tiles)
    return ceil_div(turns * (steps + DEPOSIT_STEPS), turns * (parts - 1) + 1)


def splits(config: GemmConfig) -> Iterator[GemmConfig]:
    """The ways to cut K that the tuner tries for a kernel."""
    yield config
    if config.is_persistent:
        yield from (replace(config, split_k=parts, split_tail=True) for parts in TAIL_SPLITS)
    if config.family == "warpcp":
        for parts, separate in itertools.product(SCRATCH_SPLITS, (False, True)):
            yield replace(config, split_k=parts, separate_sum=separate)
    if not config.sums_in_cluster:
        return
    multicast, area = config.cluster_m * config.cluster_n, config.tile_m * config.tile_n
    room = MAX_CLUSTER_BLOCKS // multicast
    yield from (replace(config, split_k=parts) for parts in range(2, room + 1))
    if multicast == 1 and area <= 128 * 64:
        yield from (replace(config, split_k=room * groups) for groups in CLUSTER_GROUPS)
    for blocks, counts in SEPARATE_GROUPS.items():
        together = blocks // multicast
        for groups in counts if together and area >= 64 * 16 * blocks else ():
            yield replace(config, split_k=together * groups, cluster_k=together, separate_sum=True)


class Option(NamedTuple):
    """A way to run a GEMM."""

    config: GemmConfig
    layout: str
    blocks_per_sm: int
    k_multiple: int

    @classmethod
    def of(cls, config: GemmConfig, layout: str, kernel: Any, gpu: Gpu) -> "Option":
        """`kernel` is an entry of a manifest, or a recipe."""
        crowd = gpu.crowd(kernel.blocks_per_sm, kernel.smem_bytes)
        return cls(config, layout, crowd, kernel.facts.get("k_multiple", 1))

    def pack(self, gpu: Gpu) -> bytes:
        x, together = self.config, cluster_parts(self.config, self.config.split_k)
        groups, blocks = x.split_k // together, x.cluster_m * x.cluster_n * together
        depth, stages = x.tile_k or 1, x.stages or 1
        tile = (x.tile_n, x.tile_m) if x.swap_ab else (x.tile_m, x.tile_n)
        ring = stages * depth * (x.tile_m + x.tile_n)
        sizes = (
            together,
            min(groups, 32),
            x.tile_m,
            x.tile_n,
            depth,
            stages,
            ring,
            self.blocks_per_sm,
        )
        fields = (
            *(*x.span, *tile, depth, stages, self.k_multiple),
            *(x.split_k, groups, x.split_tail, x.separate_sum),
            *(gpu.resident(self.blocks_per_sm, blocks), gpu.resident(1, blocks), blocks / gpu.sms),
            *map(math.log, sizes),
            *(
                x.separate_sum,
                x.split_tail,
                math.log2(x.cluster_m),
                math.log2(x.cluster_n),
                x.pingpong,
                x.swap_ab,
            ),
            *(
                x.family == "gemv",
                not (x.is_persistent or x.family == "gemv"),
                self.layout[0] == "t",
                self.layout[1] == "n",
            ),
        )
        return struct.pack(f"{len(fields)}d", *fields)


def pack_problem(problem: tuple[Any, ...]) -> bytes:
    """From the fields of a `GemmProblem`.

    FP8 is priced as 16-bit operands of half the K. Their pitches are equal, so B's place tells the
    network of scales by blocks. The groups' sizes are known only on the device, so they are priced
    as a batch of the mean group, of those that random routing would fill.
    """
    m, n, k, batch, dtype, layout, plain_store, epilogue, form, variant = problem
    uneven = False
    if form != "gemm":
        group = Group(dtype, layout, epilogue, form)
        k = (k + 1) // 2 if group.is_scaled else k
        if group.cut == "k":
            k = k / batch + HALF_STEP
        elif uneven := group.cut == "m" and batch > 1:
            batch = max(1, batch * -math.expm1(-m / batch))
            m = m / batch
    pitches, b_entries = (k if layout[0] == "n" else m, k if layout[1] == "t" else n), batch
    if (layout, batch, epilogue, form) == ("nn", 1, None, "gemm"):
        batch = row_classes(m, k)
        m //= batch
    if is_scaled := form.startswith("scaled"):
        pitches = k, variant == "blocks"
    return _PROBLEM.pack(m, n, k, batch, plain_store, *pitches, uneven, b_entries, not is_scaled)


def pack_network(rows: Sequence[Sequence[float]]) -> bytes:
    """From a table's rows: each input's weights, then the bias, layer by layer."""
    return b"".join(struct.pack(f"{len(row)}f", *row) for row in rows)


class Model:
    """Options with their coefficients. `problems` are packed: one for all of them, or one each."""

    def __init__(self, options: bytes, coefficients: Array, network: bytes = b"") -> None:
        """`coefficients` has a row an option."""
        from .. import _cost  # noqa: PLC0415  (a build imports this module before it has the C)

        self._native, self._network = _cost, network
        self._records = options, np.asarray(coefficients, np.float64).tobytes()

    def time_us(self, problems: bytes, shortlist: int = 0) -> Array:
        """Infinite for an option that is illegal, or off the shortlist."""
        return np.frombuffer(self._native.price(problems, *self._records, self._network, shortlist))

    def features(self, problems: bytes) -> NDArray[np.float32]:
        """The network's inputs, with a row an option."""
        rows = len(self._records[1]) // (8 * len(COEFFICIENTS))
        data = self._native.features(problems, *self._records)
        return np.frombuffer(data, np.float32).reshape(rows, -1)
