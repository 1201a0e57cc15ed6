"""A decoder layer that is called with one new token a sequence, as one native call."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ...nn.blocks.passes import only_sets_default_device
from ...nn.children import has_global_hooks, is_plain
from ...nn.decoding.layer import LAYER
from ...nn.decoding.operator import can_trace, traced_layer
from ...nn.decoding.spec import LayerOptions
from ...ops.decoding.attention import mask_arguments, takes_mask
from ...ops.invariance import is_invariant
from ...ops.routing import direct, needs_gradient
from ...runtime.launch import Arguments
from .. import cards
from ..decoder.observers import needs_separate_ops
from ..forwards import needs_pytorchs_ops
from . import caches
from .probes import updates_as_known
from .reading import FLASH, INNER_OUTPUTS, Reading, read, remembered

if TYPE_CHECKING:
    from ..decoder.layer import DecoderLayer

MAX_SEQUENCES = 64
"""Inside `batch_invariant()` there is no limit, as the batch would then decide the bits."""
KNOWN_KEYWORDS = frozenset(
    (
        *("attention_mask", "position_embeddings", "position_ids", "use_cache"),
        *("cache_position", "output_hidden_states", *INNER_OUTPUTS),
    )
)
"""With the cache's. Any other may be meant for the attention function."""


def may_decode(x: Tensor) -> bool:
    """x has a row for each sequence."""
    return (
        (x.is_cuda or x.is_cpu)
        and x.shape[0] > 0
        and (is_invariant() or x.shape[0] <= MAX_SEQUENCES)
        and cards.fuses_layers(x)
        and not (has_global_hooks() or needs_separate_ops() or needs_pytorchs_ops())
    )


def are_usual(kwargs: Mapping[str, Any], cache_keyword: str, asked: tuple[str, ...]) -> bool:
    """No keyword is unknown, and nothing from inside a layer is asked for."""
    return all([name in KNOWN_KEYWORDS or name == cache_keyword for name in kwargs]) and not any(
        [kwargs.get(name, name in asked) for name in INNER_OUTPUTS]
    )


def decode_layer(
    ours: "DecoderLayer", layer: Any, h: Tensor, kwargs: dict[str, Any]
) -> Tensor | None:
    """None for a call that takes another path. Nothing has then changed."""
    cache, rotation = kwargs.get(ours.calls.cache), kwargs.get("position_embeddings")
    if cache is None or not may_decode(h) or not is_rotation(rotation, h):
        return None
    is_traced = is_dynamo_compiling()
    if not is_traced and only_sets_default_device():
        with torch._C.DisableTorchFunction():
            return decode_layer(ours, layer, h, kwargs)
    attention, mask = layer._modules["self_attn"], kwargs.get("attention_mask")
    if not (slots := slots_in(cache, [getattr(attention, "layer_idx", None)])):
        return None
    slot = slots[0]
    found = read(ours, layer, h) if is_traced else remembered(ours, layer, h)
    if (reading := found.value) is None:
        return None
    if not are_usual(kwargs, ours.calls.cache, reading.asked):
        return None
    if not is_whole_mask(mask, reading, slot, h):
        return None
    window = slot.window
    if reading.implementation in FLASH:  # its mask has only the padding
        window = narrower(window, reading.window)
    cos, sin = rotation  # type: ignore[misc]
    tensors = {"h": h.contiguous(), "cos": cos.contiguous(), "sin": sin.contiguous()}
    tensors.update(found.groups[0])
    options = LayerOptions(reading.spec, window)
    if is_traced:
        return trace(options, tensors, slot, mask)
    if not direct(mask, slot.layer.keys, slot.layer.values, *tensors.values()):
        return None
    if (
        call := LAYER.plan(with_slot(tensors | mask_arguments(mask, slot.first), slot), options)
    ) is None:
        return None
    keys, values = caches.take_slot(slot)
    return call.run(keys=keys, values=values)["out"]


def slots_in(cache: Any, indices: Iterable[int | None]) -> list[caches.Slot] | None:
    """None unless each of these layers of the cache is one that we know."""
    if not caches.is_known(cache):
        return None
    slots, checked = [], None
    for index in indices:
        if (layer := caches.layer_of(cache, index)) is None:
            return None
        if type(layer) is not checked and not updates_as_known(cache, layer):
            return None
        if (slot := caches.find_slot(layer)) is None:
            return None
        checked = type(layer)
        slots.append(slot)
    return slots


def with_slot(arguments: Arguments, slot: caches.Slot) -> Arguments:
    arguments["keys"], arguments["values"] = slot.keys, slot.values
    arguments["length"], arguments["position"] = slot.length, float(slot.position)
    return arguments


def trace(
    options: LayerOptions,
    tensors: dict[str, Tensor],
    slot: caches.Slot,
    mask: Tensor | None,
) -> Tensor | None:
    h, keys = tensors["h"], slot.keys
    if needs_gradient(*tensors.values()) or (keys.dtype, keys.device) != (h.dtype, h.device):
        return None
    if keys.shape[0] != h.shape[0] or not (keys.is_contiguous() and slot.values.is_contiguous()):
        return None
    if not can_trace(options, tensors, keys, cards.gpu_of(h)):
        return None
    length = slot.length
    if length is None:
        length = torch.full((), slot.position, dtype=torch.int64, device=h.device)
    return traced_layer(options, tensors, [*caches.take_slot(slot), length], mask)


def is_rotation(rotation: Any, h: Tensor) -> bool:
    if not isinstance(rotation, (tuple, list)) or len(rotation) != 2:
        return False
    return all([is_plain(x) and x.ndim == 3 and x.shape[1] == 1 for x in rotation]) and (
        rotation[0].shape[0] == 1 or rotation[0].shape[0] == h.shape[0]
    )


def is_whole_mask(mask: Any, reading: Reading, slot: caches.Slot, h: Tensor) -> bool:
    """Whether it has a column for each key that the attention function would be given.

    With no mask, that function would also attend to a static cache's empty slots.
    """
    if mask is None:
        return not caches.is_static(slot.layer)
    if not is_plain(mask) or not takes_mask(mask, h.shape[0]) or mask.shape[-1] != slot.returned:
        return False
    if reading.implementation in FLASH:
        return mask.ndim == 2
    is_boolean = mask.dtype == torch.bool and reading.implementation == "sdpa"
    return mask.ndim == 4 and (is_boolean or mask.dtype in (h.dtype, torch.float32))


def narrower(first: int | None, second: int | None) -> int | None:
    return min(first, second) if first and second else first or second
