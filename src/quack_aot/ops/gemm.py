"""The GEMM ops."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..core.config import GemmConfig, SplitKMode
from . import library
from .encoding import encode_request, encode_scale
from .gemm_call import check_types
from .gemm_run import Scale, run
from .halves import run_concatenated
from .routing import autocasting, direct
from .side import Side, grouping_of, side_of


def gemm(
    A: Tensor,
    B: Tensor,
    out: Tensor | None = None,
    bias: Tensor | None = None,
    alpha: Scale = 1.0,
    out_dtype: torch.dtype | None = None,
    *,
    cu_seqlens_m: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    A_idx: Tensor | None = None,
    dynamic_scheduler: bool = False,
    concat_layout: Sequence[str] | None = None,
    split_k: int | None = None,
    split_k_mode: SplitKMode = SplitKMode.SERIAL,
    config: GemmConfig | None = None,
    **others: Any,
) -> Tensor:
    """alpha * A @ B + bias, accumulated in fp32.

    Args:
        A: (M, K) or (L, M, K), bf16 or fp16, with any strides.
        B: (K, N) or (L, K, N), in A's dtype. A 2-D operand is shared by the batch.
        out: Where to put the result. It must not overlap an input.
        bias: (N,) or (L, N), in A's dtype or fp32.
        alpha: A float, or an fp32 tensor of one element on the same device.
        out_dtype: A's dtype, which is the default, or fp32.
        cu_seqlens_m: L + 1 offsets on the device, which share A's rows out among B's L matrices.
            The result is (M, N). Rows in no group are zeros, or in `out` are left alone.
        cu_seqlens_k: Likewise, they cut K, of a 2-D A and B. The result is (L, M, N).
        A_idx: Stand A[A_idx] for A; with `cu_seqlens_k`, A[:, A_idx]. An index that is out of
            range, or negative, reads zeros.
        dynamic_scheduler: Let a persistent kernel's blocks draw tiles from a counter, which is
            faster while another stream holds some of the SMs.
        concat_layout: Which of "B", "bias", "C" and "out" hold [gate; up] along their
            non-contiguous dimension, where the product has them interleaved. Each costs a copy.
        split_k: Cut K into this many parts. None lets the table choose.
        split_k_mode: How parts are summed when they do not fit one cluster.
        config: Force a baked kernel.
    """
    if others:
        refuse(others)
    request = config, split_k, split_k_mode, dynamic_scheduler
    alone = out is bias is cu_seqlens_m is cu_seqlens_k is A_idx is None and not concat_layout
    if alone and type(alpha) is float and direct(A, B) and not autocasting():
        return run(A, B, None, None, None, alpha, 0.0, out_dtype, request)
    side = side_of(cu_seqlens_m, cu_seqlens_k, A_idx)
    arguments = A, B, out, None, bias, alpha, 0.0, out_dtype, request, side
    return (
        run_concatenated(route, concat_layout, *arguments) if concat_layout else route(*arguments)
    )


gemm_tuned = gemm


def gemm_add(
    A: Tensor,
    B: Tensor,
    C: Tensor,
    out: Tensor | None = None,
    bias: Tensor | None = None,
    alpha: Scale = 1.0,
    beta: Scale = 1.0,
    out_dtype: torch.dtype | None = None,
    *,
    cu_seqlens_m: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    A_idx: Tensor | None = None,
    dynamic_scheduler: bool = False,
    concat_layout: Sequence[str] | None = None,
    split_k: int | None = None,
    split_k_mode: SplitKMode = SplitKMode.SERIAL,
    config: GemmConfig | None = None,
    **others: Any,
) -> Tensor:
    """alpha * A @ B + bias + beta * C; see `gemm`.

    C has the result's shape, in A's dtype or fp32. It may be `out` itself. With a beta of 0 it is
    not read.
    """
    if others:
        refuse(others)
    request = config, split_k, split_k_mode, dynamic_scheduler
    side = side_of(cu_seqlens_m, cu_seqlens_k, A_idx)
    arguments = A, B, out, C, bias, alpha, beta, out_dtype, request, side
    return (
        run_concatenated(route, concat_layout, *arguments) if concat_layout else route(*arguments)
    )


def gemm_add_inplace(
    A: Tensor,
    B: Tensor,
    out: Tensor,
    bias: Tensor | None = None,
    alpha: Scale = 1.0,
    beta: Scale = 1.0,
    **options: Any,
) -> Tensor:
    """out = alpha * A @ B + bias + beta * out. It takes the keyword options of `gemm`."""
    if out is None:
        raise TypeError("out must be a tensor, got None")
    return gemm_add(A, B, out, out, bias, alpha, beta, **options)


def refuse(others: dict[str, Any]) -> None:
    """Accept QuACK's arguments that change nothing here, and refuse any other by name."""
    for name in others:
        if name != "tuned":
            raise TypeError(f"this GEMM of quack_aot does not support the argument {name!r}")


def route(
    A: Tensor,
    B: Tensor,
    out: Tensor | None,
    C: Tensor | None,
    bias: Tensor | None,
    alpha: Scale,
    beta: Scale,
    out_dtype: torch.dtype | None,
    request: tuple[Any, ...],
    side: Side | None = None,
) -> Tensor:
    """`gemm_run.run`, through the dispatcher if the call needs it."""
    if direct(A, B, out, C, bias, alpha, beta, *side or ()) and not autocasting():
        return run(A, B, out, C, bias, alpha, beta, out_dtype, request, side)
    if not is_dynamo_compiling():
        check_types(A=A, B=B, out=out, C=C, bias=bias, **side._asdict() if side else {})
    alpha_tensor, alpha = encode_scale("alpha", alpha)
    beta_tensor, beta = encode_scale("beta", beta)
    terms = bias, alpha_tensor, beta_tensor, alpha, beta, out_dtype, encode_request(request)
    ops, first = (library.DENSE, ()) if side is None else (library.GROUPED, grouping_of(side))
    if out is None:
        return ops.gemm(*first, A, B, C, *terms)
    if C is out:
        ops.gemm_add_inplace(*first, out, A, B, *terms)
    else:
        ops.gemm_out(*first, out, A, B, C, *terms)
    return out
