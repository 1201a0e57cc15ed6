"""GPU kernels for PyTorch, tuned and compiled ahead of time.

Names load on first use, so that the generator can import `quack_aot.core` without torch. Where
torch is already imported, the operators are registered at once: a saved program needs them.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .core.config import GemmConfig, SplitKMode
    from .core.errors import DriverError, PackError, QuackError, UnsupportedDeviceError
    from .nn.linear import Linear, linear_func
    from .nn.linear_cross_entropy import chunked_linear_cross_entropy
    from .nn.mlp import MLP, mlp_func
    from .nn.norm import LayerNorm, RMSNorm
    from .nn.patch import patch
    from .ops.explain import explain
    from .ops.fused import gemm_act, gemm_dact, gemm_dgated, gemm_gated
    from .ops.gemm import gemm, gemm_add, gemm_add_inplace, gemm_tuned
    from .ops.invariance import batch_invariant
    from .ops.rows.cross_entropy import cross_entropy
    from .ops.rows.norm import layernorm, rmsnorm
    from .ops.rows.softmax import softmax
    from .ops.scaled import gemm_scaled
    from .runtime.inspection import preload, trace_kernel

__version__ = "0.1.0"
__all__ = [
    "MLP",
    "DriverError",
    "GemmConfig",
    "LayerNorm",
    "Linear",
    "PackError",
    "QuackError",
    "RMSNorm",
    "SplitKMode",
    "UnsupportedDeviceError",
    "batch_invariant",
    "chunked_linear_cross_entropy",
    "cross_entropy",
    "explain",
    "gemm",
    "gemm_act",
    "gemm_add",
    "gemm_add_inplace",
    "gemm_dact",
    "gemm_dgated",
    "gemm_gated",
    "gemm_scaled",
    "gemm_tuned",
    "layernorm",
    "linear_func",
    "mlp_func",
    "patch",
    "preload",
    "rmsnorm",
    "softmax",
    "trace_kernel",
]
_HOMES = (
    "core.config",
    "core.errors",
    "operators",  # first of those that need torch
    "nn.mlp",
    "ops.gemm",
    "ops.fused",
    "ops.scaled",
    "ops.invariance",
    "nn.linear",
    "nn.norm",
    "runtime.inspection",
    "ops.explain",
    "nn.patch",
)


def __getattr__(name: str) -> Any:
    for home in _HOMES if name in __all__ else ():
        module = importlib.import_module(f".{home}", __name__)
        if hasattr(module, name):
            return globals().setdefault(name, getattr(module, name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if "torch" in sys.modules:
    importlib.import_module(".operators", __name__)
