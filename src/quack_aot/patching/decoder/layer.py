"""A decoder layer as two fused halves, with the model's own attention and cache between them.

In a layer that has experts, those follow the second half; see `sparse.py`.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ...nn.blocks.half_layer import half_layer
from ...nn.blocks.spec import Half
from ...nn.children import has_global_hooks, is_plain
from ...ops.heads.qkv import takes_heads
from ...ops.packed.formats import shape_of
from ...planning.launch import MAX_ARGUMENTS
from ..cards import fuses_layers, takes_all, takes_over
from ..forwards import gemm_dtype, needs_pytorchs_ops
from ..generation.layer import decode_layer
from ..recipe import NAME
from ..wrappers import WithChild, only_runs_forward, own_class
from .families import Family
from .fp8 import is_fp8, note_unfused_call
from .observers import (
    ATTENTION_WEIGHTS,
    checkpoint_notes,
    is_exporting,
    is_in_backward_pass,
    needs_separate_ops,
    only_captures,
)
from .parts import Parts, dropout_rate
from .sparse import BLOCK, HALVES, ROUTER, UNFUSED, SparseBlock

Compute = Callable[[Half, dict[str, Tensor]], Sequence[Tensor]]
MAX_INPUTS = MAX_ARGUMENTS - 30
"""Of a half, with its adapters' masks. The rest are for what it saves, and for gradients."""


class Calls(NamedTuple):
    """How a release of transformers spells the calls around the attention."""

    cache: str
    """The keyword of the key-value cache."""
    defaults: dict[str, Any]
    """Of the layer's own keywords that it passes on to the attention function."""
    cache_takes_kwargs: bool


class Halves(NamedTuple):
    first: Parts | None
    """None if the attention runs its own forward."""
    second: Parts
    level: int
    """How much of the layer they take in; see `sparse.py`."""


class Mlp(NamedTuple):
    """A dense layer's MLP, or a shared expert."""

    kind: type
    activation_kind: type
    activation: str


