"""A row kernel's launch shape, and its time in microseconds, for many candidates at once.

    estimate = launch + drain + the 4-norm of four bounds

    memory   bytes through DRAM and the L2; more where SMs wait for each other or at a barrier,
             where a team's accesses are short, and where an SM has few threads
    port     bytes of the fullest SM, which bounds a few long rows
    issue    instructions of the fullest SM: for each block, row and unit
    chain    latencies that one thread meets one after another

`drain` is the share of a block's life in which the last blocks leave the GPU half empty. A team is
the threads that share a row. The network that `cost` describes then corrects the estimate.
"""

import math
import struct
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..core.archs import RESERVED_SMEM_BYTES
from ..core.gpu import MAX_BLOCKS_PER_SM, Gpu
from ..core.rounding import ceil_div
from ..core.rows import EXCHANGE_BYTES, LOOSE_LANES, UNIT, RowConfig, RowProblem
from .cost import Array

COEFFICIENTS = (
    *("dram", "reread", "partials", "static", "alone", "narrow", "sparse", "port"),
    *("block", "row", "unit", "latency", "step", "barrier", "cluster", "launch", "drain"),
)
ROW_BITS = 4
"""Counts of rows that agree in so many leading bits share a choice."""
INVARIANT_ROWS = 4096
"""Under `batch_invariant`, every call gets the config of this many rows."""
SUM_BYTES = 4 * UNIT
MAX_CLUSTERS = 2**27
"""Of up to 8 blocks, which keeps the grid within its limit."""
NUMBERS = SimpleNamespace(maximum=max, minimum=min, where=lambda x, yes, no: yes if x else no)
"""NumPy's functions for single numbers, on which its own take ten times as long."""


class RowWork(NamedTuple):
    """A problem. Here and below, a field is a number, or an array with one for each candidate."""

    rows: Any
    n: Any
    period: Any
    """Rows so far apart are misaligned alike."""
    read_bytes: Any
    written_bytes: Any
    column_sums: Any
    passes: Any
    joins: Any
    """The passes that end in a sum over the row."""
    once: Any
    """Whether the kernels that are compiled for rows that fit take one turn."""
    weights: Any

    @classmethod
    def of(cls, problem: RowProblem) -> "RowWork":
        """On contiguous rows."""
        kind = problem.variant.traits
        return cls(
            rows=problem.rows,
            n=problem.n,
            period=UNIT // math.gcd(problem.n, UNIT),
            read_bytes=problem.read_bytes,
            written_bytes=problem.written_bytes,
            column_sums=problem.column_sums,
            passes=kind.passes,
            joins=kind.passes - kind.outputs,
            once=not kind.column_sums,
            weights=kind.weights,
        )


class RowCandidate(NamedTuple):
    """A `RowConfig` with its defaults filled in, and the limits of a GPU."""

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
    cluster_fits: Any
    """Whether the GPU holds a cluster of that many blocks."""
    lone_clusters: Any
    """How many clusters the GPU holds at one block an SM."""
    shared_clusters: Any
    """How many it holds for each block an SM, where blocks share SMs."""

    @classmethod
    def of(cls, config: RowConfig, gpu: Gpu) -> "RowCandidate":
        blocks = cluster_blocks(config)
        return cls(
            threads=config.threads,
            blocks_per_sm=config.blocks_per_sm,
            lanes=config.lanes or config.threads,
            turns=config.turns,
            kept=config.kept or 2**30,
            fits=config.fits,
            sms=gpu.sms,
            l2_bytes=gpu.l2_bytes,
            block_smem_bytes=gpu.block_smem_bytes,
            sm_smem_bytes=gpu.sm_smem_bytes,
            cluster_fits=blocks in gpu.cluster_sizes,
            lone_clusters=gpu.resident(1, blocks),
            shared_clusters=max(1, gpu.resident(MAX_BLOCKS_PER_SM, blocks) / MAX_BLOCKS_PER_SM),
        )


class RowLaunchShape(NamedTuple):
    """How a candidate runs a problem."""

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


