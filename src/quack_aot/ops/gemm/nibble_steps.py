"""The GEMMs of a layer on 4-bit weights, dense or in groups, as steps of a chain.

x is a 16-bit matrix. A weight is as `core/nibbles.py` has it: (N, K), or with `offsets`, which
share the rows out among E experts, (E, N, K). A bias is then (E, N), and rows in no group hold
garbage. With an `index`, row r of the first operand is `x[index[r]]`.

Each step is one kernel of the w4 op, which decodes the weights in its registers. For very many
rows, and on cards that lack that op, the weights are unpacked into scratch for a 16-bit GEMM. A
backward pass always does that, through `unpack`.
"""

import itertools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ...core.activations import GATED
from ...planning.w4.gemm import W4Options
from ...runtime.chain import Steps
from ...runtime.launch import Arguments
from ..experts.sums import sum_choices
from . import grouped_steps, joined
from .activated import ACT
from .grouped_steps import Activated, ActivationSpec
from .nibble_op import W4_GEMM
from .nibble_unpack import UNPACK_NIBBLES
from .op import run_step
from .scaled_steps import Scaled


def unpack(steps: Steps, weight: Scaled, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    """Its values, rounded once to 16 bits. `out` may be some rows of a larger tensor."""
    if out is None:
        out = steps.empty((*weight.data.shape[:-1], 2 * weight.data.shape[-1]), dtype)
    steps.run(UNPACK_NIBBLES, {"data": weight.data, "scale": weight.scale, "out": out}, None)
    return out


def spans_of(weights: Sequence[Scaled]) -> list[slice]:
    """Each one's outputs, among those of all."""
    edges = itertools.accumulate((x.data.shape[-2] for x in weights), initial=0)
    return list(itertools.starmap(slice, itertools.pairwise(edges)))


def unpack_together(steps: Steps, weights: Sequence[Scaled], dtype: torch.dtype) -> Tensor:
    """As one weight, with the outputs of each in turn."""
    spans, (*experts, _, size) = spans_of(weights), weights[0].data.shape
    whole = steps.empty((*experts, spans[-1].stop, 2 * size), dtype)
    for weight, span in zip(weights, spans, strict=True):
        unpack(steps, weight, dtype, whole[..., span, :])
    return whole


def numbered(name: str, tensors: Sequence[Tensor | None]) -> Arguments:
    return {f"{name}{i}": x for i, x in enumerate(tensors)}


def operands(x: Tensor, weights: Sequence[Scaled], offsets: Tensor | None) -> Arguments:
    """As `W4Gemm` takes them."""
    data, scales = zip(*weights, strict=True)
    return {"x": x, "offsets": offsets} | numbered("data", data) | numbered("scale", scales)


def unpacks(steps: Steps, rows: int, weights: Sequence[Scaled], dtype: torch.dtype) -> bool:
    """Whether a step on so many rows unpacks these weights. Experts share the rows out."""
    x = steps.empty((), dtype).expand(rows, 2 * weights[0].data.shape[-1])
    return not W4_GEMM.suits(steps, operands(x, weights, None), W4Options())


def product(
    steps: Steps,
    x: Tensor,
    weights: Sequence[Scaled],
    *,
    biases: Sequence[Tensor | None] = (),
    C: Tensor | None = None,
    out: Tensor | None = None,
    dtype: torch.dtype | None = None,
    offsets: Tensor | None = None,
) -> Tensor:
    """x @ cat(weights).T + cat(biases) + C, rounded once, for 1 to 3 weights.

    `out` is any view, 16-bit or fp32, and may be C. Without it, the result has `dtype`, or x's.
    """
    joined.check_count("weights", weights, 3)
    spans, biases = spans_of(weights), biases or [None] * len(weights)
    if out is None:
        out = steps.empty((x.shape[0], spans[-1].stop), dtype or x.dtype)
    arguments = operands(x, weights, offsets) | numbered("bias", biases)
    for name, whole in ("c", C), ("out", out):
        arguments |= numbered(name, [] if whole is None else [whole[:, span] for span in spans])
    if W4_GEMM.suits(steps, arguments, W4Options()):
        steps.run(W4_GEMM, arguments, W4Options())
        return out

    parts = list(zip(([y] for y in weights), biases, spans, strict=True))
    if all(bias is None for bias in biases):
        parts = [(list(weights), None, slice(None))]
    for own, bias, span in parts:
        weight, addend = unpack_together(steps, own, x.dtype).mT, C if C is None else C[:, span]
        if offsets is None:
            joined.multiply(steps, joined.Product(x, weight), bias=bias, C=addend, out=out[:, span])
        else:
            grouped_steps.product(steps, x, weight, offsets, bias=bias, C=addend, out=out[:, span])
    return out


def activated(
    steps: Steps,
    x: Tensor,
    weight: Scaled,
    activation: ActivationSpec,
    *,
    weight_up: Scaled | None = None,
    bias: Tensor | None = None,
    C: Tensor | None = None,
    offsets: Tensor | None = None,
    index: Tensor | None = None,
    store_preact: bool,
) -> Activated:
    """`gemm_act`, with results in x's dtype, whose bits do not depend on `store_preact`.

    With `weight_up`, `weight` is the gate's. The bias and C hold gate and up as the weights do: in
    halves, unless one weight interleaves them, which it does if "B" is not among the activation's
    `halves`. Groups come with an `index`, and with no C.
    """
    in_halves = activation.name in GATED and (weight_up is not None or "B" in activation.halves)
    weights = [weight] if weight_up is None else [weight, weight_up]
    # For its checks and its price, x stands for the rows that will be gathered.
    rows = x if index is None else x.as_strided((len(index), x.shape[1]), (0, 0))
    if W4_GEMM.suits(steps, operands(rows, weights, offsets), W4Options()):
        rows = x if index is None else sum_choices(steps, x, index[:, None], None, None, x.dtype)
        if activation.name in GATED:
            addends = {"bias": bias, "c": C}
            return gated(steps, rows, weights, activation, addends, offsets, store_preact)
        preact = product(steps, rows, weights, biases=[bias], C=C, offsets=offsets)
        # A GEMM with no K only runs its epilogue.
        arguments = {"A": preact[:, :0], "B": preact[:0], "C": preact, "alpha": 1.0}
        options = activation._replace(halves=()).options
        results = run_step(steps, ACT.op, arguments, **options, store_preact=False)
        return Activated(preact if store_preact else None, results["postact_out"])

    whole = unpack_together(steps, weights, x.dtype).mT
    activation = activation._replace(halves=("B", "bias") * in_halves)
    if offsets is not None:
        assert index is not None and C is None
        return grouped_steps.activated(
            steps, x, whole, offsets, index, activation, bias=bias, store_preact=store_preact
        )
    if in_halves and C is None and activation.limit is None:
        products, name = [joined.Product(x, *whole.chunk(2, 1))], str(activation.name)
        return Activated(*joined.gated(steps, products, name, bias=bias, store_preact=store_preact))
    arguments = {"A": x, "B": whole, "bias": bias, "C": C, "alpha": 1.0}
    options = activation._replace(halves=("B", "bias", "C") * in_halves).options
    results = run_step(steps, ACT.op, arguments, **options, store_preact=store_preact)
    return Activated(results.get("preact_out"), results["postact_out"])


def gated(
    steps: Steps,
    x: Tensor,
    weights: Sequence[Scaled],
    activation: ActivationSpec,
    addends: Mapping[str, Tensor | None],
    offsets: Tensor | None,
    store_preact: bool,
) -> Activated:
    """As one kernel, which takes the gate's and up's part of each tensor apart."""
    in_halves, columns = len(weights) == 2 or "B" in activation.halves, spans_of(weights)[-1].stop
    if columns % 2 or weights[0].data.shape != weights[-1].data.shape:
        raise ValueError("a gated activation needs as many rows of the gate's weight as of up's")
    in_turn = [slice(0, None, 2), slice(1, None, 2)]
    parts = [slice(columns // 2), slice(columns // 2, None)] if in_halves else in_turn
    if len(weights) == 1:
        experts = (slice(None),) * (offsets is not None)
        weights = [Scaled(*(y[(*experts, part)] for y in weights[0])) for part in parts]
    preact = steps.empty((len(x), columns), x.dtype) if store_preact else None
    post = steps.empty((len(x), columns // 2), x.dtype)
    arguments = operands(x, weights, offsets) | {"post": post}
    for name, whole in {**addends, "out": preact}.items():
        own = in_turn if name == "out" else parts
        arguments |= numbered(name, [] if whole is None else [whole[..., y] for y in own])
    steps.run(W4_GEMM, arguments, W4Options(activation.name, activation.limit))
    return Activated(preact, post)