@dataclass(frozen=True)
class DecoderLayer:
    family: Family
    home: Any
    """The Python module of the model."""
    attention_kind: type
    mlp: Mlp | None
    sparse: SparseBlock | None
    calls: Calls

    def run(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """None for a call that the original forward must take."""
        if len(args) != 1 or not is_plain(h := args[0]) or h.is_nested or h.ndim != 3:
            note_unfused_call(layer, args)
            return None
        if h.shape[1] == 1 and (out := decode_layer(self, layer, h, kwargs)) is not None:
            return out
        halves = self.choose(layer, h, kwargs)
        if halves is None:
            note_unfused_call(layer, args)
            return None
        # In a graph, the name would make each layer one to compile anew.
        label = "" if is_dynamo_compiling() else layer.__dict__.get(NAME, "")
        return self.forward(layer, halves, kwargs, functools.partial(half_layer, label=label))

    def choose(self, layer: Any, h: Tensor, kwargs: dict[str, Any]) -> Halves | None:
        """The halves, if the call is to be fused. A checkpoint's recomputation does as it did."""
        rotation = kwargs.get("position_embeddings")
        if (
            not isinstance(rotation, (tuple, list))
            or len(rotation) != 2
            or not is_plain(rotation[0])
        ):
            return None
        notes = None if is_dynamo_compiling() else checkpoint_notes(rotation[0])
        most = noted = notes.get(id(layer)) if notes and is_in_backward_pass() else None
        if most is None:
            # A dispatch mode does not turn FP8 off: it is shown each half as one operator.
            is_apart = needs_separate_ops() and (not is_fp8(layer) or is_exporting())
            most = UNFUSED if is_apart or has_global_hooks() else ROUTER
        halves = None if most == UNFUSED else self.read_if_ours(layer, h, kwargs, most)
        if notes is not None and noted is None:
            notes[id(layer)] = UNFUSED if halves is None else halves.level
        return halves

    def read_if_ours(
        self, layer: Any, h: Tensor, kwargs: dict[str, Any], most: int
    ) -> Halves | None:
        if needs_pytorchs_ops() or not h.numel() or not fuses_layers(h):
            return None
        if (dtype := gemm_dtype(h)) is None or h.dtype not in (dtype, torch.float32):
            return None
        if (halves := self.read(layer, h, kwargs, dtype, most)) is None:
            return None
        parts = [x for x in (halves.first, halves.second) if x is not None]
        if any([len(x.tensors) + len(x.adapters) > MAX_INPUTS for x in parts]):
            return None
        if takes_all(h) or is_fp8(layer):  # the card's timings are of 16-bit GEMMs
            return halves
        return halves if all([self.wins(x, h) for x in parts]) else None

    def read(
        self, layer: Any, h: Tensor, kwargs: dict[str, Any], dtype: torch.dtype, most: int
    ) -> Halves | None:
        """Both halves, before anything runs: an update of the cache could not be undone."""
        family, children, device = self.family, layer._modules, h.device
        attention = children["self_attn"]
        if own_class(attention) is not self.attention_kind or not (
            only_runs_forward(attention, device) or only_captures(attention, ATTENTION_WEIGHTS)
        ):
            return None
        if any([dropout_rate(children[name], device) != 0 for name in family.dropouts]):
            return None
        if self.calls.cache == "cache" and "past_key_values" in kwargs:  # a deprecated name
            return None
        autocast = torch.is_autocast_enabled(device.type)
        first = None if family.keeps_attention(attention) else Parts(h, dtype, autocast)
        if first is not None and not self.add_first(first, layer, kwargs["position_embeddings"]):
            return None
        second = Parts(h, dtype, autocast)
        for name, child in family.norms.items():
            if name != "input_norm" and not second.add_norm(name, children[child]):
                return None
        if not second.add_layer("o", attention._modules["o_proj"]):
            return None
        level = self.add_feed_forward(second, children["mlp"], most)
        return None if level == UNFUSED else Halves(first, second, level)

    def add_first(self, first: Parts, layer: Any, embeddings: Any) -> bool:
        family, attention = self.family, layer._modules["self_attn"]
        added, inner = [self.add_rotation(first, attention, embeddings)], attention._modules
        if "input_norm" in family.norms:
            added.append(first.add_norm("input_norm", layer._modules[family.norms["input_norm"]]))
        added += [first.add_norm(name, inner[name]) for name in family.qk_norms]
        added += [first.add_layer(name, inner[child]) for name, child in family.qkv.items()]
        return all(added) and self.has_usual_heads(first)

    def add_feed_forward(self, second: Parts, block: Any, most: int) -> int:
        """The level to which the layer can be fused."""
        sparse = self.sparse
        if sparse is None:
            return HALVES if self.add_mlp(second, block) else UNFUSED
        if own_class(block) is not sparse.kind:
            return UNFUSED
        if most == HALVES or not sparse.can_open(block, second.device):
            return HALVES
        if sparse.layout.shared is not None:
            shared = Parts(second.tensors["h"], second.dtype, second.autocast)
            if not self.add_mlp(shared, block._modules[sparse.layout.shared]):
                return HALVES
            second.take(shared)
        return ROUTER if most == ROUTER and sparse.add_router(second, block) else BLOCK

    def add_mlp(self, parts: Parts, mlp: Any) -> bool:
        assert self.mlp is not None
        inner = mlp._modules
        activation = inner.get(self.family.activation)
        for module, kind in (mlp, self.mlp.kind), (activation, self.mlp.activation_kind):
            if own_class(module) is not kind or not only_runs_forward(module, parts.device):
                return False
        added = [parts.add_layer(name, inner[child]) for name, child in self.family.gate_up.items()]
        return all(added) and parts.add_layer("down", inner["down_proj"])

    def add_rotation(self, first: Parts, attention: Any, embeddings: Any) -> bool:
        (cos, sin), (batch, length, _) = embeddings, first.tensors["h"].shape
        if not (first.add_tensor("cos", cos, 3, True) and first.add_tensor("sin", sin, 3, True)):
            return False
        head_dim, rotated = attention.head_dim, cos.shape[2] * (1 + self.family.holds_half_angles)
        return (
            not (cos.requires_grad or sin.requires_grad)
            and (cos.shape, cos.dtype) == (sin.shape, sin.dtype)
            and (cos.shape[0] == 1 or cos.shape[0] == batch)
            and cos.shape[1] == length
            and (rotated == head_dim or (self.family.rotates_part and rotated < head_dim))
            and takes_heads(head_dim, rotated)
        )

    def has_usual_heads(self, first: Parts) -> bool:
        """K and V are alike, and the norms of Q and K have the same constants."""
        tensors = first.tensors
        if "k.weight" in tensors and shape_of(tensors["k.weight"]) != shape_of(tensors["v.weight"]):
            return False
        if not self.family.qk_norms:
            return True
        q, k = first.norms[-2:]
        return q.eps == k.eps and q.weight_offset == k.weight_offset

    def wins(self, parts: Parts, h: Tensor) -> bool:
        """A card's timings may leave some of the layer's GEMMs to PyTorch."""
        tensors = parts.tensors
        names = ("o",) if "o.weight" in tensors else self.family.qkv
        shapes = [shape_of(tensors[f"{name}.weight"]) for name in names]
        if not all([takes_over(h, "linear", parts.dtype, *shape) for shape in shapes]):
            return False
        if "down.weight" not in tensors:
            return True
        hidden, width = shape_of(tensors["down.weight"])
        return takes_over(h, "mlp", parts.dtype, hidden, hidden, width)

    def forward(
        self, layer: Any, halves: Halves, kwargs: dict[str, Any], compute: Compute
    ) -> Tensor:
        second = halves.second
        h = layer_input = second.tensors["h"]
        if halves.first is None:
            attended = self.own_attention(layer, h, kwargs)
        else:
            h, attended = self.fused_attention(layer, halves.first, kwargs, compute)
        second.tensors["h"] = h
        second.tensors["attended"] = in_type(second.dtype, attended)
        second.draw_masks()
        activation = self.mlp.activation if self.mlp and "down.weight" in second.tensors else ""
        is_sparse, fp8 = self.sparse is not None, is_fp8(layer)
        half = second.half(False, activation=activation, feeds_experts=is_sparse, fp8=fp8)
        outputs = compute(half, second.tensors)
        if self.sparse is None:
            return outputs[0]
        return self.sparse.finish(layer._modules["mlp"], halves.level, layer_input, outputs)

    def own_attention(self, layer: Any, h: Tensor, kwargs: dict[str, Any]) -> Tensor:
        """The input of its output layer."""
        attention = layer._modules["self_attn"]
        attended, weights = type(attention).forward(
            WithChild(attention, "o_proj", unchanged),
            hidden_states=layer._modules[self.family.norms["input_norm"]](h),
            **{"attention_mask": None, **self.calls.defaults, **kwargs},
        )
        show_weights(attention, weights)
        return attended

    def fused_attention(
        self, layer: Any, first: Parts, kwargs: dict[str, Any], compute: Compute
    ) -> tuple[Tensor, Tensor]:
        """The residual stream, and the input of the attention's output layer."""
        attention, tensors = layer._modules["self_attn"], first.tensors
        head_dim, key_weight = attention.head_dim, tensors.get("k.weight")
        kv_heads = (
            attention.num_key_value_heads if key_weight is None else len(key_weight) // head_dim
        )
        half = first.half(
            True,
            head_dim=head_dim,
            kv_heads=kv_heads,
            norms_each_head=self.family.norms_each_head,
            fp8=is_fp8(layer),
        )
        for name in ("cos", "sin") if self.family.holds_half_angles else ():
            tensors[name] = tensors[name].repeat(1, 1, 2)
        first.draw_masks()
        query, key, value, *residual = compute(half, tensors)

        attended = self.attend(attention, query, key, value, kwargs)
        h = residual[0] if residual else tensors["h"]
        if attended.ndim != 4:  # paged attention has no dimension for the batch
            attended = attended.reshape(h.shape[0], h.shape[1], -1, head_dim)
        return h, attended

    def attend(
        self, attention: Any, query: Tensor, key: Tensor, value: Tensor, kwargs: dict[str, Any]
    ) -> Tensor:
        """What the attention's own forward does between its projections."""
        kwargs = {**self.calls.defaults, **kwargs}
        del kwargs["position_embeddings"]
        mask, cache = kwargs.pop("attention_mask", None), kwargs.pop(self.calls.cache, None)
        if cache is not None:
            more = {"kwargs": kwargs} if self.calls.cache_takes_kwargs else {}
            key, value = cache.update(key, value, attention.layer_idx, **more)
            key, value = in_type(query.dtype, key), in_type(query.dtype, value)
        function = self.home.ALL_ATTENTION_FUNCTIONS.get_interface(
            attention.config._attn_implementation, self.home.eager_attention_forward
        )
        attended, weights = function(
            attention,
            query,
            key,
            value,
            mask,
            dropout=attention.attention_dropout if attention.training else 0.0,
            scaling=attention.scaling,
            **self.family.attention_options(attention),
            **kwargs,
        )
        show_weights(attention, weights)
        return attended


def show_weights(attention: Any, weights: Tensor | None) -> None:
    """To the hooks by which transformers collects them."""
    for hook in attention._forward_hooks.values():
        hook(attention, (), (None, weights))


def unchanged(x: Tensor) -> Tensor:
    return x


def in_type(dtype: torch.dtype, x: Tensor) -> Tensor:
    """Under autocast, an fp32 cache is cast for flash attention only if the query is fp32 too."""
    return x.to(dtype) if x.dtype == torch.float32 else x
