"""The passes of `chunked_linear_cross_entropy` over its logits. They are below autograd.

A row's loss, and its gradient in x, need all of its classes: `by_rows` takes some rows at a time.
A class's gradient in the weight needs all the rows. So `by_rows` must add it up in fp32, where
`by_classes`, which computes the logits again, writes each part of it once, in its final type.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.rounding import ceil_div
from ..core.rows import UNIT
from ..ops.gemm.plain import PRODUCT, gemm, gemm_add_inplace
from ..ops.routing import cast
from ..ops.rows.cross_entropy import overwrite_with_gradient, row_losses
from ..ops.rows.regularised_loss import Regularisers
from ..planning.tensors import Layout
from ..runtime.launch import Prepared, Traceable, run
from .launch import rows_of

FP16_GAIN = 2.0**15
"""A gradient of the logits that is at most 1 is held times this in fp16. The caller's loss scale is
not known yet, and without one a rare class's gradient would round to 0."""
FP16_LOG_SUM_EXP = 2.0**16
"""More than that of any row of fp16 logits."""
TILE = 256
"""A multiple of this fills the GEMMs' tiles. On fewer rows, they also wait for the weight."""
MIN_LOGITS = 12 * 2**20
"""A smaller chunk saves little memory, and costs launches."""


class Options(NamedTuple):
    """In the order in which the operators take them."""

    chunk_size: int
    ignore_index: int
    reduction: str
    label_smoothing: float
    z_loss: float
    softcap: float | None
    autocast: torch.dtype | None
    recompute: bool

    @property
    def regularisers(self) -> Regularisers:
        return Regularisers(self.label_smoothing, self.z_loss, self.softcap)

    @property
    def has_second_pass(self) -> bool:
        """Whether the weight's and the bias's gradients are left to `by_classes`."""
        return self.recompute or self.reduction == "none"

    def cast(self, x: Any, addend: bool = False) -> Any:
        return x if self.autocast is None else cast(x, self.autocast, addend)

    def gain(self, dtype: torch.dtype) -> float:
        """The power of two by which the logits' gradient is multiplied while it is held."""
        if dtype != torch.float16:
            return 1.0
        largest = 1 + 2 * self.z_loss * FP16_LOG_SUM_EXP
        return FP16_GAIN / 2.0 ** math.ceil(math.log2(largest))


@dataclass(frozen=True, eq=False)
class LogitsGemm(Traceable):
    in_order: bool
    """Sum K in order, so that a logit has the same bits in a chunk of any shape."""
    scalars: tuple[str, ...] = ()

    def prepare(self, layouts: dict[str, Layout], key: Any, invariant: bool) -> Prepared:
        return PRODUCT.prepare(layouts, key, invariant or self.in_order)


LOGITS_GEMMS = {x: LogitsGemm(x) for x in (False, True)}


def logits_buffer(x: Tensor, rows: int, classes: int) -> Tensor:
    """Aligned rows spare all three GEMMs a copy."""
    pitch = ceil_div(classes, UNIT) * UNIT
    return x.new_empty(rows, pitch)[:, :classes] if pitch > classes else x.new_empty(rows, classes)


def write_logits(
    out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, options: Options
) -> Tensor:
    arguments = {"A": x, "B": weight.T, "bias": bias, "out": out}
    return run(LOGITS_GEMMS[options.has_second_pass], arguments, ())["out"]


def spans(size: int, step: int) -> Iterator[slice]:
    """There is one even for a size of 0."""
    return (slice(start, min(size, start + step)) for start in range(0, max(1, size), step))


