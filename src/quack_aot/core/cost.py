"""The cost model: a GEMM's time in microseconds, for many ways to run it at once.

    time = fixed + tile costs + the 4-norm of four bounds

    chain   K steps that the slowest block takes one after another, over all its tiles
    crowd   K steps that the fullest SM takes, where blocks share SMs
    total   K steps of the mean SM: the L2's bandwidth, and power, are shared by all
    dram    bytes of the operands and the output

The norm is a soft maximum: bounds that are close slow each other. Each kernel has its own
coefficients, named in COEFFICIENTS. The tuner fits them with this same code.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .config import MAX_CLUSTER_BLOCKS, GemmConfig
from .gpu import Gpu

Array = NDArray[np.float64]

BOUNDS = ("chain", "crowd", "total", "dram")
PER_TILE = ("tile", "general_tile")
FIXED = ("launch", "cluster", "cluster_part", "scratch", "scratch_part")
COEFFICIENTS = BOUNDS + PER_TILE + FIXED

TAIL_SPLITS = (2, 3, 4, 6, 8)
CLUSTER_GROUPS = (2, 4, 8, 16)


def cluster_parts(config: GemmConfig, parts: int) -> int:
    """How many of `parts` share a cluster: as many as fit and divide them."""
    if config.family != "split":
        return 1
    limit = min(
        config.cluster_k or parts, MAX_CLUSTER_BLOCKS // (config.cluster_m * config.cluster_n)
    )
    while parts % limit:
        limit -= 1
    return limit


def splits(config: GemmConfig) -> Iterator[GemmConfig]:
    """The ways to cut K that dispatch considers for a kernel."""
    yield config
    if config.family == "persistent":
        yield from (replace(config, split_k=parts, split_tail=True) for parts in TAIL_SPLITS)
    elif config.family == "split":
        limit = MAX_CLUSTER_BLOCKS // (config.cluster_m * config.cluster_n)
        beyond = (
            [limit * groups for groups in CLUSTER_GROUPS] if limit == MAX_CLUSTER_BLOCKS else []
        )
        yield from (replace(config, split_k=parts) for parts in (*range(2, limit + 1), *beyond))


class Options(NamedTuple):
    """Ways to run a GEMM, as arrays with one entry each."""

    span_m: Array
    span_n: Array
    tile_k: Array
    parts: Array
    groups: Array
    """Clusters that share one tile's K."""
    lanes: Array
    """Clusters resident at once."""
    tail: Array
    """1 where only the last wave is split."""
    sm_share: Array
    """Blocks of a cluster, over the GPU's SMs."""
    fixed: Array
    """What multiplies each of the FIXED coefficients."""

    @classmethod
    def of(cls, gpu: Gpu, options: Sequence[tuple[GemmConfig, int]]) -> "Options":
        """From (config, blocks an SM) pairs."""
        rows = []
        for config, blocks_per_sm in options:
            parts = config.split_k
            together = cluster_parts(config, parts)
            groups, blocks = parts // together, config.cluster_m * config.cluster_n * together
            lanes = gpu.resident(blocks_per_sm, blocks)
            shape = *config.span, config.tile_k, parts, groups, lanes, config.split_tail
            fixed = 1, together > 1, together - 1, groups > 1, groups - 1
            rows.append((*shape, blocks / gpu.sms, *fixed))
        table = np.ascontiguousarray(np.array(rows, dtype=np.float64).T)
        return cls._make([*table[: -len(FIXED)], table[-len(FIXED) :]])


def workload(options: Options, m: Any, n: Any, k: Any, batch: Any) -> tuple[list[Any], Array]:
    """What multiplies each of the BOUNDS, and the tiles that a block takes in turn."""
    tiles = np.ceil(m / options.span_m) * np.ceil(n / options.span_n) * batch
    steps = np.ceil(k / options.tile_k)
    part_steps = np.ceil(steps / options.parts)
    whole_waves = np.floor(tiles / options.lanes) * options.tail
    clusters = (tiles - whole_waves * options.lanes) * options.groups
    waves = np.ceil(clusters / options.lanes)
    whole_steps = whole_waves * steps
    chain = whole_steps + waves * part_steps
    crowd = whole_steps + np.ceil(clusters * options.sm_share) * part_steps
    total = tiles * steps * options.sm_share * options.groups / options.parts
    megabytes = 2e-6 * batch * (k * (m + n) + m * n)
    return [chain, crowd, total, megabytes], whole_waves + waves


class Model:
    """Options with their coefficients, ready to be priced for any shape."""

    def __init__(self, options: Options, table: Array) -> None:
        """`table` has a row for each of COEFFICIENTS, and a column an option."""
        self.options = options
        self.bounds = table[: len(BOUNDS)]
        self.tile = table[len(BOUNDS) : -len(FIXED)]
        self.fixed = (table[-len(FIXED) :] * options.fixed).sum(axis=0)

    def time_us(self, m: Any, n: Any, k: Any, batch: Any, plain_store: Any) -> Array:
        amounts, tiles = workload(self.options, m, n, k, batch)
        powers = sum(np.square(np.square(x * c)) for x, c in zip(amounts, self.bounds, strict=True))
        return (
            np.sqrt(np.sqrt(powers))
            + tiles * (self.tile[0] + self.tile[1] * (1 - plain_store))
            + self.fixed
        )
