"""`gemm_dact` with `colvec_scale` and `colvec_reduce`."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import layers, packs
from support.groups import looped, offsets_of, random_index
from support.operands import Operands, assert_exact, poison_free_blocks

from quack_aot import batch_invariant, explain, gemm_dact

M, N, K, SIZES = 70, 104, 40, (0, 9, 41, 1)
compiled = layers.compiled
ACTIVATIONS = {
    "relu": F.relu,
    "reglu": lambda x: F.relu(x[..., ::2]) * x[..., 1::2],
    "swiglu": lambda x: F.silu(x[..., ::2]) * x[..., 1::2],
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
}


def defined(sums, preact, scale, activation):
    """From autograd in float64: the results are the gradients of a scaled activation."""
    preact, scale = (x if x.requires_grad else x.double().requires_grad_() for x in (preact, scale))
    postact = ACTIVATIONS[activation](preact) * scale[..., None]
    dx, d_scale = torch.autograd.grad(postact, (preact, scale), sums, create_graph=True)
    return dx, postact, d_scale


def operands(make, activation, batch=(), n=N, k=K, layout="nn"):
    a, b = make.pair(M, n, k, layout, batch=batch)
    preact = make.ints(*batch, M, 2 * n if activation.endswith("glu") else n)
    return a, b, preact, make.ints(*batch, M, dtype=torch.float32)


@pytest.mark.parametrize("activation", ["relu", "reglu"])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({}, {}),
        ({"layout": "nt"}, {}),
        ({"batch": (3,)}, {}),
        ({"n": 7, "k": 13}, {}),
        ({"n": 1100}, {}),
        ({"k": 200}, {"split_k": 2}),
        ({"k": 0}, {}),
        ({"n": 0}, {}),
        ({"n": 0, "batch": (2,)}, {}),
    ],
    ids=str,
)
def test_a_dense_call(make, activation, shape, options):
    a, b, preact, scale = operands(make, activation, **shape)
    found = gemm_dact(a, b, preact, activation, colvec_scale=scale, colvec_reduce=True, **options)
    expected = defined(a.double() @ b.double(), preact, scale, activation)
    assert found[2].dtype == torch.float32
    for x, y in zip(found, expected, strict=True):
        assert_exact(x, y.detach())


def test_each_option_works_alone_and_in_quacks_place(make):
    a, b, preact, scale = operands(make, "reglu")
    before = a, b, preact, "reglu", None, None, None, None
    *scaled, sums = gemm_dact(*before, scale, True)
    torch.testing.assert_close(gemm_dact(*before, scale.bfloat16()), scaled, rtol=0, atol=0)
    unscaled = *gemm_dact(*before), sums
    torch.testing.assert_close(gemm_dact(*before, None, True), unscaled, rtol=0, atol=0)


@pytest.mark.parametrize("activation", ["swiglu", "quick_gelu"])
def test_a_smooth_activation(make, activation):
    a, b, preact, scale = operands(make, activation)
    found = gemm_dact(a, b, preact, activation, colvec_scale=scale, colvec_reduce=True)
    expected = defined(a.double() @ b.double(), preact, scale, activation)
    for x, y in zip(found, expected, strict=True):
        torch.testing.assert_close(x.double(), y, rtol=torch.finfo(x.dtype).eps, atol=2e-2)


def in_groups(make, layout="nn"):
    """Rows in no group hold NaN."""
    _, b = make.pair(M, N, K, layout, batch=(len(SIZES),))
    a, (*_, preact, scale) = make.ints(20, K), operands(make, "reglu")
    grouping = {"cu_seqlens_m": offsets_of(make, SIZES, 3), "A_idx": random_index(make, M, 20)}
    for x in (preact, scale):
        x[:3] = x[3 + sum(SIZES) :] = math.nan
    return (a, b, preact, scale), grouping


@packs.on_hopper
@pytest.mark.parametrize("layout", ["nn", "nt"])
def test_rows_in_no_group_are_zeros_or_left_alone(make, layout):
    (a, b, preact, scale), grouping = in_groups(make, layout)
    expected = defined(looped(a, b, **grouping), preact.nan_to_num(), scale.nan_to_num(), "reglu")
    poison_free_blocks(expected[2], torch.float32)
    found = gemm_dact(a, b, preact, "reglu", colvec_scale=scale, colvec_reduce=True, **grouping)
    for x, y in zip(found, expected, strict=True):
        assert_exact(x, y.detach())
    own = torch.full_like(scale, 77)
    assert gemm_dact(a, b, preact, "reglu", colvec_out=own, **grouping)[2] is own
    assert_exact(own, expected[2].detach().where(scale.isfinite(), 77))


@packs.on_hopper
def test_groups_along_k(make):
    (a, b), offsets = make.pair(M, N, sum(SIZES), "tn"), offsets_of(make, SIZES)
    *_, preact, scale = operands(make, "relu", batch=(len(SIZES),))
    found = gemm_dact(
        a, b, preact, "relu", colvec_scale=scale, colvec_reduce=True, cu_seqlens_k=offsets
    )
    expected = defined(looped(a, b, cu_seqlens_k=offsets), preact, scale, "relu")
    for x, y in zip(found, expected, strict=True):
        assert_exact(x, y.detach())


@packs.on_hopper
def test_the_gradients_in_groups(make):
    tensors, grouping = in_groups(make)
    a, b, preact, scale = ours = [x.clone().requires_grad_() for x in tensors]
    found = gemm_dact(a, b, preact, "reglu", colvec_scale=scale, colvec_reduce=True, **grouping)
    a, b, preact, scale = wide = [x.double().nan_to_num().requires_grad_() for x in tensors]
    expected = defined(looped(a, b, **grouping), preact, scale, "reglu")
    grads = [make.ints(*x.shape, dtype=x.dtype).sign() for x in found]
    wanted = torch.autograd.grad(expected, wide, [x.double() for x in grads])
    for x, y in zip(torch.autograd.grad(found, ours, grads), wanted, strict=True):
        assert_exact(x, y)


def test_a_rows_sum_does_not_depend_on_the_other_rows(make):
    a, b, preact = make.normal(300, K), make.normal(K, 1000), make.normal(300, 2000)
    with batch_invariant():
        few, many = (
            gemm_dact(a[:m], b, preact[:m], "reglu", colvec_reduce=True)[2] for m in (3, 300)
        )
    assert torch.equal(few, many[:3])


@pytest.mark.parametrize(
    ("scale", "error", "message"),
    [
        (torch.ones(M + 1), ValueError, r"colvec_scale has shape \(71,\); it must be \(70,\)"),
        (torch.ones(len(SIZES), M), ValueError, "colvec_scale has shape"),
        (torch.ones(M).double(), TypeError, "colvec_scale has dtype torch.float64"),
        (2.0, TypeError, "colvec_scale must be a tensor"),
    ],
)
def test_a_wrong_scale_is_refused(scale, error, message):
    (a, b, preact, _), grouping = in_groups(Operands("cpu"))
    with pytest.raises(error, match=message):
        gemm_dact(a, b, preact, "reglu", colvec_scale=scale, **grouping)


@packs.on_hopper
@pytest.mark.parametrize(
    ("options", "first", "second"),
    [
        ({}, "gather_colvec_dgated_bf16_nn_", None),
        ({"batch": 4, "grouped": True, "gather": True}, "gather_colvec_dgated_bf16_nn_", None),
        ({"batch": 4}, "gemm_bf16_nn_", "reduce_colvec_dgated_bf16"),
    ],
)
def test_explain_lists_the_launches(options, first, second):
    told = explain(256, 256, 64, epilogue="colvec_dgated", layout="nn", gpu="h100", **options)
    assert told.launches[0].startswith(first)
    assert told.launches[1:] == [*filter(None, [second]), "finish_sum"]
