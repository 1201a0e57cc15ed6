"""Attention of one new token a sequence, in fp32 and plain PyTorch. It is what CPU tensors run."""

import math

import torch
from torch import Tensor

from ...core.attention import HIDING_BIAS, AttentionOptions
from ...runtime.launch import Arguments
from ..heads.definition import normed, rotated


def define(options: AttentionOptions, arguments: Arguments) -> None:
    keys, values, out = arguments["keys"], arguments["values"], arguments["out"]
    if out.is_meta or not out.numel():
        return
    q, k, v = new_heads(arguments, options)
    position = int(arguments["position"]) + int(arguments.get("length", 0))
    capacity, first = keys.shape[2], max(0, position + 1 - (options.window or position + 1))
    end = max(0, min(position, capacity))
    seen = slice(min(first, end), end)
    slots = torch.tensor([*range(seen.start, end), position], device=out.device)
    bias = mask_bias(arguments, slots)
    for i in range(len(out)):
        visible = bias[i] != -math.inf
        own_keys, own_values = (
            torch.cat((cache[i, :, seen], new[i, :, None]), 1)[:, visible].float()
            for cache, new in ((keys, k), (values, v))
        )
        scores = options.scale * q[i].float().unflatten(0, (len(own_keys), -1)) @ own_keys.mT
        if options.softcap:
            scores = options.softcap * (scores / options.softcap).tanh()
        sinks = arguments.get("sinks", q.new_empty(0)).float().reshape(*scores.shape[:2], -1)
        weights = torch.cat((scores + bias[i, visible], sinks), -1).softmax(-1)
        out[i] = (weights[..., : scores.shape[-1]] @ own_values).flatten()
    if 0 <= position < capacity:
        keys[:, :, position], values[:, :, position] = k, v


def new_heads(arguments: Arguments, options: AttentionOptions) -> list[Tensor]:
    """q, k and v as (batch, heads, head_dim), each rounded once."""
    qkv, (_, kv_heads, _, head_dim) = arguments["qkv"], arguments["keys"].shape
    width, limit, heads = kv_heads * head_dim, options.clip or math.inf, []
    for name, x in zip("qkv", qkv.split((qkv.shape[1] - 2 * width, width, width), 1), strict=True):
        y = x.float()
        if (weight := arguments.get(f"{name}_weight")) is not None:
            y = normed(
                y.unflatten(1, (-1, len(weight))), weight, options.eps, options.weight_offset
            )
        y = y.reshape(len(y), -1, head_dim).clamp(-limit, limit)
        if name != "v" and "cos" in arguments:
            tables = (arguments[z].repeat(1, 1 + options.half_tables) for z in ("cos", "sin"))
            y = rotated(y, *(table[:, None] for table in tables))
        heads.append(y.to(qkv.dtype))
    return heads


def mask_bias(arguments: Arguments, slots: Tensor) -> Tensor:
    """What the mask adds to the scores, as (batch, slots). It is -inf where a key is hidden."""
    bias = slots.new_zeros(len(arguments["qkv"]), len(slots), dtype=torch.float32)
    if "mask" not in arguments:
        return bias
    shape = len(bias), int(arguments["mask_columns"])
    mask = arguments["mask"].as_strided(shape, (int(arguments["mask_pitch"]), 1))
    columns = slots - int(arguments["mask_start"])
    inside = (columns >= 0) & (columns < shape[1])
    found = mask[:, columns[inside]]
    if found.is_floating_point():
        added, hidden = found.float(), found.float() <= HIDING_BIAS
    else:
        added, hidden = bias[:, inside], found == 0
    bias.fill_(-math.inf)[:, inside] = added.masked_fill(hidden, -math.inf)
    return bias
