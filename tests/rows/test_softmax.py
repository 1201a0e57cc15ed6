import math

import pytest
import torch
from support.layers import compare, leaf, penalty_gradient
from support.row_ops import assert_rounded

from quack_aot import cross_entropy, softmax


@pytest.mark.parametrize("n", [72, 769, 20_001])
@pytest.mark.parametrize("scale", [1, 30])
def test_each_probability_is_right_to_its_last_bit(make, n, scale):
    x = make.normal(3, n).mul_(scale).add_(100)
    found, expected = softmax(x), x.double().softmax(-1)
    torch.testing.assert_close(found.double(), expected, rtol=2**-8 + 2e-5, atol=2**-125)


def test_sizes_that_grow_by_one(make):
    """All but the first few are planned by a replayed trace."""
    x = make.normal(12, 80)
    for step in range(12):
        part = x[: 1 + step, : 60 + step]
        assert_rounded(softmax(part), part.double().softmax(-1))


def test_the_gradient_is_that_of_the_rounded_result(make):
    x, dy = leaf(make.normal(5, 131)), make.normal(5, 131)
    y = softmax(x)
    (dx,), y = torch.autograd.grad(y, x, dy), y.detach().double()
    assert_rounded(dx, y * (dy - (y * dy).sum(-1, keepdim=True)))


@pytest.mark.parametrize("n", [4096, 100_000])
def test_one_finite_logit_among_masked_ones(make, n):
    target = torch.tensor([0, n // 3, n - 1], device=make.device)
    one_hot = torch.nn.functional.one_hot(target, n)
    x = leaf(make.normal(3, n).masked_fill_(one_hot == 0, -math.inf))
    assert torch.equal(softmax(x), one_hot.to(x.dtype))
    loss = cross_entropy(x, target, reduction="none")
    assert loss.tolist() == [0, 0, 0]
    assert (torch.autograd.grad(loss.sum(), x)[0] == 0).all()


def test_a_row_with_no_answer_is_nan_as_in_pytorch(make):
    x = make.normal(5, 35)
    x[0], x[2, 3], x[3, -1] = -math.inf, math.nan, math.inf
    torch.testing.assert_close(softmax(x), x.float().softmax(-1).to(x.dtype), equal_nan=True)


def test_the_extremes_of_fp32(make):
    x = make.normal(2, 24, dtype=torch.float32)
    x[0], x[1, :2] = torch.finfo(x.dtype).min, torch.finfo(x.dtype).max
    assert_rounded(softmax(x), x.double().softmax(-1))


def test_second_derivatives(make):
    tensors = [leaf(make.normal(5, 24, dtype=torch.float32)) for _ in range(2)]
    ours, plain = (lambda x, w: softmax(x) * w), (lambda x, w: x.softmax(-1) * w)
    compare(penalty_gradient(ours), penalty_gradient(plain), tensors)
