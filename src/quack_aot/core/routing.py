"""What the routing kernels and their planners agree on."""

from typing import NamedTuple

ELEMENT_TYPES = ("fp32", "bf16", "fp16", "torch.int32", "torch.int64")
"""A routing kernel takes each tensor's type at launch, as its place in this list."""
SCORINGS = ("none", "softmax", "sigmoid")
"""Likewise, how logits become scores."""

MAX_EXPERTS = 8192
"""It bounds the width of `topk`'s rows too: either must fit a block's shared memory."""
MAX_GROUPS = 32
MAX_CHOICES = 2**30
"""Of all tokens together. The kernels count them in 32 bits, and may count past the last."""
RENORMALISING_EPS = 1e-20
ORDER_RESERVED_BYTES = 128
"""The shared memory of `routing_order` that comes before its counters: a word for each warp."""
NARROW_WIDTHS = (128, 256)
"""Rows of logits up to each of these widths have a kernel of their own."""


class Routing(NamedTuple):
    """How a router turns a token's logits into experts and their weights, in fp32.

    Qwen3-MoE, OLMoE   Routing(k, renormalise=norm_topk_prob)
    Mixtral            Routing(k, renormalise=True), with weights in fp32
    gpt-oss            Routing(k, renormalise=True), which is the softmax of the k best logits
    DeepSeek-V3        Routing(k, "sigmoid", norm_topk_prob, n_group, topk_group, scaling_factor)
    """

    top_k: int
    scoring: str = "softmax"
    """One of `SCORINGS`. Sigmoids are ranked, with any correction bias; otherwise the logits."""
    renormalise: bool = False
    """Divide the chosen scores by their sum, and sigmoids by that plus `RENORMALISING_EPS`."""
    groups: int = 1
    top_groups: int = 1
    """With sigmoids, only so many of the equal groups of neighbouring experts may be chosen from:
    those whose best two have the greatest sum."""
    scale: float = 1.0
    """It multiplies the weights last."""
