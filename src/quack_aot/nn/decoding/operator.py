"""A decoder layer's step on a static cache as one operator, for `torch.compile`."""

import functools
import json
from typing import Any

import torch
from torch import Tensor

from ...ops.decoding.attention import mask_arguments
from ...ops.memory import materialised
from ...ops.registration import Operator
from ...ops.routing import constant
from ...planning.tensors import Layout
from ...runtime.launch import place_of
from .calls import REFUSED
from .layer import LAYER
from .spec import LayerOptions

TRIAL_BATCH, TRIAL_CAPACITY = 1, 256

options_from_text = functools.lru_cache(maxsize=1024)(LayerOptions.from_text)


def traced_layer(
    options: LayerOptions, tensors: dict[str, Tensor], cache: list[Tensor], mask: Tensor | None
) -> Tensor:
    """`cache` holds the keys, the values and their length, which all change.

    PyTorch advances the length. If the operator did, Inductor would compute the later layers' cos,
    sin and mask again from the new length.
    """
    names, text = " ".join(list(tensors)), text_of(options._replace(advances=False))
    keys, values, length = cache
    out = OPERATOR(list(tensors.values()), keys, values, length, mask, names, text)
    length.add_(1)
    return out


def can_trace(
    options: LayerOptions, tensors: dict[str, Tensor], keys: Tensor, gpu: int | None
) -> bool:
    """Whether the kernels take the layer. The batch and the cache's capacity may be symbols."""
    shapes = {name: x.shape for name, x in tensors.items()}
    for name in "h", "cos", "sin":
        shapes[name] = (TRIAL_BATCH, shapes[name][2])  # type: ignore[assignment]
    described = [(name, fixed(shapes[name]), x.dtype) for name, x in tensors.items()]
    cache = fixed((TRIAL_BATCH, keys.shape[1], TRIAL_CAPACITY, keys.shape[3]))
    described += [(name, cache, keys.dtype) for name in ("keys", "values")]
    return all([x.is_contiguous() for x in tensors.values()]) and is_planned(
        text_of(options), tuple(described), gpu
    )


def fixed(shape: Any) -> tuple[int, ...]:
    """Dynamo then takes each size for a constant."""
    return tuple([range(size).stop for size in shape])


def text_of(options: LayerOptions) -> str:
    return dumped(unnamed(options))


def unnamed(x: Any) -> Any:
    """Dynamo cannot pass a named tuple to a constant function."""
    return tuple([unnamed(y) for y in x]) if isinstance(x, tuple) else x


@constant
def dumped(x: tuple[Any, ...]) -> str:
    return json.dumps(x)


@constant
def is_planned(text: str, described: tuple[Any, ...], gpu: int | None) -> bool:
    return plans(text, described, gpu)


@functools.lru_cache(maxsize=1024)
def plans(text: str, described: tuple[Any, ...], gpu: int | None) -> bool:
    place = torch.device("cpu") if gpu is None else place_of(gpu)
    layouts = {name: Layout.dense(shape, dtype, place) for name, shape, dtype in described}
    return LAYER.prepare(layouts, options_from_text(text), False) is not REFUSED


def real(
    tensors: list[Tensor],
    keys: Tensor,
    values: Tensor,
    length: Tensor,
    mask: Tensor | None,
    names: str,
    options: str,
) -> Tensor:
    given = zip(names.split(), tensors, strict=True)
    arguments: dict[str, Any] = {name: materialised(name, x, False) for name, x in given}
    for name in "h", "cos", "sin":  # the compiler chooses their strides and offsets
        if not (x := arguments[name]).is_contiguous() or x.data_ptr() % 16:
            arguments[name] = x.clone(memory_format=torch.contiguous_format)
    arguments |= {"keys": keys, "values": values, "length": length, "position": 0.0}
    call = LAYER.plan(arguments | mask_arguments(mask), options_from_text(options))
    if call is None:
        found = f"{len(keys)} sequences and a cache of {tuple(keys.shape)} in {keys.dtype}"
        raise ValueError(f"a compiled decoder layer has no kernels for {found}")
    return call.run()["out"]


def fake(tensors: list[Tensor], *others: Any) -> Tensor:
    return tensors[0].new_empty(tensors[0].shape)


OPERATOR = Operator(
    "decode_layer(Tensor[] tensors, Tensor(a!) keys, Tensor(b!) values, Tensor length, "
    "Tensor? mask, str names, str options) -> Tensor"
)
OPERATOR.implement("CompositeExplicitAutograd", real)
OPERATOR.implement("Meta", fake)
