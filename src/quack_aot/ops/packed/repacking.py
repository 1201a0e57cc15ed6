"""Between a checkpoint's tensors and a 4-bit weight's, on their own device. No value changes.

The tensors go by their names in the `Layout`.
"""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ...core.nibbles import group_size
from ...core.rounding import ceil_div
from ..gemm.nibble_definition import codes_of, packed_codes
from .layouts import INPUTS, OUTPUTS, Layout, Shape
from .rounding import BY_CHANNEL, ELEMENTS_AT_ONCE, LARGEST_CODE, MIDDLE

Tensors = Mapping[str, Tensor]
ONES = 0x11111111
"""In every nibble of a word."""


def check_tensors(
    layout: Layout,
    tensors: Tensors,
    labels: Mapping[str, Any],
    shape: Shape | None = None,
    group_sizes: tuple[int, ...] | None = None,
) -> None:
    """It reads no value. `shape` and `group_sizes` are what the weight is known to have."""
    data = tensors[layout.data]
    for name, x in tensors.items():
        if x.dtype not in (dtypes := layout.dtypes()[name]):
            allowed = " or ".join(map(str, dtypes))
            raise TypeError(f"{labels[name]} has dtype {x.dtype}; it must be {allowed}")
        if x.device != data.device:
            raise ValueError(f"{labels[name]} is on {x.device}, but its weight is on {data.device}")
    if data.ndim - layout.is_blocked not in (2, 3):
        raise ValueError(
            f"{labels[layout.data]} has shape {tuple(data.shape)}; it must have "
            f"{2 + layout.is_blocked} dimensions, and for experts one more"
        )
    shape = shape or layout.weight_shape(data)
    inputs, sizes = shape[INPUTS], group_sizes or layout.format.group_sizes
    layout.format.check_inputs(f"the weight of {labels[layout.data]}", inputs)
    choices = [layout.shapes(shape, 1 if x == BY_CHANNEL else ceil_div(inputs, x)) for x in sizes]
    for name in filter(tensors.__contains__, layout.names):
        found, known = tuple(tensors[name].shape), dict.fromkeys(str(x[name]) for x in choices)
        if not (choices := [x for x in choices if x[name] == found]):
            raise ValueError(
                f"{labels[name]} has shape {found}; for a 4-bit weight of shape {shape} it must be "
                + " or ".join(known)
            )


def group_count(layout: Layout, tensors: Tensors) -> int:
    return layout.turned(tensors[layout.scale]).shape[INPUTS]


def groups_in_order(inputs: int, count: int, device: torch.device) -> Tensor:
    size = group_size(inputs, count) or inputs
    return torch.arange(inputs, dtype=torch.int32, device=device) // size


def order_of(groups: Tensor, count: int, label: Any) -> Tensor | None:
    """The inputs, sorted by their group. None if they lie so already."""
    usual = groups_in_order(groups.shape[-1], count, groups.device)
    if (groups == usual).all():
        return None
    found = groups.sort(stable=True)
    if (found.values != usual).any():
        raise ValueError(
            f"{label} must put {(usual == 0).sum()} inputs in each of the groups 0 to {count - 1}, "
            "or what is left of them in the last"
        )
    return found.indices.int()


def zero_points(layout: Layout, words: Tensor, outputs: int) -> Tensor:
    """(..., outputs, groups), as numbers."""
    words, offset = layout.turned(words), layout.zero_offset
    if layout.borrows:
        words, offset = words + ONES, 0
    return layout.codes(words, OUTPUTS)[..., :outputs, :] + offset


def scale_dtype(stored: torch.dtype) -> torch.dtype:
    """The kernels read none in fp32."""
    return torch.float16 if stored == torch.float32 else stored


