"""An MLP's activation: its options, and the pass that applies it alone."""

import math
from typing import Any

import torch
from torch import Tensor

from ..core.activations import GATED, activate, gelu_sigmoid_approx
from ..ops.arguments import DTYPE_NAMES
from ..ops.gemm import quick_gelu
from ..ops.gemm.activated import ACT, gemm_act
from ..ops.gemm.checks import epilogue_for
from .children import is_plain
from .launch import rows_of
from .linear import shaped_like

Activation = tuple[str | None, float | None, bool]
"""Its name, its limit, and whether gate and up are halves, not interleaved."""


def in_halves(concat: bool, w_up: Any, b_up: Any) -> bool:
    if concat and w_up is not None:
        raise ValueError("concat_layout says that weight1 holds up too, but weight_up is given")
    if b_up is not None and w_up is None:
        raise ValueError("bias_up is given without weight_up")
    return bool(concat) or w_up is not None


def check_activation(activation: str | None, limit: float | None, halves: bool) -> None:
    if activation == quick_gelu.NAME:
        quick_gelu.check_options(limit, ())
    else:
        epilogue_for(ACT.op.epilogues, {"activation": activation, "limit": limit})
    if halves and activation not in GATED:
        raise ValueError(f"concat_layout and weight_up need a gated activation, not {activation}")


def activated(pre: Tensor, act: Activation) -> Tensor:
    """It is computed in fp32 and rounded once."""
    activation, limit, concat_layout = act
    if is_plain(pre) and pre.dtype in DTYPE_NAMES:
        # A GEMM of no depth is one pass, and saves no fp32 tensor for the backward pass.
        rows = rows_of(pre)
        a, b = pre.new_empty(rows.shape[0], 0), pre.new_empty(0, rows.shape[1])
        halves = ("C",) if concat_layout else ()
        options: Any = {"store_preact": False, "concat_layout": halves, "limit": limit}
        return shaped_like(pre, gemm_act(a, b, rows, None, activation, **options)[1])
    wide = pre.to(torch.promote_types(pre.dtype, torch.float32))
    inputs = [wide]
    if concat_layout:
        inputs = list(wide.chunk(2, -1))
    elif activation in GATED:
        inputs = [wide[..., ::2], wide[..., 1::2]]
    if activation == quick_gelu.NAME:
        return gelu_sigmoid_approx(wide).to(pre.dtype)
    return activate(activation, inputs, limit or math.inf).to(pre.dtype)
