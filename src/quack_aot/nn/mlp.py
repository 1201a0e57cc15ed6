"""Two linear layers with an activation between them."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from ..core.activations import GATED
from ..ops.distributed import is_dtensor
from ..ops.gemm import quick_gelu
from ..ops.gemm.activated import gemm_act, gemm_dact
from ..ops.gemm.halves import to_halves
from ..ops.gemm.plain import gemm, gemm_add
from ..ops.invariance import batch_invariant, is_invariant
from ..ops.packed.weight import PackedWeight
from ..ops.quack_arguments import own_activation
from ..ops.registration import composite
from ..ops.routing import autocast_dtype, autocasting, cast, direct, needs_gradient, no_autocast
from ..ops.saved import saved_tensors
from ..runtime.launch import run
from . import launch
from .activation import Activation, activated, check_activation, in_halves
from .backward_plans import MAX_PLANNED_ELEMENTS, MLP_GRADIENTS, MlpGradients, fits_a_plan
from .bias_grad import bias_gradient, has_few_rows
from .checks import check_weights
from .children import is_bare_linear, weight_and_bias
from .launch import rows_of
from .linear import linear_func, product, shaped_like
from .mlp_checks import check_mlp
from .packed_mlp import packed_mlp
from .sharded import sharded_mlp
from .weight_grad import is_transposed, weight_gradient


def mlp_func(
    x: Tensor,
    weight1: Tensor | PackedWeight,
    weight2: Tensor | PackedWeight,
    activation: str | None,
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
) -> Tensor:
    """activation(x @ weight1.T + bias1) @ weight2.T + bias2; see `linear_func` and `gemm_act`.

    With a gated activation, the even rows of `weight1` are the gate's and the odd ones up's.

    Args:
        recompute: Save only x for the backward pass, and not the pre-activation too.
        concat_layout: `weight1` and `bias1` hold [gate; up].
        weight_up: Up's weight, with `bias_up`. `weight1` and `bias1` are then the gate's.
    """
    activation = own_activation(activation)
    if (
        type(weight1) is PackedWeight
        or type(weight2) is PackedWeight
        or type(weight_up) is PackedWeight
    ):
        given = x, weight1, weight2, weight_up, bias1, bias_up, bias2
        return packed_mlp(given, activation, limit, concat_layout, recompute, fuse_grad_accum)
    tensors = x, weight1, weight2, weight_up, bias1, bias_up, bias2
    if is_compiling():
        return OPERATOR(*tensors, activation, limit, bool(concat_layout), bool(recompute))
    return mlp(*tensors, activation, limit, concat_layout, recompute, fuse_grad_accum)


def mlp(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    w_up: Tensor | None,
    b1: Tensor | None,
    b_up: Tensor | None,
    b2: Tensor | None,
    activation: str | None,
    limit: float | None,
    concat: bool,
    recompute: bool,
    fuse: bool = False,
) -> Tensor:
    act = activation, limit, in_halves(concat, w_up, b_up)
    if is_dtensor(x) or is_dtensor(w1):
        tensors = {"x": x, "weight1": w1, "weight2": w2, "weight_up": w_up}
        tensors |= {"bias1": b1, "bias_up": b_up, "bias2": b2}
        options: Any = {"limit": limit, "concat_layout": concat, "recompute": recompute}
        return sharded_mlp(mlp_func, tensors, activation=activation, **options)
    dtype = None
    try:
        if autocasting() and (dtype := autocast_dtype(x)):
            x = cast(x, dtype)
        if needs_gradient(x, w1, w_up, b1, b_up):
            out, _ = MLPFunction.apply(x, w1, w2, w_up, b1, b_up, b2, act, dtype, recompute, fuse)
        else:
            _, post = hidden(x, w1, w_up, b1, b_up, act, dtype, False)
            # It is saved, so its shape must not depend on the way that `hidden` took.
            post = shaped_like(x, post)
            is_scaled = activation == quick_gelu.NAME
            out = unscaled(post, w2, b2, dtype) if is_scaled else linear_func(post, w2, b2, fuse)
        return shaped_like(x, out)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        # A call that is right pays for no check here. One that failed is explained in our terms.
        check_mlp(x, w1, w2, w_up, b1, b_up, b2, act, dtype)
        raise


OPERATOR = composite(
    "mlp(Tensor x, Tensor weight1, Tensor weight2, Tensor? weight_up, Tensor? bias1, "
    "Tensor? bias_up, Tensor? bias2, str? activation, float? limit, bool concat_layout, "
    "bool recompute) -> Tensor",
    mlp,
)


def hidden(
    x: Tensor,
    w1: Tensor,
    w_up: Tensor | None,
    b1: Tensor | None,
    b_up: Tensor | None,
    act: Activation,
    autocast: torch.dtype | None,
    store: bool,
) -> tuple[Tensor | None, Tensor]:
    """The pre-activation's rows if they are to be stored, and the post-activation or its rows.

    With `quick_gelu` both are `quick_gelu.SCALE` times too large, which the later GEMMs undo.
    """
    activation, limit, halves = act
    if autocast:
        w1, w_up = cast(w1, autocast), cast(w_up, autocast)
        b1, b_up = cast(b1, autocast, addend=True), cast(b_up, autocast, addend=True)
    if w_up is not None and not (b1 is None and b_up is None):
        b1 = joined_bias(x, w1, b1, w_up, b_up)
    concat = () if not halves else ("B", "bias") if w_up is None else ("bias",)
    x = x if x.stride(-1) == 1 else x.contiguous()
    options: Any = {
        "activation": activation,
        "limit": limit,
        "concat_layout": concat,
        "store_preact": store,
    }
    if activation == quick_gelu.NAME:
        options |= {"activation": "silu", "alpha": quick_gelu.SCALE}
        b1 = quick_gelu.scaled(b1, x.dtype)
    elif direct(x, w1, w_up, b1):
        return launch.linear_act(x, w1, w_up, b1, options)
    return gemm_act(
        rows_of(x), w1.t(), None, b1, B_up=None if w_up is None else w_up.t(), **options
    )


def unscaled(post: Tensor, w2: Tensor, b2: Tensor | None, autocast: torch.dtype | None) -> Tensor:
    """The rows of the second layer's result, after `quick_gelu`."""
    if autocast:
        w2, b2 = cast(w2, autocast), cast(b2, autocast, addend=True)
    check_weights(post, post.shape[-1], w2, b2, "2")
    return gemm(rows_of(post), w2.T, bias=b2, alpha=1 / quick_gelu.SCALE)


