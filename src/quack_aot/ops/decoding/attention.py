"""Attention of one new token a sequence, as a chain's step, with all that comes just before it.

    q, k, v = the heads of `qkv`, normed, clipped and rotated        slot = length + position
    keys[:, :, slot], values[:, :, slot] = k, v
    out = softmax(softcap(scale * q @ keys.T) + mask, beside the sinks) @ values

A token sees the slots before its own that the window and the mask leave, and itself. What the
other slots hold does not matter. If it sees nothing, the result is zeros. A slot outside the cache
is not written, and the token then sees what the cache has, and itself.

| Tensor | Shape | |
|---|---|---|
| `qkv` | (B, (heads + 2 * kv_heads) * D) | |
| `keys`, `values` | (B, kv_heads, capacity, D) | |
| `cos`, `sin` | (B or 1, width) | Optional, as are all below |
| `q_weight`, `k_weight` | (D,) | |
| `sinks` | (heads,) | |
| `length` | One integer | It is only read |
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...core.attention import MAX_HOST_INTEGER, AttentionOptions
from ...planning.decoding import attention as planner
from ...planning.launch import slots_for
from ...planning.tensors import Layout
from ...runtime.chain import Steps
from ...runtime.launch import Arguments, Prepared, allocators, device_at
from ..arguments import DTYPE_NAMES
from .attention_definition import define

TENSORS = ("qkv", "keys", "values", "cos", "sin", "q_weight", "k_weight", "sinks", "length", "mask")
MASK_SCALARS = ("mask_start", "mask_columns", "mask_pitch")
SCALARS = ("position", *MASK_SCALARS)
"""Whole numbers, given as floats so that no plan depends on them. Each is 0 unless given."""


def attend(steps: Steps, tensors: Mapping[str, Any], options: AttentionOptions) -> Tensor:
    """The result is (B, heads * D). `tensors` may also hold `position`, and `mask_arguments`."""
    arguments = {name: tensors[name] for name in TENSORS if tensors.get(name) is not None}
    arguments |= {name: tensors.get(name, 0.0) for name in SCALARS}
    return steps.run(ATTENTION, arguments, options)["out"]


def can_attend(steps: Steps, tensors: Mapping[str, Any], options: AttentionOptions) -> bool:
    """Whether `attend` should serve a call. It asks only the tensors' layouts."""
    layouts = {x: steps.layout(tensors[x]) for x in TENSORS if tensors.get(x) is not None}
    if fault_of(layouts, options):
        return False
    device = device_at(steps.place, "qkv")
    return device is None or not planner.obstacle(device.dispatcher, layouts, options.half_tables)


def takes_mask(mask: Tensor | None, batch: int) -> bool:
    """A padding mask of (B or 1, S), or one of (B or 1, 1, 1, S) that is boolean or additive."""
    return mask is None or (
        mask.dim() in (2, 4)
        and mask.shape[0] in (1, batch)
        and math.prod(mask.shape[1:-1]) == 1
        and 0 < mask.shape[-1] <= MAX_HOST_INTEGER
    )


def mask_arguments(mask: Tensor | None, start: int = 0) -> Arguments:
    """A mask as its first element and `MASK_SCALARS`, so that no plan depends on its length.

    Its first column is for slot `start`. A slot that it has no column for is hidden.
    """
    if mask is None:
        return dict.fromkeys(MASK_SCALARS, 0.0)
    if not takes_mask(mask, len(mask)):
        raise ValueError(f"the mask must be (B, S) or (B, 1, 1, S), got {tuple(mask.shape)}")
    if mask.dim() == 2 and mask.is_floating_point():
        mask = mask != 0
    if mask.stride(-1) != 1 or mask.stride(0) > MAX_HOST_INTEGER:
        mask = mask.clone(memory_format=torch.contiguous_format)
    return {
        "mask": mask.as_strided((), ()),
        "mask_start": float(start),
        "mask_columns": float(mask.shape[-1]),
        "mask_pitch": float(mask.stride(0) * (len(mask) > 1)),
    }


