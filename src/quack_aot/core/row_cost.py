"""A row kernel's launch shape, and its time in microseconds, for many options at once.

    estimate = launch + drain + the 4-norm of four bounds

    memory   bytes through DRAM and the L2; more where SMs wait for each other or at a barrier,
             where a team's accesses are short, and where an SM has few threads
    port     bytes of the fullest SM, which bounds a few long rows
    issue    instructions of the fullest SM: for each block, row and unit
    chain    latencies that one thread meets one after another

`drain` is the share of a block's life in which the last blocks leave the GPU half empty. A network,
as in `cost`, corrects the estimate.
"""

import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .archs import RESERVED_SMEM_BYTES
from .cost import MAX_CORRECTION, NETWORK_WIDTH, Array
from .gpu import MAX_BLOCKS_PER_SM, Gpu
from .rounding import ceil_div
from .rows import EXCHANGE_BYTES, KINDS, LOOSE_LANES, UNIT, RowConfig, RowProblem

COEFFICIENTS = (
    *("dram", "reread", "partials", "static", "alone", "narrow", "sparse", "port"),
    *("block", "row", "unit", "latency", "step", "barrier", "cluster", "launch", "drain"),
)
SUM_BYTES = 4 * UNIT
MAX_CLUSTERS = 2**27
"""Of up to 8 blocks, which keeps the grid within its limit."""


class Work(NamedTuple):
    """A problem. Here and below, a field is a number, or an array of one for each option."""

    rows: Any
    n: Any
    period: Any
    read_bytes: Any
    written_bytes: Any
    column_sums: Any
    passes: Any
    joins: Any
    once: Any
    """Whether the kernels that are compiled for rows that fit take one turn."""
    weights: Any

    @classmethod
    def of(cls, problem: RowProblem) -> "Work":
        """On contiguous rows."""
        rows, n, group, *traffic = problem
        period, kind = UNIT // math.gcd(n, UNIT), KINDS[group.kind]
        own = kind.passes, kind.passes - kind.outputs, not kind.column_sums, kind.weights
        return cls(rows, n, period, *traffic, *own)  # type: ignore[call-arg]


