"""The ops on rows beside their definitions, and comparing the two element by element."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

import quack_aot

from .layers import assert_near, compare, leaf
from .operands import DENSE, poison_free_blocks

EPS = 1e-6


def assert_rounded(found, expected):
    """Each element is one rounding from the truth, beside what fp32 loses in its row's sums."""
    assert found.shape == expected.shape
    if found.numel():
        kind, size = torch.finfo(found.dtype), torch.atleast_1d(expected.abs())
        limit = kind.eps / 2 * (size + kind.smallest_normal) + 2e-6 * size.amax(-1, keepdim=True)
        errors = (found.double() - expected).abs()
        assert (errors <= limit).all(), f"off by {(errors / limit).max():.3g} times the limit"


def plain_rmsnorm(x, weight=None, bias=None, residual=None, offset=0.0, eps=EPS):
    s = x if residual is None else x + residual
    out = F.rms_norm(s, s.shape[-1:], None if weight is None else weight + offset, eps)
    return out if bias is None else out + bias


def plain_layernorm(x, weight=None, bias=None, eps=EPS):
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def targets(x):
    """Spread over the classes, the first and the last among them."""
    count = x.shape[:-1].numel()
    classes = torch.linspace(x.shape[-1] - 1, 0, count, dtype=torch.float64, device=x.device)
    return classes.long().view(x.shape[:-1])


def plain_losses(x):
    losses = F.cross_entropy(x.reshape(-1, x.shape[-1]), targets(x).flatten(), reduction="none")
    return losses.view(x.shape[:-1])


class RowOp(NamedTuple):
    ours: Callable
    plain: Callable
    shared: int
    """How many tensors of a row's shape follow x."""

    def tensors(self, make, x, dtype=None, view=DENSE):
        shape, dtype = x.shape[-1:], dtype or x.dtype
        others = (make.normal(*shape, dtype=dtype, view=view) for _ in range(self.shared))
        return [leaf(y) for y in (x, *others)]

    def check(self, tensors):
        """The result and every gradient."""
        poison_free_blocks(tensors[0], tensors[0].dtype)
        found = compare(self.ours, self.plain, tensors, self.same)
        assert found[0].is_contiguous()
        with torch.no_grad():
            assert torch.equal(self.ours(*tensors), found[0])
        return found

    def same(self, found, expected):
        """Softmax's gradient comes from its rounded result, as PyTorch's does."""
        (assert_near if self is OPS["softmax"] else assert_rounded)(found, expected)


OPS = {
    "rmsnorm": RowOp(quack_aot.rmsnorm, plain_rmsnorm, 1),
    "layernorm": RowOp(quack_aot.layernorm, plain_layernorm, 2),
    "softmax": RowOp(quack_aot.softmax, lambda x: x.softmax(-1), 0),
    "cross_entropy": RowOp(
        lambda x: quack_aot.cross_entropy(x, targets(x), reduction="none"), plain_losses, 0
    ),
}
each_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)
each_norm = pytest.mark.parametrize("op", list(OPS.values())[:2], ids=list(OPS)[:2])
