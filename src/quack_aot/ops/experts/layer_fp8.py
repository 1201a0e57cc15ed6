"""Experts that train in FP8, on weights that are held in 16 bits.

Both forward GEMMs and that of x's gradient multiply in e4m3, with scales by 1x128 of the rows and
by 128x128 of the weight. The others stay in 16 bits: the one through the activation hides a heavy
epilogue, and no FP8 kernel has groups along K.
"""

from torch import Tensor

from ...runtime.chain import Steps
from ..gemm.scaled_steps import Scaled, product
from ..packed.formats import BLOCK_FP8
from ..quantize.records import Wanted
from ..quantize.steps import quantize
from .layer_spec import ExpertOptions, Sizes

LEAST_ROWS = 2048
"""Of the mean expert. Each pass quantises all the weights, which fewer rows do not repay."""


def multiplies_in_fp8(steps: Steps, options: ExpertOptions, sizes: Sizes) -> bool:
    """Inside `batch_invariant()` the rows have no say."""
    if not options.fp8:
        return False
    BLOCK_FP8.check_device(steps.place)
    return options.alpha == 1 and (steps.invariant or sizes.rows >= LEAST_ROWS * sizes.experts)


def quantized_weight(steps: Steps, weight: Tensor) -> Scaled:
    """Both are (E, K, N). The result has K contiguous."""
    rows = quantize(steps, weight.mT, Wanted("128x128")).rows
    assert rows is not None
    return rows.transposed()


def fp8_product(
    steps: Steps, a: Tensor, weight: Tensor, offsets: Tensor, C: Tensor | None, out: Tensor
) -> None:
    operands = BLOCK_FP8.operand(steps, a), quantized_weight(steps, weight)
    product(steps, *operands, offsets=offsets, C=C, out=out)