def fault_of(layouts: Mapping[str, Layout], options: AttentionOptions) -> str | None:
    """What is wrong with a call, on any device."""
    qkv, keys = layouts["qkv"], layouts["keys"]
    if len(qkv.shape) != 2 or len(keys.shape) != 4 or not keys.shape[1] * keys.shape[3]:
        wanted = "qkv must be (B, width), and keys (B, kv_heads, capacity, D)"
        return f"{wanted}, got {tuple(qkv.shape)} and {tuple(keys.shape)}"
    (batch, width), (_, kv_heads, capacity, head_dim) = qkv.shape, keys.shape
    heads = width // head_dim - 2 * kv_heads
    if width % (kv_heads * head_dim) or heads <= 0:
        return f"qkv's {width} columns are not q, k and v for {kv_heads} KV heads of {head_dim}"
    if qkv.dtype not in DTYPE_NAMES:
        return f"qkv must be bfloat16 or float16, got {qkv.dtype}"
    for pair in ("cos", "sin"), ("q_weight", "k_weight"):
        if len({x in layouts and layouts[x].dtype for x in pair}) > 1:
            return f"{' and '.join(pair)} must come together, and in one dtype"
    if any(x is not None and not x > 0 for x in (options.window, options.softcap, options.clip)):
        return f"window, softcap and clip must each be positive or None, got {options}"

    cache, over_heads = (batch, kv_heads, capacity, head_dim), options.norm_over_heads
    shapes = {"keys": cache, "values": cache, "sinks": (heads,), "mask": ()}
    shapes["out"] = batch, heads * head_dim
    shapes["q_weight"] = (head_dim * (heads if over_heads else 1),)
    shapes["k_weight"] = (head_dim * (kv_heads if over_heads else 1),)
    if cos := layouts.get("cos"):
        turned = cos.shape[-1] * (1 + options.half_tables) if len(cos.shape) == 2 else 0
        if not 0 < turned <= head_dim or turned % 2 or cos.shape[0] not in (1, batch):
            wanted = (
                f"a row for each of {batch} sequences or for all, that fits heads of {head_dim}"
            )
            return f"cos must have {wanted}, got {tuple(cos.shape)}"
        shapes["sin"] = tuple(cos.shape)
    for name, x in layouts.items():
        if x.device != qkv.device:
            return f"{name} is on {x.device}, but qkv is on {qkv.device}"
        if tuple(x.shape) != shapes.get(name, tuple(x.shape)):
            return f"{name} must have shape {shapes[name]}, got {tuple(x.shape)}"
        if name in (*TENSORS, "out") and not has_right_type(name, x, qkv.dtype):
            return f"{name} cannot be {x.dtype} of shape {tuple(x.shape)} when qkv is {qkv.dtype}"
    return None


def has_right_type(name: str, x: Layout, dtype: torch.dtype) -> bool:
    if name == "length":
        return x.dtype in (torch.int32, torch.int64) and math.prod(x.shape) == 1
    if name == "mask" and not x.dtype.is_floating_point:
        return not x.dtype.is_complex
    return x.dtype == dtype or (x.dtype == torch.float32 and name not in ("keys", "values", "out"))


class Attention:
    """It allocates `out`, unless that is an argument."""

    scalars: tuple[str, ...] = SCALARS

    def prepare(
        self, layouts: dict[str, Layout], options: AttentionOptions, invariant: bool
    ) -> Prepared:
        if fault := fault_of(layouts, options):
            raise ValueError(fault)
        qkv, (batch, kv_heads, _, head_dim) = layouts["qkv"], layouts["keys"].shape
        shape = batch, qkv.shape[1] - 2 * kv_heads * head_dim
        results = {} if "out" in layouts else {"out": Layout.dense(shape, qkv.dtype, qkv.device)}
        prepared = Prepared(allocators=allocators(results))
        if (device := device_at(qkv.device, "qkv")) is None:
            prepared.definition = functools.partial(define, options)
            return prepared
        if obstacle := planner.obstacle(device.dispatcher, layouts, options.half_tables):
            raise ValueError(obstacle)
        slots = slots_for((*layouts, *SCALARS, *results))
        call = planner.AttentionCall(device.dispatcher, layouts, slots, options)
        plan = planner.plan(call, invariant)
        prepared.bind(device, plan.launches, plan.scratch_bytes, slots)
        return prepared


ATTENTION = Attention()
