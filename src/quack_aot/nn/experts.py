"""`experts_func`: each token through the experts that were chosen for it, as one autograd node."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..ops.arguments import check_tensor_types
from ..ops.distributed import is_dtensor
from ..ops.experts.layer_checks import ROUTER_DTYPES, check_options, check_shape
from ..ops.experts.layer_definition import define
from ..ops.experts.layer_passes import run_pass
from ..ops.experts.layer_spec import (
    BACKWARD,
    END,
    FORWARD,
    GRADIENT,
    INNER,
    INPUTS,
    ORDER,
    SCALE,
    START,
    TOTAL,
    WEIGHTS,
    ExpertOptions,
    ExpertsPass,
)
from ..ops.gemm import quick_gelu
from ..ops.invariance import batch_invariant, is_invariant
from ..ops.packed.weight import PackedWeight
from ..ops.quack_arguments import own_activation
from ..ops.registration import composite
from ..ops.routing import autocast_dtype, autocasting, cast, needs_gradient, no_autocast
from ..ops.saved import is_batched, may_be_recomputed, saved_tensors, watch_first_saved
from .backward_plans import MAX_PLANNED_ELEMENTS
from .late_gradient import hand_over, is_late
from .weight_grad import fused_total

Tensors = dict[str, Tensor]
BESIDE = tuple([name + end for end in (SCALE, ORDER) for name in WEIGHTS])
"""What packed weights have beside their data."""
SERVED_BY = {
    "d_preact": ("x", "weight1", "weight_up", "bias1"),
    "scaled_postact": ("weight2", "bias2"),
}
"""The inputs whose gradients follow from each result of an `INNER` pass."""


def experts_func(
    x: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    weight1: Tensor | PackedWeight,
    weight2: Tensor | PackedWeight,
    activation: str | None = "swiglu",
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    fuse_grad_accum: bool = False,
    tuned: bool = True,
    recompute: bool = False,
    concat_layout: bool = False,
    *,
    weight_up: Tensor | PackedWeight | None = None,
    bias_up: Tensor | None = None,
    limit: float | None = None,
    plus: Tensor | None = None,
    fp8: bool = False,
) -> Tensor:
    """For each token, the sum over its choices of a weight times an expert's `mlp_func`.

    Nothing waits for the routing. The options are those of `mlp_func`.

    Args:
        x: (..., hidden).
        top_k_index: (..., top_k), int32 or int64. An index outside 0..experts-1 adds nothing.
        top_k_weights: Of the same shape, in 16 bits or fp32.
        weight1: (experts, width, hidden); with a gated activation, 2 * width.
        weight2: (experts, hidden, width).
        plus: It is added before the sum is rounded. It has x's shape, and the result its dtype.
        fp8: With enough rows an expert, the GEMMs that gain by it run in FP8. Only on Hopper.
    """
    tensors = x, top_k_index, top_k_weights, weight1, weight2, weight_up, bias1, bias2, plus
    options = own_activation(activation), limit, bool(concat_layout), bool(recompute), bool(fp8)
    if (
        type(weight1) is PackedWeight
        or type(weight2) is PackedWeight
        or type(weight_up) is PackedWeight
    ):
        data = [y.data if isinstance(y, PackedWeight) else y for y in tensors]
        weights = weight1, weight2, weight_up
        beside = [getattr(y, field, None) for field in ("scale", "order") for y in weights]
        if is_compiling():
            return PACKED_OPERATOR(*beside, *data, bias_up, *options)
        return experts(data, bias_up, ExpertOptions(*options), fuse_grad_accum, beside)
    if is_compiling():
        return OPERATOR(*tensors, bias_up, *options)
    return experts(tensors, bias_up, ExpertOptions(*options), fuse_grad_accum)


def from_operator(*arguments: Any, beside: Sequence[Any] = ()) -> Tensor:
    bias_up, *options = arguments[len(INPUTS) :]
    return experts(arguments[: len(INPUTS)], bias_up, ExpertOptions(*options), False, beside)


PARAMETERS = (
    "Tensor x, Tensor top_k_index, Tensor top_k_weights, Tensor weight1, Tensor weight2, "
    "Tensor? weight_up, Tensor? bias1, Tensor? bias2, Tensor? plus, Tensor? bias_up, "
    "str? activation, float? limit, bool concat_layout, bool recompute, bool fp8"
)
OPERATOR = composite(f"experts({PARAMETERS}) -> Tensor", from_operator)
PACKED_OPERATOR = composite(
    "packed_experts(Tensor? scale1, Tensor? scale2, Tensor? scale_up, Tensor? order1, "
    f"Tensor? order2, Tensor? order_up, {PARAMETERS}) -> Tensor",
    lambda *arguments: from_operator(*arguments[len(BESIDE) :], beside=arguments[: len(BESIDE)]),
)


def experts(
    inputs: Sequence[Any],
    bias_up: Any,
    options: ExpertOptions,
    fuse: bool,
    beside: Sequence[Any] = (),
) -> Tensor:
    """`inputs` has a tensor or None for each of `INPUTS`, and `beside` for each of `BESIDE`."""
    tensors = {name: x for name, x in zip(INPUTS, inputs, strict=True) if x is not None}
    if beside:
        tensors |= {name: x for name, x in zip(BESIDE, beside, strict=True) if x is not None}
    try:
        if dtype := autocast_dtype(tensors["x"]) if autocasting() else None:
            for name in tensors.keys() & ("x", "bias1", "bias2", "plus"):
                tensors[name] = cast(tensors[name], dtype, addend=name != "x")
        if bias_up is not None or "weight_up" in tensors:
            join_biases(tensors, cast(bias_up, dtype, addend=True) if dtype else bias_up)
        if options.activation == quick_gelu.NAME:
            options = through_silu(tensors, options)
        if needs_gradient(*tensors.values()):
            return recorded(tensors, options, dtype, fuse)
        return run_pass(ExpertsPass(options, tuple(tensors)), rounded(tensors, dtype))["out"]
    except (AttributeError, LookupError, NotImplementedError, RuntimeError, TypeError):
        # A call that is right pays for no check here.
        check_types({**dict(zip(INPUTS, inputs, strict=True)), "bias_up": bias_up}, options)
        raise


def check_types(given: dict[str, Any], options: ExpertOptions) -> None:
    required = {name: given[name] for name in INPUTS[: INPUTS.index("weight_up")]}
    check_tensor_types(required, **{x: y for x, y in given.items() if x not in required})
    check_options(options)
    for name, x in given.items():
        if is_dtensor(x):
            raise TypeError(f"{name} is a DTensor; experts_func takes each rank's own experts")


def join_biases(tensors: Tensors, bias_up: Any) -> None:
    """Make `bias1` hold [gate; up]."""
    if "weight_up" not in tensors:
        raise ValueError("bias_up is given without weight_up")
    biases = {"bias1": tensors.get("bias1"), "bias_up": bias_up}
    if given := {name: x for name, x in biases.items() if x is not None}:
        for name in given:
            check_shape(given, name, tuple(tensors["weight1"].shape[:2]))
        like = next(iter(given.values()))
        halves = [torch.zeros_like(like) if x is None else x for x in biases.values()]
        tensors["bias1"] = torch.cat(halves, -1)


def through_silu(tensors: Tensors, options: ExpertOptions) -> ExpertOptions:
    """`quick_gelu(x)` is silu(s x) / s. The router's weights take the division."""
    check_options(options)
    for name in tensors.keys() & ("bias1", "bias2"):
        tensors[name] = quick_gelu.scaled(tensors[name], tensors["x"].dtype)
    if (weights := tensors["top_k_weights"]).dtype in ROUTER_DTYPES:
        tensors["top_k_weights"] = weights.float() / quick_gelu.SCALE
    return options._replace(activation="silu", alpha=quick_gelu.SCALE)


