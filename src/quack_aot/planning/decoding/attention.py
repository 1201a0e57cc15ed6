"""The launches of attention on one new token a sequence. Tensors go by the op's names."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...core.attention import (
    FAR,
    HEAD_TILES,
    MAX_HOST_INTEGER,
    MAX_TERMS,
    TERM_UNIT,
    TILE_KEYS,
    AttentionOptions,
    HeadTile,
)
from ...core.gpu import Gpu
from ...core.rounding import ceil_div
from ...core.rows import UNIT
from ...dispatch.dispatcher import Dispatcher
from ...packs.pack import Kernel
from ..heads.layout import MAX_INDEX, WARP, HeadPlan, divisor_values, has_vectors
from ..launch import SCRATCH, Launch, float_bits
from ..tensors import Layout, type_name

VECTOR_TENSORS = ("qkv", "keys", "values", "cos", "sin", "q_weight", "k_weight", "out")
INVARIANT_CLUSTER = 4
"""The blocks that share a head's keys inside `batch_invariant()`."""
BLOCKS_PER_SM = 1.5
"""Enough to keep the memory busy. More measured slower, and leave the next kernel no room."""
LEAST_CLUSTER = 4
"""Where there is room. Even a few keys gain, as warps with no tile take the new token meanwhile."""
MANY_KEYS = 2048
"""From here on, a finer split gains more than its further blocks or its second launch cost."""
CACHE_PREFETCH_BYTES = 4 << 20
"""The most of the keys and values that is drawn into the L2 before the previous kernel ends."""

Layouts = Mapping[str, Layout]
Values = dict[str, Any]


def obstacle(dispatcher: Dispatcher, layouts: Layouts, half_tables: bool) -> str | None:
    """Why the kernels cannot take a valid call, if they cannot."""
    _, _, capacity, head_dim = layouts["keys"].shape
    if HEAD_TILES[0].kernel("bf16") not in dispatcher.pack.kernels:
        return f"{dispatcher.gpu.name} has no kernel for attention"
    if found := head_obstacle(head_dim, pairs_of(layouts, half_tables)):
        return found
    if capacity > MAX_HOST_INTEGER or math.prod(layouts["qkv"].shape) > MAX_INDEX:
        return f"a cache of {tuple(layouts['keys'].shape)} is too large for one call"
    for name, x in layouts.items():
        if name in VECTOR_TENSORS and not has_vectors(x):
            return f"{name} must have contiguous rows that start at multiples of 16 bytes"
        if name in ("keys", "values") and capacity > 1 and x.strides[2] != head_dim:
            return f"a head's {name} must be contiguous, but have strides {x.strides[2:]}"
        if name == "out" and not x.is_dense:
            return f"out must be contiguous, but has strides {x.strides}"
    return None


def head_obstacle(head_dim: int, pairs: int) -> str | None:
    if head_dim > (most := HEAD_TILES[-1].head_dim) or head_dim % UNIT:
        return f"a head's size must be a multiple of {UNIT} up to {most}, got {head_dim}"
    if pairs % UNIT:
        return f"the number of rotated pairs must be a multiple of {UNIT}, got {pairs}"
    return None


def pairs_of(layouts: Layouts, half_tables: bool) -> int:
    return layouts["cos"].shape[1] // (2 - half_tables) if "cos" in layouts else 0


class AttentionCall(NamedTuple):
    dispatcher: Dispatcher
    layouts: Layouts
    slots: Mapping[str, int]
    options: AttentionOptions

    def tensor_values(self, name: str, *dimensions: str) -> Values:
        """Its address, the size of its elements, and the strides of its first dimensions."""
        x = self.layouts.get(name)
        values = {name: self.slots.get(name, 0), f"{name}_bytes": x.dtype.itemsize if x else 0}
        for i, dimension in enumerate(dimensions):
            stride = x.strides[i] * x.dtype.itemsize * (x.shape[i] > 1) if x else 0
            values[f"{name}_{dimension}"] = stride
        return values

    def input_values(self) -> Values:
        options, mask = self.options, self.layouts.get("mask")
        pairs, softcap = pairs_of(self.layouts, options.half_tables), options.softcap
        values = dict(self.slots)
        for name in "keys", "values":
            values |= self.tensor_values(name, "batch", "head")
        for name in "qkv", "cos", "sin":
            values |= self.tensor_values(name, "batch")
        for name in "q_weight", "k_weight", "length", "mask":
            values |= self.tensor_values(name)
        return values | {
            **self.tensor_values("sinks", "head"),
            "mask_adds": mask is not None and mask.dtype.is_floating_point,
            "pairs": pairs,
            "second_column": 0 if options.half_tables else pairs,
            "norm_over_heads": options.norm_over_heads and "q_weight" in self.layouts,
            "window": min(options.window or math.inf, FAR + 1),
            "scale": float_bits(options.scale),
            "softcap": float_bits(softcap or 0),
            "per_softcap": float_bits(1 / softcap if softcap else 0),
            "eps": float_bits(options.eps),
            "weight_offset": float_bits(options.weight_offset),
            "clip": float_bits(options.clip or math.inf),
        }

    def prefetched_keys(self, keys: int) -> int:
        """A cache whose length is on the device is prefetched whole or not at all."""
        batch, kv_heads, capacity, head_dim = self.layouts["keys"].shape
        fitting = CACHE_PREFETCH_BYTES // (4 * batch * kv_heads * head_dim)
        if "length" in self.layouts:
            return capacity if capacity <= fitting else 0
        return min(keys, fitting)


