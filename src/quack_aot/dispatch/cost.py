"""The GEMMs' cost model: a problem's time in microseconds, for many candidates at once.

    estimate = launch + the cost of each tile and of summing parts + the 4-norm of four bounds

    chain   k-tiles that the slowest block takes one after another, over all its tiles
    crowd   k-tiles that the fullest SM takes, where blocks share SMs
    total   k-tiles of the mean SM: the L2's bandwidth, and power, are shared by all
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

from ..core.config import MAX_CLUSTER_BLOCKS, GemmConfig
from ..core.formats import DENSE, FORMS, SCALED
from ..core.gpu import Gpu
from ..core.problem import GemmProblem
from ..core.rounding import ceil_div
from ..core.skew import row_classes

Array = NDArray[np.float64]

BOUNDS = ("chain", "crowd", "total", "dram")
SUMMING = ("cluster", "cluster_part", "scratch", "scratch_part", "separate", "separate_dram")
COEFFICIENTS = (*BOUNDS, "tile", "general_tile", "ragged_tile", "launch", *SUMMING)

NETWORK_WIDTH = 64
MAX_CORRECTION = 0.5
"""Of the log time."""
SHORTLIST = 16
"""Of a GEMM's candidates, dispatch runs the network on so many with the least estimates. It goes
on, up to 64, while the next estimate is less than every corrected time."""
MAX_TIMED_FLOPS = 1.2e12
"""The tuner draws no larger problem, so beyond it the model extrapolates."""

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
"""Putting a part of a tile in scratch takes about as long as so many k-tiles."""
HALF_STEP = 32
"""Of K: what rounding a group up to whole k-tiles adds, on average."""

_PROBLEM = struct.Struct("10d")


def cluster_parts(config: GemmConfig, parts: int, gpu: Gpu | None = None) -> int:
    """How many of `parts` share a cluster: as many as divide them and fit, on `gpu` or any card."""
    if not config.sums_in_cluster:
        return 1
    multicast = config.cluster_m * config.cluster_n
    limit = min(config.cluster_k or parts, MAX_CLUSTER_BLOCKS // multicast)
    while limit > 1 and (parts % limit or (gpu and limit * multicast not in gpu.cluster_sizes)):
        limit -= 1
    return limit


def fits_unchanged(config: GemmConfig, gpu: Gpu) -> bool:
    """Whether the card holds the clusters that a whole GPU would give this config."""
    blocks = config.cluster_m * config.cluster_n * cluster_parts(config, config.split_k)
    return blocks in gpu.cluster_sizes


def long_part(steps: int, parts: int, tiles: int, lanes: int) -> int:
    """The k-tiles of each part but the last, if only the last overflows a wave; otherwise 0.

    A wave is `lanes` clusters. The last part is then made short, and the clusters that the other
    parts leave free take it for several tiles each. The scaled op neither runs nor prices this:
    its tables were measured with even parts.
    """
    if not (parts - 1) * tiles < lanes < parts * tiles:
        return 0
    turns = ceil_div(tiles, lanes - (parts - 1) * tiles)
    return ceil_div(turns * (steps + DEPOSIT_STEPS), turns * (parts - 1) + 1)


def splits(config: GemmConfig) -> Iterator[GemmConfig]:
    """The ways to split K that the tuner tries for a kernel."""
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


class Candidate(NamedTuple):
    """A way to run a GEMM."""

    config: GemmConfig
    layout: str
    occupancy: int
    """The blocks that share an SM."""
    k_multiple: int

    @classmethod
    def of(cls, config: GemmConfig, layout: str, kernel: Any, gpu: Gpu) -> "Candidate":
        """`kernel` is an entry of a manifest, or a kernel spec."""
        occupancy = gpu.occupancy(kernel.blocks_per_sm, kernel.smem_bytes)
        return cls(config, layout, occupancy, kernel.metadata.get("k_multiple", 1))

    def pack(self, gpu: Gpu) -> bytes:
        """As `Candidate` in cost.c."""
        x, together = self.config, cluster_parts(self.config, self.config.split_k, gpu)
        groups, blocks = x.split_k // together, x.cluster_m * x.cluster_n * together
        depth, stages, is_gemv = x.tile_k or 1, x.stages or 1, x.family == "gemv"
        tile = (x.tile_n, x.tile_m) if x.swap_ab else (x.tile_m, x.tile_n)
        pipeline = stages * depth * (x.tile_m + x.tile_n)
        sizes = together, min(groups, 32), x.tile_m, x.tile_n, depth, stages, pipeline
        fields = (
            *(*x.span, *tile, depth, stages, self.k_multiple),
            *(x.split_k, groups, x.split_tail, x.separate_sum),
            *(gpu.resident(self.occupancy, blocks), gpu.resident(1, blocks), blocks / gpu.sms),
            # The traits, which only the network reads.
            *map(math.log, (*sizes, self.occupancy)),
            *(x.separate_sum, x.split_tail, math.log2(x.cluster_m), math.log2(x.cluster_n)),
            *(x.pingpong, x.swap_ab, is_gemv, not (x.is_persistent or is_gemv)),
            *(self.layout[0] == "t", self.layout[1] == "n"),
        )
        return struct.pack(f"{len(fields)}d", *fields)


def rounded_m(m: int) -> int:
    """The most rows that share a choice with so many. Every tile is a multiple of 8 rows."""
    return m + (m > 8) * (-m % 8)


def rounded_n(n: int) -> int:
    """As `rounded_m`. Only unaligned sizes share, and only where they differ by under 3%."""
    return n | 7 * ((n > 256) & (n % 8 > 0))


def pack_problem(problem: GemmProblem, rounded: bool = False) -> bytes:
    """As `Problem` in cost.c.

    K is counted in the 16-bit words that a kernel loads. The groups' sizes are known only on the
    device, so they are priced as a batch of the mean group, of those that random routing fills.
    """
    form, layout = FORMS[problem.form], problem.layout
    m: float = rounded_m(problem.m) if rounded else problem.m
    n = rounded_n(problem.n) if rounded else problem.n
    k: float = problem.k if form is DENSE else ceil_div(problem.k, form.a.per_word)
    batch: float = problem.batch
    varlen = form.grouped and problem.variant.varlen
    if varlen == "k":
        k = k / batch + HALF_STEP
    if uneven := varlen == "m" and batch > 1:
        batch = max(1, batch * -math.expm1(-m / batch))
        m = m / batch
    pitches, b_entries = (k if layout[0] == "n" else m, k if layout[1] == "t" else n), batch
    b_entries *= form.b.bits / form.a.bits
    if layout == "nn" and batch == 1 and form is DENSE and not problem.epilogue:
        batch = row_classes(int(m), problem.k)
        m //= batch
    if form is not DENSE and form.is_scaled:
        pitches = k, problem.feature == "blocks"  # B's equals A's, so its place is free for this
    if problem.feature == "gather":  # A's rows then lie anywhere, which the network must be told
        pitches = 1, pitches[1]
    store, has_short_parts = problem.plain_store, form.op != SCALED.op
    return _PROBLEM.pack(m, n, k, batch, store, *pitches, uneven, b_entries, has_short_parts)


def pack_network(rows: Sequence[Sequence[float]]) -> bytes:
    """From a table's rows: each input's weights, then the bias, layer by layer."""
    return b"".join(struct.pack(f"{len(row)}f", *row) for row in rows)


class GemmModel:
    """Packed candidates, with a row of coefficients each, and a packed network or none.

    `problems` are packed too: one for all the candidates, or one for each.
    """

    def __init__(self, candidates: bytes, coefficients: Array, network: bytes = b"") -> None:
        from .. import _cost  # noqa: PLC0415  (a build imports this module before it has the C)

        self._native, self._network, self._count = _cost, network, len(coefficients)
        self._records = candidates, np.asarray(coefficients, np.float64).tobytes()

    def time_us(self, problems: bytes, shortlist: int = 0) -> Array:
        """Infinite for a candidate that is illegal, or off the shortlist."""
        return np.frombuffer(self._native.price(problems, *self._records, self._network, shortlist))

    def features(self, problems: bytes) -> NDArray[np.float32]:
        """The network's inputs, with a row for each candidate."""
        data = self._native.features(problems, *self._records)
        return np.frombuffer(data, np.float32).reshape(self._count, -1)
