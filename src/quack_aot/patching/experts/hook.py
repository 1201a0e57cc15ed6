"""`experts_implementation="quack_aot"`. What we cannot serve runs transformers' default."""

import sys
import warnings
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .forward import run_experts
from .match import HOME

IMPLEMENTATION = "quack_aot"
FP8_HOME = "transformers.integrations.finegrained_fp8"
"""Its experts look the same name up in a registry of their own."""


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    out = run_experts(module, hidden_states, top_k_index, top_k_weights)
    if not isinstance(out, str):
        return out
    default = default_of(sys.modules[HOME].ALL_EXPERTS_FUNCTIONS, module, out)
    return default(module, hidden_states, top_k_index, top_k_weights)


def fp8_experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    registry = sys.modules[FP8_HOME].ALL_FP8_EXPERTS_FUNCTIONS
    default = default_of(registry, module, "its weights are FP8")
    return default(module, hidden_states, top_k_index, top_k_weights)


def default_of(registry: Any, module: Any, reason: str) -> Any:
    if not is_dynamo_compiling():
        warnings.warn(f"{type(module).__name__} is left to transformers: {reason}", stacklevel=2)
    return registry["auto" if "auto" in registry else "grouped_mm"]


def register(home: Any) -> None:
    """`home` is either module. In an old transformers it has no registry, and must still load."""
    name, function = "ALL_EXPERTS_FUNCTIONS", experts_forward
    if home.__name__ == FP8_HOME:
        name, function = "ALL_FP8_EXPERTS_FUNCTIONS", fp8_experts_forward
    if hasattr(home, name):
        getattr(home, name).register(IMPLEMENTATION, function)
