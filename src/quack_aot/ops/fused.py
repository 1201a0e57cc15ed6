"""The GEMMs with a fused activation, or its derivative."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..core.config import GemmConfig, SplitKMode
from . import fused_run, library
from .encoding import encode_request, encode_scale
from .fused_call import Fusion, check_fusion
from .gemm import refuse
from .gemm_call import check_types
from .gemm_run import Scale
from .routing import autocasting, direct
from .side import Side, grouping_of, side_of


def gemm_act(
    A: Tensor,
    B: Tensor,
    C: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
    alpha: Scale = 1.0,
    preact_out: Tensor | None = None,
    postact_out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    postact_dtype: torch.dtype | None = None,
    *,
    store_preact: bool = True,
    B_up: Tensor | None = None,
    concat_layout: Sequence[str] | None = None,
    limit: float | None = None,
    cu_seqlens_m: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    A_idx: Tensor | None = None,
    dynamic_scheduler: bool = False,
    split_k: int | None = None,
    split_k_mode: SplitKMode = SplitKMode.SERIAL,
    config: GemmConfig | None = None,
    **others: Any,
) -> tuple[Tensor | None, Tensor]:
    """(preact, activation(preact)), where preact = alpha * A @ B + bias + C; see `gemm`.

    The activation sees the fp32 sum. A gated one takes the even columns as its gate and the odd
    ones as up, so its result is half as wide.

    Args:
        store_preact: If false, and there is no `preact_out`, the first result is None.
        B_up: The up weight, in B's shape. B is then the gate's.
        concat_layout: Which of "B", "bias" and "C" hold [gate; up] along N. The pre-activation
            stays interleaved.
        limit: For `swiglu_oai`: clamp the gate from above, and up from both sides.
    """
    if others:
        refuse(others)
    concat = tuple(concat_layout or ())
    options = False, activation, limit, concat, store_preact, out_dtype, postact_dtype
    request = config, split_k, split_k_mode, dynamic_scheduler
    side = side_of(cu_seqlens_m, cu_seqlens_k, A_idx)
    return route(A, B, B_up, C, bias, alpha, preact_out, postact_out, options, request, side)


def gemm_dact(
    A: Tensor,
    B: Tensor,
    PreAct: Tensor,
    activation: str | None = None,
    dx_out: Tensor | None = None,
    postact_out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    postact_dtype: torch.dtype | None = None,
    *,
    concat_layout: Sequence[str] | None = None,
    limit: float | None = None,
    cu_seqlens_m: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    A_idx: Tensor | None = None,
    dynamic_scheduler: bool = False,
    split_k: int | None = None,
    split_k_mode: SplitKMode = SplitKMode.SERIAL,
    config: GemmConfig | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor]:
    """(the gradient of PreAct, activation(PreAct)), where A @ B is the activation's gradient.

    With a gated activation, PreAct and its gradient are interleaved, and twice as wide as A @ B.
    `concat_layout=("out",)` gives the gradient as [gate; up]; otherwise `dx_out` may be PreAct.
    """
    if others:
        refuse(others)
    options = True, activation, limit, tuple(concat_layout or ()), True, out_dtype, postact_dtype
    request = config, split_k, split_k_mode, dynamic_scheduler
    side = side_of(cu_seqlens_m, cu_seqlens_k, A_idx)
    dx, post = route(A, B, None, PreAct, None, 1.0, dx_out, postact_out, options, request, side)
    assert dx is not None
    return dx, post


gemm_gated = gemm_act
gemm_dgated = gemm_dact


def route(
    A: Tensor,
    B: Tensor,
    B_up: Tensor | None,
    C: Tensor | None,
    bias: Tensor | None,
    alpha: Scale,
    out: Tensor | None,
    post: Tensor | None,
    options: tuple[Any, ...],
    request: tuple[Any, ...],
    side: Side | None = None,
) -> tuple[Tensor | None, Tensor]:
    """`fused_run.run`, through the dispatcher if the call needs it."""
    if direct(A, B, B_up, C, bias, alpha, out, post, *side or ()) and not autocasting():
        return fused_run.run(A, B, B_up, C, bias, alpha, out, post, options, request, side)
    backward, activation, limit, concat, store, out_dtype, post_dtype = options
    alpha_tensor, alpha = encode_scale("alpha", alpha)
    if not is_dynamo_compiling():
        given = A, B, B_up, C, bias, alpha, out, post, *(side or ())
        check_types(**fused_run.named(fusion := Fusion(*options), given))
        check_fusion(fusion)
    inputs = (A, B, C) if backward else (A, B, B_up, C, bias, alpha_tensor, alpha, bool(store))
    rest = activation, limit, ",".join(concat), out_dtype, post_dtype, encode_request(request)
    ops, grouping = (library.DENSE, ()) if side is None else (library.GROUPED, grouping_of(side))
    if out is None and post is None:
        first, second = (ops.gemm_dact if backward else ops.gemm_act)(*grouping, *inputs, *rest)
    else:
        op = ops.gemm_dact_out if backward else ops.gemm_act_out
        first, second = op(*grouping, out, post, *inputs, *rest)
    return first if out is None and store else out, second if post is None else post
