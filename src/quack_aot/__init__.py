"""GPU kernels for PyTorch, tuned and compiled ahead of time.

Names load on first use, so that the generator can import `quack_aot.core` without torch. Where
torch is already imported, the operators are registered at once: a saved program needs them.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from .core.imports import after_import as _after_import

if TYPE_CHECKING:
    from .core.config import GemmConfig, SplitKMode
    from .core.errors import DriverError, PackError, QuackError, UnsupportedDeviceError
    from .nn.experts import experts_func
    from .nn.linear import Linear, linear_func
    from .nn.linear_cross_entropy import chunked_linear_cross_entropy
    from .nn.mlp import MLP, mlp_func
    from .nn.moe import MoE
    from .nn.norm import LayerNorm, RMSNorm
    from .ops.experts.topk import topk
    from .ops.explain import explain
    from .ops.gemm.activated import gemm_act, gemm_dact, gemm_dgated, gemm_gated
    from .ops.gemm.normed import gemm_norm_act, gemm_norm_gated, gemm_rms
    from .ops.gemm.plain import gemm, gemm_add, gemm_add_inplace, gemm_tuned
    from .ops.gemm.scaled import gemm_scaled
    from .ops.heads.rotary import apply_rotary_emb
    from .ops.invariance import batch_invariant
    from .ops.packed.weight import PackedWeight, pack_weight
    from .ops.quantize.fp8 import quantize_fp8
    from .ops.rows.cross_entropy import cross_entropy
    from .ops.rows.norm import layernorm, rmsnorm
    from .ops.rows.softmax import softmax
    from .patching.packed.loading import load_pretrained
    from .patching.packed.quantize import quantize
    from .patching.patch import patch, unpatch
    from .runtime.inspection import preload, trace_kernel

__version__ = "0.1.0"
__all__ = [
    "MLP",
    "DriverError",
    "GemmConfig",
    "LayerNorm",
    "Linear",
    "MoE",
    "PackError",
    "PackedWeight",
    "QuackError",
    "RMSNorm",
    "SplitKMode",
    "UnsupportedDeviceError",
    "apply_rotary_emb",
    "batch_invariant",
    "chunked_linear_cross_entropy",
    "cross_entropy",
    "experts_func",
    "explain",
    "gemm",
    "gemm_act",
    "gemm_add",
    "gemm_add_inplace",
    "gemm_dact",
    "gemm_dgated",
    "gemm_gated",
    "gemm_norm_act",
    "gemm_norm_gated",
    "gemm_rms",
    "gemm_scaled",
    "gemm_tuned",
    "layernorm",
    "linear_func",
    "load_pretrained",
    "mlp_func",
    "pack_weight",
    "patch",
    "preload",
    "quantize",
    "quantize_fp8",
    "rmsnorm",
    "softmax",
    "topk",
    "trace_kernel",
    "unpatch",
]
_WITHOUT_TORCH = ("core.config", "core.errors")
_WITH_OPERATORS = (
    "ops.gemm.plain",
    "ops.gemm.activated",
    "ops.gemm.normed",
    "ops.gemm.scaled",
    "ops.rows.softmax",
    "ops.rows.norm",
    "ops.rows.cross_entropy",
    "ops.heads.rotary",
    "ops.experts.topk",
    "ops.quantize.fp8",
    "ops.packed.weight",
    "nn.linear",
    "nn.mlp",
    "nn.experts",
    "nn.decoding.operator",
    "nn.linear_cross_entropy",
)
_OTHERS = (
    "ops.invariance",
    "nn.moe",
    "nn.norm",
    "runtime.inspection",
    "ops.explain",
    "patching.patch",
    "patching.packed.quantize",
    "patching.packed.loading",
)


def register_operators() -> None:
    """Declare every `quack_aot::` operator to PyTorch."""
    for home in _WITH_OPERATORS:
        importlib.import_module(f".{home}", __name__)


def __getattr__(name: str) -> Any:
    for home in (*_WITHOUT_TORCH, *_WITH_OPERATORS, *_OTHERS) if name in __all__ else ():
        if home not in _WITHOUT_TORCH:
            register_operators()
        module = importlib.import_module(f".{home}", __name__)
        found = getattr(module, name, None)
        if getattr(found, "__module__", None) == module.__name__:  # and did not only import it
            return globals().setdefault(name, found)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _register_experts(home: Any) -> None:
    """Give transformers `experts_implementation="quack_aot"`."""
    register_operators()
    importlib.import_module(".patching.experts.hook", __name__).register(home)


if "torch" in sys.modules:
    register_operators()
_after_import("transformers.integrations.moe", _register_experts)
_after_import("transformers.integrations.finegrained_fp8", _register_experts)