def joined_bias(x: Tensor, w1: Tensor, b1: Any, w_up: Tensor, b_up: Any) -> Tensor:
    check_weights(x, x.shape[-1], w1, b1, "1")
    check_weights(x, x.shape[-1], w_up, b_up, "_up")
    b1 = torch.zeros_like(b_up) if b1 is None else b1
    return torch.cat((b1, torch.zeros_like(b1) if b_up is None else b_up))


class MLPFunction(torch.autograd.Function):
    """Its tensors are x, weight1, weight2, weight_up, bias1, bias_up and bias2.

    It returns the pre-activation beside the result, so that a second derivative reaches the first
    layer through that. Like the separate layers, it then saves only what a wanted gradient reads.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        x, w1, w2, w_up, b1, b_up, b2, ctx.act, autocast, recompute, ctx.fuse = arguments
        needs = ctx.needs_input_grad
        pre, post = hidden(x, w1, w_up, b1, b_up, ctx.act, autocast, not recompute)
        ctx.save_for_backward(
            x if recompute or needs[1] or needs[3] else None,
            *((w1, w_up) if recompute or needs[0] else (None, None)),
            *((b1, b_up) if recompute else (None, None)),
            w2,
            pre,
        )
        ctx.set_materialize_grads(False)
        ctx.shape, ctx.invariant = x.shape, is_invariant()
        ctx.dtypes = [None if tensor is None else tensor.dtype for tensor in arguments[:7]]
        second = unscaled if ctx.act[0] == quick_gelu.NAME else product
        out = second(post, w2, b2, autocast)
        ctx.transposed = (
            is_transposed(w1),
            is_transposed(w2),
            w_up is not None and is_transposed(w_up),
        )
        return out, pre

    @staticmethod
    def backward(ctx: Any, grad: Any, d_saved: Tensor | None) -> tuple[Tensor | None, ...]:
        """`d_saved`, the gradient of the returned pre-activation, is a second derivative's."""
        x, w1, w_up, b1, b_up, w2, pre = saved_tensors(ctx)
        ctx.maybe_clear_saved_tensors()  # so that `pre` is freed below, unless the graph is kept
        (activation, limit, halves), needs, dtypes = ctx.act, ctx.needs_input_grad, ctx.dtypes
        scale = 1.0
        if activation == quick_gelu.NAME:
            activation, scale = "silu", quick_gelu.SCALE
            d_saved = None if d_saved is None else scale * d_saved
        is_small = pre is not None and pre.numel() <= MAX_PLANNED_ELEMENTS
        is_small = is_small and (not any(needs[4:7]) or has_few_rows(pre))
        is_usual = d_saved is None and grad is not None and not (ctx.fuse or autocasting())
        if is_small and is_usual and fits_a_plan(grad, x, w1, w_up, w2, pre):
            tensors = {"grad": grad, "pre": pre, "x": x}
            for name, w in (("weight1", w1), ("weight2", w2), ("weight_up", w_up)):
                tensors[name] = cast(w, dtypes[0])
            return planned_gradients(ctx, tensors, activation, scale)
        transposed = dict(zip((1, 2, 3), ctx.transposed, strict=True))
        nodes = [node for node, _ in ctx.next_functions] if ctx.fuse else [None] * 4
        grads: list[Any] = [None] * len(needs)
        d_pre: Any = to_halves(d_saved, -1) if halves and d_saved is not None else d_saved
        with no_autocast():
            if grad is not None:
                grad = rows_of(grad).contiguous()
                if pre is None:
                    with batch_invariant() if ctx.invariant else contextlib.nullcontext():
                        pre = hidden(x, w1, w_up, b1, b_up, ctx.act, dtypes[0], True)[0]
                options: Any = {"concat_layout": ("out",) if halves else (), "limit": limit}
                through, post = gemm_dact(grad, cast(w2, dtypes[0]), pre, activation, **options)
                d_pre = through if d_pre is None else through + d_pre
                del pre, through
                if needs[2]:
                    grads[2] = weight_gradient(
                        grad, post, dtypes[2], nodes[2], transposed[2], 1 / scale
                    )
                if needs[6]:
                    grads[6] = bias_gradient(grad, dtypes[6])
                del post, grad
            if d_pre is None:
                return tuple(grads)
            d_up: Any
            d_first, d_up = (d_pre, None) if dtypes[3] is None else d_pre.tensor_split(2, 1)
            if needs[0]:
                grads[0] = input_gradient(d_first, w1, d_up, w_up).view(ctx.shape)
            rows: Any = None if x is None else rows_of(x)
            for part, weight, bias in ((d_first, 1, 4), (d_up, 3, 5)):
                if needs[weight]:
                    grads[weight] = weight_gradient(
                        part, rows, dtypes[weight], nodes[weight], transposed[weight]
                    )
                if needs[bias]:
                    grads[bias] = bias_gradient(part, dtypes[bias])
        return tuple(grads)


