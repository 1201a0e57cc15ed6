"""A decode layer's GEMM on FP8 weights, for the calls that the decode kernels do not take."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...planning.decoding.linear import LinearOptions
from ...runtime.chain import Steps
from ..gemm.scaled_steps import Scaled, product
from ..quantize.records import Wanted
from ..quantize.steps import gated, quantize


def by_scaled_gemms(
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
