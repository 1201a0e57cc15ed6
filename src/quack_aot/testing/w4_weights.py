"""4-bit weights for the checks. Their scales are powers of two, so products can be exact."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..core.nibbles import UNIT, UNIT_BYTES
from ..core.rounding import ceil_div
from ..ops.gemm.scaled_steps import Scaled
from .tensors import Fill, TensorSpec, converted
from .views import DENSE, View


class Quantization(NamedTuple):
    """All but the first field are for int4."""

    format: str = "int4"
    group_size: int = 128
    """0 is a whole row."""
    zero_points: bool = False
    scale_dtype: str = "bf16"
    padded: bool = False
    """There are gaps between the rows."""

    def weight(self, shape: Sequence[int]) -> Scaled:
        """Of this shape, with random codes."""
        *rows, k = shape
        view = View(padding=UNIT_BYTES, pitch_multiple=UNIT_BYTES) if self.padded else DENSE
        data = converted(TensorSpec(view).make((*rows, k // 2), "bf16"), torch.uint8).random_()
        is_int4 = self.format == "int4"
        groups = ceil_div(k, (self.group_size or k) if is_int4 else UNIT)
        width = 1 + (is_int4 and self.zero_points)
        spec = TensorSpec(View(padding=width * self.padded), fill=Fill.POWERS_OF_TWO)
        scale = spec.make((*rows, width * groups), self.scale_dtype)
        if not is_int4:
            return Scaled(data, converted(scale.log2_().add_(127), torch.uint8))
        if self.zero_points:
            scale = scale.unflatten(-1, (groups, 2))
            scale[..., 1].random_(17)
        return Scaled(data.view(torch.int8), scale)

    def vary_scales(self, weight: Scaled) -> None:
        """In place, to values from about 2^-20 to 2^10. Those of int4 are not powers of two."""
        if self.format != "int4":
            weight.scale.random_(127 - 20, 127 + 10)
            return
        scale = weight.scale[..., 0] if self.zero_points else weight.scale
        sizes = scale.new_empty(scale.shape).random_(-20, 10).exp2_()
        scale.normal_().mul_(sizes)
