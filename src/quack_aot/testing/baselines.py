"""A GEMM problem as a PyTorch user writes it, for timing. A gated weight holds [gate; up]."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core import activations, epilogues
from ..core.epilogue import Epilogue
from ..core.errors import QuackError
from ..ops.gemm.definition import Activation, evaluate

Operands = Mapping[str, Tensor]
"""One call's tensors, by the names of our function's arguments."""


def check_torch(what: str) -> None:
    if torch.__version__ < "2.8":
        lack = f"torch {torch.__version__} has no GEMM with {what} to time ours against"
        raise QuackError(f"{lack}: use torch 2.8 or later")


def gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def swiglu_apart(a: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    """Its activation runs on contiguous tensors, which PyTorch does faster."""
    return F.silu(a @ gate) * (a @ up)


def gelu_backward(grad: Tensor, x: Operands) -> Tensor:
    return torch.ops.aten.gelu_backward(grad.view(x["A"].dtype), x["PreAct"], approximate="tanh")


def swiglu_backward(grad: Tensor, x: Operands) -> tuple[Tensor, Tensor]:
    """Autograd would have kept silu(gate). Our second output stands in for it."""
    grad, kept = grad.view(x["A"].dtype), x["postact_out"]
    gate, up = x["PreAct"].view(2, *kept.shape)
    return torch.ops.aten.silu_backward(grad * up, gate), grad * kept


def with_row_scales(backward: Callable[[Tensor, Operands], Any], grad: Tensor, x: Operands) -> Any:
    grad, kept = grad.view(x["A"].dtype), x["postact_out"]
    scale = x["colvec_scale"].to(grad.dtype)[:, None]
    return backward(grad * scale, x), kept * scale, (grad * kept).sum(-1, dtype=torch.float32)


HAND_WRITTEN: dict[Epilogue, Callable[[Tensor, Operands], Any]] = {
    epilogues.LINEAR: lambda sums, x: sums.to(x["out"].dtype),
    epilogues.ACT: lambda sums, _: gelu(sums),
    epilogues.GATED: lambda sums, _: swiglu(sums),
    epilogues.DACT: gelu_backward,
    epilogues.DGATED: swiglu_backward,
    epilogues.COLVEC_DACT: functools.partial(with_row_scales, gelu_backward),
    epilogues.COLVEC_DGATED: functools.partial(with_row_scales, swiglu_backward),
}
"""Any other epilogue runs its definition."""


class TimedActivation(Activation):
    """PyTorch's own kernels for the two activations that are timed."""

    def __call__(self, x: Tensor) -> Tensor:
        return swiglu(x) if self.name in activations.GATED else gelu(x)


def eager_epilogue(epilogue: Epilogue, activation: str | None) -> Callable[[Tensor, Operands], Any]:
    """A function of the 16-bit product and the call's tensors."""
    timed = TimedActivation(activation)
    return HAND_WRITTEN.get(epilogue, lambda sums, x: evaluate(epilogue, sums, x, timed))


def grouped_product(x: Operands, varlen: str, ends: Tensor) -> Tensor:
    """fp16 runs as bf16, as PyTorch would loop over its groups."""
    a, b = x["A"], x["B"]
    if "A_idx" in x:
        a = a[x["A_idx"]] if varlen == "m" else a.mT[x["A_idx"]].mT
    a, b = a.view(torch.bfloat16), b.view(torch.bfloat16)
    return torch._grouped_mm(a, b if varlen == "k" or b.dim() == 3 else b[None], ends)


def scaled_gemm(x: Operands, rows: Tensor, cols: Tensor, ends: Tensor | None, fast: bool) -> Any:
    """With an up weight, it is two products and SwiGLU."""
    products = scaled_products(x["A"], x["B"], rows, cols, ends, fast)
    if "B_up" not in x:
        return products
    ups = scaled_products(x["A"], x["B_up"], rows, cols, ends, fast)
    return [F.silu(gate) * up for gate, up in zip(products, ups, strict=True)]


def scaled_products(
    a: Tensor, b: Tensor, rows: Tensor, cols: Tensor, ends: Tensor | None, fast: bool
) -> list[Tensor]:
    """PyTorch gets a scale for each row and column, whatever ours are, and writes bf16."""
    a, b = (y if y.dim() == 3 else y[None] for y in (a, b))
    wanted: Any = {"out_dtype": torch.bfloat16, "use_fast_accum": fast}
    if ends is not None:
        return [torch._scaled_grouped_mm(a[0], b, rows[0, :, 0], cols[:, 0], ends, **wanted)]
    return [torch._scaled_mm(*each, **wanted) for each in zip(a, b, rows, cols, strict=True)]
