"""Two linear layers with an activation between them."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from ..core.activations import GATED
from ..ops.fused import gemm_act, gemm_dact
from ..ops.fused_call import Fusion, check_fusion
from ..ops.gemm import gemm, gemm_add
from ..ops.gemm_call import check_tensor_types
from ..ops.library import composite
from ..ops.routing import autocast_dtype, autocasting, cast, direct, needs_gradient, no_autocast
from . import launch
from .checks import check_input, check_weights
from .launch import rows_of
from .linear import bias_gradient, linear_func, product, shaped_like
from .weight_grad import weight_gradient

Activation = tuple[str | None, float | None, bool]
"""Its name, its limit, and whether gate and up are halves, not interleaved."""


def mlp_func(
    x: Tensor,
    weight1: Tensor,
    weight2: Tensor,
    activation: str | None,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    fuse_grad_accum: bool = False,
    tuned: bool = True,
    recompute: bool = False,
    concat_layout: bool = False,
    *,
    weight_up: Tensor | None = None,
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
    if concat and w_up is not None:
        raise ValueError("concat_layout says that weight1 holds up too, but weight_up is given")
    if b_up is not None and w_up is None:
        raise ValueError("bias_up is given without weight_up")
    act = activation, limit, bool(concat) or w_up is not None
    dtype = None
    try:
        if autocasting() and (dtype := autocast_dtype(x)):
            x = cast(x, dtype)
        if needs_gradient(x, w1, w_up, b1, b_up):
            out = MLPFunction.apply(x, w1, w2, w_up, b1, b_up, b2, act, dtype, recompute, fuse)
        else:
            _, post = hidden(x, w1, w_up, b1, b_up, act, dtype, False)
            out = linear_func(post, w2, b2, fuse)
        return shaped_like(x, out)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        # A call that is right pays for no check here. One that failed is explained in our terms.
        check_mlp(x, w1, w2, w_up, b1, b_up, b2, act, dtype)
        raise


OPERATOR = composite(
    "mlp(Tensor x, Tensor weight1, Tensor weight2, Tensor? weight_up, Tensor? bias1, "
    "Tensor? bias_up, Tensor? bias2, str? activation, float? limit, bool concat_layout, "
    "bool recompute) -> Tensor",
    mlp,
)


def check_mlp(*arguments: Any) -> None:
    x, w1, w2, w_up, b1, b_up, b2, (activation, limit, halves), dtype = arguments
    required = {"x": x, "weight1": w1, "weight2": w2}
    check_tensor_types(required, weight_up=w_up, bias1=b1, bias_up=b_up, bias2=b2)
    check_activation(activation, limit, halves)
    check_input(x)
    if dtype:
        w1, w2, w_up, b1, b_up, b2 = (cast(t, dtype) for t in (w1, w2, w_up, b1, b_up, b2))
    check_weights(x, x.shape[-1], w1, b1, "1")
    width = w1.shape[0]
    if w_up is not None:
        check_weights(x, x.shape[-1], w_up, b_up, "_up")
        if w_up.shape[0] != width:
            raise ValueError(f"weight_up has {w_up.shape[0]} rows, but weight1 has {width}")
    elif activation in GATED:
        if width % 2:
            raise ValueError(f"weight1 has {width} rows; {activation} needs an even number")
        width //= 2
    check_weights(x, width, w2, b2, "2")


def check_activation(activation: str | None, limit: float | None, halves: bool) -> None:
    check_fusion(Fusion(False, activation, limit))
    if halves and activation not in GATED:
        raise ValueError(f"concat_layout and weight_up need a gated activation, not {activation}")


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
    """The pre-activation's rows if they are to be stored, and the post-activation or its rows."""
    activation, limit, halves = act
    if autocast:
        w1, w_up = cast(w1, autocast), cast(w_up, autocast)
        b1, b_up = cast(b1, autocast, addend=True), cast(b_up, autocast, addend=True)
    if w_up is not None and not (b1 is None and b_up is None):
        b1 = joined_bias(x, w1, b1, w_up, b_up)
    concat = () if not halves else ("B", "bias") if w_up is None else ("bias",)
    x = x if x.stride(-1) == 1 else x.contiguous()
    if direct(x, w1, w_up, b1):
        return launch.linear_act(x, w1, w_up, b1, (False, activation, limit, concat, store))
    B_up = None if w_up is None else w_up.t()
    options: Any = {"store_preact": store, "B_up": B_up, "concat_layout": concat, "limit": limit}
    return gemm_act(rows_of(x), w1.t(), None, b1, activation, **options)


