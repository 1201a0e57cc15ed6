"""The GEMMs of a decode layer, as steps of a chain, with the norms before them:

    hidden = x + rmsnorm(branch)
    normed = rmsnorm(hidden)
    out = activation(normed @ cat(weights).T + cat(biases)) + residual

All but the product is optional. Each line is computed in fp32 and rounded once. On Hopper a few
tokens take one launch. With more, the norms take one of their own, which changes no bit. What the
decode kernels cannot read, or are slower at, goes to the row ops and the ordinary GEMMs.

The decode kernels multiply FP8 and 4-bit weights by x as it is. The ordinary GEMMs on FP8 weights
need x in FP8 too.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.activations import GATED, takes_limit
from ...core.linear import MAX_WEIGHTS, UNIT
from ...planning.decoding import linear as planner
from ...planning.decoding.linear import BIASES, SCALES, WEIGHTS, LinearOptions, Schedule
from ...planning.decoding.scales import depth_of
from ...runtime.chain import Steps
from ...runtime.launch import Arguments, device_at
from ..gemm import joined
from ..gemm.activated import ACT
from ..gemm.joined import Product, check_shape
from ..gemm.op import run_step
from ..gemm.scaled_steps import Scaled
from ..rows.norm import FORWARD, Formula
from .linear_op import LINEAR
from .linear_scaled import by_fp8_gemms, by_nibble_gemms, joint_bias

SCHEDULE = Schedule()
COUNTER_DTYPES = torch.int32, torch.int64


class Norm(NamedTuple):
    """An RMSNorm, which multiplies by `weight + weight_offset`."""

    weight: Tensor
    eps: float
    weight_offset: float = 0.0


class Branch(NamedTuple):
    """What is normalised and then added to x, as in Gemma 2 and OLMo 2."""

    value: Tensor
    norm: Norm


class Rows(NamedTuple):
    hidden: Tensor
    """x itself if there is no branch."""
    normed: Tensor
    """`hidden` itself if there is no norm."""


class Projected(NamedTuple):
    out: Tensor
    hidden: Tensor
    """x itself if there is no branch."""
    normed: Tensor | None
    """With `store_normed`."""


def has_kernels(place: torch.device) -> bool:
    """Whether the device has the decode kernels. The CPU has their definition."""
    device = device_at(place, "x")
    return device is None or planner.has_kernels(device.dispatcher)


def linear(
    steps: Steps,
    x: Tensor,
    weights: Sequence[Tensor],
    *,
    scales: Sequence[Tensor] = (),
    biases: Sequence[Tensor | None] = (),
    norm: Norm | None = None,
    branch: Branch | None = None,
    activation: str | None = None,
    limit: float | None = None,
    residual: Tensor | None = None,
    out_fp32: bool = False,
    store_normed: bool = False,
    advance: Tensor | None = None,
    schedule: Schedule = SCHEDULE,
) -> Projected:
    """See the module's formula.

    Args:
        x: (T, K), 16-bit.
        weights: One to three of (N, K), in x's dtype. Under an `activation`, which is a gated one,
            they are the gate's and up's; pass a joint weight as its two halves.
        scales: One for each weight, if all are in e4m3, or all in 4 bits. Those are (N, K / 2).
        biases: None at all, or one for each weight, which may be None.
        residual: In the result's shape. A gated GEMM takes neither this nor `out_fp32`.
        advance: An integer on the device, to which 1 is added. It needs `has_kernels`.
    """
    biases = biases or [None] * len(weights)
    check_product(x, weights, scales, biases, activation, limit, residual, out_fp32)
    if advance is not None and (advance.numel() != 1 or advance.dtype not in COUNTER_DTYPES):
        given = f"shape {tuple(advance.shape)} and dtype {advance.dtype}"
        raise ValueError(f"advance has {given}; it must be one int32 or int64")
    named = *zip(WEIGHTS, weights, strict=False), *zip(BIASES, biases, strict=False)
    optional = (
        *named,
        *zip(SCALES, scales, strict=False),
        ("residual", residual),
        ("advance", advance),
    )
    tensors = {name: y for name, y in optional if y is not None}
    options = LinearOptions(activation, limit, out_fp32, schedule)
    is_few = steps.invariant or len(x) <= schedule.most_tokens

    if is_few and (norm or branch):
        arguments, folded = with_norms(options, x, norm, branch, store_normed)
        if serves(steps, arguments | tensors, folded):
            found = steps.run(LINEAR, arguments | tensors, folded)
            rows = rows_in(found)
            return Projected(found["out"], rows.hidden, rows.normed if store_normed else None)

    rows = normalise(steps, x, norm, branch)
    arguments = {"x": rows.normed, **tensors}
    if is_few and serves(steps, arguments, options):
        out = steps.run(LINEAR, arguments, options)["out"]
    else:
        if advance is not None:
            unread = steps.empty((1, UNIT), x.dtype)
            steps.run(LINEAR, {"x": unread, "advance": advance}, LinearOptions())
        if scales:
            by_gemms = by_fp8_gemms if weights[0].is_floating_point() else by_nibble_gemms
            pairs = [*map(Scaled, weights, scales)]
            out = by_gemms(steps, rows.normed, pairs, biases, residual, options)
        else:
            out = by_ordinary_gemms(steps, rows.normed, weights, biases, residual, options)
    return Projected(out, rows.hidden, rows.normed if store_normed else None)


def normalise(
    steps: Steps, x: Tensor, norm: Norm | None = None, branch: Branch | None = None
) -> Rows:
    """The formula's first two lines alone, as at the end of a layer that has a branch."""
    if not norm and not branch:
        return Rows(x, x)
    arguments, options = with_norms(LinearOptions(), x, norm, branch, store_normed=True)
    if serves(steps, arguments, options):
        return rows_in(steps.run(LINEAR, arguments, options))
    if branch:
        addend = by_row_op(steps, branch.value, branch.norm, torch.float32).normed
        x = by_row_op(steps, x, branch.norm, x.dtype, addend).hidden
    return by_row_op(steps, x, norm, x.dtype) if norm else Rows(x, x)