def rows_at_once(x: Tensor, classes: int, options: Options) -> int:
    """With `recompute`, about as many logits as x has elements."""
    if not options.recompute:
        return options.chunk_size
    rows = max(MIN_LOGITS, x.numel()) // classes
    return min(options.chunk_size, max(TILE, rows // TILE * TILE))


def classes_at_once(x: Tensor, classes: int, options: Options) -> int:
    """These logits lie beside both gradients, so with `recompute` they are fewer still."""
    logits = options.chunk_size * classes
    if options.recompute:
        logits = min(logits, max(MIN_LOGITS, x.numel() // 2))
    width = logits // max(1, len(x))
    if width >= classes:
        return classes
    multiple = TILE if width >= TILE else UNIT
    count = ceil_div(classes, max(multiple, width // multiple * multiple))
    return ceil_div(classes, count * multiple) * multiple  # even parts, so the last is no sliver


class Sums(NamedTuple):
    """The gradients of the summed loss, in fp32. One that is not wanted is None."""

    dx: Tensor | None
    d_weight: Tensor | None
    d_bias: Tensor | None


def by_rows(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, sums: Sums, options: Options
) -> tuple[Tensor, Tensor]:
    """Fill `sums`, and return each row's loss and statistics."""
    x, weight, bias = options.cast(rows_of(x)), options.cast(weight), options.cast(bias, True)
    target, regularisers, gain = target.reshape(-1), options.regularisers, options.gain(x.dtype)
    has_gradient = any(y is not None for y in sums)
    grad = x.new_full((), gain, dtype=torch.float32) if has_gradient else None
    step = rows_at_once(x, len(weight), options)
    buffer, losses, statistics = logits_buffer(x, min(len(x), step), len(weight)), [], []
    if sums.d_bias is not None:
        sums.d_bias.zero_()
    for rows in spans(len(x), step):
        inputs, wanted = x[rows], target[rows]
        logits = write_logits(buffer[: len(inputs)], inputs, weight, bias, options)
        loss, saved = row_losses(logits, wanted, options.ignore_index, regularisers)
        losses.append(loss)
        statistics.append(saved)
        if grad is not None:
            overwrite_with_gradient(logits, wanted, saved, grad, regularisers)
        if sums.dx is not None:
            gemm(logits, weight, out=rows_of(sums.dx)[rows], alpha=1 / gain)
        if sums.d_weight is not None:
            beta = float(rows.start > 0)
            gemm_add_inplace(logits.T, inputs, sums.d_weight, alpha=1 / gain, beta=beta)
        if sums.d_bias is not None:
            sums.d_bias.add_(logits.sum(0, dtype=torch.float32), alpha=1 / gain)
    del buffer, logits
    return joined(losses), joined(statistics)


def joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def reduced(losses: Tensor, target: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """The loss, and what its sum was divided by."""
    if options.reduction == "mean":
        divisor = (target != options.ignore_index).sum(dtype=torch.float32)
        return losses.sum().div_(divisor), divisor
    if options.reduction == "sum":
        return losses.sum(), losses.new_ones(())
    # Autograd would refuse a change in place to a result that is a view.
    return losses.view(target.shape).clone(), losses.new_ones(())


def by_classes(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    statistics: Tensor,
    grad: Tensor,
    d_weight: Tensor | None,
    d_bias: Tensor | None,
    options: Options,
) -> None:
    """Fill `d_weight` and `d_bias`. `grad` is each row's loss's gradient, or one for all."""
    x, bias, target = options.cast(rows_of(x)), options.cast(bias, True), target.reshape(-1)
    gain, classes = options.gain(x.dtype), len(weight)
    if grad.dim() and grad.numel():  # the largest of the rows' gradients gets the whole gain
        largest = grad.abs().amax().clamp(min=torch.finfo(torch.float32).tiny)
        grad, alpha = (grad.reshape(-1) / largest).mul_(gain), largest / gain
    else:
        grad, alpha = grad.new_full((), gain), grad.sum() / gain
    step = classes_at_once(x, classes, options)
    buffer = logits_buffer(x, len(x), step)
    for columns in spans(classes, step):
        head, offsets = options.cast(weight[columns]), None if bias is None else bias[columns]
        logits = write_logits(buffer[:, : len(head)], x, head, offsets, options)
        saved = target - columns.start, statistics
        overwrite_with_gradient(logits, *saved, grad, options.regularisers, classes=classes)
        if d_weight is not None and d_weight.dtype in (x.dtype, torch.float32):
            gemm(logits.T, x, out=d_weight[columns], alpha=alpha)
        elif d_weight is not None:
            d_weight[columns] = product(logits.T, x, alpha, d_weight.dtype)
        if d_bias is not None:
            torch.mul(logits.sum(0, dtype=torch.float32), alpha, out=d_bias[columns])


def product(a: Tensor, b: Tensor, alpha: Tensor, dtype: torch.dtype) -> Tensor:
    """alpha * a @ b, rounded once. Under autocast, `dtype` may be the other 16-bit type."""
    return gemm(a, b, alpha=alpha, out_dtype=None if dtype == a.dtype else torch.float32).to(dtype)
