"""The GEMM of FP8 operands with scales."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..core.config import GemmConfig, SplitKMode
from . import library
from .encoding import encode_request
from .gemm import refuse
from .gemm_call import check_tensor_types
from .gemm_run import run
from .routing import direct
from .side import Side


def gemm_scaled(
    A: Tensor,
    B: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    out: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = torch.bfloat16,
    *,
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
        scale_a: fp32: one element, (M, 1), (M, K / 128) or (M / 128, K / 128), rounded up. It has
            A's number of dimensions, or lacks K's.
        scale_b: Likewise: one element, (1, N), (K / 128, N) or (K / 128, N / 128).
        out_dtype: bf16, fp16 or fp32. The default yields to `out`'s.
    """
    if others:
        refuse({x: y for x, y in others.items() if y is not None or x not in Side._fields})
    request = config, split_k, split_k_mode, dynamic_scheduler
    out_dtype = None if out_dtype == torch.bfloat16 and out is not None else out_dtype
    is_direct = direct(A, B, scale_a, scale_b, out, bias, cu_seqlens_m)
    if scale_a is None or scale_b is None or not (is_direct or is_dynamo_compiling()):
        required = {"A": A, "B": B, "scale_a": scale_a, "scale_b": scale_b}
        check_tensor_types(required, out=out, bias=bias, cu_seqlens_m=cu_seqlens_m)
    if is_direct:
        side = Side(cu_seqlens_m, None, None, scale_a, scale_b)
        return run(A, B, out, None, bias, 1.0, 0.0, out_dtype, request, side)
    arguments = A, B, scale_a, scale_b, bias, cu_seqlens_m, out_dtype, encode_request(request)
    if out is None:
        return library.gemm_scaled(*arguments)
    library.gemm_scaled_out(out, *arguments)
    return out
