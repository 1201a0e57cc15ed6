"""A language model's whole step on one new token a sequence, with none of PyTorch's launches.

The model's own forward runs. It finds in place of its base model one that launches the prologue,
each layer, and the last norm with the head; and in place of its head one that has the logits ready.
A step that is not for this path calls the real ones, whose layers may each still be one call.
"""

import copy
import inspect
import itertools
from collections.abc import Hashable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..._launcher import describe
from ...nn.blocks.passes import only_sets_default_device
from ...nn.blocks.spec import QKV, NormSpec
from ...nn.children import is_plain
from ...nn.decoding.calls import Call
from ...nn.decoding.ends import HEAD, PROLOGUE
from ...nn.decoding.layer import LAYER
from ...nn.decoding.spec import NEXT, LayerOptions, LayerSpec
from ...ops.decoding.attention import mask_arguments, takes_mask
from ...ops.routing import NO_GUARD, direct, needs_gradient
from ...planning.decoding.prologue import TABLES
from ...runtime.launch import Arguments, Prepared
from ..cards import takes_over
from ..decoder.observers import only_captures
from ..decoder.parts import Parts
from ..recipe import FORWARDS, RECIPE, still_holds
from ..wrappers import WithChild, only_runs_forward, own_class
from . import caches, reading
from .layer import are_usual, may_decode, narrower, slots_in, with_slot
from .memo import LAYOUT, NOTHING, Found, Sources, recall, remember
from .preamble import BASE, EMBEDDING, FREQUENCIES, LAYERS, NORM, ROTARY, Preamble, find_preamble

HIDDEN_STATES = 0
"""Their place among a layer's outputs."""
LAYER_CALLS = "transformers.modeling_layers", nn.Module.__module__
MASK_FUNCTIONS = "create_causal_mask", "create_sliding_window_causal_mask"
STATES, USE_CACHE = "output_hidden_states", "use_cache"
FIRST_WEIGHTS = tuple(f"{x}.weight" for x in (*QKV, "head"))
"""Those that a native call reads first, and so the one before it prefetches."""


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


