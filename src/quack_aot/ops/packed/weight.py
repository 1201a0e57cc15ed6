"""`PackedWeight`, and the operator that gives its values in 16 bits."""

from dataclasses import dataclass
from typing import Any, final

import torch
from torch import Tensor

from ...runtime.chain import Chain, Steps
from ...runtime.launch import Arguments, run
from ..arguments import DTYPE_NAMES, check_tensor_types
from ..distributed import is_dtensor
from ..gemm.scaled_steps import Scaled
from ..registration import primitive
from .formats import BLOCK_FP8, WeightFormat, format_named, format_of

FLOATS = (*DTYPE_NAMES, torch.float32)
SCALE_DTYPES = (*FLOATS, *filter(None, [getattr(torch, "float8_e8m0fnu", None)]))
"""fp32 holds every value of each."""


@final
@dataclass(frozen=True, eq=False, repr=False)
class PackedWeight:
    """A frozen weight, (outputs, inputs) or (experts, outputs, inputs), in fewer than 16 bits.

    `pack_weight` and `from_fp8` make one. Its fields are what the kernels read.
    """

    data: Tensor
    scale: Tensor

    @classmethod
    def from_fp8(cls, weight: Tensor, weight_scale_inv: Tensor) -> "PackedWeight":
        """From a block-scaled checkpoint's two tensors. It shares the weight's memory if it can.

        Args:
            weight: In `float8_e4m3fn`.
            weight_scale_inv: The factor of each block of 128x128, in fp32, 16 bits or e8m0.
        """
        check_matrices(weight, (BLOCK_FP8.dtype,))
        check_tensor_types({"weight_scale_inv": weight_scale_inv})
        check_scale("weight_scale_inv", weight_scale_inv, weight, BLOCK_FP8)
        return cls(weight.detach().contiguous(), weight_scale_inv.detach().float().contiguous())

    @property
    def format(self) -> str:
        return format_of(self.data).name

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    @property
    def device(self) -> torch.device:
        return self.data.device

    def to(self, device: Any) -> "PackedWeight":
        """On another device."""
        if isinstance(device, torch.dtype):
            raise TypeError(f"a packed weight has no other dtype; use dequantize({device})")
        return PackedWeight(self.data.to(device=device), self.scale.to(device=device))

    def dequantize(self, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """Its values, computed in fp32 and rounded once."""
        if dtype not in FLOATS:
            raise TypeError(f"dtype is {dtype}; it must be {' or '.join(map(str, FLOATS))}")
        if dtype == torch.float32:
            return decoded(self.data, self.scale)
        return UNPACK(self.data, self.scale, dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """`pickle` cannot load a tensor in FP8, so the data goes as bytes."""
        return from_bytes, (self.data.view(torch.uint8), self.scale, self.format)

    def __repr__(self) -> str:
        return f"PackedWeight({self.format}, shape={tuple(self.shape)}, device={self.device})"


def from_bytes(data: Tensor, scale: Tensor, format: str) -> PackedWeight:
    """Pickles name this function, so it must stay where it is."""
    return PackedWeight(data.view(format_named(format).dtype), scale)


def pack_weight(weight: Tensor, format: str, group_size: int | None = None) -> PackedWeight:
    """Round a weight to the nearest values of a format.

    Args:
        weight: (outputs, inputs) or (experts, outputs, inputs), in bf16, fp16 or fp32.
        format: "fp8" is e4m3, with a scale for each block of 128x128.
        group_size: How many inputs share a scale. For "fp8" it can only be 128.
    """
    kind = format_named(format)
    if group_size is not None and group_size not in kind.group_sizes:
        known = " or ".join(map(str, kind.group_sizes))
        raise ValueError(f"group_size is {group_size!r}; for {format!r} it must be {known}")
    check_matrices(weight, FLOATS)
    kind.check_device(weight.device)
    packed = kind.pack(weight.detach())
    return PackedWeight(packed.data, packed.scale)


def check_matrices(weight: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    check_tensor_types({"weight": weight})
    if is_dtensor(weight):
        raise TypeError("weight is a DTensor; a packed weight holds one rank's own tensor")
    if weight.dtype not in dtypes:
        known = " or ".join(map(str, dtypes))
        raise TypeError(f"weight has dtype {weight.dtype}; it must be {known}")
    if weight.ndim not in (2, 3):
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}; it must be (outputs, inputs) or "
            "(experts, outputs, inputs)"
        )


def check_scale(name: str, scale: Any, data: Any, kind: WeightFormat) -> None:
    if scale.dtype not in SCALE_DTYPES:
        known = " or ".join(map(str, SCALE_DTYPES))
        raise TypeError(f"{name} has dtype {scale.dtype}; it must be {known}")
    if tuple(scale.shape) != (shape := kind.scale_shape(data.shape)):
        raise ValueError(
            f"{name} has shape {tuple(scale.shape)}; for {kind.name} data of shape "
            f"{tuple(data.shape)} it must be {shape}"
        )
    if scale.device != data.device:
        raise ValueError(f"{name} is on {scale.device}, but its weight is on {data.device}")


def decoded(data: Tensor, scale: Tensor | None) -> Tensor:
    """A packed weight's values in fp32. Any other weight has no scale, and stays as it is."""
    return data if scale is None else format_of(data).decode(Scaled(data, scale))


def unpacked(
    steps: Steps, data: Tensor, scale: Tensor, dtype: torch.dtype, out: Tensor | None = None
) -> Tensor:
    """A step of a chain."""
    return format_of(data).unpack(steps, Scaled(data, scale), dtype, out)


def chained(steps: Steps, tensors: Arguments, dtype: torch.dtype) -> dict[str, Tensor]:
    format_of(tensors["data"]).check_device(steps.place)
    return {"out": unpacked(steps, tensors["data"], tensors["scale"], dtype)}


CHAIN = Chain(chained)
UNPACK = primitive(
    "unpack_weight(Tensor data, Tensor scale, ScalarType dtype) -> Tensor",
    real=lambda data, scale, dtype: run(CHAIN, {"data": data, "scale": scale}, dtype)["out"],
    fake=lambda data, scale, dtype: data.new_empty(data.shape, dtype=dtype),
    record=lambda forward, data, scale, dtype: forward(data.detach(), scale.detach(), dtype),
)
