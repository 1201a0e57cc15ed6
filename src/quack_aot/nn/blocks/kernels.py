"""The ops from which a half is built, on matrices whose rows are tokens."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...ops.gemm import joined
from ...ops.gemm.joined import Product
from ...ops.gemm.plain import GEMM
from ...ops.masked_add import MASKED_ADD
from ...runtime.chain import Steps
from ...runtime.launch import Arguments, Launchable


class Kernels:
    def __init__(self, steps: Steps, dtype: torch.dtype) -> None:
        """`dtype` is that of the GEMMs' operands, and the default of every result."""
        self.steps, self.dtype = steps, dtype

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.steps.empty(shape, dtype or self.dtype)

    def run(
        self, op: Launchable, arguments: Arguments, options: Hashable, into: Arguments | None = None
    ) -> None:
        """Every result must be among the `arguments`, or in `into`."""
        self.steps.run(op, arguments, options, into)

    def write(
        self,
        out: Tensor,
        x: Tensor | None = None,
        scale: float = 1.0,
        mask: Tensor | None = None,
        addend: Tensor | None = None,
    ) -> Tensor:
        """out = addend + scale * x * mask. With only a scale, it is filled with that."""
        self.run(MASKED_ADD, {"out": out, "x": x, "mask": mask, "addend": addend}, scale)
        return out

    def rounded(self, x: Tensor) -> Tensor:
        """x as a GEMM's operand."""
        return x if x.dtype == self.dtype else self.write(self.empty(*x.shape), x)

    def gemm(
        self,
        a: Tensor,
        b: Tensor,
        out: Tensor | None = None,
        alpha: float = 1.0,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        out = self.empty(a.shape[0], b.shape[1], dtype=dtype) if out is None else out
        self.run(GEMM.op, {"A": a, "B": b, "out": out, "alpha": alpha, "beta": 0.0}, ())
        return out

    # `ops/gemm/joined.py` defines these four.

    def side_by_side(self, a: Tensor, weights: Sequence[Tensor], **options: Any) -> Tensor:
        return joined.side_by_side(self.steps, a, weights, **options)

    def summed(self, products: Sequence[Product], **options: Any) -> Tensor:
        return joined.summed(self.steps, products, **options)

    def gated(
        self, products: Sequence[Product], activation: str, **options: Any
    ) -> tuple[Tensor | None, Tensor]:
        return joined.gated(self.steps, products, activation, **options)

    def gated_gradient(
        self, products: Sequence[Product], preact: Tensor, activation: str
    ) -> tuple[Tensor, Tensor]:
        return joined.gated_gradient(self.steps, products, preact, activation)


class NoSteps(Steps):
    def run(
        self, op: Launchable, arguments: Arguments, options: Hashable, into: Arguments | None = None
    ) -> Arguments:
        return arguments


class ShapesOnly(Kernels):
    """For tracers: it runs nothing, and its results are meta tensors. Sizes may be symbolic."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(NoSteps(torch.device("meta"), False), dtype)

    def side_by_side(self, a: Tensor, weights: Sequence[Tensor], **options: Any) -> Tensor:
        return self.empty(a.shape[0], sum(x.shape[1] for x in weights))

    def summed(self, products: Sequence[Product], **options: Any) -> Tensor:
        first = products[0]
        return self.empty(first.a.shape[0], first.b.shape[1], dtype=options.get("out_dtype"))

    def gated(
        self, products: Sequence[Product], activation: str, **options: Any
    ) -> tuple[Tensor | None, Tensor]:
        postact = self.summed(products)
        rows, width = postact.shape
        return self.empty(rows, 2 * width) if options["store_preact"] else None, postact

    def gated_gradient(
        self, products: Sequence[Product], preact: Tensor, activation: str
    ) -> tuple[Tensor, Tensor]:
        return self.empty(*preact.shape), self.summed(products)
