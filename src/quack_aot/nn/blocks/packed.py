"""Linear layers with frozen, packed weights. Each is `<layer>.weight` and `<layer>.scale`.

The input's gradient is a 16-bit GEMM, on values that last only as long as that step.
"""

import math

import torch
from torch import Tensor

from ...ops.gemm import nibble_steps
from ...ops.gemm.grouped_steps import ActivationSpec
from ...ops.gemm.joined import Product
from ...ops.gemm.scaled_steps import Scaled
from ...ops.packed.formats import format_of, has_few_rows, shape_of
from ...ops.packed.weight import PackedWeight, unpacked
from .context import Context
from .fp8_input import Fp8Input
from .kernels import ShapesOnly
from .projection import Projection
from .spec import START


class Unpacking(Projection):
    """Its GEMMs are in 16 bits, on a copy in scratch. Only some of its weights need be packed."""

    def weights(self) -> list[Tensor]:
        kernels, tensors = self.kernels, self.tensors
        inputs = shape_of(tensors[f"{next(iter(self.outputs))}.weight"])[1]
        whole = kernels.empty(self.width, inputs)
        for layer, rows in self.outputs.items():
            weight, scale = tensors[f"{layer}.weight"], tensors.get(f"{layer}.scale")
            if scale is None:
                kernels.write(whole[rows], weight)
            else:
                packed = PackedWeight(weight, scale, tensors.get(f"{layer}.order"))
                unpacked(kernels.steps, packed, kernels.dtype, whole[rows])
        return [whole]


class Frozen(Unpacking):
    """All its weights have one format. A few rows take that format's decode kernel."""

    def __init__(self, context: Context, layers: tuple[str, ...]) -> None:
        super().__init__(context, layers)
        tensors = self.tensors
        self.packed = [Scaled(tensors[f"{x}.weight"], tensors[f"{x}.scale"]) for x in self.outputs]
        self.biases = [tensors.get(f"{x}.bias") for x in self.outputs]
        self.rows = math.prod(tensors["h"].shape[:-1])
        self.is_traced = isinstance(self.kernels, ShapesOnly)
        """A tracer does not ask for the number of rows, so no result's shape may depend on that."""
        self.is_few = not self.is_traced and has_few_rows(self.kernels.steps, self.rows)

    def on_few_rows(self, x: Tensor, addend: Tensor | None, dtype: torch.dtype) -> Tensor:
        return format_of(self.packed[0].data).few_rows(
            self.kernels.steps,
            x,
            self.packed,
            biases=self.biases,
            residual=addend,
            out_fp32=dtype == torch.float32,
        )


class FrozenFp8(Fp8Input, Frozen):
    """Forward it multiplies in FP8. Neither a few rows nor a gradient are quantised."""

    def __init__(self, context: Context, layers: tuple[str, ...]) -> None:
        super().__init__(context, layers)
        self.keeps_values = self.is_few or context.call.kind == START

    def multiply(self, x: Tensor, addend: Tensor | None, dtype: torch.dtype) -> Tensor:
        return (self.on_few_rows if self.is_few else super().multiply)(x, addend, dtype)

    def fp8_weights(self) -> list[Scaled]:
        return self.packed


class FrozenNibbles(Frozen):
    """Forward its GEMMs read the 4 bits, and add the adapters' product as their C.

    Very many rows repay unpacking. The adapters are then a few more k-tiles of the 16-bit GEMM.
    """

    def __init__(self, context: Context, layers: tuple[str, ...]) -> None:
        super().__init__(context, layers)
        # As a C, the adapters' product passes through memory, so half the rows repay unpacking.
        rows = self.rows * (2 if self.adapters.placed else 1)
        self.unpacks = self.is_traced or nibble_steps.unpacks(
            self.kernels.steps, rows, self.packed, self.kernels.dtype
        )

    def forward(self, x: Tensor) -> Tensor:
        if self.unpacks and not self.is_few:
            return super().forward(x)
        return self.multiply(x, self.adapted(x), self.kernels.dtype)

    def added_to(self, residual: Tensor, x: Tensor, extra: Product | None) -> Tensor:
        if self.unpacks and not self.is_few:
            return super().added_to(residual, x, extra)
        addend = residual
        if extra:
            addend = self.kernels.summed([extra], C=residual, out_dtype=torch.float32)
        return self.multiply(x, addend, residual.dtype)

    def forward_gated(self, x: Tensor) -> tuple[Tensor | None, Tensor]:
        if self.unpacks:
            return super().forward_gated(x)
        found = nibble_steps.activated(
            self.kernels.steps,
            x,
            self.packed[0],
            ActivationSpec(self.context.half.activation, halves=("B",)),
            weight_up=self.packed[1] if self.packed[1:] else None,
            bias=self.bias(),
            C=self.adapted(x),
            store_preact=bool(self.context.call.wanted),
        )
        return found.preact, found.postact

    def adapted(self, x: Tensor) -> Tensor | None:
        """What the adapters add."""
        extra = self.adapters.forward(x)
        return self.kernels.gemm(extra.a, extra.b) if extra else None

    def multiply(self, x: Tensor, addend: Tensor | None, dtype: torch.dtype) -> Tensor:
        if self.is_few:
            return self.on_few_rows(x, addend, dtype)
        steps = self.kernels.steps
        return nibble_steps.product(
            steps, x, self.packed, biases=self.biases, C=addend, dtype=dtype
        )
