"""A layer of experts in plain PyTorch. It has derivatives of any order, and waits on the host."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..gemm.definition import Activation, interleaved
from ..packed.weight import decoded
from .layer_spec import ORDER, SCALE, ExpertOptions


def define(tensors: Mapping[str, Tensor], options: ExpertOptions) -> Tensor:
    """In fp32, and without `plus`."""
    x, index = tensors["x"], tensors["top_k_index"]
    rows, index = x.float().reshape(-1, x.shape[-1]), index.reshape(-1, index.shape[-1])
    scales = tensors["top_k_weights"].float().reshape(index.shape)
    names = ("weight1", "weight_up", "weight2", "bias1", "bias2")
    parameters = {
        name: decoded(tensors[name], tensors.get(name + SCALE), tensors.get(name + ORDER)).unbind()
        for name in names
        if name in tensors
    }
    total = torch.zeros_like(rows)
    for expert in range(len(tensors["weight1"])):
        tokens, places = torch.where(index == expert)
        own = {name: parts[expert].float() for name, parts in parameters.items()}
        y = scales[tokens, places, None] * one_expert(rows[tokens], own, options)
        total = total.index_put((tokens,), y, accumulate=True)
    return total.view(x.shape)


def one_expert(x: Tensor, own: Mapping[str, Tensor], options: ExpertOptions) -> Tensor:
    products = [x @ own[name].T for name in ("weight1", "weight_up") if name in own]
    preact = options.alpha * interleaved(products, options.concat_layout)
    if "bias1" in own:
        preact = preact + interleaved([own["bias1"]], options.concat_layout or "weight_up" in own)
    postact = Activation(options.activation, options.limit)(preact)
    return postact @ own["weight2"].T + own.get("bias2", 0)
