"""A decode layer's GEMM on FP8 or 4-bit weights, for calls that the decode kernels do not take."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...planning.decoding.linear import LinearOptions
from ...runtime.chain import Steps
from ..gemm import joined, nibble_steps
from ..gemm.grouped_steps import ActivationSpec
from ..gemm.scaled_steps import Scaled, product
from ..quantize.records import Wanted
from ..quantize.steps import gated, quantize


def by_fp8_gemms(
    steps: Steps,
    x: Tensor,
    weights: Sequence[Scaled],
    biases: Sequence[Tensor | None],
    residual: Tensor | None,
    options: LinearOptions,
) -> Tensor:
    rows, start = quantize(steps, x, Wanted("1x128")).rows, 0
    assert rows is not None
    width = sum(len(weight.data) for weight in weights)
    out = steps.empty((len(x), width), torch.float32 if options.out_fp32 else x.dtype)
    for weight, bias in zip(weights, biases, strict=True):
        part, start = slice(start, start + len(weight.data)), start + len(weight.data)
        C = None if residual is None else residual[:, part]
        product(steps, rows, weight.transposed(), bias=bias, C=C, out=out[:, part])
    if not options.activation:
        return out
    plain = Wanted("1x128", rows=False, values=True)
    postact = gated(steps, out, options.activation, plain, options.limit).values
    assert postact is not None
    return postact


def by_nibble_gemms(
    steps: Steps,
    x: Tensor,
    weights: Sequence[Scaled],
    biases: Sequence[Tensor | None],
    residual: Tensor | None,
    options: LinearOptions,
) -> Tensor:
    if not options.activation:
        dtype = torch.float32 if options.out_fp32 else x.dtype
        return nibble_steps.product(steps, x, weights, biases=biases, C=residual, dtype=dtype)
    gate, up = weights
    has_bias, activation = (
        any(y is not None for y in biases),
        ActivationSpec(options.activation, options.limit),
    )
    bias = joint_bias(steps, x, len(gate.data), biases) if has_bias else None
    return nibble_steps.activated(
        steps, x, gate, activation, weight_up=up, bias=bias, store_preact=False
    ).postact


def joint_bias(steps: Steps, x: Tensor, width: int, biases: Sequence[Tensor | None]) -> Tensor:
    """The gate's and then up's, in fp32. A GEMM with no K copies its bias."""
    both, nothing = steps.empty((2, width), torch.float32), steps.empty((0, width), x.dtype)
    for bias, out in zip(biases, both[:, None], strict=True):
        joined.multiply(steps, joined.Product(x[:1, :0], nothing), bias=bias, out=out)
    return both.view(-1)
