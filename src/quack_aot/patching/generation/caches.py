"""Where a step writes its key and value in each kind of cache layer of `transformers`.

`find_slot` changes nothing. `take_slot` then leaves the layer as its own `update` would, but for
the new key and value, which the attention kernel writes.

A dynamic layer is given views of buffers that have room to spare. A step appends in place only if
the layer still holds the very views that the last step gave it, and each pair of views is extended
only once. So nothing that anyone holds is overwritten. Any other layer first moves to new buffers.
"""

import functools
import math
import weakref
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ...core.attention import MAX_HOST_INTEGER
from ...nn.children import is_plain
from ...ops.routing import needs_gradient

HOME = "transformers.cache_utils"
CACHES = "DynamicCache", "StaticCache", "Cache"
DYNAMIC = "DynamicLayer", "DynamicSlidingWindowLayer"
STATIC = "StaticLayer", "StaticSlidingWindowLayer"
CAPACITY_STEP, LEAST_SPARE = 256, 32


class Unallocated(NamedTuple):
    """Stands for a new buffer while a call is planned, so that layers move one at a time."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def data_ptr(self) -> int:
        return 0

    def stride(self) -> tuple[int, ...]:
        return tuple(math.prod(self.shape[i + 1 :]) for i in range(len(self.shape)))


class Slot(NamedTuple):
    """A slot is an index along the third dimension of the buffers."""

    layer: Any
    keys: Any
    values: Any
    length: Tensor | None
    position: int
    """The new token's slot is `length`, if there is one, and otherwise this."""
    window: int | None
    first: int
    returned: int
    """The layer's own `update` would return so many slots, from `first`."""
    origin: int
    """The slot of the sequence's first token. It is negative once tokens have been dropped."""


class Room(NamedTuple):
    """The buffers behind a dynamic layer's views."""

    keys: Tensor
    values: Tensor
    end: int
    capacity: int
    views: tuple[Any, ...]
    """What `fingerprint` gave for them."""
    watcher: "weakref.ref[Tensor]"
    """It removes this record when the view of the keys dies."""


rooms: dict[int, Room] = {}
"""By the id of each view of the keys that has not been extended yet."""


def is_known(cache: Any) -> bool:
    return is_of(cache, CACHES) and not cache.offloading


def layer_of(cache: Any, index: int | None) -> Any:
    """None unless it is of a known class, and holds plain tensors."""
    if index is None or not 0 <= index < len(cache.layers):
        return None
    layer = cache.layers[index]
    if not is_of(layer, STATIC if is_dynamo_compiling() else DYNAMIC + STATIC):
        return None
    keys, values = layer.keys, layer.values
    if not (layer.is_initialized and is_plain(keys) and is_plain(values) and keys.ndim == 4):
        return None
    return layer if keys.shape == values.shape and keys.dtype == values.dtype else None


def is_of(x: Any, names: tuple[str, ...]) -> bool:
    kind = type(x)
    return kind.__name__ in names and kind.__module__ == HOME and "update" not in x.__dict__


def is_static(layer: Any) -> bool:
    return type(layer).__name__ in STATIC


def find_slot(layer: Any) -> Slot | None:
    if needs_gradient(layer.keys, layer.values):
        return None
    return static_slot(layer) if is_static(layer) else dynamic_slot(layer)


def take_slot(slot: Slot) -> tuple[Tensor, Tensor]:
    """The buffers of the keys and the values. The caller must add 1 to the slot's `length`."""
    if not is_static(layer := slot.layer):
        return append(layer, slot)
    if layer.is_sliding:
        layer.cumulative_length_int += 1
        for x in (slot.keys, slot.values) if slot.length is None else ():
            x.copy_(x.roll(-1, 2))
    return slot.keys, slot.values


def static_slot(layer: Any) -> Slot | None:
    """A sliding layer that is full moves all its keys down by one."""
    keys, values, length = layer.keys, layer.values, layer.cumulative_length
    capacity = keys.shape[2]
    if keys.requires_grad or values.requires_grad or not is_plain(length):
        return None
    if layer.is_sliding and (seen := layer.cumulative_length_int) >= capacity:
        return Slot(layer, keys, values, None, capacity - 1, None, 0, capacity, capacity - 1 - seen)
    return Slot(layer, keys, values, length, 0, None, 0, capacity, 0)


def dynamic_slot(layer: Any) -> Slot | None:
    keys, window = layer.keys, layer.sliding_window if layer.is_sliding else None
    batch, heads, held, head_dim = keys.shape
    room = rooms.get(id(keys))
    if room and room.end < room.capacity and room.views == fingerprint(keys, layer.values):
        buffers: Any = room
        position = room.end
    elif (window is None or window > 1) and capacity_for(held) <= MAX_HOST_INTEGER:
        shape, position = (batch, heads, capacity_for(held), head_dim), held
        buffers = SimpleNamespace(
            keys=Unallocated(shape, keys.dtype, keys.device),
            values=Unallocated(shape, keys.dtype, layer.values.device),
        )
    else:
        return None
    seen, visible = held, held
    if window is not None:
        seen, visible = layer.cumulative_length, min(held, window - 1)
        if visible != min(seen, window - 1):  # its keys were changed by hand
            return None
    first = position - visible
    return Slot(
        layer,
        buffers.keys,
        buffers.values,
        None,
        position,
        window,
        first,
        visible + 1,
        position - seen,
    )


def capacity_for(held: int) -> int:
    """It takes few values, so that plans last, and adds an eighth at most to a long cache."""
    step = max(CAPACITY_STEP, 1 << held.bit_length() >> 4)
    return (held + LEAST_SPARE + step) // step * step


def fingerprint(keys: Tensor, values: Tensor) -> tuple[Any, ...]:
    """A tensor that was made in inference mode cannot be written outside it."""
    return keys.data_ptr(), keys.shape, id(values), values.data_ptr(), inferring()


inferring = torch.is_inference_mode_enabled


def append(layer: Any, slot: Slot) -> tuple[Tensor, Tensor]:
    keys, values, end = slot.keys, slot.values, slot.position + 1
    held, room = layer.keys.shape[2], rooms.pop(id(layer.keys), None)
    if room is None or room.keys is not keys:  # another thread may have taken the room meanwhile
        keys, values = (moved(x, slot) for x in (layer.keys, layer.values))
    held += 1
    if layer.is_sliding:
        layer.cumulative_length += 1
        held = held if layer.record_past else min(held, layer.sliding_window - 1)
    batch, heads, capacity, head_dim = keys.shape
    geometry = (batch, heads, held, head_dim), keys.stride(), (end - held) * head_dim
    layer.keys = view = keys.as_strided(*geometry)
    layer.values = values.as_strided(*geometry)
    watcher = weakref.ref(view, functools.partial(rooms.pop, id(view)))
    rooms[id(view)] = Room(keys, values, end, capacity, fingerprint(view, layer.values), watcher)
    return keys, values


def moved(x: Tensor, slot: Slot) -> Tensor:
    """A pickled view holds its whole buffer, so the spare room must not keep older data."""
    buffer = x.new_zeros(slot.keys.shape)
    buffer[:, :, slot.position - x.shape[2] : slot.position] = x
    return buffer
