"""Gradients, against autograd in float64."""

import pytest
import torch
from support.operands import assert_exact, exact

from quack_aot import gemm, gemm_add


def leaves(*tensors):
    return [x.detach().requires_grad_() for x in tensors]


def check_gradients(tensors, grad, out_dtype=None, **scales):
    a, b, c, bias = ours = leaves(*tensors)
    wide = leaves(*(x.double() for x in tensors))
    found = gemm_add(a, b, c, bias=bias, out_dtype=out_dtype, **scales)
    expected = exact(*wide, **scales)
    assert_exact(found, expected)
    found.backward(grad)
    expected.backward(grad.double())
    for x, y in zip(ours, wide, strict=True):
        assert_exact(x.grad, y.grad)


@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("a_batch", "b_batch"), [((), ()), ((3,), ()), ((), (3,)), ((3,), (3,))])
@pytest.mark.parametrize("shape", [(136, 72, 264), (5, 7, 9)], ids=str)
def test_every_input_gets_its_gradient(make, shape, a_batch, b_batch, out_dtype):
    (m, n, k), batch = shape, a_batch or b_batch
    a, b, c = make.ints(*a_batch, m, k), make.ints(*b_batch, k, n), make.ints(*batch, m, n)
    grad = make.ints(*batch, m, n, dtype=out_dtype)
    check_gradients((a, b, c, make.ints(n)), grad, out_dtype, alpha=0.5, beta=-2.0)
    scales = {"alpha": make.scalar(2), "beta": make.scalar(3)}
    bias = make.ints(*batch, n, dtype=torch.float32)
    check_gradients((a, b, c, bias), grad, out_dtype, **scales)


@pytest.mark.parametrize("shape", [(0, 16, 24), (8, 0, 24), (8, 16, 0)], ids=str)
def test_empty_sizes_give_zero_or_empty_gradients(make, shape):
    m, n, k = shape
    check_gradients((*make.pair(m, n, k), make.ints(m, n), make.ints(n)), make.ints(m, n))


def test_the_gradient_of_a_sum_has_strides_of_zero(make):
    a, b = leaves(*make.pair(40, 72, 56))
    gemm(a, b).sum().backward()
    assert_exact(a.grad, b.double().sum(1).expand(40, 56))
    assert_exact(b.grad, a.double().sum(0)[:, None].expand(56, 72))


def test_a_second_derivative(make):
    (a, b), grad, probe = leaves(*make.pair(8, 16, 24)), make.ints(8, 16), make.ints(8, 24)
    (a_grad,) = torch.autograd.grad(gemm(a, b), a, grad, create_graph=True)
    assert_exact(torch.autograd.grad(a_grad, b, probe)[0], exact(probe.T, grad))


def test_backward_uses_the_scale_that_forward_had(make):
    (a, b), grad, alpha = leaves(*make.pair(8, 16, 24)), make.ints(8, 16), make.scalar(2)
    found = gemm(a, b, alpha=alpha)
    alpha.fill_(5)
    found.backward(grad)
    assert_exact(a.grad, exact(grad, b.T, alpha=2))


def test_overwriting_a_saved_tensor_is_noticed(make):
    (a,), b = leaves(make.ints(8, 8)), make.ints(8, 8)
    found = gemm(a, b)
    gemm(*make.pair(8, 8, 8), out=b)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        found.sum().backward()


def test_a_gradient_is_never_dropped_silently(make):
    (a, b), out = make.pair(8, 8, 8), make.out(8, 8)
    with pytest.raises(ValueError, match="alpha requires a gradient"):
        gemm(a, b, alpha=make.scalar(1).requires_grad_())
    with pytest.raises(ValueError, match="out= records no gradient"):
        gemm(*leaves(a, b), out)
    with torch.no_grad():
        assert_exact(gemm(*leaves(a, b), out), exact(a, b))
