"""Reading a language model's modules into what its whole decode step takes."""

import copy
import inspect
import itertools
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._launcher import describe
from ...nn.blocks.spec import NormSpec
from ...nn.children import is_plain
from ...nn.decoding.spec import LayerSpec
from ...ops.routing import direct
from ...planning.decoding.prologue import TABLES
from ...runtime.launch import Arguments
from ..cards import takes_over
from ..decoder.observers import only_captures
from ..decoder.parts import Parts
from ..recipe import FORWARDS, RECIPE, still_holds
from ..wrappers import only_runs_forward, own_class
from . import reading
from .memo import LAYOUT, NOTHING, Found, Sources, recall, remember
from .preamble import BASE, EMBEDDING, FREQUENCIES, LAYERS, NORM, ROTARY, Preamble, find_preamble

HIDDEN_STATES = 0
"""Their place among a layer's outputs."""
LAYER_CALLS = "transformers.modeling_layers", nn.Module.__module__
MASK_FUNCTIONS = "create_causal_mask", "create_sliding_window_causal_mask"
STATES, USE_CACHE = "output_hidden_states", "use_cache"


class Layer(NamedTuple):
    spec: LayerSpec
    table: int
    window: int | None
    """The model's. The cache may have a narrower one."""
    like: int
    """The first layer with the same spec, table and layouts, whose plan may then serve."""


class Reading(NamedTuple):
    """Its groups of tensors are the prologue's, each layer's, and the head's."""

    preamble: Preamble
    layers: list[Layer]
    norm: NormSpec
    cache_keyword: str
    asked: tuple[str, ...]
    """The options that the config turns on."""
    layer_types: list[str] | None


def remembered(model: Any, head: str, ids: Tensor) -> Found:
    """A `Reading` and the weights, for a step on these tokens."""
    if (weight := embedding_weight(model)) is None or weight.device != ids.device:
        return NOTHING
    h = weight.as_strided((len(ids), 1, 1), (0, 0, 0))
    if found := recall(model, setting := reading.setting_of(h)):
        return found
    return remember(model, setting, sources_of(model), read(model, head, h))


def embedding_weight(model: Any) -> Tensor | None:
    base = model._modules.get(BASE)
    embedding = None if base is None else base._modules.get(EMBEDDING)
    weight = None if embedding is None else embedding._parameters.get("weight")
    return weight if is_plain(weight) else None


def sources_of(model: Any) -> Sources:
    base = model._modules[BASE]
    names = [(inspect.getmodule(type(base)), name) for name in MASK_FUNCTIONS]
    names += [(own_class(model), "forward"), (nn.functional, "embedding")]
    sources = Sources([vars(base.config)], names, LAYOUT)
    for layer in filter(is_swapped_layer, base.modules()):
        own = reading.sources_of(vars(layer)[RECIPE].whole, layer)
        sources.tables.extend(own.tables)
        sources.names.extend(own.names)
    return sources


def read(model: Any, head: str, h: Tensor) -> Found:
    base = model._modules[BASE]
    children = base._modules
    if children.keys() != {EMBEDDING, LAYERS, NORM, ROTARY} or not len(children[LAYERS]):
        return NOTHING
    called = base, children[EMBEDDING], children[ROTARY]
    if not all(only_runs_forward(x, h.device) for x in called):
        return NOTHING
    if not all(map(only_decodes, children[LAYERS])):
        return NOTHING
    layers = [reading.read(vars(x)[RECIPE].whole, x, h) for x in children[LAYERS]]
    if any(x.value is None or x.value.cache_index != i for i, x in enumerate(layers)):
        return NOTHING
    if (last := read_head(children[NORM], model._modules[head], h)) is None:
        return NOTHING
    first = vars(children[LAYERS][0])[RECIPE].whole
    preamble = find_preamble(model, head, first.calls.cache, first.family.holds_half_angles)
    if preamble is None:
        return NOTHING

    tables = zip(TABLES, preamble.prefixes, strict=False)
    prologue = {x.inv_freq: children[ROTARY]._buffers[prefix + FREQUENCIES] for x, prefix in tables}
    if only_looks_up(children[EMBEDDING]):
        prologue["embedding"] = children[EMBEDDING].weight
    groups = [prologue, *(x.groups[0] for x in layers), last.tensors]
    with torch.no_grad(), torch._C.DisableTorchFunction():
        if not direct(*weights_in(groups)):
            return NOTHING
    options = preamble.options._replace(table_dtype=preamble.options.table_dtype or h.dtype)
    found = Reading(
        preamble=preamble._replace(options=options),
        layers=list(alike(layers, preamble)),
        norm=last.norms[0],
        cache_keyword=first.calls.cache,
        asked=reading.asked_by(base.config, (*reading.INNER_OUTPUTS, STATES, USE_CACHE)),
        layer_types=copy.copy(vars(base.config).get("layer_types")),
    )
    return Found(found, groups)


def alike(layers: list[Found], preamble: Preamble) -> Iterator[Layer]:
    firsts: dict[Hashable, int] = {}
    for index, (found, inputs) in enumerate(zip(layers, preamble.layers, strict=True)):
        own: reading.Reading = found.value
        like = firsts.setdefault((own.spec, inputs.table, describe(found.groups[0])), index)
        window = own.window if own.implementation in reading.FLASH else inputs.window
        yield Layer(own.spec, inputs.table, window, like)


def read_head(norm: Any, head: Any, h: Tensor) -> Parts | None:
    parts = Parts(h, h.dtype, torch.is_autocast_enabled(h.device.type))
    if not (parts.add_norm(NORM, norm) and parts.is_bare_linear(head)):
        return None
    del parts.tensors["h"]
    if not parts.add_layer("head", head) or head.weight.dtype != h.dtype:
        return None
    return parts if takes_over(h, "linear", h.dtype, *head.weight.shape) else None


def weights_in(groups: list[Arguments]) -> Iterable[Tensor]:
    return itertools.chain.from_iterable(map(dict.values, groups))


def is_swapped_layer(module: nn.Module) -> bool:
    return (recipe := vars(module).get(RECIPE)) is not None and recipe.kind == "decoder"


def only_decodes(layer: Any) -> bool:
    """Whether calling it would do nothing but run the forward that `patch` gave it."""
    kind = type(layer)
    if not is_swapped_layer(layer) or not still_holds(layer, vars(layer)[RECIPE]):
        return False
    if kind.forward not in FORWARDS or kind.__call__.__module__ not in LAYER_CALLS:
        return False
    if layer.training and getattr(layer, "gradient_checkpointing", False):
        return False
    return only_captures(layer, HIDDEN_STATES)


def only_looks_up(embedding: Any) -> bool:
    """Any other is called, such as Gemma's, which scales its rows."""
    return (
        type(embedding).forward.__module__ == nn.Embedding.__module__
        and type(embedding) is nn.Embedding
        and nn.functional.embedding.__module__ == nn.functional.__name__
        and embedding.max_norm is None
    )