def cluster_blocks(config: RowConfig) -> int:
    return max(1, config.lanes // config.threads)


def rounded(rows: int) -> tuple[int, int]:
    """The least and the most rows that share a choice with so many."""
    step = 1 << max(0, (rows - 1).bit_length() - ROW_BITS)
    below = (rows - 1) // step * step
    return below + 1, below + step


def as_asked(problem: RowProblem, invariant: bool) -> RowProblem:
    """The problem whose choice a call gets. An invariant one ignores the rows and the outputs."""
    if not invariant:
        return problem if problem.rows else problem._replace(rows=1)
    written = 2 * problem.variant.traits.outputs
    return problem._replace(rows=INVARIANT_ROWS, written_bytes=written)


def shape_of(work: RowWork, x: RowCandidate, on: Any = np) -> RowLaunchShape:
    """`on` is NumPy for arrays of candidates, or `NUMBERS` for one."""
    blocks, teams = ceil_div(x.lanes, x.threads), ceil_div(x.threads, x.lanes)
    units = on.maximum(1, ceil_div(work.n // UNIT, x.lanes))
    room, slot_bytes = (x.block_smem_bytes - EXCHANGE_BYTES) // x.threads, UNIT * work.read_bytes
    sums_bytes = units * SUM_BYTES * work.column_sums
    on_chip = sums_bytes + slot_bytes <= room
    sums_bytes = sums_bytes * on_chip
    laps = ceil_div(units, on.minimum(x.kept, (room - sums_bytes) // slot_bytes))
    kept = ceil_div(units, laps)
    smem_bytes = EXCHANGE_BYTES + x.threads * (kept * slot_bytes + sums_bytes)
    occupancy = on.minimum(x.blocks_per_sm, x.sm_smem_bytes // (smem_bytes + RESERVED_SMEM_BYTES))
    resident = on.where(occupancy > 1, occupancy * x.shared_clusters // 1, x.lone_clusters)
    clusters, has_all_rows = count_clusters(work.rows, work, x, teams, resident, on)
    fits = (laps == 1) & on_chip & has_all_rows
    return RowLaunchShape(
        blocks, teams, units, kept, on_chip, smem_bytes, occupancy, resident, clusters, fits
    )


def count_clusters(
    rows: Any, work: RowWork, x: RowCandidate, teams: Any, resident: Any, on: Any = np
) -> tuple[Any, Any]:
    """The grid's clusters, and whether the limit left them all. Only this depends on the rows."""
    # A group is a cluster for each phase.
    groups = on.maximum(1, ceil_div(rows, work.period * teams))
    once = (x.fits > 0) & (work.once > 0)
    at_once = on.maximum(1, resident // work.period)
    turns = on.where(x.turns > 0, x.turns, ceil_div(groups, at_once))
    wanted = work.period * ceil_div(groups, on.where(once, 1, turns))
    return on.minimum(wanted, MAX_CLUSTERS), wanted <= MAX_CLUSTERS


def estimate(work: RowWork, x: RowCandidate, coefficients: Array) -> tuple[Array, list[Any]]:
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
    legal &= x.cluster_fits > 0
    fills = work.n / (UNIT * s.units * x.lanes), s.clusters / (waves * s.resident)
    quantities = [
        *(total, *(0.01 + y / bound for y in (memory, port, issue, chain)), *fills),
        *(work.rows, work.n, work.period, work.read_bytes, x.threads, x.lanes, x.blocks_per_sm),
        *(s.blocks, s.teams, s.units, s.blocks_per_sm, s.smem_bytes, s.resident * s.blocks / x.sms),
        *(laps, turns, waves, in_flight / x.l2_bytes, work.rows / (turns * s.clusters * s.teams)),
        *(1 + y for y in (work.written_bytes, work.column_sums, work.weights, work.joins)),
        *(1 + y for y in (x.fits, s.sums_on_chip, synchronised, work.n % 16 > 0, work.n % 64 > 0)),
    ]
    return np.asarray(np.where(legal, total, np.inf)), quantities


def pack(record: RowWork | RowCandidate) -> bytes:
    return struct.pack(f"{len(record)}d", *record)


class RowModel:
    """As `GemmModel`, for `RowCandidate` and `RowWork`. It corrects every estimate."""

    def __init__(self, candidates: bytes, coefficients: Array, network: bytes = b"") -> None:
        from .. import _cost  # noqa: PLC0415  (a build imports this module before it has the C)

        self._native, self._network = _cost, network
        columns = np.frombuffer(candidates).reshape(-1, len(RowCandidate._fields)).T
        self._candidates = RowCandidate(*columns.copy())
        self._coefficients = np.asfortranarray(coefficients)

    def time_us(self, problems: bytes, shortlist: int = 0) -> Array:
        times, quantities = self._estimate(problems)
        if not self._network:
            return times
        features = self._features(quantities).tobytes()
        return np.frombuffer(self._native.correct(times.tobytes(), features, self._network))

    def features(self, problems: bytes) -> NDArray[np.float32]:
        _, quantities = self._estimate(problems)
        return self._features(quantities)

    def _estimate(self, problems: bytes) -> tuple[Array, list[Any]]:
        work = RowWork(*np.frombuffer(problems).reshape(-1, len(RowWork._fields)).T)
        return estimate(work, self._candidates, self._coefficients)

    def _features(self, quantities: list[Any]) -> NDArray[np.float32]:
        values = np.empty((len(quantities), len(self._coefficients)))
        for row, quantity in zip(values, quantities, strict=True):
            row[:] = quantity
        return np.log(values.clip(min=1e-6)).T.astype(np.float32)
