"""Linear layers with frozen, packed weights. Each is `<layer>.weight` and `<layer>.scale`."""

from torch import Tensor

from ...ops.gemm.scaled_steps import Scaled
from ...ops.packed.weight import unpacked
from .fp8_input import Fp8Input
from .projection import Projection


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
    """Forward it multiplies in FP8. The input's gradient is not quantised."""

    def fp8_weights(self) -> list[Scaled]:
        tensors = self.tensors
        return [Scaled(tensors[f"{x}.weight"], tensors[f"{x}.scale"]) for x in self.outputs]
