"""Steps of a chain that end by quantising, and one that dequantises.

A norm or an activation first rounds its result to 16 bits. So its FP8 copies are exactly those that
`quantize` gives for its `values`, whichever of them are wanted.

The steps only call `steps.empty` and `steps.run`, so they serve a tracer whose `run` does nothing.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...core.quantize import BLOCK, SCALINGS
from ...core.rows import NORM_STATISTICS
from ...planning.quantize.call import NormOptions, TileOptions
from ...runtime.chain import Steps
from ..gemm.scaled_steps import Scaled
from .ops import DEQUANTIZE, NORM, TILES
from .records import Copies, Wanted


def quantize(
    steps: Steps, x: Tensor, wanted: Wanted, into: Copies | None = None, index: Tensor | None = None
) -> Copies:
    """x is a matrix or a batch of them, in 16 bits or fp32, with any strides.

    `into` stands for the copies that would be allocated. They may be parts of larger tensors.
    With an int32 `index`, the result's row i is x's row `index[i]`, or zeros if x has no such row.
    """
    shape = x.shape if index is None else (index.shape[0], x.shape[-1])
    copies = into or wanted._replace(values=False).allocate(steps, shape, x.dtype)
    steps.run(
        TILES,
        {"x": x, "index": index, **copies._replace(values=None).arguments("out")},
        TileOptions(wanted.scaling),
    )
    return copies._replace(values=x if index is None else None)


def dequantize(steps: Steps, x: Scaled, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    """To 16 bits. The kind of scale follows from its shape. `out` may be part of a larger one."""
    out = steps.empty(x.data.shape, dtype) if out is None else out
    steps.run(DEQUANTIZE, {"data": x.data, "scale": x.scale, "out": out}, ())
    return out


class Normed(NamedTuple):
    out: Copies
    total: Tensor
    """x + residual, in the residual's dtype; or x."""
    statistics: Tensor | None
    """As the backward op of `ops/rows/norm.py` takes them."""


def rmsnorm(
    steps: Steps,
    x: Tensor,
    weight: Tensor,
    wanted: Wanted,
    *,
    dtype: torch.dtype,
    eps: float,
    weight_offset: float = 0.0,
    residual: Tensor | None = None,
    saves_statistics: bool = False,
) -> Normed:
    """The RMSNorm of x + residual, which are matrices. `dtype` is the result's 16-bit type.

    The norm's own pass writes the copy with scales by row or by 1x128. Any other scale spans rows,
    so it takes a second pass, over the values.
    """
    copies = wanted.allocate(steps, x.shape, dtype)
    is_fused = SCALINGS[wanted.scaling].rows == 1
    first = Copies(rows=copies.rows if is_fused else None, values=copies.values)
    second = Copies(rows=None if is_fused else copies.rows, transposed=copies.transposed)
    if any(second) and first.values is None:
        first = first._replace(values=steps.empty(x.shape, dtype))
    total = None if residual is None else steps.empty(x.shape, residual.dtype)
    shape = x.shape[0], NORM_STATISTICS
    statistics = steps.empty(shape, torch.float32) if saves_statistics else None
    arguments = {"x": x, "residual": residual, "weight": weight, "total": total}
    arguments |= {"statistics": statistics, **first.arguments("out")}
    steps.run(NORM, arguments, NormOptions(wanted.scaling, dtype, eps, weight_offset))
    if any(second) and first.values is not None:
        quantize(steps, first.values, wanted, second)
    return Normed(copies, x if total is None else total, statistics)


def gated(
    steps: Steps,
    preact: Tensor,
    activation: str,
    wanted: Wanted,
    limit: float | None = None,
    interleaved: bool = False,
) -> Copies:
    """The activation of a 16-bit matrix whose columns are the gate's and then up's, or in turn."""
    copies = wanted.allocate(steps, (preact.shape[0], preact.shape[1] // 2), preact.dtype)
    options = TileOptions(wanted.scaling, activation, limit, interleaved)
    steps.run(TILES, {"x": preact, **copies.arguments("out")}, options)
    return copies


class GatedGradient(NamedTuple):
    d_preact: Copies
    postact: Copies


def gated_gradient(
    steps: Steps,
    preact: Tensor,
    grad: Tensor,
    activation: str,
    wanted: Wanted,
    postact: Wanted | None = None,
    limit: float | None = None,
    interleaved: bool = False,
) -> GatedGradient:
    """The gradient of `gated`'s input, from that of its result; and if wanted, that result again.

    Their kinds of scale may differ if both are by blocks. The gradient has the gate's columns
    first, and then up's.
    """
    kinds = wanted.scaling, (postact or wanted).scaling
    if kinds[0] != kinds[1] and not all(SCALINGS[x].columns for x in kinds):
        raise ValueError(f"scaling is {kinds[0]!r}, but postact's is {kinds[1]!r}")
    copies = wanted.allocate(steps, preact.shape, preact.dtype)
    again = postact.allocate(steps, grad.shape, preact.dtype) if postact else Copies()
    first = copies
    if SCALINGS[wanted.scaling].columns and grad.shape[1] % BLOCK:  # a block has gates and ups
        values = steps.empty(preact.shape, preact.dtype) if copies.values is None else copies.values
        first = Copies(values=values)
    arguments = {"x": preact, "grad": grad, **first.arguments("out"), **again.arguments("postact")}
    options = TileOptions(wanted.scaling, activation, limit, interleaved, kinds[1])
    steps.run(TILES, arguments, options)
    if first is not copies:
        quantize(steps, values, wanted, copies._replace(values=None))
    return GatedGradient(copies, again)
