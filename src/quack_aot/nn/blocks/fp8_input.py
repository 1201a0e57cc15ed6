"""Linear layers whose forward GEMM takes its input in FP8, with a scale for each 1x128 block.

The norm or the activation that computes the input also quantises it, and writes it in 16 bits only
if something reads it so. One tensor stands for all the copies of a result, which `Context.copies`
holds: its 16-bit values if it has them, or else its FP8 data.

The pre-activation is [gate; up], so an MLP's layers must all be of this class, or none.
"""

import torch
from torch import Tensor

from ...ops.gemm.joined import Product
from ...ops.gemm.scaled_steps import Scaled, product
from ...ops.quantize import steps as quantising
from ...ops.quantize.records import Copies, Wanted
from .context import UNSAVED
from .projection import Projection
from .spec import START

TOKENS = Wanted("1x128", padded=True)
"""For a matrix that has a row a token. No scale of its rows depends on another token."""
LAST_SCALE = f"{UNSAVED}last.scale"
"""Of the activation's result, if the start of a pass hands that to its end in FP8."""


class Fp8Input(Projection):
    keeps_values = False
    """The norm and the activation write their results in 16 bits in any case."""

    def fp8_weights(self) -> list[Scaled]:
        """They are (outputs, inputs), and their results lie side by side."""
        raise NotImplementedError

    def normalise(
        self, name: str, x: Tensor, residual: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        context, spec = self.context, self.context.half.norm(name)
        assert spec is not None
        is_read = self.trains or bool(self.adapters.placed) or context.half.feeds_experts
        normed = quantising.rmsnorm(
            self.kernels.steps,
            x,
            self.tensors[f"{name}.weight"],
            TOKENS._replace(values=is_read or self.keeps_values),
            dtype=self.kernels.dtype,
            eps=spec.eps,
            weight_offset=spec.weight_offset,
            residual=residual,
            saves_statistics=bool(context.call.wanted),
        )
        if normed.statistics is not None:
            context.save(f"{name}.statistics", normed.statistics)
        return self.note(normed.out), normed.total

    def forward(self, x: Tensor) -> Tensor:
        extra = self.adapters.forward(x)
        addend = self.kernels.gemm(extra.a, extra.b) if extra else None
        return self.multiply(x, addend, self.kernels.dtype)

    def added_to(self, residual: Tensor, x: Tensor, extra: Product | None) -> Tensor:
        addend = self.with_products(residual, [extra] if extra else [])
        return self.multiply(x, addend, residual.dtype)

    def forward_gated(self, x: Tensor) -> tuple[Tensor | None, Tensor]:
        context, preact = self.context, self.forward(x)
        wanted = TOKENS._replace(values=self.keeps_values or context.half.has_adapters("down"))
        postact = quantising.gated(self.kernels.steps, preact, context.half.activation, wanted)
        if context.call.kind == START and not (wanted.values or context.half.norm("down_norm")):
            assert postact.rows is not None
            context.results[LAST_SCALE] = postact.rows.scale
        return preact if context.call.wanted else None, self.note(postact)

    def preact_gradient(
        self, dy: Tensor, d_low: Tensor | None, preact: Tensor
    ) -> tuple[Tensor, Tensor]:
        d_postact, activation = self.input_gradient(dy, d_low), self.context.half.activation
        gradient_copies, postact_copies = self.activation_copies()
        found = quantising.gated_gradient(
            self.kernels.steps, preact, d_postact, activation, gradient_copies, postact_copies
        )
        # If nothing reads the activation's result, the tensor that stands for it is never written.
        postact = self.note(found.postact) if postact_copies else d_postact
        return self.note(found.d_preact), postact

    def activation_copies(self) -> tuple[Wanted, Wanted | None]:
        """What a backward pass reads of the pre-activation's gradient, and of the result."""
        values = TOKENS._replace(rows=False, values=True)
        return values, values if self.trains else None

    def multiply(self, x: Tensor, addend: Tensor | None, dtype: torch.dtype) -> Tensor:
        """x @ weights.T + bias + addend"""
        if LAST_SCALE in self.tensors:
            rows: Scaled | None = Scaled(x, self.tensors[LAST_SCALE])
        else:
            rows = self.copies_of(x, TOKENS).rows
        assert rows is not None
        steps, bias, own = self.kernels.steps, self.bias(), slice(0, 0)
        out = self.kernels.empty(x.shape[0], self.width, dtype=dtype)
        for weight in self.fp8_weights():
            own = slice(own.stop, own.stop + weight.data.shape[0])
            own_bias, own_c = (y if y is None else y[..., own] for y in (bias, addend))
            product(steps, rows, weight.transposed(), bias=own_bias, C=own_c, out=out[:, own])
        return out

    def with_products(self, addend: Tensor | None, products: list[Product]) -> Tensor | None:
        """The sum of all these, which an FP8 GEMM can add. The adapters multiply in 16 bits."""
        if not products:
            return addend
        dtype = None if addend is None else torch.float32
        return self.kernels.summed(products, C=addend, out_dtype=dtype)

    def note(self, copies: Copies) -> Tensor:
        """The tensor that stands for them."""
        first = copies.rows or copies.transposed
        x = first.data if first and copies.values is None else copies.values
        assert x is not None
        self.context.copies[x] = copies
        return x

    def copies_of(self, x: Tensor, wanted: Wanted) -> Copies:
        """If no step has written any, a pass of its own writes those that are wanted."""
        if x not in self.context.copies:
            self.context.copies[x] = quantising.quantize(self.kernels.steps, x, wanted)
        return self.context.copies[x]