def tile_for(head_dim: int, group: int) -> HeadTile:
    """The smallest that holds all query heads of a KV head, or else the most of them."""
    width = min(x.head_dim for x in HEAD_TILES if x.head_dim >= head_dim)
    tiles = [x for x in HEAD_TILES if x.head_dim == width]
    return next((x for x in tiles if x.queries >= group), tiles[-1])


class KeySplit(NamedTuple):
    """A head's keys go to `parts` clusters of `cluster` blocks. A second launch sums the parts."""

    cluster: int
    parts: int = 1


def key_split(gpu: Gpu, kernel: Kernel, jobs: int, keys: int, invariant: bool) -> KeySplit:
    """A job is one sequence's KV head, and has at most `keys` keys."""
    sizes = [x for x in gpu.cluster_sizes if x <= MAX_TERMS]
    if invariant:
        return KeySplit(max(x for x in sizes if x <= INVARIANT_CLUSTER))
    blocks = int(BLOCKS_PER_SM * gpu.sms) // jobs
    if jobs > kernel.blocks_per_sm * gpu.sms and keys >= MANY_KEYS:
        blocks = 2  # smaller blocks even out the last wave
    useful = max(LEAST_CLUSTER, ceil_div(keys, TILE_KEYS * kernel.threads // WARP))
    fitting = (x for x in sizes if x <= 2 or jobs <= gpu.resident(kernel.blocks_per_sm, x))
    cluster = max((x for x in fitting if x <= min(blocks, useful)), default=1)
    if keys < MANY_KEYS or 2 * jobs * cluster > gpu.sms:
        return KeySplit(cluster)
    return KeySplit(cluster, min(blocks // cluster, MAX_TERMS))


def plan(call: AttentionCall, invariant: bool) -> HeadPlan:
    qkv, (batch, kv_heads, capacity, head_dim) = call.layouts["qkv"], call.layouts["keys"].shape
    if batch == 0:
        return HeadPlan([])
    heads, dtype = qkv.shape[1] // head_dim - 2 * kv_heads, type_name(qkv.dtype)
    tile, kernels = tile_for(head_dim, group := heads // kv_heads), call.dispatcher.pack.kernels
    kernel, subgroups = kernels[tile.kernel(dtype)], ceil_div(group, tile.queries)
    jobs, queries = batch * kv_heads * subgroups, ceil_div(group, subgroups)
    keys = min(capacity, call.options.window or capacity)
    split = key_split(call.dispatcher.gpu, kernel, jobs, keys, invariant)
    over_heads = call.options.norm_over_heads
    values = call.input_values() | {
        **divisor_values("kv_heads", kv_heads),
        **divisor_values("subgroups", subgroups),
        **divisor_values("cluster", split.cluster),
        **divisor_values("parts", split.parts),
        **divisor_values("units", head_dim // TERM_UNIT),
        "partials": SCRATCH if split.parts > 1 else 0,
        "rows": batch * heads,
        "heads": heads,
        "group": group,
        "queries": queries,
        "head_dim": head_dim,
        "capacity": capacity,
        "q_mean": float_bits(1 / (head_dim * (heads if over_heads else 1))),
        "k_mean": float_bits(1 / (head_dim * (kv_heads if over_heads else 1))),
        "prefetch_steps": call.prefetched_keys(keys),
    }
    blocks, smem_bytes = jobs * split.parts * split.cluster, tile.smem_bytes(queries, split.cluster)
    launches = [Launch(kernel.name, blocks, split.cluster, values, smem_bytes)]
    if split.parts == 1:
        return HeadPlan(launches)
    merge = kernels[f"attention_merge_{dtype}"]
    blocks = ceil_div(batch * heads * head_dim // TERM_UNIT, merge.threads)
    launches.append(Launch(merge.name, blocks, 1, values))
    return HeadPlan(launches, batch * heads * split.parts * (4 * head_dim + 16))
