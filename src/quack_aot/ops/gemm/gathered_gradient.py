"""The gradient of a grouped weight that is held as (L, N, K), with no gathered copy of A.

The GEMM writes it through a transposed `out`. A compiled graph would turn that into a copy, so it
gets an operator of its own.
"""

from typing import Any

from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor

from ..registration import primitive
from ..routing import direct, needs_gradient


def may_write(A: Tensor, grad: Tensor, alpha: float | Tensor) -> bool:
    """Whether `gathered_gradient` takes this call. It has no derivative, and no sharding rule."""
    if type(A) is FunctionalTensor and type(grad) is FunctionalTensor:
        return not needs_gradient(A, grad, alpha if isinstance(alpha, Tensor) else None)
    return direct(A, grad, alpha)


def gathered_gradient(
    A: Tensor, grad: Tensor, offsets: Tensor, index: Tensor, alpha: float | Tensor
) -> Tensor:
    """alpha * grad.T @ A[index], over each group's rows."""
    alphas = (alpha, 1.0) if isinstance(alpha, Tensor) else (None, alpha)
    return (real if direct(A, grad) else OPERATOR)(A, grad, offsets, index, *alphas)


def fake(A: Tensor, grad: Tensor, offsets: Tensor, *others: Any) -> Tensor:
    return grad.new_empty(offsets.shape[0] - 1, grad.shape[1], A.shape[1])


def real(
    A: Tensor, grad: Tensor, offsets: Tensor, index: Tensor, on_device: Tensor | None, alpha: float
) -> Tensor:
    from .plain import GEMM  # noqa: PLC0415  (its gradient needs this module)

    out = fake(A, grad, offsets)
    operands = {"A": A.mT, "B": grad, "out": out.mT, "cu_seqlens_k": offsets, "A_idx": index}
    scalars = {"alpha": alpha if on_device is None else on_device, "beta": 0.0}
    GEMM.call(operands | scalars, {"out_dtype": None})
    return out


def count_flops(given: dict[str, Any]) -> int:
    return 2 * given["grad"].numel() * given["A"].shape[1]


OPERATOR = primitive(
    "gathered_gradient(Tensor A, Tensor grad, Tensor offsets, Tensor index, Tensor? on_device, "
    "float alpha) -> Tensor",
    real=real,
    fake=fake,
    flops=count_flops,
)
