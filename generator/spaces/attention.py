"""The kernels of attention on one new token a sequence, and of a decode step's prologue.

`args.py` has the conventions. A `_bytes` is the size of an element, or 0 for an absent tensor. A
whole number that changes from call to call comes as a float.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from quack_aot.core.archs import ARCHS
from quack_aot.core.attention import HEAD_TILES, MAX_TERMS, HeadTile

from .args import F32, I32, I64, Args, Params, Ptr
from .spec import KernelSpec

SMALL_THREADS = 128
"""Of the kernels whose threads do not work together."""


class ResultArgs(Args):
    out: Ptr  # dense
    partials: Ptr  # if there are several parts, a term for each row and part
    parts: I32
    head_dim: I32


class MergeArgs(ResultArgs):
    per_units: I64
    units: I32  # of one head
    rows: I32  # the heads of all sequences


class AttentionArgs(ResultArgs):
    qkv: Ptr
    qkv_batch: I64
    keys: Ptr
    keys_batch: I64
    keys_head: I64
    values: Ptr
    values_batch: I64
    values_head: I64
    cos: Ptr
    cos_batch: I64
    sin: Ptr
    sin_batch: I64
    q_weight: Ptr
    k_weight: Ptr
    sinks: Ptr
    sinks_head: I64
    length: Ptr
    mask: Ptr
    per_kv_heads: I64
    per_subgroups: I64
    per_cluster: I64
    per_parts: I64
    cos_bytes: I32
    q_weight_bytes: I32
    sinks_bytes: I32
    length_bytes: I32
    mask_bytes: I32
    mask_adds: I32
    heads: I32
    kv_heads: I32
    group: I32  # the query heads of a KV head
    subgroups: I32  # those that a block cannot hold at once are cut into so many
    queries: I32  # of a subgroup, but for the last
    cluster: I32
    capacity: I32
    window: I32
    pairs: I32  # that are rotated
    second_column: I32  # the tables' column for the first pair's second element
    norm_over_heads: I32
    prefetch_steps: I32  # the keys to draw into the L2 before the previous kernel ends
    position: F32
    mask_start: F32
    mask_columns: F32
    mask_pitch: F32  # in elements
    scale: F32
    softcap: F32
    per_softcap: F32
    eps: F32
    weight_offset: F32
    q_mean: F32  # 1 over the width of a norm
    k_mean: F32
    clip: F32


class TableArgs(Args):
    inv_freq: Ptr
    inv_freq_step: I64
    cos: Ptr
    sin: Ptr
    cos_step: I64
    per_pairs: I64
    pairs: I32
    inv_freq_bytes: I32
    cos_bytes: I32
    repeats: I32
    threads: I32
    scaling: F32


class PrologueArgs(Args):
    ids: Ptr
    ids_step: I64
    position_ids: Ptr
    position_ids_step: I64
    length: Ptr
    embedding: Ptr
    embedding_step: I64
    vocabulary: I64
    out: Ptr  # the embedding's rows, dense
    per_units: I64
    units: I32  # of one row
    row_threads: I32
    ids_bytes: I32
    position_ids_bytes: I32
    length_bytes: I32
    position: F32
    embedding_scale: F32


@dataclass(frozen=True)
class AttentionGeometry:
    dtype: str
    tile: HeadTile


@dataclass(frozen=True)
class SmallGeometry:
    dtype: str
    threads: int = SMALL_THREADS


def specs(arch: str) -> Iterator[KernelSpec]:
    if "persistent" not in ARCHS[arch].families:
        return
    tables = TableArgs.params("first") + TableArgs.params("second")
    for bf16 in (
        *(attention_spec(arch, tile) for tile in HEAD_TILES),
        small_spec(arch, "attention_merge", ResultArgs.params() + MergeArgs.params()),
        small_spec(arch, "prologue", PrologueArgs.params() + tables),
    ):
        yield bf16
        name, geometry = bf16.name.replace("bf16", "fp16"), replace(bf16.geometry, dtype="fp16")
        yield replace(bf16, name=name, geometry=geometry, bf16_twin=bf16)


def attention_spec(arch: str, tile: HeadTile) -> KernelSpec:
    """A block takes half an SM's registers, so it can start beside the kernel before it."""
    return KernelSpec(
        name=tile.kernel("bf16"),
        arch=arch,
        module="decoding.attention",
        geometry=AttentionGeometry("bf16", tile),
        params=ResultArgs.params() + AttentionArgs.params(),
        threads=32 * tile.warps,
        smem_bytes=max(tile.smem_bytes(tile.queries, x + 1) for x in range(MAX_TERMS)),
        blocks_per_sm=2,
        metadata={"sized_at_launch": True},
    )


def small_spec(arch: str, kind: str, params: Params) -> KernelSpec:
    geometry = SmallGeometry("bf16")
    return KernelSpec(f"{kind}_bf16", arch, f"decoding.{kind}", geometry, params, geometry.threads)
