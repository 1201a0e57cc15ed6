"""Importing this registers every `quack_aot::` operator."""

from .nn.linear import linear_func
from .nn.linear_cross_entropy import chunked_linear_cross_entropy
from .nn.mlp import mlp_func
from .ops.rows.cross_entropy import cross_entropy
from .ops.rows.norm import layernorm, rmsnorm
from .ops.rows.softmax import softmax

__all__ = [
    "chunked_linear_cross_entropy",
    "cross_entropy",
    "layernorm",
    "linear_func",
    "mlp_func",
    "rmsnorm",
    "softmax",
]
