"""The row kernels' configs and parameters. The planner binds the parameters by name."""

from collections.abc import Iterator
from dataclasses import dataclass

from quack_aot.core.archs import ARCHS, STAND_IN_SUFFIX
from quack_aot.core.config import MAX_CLUSTER_BLOCKS
from quack_aot.core.rows import INPUTS, KINDS, UNIT, RowConfig, RowGroup, assumptions

from .recipe import Params, Pruned, Recipe, params

SM_REGISTERS = 65_536
CROWDS = (512, 768, 1024, 1536, 2048)
"""Threads an SM."""
MIN_LANES = 4
MAX_BATCH = 8, 4
"""Forward and backward: more units than these leave too few blocks an SM."""
PLAIN_REGISTERS = 64
WEIGHTS = {
    **dict.fromkeys(("rmsnorm", "layernorm"), ("weight", "bias")),
    **dict.fromkeys(("rmsnorm_backward", "layernorm_backward"), ("weight",)),
}
OTHER_REGISTERS = {"rmsnorm": 24, "layernorm": 28, "rmsnorm_backward": 48, "layernorm_backward": 48}
FORM_REGISTERS = {"aligned": 0, "odd": 4, "general": 20}
TIGHT = {("sm_120f", "rmsnorm", "aligned", 40): 2}
"""With so many registers a thread, that architecture's ptxas needs these more, or it spills."""

# Which rows and columns a thread takes; `kernels/rows/team.py` has the terms.
# `span` and `kept_span` are the columns that a team's units, and its slots, cover. `ragged`:
# the width is no multiple of a unit, or a norm's weight or bias is not aligned. The first
# `prefetch_clusters` fetch their first rows into the L2 before the previous kernel has ended.
TEAMS = params(
    i32="rows n lanes_log2 blocks_log2 period_log2 row_step first_phase phase_step "
    "ragged span kept_span slot_bytes prefetch_clusters"
)
# Row r of an input is at `r // inner * _outer + r % inner * _row`, in bytes. A `_wide` tensor's
# units are contiguous and aligned. `_plane` is its place in a slot. A pointer of 0 is no tensor.
READS = params(i64="per_inner", i32="inner nested") + tuple(
    param
    for x in INPUTS
    for param in params(ptr=x, i64=f"{x}_outer {x}_row {x}_col", i32=f"{x}_fp32 {x}_wide {x}_plane")
)
# Both outputs have contiguous rows, `pitch` elements apart.
WRITES = params(ptr="out second statistics", i64="pitch", i32="out_fp32 second_fp32 out_wide")
# `sums` column sums go to `partials`, `sums_pitch` floats apart. Until the end they are kept in
# shared memory, `sums_at` bytes past a thread's first slot and `sums_step` apart, unless that is 0.
NORM = params(
    ptr="weight bias partials",
    f32="eps weight_offset per_n",
    i32="weight_fp32 bias_fp32 sums sums_at sums_step sums_pitch",
)
# Targets are int64, and `grad` is fp32. With `mean` it is that of the mean loss; or, in the forward
# pass, there is one row and the loss is its mean.
CLASSES = params(ptr="target weight loss grad", i64="ignore_index grad_row", i32="weight_fp32 mean")
SOURCES: dict[str, tuple[str, Params]] = {
    "rmsnorm": ("norm", NORM),
    "layernorm": ("norm", NORM),
    "softmax": ("softmax", ()),
    "cross_entropy": ("cross_entropy", CLASSES),
}


@dataclass(frozen=True)
class Geometry:
    kind: str
    dtype: str
    threads: int
    assumed: tuple[tuple[str, int], ...]
    """Parameters that are compiled in, whatever a launch says."""
    weights: tuple[str, ...]
    """The tensors that all rows share."""
    batch: int
    """How many 16-bit units of each of those a thread holds in registers."""
    load_words: int
    """Of each load of a misaligned 16-bit weight."""
    fits: bool

    @property
    def once(self) -> bool:
        return self.fits and not KINDS[self.kind].column_sums

    @property
    def whole_units(self) -> bool:
        return ("ragged", 0) in self.assumed


def recipe(name: str, arch: str, group: RowGroup, config: RowConfig) -> Recipe:
    threads, blocks = config[:2]
    if threads not in (32, 64, 128, 256, 512, 1024):
        raise Pruned("threads: a block is a power of two of warps, up to 32")
    if threads * blocks > ARCHS[arch].sm_threads:
        raise Pruned(f"threads: an SM holds {ARCHS[arch].sm_threads}")
    module, own = SOURCES[group.kind.removesuffix("_backward")]
    assumed = assumptions(group.kind, group.form)
    weights = tuple(x for x in WEIGHTS.get(group.kind, ()) if x not in assumed)
    registers = SM_REGISTERS // (threads * blocks) // 8 * 8
    registers -= TIGHT.get((arch.removesuffix(STAND_IN_SUFFIX), *group[::2], registers), 0)
    batch = batch_of(group, len(weights), registers)
    geometry = Geometry(
        group.kind,
        group.dtype,
        threads,
        tuple(assumed.items()),
        weights,
        batch,
        load_words(group),
        config.fits,
    )
    signature = TEAMS + READS + WRITES + own
    shape = threads, ARCHS[arch].block_smem_bytes, blocks
    facts = {"assumed": assumed, "sized_at_launch": True}
    return Recipe(name, arch, f"rows.{module}", geometry, signature, *shape, facts)


def load_words(group: RowGroup) -> int:
    """Pairs cost more instructions, but single words of two tensors are too much for the L1."""
    return 2 if group[::2] == ("layernorm", "odd") else 1


def batch_of(group: RowGroup, weights: int, registers: int) -> int:
    """As many units as fit the registers that the rest of the kernel leaves."""
    if not weights:
        if registers > PLAIN_REGISTERS:
            raise Pruned(f"registers: with no weights to hold, {PLAIN_REGISTERS} are enough")
        return 1
    words = UNIT // 2 + load_words(group) * (group.form != "aligned")
    spare = registers - OTHER_REGISTERS[group.kind] - FORM_REGISTERS[group.form]
    spare -= 4 * (load_words(group) - 1)
    if (batch := spare // (weights * words)) < 2:
        raise Pruned("registers: there is no room for a unit of fp32 weights")
    return min(batch, MAX_BATCH[group.kind.endswith("backward")])


def configs() -> Iterator[RowConfig]:
    for threads in (128, 256, 512, 1024):
        for blocks in (x // threads for x in CROWDS if not x % threads):
            yield from (RowConfig(threads, blocks, fits=x) for x in (False, True))


def launches(config: RowConfig) -> Iterator[RowConfig]:
    """The launch arguments that the tuner tries for a kernel."""
    widest = config.threads * MAX_CLUSTER_BLOCKS
    others = [x for x in (MIN_LANES << i for i in range(12)) if x != config.threads and x <= widest]
    for lanes in (0, *others):
        if config.fits:
            yield config._replace(lanes=lanes)
            continue
        for kept in (0, 4) if lanes == 0 or lanes >= 32 else (0,):
            yield from (config._replace(lanes=lanes, turns=x, kept=kept) for x in (0, 1, 4))
