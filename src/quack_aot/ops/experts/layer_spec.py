"""What a layer of experts computes, apart from its tensors.

    out[t] = plus[t] + sum over j of top_k_weights[t, j] * expert[top_k_index[t, j]](x[t])
    expert[e](x) = activation(x @ weight1[e].T + bias1[e]) @ weight2[e].T + bias2[e]

A choice is a pair (t, j). Put in order by expert, the choices are the rows of the grouped GEMMs.
"""

import json
from typing import NamedTuple

from ...core.activations import GATED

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
GRADIENT = "d_"
"""It starts the name of a gradient."""

FORWARD, BACKWARD = "forward", "backward"
START, END = "start", "end"
"""The forward pass in two: all that the backward pass needs, and then the rest."""


class ExpertOptions(NamedTuple):
    activation: str | None
    limit: float | None = None
    concat_layout: bool = False
    """`weight1` and `bias1` hold [gate; up], and not interleaved rows."""
    recompute: bool = False
    alpha: float = 1.0
    """The factor on the first product."""

    @property
    def is_gated(self) -> bool:
        return self.activation in GATED


class ExpertsPass(NamedTuple):
    """A forward or a backward pass, or a part of a forward one."""

    options: ExpertOptions
    names: tuple[str, ...]
    """Of the tensors that it is given."""
    kind: str = FORWARD
    wanted: tuple[str, ...] = ()
    """The inputs that need a gradient."""
    wide: tuple[str, ...] = ()
    """The weights whose gradients are fp32, because autocast rounded them."""

    def to_text(self) -> str:
        """For an operator's schema."""
        return json.dumps(self)

    @classmethod
    def from_text(cls, text: str) -> "ExpertsPass":
        options, names, kind, wanted, wide = json.loads(text)
        return cls(ExpertOptions(*options), tuple(names), kind, tuple(wanted), tuple(wide))
