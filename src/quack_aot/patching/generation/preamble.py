"""Establishing what a language model's forward does around its layers, for one new token.

A twin has the model's classes and config, its rotary module with random frequencies, and in place
of every other part a witness that notes what it is given.
"""

import copy
import sys
from collections import OrderedDict
from dataclasses import fields
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...ops.decoding.prologue import PrologueOptions, define
from ...planning.decoding.prologue import TABLES
from ..probing import apart_from_caller, is_same
from ..wrappers import own_class
from . import caches
from .layer import are_usual
from .reading import BY_MASK, is_number

BASE, EMBEDDING, LAYERS, NORM, ROTARY = "model", "embed_tokens", "layers", "norm", "rotary_emb"
FIXED_ROTARY_KINDS = "default", "linear", "llama3", "yarn"
"""The others change their frequencies as a sequence grows."""
FREQUENCIES, SCALING = "inv_freq", "attention_scaling"
HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
BATCH, HIDDEN = 2, 8


class LayerInputs(NamedTuple):
    window: int | None
    """That of its mask."""
    table: int
    """Which of the rotary tables it takes."""


class Preamble(NamedTuple):
    layers: tuple[LayerInputs, ...]
    prefixes: tuple[str, ...]
    """For each rotary table, what starts the names of its module's attributes."""
    options: PrologueOptions
    output_fields: dict[str, None]
    """Of the base model's output, for which a `SimpleNamespace` is quicker to make."""


class Witness(nn.Module):
    """It gives a new random tensor."""

    def forward(self, x: Tensor, **kwargs: Any) -> Tensor:
        self.given, self.kwargs = x.clone(), kwargs
        self.gave = torch.randn(BATCH, 1, HIDDEN).to(torch.bfloat16)
        return self.gave.clone()


def find_preamble(model: Any, head: str, cache_keyword: str, half_tables: bool) -> Preamble | None:
    try:
        with apart_from_caller(), torch.no_grad():
            twin = Twin(model, head, cache_keyword, half_tables)
            found = twin.run(None)
            return found if twin.run(torch.tensor([[9], [4]])) == found else None
    except Exception:  # another library's code ran, without all that it may expect
        return None


def with_children(module: Any, children: dict[str, nn.Module], **attributes: Any) -> Any:
    """A module of its original class, with no hooks."""
    twin: Any = object.__new__(own_class(module))
    twin.__dict__ = vars(module) | {name: OrderedDict() for name in HOOKS} | attributes
    twin.__dict__ |= {"_modules": children, "_compiled_call_impl": None}
    return twin


