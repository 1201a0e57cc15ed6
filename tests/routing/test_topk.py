"""`topk`, against a sort in plain Python and against PyTorch."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.layers import leaf, results
from support.operands import assert_exact

from quack_aot import topk
from quack_aot.core.routing import MAX_EXPERTS
from quack_aot.testing.views import View

DTYPES = torch.bfloat16, torch.float16, torch.float32
SPECIAL = [math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-40, -1e-40, 6e-8, 3e38, -3e38]


def ranking(row):
    keys = [(0, 0) if math.isnan(x) else (1, -x) for x in row]
    return sorted(range(len(row)), key=keys.__getitem__)


def check(x, k):
    values, indices = topk(x, k)
    assert (values.dtype, indices.dtype) == (x.dtype, torch.int32)
    assert indices.tolist() == [ranking(row)[:k] for row in x.tolist()]
    for expected in x.cpu().topk(k).values.to(x.device), x.gather(1, indices.long()):
        torch.testing.assert_close(values, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(values.nan_to_num().signbit(), expected.nan_to_num().signbit())


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    width=st.sampled_from([1, 2, 31, 33, 128, 129, 256, 257, 513]),
    k=st.integers(1, 40),
    dtype=st.sampled_from(DTYPES),
    pool=st.lists(st.sampled_from(SPECIAL) | st.floats(width=32), min_size=1, max_size=12),
)
def test_rows_of_few_and_special_values(make, width, k, dtype, pool):
    picks = torch.randint(len(pool), (3, width), generator=torch.Generator().manual_seed(width))
    check(torch.tensor(pool)[picks].to(make.device, dtype), min(k, width))


@pytest.mark.parametrize("width", [100, 200, 300])
def test_every_special_value_has_its_place(make, width):
    x = torch.full((2, width), -math.inf)
    x[0, 3::8][: len(SPECIAL)] = torch.tensor(SPECIAL[::-1])
    check(x.to(make.device), 20)


@pytest.mark.parametrize("width", [96, 4096, MAX_EXPERTS])
def test_values_that_differ_in_their_last_bits(make, width):
    steps = torch.randperm(width, generator=torch.Generator().manual_seed(0))
    x = (1 + 2.0**-23 * steps).to(make.device)
    check(torch.stack([x, -x]), min(width, 128))


@pytest.mark.parametrize("softmax", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_values_and_gradients_of_any_rank_and_strides(make, dtype, softmax):
    x = leaf(make.normal(2, 3, 50, dtype=dtype, view=View("t", step=2)))
    indices = topk(x, 5, softmax)[1]
    assert indices.flatten(0, 1).tolist() == [ranking(y)[:5] for y in x.flatten(0, 1).tolist()]

    def plain(x):
        values = x.gather(2, indices.long())
        return values.softmax(2) if softmax else values

    found = results(lambda x: topk(x, 5, softmax)[0], [x])
    for ours, exact in zip(found, results(plain, [leaf(x.double())]), strict=True):
        tolerance = {"rtol": torch.finfo(dtype).eps, "atol": 1e-6} if softmax else {"atol": 0}
        torch.testing.assert_close(ours.double(), exact, **{"rtol": 0} | tolerance)


def test_a_vector_and_the_gradient_of_a_sum(make):
    x = leaf(torch.tensor([1.0, 3.0, 2.0], device=make.device))
    values, indices = topk(x, 2)
    values.sum().backward()
    assert (values.tolist(), indices.tolist(), x.grad.tolist()) == ([3, 2], [1, 2], [0, 1, 1])


def test_without_a_softmax_x_is_not_saved(make):
    x = leaf(make.normal(4, 16))
    h = 2 * x
    values, indices = topk(h, 3)
    h.zero_()
    values.sum().backward()
    assert_exact(x.grad, torch.zeros_like(x).scatter(1, indices.long(), 2))


@pytest.mark.parametrize("softmax", [False, True])
def test_no_rows(make, softmax):
    x = leaf(make.normal(0, 16))
    values, indices = topk(x, 4, softmax)
    values.sum().backward()
    assert values.shape == indices.shape == (0, 4) and x.grad.shape == (0, 16)


def test_a_softmax_of_masked_huge_and_undefined_rows(make):
    rows = [-math.inf, -3e38, -math.inf], [3e38, -3e38, 3e38], [-math.inf] * 3, [1, math.nan, 2]
    x = torch.tensor(rows, device=make.device)
    expected = x.topk(2).values.softmax(1)
    torch.testing.assert_close(topk(x, 2, True)[0], expected, equal_nan=True)


@pytest.mark.parametrize(
    ("x", "k", "error", "message"),
    [
        (torch.zeros(2, 8), 9, ValueError, "k is 9.* 8"),
        (torch.zeros(2, 8), 0, ValueError, "k is 0"),
        (torch.zeros(2, 3, 0), 1, ValueError, "k is 1.* 0"),
        (torch.zeros(2, 8), 2.0, TypeError, "k must be an int, got float"),
        (torch.zeros(1, MAX_EXPERTS + 1), 1, ValueError, "8193 elements; the most is 8192"),
        (torch.zeros(()), 1, ValueError, "x has shape"),
        (torch.zeros(2, 8).double(), 1, TypeError, "x has dtype torch.float64"),
        ([1.0], 1, TypeError, "x must be a tensor"),
    ],
)
def test_a_wrong_call_is_named(x, k, error, message):
    with pytest.raises(error, match=message):
        topk(x, k)
