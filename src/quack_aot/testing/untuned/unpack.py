"""The edge cases of the `unpack` kernels. Their results are exact, whatever the scales."""

import math
from dataclasses import dataclass

from ...ops.gemm.nibble_definition import dequantized
from ...ops.gemm.nibble_unpack import UNPACK_NIBBLES
from ..checks import Expected
from ..tensors import TORCH_DTYPES
from ..views import DENSE
from ..w4_weights import Quantization
from .case import PADDED, OpCall, Result, UntunedCase


@dataclass(frozen=True)
class UnpackCase(UntunedCase):
    dtype: str
    shape: tuple[int, ...]
    quantization: Quantization

    @property
    def work(self) -> int:
        return math.prod(self.shape)

    def call(self) -> OpCall:
        kind = self.quantization
        weight = kind.weight(self.shape)
        kind.vary_scales(weight)
        if kind.format == "mxfp4":
            weight.scale[..., 0].random_(255)
        view = PADDED if kind.padded else DENSE
        out = Result(Expected(dequantized(weight)), TORCH_DTYPES[self.dtype], view)
        return OpCall(UNPACK_NIBBLES, weight._asdict(), None, {"out": out}, allocates=False)


def edge_cases(kernel: str) -> list[UnpackCase]:
    _, name, dtype = kernel.split("_")
    kind = Quantization(name)
    cases = {
        (3, 5, 1120): kind._replace(padded=True),
        (1, 32): kind,
        (19, 96): kind._replace(group_size=32, scale_dtype="fp16", zero_points=True),
        (2, 3, 2880): kind._replace(group_size=64, zero_points=True, padded=True),
        (7, 2048): kind._replace(group_size=0, scale_dtype="fp16"),
        (1025, 4096): kind,
    }
    return [UnpackCase(dtype, shape, own) for shape, own in cases.items()]