def pieces(shape: Shape, step: int) -> Iterator[tuple[tuple[int, ...], slice]]:
    """The expert, if any, and the rows of each. It has a multiple of `step` rows, or the last."""
    count = max(1, ELEMENTS_AT_ONCE // shape[INPUTS] // step) * step
    for expert in product(*map(range, shape[:OUTPUTS])):
        for start in range(0, shape[OUTPUTS], count):
            yield expert, slice(start, start + count)


def repack_data(layout: Layout, stored: Tensor, order: Tensor | None, out: Tensor) -> None:
    words, step = layout.words_of(stored), layout.per_word if layout.along == OUTPUTS else 1
    for expert, rows in pieces(layout.weight_shape(stored), step):
        codes = layout.codes(words[expert][rows.start // step : rows.stop // step], layout.along)
        codes = codes if order is None else codes.index_select(INPUTS, order[expert])
        own = out[expert][rows]
        own.copy_(packed_codes(codes[: len(own)]).view(out.dtype))


def repack_scale(layout: Layout, tensors: Tensors, out: Tensor) -> None:
    """`out` has room for zero points if they are wanted."""
    scale = layout.turned(tensors[layout.scale])
    if out.ndim > scale.ndim:
        out[..., 1] = zero_points(layout, tensors[str(layout.zeros)], scale.shape[OUTPUTS])
        out = out[..., 0]
    out.copy_(scale)


def repacked(layout: Layout, tensors: Tensors) -> dict[str, Any]:
    """The fields of a `PackedWeight`. Zero points that are all 8 are left out, which is quicker."""
    check_tensors(layout, tensors, {name: name for name in tensors})
    stored, count = tensors[layout.data], group_count(layout, tensors)
    *rows, inputs = layout.weight_shape(stored)
    order, scale_shape = None, [*rows, count]
    if layout.groups and layout.groups in tensors:
        order = order_of(tensors[layout.groups], count, layout.groups)
    if layout.zeros and layout.zeros in tensors:
        zeros = zero_points(layout, tensors[layout.zeros], rows[-1])
        scale_shape += [2] * bool((zeros != MIDDLE).any())
    data = stored.new_empty((*rows, inputs // 2), dtype=layout.format.dtype)
    scale = stored.new_empty(scale_shape, dtype=scale_dtype(tensors[layout.scale].dtype))
    repack_data(layout, stored, order, data)
    repack_scale(layout, tensors, scale)
    return {"data": data, "scale": scale, "order": order}


def published(layout: Layout, data: Tensor, scale: Tensor, order: Tensor | None) -> Tensors:
    """The inverse of `repacked`, for a weight that the layout holds. Its results are on the CPU."""
    shape, has_zeros = (*data.shape[:INPUTS], 2 * data.shape[INPUTS]), scale.ndim > data.ndim
    zeros = scale[..., 1] if has_zeros else torch.full_like(scale, MIDDLE)
    scale, count = scale[..., 0] if has_zeros else scale, zeros.shape[INPUTS]
    stored = torch.empty(layout.shapes(shape, count)[layout.data], dtype=layout.word, device="cpu")
    words, step = layout.words_of(stored), layout.per_word if layout.along == OUTPUTS else 1
    places = None if order is None else order.argsort()
    for expert, rows in pieces(shape, step):
        codes = codes_of(data[expert][rows])
        codes = codes if places is None else codes.index_select(INPUTS, places[expert])
        words[expert][rows.start // step : rows.stop // step] = layout.words(codes, layout.along)
    tensors = {layout.data: stored, layout.scale: layout.turned(scale)}
    if layout.zeros and (has_zeros or layout.stores_defaults):
        tensors[layout.zeros] = stored_zero_points(layout, zeros)
    if layout.groups and (places is not None or layout.stores_defaults):
        groups = groups_in_order(shape[INPUTS], count, data.device)
        tensors[layout.groups] = groups if places is None else groups[places]
    if layout.sizes:
        tensors[layout.sizes] = torch.tensor(shape)
    return {name: x.to("cpu", copy=x is not stored).contiguous() for name, x in tensors.items()}


def stored_zero_points(layout: Layout, zeros: Tensor) -> Tensor:
    codes = zeros if layout.borrows else zeros - layout.zero_offset
    if ((codes < 0) | (codes > LARGEST_CODE)).any():
        raise ValueError(f"a zero point is beyond what {layout.zeros} can hold")
    words = layout.turned(layout.words(codes.to(torch.uint8), OUTPUTS))
    return words - ONES if layout.borrows else words
