"""The GEMMs with a fused activation, or its derivative."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...core import epilogues
from ...core.config import GemmConfig, SplitKMode
from ..arguments import DTYPE_NAMES
from ..quack_arguments import GEMM_DEFAULTS, accept_defaults, own_activation
from . import quick_gelu
from .gradients import FROM_PREACT
from .op import GemmOp
from .operators import GemmOperators
from .plain import Scale

ACT = GemmOperators(
    GemmOp(name="gemm_act", epilogues=(epilogues.ACT, epilogues.GATED)), FROM_PREACT
)
DACT = GemmOperators(GemmOp(name="gemm_dact", epilogues=(epilogues.DACT, epilogues.DGATED)))
COLVEC_DACT = GemmOperators(
    GemmOp(name="gemm_colvec_dact", epilogues=(epilogues.COLVEC_DACT, epilogues.COLVEC_DGATED))
)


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
        accept_defaults(others, GEMM_DEFAULTS)
    arguments = {
        "A": A,
        "B": B,
        "B_up": B_up,
        "C": C,
        "bias": bias,
        "alpha": alpha,
        "preact_out": preact_out,
        "postact_out": postact_out,
    }
    if not (cu_seqlens_m is cu_seqlens_k is A_idx is None):
        arguments.update(cu_seqlens_m=cu_seqlens_m, cu_seqlens_k=cu_seqlens_k, A_idx=A_idx)
    options = {
        "store_preact": store_preact,
        "activation": own_activation(activation),
        "limit": limit,
        "concat_layout": tuple(concat_layout or ()),
        "out_dtype": out_dtype,
        "postact_dtype": postact_dtype,
        "config": config,
        "split_k": split_k,
        "split_k_mode": split_k_mode,
        "dynamic_scheduler": dynamic_scheduler,
    }
    if activation == quick_gelu.NAME:
        results = quick_gelu.forward(ACT, arguments, options)
    else:
        results = ACT.call(arguments, options)
    return results["preact_out"], results["postact_out"]


def gemm_dact(
    A: Tensor,
    B: Tensor,
    PreAct: Tensor,
    activation: str | None = None,
    dx_out: Tensor | None = None,
    postact_out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    postact_dtype: torch.dtype | None = None,
    colvec_scale: Tensor | None = None,
    colvec_reduce: bool = False,
    *,
    colvec_out: Tensor | None = None,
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
) -> tuple[Tensor, ...]:
    """(the gradient of PreAct, activation(PreAct)), where A @ B is the activation's gradient.

    With a gated activation, PreAct and its gradient are interleaved, and twice as wide as A @ B.
    `concat_layout=("out",)` gives the gradient as [gate; up]; otherwise `dx_out` may be PreAct.

    Args:
        colvec_scale: (M,) or (L, M), in fp32 or 16 bits: a factor for each row of both results.
        colvec_reduce: Also return, in fp32, each row's sum of activation(PreAct) * (A @ B), with
            no factor in it. That is the gradient of `colvec_scale`.
        colvec_out: Where to put those sums, which are then returned. It must be contiguous.
    """
    if others:
        accept_defaults(others, GEMM_DEFAULTS)
    arguments = {"A": A, "B": B, "PreAct": PreAct, "dx_out": dx_out, "postact_out": postact_out}
    if not (cu_seqlens_m is cu_seqlens_k is A_idx is None):
        arguments.update(cu_seqlens_m=cu_seqlens_m, cu_seqlens_k=cu_seqlens_k, A_idx=A_idx)
    options = {
        "activation": own_activation(activation),
        "limit": limit,
        "concat_layout": tuple(concat_layout or ()),
        "out_dtype": out_dtype,
        "postact_dtype": postact_dtype,
        "config": config,
        "split_k": split_k,
        "split_k_mode": split_k_mode,
        "dynamic_scheduler": dynamic_scheduler,
    }
    operators, reduces = DACT, colvec_reduce or colvec_out is not None
    if reduces or colvec_scale is not None:
        if isinstance(colvec_scale, Tensor) and colvec_scale.dtype in DTYPE_NAMES:
            colvec_scale = colvec_scale.float()
        arguments.update(colvec_scale=colvec_scale, colvec_out=colvec_out)
        operators, options["colvec_reduce"] = COLVEC_DACT, bool(reduces)
    if activation == quick_gelu.NAME:
        results = quick_gelu.backward(operators, arguments, options)
    else:
        results = operators.call(arguments, options)
    if reduces:
        return results["dx_out"], results["postact_out"], results["colvec_out"]
    return results["dx_out"], results["postact_out"]


gemm_gated = gemm_act
gemm_dgated = gemm_dact