def joined_bias(x: Tensor, w1: Tensor, b1: Any, w_up: Tensor, b_up: Any) -> Tensor:
    check_weights(x, x.shape[-1], w1, b1, "1")
    check_weights(x, x.shape[-1], w_up, b_up, "_up")
    b1 = torch.zeros_like(b_up) if b1 is None else b1
    return torch.cat((b1, torch.zeros_like(b1) if b_up is None else b_up))


class MLPFunction(torch.autograd.Function):
    """Its tensors are x, weight1, weight2, weight_up, bias1, bias_up and bias2."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        x, w1, w2, w_up, b1, b_up, b2, ctx.act, autocast, recompute, ctx.fuse = arguments
        pre, post = hidden(x, w1, w_up, b1, b_up, ctx.act, autocast, not recompute)
        ctx.save_for_backward(x, w1, w2, w_up, b1, b_up, pre)
        ctx.b2_dtype = None if b2 is None else b2.dtype
        return product(post, w2, b2, autocast)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, w1, w2, w_up, b1, b_up, pre = ctx.saved_tensors
        ctx.maybe_clear_saved_tensors()  # so that `pre` is freed below, unless the graph is kept
        (activation, limit, halves), needs, dtype = ctx.act, ctx.needs_input_grad, x.dtype
        nodes = [node for node, _ in ctx.next_functions] if ctx.fuse else [None] * 4
        grads: list[Any] = [None] * len(needs)
        grad, rows = rows_of(grad).contiguous(), rows_of(x)
        with no_autocast():
            # A second derivative needs a pre-activation that is part of the graph.
            if pre is None or torch.is_grad_enabled():
                pre = hidden(rows, w1, w_up, b1, b_up, ctx.act, dtype, True)[0]
            options: Any = {"concat_layout": ("out",) if halves else (), "limit": limit}
            d_pre, post = gemm_dact(grad, cast(w2, dtype), pre, activation, **options)
            del pre
            if needs[2]:
                grads[2] = weight_gradient(grad, post, w2.dtype, nodes[2])
            if needs[6]:
                grads[6] = bias_gradient(grad, ctx.b2_dtype)
            del post, grad
            d_up: Any
            d_first, d_up = (d_pre, None) if w_up is None else d_pre.tensor_split(2, 1)
            if needs[0]:
                grads[0] = shaped_like(x, input_gradient(d_first, w1, d_up, w_up))
            for part, weight, bias, w, b in ((d_first, w1, b1, 1, 4), (d_up, w_up, b_up, 3, 5)):
                if needs[w]:
                    grads[w] = weight_gradient(part, rows, weight.dtype, nodes[w])
                if needs[b]:
                    grads[b] = bias_gradient(part, bias.dtype)
        return tuple(grads)


def input_gradient(d_first: Tensor, w1: Tensor, d_up: Tensor | None, w_up: Tensor | None) -> Tensor:
    d_x = gemm(d_first, cast(w1, d_first.dtype))
    if d_up is None:
        return d_x
    out = d_x if direct(d_x, d_up, w_up) else None
    return gemm_add(d_up, cast(w_up, d_up.dtype), d_x, out)


class MLP(nn.Module):
    """`mlp_func` on the parameters of two `nn.Linear`s, `fc1` and `fc2`, which are not called.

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
        return mlp_func(
            input,
            fc1.weight,
            fc2.weight,
            self.activation,
            fc1.bias,
            fc2.bias,
            self.fuse_grad_accum,
            recompute=self.recompute,
            concat_layout=self.concat_layout,
            limit=self.limit,
        )

    def extra_repr(self) -> str:
        return f"activation={self.activation}"
