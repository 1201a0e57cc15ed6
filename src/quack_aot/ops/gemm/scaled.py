"""The GEMM of FP8 operands with scales."""

from typing import Any

import torch
from torch import Tensor

from ...core import formats
from ...core.config import GemmConfig, SplitKMode
from ...core.epilogues import LINEAR
from ..quack_arguments import accept_defaults
from .gradients import REFUSED
from .op import GemmOp
from .operators import GemmOperators

INPUTS = "scale_a", "scale_b", "bias", "cu_seqlens_m"
SCALED = GemmOperators(
    GemmOp(name="gemm_scaled", epilogues=(LINEAR,), form=formats.SCALED, inputs=INPUTS), REFUSED
)


def gemm_scaled(
    A: Tensor,
    B: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    out: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = torch.bfloat16,
    *,
    use_fast_accum: bool = False,
    cu_seqlens_m: Tensor | None = None,
    dynamic_scheduler: bool = False,
    split_k: int | None = None,
    split_k_mode: SplitKMode = SplitKMode.SERIAL,
    config: GemmConfig | None = None,
    **others: Any,
) -> Tensor:
    """(A * scale_a) @ (B * scale_b) + bias, with each 128 of K added up in fp32; see `gemm`.

    Args:
        A: (M, K) or (L, M, K), in e4m3 or e5m2.
        B: (K, N) or (L, K, N), in e4m3, or in e5m2 if A is not. It is fastest as `weight.mT`.
        scale_a: One element, (M, 1), (M, K / 128) or (M / 128, K / 128), rounded up, in fp32, bf16
            or e8m0. It has A's number of dimensions; one for each row may lack K's.
        scale_b: Likewise: one element, (1, N), (K / 128, N) or (K / 128, N / 128).
        out_dtype: bf16, fp16 or fp32. The default yields to `out`'s.
        use_fast_accum: Let the tensor cores sum all of K, which is quicker, and drops low bits.
            It has no effect on scales that change along K, on groups, or on small problems.
    """
    if others:
        accept_defaults(others, {"cu_seqlens_k": None, "A_idx": None})
    arguments = {
        "A": A,
        "B": B,
        "scale_a": scale_a,
        "scale_b": scale_b,
        "out": out,
        "bias": bias,
        "cu_seqlens_m": cu_seqlens_m,
    }
    options = {
        "out_dtype": None if out_dtype == torch.bfloat16 and out is not None else out_dtype,
        "config": config,
        "split_k": split_k,
        "split_k_mode": split_k_mode,
        "dynamic_scheduler": dynamic_scheduler,
        "use_fast_accum": use_fast_accum,
    }
    return SCALED.call(arguments, options)["out"]
