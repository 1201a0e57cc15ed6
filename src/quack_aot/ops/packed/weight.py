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
from . import layouts
from .formats import BLOCK_FP8, WeightFormat, format_named, format_of, shape_of
from .guarded import plain
from .permute import PERMUTE, in_order
from .repacking import repacked

FLOATS = (*DTYPE_NAMES, torch.float32)


@final
@dataclass(frozen=True, eq=False, repr=False)
class PackedWeight:
    """A frozen weight, (outputs, inputs) or (experts, outputs, inputs), in fewer than 16 bits.

    `pack_weight` and the `from_` methods make one. Its fields are what the kernels read.
    """

    data: Tensor
    scale: Tensor
    """For int4 with zero points, a last dimension of 2 holds the scale and the zero point."""
    order: Tensor | None = None
    """For permuted groups: the input that each column of `data` multiplies, in int32."""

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
        data = plain(weight).detach().contiguous()
        return cls(data, weight_scale_inv.detach().float().contiguous())

    @classmethod
    def from_gptq(
        cls,
        qweight: Tensor,
        scales: Tensor,
        qzeros: Tensor,
        g_idx: Tensor | None = None,
        *,
        version: int = 1,
    ) -> "PackedWeight":
        """From the tensors of a GPTQ layer in 4 bits.

        Args:
            g_idx: The group of each input, in any order.
            version: 1 stores each zero point less one. It is 2 where a config says "gptq_v2".
        """
        if version not in (1, 2):
            raise ValueError(f"version is {version!r}; it must be 1 or 2")
        tensors = {"qweight": qweight, "scales": scales, "qzeros": qzeros}
        return repack(layouts.GPTQ if version == 1 else layouts.GPTQ_V2, tensors, g_idx=g_idx)

    @classmethod
    def from_awq(cls, qweight: Tensor, scales: Tensor, qzeros: Tensor) -> "PackedWeight":
        """From the tensors of an AWQ layer, in its version "gemm"."""
        return repack(layouts.AWQ, {"qweight": qweight, "scales": scales, "qzeros": qzeros})

    @classmethod
    def from_compressed_tensors(
        cls,
        weight_packed: Tensor,
        weight_scale: Tensor,
        weight_zero_point: Tensor | None = None,
        weight_g_idx: Tensor | None = None,
    ) -> "PackedWeight":
        """From the tensors of a layer of compressed-tensors: int4 in int32, or MXFP4 in uint8."""
        tensors = {"weight_packed": weight_packed, "weight_scale": weight_scale}
        optional = {"weight_zero_point": weight_zero_point, "weight_g_idx": weight_g_idx}
        is_bytes = getattr(weight_packed, "dtype", None) == torch.uint8
        is_mxfp4 = is_bytes and all(x is None for x in optional.values())
        layout = layouts.COMPRESSED_MXFP4 if is_mxfp4 else layouts.COMPRESSED_INT4
        return repack(layout, tensors, **optional)

    @classmethod
    def from_mxfp4(cls, blocks: Tensor, scales: Tensor) -> "PackedWeight":
        """From gpt-oss's tensors. Each scale has a block of 16 bytes, which hold 32 inputs."""
        return repack(layouts.GPT_OSS, {"blocks": blocks, "scales": scales})

    @property
    def has_zero_points(self) -> bool:
        return self.scale.ndim > self.data.ndim

    @property
    def format(self) -> str:
        return format_of(self.data).name

    @property
    def shape(self) -> torch.Size:
        return shape_of(self.data)

    @property
    def device(self) -> torch.device:
        return self.data.device

    def to(self, device: Any) -> "PackedWeight":
        """On another device."""
        if isinstance(device, torch.dtype):
            raise TypeError(f"a packed weight has no other dtype; use dequantize({device})")
        order = None if self.order is None else self.order.to(device=device)
        return PackedWeight(self.data.to(device=device), self.scale.to(device=device), order)

    def dequantize(self, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """Its values, computed in fp32 and rounded once."""
        if dtype not in FLOATS:
            raise TypeError(f"dtype is {dtype}; it must be {' or '.join(map(str, FLOATS))}")
        if dtype == torch.float32:
            return decoded(self.data, self.scale, self.order)
        return UNPACK(self.data, self.scale, self.order, dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """`pickle` cannot load a tensor in FP8, so the data goes as bytes."""
        return from_bytes, (self.data.view(torch.uint8), self.scale, self.format, self.order)

    def __repr__(self) -> str:
        return f"PackedWeight({self.format}, shape={tuple(self.shape)}, device={self.device})"


def from_bytes(
    data: Tensor, scale: Tensor, format: str, order: Tensor | None = None
) -> PackedWeight:
    """Pickles name this function, so it must stay where it is."""
    return PackedWeight(data.view(format_named(format).dtype), scale, order)


def repack(layout: layouts.Layout, tensors: dict[str, Tensor], **optional: Any) -> PackedWeight:
    check_tensor_types(tensors, **optional)
    given = {name: x.detach() for name, x in (tensors | optional).items() if x is not None}
    return PackedWeight(**repacked(layout, given))


def pack_weight(
    weight: Tensor, format: str, group_size: int | None = None, *, zero_points: bool = False
) -> PackedWeight:
    """Round a weight to the nearest values of a format.

    Args:
        weight: (outputs, inputs) or (experts, outputs, inputs), in bf16, fp16 or fp32.
        format: "fp8" is e4m3, with a scale for each block of 128x128. "int4" and "mxfp4" take a
            multiple of 32 inputs.
        group_size: How many inputs share a scale. For "int4" it is 128 by default, or 64, 32, or -1
            for all of them. The other formats have one size.
        zero_points: Give each group of "int4" its own zero. That is closer, and a little slower.
    """
    kind = format_named(format)
    size = kind.group_size(group_size, zero_points)
    check_matrices(weight, FLOATS)
    kind.check_inputs("weight", weight.shape[-1])
    kind.check_device(weight.device)
    packed = kind.pack(weight.detach(), size, zero_points)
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
    if scale.dtype not in kind.scale_dtypes:
        known = " or ".join(map(str, kind.scale_dtypes))
        raise TypeError(f"{name} has dtype {scale.dtype}; it must be {known}")
    kind.check_inputs(f"the weight of {name}", shape_of(data)[-1])
    if tuple(scale.shape) not in (shapes := kind.scale_shapes(shape_of(data))):
        known = " or ".join(dict.fromkeys(map(str, shapes)))
        raise ValueError(
            f"{name} has shape {tuple(scale.shape)}; for {kind.name} data of shape "
            f"{tuple(data.shape)} it must be {known}"
        )
    if scale.device != data.device:
        raise ValueError(f"{name} is on {scale.device}, but its weight is on {data.device}")


def decoded(data: Tensor, scale: Tensor | None, order: Tensor | None = None) -> Tensor:
    """A packed weight's values in fp32. Any other weight has no scale, and stays as it is."""
    values = data if scale is None else format_of(data).decode(Scaled(data, scale))
    return values if order is None else in_order(values, order)


def unpacked(
    steps: Steps, weight: PackedWeight, dtype: torch.dtype, out: Tensor | None = None
) -> Tensor:
    """A step of a chain."""
    out = format_of(weight.data).unpack(steps, Scaled(weight.data, weight.scale), dtype, out)
    if weight.order is not None:
        steps.run(PERMUTE, {"out": out, "order": weight.order}, None)
    return out


def chained(steps: Steps, tensors: Arguments, dtype: torch.dtype) -> dict[str, Tensor]:
    format_of(tensors["data"]).check_device(steps.place)
    weight = PackedWeight(tensors["data"], tensors["scale"], tensors.get("order"))
    return {"out": unpacked(steps, weight, dtype)}


def unpack(data: Tensor, scale: Tensor, order: Tensor | None, dtype: torch.dtype) -> Tensor:
    return run(CHAIN, {"data": data, "scale": scale, "order": order}, dtype)["out"]


CHAIN = Chain(chained)
UNPACK = primitive(
    "unpack_weight(Tensor data, Tensor scale, Tensor? order, ScalarType dtype) -> Tensor",
    real=unpack,
    fake=lambda data, scale, order, dtype: data.new_empty(shape_of(data), dtype=dtype),
    record=lambda forward, data, scale, *others: forward(data.detach(), scale.detach(), *others),
)
