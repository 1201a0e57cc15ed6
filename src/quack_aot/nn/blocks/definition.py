"""Half a decoder layer in plain PyTorch. It has derivatives of any order."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ...core.activations import activate
from ...ops.packed.weight import decoded
from .spec import GATE_UP, QKV, Half

Tensors = dict[str, Tensor]


def define(half: Half, tensors: Tensors) -> tuple[Tensor, ...]:
    """The half's outputs."""
    return (before_attention if half.is_first else after_attention)(half, tensors)


def before_attention(half: Half, tensors: Tensors) -> tuple[Tensor, ...]:
    qkv = project(half, tensors, QKV, normalise(half, tensors, "input_norm", tensors["h"]))
    kv_width, heads = half.kv_heads * half.head_dim, (-1, half.head_dim)
    q, k, v = qkv.split([qkv.shape[-1] - 2 * kv_width, kv_width, kv_width], -1)
    results = []
    for name, x in ("q_norm", q), ("k_norm", k):
        x = normalise(half, tensors, name, x.unflatten(-1, heads) if half.norms_each_head else x)
        x = x if half.norms_each_head else x.unflatten(-1, heads)
        results.append(rotate(x, tensors["cos"], tensors["sin"]).to(v.dtype))
    return tuple(x.transpose(1, 2) for x in (*results, v.unflatten(-1, heads)))


def after_attention(half: Half, tensors: Tensors) -> tuple[Tensor, ...]:
    h, branch = tensors["h"], project(half, tensors, ("o",), tensors["attended"].flatten(2))
    h = (h + normalise(half, tensors, "attention_norm", branch)).to(h.dtype)
    x = normalise(half, tensors, "mlp_norm", h)
    if half.activation:
        preact = project(half, tensors, GATE_UP, x)
        postact = activate(half.activation, list(preact.float().chunk(2, -1)))
        branch = project(half, tensors, ("down",), postact)
        h = (h + normalise(half, tensors, "down_norm", branch)).to(h.dtype)
    if not half.feeds_experts:
        return (h,)
    h, x = h.flatten(0, 1), x.flatten(0, 1).to(getattr(torch, half.dtype))
    if not half.logits_dtype:
        return h, x
    logits = F.linear(x.float(), tensors["router.weight"].to(x.dtype).float())
    return h, x, (logits + tensors.get("router.bias", 0)).to(getattr(torch, half.logits_dtype))


def normalise(half: Half, tensors: Tensors, name: str, x: Tensor) -> Tensor:
    if (norm := half.norm(name)) is None:
        return x
    x, weight = x.float(), tensors[f"{name}.weight"].float() + norm.weight_offset
    return x * (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt() * weight


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """x is (batch, sequence, heads, head_dim). Columns past the width of `cos` stay as they are."""
    turned, rest = x.float().tensor_split([cos.shape[-1]], -1)
    low, high = turned.chunk(2, -1)
    turned = turned * cos[:, :, None] + torch.cat((-high, low), -1) * sin[:, :, None]
    return torch.cat((turned, rest), -1)


def project(half: Half, tensors: Tensors, layers: tuple[str, ...], x: Tensor) -> Tensor:
    """The results of those of the layers that are present, side by side."""
    dtype = getattr(torch, half.dtype)

    def product(x: Tensor, name: str) -> Tensor:
        scale, order = (tensors.get(name.removesuffix("weight") + y) for y in ("scale", "order"))
        return F.linear(x.to(dtype), decoded(tensors[name], scale, order).to(dtype))

    results = []
    for layer in (name for name in layers if f"{name}.weight" in tensors):
        y = product(x, f"{layer}.weight") + tensors.get(f"{layer}.bias", 0)
        for adapter in (y for y in half.adapters if y.layer == layer):
            kept = x
            if adapter.dropout:
                kept = x * tensors[f"{adapter.name}.mask"].view(x.shape) / (1 - adapter.dropout)
            y = y + adapter.scaling * product(
                product(kept, f"{adapter.name}.a"), f"{adapter.name}.b"
            )
        results.append(y.to(dtype))
    return torch.cat(results, -1)
