"""The arguments and names of QuACK 0.6.5 that we have no use for, or spell otherwise."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

GEMM_DEFAULTS = {
    "batch_idx_permute": None,
    "rounding_mode": 0,  # to the nearest
    "sr_seed": 0,
    "out_quant_dim": -1,
    "out_transposed": False,
    "out_per_tensor_scale": None,
    # Of its `gemm_tuned`.
    "C": None,
    "beta": 1.0,
    "add_to_output": False,
    **dict.fromkeys(("SFA", "SFB", "SFD", "SFDCol", "sfd_norm_const"), None),
    **dict.fromkeys(("bs_format_a", "bs_format_b"), None),
}
LAYERNORM_DEFAULTS = {"return_rstd": False, "return_mean": False}


def accept_defaults(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    """Refuse, by name, each argument that is unknown or is not at QuACK's default."""
    for name, value in given.items():
        if name == "tuned":
            continue
        if name not in defaults:
            raise TypeError(f"this function does not support the argument {name!r}")
        if isinstance(value, Tensor) or value != defaults[name]:
            raise TypeError(
                f"this function does not support the argument {name!r}, except at its default, "
                f"{defaults[name]!r}"
            )


def own_activation(name: str | None) -> str | None:
    return "gelu" if name == "gelu_erf" else name