def planned_gradients(
    ctx: Any, tensors: dict[str, Any], activation: str | None, scale: float
) -> tuple[Tensor | None, ...]:
    """What `MLPFunction.backward` returns, with all of its GEMMs in one native call."""
    (_, limit, halves), needs, dtypes = ctx.act, ctx.needs_input_grad, ctx.dtypes
    wanted = tuple([dtypes[i] if needs[i] else None for i in range(1, 7)])
    has_up, shape = dtypes[3] is not None, ctx.shape if needs[0] else None
    plan = MlpGradients(
        activation, limit, halves, has_up, scale, shape, wanted[:3], ctx.transposed, wanted[3:]
    )
    found = run(MLP_GRADIENTS, tensors, plan)
    names = "d_x", "d_weight1", "d_weight2", "d_weight_up", "d_bias1", "d_bias_up", "d_bias2"
    return *map(found.get, names), None, None, None, None


def input_gradient(d_first: Tensor, w1: Tensor, d_up: Tensor | None, w_up: Tensor | None) -> Tensor:
    """The gate's share stays in fp32 until up's is added."""
    if d_up is None:
        return gemm(d_first, cast(w1, d_first.dtype))
    share = gemm(d_first, cast(w1, d_first.dtype), out_dtype=torch.float32)
    return gemm_add(d_up, cast(w_up, d_up.dtype), share)


class MLP(nn.Module):
    """`mlp_func` on the parameters of two `nn.Linear`s, `fc1` and `fc2`.

    While either is hooked, wrapped or replaced, as by LoRA, both are called instead.

    `hidden_features` is the width of the activation's result. It defaults to 4 times
    `in_features`, or 8/3 times with a gated activation, and is rounded up to `multiple_of`.
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        bias1: bool = False,
        bias2: bool = False,
        activation: str | None = "gelu_tanh_approx",
        multiple_of: int = 1,
        device: Any = None,
        dtype: torch.dtype | None = None,
        fuse_grad_accum: bool = False,
        tuned: bool = True,
        recompute: bool = False,
        concat_layout: bool = False,
        *,
        limit: float | None = None,
    ) -> None:
        super().__init__()
        activation = own_activation(activation)
        check_activation(activation, limit, concat_layout)
        if multiple_of < 1:
            raise ValueError(f"multiple_of must be positive, got {multiple_of!r}")
        self.activation, self.gated, self.limit = activation, activation in GATED, limit
        self.fuse_grad_accum, self.recompute = fuse_grad_accum, recompute
        self.concat_layout = concat_layout
        if hidden_features is None:
            hidden_features = 8 * in_features // 3 if self.gated else 4 * in_features
        width = -(-hidden_features // multiple_of) * multiple_of
        outputs = in_features if out_features is None else out_features
        self.fc1 = nn.Linear(in_features, 2 * width if self.gated else width, bias1, device, dtype)
        self.fc2 = nn.Linear(width, outputs, bias2, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        fc1, fc2 = self.fc1, self.fc2
        if not (is_bare_linear(fc1) and is_bare_linear(fc2)):
            return fc2(activated(fc1(input), (self.activation, self.limit, self.concat_layout)))
        (w1, b1), (w2, b2) = weight_and_bias(fc1), weight_and_bias(fc2)
        return mlp_func(
            input,
            w1,
            w2,
            self.activation,
            b1,
            b2,
            self.fuse_grad_accum,
            recompute=self.recompute,
            concat_layout=self.concat_layout,
            limit=self.limit,
        )

    def extra_repr(self) -> str:
        return f"activation={self.activation}"
