"""What half a decoder layer computes, apart from its tensors.

    before attention   q, k, v = rotary(qk_norm(qkv(input_norm(h))))
    after attention    h += attention_norm(o(attended))
                       h += down_norm(down(activation(gate_up(mlp_norm(h)))))

Before a layer of experts, the second half also gives x = mlp_norm(h) and, if it has a router, the
logits router(x). Its MLP is then a shared expert, or is absent. The outputs have a row a token.

Any norm may be absent. All are RMSNorms. The tensors are passed by name:

    h, attended, cos, sin
    <norm>.weight                    for each `NormSpec`
    <layer>.weight, <layer>.bias     `q`, `k` and `v`, or one `qkv`; `o`;
                                     `gate` and `up`, or one `gate_up`; `down`; `router`
    <layer>.scale                    if the weight is packed; see `packed.py`
    <layer>.order                    if its groups are permuted too
    <adapter>.a, <adapter>.b         LoRA's matrices, for each `AdapterSpec`
    <adapter>.mask                   with dropout: which of the layer's inputs it keeps
"""

import json
from typing import NamedTuple

QKV, GATE_UP = ("q", "k", "v", "qkv"), ("gate", "up", "gate_up")
"""Layers that share an input, and so a GEMM, in the order of their columns."""

FORWARD, BACKWARD = "forward", "backward"
START, END = "start", "end"
"""A second half's forward pass in two: all that the backward pass needs, and then its last step."""


class NormSpec(NamedTuple):
    name: str
    """`input_norm`, `q_norm`, `k_norm`, `attention_norm`, `mlp_norm` or `down_norm`."""
    eps: float
    weight_offset: float


class AdapterSpec(NamedTuple):
    """It adds scaling * dropout(x) @ a.T @ b.T to a layer's result."""

    name: str
    """It starts with its layer's and a dot, so that it counts as a part of that."""
    layer: str
    scaling: float
    dropout: float


class Half(NamedTuple):
    is_first: bool
    dtype: str
    """PyTorch's name for the type of the GEMMs' operands. `h` and any parameter may be fp32."""
    norms: tuple[NormSpec, ...]
    adapters: tuple[AdapterSpec, ...]
    head_dim: int = 0
    kv_heads: int = 0
    norms_each_head: bool = False
    """`q_norm` and `k_norm` are over a head, and not over all heads at once."""
    activation: str = ""
    """The MLP's, if there is one."""
    feeds_experts: bool = False
    logits_dtype: str = ""
    """PyTorch's name for the type of the router's result, if there is a router."""
    fp8: bool = False
    """The linear layers but the router multiply in FP8; see `fp8_training.py`."""

    def has_adapters(self, layer: str) -> bool:
        return any(x.layer == layer for x in self.adapters)

    def norm(self, name: str) -> NormSpec | None:
        return next((x for x in self.norms if x.name == name), None)

    @property
    def outputs(self) -> tuple[str, ...]:
        if not self.feeds_experts:
            return ("query", "key", "value") if self.is_first else ("out",)
        return (
            "out" if self.activation else "middle",
            "normed",
            *["logits"] * bool(self.logits_dtype),
        )


class Pass(NamedTuple):
    """A forward or a backward pass over a half, or a part of a forward one."""

    half: Half
    names: tuple[str, ...]
    """Of the tensors that it is given."""
    wanted: tuple[str, ...] = ()
    """The half's inputs that need a gradient."""
    kind: str = FORWARD

    def wants(self, *owners: str) -> bool:
        """Whether one of these inputs needs a gradient, or a tensor of one of these parts."""
        return any(name.partition(".")[0] in owners for name in self.wanted)

    def reads_again(self, output: str) -> bool:
        """Whether the backward pass needs this output."""
        return output == "middle" or (output == "normed" and self.wants("router", *GATE_UP))

    def to_text(self) -> str:
        """For an operator's schema."""
        return json.dumps(self)

    @classmethod
    def from_text(cls, text: str) -> "Pass":
        whole = cls(*json.loads(text))
        half = Half(*whole.half)
        half = half._replace(
            norms=tuple(NormSpec(*x) for x in half.norms),
            adapters=tuple(AdapterSpec(*x) for x in half.adapters),
        )
        return cls(half, tuple(whole.names), tuple(whole.wanted), whole.kind)
