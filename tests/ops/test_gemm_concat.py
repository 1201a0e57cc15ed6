"""`concat_layout` on the plain GEMMs."""

import pytest
import torch
from support.layers import compare, leaf
from support.operands import View, assert_exact, exact

from quack_aot import gemm, gemm_add, gemm_add_inplace

M, N, K = 12, 16, 24


def mixed(x, dim):
    """[gate; up] along `dim`, interleaved."""
    half = x.shape[dim] // 2
    order = [i // 2 + i % 2 * half for i in range(2 * half)]
    return x.index_select(dim, torch.tensor(order, device=x.device))


@pytest.mark.parametrize("batch", [(), (3,)], ids=str)
@pytest.mark.parametrize(("layout", "dim"), [("nt", -1), ("nn", -2)])
def test_b_and_bias(make, layout, dim, batch):
    tensors = [leaf(x) for x in (*make.pair(M, N, K, layout, batch), make.ints(N))]
    compare(
        lambda a, b, bias: gemm(a, b, bias=bias, concat_layout=("B", "bias")),
        lambda a, b, bias: exact(a, mixed(b, dim), bias=mixed(bias, -1)),
        tensors,
        assert_exact,
    )


def test_c_and_an_allocated_result(make):
    (a, b), c = make.pair(M, N, K), make.ints(M, N)
    assert_exact(gemm_add(a, b, c, concat_layout=["C"]), exact(a, b, mixed(c, 0)))
    found = gemm(a, b, concat_layout=["out"])
    assert found.is_contiguous()
    assert_exact(mixed(found, 0), exact(a, b))


@pytest.mark.parametrize(("order", "dim"), [("n", 0), ("t", 1)])
def test_accumulating_into_halves(make, order, dim):
    (a, b), out = make.pair(M, N, K, "tn"), make.ints(M, N, dtype=torch.float32, view=View(order))
    expected = exact(a, b, mixed(out, dim))
    assert gemm_add_inplace(a, b, out, concat_layout=("C", "out")) is out
    assert_exact(mixed(out, dim), expected)


def test_wrong_calls_are_named(make):
    a, b = make.pair(M, N, K)
    with pytest.raises(ValueError, match="concat_layout names 'A'"):
        gemm(a, b, concat_layout=("A",))
    with pytest.raises(ValueError, match=r"names B.* 15 "):
        gemm(a, b[:, 1:], concat_layout=("B",))
    with pytest.raises(ValueError, match=r"out has shape \(16, 12\)"):
        gemm(a, b, make.out(N, M), concat_layout=("out",))
    with pytest.raises(ValueError, match="out= records no gradient"):
        gemm(a, b, leaf(make.out(M, N)), concat_layout=("out",))
