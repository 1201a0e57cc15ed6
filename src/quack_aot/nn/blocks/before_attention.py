"""The first half: a norm, one GEMM for Q, K and V, and one pass for their norms and rotation.

Its backward pass also takes the gradient that came along the residual connection.
"""

from torch import Tensor

from ...ops.heads.qkv import QKV_BACKWARD, QKV_FORWARD, HeadOptions
from .choice import projection_of
from .context import GRADIENT, Context
from .norms import norm_gradient, normalise
from .spec import QKV

NAMES = "q", "k", "v"


def forward(context: Context) -> None:
    kernels, half, h = context.kernels, context.half, context.rows("h")
    projection = projection_of(context, QKV)
    x = projection.normalise("input_norm", h)[0] if half.norm("input_norm") else kernels.rounded(h)
    if projection.trains and x is not h:
        context.save("normed", x)
    qkv = projection.forward(x)
    parts = split(context, qkv)
    if half.norm("q_norm"):
        context.save("projected", qkv)
    for name in whole_norms(context):
        parts[name] = normalise(context, f"{name}_norm", parts[name])[0]

    arguments = shared_arguments(context)
    for (name, part), output in zip(parts.items(), half.outputs, strict=True):
        arguments[name] = by_head(context, part)
        arguments[f"{name}_out"] = kernels.empty(*arguments[name].shape)
        context.results[output] = arguments[f"{name}_out"].transpose(1, 2)
    kernels.run(QKV_FORWARD, arguments, head_options(context))


def backward(context: Context) -> None:
    kernels, tensors, h = context.kernels, context.tensors, context.rows("h")
    projection = projection_of(context, QKV)
    d_qkv = kernels.empty(h.shape[0], projection.width)
    unrotate(context, split(context, d_qkv))

    d_low = projection.adapters.low_gradient(d_qkv)
    if projection.trains:
        projection.parameter_gradients(tensors.get("normed", h), d_qkv, d_low)
    if not context.call.wants("h", "input_norm"):
        return
    d_residual = context.rows(f"{GRADIENT}residual") if context.wants("h") else None
    if context.half.norm("input_norm"):
        dx = projection.input_gradient(d_qkv, d_low)
        context.give_gradient("h", norm_gradient(context, "input_norm", h, dx, d_residual))
    else:
        context.give_gradient("h", projection.input_gradient(d_qkv, d_low, d_residual))


def unrotate(context: Context, targets: dict[str, Tensor]) -> None:
    """Fill `targets` with the gradients of the GEMM's results."""
    kernels, half, tensors = context.kernels, context.half, context.tensors
    projected = split(context, tensors["projected"]) if half.norm("q_norm") else {}
    normed = {name: kernels.empty(*targets[name].shape) for name in whole_norms(context)}
    arguments = shared_arguments(context)
    for name, output in zip(NAMES, half.outputs, strict=True):
        arguments[f"d{name}"] = tensors[GRADIENT + output].transpose(1, 2)
        arguments[f"d{name}_out"] = by_head(context, normed.get(name, targets[name]))
    for name in NAMES[:2] if half.norms_each_head else ():
        arguments[name] = by_head(context, projected[name])
        if context.wants(weight := f"{name}_norm.weight"):
            arguments[f"d_{name}_weight"] = context.new_gradient([weight])
    kernels.run(QKV_BACKWARD, arguments, head_options(context))
    for name, dy in normed.items():
        norm_gradient(context, f"{name}_norm", projected[name], dy, out=targets[name])


def whole_norms(context: Context) -> tuple[str, ...]:
    """Which of q and k have a norm over all their heads at once, which is a pass of its own."""
    return NAMES[:2] if context.half.norm("q_norm") and not context.half.norms_each_head else ()


def split(context: Context, qkv: Tensor) -> dict[str, Tensor]:
    kv_width = context.half.kv_heads * context.half.head_dim
    parts = qkv.split([qkv.shape[1] - 2 * kv_width, kv_width, kv_width], 1)
    return dict(zip(NAMES, parts, strict=True))


def by_head(context: Context, rows: Tensor) -> Tensor:
    """As (batch, sequence, heads, head_dim)."""
    batch, length, _ = context.tensors["h"].shape
    return rows.view(batch, length, rows.shape[1] // context.half.head_dim, context.half.head_dim)


def shared_arguments(context: Context) -> dict[str, Tensor]:
    arguments = {name: context.tensors[name] for name in ("cos", "sin")}
    for name in NAMES[:2] if context.half.norms_each_head else ():
        arguments[f"{name}_weight"] = context.tensors[f"{name}_norm.weight"]
    return arguments


def head_options(context: Context) -> HeadOptions:
    """The norms of q and of k have the same constants."""
    norm = context.half.norm("q_norm")
    return HeadOptions(norm.eps, norm.weight_offset) if norm else HeadOptions(0.0, 0.0)
