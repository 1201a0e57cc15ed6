"""The row kernels' configs and parameters. The planner binds the parameters by name."""

from collections.abc import Iterator
from dataclasses import dataclass

from quack_aot.core.config import MAX_CLUSTER_BLOCKS
from quack_aot.core.gpu import BLOCK_SMEM_BYTES
from quack_aot.core.rows import FORMS, INPUTS, RowConfig, RowGroup

from .recipe import Params, Pruned, Recipe, params

SM_THREADS = 2048
MIN_LANES = 4

# Which rows and columns a thread takes; `kernels/rows/team.py` has the terms.
# `span` and `kept_span` are the columns that a team's units, and its slots, cover. `ragged`:
# the width is no multiple of a unit, or a norm's weight or bias is not aligned.
TEAMS = params(
    i32="rows n lanes_log2 blocks_log2 period_log2 row_step first_phase phase_step "
    "ragged span kept_span slot_bytes"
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
# `warm`: prefetch the weights. `sums` column sums go to `partials`. Until the end they are kept in
# shared memory from `sums_at`, unless that is 0.
NORM = params(
    ptr="weight bias partials",
    f32="eps weight_offset per_n",
    i32="weight_fp32 bias_fp32 warm sums sums_at",
)
# Targets are int64, and `grad` is fp32. With `mean` it is that of the mean loss.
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

    @property
    def whole_units(self) -> bool:
        return ("ragged", 0) in self.assumed


def recipe(name: str, arch: str, group: RowGroup, config: RowConfig) -> Recipe:
    threads, blocks = config[:2]
    if threads not in (32, 64, 128, 256, 512, 1024):
        raise Pruned("threads: a block is a power of two of warps, up to 32")
    if threads * blocks > SM_THREADS:
        raise Pruned(f"threads: an SM holds {SM_THREADS}")
    if "norm_backward" in group.kind and threads * blocks > SM_THREADS // 2:
        raise Pruned("registers: a norm's backward pass needs 64")
    module, own = SOURCES[group.kind.removesuffix("_backward")]
    assumed = FORMS[group.form] | ({} if "rmsnorm" in group.kind else {"addend": 0, "second": 0})
    geometry = Geometry(group.kind, group.dtype, threads, tuple(assumed.items()))
    signature = TEAMS + READS + WRITES + own
    shape = threads, BLOCK_SMEM_BYTES, blocks
    return Recipe(name, arch, f"rows.{module}", geometry, signature, *shape, {"assumed": assumed})


def configs() -> Iterator[RowConfig]:
    for threads in (128, 256, 512, 1024):
        yield from (RowConfig(threads, x // threads) for x in (1024, 1536, 2048) if not x % threads)


def launches(config: RowConfig) -> Iterator[RowConfig]:
    """The launch arguments that the tuner tries for a kernel. The first suits any problem."""
    widest = config.threads * MAX_CLUSTER_BLOCKS
    others = [x for x in (MIN_LANES << i for i in range(12)) if x != config.threads and x <= widest]
    for lanes in (0, *others):
        for kept in (0, 4) if lanes == 0 or lanes >= 32 else (0,):
            yield from (config._replace(lanes=lanes, turns=x, kept=kept) for x in (0, 1, 4))