def rows_in(found: Arguments) -> Rows:
    hidden = "hidden" if "hidden" in found else "x"
    return Rows(found[hidden], found["normed" if "normed" in found else hidden])


def with_norms(
    options: LinearOptions, x: Tensor, norm: Norm | None, branch: Branch | None, store_normed: bool
) -> tuple[Arguments, LinearOptions]:
    arguments = {"x": x}
    if norm:
        check_shape("the norm's weight", norm.weight, tuple(x.shape[1:]))
        arguments["norm_weight"] = norm.weight
        options = options._replace(
            eps=norm.eps, weight_offset=norm.weight_offset, store_normed=store_normed
        )
    if branch:
        own = branch.norm
        check_shape("the branch", branch.value, tuple(x.shape))
        check_shape("the weight of the branch's norm", own.weight, tuple(x.shape[1:]))
        arguments |= {"branch": branch.value, "branch_weight": own.weight}
        options = options._replace(branch_eps=own.eps, branch_weight_offset=own.weight_offset)
    return arguments, options


def serves(steps: Steps, arguments: Arguments, options: LinearOptions) -> bool:
    """Whether one launch of a decode kernel should make this call."""
    layouts = {name: steps.layout(x) for name, x in arguments.items()}
    if (device := device_at(steps.place, "x")) is None:
        return planner.can_read(layouts)
    if not planner.has_kernels(device.dispatcher):
        return False
    return planner.plan_if_best(device.gpu, layouts, options, steps.invariant) is not None


def by_row_op(
    steps: Steps, x: Tensor, norm: Norm, dtype: torch.dtype, addend: Tensor | None = None
) -> Rows:
    formula = Formula(False, norm.eps, norm.weight_offset)
    options = *formula, dtype, None if addend is None else x.dtype, False
    arguments = {"x": x, "weight": norm.weight, "bias": None, "addend": addend}
    found = steps.run(FORWARD, arguments, (options, None))
    return Rows(found.get("second", x), found["out"])


def by_ordinary_gemms(
    steps: Steps,
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    residual: Tensor | None,
    options: LinearOptions,
) -> Tensor:
    has_bias = any(bias is not None for bias in biases)
    if not (options.activation or has_bias or options.out_fp32):
        return joined.side_by_side(steps, x, [weight.T for weight in weights], C=residual)
    edges = [0, *itertools.accumulate(map(len, weights))]
    parts = [slice(start, end) for start, end in itertools.pairwise(edges)]
    if not options.activation:
        out = steps.empty((len(x), edges[-1]), torch.float32 if options.out_fp32 else x.dtype)
        for weight, bias, part in zip(weights, biases, parts, strict=True):
            C = None if residual is None else residual[:, part]
            joined.multiply(steps, Product(x, weight.T), bias=bias, C=C, out=out[:, part])
        return out

    gate, up = weights
    arguments = joined.operands([Product(x, gate.T, up.T)]) | {"alpha": 1.0}
    if has_bias:
        arguments["bias"] = joint_bias(steps, x, len(gate), biases)
    gated = {"activation": options.activation, "limit": options.limit, "store_preact": False}
    return run_step(steps, ACT.op, arguments, **gated, concat_layout=("bias", "C"))["postact_out"]


def check_product(
    x: Tensor,
    weights: Sequence[Tensor],
    scales: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    activation: str | None,
    limit: float | None,
    residual: Tensor | None,
    out_fp32: bool,
) -> None:
    joined.check_count("weights", weights, MAX_WEIGHTS)
    if len(biases) != len(weights):
        raise ValueError(f"there are {len(biases)} biases for {len(weights)} weights")
    if scales and len(scales) != len(weights):
        raise ValueError(f"there are {len(scales)} scales for {len(weights)} weights")
    if len({y.is_floating_point() for y in weights}) > 1:
        raise TypeError("some of the weights are in 4 bits, and some are not")
    for weight, bias in zip(weights, biases, strict=True):
        shape = (*weight.shape[:-1], depth_of(weight)) if scales and weight.dim() else weight.shape
        if x.dim() != 2 or shape[1:] != x.shape[1:]:
            shapes = f"x has shape {tuple(x.shape)} and a weight {tuple(shape)}"
            raise ValueError(f"{shapes}; they must be (T, K) and (N, K)")
        if weight.dtype != x.dtype and not scales:
            raise TypeError(f"a weight has dtype {weight.dtype}, but x has {x.dtype}")
        check_shape("a bias", bias, (len(weight),))
    if limit is not None and not takes_limit(activation):
        raise ValueError(f"limit is {limit!r}, but {activation} has no clamp")
    if activation is None:
        check_shape("residual", residual, (len(x), sum(map(len, weights))))
    elif activation not in GATED:
        raise ValueError(f"activation is {activation!r}; it must be one of {list(GATED)}")
    elif len(weights) != 2 or weights[0].shape != weights[1].shape:
        raise ValueError(f"{activation} takes two weights of one shape: the gate's and up's")
    elif residual is not None or out_fp32:
        raise ValueError(f"a GEMM with {activation} takes neither a residual nor out_fp32")