class Twin:
    def __init__(self, model: Any, head: str, cache_keyword: str, half_tables: bool) -> None:
        base, self.cache_keyword = model._modules[BASE], cache_keyword
        self.config, rotary = copy.copy(base.config), base._modules[ROTARY]
        if self.config._attn_implementation not in BY_MASK:  # whose mask shows the window
            self.config._attn_implementation_internal = "eager"
        kinds = rotary.rope_type
        self.prefixes = tuple(f"{x}_" for x in kinds) if isinstance(kinds, dict) else ("",)
        kinds = kinds.values() if isinstance(kinds, dict) else [kinds]
        self.is_fixed = all(x in FIXED_ROTARY_KINDS for x in kinds)
        buffers = {name: torch.rand(x.shape) for name, x in rotary._buffers.items()}
        self.rotary = with_children(rotary, {}, _buffers=buffers)
        scalings = [getattr(rotary, x + SCALING) for x in self.prefixes]
        self.is_fixed &= all(map(is_number, scalings))
        self.options = PrologueOptions(
            scalings=tuple(map(float, scalings)), half_tables=half_tables
        )

        self.witnesses = [Witness() for _ in range(len(base._modules[LAYERS]) + 3)]
        embedding, *self.layers, norm, last = self.witnesses
        children = {EMBEDDING: embedding, LAYERS: nn.ModuleList(self.layers), NORM: norm}
        self.base = with_children(base, children | {ROTARY: self.rotary}, config=self.config)
        self.base.register_forward_hook(self.note_output)
        self.model = with_children(model, {BASE: self.base, head: last}, config=self.config)
        self.output: Any = None

    def note_output(self, base: Any, args: Any, output: Any) -> SimpleNamespace:
        """The model's forward must do with only its fields."""
        self.output = output
        return SimpleNamespace(**dict.fromkeys(x.name for x in fields(output)) | dict(output))

    def run(self, position_ids: Tensor | None) -> Preamble | None:
        """On a cache that is longer than any window, and keeps all its keys."""
        seen = (getattr(self.config, "sliding_window", None) or 0) + 3
        cache = sys.modules[caches.HOME].DynamicCache()
        cache.update(*torch.zeros(2, BATCH, 1, seen, 1), 0)
        ids, padding = torch.tensor([[1], [2]]), torch.ones(BATCH, seen + 1, dtype=torch.int64)
        padding[1, :-1] = (torch.arange(seen) - seen) % 2 == 0
        inputs = {"input_ids": ids, "attention_mask": padding, "position_ids": position_ids}
        if position_ids is None:  # callers still pass this keyword, and a step ignores it
            inputs["cache_position"] = torch.zeros(1, dtype=torch.int64)
        self.model.forward(**inputs, use_cache=True, **{self.cache_keyword: cache})

        given = ids, *(x.gave for x in self.witnesses[:-1])
        if not all(x.given.equal(y) for x, y in zip(self.witnesses, given, strict=True)):
            return None
        if list(self.output) != ["last_hidden_state", self.cache_keyword] or not self.is_fixed:
            return None
        options = self.options._replace(table_dtype=self.table_dtype())
        tables = self.tables(options, position_ids, seen)
        layers = [self.inputs_of(x.kwargs, cache, padding.bool(), tables) for x in self.layers]
        if not all(layers) or self.output[1] is not cache:
            return None
        names = dict.fromkeys(x.name for x in fields(self.output))
        return Preamble(tuple(filter(None, layers)), self.prefixes, options, names)

    def table_dtype(self) -> torch.dtype | None:
        """None if it is that of the hidden states."""
        dtype = self.layers[0].kwargs["position_embeddings"][0].dtype
        return None if dtype == torch.bfloat16 else dtype

    def tables(
        self, options: PrologueOptions, position_ids: Tensor | None, seen: int
    ) -> list[Tensor]:
        """Ours, each as its cos and sin stacked."""
        tensors: dict[str, Any] = {"position": float(seen)}
        if position_ids is not None:
            tensors = {"position": 0.0, "position_ids": position_ids[:, 0]}
        tables, rows = [], 1 if position_ids is None else BATCH
        for names, prefix in zip(TABLES[: len(self.prefixes)], self.prefixes, strict=True):
            tensors[names.inv_freq] = frequencies = self.rotary._buffers[prefix + FREQUENCIES]
            shape = 2, rows, 1, len(frequencies) * (2 - options.half_tables)
            tables.append(torch.empty(shape, dtype=options.table_dtype or torch.bfloat16))
            tensors[names.cos], tensors[names.sin] = tables[-1][:, :, 0]
        define(options, tensors)
        return [x.float() for x in tables]

    def inputs_of(
        self, kwargs: dict[str, Any], cache: Any, padding: Tensor, tables: list[Tensor]
    ) -> LayerInputs | None:
        if not are_usual(kwargs, self.cache_keyword, ()):
            return None
        mask, rotation = kwargs["attention_mask"], torch.stack(kwargs["position_embeddings"])
        visible = (mask if mask.dtype == torch.bool else mask == 0).view(padding.shape)
        window, columns = int(visible[0].sum()), padding.shape[1]
        is_causal = visible.equal(padding & (torch.arange(columns) >= columns - window))
        matches = [i for i, x in enumerate(tables) if is_same(x, rotation.float())]
        if not (is_causal and matches and kwargs[self.cache_keyword] is cache):
            return None
        return LayerInputs(window if window < columns else None, matches[0])
