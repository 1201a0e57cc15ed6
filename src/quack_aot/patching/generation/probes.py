"""Establishing what a cache and an attention function do, on tiny tensors.

The layer's twin has shown that they are all that lies between its projections.
"""

import functools
import sys
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ...core.attention import AttentionOptions
from ...ops.decoding.attention import mask_arguments
from ...ops.decoding.attention_definition import define
from ...ops.routing import constant
from ..probing import apart_from_caller, is_same
from . import caches

BATCH, HEADS, KV_HEADS, HEAD_DIM = 2, 4, 2, 16
PROMPT, WINDOW, CAPACITY = 2, 4, 7
SCALE, SOFTCAP = 0.3, 0.5
APPLIES_SOFTCAP, IGNORES_SOFTCAP, UNKNOWN = "applies softcap", "ignores softcap", "unknown"


def updates_as_known(cache: Any, layer: Any) -> bool:
    return is_known_update(type(layer).__name__, type(cache).update, type(layer).update)


@constant
def is_known_update(kind: str, *updates: Any) -> bool:
    return probed_cache(kind, updates)


@functools.cache
def probed_cache(kind: str, updates: tuple[Any, ...]) -> bool:
    """`updates` only keeps the answers apart. Two layers are filled, one by us."""
    home = sys.modules[caches.HOME]
    if not all(getattr(x, "__module__", None) == caches.HOME for x in updates):
        return False
    try:
        with apart_from_caller(), torch.no_grad():
            sizes = {"sliding_window": WINDOW, "max_cache_len": CAPACITY}
            ours, theirs = (getattr(home, kind)(**sizes) for _ in range(2))
            states = torch.randn(2, BATCH, KV_HEADS, CAPACITY, HEAD_DIM)
            prompt, *tokens = states.split([PROMPT] + [1] * (CAPACITY - PROMPT), 3)
            for layer in ours, theirs:
                layer.update(*prompt)
            return all(appends_alike(ours, home.Cache(layers=[theirs]), x) for x in tokens)
    except Exception:  # another library's code ran, on sizes that it may not expect
        return False


def appends_alike(layer: Any, cache: Any, states: Tensor) -> bool:
    if (slot := caches.find_slot(layer)) is None:
        return False
    buffers = torch.stack(
        tuple(map(functools.partial(written, slot), caches.take_slot(slot), states))
    )
    if slot.length is not None:
        slot.length.add_(1)
    if cache.get_mask_sizes(1, 0) != (slot.returned, slot.first - slot.origin):
        return False
    returned, theirs = torch.stack(cache.update(*states, 0)), vars(cache.layers[0])
    return returned.equal(buffers.narrow(3, slot.first, slot.returned)) and all(
        x.equal(theirs[name]) if isinstance(x, Tensor) else x == theirs[name]
        for name, x in (dict.fromkeys(theirs) | vars(layer)).items()
    )


def written(slot: caches.Slot, buffer: Tensor, state: Tensor) -> Tensor:
    buffer[:, :, slot.position if slot.length is None else int(slot.length)] = state[:, :, 0]
    return buffer


@constant
def meaning_of(function: Any, has_softcap: bool, has_sinks: bool) -> str:
    return probed_attention(function, has_softcap, has_sinks)


@functools.cache
def probed_attention(function: Any, has_softcap: bool, has_sinks: bool) -> str:
    """It must go by its mask alone, whatever window it is told of."""
    if not getattr(function, "__module__", "").startswith("transformers."):
        return UNKNOWN
    with apart_from_caller(), torch.no_grad():
        q = torch.randn(BATCH, HEADS, 1, HEAD_DIM).float()
        keys, values = torch.randn(2, BATCH, KV_HEADS, CAPACITY, HEAD_DIM).float()
        mask = torch.randn(BATCH, 1, 1, CAPACITY, dtype=torch.float32)
        sinks = 2 + torch.randn(HEADS, dtype=torch.float32) if has_sinks else None
        groups = {"num_key_value_groups": HEADS // KV_HEADS, "head_dim": HEAD_DIM}
        module = SimpleNamespace(**groups, training=False, is_causal=True, sinks=sinks)
        options: dict[str, Any] = {"dropout": 0.0, "scaling": SCALE, "sliding_window": WINDOW}
        options |= {"softcap": SOFTCAP} if has_softcap else {}
        options |= {"s_aux": sinks} if has_sinks else {}
        try:
            theirs = function(module, q, keys, values, mask, **options)[0]
        except Exception:  # it has no softcap or no sinks, or needs more of the module
            return UNKNOWN
        qkv = torch.cat((q, keys[:, :, -1:], values[:, :, -1:]), 1).flatten(1)
        ours = torch.empty(BATCH, HEADS * HEAD_DIM, dtype=torch.float32)
        given = {"qkv": qkv, "keys": keys, "values": values, "out": ours, **mask_arguments(mask)}
        given |= {"position": CAPACITY - 1.0} | ({"sinks": sinks} if has_sinks else {})
        for meaning, softcap in (IGNORES_SOFTCAP, None), (APPLIES_SOFTCAP, SOFTCAP):
            define(AttentionOptions(SCALE, softcap=softcap), given)
            if is_same(ours, theirs.flatten(1)):
                return meaning
    return UNKNOWN
