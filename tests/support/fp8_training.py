"""FP8 training written out in plain PyTorch, for a model that is not patched."""

import copy

import torch
from torch import nn
from torch.nn.functional import pad

from quack_aot import patch

from .decoders import build

BLOCKS = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "initializer_range": 0.04}
"""Each weight is whole blocks of scales."""


def rounded(x, rows):
    """To e4m3 and back, with a scale for each block of so many rows and 128 columns."""
    whole = pad(x.float(), (0, -x.shape[1] % 128, 0, -x.shape[0] % rows))
    blocks = whole.unflatten(1, (-1, 128)).unflatten(0, (-1, rows))
    scales = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-30) / 448
    blocks = (blocks / scales).to(torch.float8_e4m3fn).float() * scales
    return blocks.reshape(whole.shape)[: x.shape[0], : x.shape[1]]


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return rounded(x, 1) @ rounded(weight, 128).T

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        return rounded(dy, 1) @ rounded(weight, 128), rounded(dy.T, 1) @ rounded(x, 128)


class Fp8Linear(nn.Linear):
    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            y = Product.apply(x.flatten(0, -2).bfloat16(), self.weight).unflatten(0, x.shape[:-1])
        return (y if self.bias is None else y + self.bias).bfloat16()


def by_hand(model):
    """A copy, with FP8 in the linear layers of its decoder layers, but not in their adapters."""
    model = copy.deepcopy(model)
    for name, module in model.named_modules():
        if type(module) is nn.Linear and ".layers." in name and "lora_" not in name:
            module.__class__ = Fp8Linear
    return model


def sides(original):
    """(patched, FP8 by hand, unpatched in fp32)"""
    model = copy.deepcopy(original)
    patch(model, fp8=True)
    return model, by_hand(original), copy.deepcopy(original).float()


def in_fp8(*args, **options):
    model = build(*args, **options)
    patch(model, fp8=True)
    return model
