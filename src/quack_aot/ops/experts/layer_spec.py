"""What a layer of experts computes, apart from its tensors.

    out[t] = plus[t] + sum over j of top_k_weights[t, j] * expert[top_k_index[t, j]](x[t])
    expert[e](x) = activation(x @ weight1[e].T + bias1[e]) @ weight2[e].T + bias2[e]

A choice is a pair (t, j). Put in order by expert, the choices are the rows of the grouped GEMMs.
"""

import json
import math
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from ...core.activations import GATED
from ..packed.formats import shape_of

INPUTS = (
    "x",
    "top_k_index",
    "top_k_weights",
    "weight1",
    "weight2",
    "weight_up",
    "bias1",
    "bias2",
    "plus",
)
"""With `weight_up`, `bias1` holds [gate; up]."""
WEIGHTS = ("weight1", "weight2", "weight_up")
SCALE = "_scale"
"""It ends the name of a packed weight's scale. The weight's own name is that of its data."""
ORDER = "_order"
"""It ends the name of its `order`, if it has permuted groups."""
SAVED = ("offsets", "tokens", "scales", "rows", "preact")
"""The fields of an `Order`, and the pre-activation."""
GRADIENT = "d_"
"""It starts the name of a gradient."""
TOTAL = "total_"
"""It starts the name of a `weight.grad` to which a backward pass adds, in place of a gradient."""
BY_TOKEN = frozenset(("x", "top_k_index", "top_k_weights", "plus", GRADIENT + "out"))
"""These must be contiguous, so that the chain can view them as matrices."""

FORWARD, BACKWARD = "forward", "backward"
START, END = "start", "end"
"""The forward pass in two: all that the backward pass needs, and then the rest."""
INNER = "inner"
"""The start of a backward pass, up to the activation. It gives `THROUGH`, and of the gradients only
the router's. A `BACKWARD` pass that is given one of `THROUGH` carries on from there."""
THROUGH = ("d_preact", "scaled_postact")


class Sizes(NamedTuple):
    tokens: int
    top_k: int
    experts: int
    hidden: int
    width: int

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> "Sizes":
        *tokens, top_k = tensors["top_k_index"].shape
        return cls(math.prod(tokens), top_k, *shape_of(tensors["weight2"]))

    @property
    def rows(self) -> int:
        return self.tokens * self.top_k


class ExpertOptions(NamedTuple):
    activation: str | None
    limit: float | None = None
    concat_layout: bool = False
    """`weight1` and `bias1` hold [gate; up], and not interleaved rows."""
    recompute: bool = False
    fp8: bool = False
    """Weights that are not packed may multiply in FP8; see `layer_fp8.py`."""
    alpha: float = 1.0
    """The factor on the first product."""

    @property
    def is_gated(self) -> bool:
        return self.activation in GATED


class ExpertsPass(NamedTuple):
    """A forward or a backward pass, or a part of one."""

    options: ExpertOptions
    names: tuple[str, ...]
    """Of the tensors that it is given."""
    kind: str = FORWARD
    wanted: tuple[str, ...] = ()
    """The inputs that need a gradient."""
    wide: tuple[str, ...] = ()
    """The weights whose gradients are fp32, because autocast rounded them."""

    @property
    def saves(self) -> bool:
        """Whether the forward pass keeps the pre-activation and the order for the backward pass."""
        return bool(self.wanted) and not self.options.recompute

    @property
    def needs_inner_gradient(self) -> bool:
        """Whether this backward pass goes through the activation."""
        return bool(set(self.wanted) - {"bias2"}) and not set(THROUGH) & set(self.names)

    @property
    def results(self) -> tuple[str, ...]:
        if self.kind == INNER:
            return *THROUGH, *[GRADIENT + x for x in self.wanted if x == "top_k_weights"]
        if self.kind == BACKWARD:
            return tuple([GRADIENT + x for x in self.wanted if TOTAL + x not in self.names])
        return ("postact" if self.kind == START else "out", *(SAVED if self.saves else ()))

    def to_text(self) -> str:
        """For an operator's schema."""
        return json.dumps(self)

    @classmethod
    def from_text(cls, text: str) -> "ExpertsPass":
        options, names, kind, wanted, wide = json.loads(text)
        return cls(ExpertOptions(*options), tuple(names), kind, tuple(wanted), tuple(wide))