def decode_model(model: Any, head: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """None for a call that the original forward must take as it is."""
    ids: Any = args[0] if args else kwargs.get("input_ids")
    if is_dynamo_compiling() or type(ids) is not Tensor or ids.shape[1:] != (1,):
        return None
    if not may_decode(ids) or (weight := embedding_weight(model)) is None:
        return None
    if weight.device != ids.device:
        return None
    h = weight.as_strided((len(ids), 1, 1), (0, 0, 0))
    setting = reading.setting_of(h)
    found = recall(model, setting) or remember(
        model, setting, sources_of(model), read(model, head, h)
    )
    if found.value is None:
        return None
    base = FusedBase(model._modules[BASE], found)
    view = WithChild(WithChild(model, BASE, base), head, FusedHead(model._modules[head], base))
    return own_class(model).forward(view, *args, **kwargs)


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
    for group, following in itertools.pairwise(groups):
        group.update({NEXT + name: following[name] for name in FIRST_WEIGHTS if name in following})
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
    if (
        not parts.add_layer("head", head)
        or (weight := parts.tensors["head.weight"]).dtype != h.dtype
    ):
        return None
    return parts if takes_over(h, "linear", h.dtype, *weight.shape) else None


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


class FusedBase:
    """The base model, for one call of the model."""

    def __init__(self, base: Any, found: Found) -> None:
        self._base = base
        self._groups: list[Arguments] = found.groups
        self._reading: Reading = found.value
        self.head_results: Arguments | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction() if only_sets_default_device() else NO_GUARD:
            output = None if args or self.head_results else self._step(**kwargs)
        return self._base(*args, **kwargs) if output is None else output

    def _step(self, input_ids: Any = None, inputs_embeds: Any = None, **kwargs: Any) -> Any:
        """None if the base model must take the call. Nothing has then changed."""
        keyword, position_ids = self._reading.cache_keyword, kwargs.get("position_ids")
        cache, mask = kwargs.get(keyword), kwargs.get("attention_mask")
        if inputs_embeds is not None or not self._only_wants_logits(kwargs):
            return None
        if mask is not None and not (
            is_plain(mask) and mask.ndim == 2 and takes_mask(mask, len(input_ids))
        ):
            return None
        if torch.is_grad_enabled() and needs_gradient(*weights_in(self._groups)):
            return None
        slots = slots_in(cache, range(len(self._reading.layers)))
        if not slots or not direct(input_ids, mask, position_ids):
            return None
        if (begun := self._begin(input_ids, position_ids, cache)) is None:
            return None
        calls = self._plan_layers(begun, slots, mask)
        head = HEAD.plan({"h": begun["hidden"], **self._groups[-1]}, self._reading.norm)
        if calls is None or head is None:
            return None
        h = run_layers(calls, slots, begun["hidden"])
        self.head_results = results = head.run(h=h)
        output = {"last_hidden_state": results["normed"], keyword: cache}
        return SimpleNamespace(**self._reading.preamble.output_fields | output)

    def _only_wants_logits(self, kwargs: dict[str, Any]) -> bool:
        own, use_cache = self._reading, kwargs.get(USE_CACHE)
        states = kwargs.get(STATES, STATES in own.asked)
        return (
            are_usual(kwargs, own.cache_keyword, own.asked)
            and "position_embeddings" not in kwargs
            and (USE_CACHE in own.asked if use_cache is None else use_cache)
            and (states is None or states is False)
            and vars(self._base.config).get("layer_types") == own.layer_types
        )

    def _begin(self, ids: Tensor, position_ids: Any, cache: Any) -> Arguments | None:
        """The hidden states and the rotary tables."""
        arguments: Arguments = {"position": 0.0, **self._groups[0]}
        if position_ids is None:
            seen = cache.get_seq_length()
            arguments |= {"length": seen} if isinstance(seen, Tensor) else {"position": float(seen)}
        elif is_plain(position_ids) and position_ids.shape in ((1, 1), ids.shape):
            arguments["position_ids"] = packed(position_ids)
        else:
            return None
        if "embedding" in arguments:
            arguments["ids"], rows = packed(ids), {}
        else:
            rows = {"hidden": self._base._modules[EMBEDDING](ids)[:, 0].contiguous()}
        call = PROLOGUE.plan(arguments, self._reading.preamble.options)
        return call and call.run() | rows

    def _plan_layers(
        self, begun: Arguments, slots: list[caches.Slot], mask: Any
    ) -> list[Call] | None:
        shared = {"h": begun["hidden"], **mask_arguments(mask)}
        tables = [shared | {"cos": begun.get(x.cos), "sin": begun.get(x.sin)} for x in TABLES]
        calls, plans = [], dict[Hashable, Prepared]()
        every = zip(self._reading.layers, slots, self._groups[1:-1], strict=True)
        for layer, slot, arguments in every:
            own = with_slot({}, slot)
            key = layer.like, layer.window, slot.window, describe(own)
            arguments |= tables[layer.table] | own
            arguments["mask_start"] = float(slot.origin)
            if (plan := plans.get(key)) is None:
                options = LayerOptions(layer.spec, narrower(slot.window, layer.window))
                if (call := LAYER.plan(arguments, options)) is None:
                    return None
                plan = plans[key] = call.plan
            calls.append(Call(plan, arguments))
        return calls


def run_layers(calls: list[Call], slots: list[caches.Slot], h: Tensor) -> Tensor:
    """Calls of one plan share a scratch, and each writes over the result before the last."""
    spares: dict[int, Arguments] = {}
    older = previous = None
    for call, slot in zip(calls, slots, strict=True):
        keys, values = caches.take_slot(slot)
        into = spares.setdefault(id(call.plan), {})
        if older is not None:
            into["out"] = older
        results = call.run(into, h=h, keys=keys, values=values)
        into["scratch"] = results.get("scratch")
        older, previous = previous, (h := results["out"])
    return h


def packed(x: Tensor) -> Tensor:
    """A column of a growing tensor has a new stride at each step, which would make a new plan."""
    return x.as_strided(x.shape, (1, 1)) if x.is_contiguous() else x.contiguous()


class FusedHead:
    """The twin has shown that the model's forward passes on the hidden states unchanged."""

    def __init__(self, head: Any, base: FusedBase) -> None:
        self._head, self._base = head, base

    def __getattr__(self, name: str) -> Any:
        return getattr(self._head, name)

    def __call__(self, hidden: Tensor) -> Tensor:
        results = self._base.head_results
        if results is None:
            return self._head(hidden)
        normed = results["normed"]
        is_whole = hidden.shape == normed.shape and hidden.data_ptr() == normed.data_ptr()
        return results["logits"] if is_whole else self._head(hidden)
