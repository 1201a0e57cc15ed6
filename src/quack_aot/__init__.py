"""GPU kernels for PyTorch, tuned and compiled ahead of time.

Names load on first use, so that the generator can import `quack_aot.core` without torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .core.config import GemmConfig, SplitKMode
    from .core.errors import DriverError, PackError, QuackError, UnsupportedDeviceError
    from .ops.explain import explain
    from .ops.fused import gemm_act, gemm_dact, gemm_dgated, gemm_gated
    from .ops.gemm import gemm, gemm_add, gemm_add_inplace, gemm_tuned
    from .ops.invariance import batch_invariant

__version__ = "0.1.0"
__all__ = [
    "DriverError",
    "GemmConfig",
    "PackError",
    "QuackError",
    "SplitKMode",
    "UnsupportedDeviceError",
    "batch_invariant",
    "explain",
    "gemm",
    "gemm_act",
    "gemm_add",
    "gemm_add_inplace",
    "gemm_dact",
    "gemm_dgated",
    "gemm_gated",
    "gemm_tuned",
]
_HOMES = ("core.config", "core.errors", "ops.gemm", "ops.fused", "ops.invariance", "ops.explain")


def __getattr__(name: str) -> Any:
    for home in _HOMES if name in __all__ else ():
        module = importlib.import_module(f".{home}", __name__)
        if hasattr(module, name):
            return globals().setdefault(name, getattr(module, name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
