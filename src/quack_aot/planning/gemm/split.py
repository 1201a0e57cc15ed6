"""How a GEMM's work is cut into jobs: its tiles, the parts of K, and the scratch for those."""

from typing import NamedTuple

from ...core.config import GemmConfig, SplitKMode
from ...core.epilogues import LINEAR
from ...core.formats import DENSE, SCALED
from ...core.gpu import Gpu
from ...core.rounding import ceil_div
from ...core.tracing import maximum, minimum, opaque
from ...dispatch.cost import cluster_parts, long_part
from ...dispatch.dispatcher import Choice
from .call import GemmCall, Request
from .epilogue import sums_pitch_bytes
from .operands import Scratch

MAX_SPLIT_SCRATCH_BYTES = 256 * 2**20
"""K is cut into fewer parts than were asked for, rather than take more than this."""
DRIFT_WAVES, DRIFT_DEPTH = 64, 2048
"""Over this many waves of this K, blocks on the static schedule drift apart and stop sharing
operands in the L2. The dynamic one keeps them together."""
LARGE_OUT_BYTES = 64 * 2**20
"""An output of this size outgrows the L2."""
SHARED_LINES_DEPTH, SHARED_LINES_WIDTH = 1024, 128
"""The most K, and the N to exceed; see `tiles_share_lines`."""


class Split(NamedTuple):
    tiles: int
    cleared_bytes: int
    """Where the scratch that must start as zeros ends."""
    cut_tiles: int = 0
    """How many tiles, from the end, are summed through scratch."""
    cluster_k: int = 1
    """The parts of K that one cluster sums in its shared memory."""
    clusters: int = 1
    """The clusters that share a cut tile's K."""
    ticket: int = 0
    """The address of the dynamic scheduler's counter."""
    steals: bool = False
    """The grid has a cluster for each job, and those that run take the jobs of the rest."""
    partials: int = 0
    counters: int = 0
    atomic: bool = False
    part_batches: int = 0
    """If a second kernel sums the parts, which are stored as further batch entries: the batch."""
    long_steps: int = 0
    """If the last part of K is short, the k-tiles of each of the others."""

    @property
    def parts(self) -> int:
        return self.cluster_k * self.clusters


def count_tiles(config: GemmConfig, call: GemmCall) -> int:
    """With groups along M, the most that any offsets make."""
    span_m, span_n = config.span
    if call.varlen == "m":
        groups = maximum(1, minimum(call.batch, call.m))
        return (call.m // span_m + groups) * ceil_div(call.n, span_n)
    return ceil_div(call.m, span_m) * ceil_div(call.n, span_n) * call.batch


def is_dynamic(gpu: Gpu, config: GemmConfig, call: GemmCall, request: Request, blocks: int) -> bool:
    """Whether blocks draw their tiles from a counter. `blocks` is the work, in blocks' tiles."""
    if not config.is_persistent:
        return False
    asked = request.dynamic_scheduler or config.is_dynamic_persistent
    is_uneven = call.groups is not None and blocks > gpu.sms
    if asked or is_uneven:
        return True
    if request.config:
        return False
    drifts = blocks >= DRIFT_WAVES * gpu.sms and call.k >= DRIFT_DEPTH
    return drifts or (config.family == "persistent" and tiles_share_lines(call))


def tiles_share_lines(call: GemmCall) -> bool:
    """Whether a plain GEMM mostly writes a large output, whose rows start inside cache lines.

    Neighbouring tiles then write parts of one line, and do best if they run at the same time.
    """
    if call.form is not DENSE or call.epilogue is not LINEAR:
        return False
    n, is_large = call.n, 2 * call.batch * call.m * call.n >= LARGE_OUT_BYTES
    is_off_lines = (n > SHARED_LINES_WIDTH) & (n % 8 == 0) & (n % 64 != 0)
    return is_large & is_off_lines & (call.k <= SHARED_LINES_DEPTH)  # `and` would fork a trace


def plan_split(
    gpu: Gpu, choice: Choice, call: GemmCall, request: Request, scratch: Scratch
) -> Split:
    """Cut K as the config asks, within its length and the scratch's bound."""
    config, mode = choice.config, request.split_k_mode
    if config.family == "gemv" and config.split_k > 1:
        raise ValueError(f"split_k is {config.split_k}, but a gemv config cannot split K")
    multicast = config.cluster_m * config.cluster_n
    tiles = count_tiles(config, call)
    dynamic = is_dynamic(gpu, config, call, request, tiles * multicast)
    if config.split_k == 1 and not dynamic:
        return Split(tiles, scratch.size_bytes)
    separate = config.separate_sum or mode == SplitKMode.SEPARATE
    atomic = not separate and mode == SplitKMode.PARALLEL
    has_tail = config.is_persistent and config.split_tail and not separate
    wave, k_tiles = opaque(gpu.resident, 1, multicast), ceil_div(call.k, config.tile_k or 1)
    cut_tiles = tiles % wave if has_tail else tiles

    copy_bytes = 4 * cut_tiles * multicast * config.tile_m * config.tile_n
    if separate:
        copy_bytes = call.batch * call.m * sums_pitch_bytes(call)
    parts = minimum(config.split_k, k_tiles) if cut_tiles else 1
    cluster_k = 1 if mode == SplitKMode.SEPARATE else opaque(cluster_parts, config, parts, gpu)
    clusters = parts // cluster_k
    warps = cut_tiles * multicast * cluster_k * choice.kernel.metadata.get("consumer_warps", 0)
    room_bytes = MAX_SPLIT_SCRATCH_BYTES - (0 if separate else 4 * warps)
    if clusters > 1 and copy_bytes * (1 if atomic else clusters) > room_bytes:
        clusters = maximum(1, room_bytes // copy_bytes)
    is_uneven = has_tail and call.form.op != SCALED.op
    long_steps = opaque(long_part, k_tiles, clusters, cut_tiles, wave) if is_uneven else 0
    if long_steps * (clusters - 1) >= k_tiles:  # nothing is left for the short part
        clusters, long_steps = clusters - 1, 0

    steals = dynamic and config.family == "tmem" and not call.groups  # groups need jobs in order
    ticket = scratch.take(4) if dynamic and not steals else 0
    whole = Split(tiles, scratch.size_bytes, cluster_k=cluster_k, ticket=ticket, steals=steals)
    if clusters == 1:
        return whole
    counters = 0 if separate else scratch.take(4 * warps)
    counters_end = scratch.size_bytes
    partials = scratch.take(copy_bytes * (1 if atomic else clusters))
    return whole._replace(
        cleared_bytes=scratch.size_bytes if atomic else counters_end,
        cut_tiles=cut_tiles,
        clusters=clusters,
        partials=partials,
        counters=counters,
        atomic=atomic,
        part_batches=call.batch if separate else 0,
        long_steps=long_steps,
    )
