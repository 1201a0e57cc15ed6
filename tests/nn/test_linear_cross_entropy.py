import pytest
import torch
import torch.nn.functional as F
from support.layers import assert_near, compare, leaf, results
from support.operands import Operands, View

from quack_aot import chunked_linear_cross_entropy


def operands(make, classes=77, dtype=torch.bfloat16):
    x, weight = make.normal(3, 7, 24, dtype=dtype), make.normal(classes, 24, dtype=dtype).div_(8)
    target = torch.arange(21, device=make.device).view(3, 7) * 5 % classes
    target[1, 2:] = -100
    return leaf(x), leaf(weight), target


def plain(x, weight, target, **options):
    return F.cross_entropy(F.linear(x, weight).flatten(0, -2), target.flatten(), **options)


def check(x, weight, target, chunk_size=8, **options):
    sides = (
        lambda *xs: chunked_linear_cross_entropy(*xs, target, chunk_size, **options).expand(9),
        lambda *xs: plain(*xs, target, **options).expand(9),
    )
    found = compare(*sides, [x, weight])
    assert all(y.any() for y in found)
    return found


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize(("classes", "chunk_size"), [(77, 8), (64, 7), (80, 4096)])
def test_the_loss_and_both_gradients(make, reduction, classes, chunk_size):
    loss, *_ = check(*operands(make, classes), chunk_size, reduction=reduction)
    assert loss.dtype == torch.float32


@pytest.mark.parametrize("frozen", [(0,), (1,), (0, 1)])
def test_frozen_inputs(make, frozen):
    *tensors, target = operands(make)
    check(*(x.detach() if i in frozen else x for i, x in enumerate(tensors)), target)


def test_strided_inputs_and_another_ignored_class(make):
    x, weight = make.normal(21, 24, view=View(step=2)), make.normal(77, 24, view=View("t"))
    target = (torch.arange(42, device=make.device) % 9)[::2]
    check(leaf(x), leaf(weight.div_(8)), target, ignore_index=4)


def test_autocast_gives_fp32_gradients(make):
    x, weight, target = operands(make, dtype=torch.float32)
    with torch.autocast(make.device, torch.bfloat16):
        loss = chunked_linear_cross_entropy(x, weight, target, 8)
    found = torch.autograd.grad(loss, (x, weight))
    expected = torch.autograd.grad(plain(x, weight, target), (x, weight))
    for a, b in zip(found, expected, strict=True):
        assert a.dtype == torch.float32
        assert_near(a, b)


@pytest.mark.parametrize("rows", [0, 3])
def test_a_mean_of_no_rows_is_nan_with_zero_gradients(make, rows):
    x, weight = leaf(make.normal(rows, 24)), leaf(make.normal(16, 24))
    loss = chunked_linear_cross_entropy(x, weight, torch.full((rows,), -100, device=x.device))
    assert loss.isnan()
    assert all((y == 0).all() for y in torch.autograd.grad(loss, (x, weight)))


def test_no_gemm_writes_more_than_a_chunk_of_logits(stand_in, driver):
    x, weight, target = operands(Operands("cpu"))
    results(lambda *xs: chunked_linear_cross_entropy(*xs, target, 8), [x, weight])
    losses = [y.params for y in driver.launches if y.kernel.name.startswith("rows_")]
    assert [y["rows"] for y in losses] == [8, 8, 8, 8, 5, 5]
    assert len({y["x"] for y in losses} | {y["out"] for y in losses[1::2]}) == 1


@pytest.mark.gpu
def test_peak_memory_is_far_under_that_of_the_logits():
    make, (tokens, classes) = Operands("cuda"), (16_384, 32_000)
    x, weight = leaf(make.normal(tokens, 256)), leaf(make.normal(classes, 256))
    target = torch.arange(tokens, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    chunked_linear_cross_entropy(x, weight, target, 1024).backward()
    assert torch.cuda.max_memory_allocated() - before < 2 * tokens * classes / 4
