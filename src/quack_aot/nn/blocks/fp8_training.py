"""Linear layers whose three GEMMs run in FP8, on weights that are held in 16 bits or fp32.

    y  = x @ w.T     scales by 1x128 of x,    and by 128x128 of w
    dx = dy @ w      scales by 1x128 of dy,   and by 128x128 of w
    dw = dy.T @ x    scales by 1x128 of dy.T, and by 128x128 of x.T

Every operand is e4m3, with scales from its own values. An FP8 GEMM reads both operands along K, so
the backward pass writes transposed copies. No FP8 copy outlives its pass.
"""

import torch
from torch import Tensor

from ...core.quantize import BLOCK
from ...ops.gemm.scaled_steps import Scaled, product
from ...ops.quantize.records import Copies, Wanted
from ...ops.quantize.steps import quantize
from .fp8_input import TOKENS, Fp8Input
from .spec import GATE_UP

WEIGHTS = Wanted("128x128")
TRANSPOSED = TOKENS._replace(scaling="128x128", rows=False, transposed=True)
"""With scales by 1x128 it is hardly more accurate, and the GEMM scales each sum twice."""


class Fp8Training(Fp8Input):
    def fp8_weights(self) -> list[Scaled]:
        return [self.joined_weight(transposed=False)]

    def product_gradient(self, dy: Tensor, d_low: Tensor | None, addend: Tensor | None) -> Tensor:
        rows, weight = self.copies_of(dy, self.gradient_copies()).rows, self.joined_weight(True)
        assert rows is not None
        dtype = self.kernels.dtype if addend is None else addend.dtype
        addend = self.with_products(addend, self.adapters.input_gradient(d_low))
        return product(self.kernels.steps, rows, weight.transposed(), C=addend, dtype=dtype)

    def weight_gradient(self, x: Tensor, dy: Tensor, columns: slice, out: Tensor) -> None:
        inputs = self.copies_of(x, TRANSPOSED).transposed
        outputs = self.copies_of(dy, self.gradient_copies()).transposed
        assert inputs is not None and outputs is not None
        own = Scaled(outputs.data[columns], outputs.scale[columns])
        product(self.kernels.steps, own, inputs.transposed(), out=out)

    def activation_copies(self) -> tuple[Wanted, Wanted | None]:
        gradient = Fp8Training(self.context, GATE_UP).gradient_copies()
        transposed, values = bool(self.trained("weight")), bool(self.adapters.placed)
        postact = TRANSPOSED._replace(transposed=transposed, values=values)
        return gradient, postact if transposed or values else None

    def gradient_copies(self) -> Wanted:
        """What the backward pass reads of the gradient of these layers' results."""
        values = bool(self.adapters.placed or self.trained("bias"))
        return TOKENS._replace(transposed=bool(self.trained("weight")), values=values)

    def joined_weight(self, transposed: bool) -> Scaled:
        """All the weights as one matrix, or its transpose, which has the same FP8 values."""
        steps, weights = self.kernels.steps, [self.tensors[f"{x}.weight"] for x in self.outputs]
        shape, spans = (self.width, weights[0].shape[1]), list(self.outputs.values())
        if any(x.start % BLOCK for x in spans):  # a block has rows of two weights
            dtypes = {x.dtype for x in weights}
            whole = steps.empty(shape, torch.float32 if len(dtypes) > 1 else dtypes.pop())
            for weight, rows in zip(weights, spans, strict=True):
                self.kernels.write(whole[rows], weight)
            weights, spans = [whole], [slice(0, self.width)]
        joined = WEIGHTS.empty(steps, shape[::-1] if transposed else shape)
        by_output = joined.transposed() if transposed else joined
        for weight, rows in zip(weights, spans, strict=True):
            blocks = slice(rows.start // BLOCK, (rows.stop + BLOCK - 1) // BLOCK)
            part = Scaled(by_output.data[rows], by_output.scale[blocks])
            into = Copies(transposed=part.transposed()) if transposed else Copies(rows=part)
            quantize(steps, weight, WEIGHTS, into)
        return joined
