"""`gemm_run.run` and `fused_run.run` for tensors that hold no data, and may have symbolic sizes.

A call is checked on its example sizes, which adds no guard. The real call is checked again.
"""

from typing import Any

import torch
from torch import Tensor

from ..runtime.tensors import Layout
from . import fused_call, fused_run, gemm_call, gemm_run
from .fused_call import Fusion
from .side import NO_SIDE, Side


def examples(arguments: dict[str, Any]) -> dict[str, Layout] | None:
    """The tensors' layouts, or None if a size depends on data, and so has no example."""
    layouts = {}
    for name, x in arguments.items():
        if isinstance(x, Tensor):
            shape, strides = (tuple(map(example, sizes)) for sizes in (x.shape, x.stride()))
            if None in shape + strides:
                return None
            device = getattr(x, "fake_device", x.device)
            layouts[name] = Layout(Tensor, shape, strides, x.dtype, device, 0, False)
    return layouts


def example(size: Any) -> Any:
    return size.node.hint if isinstance(size, torch.SymInt) else size


def product_shape(A: Tensor, B: Tensor, side: Side) -> tuple[int, ...]:
    batch: tuple[int, ...]
    (m, k), batch, index = A.shape[-2:], A.shape[:-2] or B.shape[:-2], side.A_idx
    if side.cu_seqlens_k is not None:
        batch, k = (side.cu_seqlens_k.shape[0] - 1,), k if index is None else index.shape[0]
    elif side.cu_seqlens_m is not None or index is not None:
        batch, m = (), m if index is None else index.shape[0]
    if (same_k := k == B.shape[-2]) is not True:
        torch._check(same_k, lambda: f"A has shape {A.shape} and B {B.shape}: their K differs")
    return *batch, m, B.shape[-1]


def gemm(A: Tensor, B: Tensor, out: Tensor | None, *others: Any, side: Side = NO_SIDE) -> Tensor:
    *extras, out_dtype, _ = others
    if layouts := examples(gemm_run.named(A, B, out, *extras, *side)):
        gemm_call.check_tensors(layouts, out_dtype)
    out_dtype = out_dtype or (A.dtype if side.scale_a is None else torch.bfloat16)
    return A.new_empty(product_shape(A, B, side), dtype=out_dtype) if out is None else out


def fused(*arguments: Any, side: Side = NO_SIDE) -> tuple[Tensor | None, Tensor]:
    *given, options, _ = arguments
    (A, B, B_up, C, _, _, out, post), fusion = given, Fusion(*options)
    fused_call.check_fusion(fusion)
    if layouts := examples(fused_run.named(fusion, (*given, *side))):
        fused_call.check_tensors(layouts, fusion)
    shapes = fused_call.result_shapes(product_shape(A, B, side), fusion, B_up is not None)
    if out is None and fusion.store_preact:
        out = A.new_empty(shapes[0], dtype=fusion.out_dtype)
    if post is None:
        dtype = fusion.postact_dtype or (C if fusion.backward else A).dtype
        post = A.new_empty(shapes[1], dtype=dtype)
    return out, post
