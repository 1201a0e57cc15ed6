"""Linear layers with frozen, packed weights. Each is `<layer>.weight` and `<layer>.scale`."""

import math

import torch
from torch import Tensor

from ...ops.gemm.scaled_steps import Scaled
from ...ops.packed.formats import fp8_on_few_rows, has_few_rows
from ...ops.packed.weight import unpacked
from .context import Context
from .fp8_input import Fp8Input
from .kernels import ShapesOnly
from .projection import Projection
from .spec import START


class Unpacking(Projection):
    """Its GEMMs are in 16 bits, on a copy in scratch. Only some of its weights need be packed."""

    def weights(self) -> list[Tensor]:
        kernels, tensors = self.kernels, self.tensors
        whole = kernels.empty(self.width, tensors[f"{next(iter(self.outputs))}.weight"].shape[1])
        for layer, rows in self.outputs.items():
            weight, scale = tensors[f"{layer}.weight"], tensors.get(f"{layer}.scale")
            if scale is None:
                kernels.write(whole[rows], weight)
            else:
                unpacked(kernels.steps, weight, scale, kernels.dtype, whole[rows])
        return [whole]


class FrozenFp8(Fp8Input, Unpacking):
    """Forward it multiplies in FP8. Neither a few rows nor a gradient are quantised."""

    def __init__(self, context: Context, layers: tuple[str, ...]) -> None:
        super().__init__(context, layers)
        # A tracer does not ask for the number of rows, so no result's shape may depend on that.
        self.is_few = not isinstance(self.kernels, ShapesOnly) and has_few_rows(
            self.kernels.steps, math.prod(self.tensors["h"].shape[:-1])
        )
        self.keeps_values = self.is_few or context.call.kind == START

    def multiply(self, x: Tensor, addend: Tensor | None, dtype: torch.dtype) -> Tensor:
        if not self.is_few:
            return super().multiply(x, addend, dtype)
        return fp8_on_few_rows(
            self.kernels.steps,
            x,
            self.fp8_weights(),
            biases=[self.tensors.get(f"{layer}.bias") for layer in self.outputs],
            residual=addend,
            out_fp32=dtype == torch.float32,
        )

    def fp8_weights(self) -> list[Scaled]:
        tensors = self.tensors
        return [Scaled(tensors[f"{x}.weight"], tensors[f"{x}.scale"]) for x in self.outputs]
