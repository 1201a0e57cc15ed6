"""The FP8 GEMMs of a layer, dense or in groups, as steps of a chain.

Operands and scales are as `gemm_scaled` takes them: `a` is (M, K), and a weight is (K, N), which
is fastest with K contiguous. With `offsets`, which share the rows out among E experts, a weight is
(E, K, N) and a bias (E, N); rows in no group then hold garbage.

`fast_accum` is `gemm_scaled`'s `use_fast_accum`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...core import epilogues, formats
from ...core.activations import GATED
from ...planning.gemm import fp8
from ...runtime.chain import Steps
from ...runtime.launch import Arguments
from .activated import ACT
from .grouped_steps import Activated, ActivationSpec
from .op import GemmOp, run_step
from .plain import GEMM

SCALED_GEMM = GEMM.op.in_form(formats.SCALED)
GATED_GEMMS = {
    x: GemmOp(name=ACT.op.name, epilogues=(epilogues.GATED,), form=x)
    for x in (formats.FP8_FAST, formats.FP8_BLOCKS, formats.FP8_BLOCKS_GROUPED)
}


class Scaled(NamedTuple):
    """An FP8 operand."""

    data: Tensor
    scale: Tensor

    def transposed(self) -> "Scaled":
        """A scale with fewer dimensions than its data has no K, and so stays as it is."""
        has_k = self.scale.dim() == self.data.dim()
        return Scaled(self.data.mT, self.scale.mT if has_k else self.scale)


def product(
    steps: Steps,
    a: Scaled,
    weight: Scaled,
    *,
    bias: Tensor | None = None,
    C: Tensor | None = None,
    out: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
    offsets: Tensor | None = None,
    fast_accum: bool = False,
) -> Tensor:
    """a @ weight + bias + C, rounded once.

    `out` is any view, 16-bit or fp32, and may be C. Without it, the result has `dtype`.
    """
    if out is None:
        out = steps.empty((a.data.shape[0], weight.data.shape[-1]), dtype)
    operands = {"A": a.data, "B": weight.data, "scale_a": a.scale, "scale_b": weight.scale}
    others = {"bias": bias, "C": C, "alpha": 1.0, "beta": 1.0, "out": out, "cu_seqlens_m": offsets}
    run_step(steps, SCALED_GEMM, operands | others, use_fast_accum=fast_accum)
    return out


def activated(
    steps: Steps,
    a: Scaled,
    weight: Scaled,
    activation: ActivationSpec,
    *,
    weight_up: Scaled | None = None,
    bias: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
    offsets: Tensor | None = None,
    fast_accum: bool = False,
    store_preact: bool,
) -> Activated:
    """`gemm_act`, with 16-bit results whose bits do not depend on `store_preact`.

    With `weight_up`, `weight` is the gate's. The bias holds gate and up as the weights do: in
    halves, unless one weight interleaves them, which it does if "B" is not among the activation's
    `halves`.

    A large gated GEMM is one kernel, if the fp8 op has one for its scales. Otherwise the
    pre-activation is stored, and so rounded, before the activation.
    """
    operands: Arguments
    if activation.name in GATED and (pair := gate_and_up(weight, weight_up, activation)):
        operands = {"A": a.data, "B": pair[0].data, "B_up": pair[1].data, "cu_seqlens_m": offsets}
        operands |= {"scale_a": a.scale, "scale_b": pair[0].scale, "scale_up": pair[1].scale}
        layouts = {name: steps.layout(x) for name, x in operands.items() if x is not None}
        if form := fp8.gated_form(layouts, fast_accum, steps.invariant):
            is_interleaved = weight_up is None and "B" not in activation.halves
            options = activation._replace(halves=() if is_interleaved else ("bias",)).options
            options |= {"store_preact": store_preact, "out_dtype": dtype, "postact_dtype": dtype}
            operands |= {"bias": bias, "alpha": 1.0}
            results = run_step(steps, GATED_GEMMS[form], operands, **options)
            return Activated(results.get("preact_out"), results["postact_out"])

    weights = [weight] if weight_up is None else [weight, weight_up]
    width, in_halves = weight.data.shape[-1], weight_up is not None or "B" in activation.halves
    sums = steps.empty((a.data.shape[0], len(weights) * width), dtype)
    for i, own in enumerate(weights):
        columns = slice(i * width, (i + 1) * width)
        own_bias, out = None if bias is None else bias[..., columns], sums[:, columns]
        product(steps, a, own, bias=own_bias, out=out, offsets=offsets, fast_accum=fast_accum)

    # A GEMM with no K only runs its epilogue.
    operands = {"A": sums[:, :0], "B": sums[:0], "C": sums, "alpha": 1.0}
    options = activation._replace(halves=("C",) if in_halves else ()).options
    results = run_step(steps, ACT.op, operands, **options, store_preact=store_preact and in_halves)
    preact = results.get("preact_out", sums) if store_preact else None
    return Activated(preact, results["postact_out"])


def gate_and_up(
    weight: Scaled, weight_up: Scaled | None, activation: ActivationSpec
) -> tuple[Scaled, Scaled] | None:
    """As two weights, unless a block of scales holds columns of both."""
    if weight_up is not None:
        return weight, weight_up
    columns, in_halves = weight.data.shape[-1], "B" in activation.halves

    def parts(x: Tensor) -> tuple[Tensor, ...]:
        if x.shape[-1:] in ((), (1,)):
            return x, x
        return x.chunk(2, -1) if in_halves else (x[..., ::2], x[..., 1::2])

    splits_blocks = not (in_halves and fp8.splits_on_blocks(columns))
    if columns % 2 or (splits_blocks and weight.scale.shape[-1:] not in ((), (1,), (columns,))):
        return None
    gate, up = map(Scaled, parts(weight.data), parts(weight.scale))
    return gate, up
