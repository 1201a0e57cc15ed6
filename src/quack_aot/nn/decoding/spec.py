"""What a decoder layer computes for one new token a sequence, apart from its tensors.

The formula and the weights' names are those of `nn/blocks/spec.py`, with no adapters. Beside them:

    h                          (batch, hidden) or (batch, 1, hidden), as is the result
    cos, sin                   the same, with a batch that may be 1
    keys, values, length, position, sinks, mask...    as in `ops/decoding/attention.py`
    weight1, weight2, bias1, bias2    as in `ops/experts/layer_spec.py`
    <layer>.scale, weight1_scale, weight2_scale    the scales of weights in FP8 or in 4 bits
"""

import json
from typing import NamedTuple

from ...core.routing import Routing
from ...ops.experts.layer_spec import ExpertOptions
from ..blocks.spec import NormSpec


class ExpertsSpec(NamedTuple):
    routing: Routing
    options: ExpertOptions
    is_transposed: bool
    """The weights are (experts, inputs, outputs)."""
    fp32_logits: bool
    fp32_weights: bool
    """Of the router's results."""


class LayerSpec(NamedTuple):
    norms: tuple[NormSpec, ...]
    activation: str
    """The MLP's. It is empty in a layer that has experts."""
    experts: ExpertsSpec | None
    head_dim: int
    scale: float
    softcap: float | None
    norms_each_head: bool
    rotates_part: bool
    half_tables: bool
    """`cos` has a column for each pair of elements."""

    def norm(self, name: str) -> NormSpec | None:
        return next((x for x in self.norms if x.name == name), None)


class LayerOptions(NamedTuple):
    spec: LayerSpec
    window: int | None
    """The token sees so many slots of the cache, its own among them."""
    advances: bool = True
    """The layer adds 1 to `length`."""

    @classmethod
    def from_text(cls, text: str) -> "LayerOptions":
        """From its JSON, which is what an operator's schema can hold."""
        whole = cls(*json.loads(text))
        spec = LayerSpec(*whole.spec)
        if experts := spec.experts and ExpertsSpec(*spec.experts):
            routing, options = Routing(*experts.routing), ExpertOptions(*experts.options)
            experts = experts._replace(routing=routing, options=options)
        norms = tuple(NormSpec(*x) for x in spec.norms)
        return whole._replace(spec=spec._replace(norms=norms, experts=experts))