def rounded(tensors: Tensors, autocast: torch.dtype | None) -> Tensors:
    if not autocast:
        return tensors
    return {
        name: cast(x, autocast) if name in WEIGHTS and name + SCALE not in tensors else x
        for name, x in tensors.items()
    }


def recorded(
    tensors: Tensors, options: ExpertOptions, autocast: torch.dtype | None, fuse: bool
) -> Tensor:
    wanted = tuple([name for name, x in tensors.items() if x.requires_grad and name != "plus"])
    call = ExpertsPass(options, tuple(tensors), FORWARD, wanted)
    if not (call.saves and may_be_recomputed()):
        return ExpertsFunction.apply(call, autocast, fuse, None, *tensors.values())
    started: Tensors = {}
    start = call._replace(kind=START)
    unwritten = ExpertsFunction.apply(start, autocast, fuse, started, *tensors.values())
    return EndFunction.apply(unwritten, ExpertsPass(options, tuple(started), END), started)


class ExpertsFunction(torch.autograd.Function):
    """Under autocast it takes the fp32 weights, so their gradients are never rounded to 16 bits.

    Given a dict as `started`, it puts there what `EndFunction` needs, and returns no values.
    """

    @staticmethod
    def forward(
        ctx: Any,
        call: ExpertsPass,
        autocast: torch.dtype | None,
        fuse: bool,
        started: Tensors | None,
        *inputs: Tensor,
    ) -> Tensor:
        tensors = dict(zip(call.names, inputs, strict=True))
        operands, like = rounded(tensors, autocast), tensors.get("plus", tensors["x"])
        results = run_pass(call, operands)
        if started is None:
            out = results.pop("out")
        else:
            started.update(operands, **results)
            out = like.new_empty(()).expand(like.shape)
            del results["postact"]
        saved = tensors | results if call.wanted else {}
        saved.pop("plus", None)
        ctx.save_for_backward(*saved.values())
        if saved:
            watch_first_saved(ctx, inputs[0])
        ctx.call, ctx.saved_names, ctx.fuse, ctx.invariant = (
            call,
            tuple(saved),
            fuse,
            is_invariant(),
        )
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        call, found = ctx.call, {}
        if call.wanted:
            saved = dict(zip(ctx.saved_names, saved_tensors(ctx), strict=True))
            ctx.maybe_clear_saved_tensors()  # so that `gradients` can free them
            by_definition = torch.is_grad_enabled() or is_batched([grad])
            with no_autocast():
                found = (gradients_by_definition if by_definition else gradients)(ctx, saved, grad)
        return None, None, None, None, *map({**found, "plus": grad}.get, call.names)


