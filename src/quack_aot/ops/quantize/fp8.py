"""`quantize_fp8`, and its operator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...runtime import launch
from ...runtime.chain import Chain, Steps
from ...runtime.launch import Arguments
from ..arguments import check_tensor_types
from ..experts.routing_op import FLOATS
from ..registration import primitive
from ..routing import direct
from .ops import check_matrices
from .records import Wanted, scale_shape
from .steps import quantize

NAMES = "out_rows", "out_rows_scale", "out_transposed", "out_transposed_scale"


def quantize_fp8(
    x: Tensor,
    scaling: str = "row",
    dtype: torch.dtype = torch.float8_e4m3fn,
    *,
    transposed: bool = False,
) -> tuple[Tensor, ...]:
    """x as FP8 data and fp32 scales, as `gemm_scaled` takes them. Neither has a gradient.

    A scale takes the greatest finite magnitude of its block to the type's greatest value. NaN and
    inf become NaN, and change no other element.

    Args:
        x: (..., M, K), in bf16, fp16 or fp32.
        scaling: What shares a scale: a "row", the whole "tensor", or a block of "1x128" or
            "128x128". The scale has x's number of dimensions.
        dtype: `torch.float8_e4m3fn` or `torch.float8_e5m2`.
        transposed: Also return the data and the scale of `x.mT`, which a backward pass needs.
    """
    check_tensor_types({"x": x})
    Wanted(scaling, dtype).check()
    if x.dim() < (2 if transposed else 1):
        least = "2 dimensions to be transposed" if transposed else "1 dimension"
        raise ValueError(f"x has shape {tuple(x.shape)}; it must have at least {least}")
    if x.dim() == 1:
        return tuple(y[0] for y in quantize_fp8(x[None], scaling, dtype))
    if x.dim() > 3:
        results = quantize_fp8(x.flatten(0, -3), scaling, dtype, transposed=transposed)
        batches = x.shape[:-2], scale_shape(x.shape, scaling)[:-2]
        return tuple(y.unflatten(0, batches[i % 2]) for i, y in enumerate(results))
    return tuple((real if direct(x) else OPERATOR)(x, scaling, dtype, bool(transposed)))


def chain(steps: Steps, inputs: Arguments, wanted: Wanted) -> dict[str, Tensor]:
    return quantize(steps, inputs["x"], wanted)._replace(values=None).arguments("out")


CHAIN = Chain(chain)


def real(x: Tensor, scaling: str, dtype: torch.dtype, transposed: bool) -> list[Tensor]:
    results = launch.run(CHAIN, {"x": x}, Wanted(scaling, dtype, transposed=transposed))
    return [results[name] for name in NAMES if name in results]


def fake(x: Tensor, scaling: str, dtype: torch.dtype, transposed: bool) -> list[Tensor]:
    check_matrices("x", x, FLOATS)
    wanted = Wanted(scaling, dtype, transposed=transposed)
    copies = wanted.allocate(Steps(x.device, False), x.shape, x.dtype)
    return [y.detach() for y in copies.arguments("out").values()]


def without_gradient(forward: Callable[..., Any], x: Tensor, *options: Any) -> Any:
    return forward(x.detach(), *options)


OPERATOR = primitive(
    "quantize_fp8(Tensor x, str scaling, ScalarType dtype, bool transposed) -> Tensor[]",
    real=real,
    fake=fake,
    record=without_gradient,
)
