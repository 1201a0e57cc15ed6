"""A language model's whole step on one new token a sequence, with none of PyTorch's launches.

The model's own forward runs. It finds in place of its base model one that launches the prologue,
each layer, and the last norm with the head; and in place of its head one that has the logits ready.
A step that is not for this path calls the real ones, whose layers may each still be one call.
"""

from collections.abc import Hashable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..._launcher import describe
from ...nn.blocks.passes import only_sets_default_device
from ...nn.children import is_plain
from ...nn.decoding.calls import Call
from ...nn.decoding.ends import HEAD, PROLOGUE
from ...nn.decoding.layer import LAYER
from ...nn.decoding.spec import LayerOptions
from ...ops.decoding.attention import mask_arguments, takes_mask
from ...ops.routing import NO_GUARD, direct, needs_gradient
from ...planning.decoding.prologue import TABLES
from ...runtime.launch import Arguments, Prepared
from ..wrappers import WithChild, own_class
from . import caches
from .layer import are_usual, may_decode, narrower, slots_in, with_slot
from .memo import Found
from .model_reading import STATES, USE_CACHE, Reading, remembered, weights_in
from .preamble import BASE, EMBEDDING


def decode_model(model: Any, head: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """None for a call that the original forward must take as it is."""
    ids: Any = args[0] if args else kwargs.get("input_ids")
    if is_dynamo_compiling() or type(ids) is not Tensor or ids.shape[1:] != (1,):
        return None
    if not may_decode(ids) or (found := remembered(model, head, ids)).value is None:
        return None
    base = FusedBase(model._modules[BASE], found)
    view = WithChild(WithChild(model, BASE, base), head, FusedHead(model._modules[head], base))
    return own_class(model).forward(view, *args, **kwargs)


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
            calls.append(Call(LAYER, plan, arguments))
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