class EndFunction(torch.autograd.Function):
    """The second GEMM and the tokens' sums. `ExpertsFunction` computes their gradient.

    A checkpoint stops recomputing once it has all that was saved, and so never repeats this.
    """

    @staticmethod
    def forward(ctx: Any, unwritten: Tensor, call: ExpertsPass, tensors: Tensors) -> Tensor:
        return run_pass(call, tensors)["out"]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None, None


def gradients(ctx: Any, saved: Tensors, grad: Tensor) -> dict[str, Tensor | None]:
    """By input. A weight has None if its gradient was added to `weight.grad`.

    It takes the pre-activation out of `saved`.
    """
    call, x = ctx.call, saved["x"]
    wide = tuple([name for name in WEIGHTS if saved.get(name, x).dtype == torch.float32])
    tensors = {**rounded(saved, x.dtype), GRADIENT + "out": cast(grad, x.dtype)}
    for name, (node, _) in zip(call.names, ctx.next_functions, strict=True) if ctx.fuse else ():
        if name in WEIGHTS and (total := fused_total(node, grad, x)) is not None:
            tensors[TOTAL + name] = total
            torch.autograd.graph.increment_version(total)
    backward = ExpertsPass(call.options, tuple(tensors), BACKWARD, call.wanted, wide)
    elements = saved.pop("preact").numel() if call.saves else 0
    if type(elements) is int and elements > MAX_PLANNED_ELEMENTS and backward.needs_inner_gradient:
        second = saved["weight2"].grad_fn
        results = in_three_passes(backward, tensors, second if is_late(second) else None)
    else:
        with batch_invariant() if ctx.invariant and not call.saves else contextlib.nullcontext():
            results = run_pass(backward, tensors)
    return {name: results.get(GRADIENT + name) for name in call.wanted}


def in_three_passes(backward: ExpertsPass, tensors: Tensors, late_node: Any) -> Tensors:
    """The same steps. Each large tensor is freed before the next weight's gradient is allocated.

    `late_node`, if there is one, takes over the gradient of `weight2`.
    """
    results = run_pass(backward._replace(kind=INNER), tensors)
    del tensors["preact"]
    for name, inputs in SERVED_BY.items():
        given = tensors | {name: results.pop(name)}
        wanted = [x for x in backward.wanted if x in inputs]
        if late_node is not None and "weight2" in wanted and is_worth_keeping(given):
            wanted.remove("weight2")
            hand_over(late_node, second_gradient(backward, given))
        if wanted:
            results |= run_pass(backward._replace(names=tuple(given), wanted=tuple(wanted)), given)
    return results


def is_worth_keeping(given: Tensors) -> bool:
    return given["scaled_postact"].numel() + given["x"].numel() < given["weight2"].numel()


def second_gradient(backward: ExpertsPass, given: Tensors) -> Callable[[], Tensor]:
    """It keeps no node of the graph alive, and not x, of which the pass needs only the sizes."""
    kept = {name: x.detach() for name, x in (given | {"x": given[GRADIENT + "out"]}).items()}
    call = backward._replace(names=tuple(kept), wanted=("weight2",))
    return lambda: run_pass(call, kept)[GRADIENT + "weight2"]


def gradients_by_definition(ctx: Any, saved: Tensors, grad: Tensor) -> dict[str, Tensor | None]:
    """For a second derivative, or a batch of gradients."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # One input may be computed from another, and that path is not this node's to count.
        apart = {name: saved[name].view_as(saved[name]) for name in ctx.call.wanted}
        out = define(saved | apart, ctx.call.options).to(grad.dtype)
        found = torch.autograd.grad(out, list(apart.values()), grad, create_graph=create_graph)
    return dict(zip(apart, found, strict=True))
