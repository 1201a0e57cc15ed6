import itertools

import pytest
import torch
from support.layers import assert_near, compare, leaf, penalty_gradient, results
from support.operands import Operands, View
from support.row_ops import (
    OPS,
    assert_rounded,
    each_norm,
    plain_layernorm,
    plain_rmsnorm,
)
from torch import nn

from quack_aot import LayerNorm, RMSNorm, layernorm, rmsnorm

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.mark.parametrize(("weighted", "biased"), list(itertools.product((False, True), repeat=2)))
@each_norm
def test_the_weight_and_the_bias_are_optional(make, op, weighted, biased):
    others = [leaf(make.normal(72)) if x else None for x in (weighted, biased)]
    op.check([leaf(make.normal(2, 3, 72)), *others])


@each_norm
@pytest.mark.parametrize("trained", range(3))
def test_only_one_tensor_needs_a_gradient(make, op, trained):
    tensors = [make.normal(9, 72), make.normal(72), make.normal(72, dtype=FP32)]
    tensors[trained] = leaf(tensors[trained])
    op.check(tensors)


def test_eps_and_the_weights_offset(make):
    tensors = OPS["rmsnorm"].tensors(make, make.normal(5, 72))
    compare(
        lambda x, w: rmsnorm(x, w, eps=0.5, weight_offset=1),
        lambda x, w: plain_rmsnorm(x, w, offset=1, eps=0.5),
        tensors,
        assert_rounded,
    )
    compare(
        lambda x, w: layernorm(x, w, eps=0.5),
        lambda x, w: plain_layernorm(x, w, eps=0.5),
        tensors,
        assert_rounded,
    )


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_layernorm_far_from_zero(make, dtype):
    x = make.normal(3, 769, dtype=dtype).mul_(4 if dtype == BF16 else 1).add_(1000)
    assert_rounded(layernorm(x), plain_layernorm(x.double()))
    compare(layernorm, plain_layernorm, OPS["layernorm"].tensors(make, x))


@each_norm
def test_a_constant_row_and_a_nan_stay_in_their_rows(make, op):
    x = make.normal(4, 35)
    x[0], x[1, -1], x[3] = 0, torch.nan, 3
    found, rows = op.ours(x), [0, 2, 3]
    assert found[1].isnan().all()
    assert_rounded(found[rows], op.plain(x[rows].double()))


@pytest.mark.parametrize("n", [64, 131])
@pytest.mark.parametrize(
    ("of_residual", "residual_dtype", "out_dtype"),
    [(BF16, None, None), (FP32, None, None), (BF16, FP32, FP32), (FP32, BF16, None)],
)
def test_a_residual(make, n, of_residual, residual_dtype, out_dtype):
    x, residual = make.normal(7, n), make.normal(7, n, dtype=of_residual, view=View(offset=2))
    tensors = [leaf(y) for y in (x, make.normal(n), make.normal(n), residual)]
    out, s, *_ = compare(
        lambda *given: rmsnorm(*given, out_dtype, residual_dtype, prenorm=True),
        lambda *given: (plain_rmsnorm(*given), given[0] + given[3]),
        tensors,
    )
    assert (out.dtype, s.dtype) == (out_dtype or BF16, residual_dtype or of_residual)
    assert torch.equal(s, (x.float() + residual).to(s.dtype))
    assert_rounded(out, plain_rmsnorm(*(y.detach().double() for y in tensors)))
    with torch.no_grad():
        assert torch.equal(rmsnorm(*tensors, out_dtype), out)


@pytest.mark.parametrize("zeros", [False, True])
def test_a_gradient_for_the_residual_output_alone(make, zeros):
    x, weight, residual = (leaf(make.normal(*shape)) for shape in ((5, 72), (72,), (5, 72)))
    out, s = rmsnorm(x, weight, residual=residual, prenorm=True)
    (s.sum() + (0 * out).sum() if zeros else s.sum()).backward()
    assert (x.grad == 1).all() and (residual.grad == 1).all() and (weight.grad == 0).all()


@pytest.mark.parametrize("residual_dtype", [None, FP32])
def test_prenorm_with_no_residual_returns_x(make, residual_dtype):
    _, s, *_ = compare(
        lambda x, w: rmsnorm(x, w, residual_dtype=residual_dtype, prenorm=True),
        lambda x, w: (plain_rmsnorm(x, w), x * 1),
        OPS["rmsnorm"].tensors(make, make.normal(5, 72)),
    )
    assert s.dtype == (residual_dtype or BF16)


@each_norm
def test_weight_gradients_from_many_blocks(make, op):
    op.check(op.tensors(make, make.normal(700, 43), FP32))


@pytest.mark.gpu
@each_norm
@pytest.mark.parametrize("shape", [(20_000, 768), (4000, 8191), (600, 200_000)])
def test_weight_gradients_repeat_bit_for_bit(op, shape):
    make = Operands("cuda")
    tensors = op.tensors(make, make.normal(*shape), FP32)
    first, *others = (results(op.ours, tensors) for _ in range(10))
    assert all(all(map(torch.equal, first, x)) for x in others)


@each_norm
def test_second_derivatives(make, op):
    x, weight, *_ = op.tensors(make, make.normal(5, 24, dtype=FP32))
    compare(penalty_gradient(op.ours), penalty_gradient(op.plain), [x, weight])


@each_norm
def test_autocast_changes_no_dtype(make, op):
    tensors = op.tensors(make, make.normal(5, 72), FP32)
    with torch.autocast(make.device, BF16):
        found = results(op.ours, tensors)
    assert [x.dtype for x in found] == [BF16, BF16, *[FP32] * op.shared]
    assert all(map(torch.equal, found, results(op.ours, tensors)))


@pytest.mark.parametrize(("ours", "theirs"), [(RMSNorm, nn.RMSNorm), (LayerNorm, nn.LayerNorm)])
@pytest.mark.parametrize("affine", [True, False])
def test_the_modules_load_pytorchs_state(make, ours, theirs, affine):
    found, expected = (x(72, 0.25, affine, device=make.device) for x in (ours, theirs))
    for parameter in expected.parameters():
        parameter.data.copy_(make.normal(72))
    found.load_state_dict(expected.state_dict())
    x = make.normal(2, 3, 72)
    assert_near(found(x), expected(x.float()))
    with pytest.raises(ValueError, match="its last dimension must be 72"):
        found(x[..., :8])
    with pytest.raises(ValueError, match="over the last dimension alone"):
        ours((3, 72))
