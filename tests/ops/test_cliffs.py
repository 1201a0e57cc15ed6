"""Calls that the tuned kernels run badly as they are, and that the planners send another way."""

import pytest
import torch
from support import packs
from support.operands import Operands, assert_exact, check, exact

from quack_aot import batch_invariant, explain, gemm, gemm_act, gemm_dact, layernorm, softmax
from quack_aot.core.untuned import untuned_family
from quack_aot.testing.checks import is_close
from quack_aot.testing.views import View
from quack_aot.workloads.suites import benchmark_suite, fused_suite, row_suite

pytestmark = packs.on_hopper
TRANSPOSED = View("t")
THIN = [
    (1, 1, 2**20 + 1, (), "nn"),
    (2**17, 1, 16, (), "nn"),
    (4, 4, 4, (2**15,), "nn"),
    (1, 1024, 16, (128,), "nt"),
    (8, 8, 8, (4096,), "tn"),
    (1, 2049, 1025, (), "nn"),
    (2, 1025, 2049, (), "nt"),
]


def launches(*sizes, **options):
    return [x.split("_")[0] for x in explain(*sizes, gpu="h100", **options).launches]


@pytest.mark.parametrize(("m", "n", "k", "batch", "layout"), THIN)
def test_a_thin_gemm_runs_directly_and_is_exact(make, m, n, k, batch, layout):
    options = {"batch": batch[0] if batch else 1, "layout": layout}
    assert launches(m, n, k, **options)[0] == "direct"
    assert "direct" not in launches(m, n, k, **options, split_k=1)
    with batch_invariant():
        assert "direct" not in launches(m, n, k, **options)
    a, b = make.pair(m, n, k, layout, batch)
    check(a, b)
    out = make.out(*batch, m, n, dtype=torch.float32, view=TRANSPOSED)
    check(a, b, make.ints(*batch, m, n), bias=make.ints(n), alpha=0.5, beta=2.0, out=out)


@pytest.mark.parametrize(
    ("m", "n", "k", "batch"),
    [(4, 16_384, 32, 1), (1, 1025, 513, 1), (4, 1024, 64, 64), (8, 8, 64, 8192), (4, 4, 256, 2048)],
)
def test_a_small_thin_gemm_keeps_its_tuned_kernel(m, n, k, batch):
    assert "gemm" in launches(m, n, k, batch=batch, layout="nt")


def test_the_benchmarks_shapes_keep_their_tuned_kernels():
    for _, x in benchmark_suite() + fused_suite():
        found = explain(x.m, x.n, x.k, layout=x.layout, epilogue=x.epilogue, gpu="h100")
        assert found.config and found.problem.epilogue == x.epilogue, x
    for _, x in row_suite():
        found = explain(x.rows, x.n, op=x.variant.kind, gpu="h100")
        is_longest = x.variant.kind == "layernorm_backward" and x.n == 262_144
        assert any(map(untuned_family, found.launches)) == is_longest, x


def test_explain_says_why_no_config_runs():
    assert "too thin" in str(explain(1, 1, 2**24, gpu="h100"))
    assert "too short" in str(explain(4096, 3, op="softmax", gpu="h100"))


@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_column_major_result_with_a_bias(make, batch, dtype):
    a, b = make.pair(136, 75, 40, batch=batch)
    bias = make.ints(*batch, 75, dtype=dtype, view=View(step=2))
    check(a, b, bias=bias, alpha=0.5, out=make.out(*batch, 136, 75, dtype=dtype, view=TRANSPOSED))


def test_that_result_is_stored_along_its_columns(stand_in, driver):
    make = Operands("cpu")
    a, b = make.pair(136, 72, 40)
    gemm(a, b, bias=make.ints(72), out=make.out(136, 72, view=TRANSPOSED))
    (stored,) = (x.params for x in driver.launches)
    assert (stored["m"], stored["n"], stored["out_col"]) == (72, 136, 2)


@pytest.mark.parametrize(("epilogue", "layout"), [("act", "nn"), ("gated", "nn"), ("dact", "nt")])
def test_few_rows_copy_no_fused_weight(epilogue, layout):
    options = {"epilogue": epilogue, "layout": layout}
    assert launches(16, 4096, 4096, **options) == ["gemm", "reduce"]
    assert "repack" in launches(8192, 4096, 4096, **options)
    with batch_invariant():
        assert "repack" in launches(16, 4096, 4096, **options)


@pytest.mark.parametrize("concat_layout", [None, ("B",)])
def test_a_fused_weight_in_the_other_order(make, concat_layout):
    (a, b), bias = make.pair(5, 48, 72, "nn"), make.ints(48)
    options = {"bias": bias, "activation": "reglu", "concat_layout": concat_layout}
    preact, postact = gemm_act(a, b, **options)
    interleaved = b.unflatten(1, (2, -1)).mT.flatten(1) if concat_layout else b
    assert_exact(preact, expected := exact(a, interleaved, bias=bias))
    assert_exact(postact, expected[:, ::2].relu() * expected[:, 1::2])
    assert gemm_act(a, b, **options, store_preact=False)[1].equal(postact)
    dx = gemm_dact(a, b.mT.contiguous().mT, preact, activation="relu")[0]
    assert_exact(dx, exact(a, b) * (preact > 0))


@pytest.mark.parametrize("n", [2, 10])
def test_a_short_row_has_the_same_bits_in_any_batch(make, n):
    assert launches(1, n, op="softmax") == launches(2**20, n, op="softmax_backward") == ["short"]
    x = make.normal(300, n)
    with batch_invariant():
        y = softmax(x)
        assert is_close(y, x.double().softmax(-1)) and softmax(x[7:8]).equal(y[7:8])


@pytest.mark.gpu
def test_the_longest_rows_sum_their_columns_apart():
    x, dy = torch.randn(2, 70, 262_144, device="cuda")
    leaves = [y.requires_grad_() for y in (x, *torch.randn(2, 262_144, device="cuda"))]
    found = torch.autograd.grad(layernorm(*leaves), leaves, dy)
    expected = torch.nn.functional.layer_norm(x, x.shape[1:], *leaves[1:], eps=1e-6)
    for a, b in zip(found, torch.autograd.grad(expected, leaves, dy), strict=True):
        torch.testing.assert_close(a, b, atol=1e-4, rtol=1e-4)
