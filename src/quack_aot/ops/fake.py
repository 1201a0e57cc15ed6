"""`gemm_run.run` and `fused_run.run` for tensors that hold no data, and may have symbolic sizes.

A call is checked on its example sizes, which adds no guard. The real call is checked again.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..runtime.tensors import Layout
from . import fused_call, gemm_call
from .fused_call import Fusion
from .fused_run import argument_names
from .gemm_run import EXTRAS


def examples(names: Iterable[str], arguments: Iterable[Any]) -> dict[str, Layout] | None:
    """The tensors' layouts, or None if a size depends on data, and so has no example."""
    layouts = {}
    for name, x in zip(names, arguments, strict=True):
        if isinstance(x, Tensor):
            shape, strides = (tuple(map(example, sizes)) for sizes in (x.shape, x.stride()))
            if None in shape + strides:
                return None
            device = getattr(x, "fake_device", x.device)
            layouts[name] = Layout(Tensor, shape, strides, x.dtype, device, 0, False)
    return layouts


def example(size: Any) -> Any:
    return size.node.hint if isinstance(size, torch.SymInt) else size


def product_shape(A: Tensor, B: Tensor) -> tuple[int, ...]:
    if (same_k := A.shape[-1] == B.shape[-2]) is not True:
        torch._check(same_k, lambda: f"A has shape {A.shape} and B {B.shape}: their K differs")
    return *(A.shape[:-2] or B.shape[:-2]), A.shape[-2], B.shape[-1]


def gemm(A: Tensor, B: Tensor, out: Tensor | None, *others: Any) -> Tensor:
    *extras, out_dtype, _ = others
    if layouts := examples(("A", "B", *EXTRAS), (A, B, out, *extras)):
        gemm_call.check_tensors(layouts, out_dtype)
    return A.new_empty(product_shape(A, B), dtype=out_dtype) if out is None else out


def fused(*arguments: Any) -> tuple[Tensor | None, Tensor]:
    *given, options, _ = arguments
    (A, B, B_up, C, _, _, out, post), fusion = given, Fusion(*options)
    fused_call.check_fusion(fusion)
    if layouts := examples(argument_names(fusion), given):
        fused_call.check_tensors(layouts, fusion)
    shapes = fused_call.result_shapes(product_shape(A, B), fusion, B_up is not None)
    if out is None and fusion.store_preact:
        out = A.new_empty(shapes[0], dtype=fusion.out_dtype)
    if post is None:
        dtype = fusion.postact_dtype or (C if fusion.backward else A).dtype
        post = A.new_empty(shapes[1], dtype=dtype)
    return out, post