class Option(NamedTuple):
    threads: Any
    blocks_per_sm: Any
    lanes: Any
    turns: Any
    kept: Any
    fits: Any
    sms: Any
    l2_bytes: Any
    block_smem_bytes: Any
    sm_smem_bytes: Any
    max_cluster: Any
    lone_clusters: Any
    """How many clusters the GPU holds at one block an SM."""
    crowded_clusters: Any
    """And for each block an SM, where there are several."""

    @classmethod
    def of(cls, config: RowConfig, gpu: Gpu) -> "Option":
        threads, blocks_per_sm, lanes, turns, kept, fits = config
        blocks = max(1, lanes // threads)
        crowded = max(1, gpu.resident(MAX_BLOCKS_PER_SM, blocks) / MAX_BLOCKS_PER_SM)
        limits = gpu.block_smem_bytes, gpu.sm_smem_bytes, gpu.max_cluster
        card = gpu.sms, gpu.l2_bytes, *limits, gpu.resident(1, blocks), crowded
        return cls(threads, blocks_per_sm, lanes or threads, turns, kept or 2**30, fits, *card)


class Shape(NamedTuple):
    """What follows from the two."""

    blocks: Any
    """Of a cluster."""
    teams: Any
    units: Any
    """Of a row, for each thread."""
    kept: Any
    sums_on_chip: Any
    smem_bytes: Any
    blocks_per_sm: Any
    resident: Any
    clusters: Any
    fits: Any
    """Whether a kernel that is compiled for rows that fit can run it."""


def shape_of(work: Work, x: Option) -> Shape:
    blocks, teams = ceil_div(x.lanes, x.threads), ceil_div(x.threads, x.lanes)
    units = np.maximum(1, ceil_div(work.n // UNIT, x.lanes))
    room, slot_bytes = (x.block_smem_bytes - EXCHANGE_BYTES) // x.threads, UNIT * work.read_bytes
    sums_bytes = units * SUM_BYTES * work.column_sums
    on_chip = sums_bytes + slot_bytes <= room
    sums_bytes = sums_bytes * on_chip
    laps = ceil_div(units, np.minimum(x.kept, (room - sums_bytes) // slot_bytes))
    kept = ceil_div(units, laps)
    smem_bytes = EXCHANGE_BYTES + x.threads * (kept * slot_bytes + sums_bytes)
    crowd = np.minimum(x.blocks_per_sm, x.sm_smem_bytes // (smem_bytes + RESERVED_SMEM_BYTES))
    resident = np.where(crowd > 1, crowd * x.crowded_clusters // 1, x.lone_clusters)

    # A group is a cluster for each phase.
    groups = np.maximum(1, ceil_div(work.rows, work.period * teams))
    once = (x.fits > 0) & (work.once > 0)
    at_once = np.maximum(1, resident // work.period)
    turns = np.where(x.turns > 0, x.turns, ceil_div(groups, at_once))
    wanted = work.period * ceil_div(groups, np.where(once, 1, turns))
    clusters = np.minimum(wanted, MAX_CLUSTERS)
    fits = (laps == 1) & on_chip & (wanted == clusters)
    return Shape(blocks, teams, units, kept, on_chip, smem_bytes, crowd, resident, clusters, fits)


def estimate(work: Work, x: Option, coefficients: Array) -> tuple[Array, list[Any]]:
    """The time, and the positive numbers whose logarithms the network takes."""
    c, s = dict(zip(COEFFICIENTS, coefficients.T, strict=True)), shape_of(work, x)
    turns, waves = ceil_div(work.rows, s.clusters * s.teams), ceil_div(s.clusters, s.resident)
    laps, elements = ceil_div(s.units, s.kept), work.rows * work.n
    rereads = (laps > 1) * (work.passes - 1)
    in_flight = np.minimum(s.clusters, s.resident) * s.teams * work.n * work.read_bytes
    reread = np.where(in_flight > x.l2_bytes / 3, c["dram"], c["reread"])
    traffic = work.read_bytes + work.written_bytes
    sums = 8 * work.column_sums * np.where(s.sums_on_chip, s.clusters * work.n, elements)
    synchronised = work.joins * (x.lanes > 32)
    waiting = c["static"] * (waves == 1) + c["alone"] * synchronised / s.blocks_per_sm
    waiting += c["narrow"] / np.minimum(x.lanes, 32) + c["sparse"] / (x.threads * s.blocks_per_sm)
    streamed = c["dram"] * traffic * (1 + waiting) + reread * rereads * work.read_bytes
    memory = (elements * streamed + c["partials"] * sums) / 1e6

    busy = np.minimum(s.clusters, work.rows) * s.blocks
    fullest = ceil_div(busy, x.sms) * x.threads
    port = (
        c["port"] * fullest * turns * s.units * UNIT * (traffic + rereads * work.read_bytes) / 1e6
    )
    issue = fullest * (c["block"] + turns * (c["row"] + s.units * c["unit"])) / 1e6
    joining = synchronised * (c["barrier"] + c["cluster"] * (s.blocks > 1))
    chain = waves * turns * (c["latency"] * laps * (1 + rereads) + c["step"] * s.units + joining)

    bound = (memory**4 + port**4 + issue**4 + chain**4) ** 0.25
    total = c["launch"] + bound * (1 + c["drain"] * (waves > 1) / waves)
    # Column sums take scratch for each cluster, and off the chip only one team may add to them.
    legal = (work.column_sums == 0) | (x.turns == 0) & (s.sums_on_chip | (s.teams == 1))
    legal &= ((x.fits == 0) | s.fits) & ((work.n % UNIT == 0) | (x.lanes >= LOOSE_LANES))
    legal &= s.blocks <= x.max_cluster
    fills = work.n / (UNIT * s.units * x.lanes), s.clusters / (waves * s.resident)
    facts = [
        *(total, *(0.01 + y / bound for y in (memory, port, issue, chain)), *fills),
        *(work.rows, work.n, work.period, work.read_bytes, x.threads, x.lanes, x.blocks_per_sm),
        *(s.blocks, s.teams, s.units, s.blocks_per_sm, s.smem_bytes, s.resident * s.blocks / x.sms),
        *(laps, turns, waves, in_flight / x.l2_bytes, work.rows / (turns * s.clusters * s.teams)),
        *(1 + y for y in (work.written_bytes, work.column_sums, work.weights, work.joins)),
        *(1 + y for y in (x.fits, s.sums_on_chip, synchronised, work.n % 16 > 0, work.n % 64 > 0)),
    ]
    return np.asarray(np.where(legal, total, np.inf)), facts


def pack(record: Work | Option) -> bytes:
    return struct.pack(f"{len(record)}d", *record)


class Model:
    """Packed options, with a row of coefficients each. `problems` are one `Work`, or one each."""

    def __init__(
        self, options: bytes, coefficients: Array, network: Sequence[Sequence[float]] = ()
    ) -> None:
        self._options = Option(*np.frombuffer(options).reshape(-1, len(Option._fields)).T.copy())
        self._coefficients = np.asfortranarray(coefficients)
        hidden = -NETWORK_WIDTH - 2
        parts = (
            (network[:hidden], network[hidden:-1], np.transpose(network[-1:])) if network else ()
        )
        self._layers = [np.array(x) for x in parts]

    def time_us(self, problems: bytes) -> Array:
        times, facts = self._estimate(problems)
        if not self._layers:
            return times
        values = self._features(facts)
        for i, layer in enumerate(self._layers):
            values = (np.maximum(values, 0) if i else values) @ layer[:-1] + layer[-1]
        # Rounded, so that the order in which a CPU adds does not break a tie.
        correction = values[:, 0].clip(-MAX_CORRECTION, MAX_CORRECTION).round(6)
        return np.asarray(times * np.exp(correction))

    def features(self, problems: bytes) -> NDArray[np.float32]:
        return self._features(self._estimate(problems)[1]).astype(np.float32)

    def _estimate(self, problems: bytes) -> tuple[Array, list[Any]]:
        work = Work(*np.frombuffer(problems).reshape(-1, len(Work._fields)).T)
        return estimate(work, self._options, self._coefficients)

    def _features(self, facts: list[Any]) -> Array:
        values = np.empty((len(facts), len(self._coefficients)))
        for row, fact in zip(values, facts, strict=True):
            row[:] = fact
        return np.log(values.clip(min=1e-6)).T
