"""Shapes, strides, alignments and dtypes, for every op on rows, forward and backward."""

import pytest
import torch
from support.layers import leaf
from support.operands import Operands, View
from support.row_ops import OPS, each_norm, each_op

from quack_aot import batch_invariant

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@each_op
@pytest.mark.parametrize("n", [1, 7, 128, 769, 50_257])
def test_any_width(make, op, n):
    # RMSNorm's gradient on one column is only what eps leaves, so eps must not be negligible.
    op.check(op.tensors(make, make.normal(3, n).mul_(1e-3 if n == 1 else 1)))


@each_op
@pytest.mark.parametrize(("dtype", "of_weights"), [(FP16, FP16), (FP32, FP32), (BF16, FP32)])
def test_dtypes(make, op, dtype, of_weights):
    out, *_ = op.check(op.tensors(make, make.normal(5, 200, dtype=dtype), of_weights))
    assert out.dtype == (FP32 if op is OPS["cross_entropy"] else dtype)


@each_op
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_each_argument_in_turn_off_alignment(make, op, dtype):
    for shifted in range(-1, 1 + op.shared):
        tensors = op.tensors(make, make.normal(5, 64, dtype=dtype))
        if shifted >= 0:
            shape = tensors[shifted].shape
            tensors[shifted] = leaf(make.normal(*shape, dtype=dtype, view=View(offset=1)))
        op.check(tensors)


VIEWS = {
    "every second column": lambda make: make.normal(5, 72, view=View(step=2)),
    "transposed": lambda make: make.normal(9, 24, view=View("t")),
    "one row, repeated": lambda make: make.normal(1, 40).expand(6, 40),
    "padded rows": lambda make: make.normal(9, 13, view=View(pitch_multiple=16)),
    "a slice of three dimensions": lambda make: make.normal(2, 5, 24)[:, :3, :8],
    "one row with an odd stride": lambda make: make.normal(64).as_strided((1, 64), (7, 1)),
    "heads": lambda make: make.normal(2, 3, 4, 16).transpose(1, 2),
    "one dimension": lambda make: make.normal(33),
    "negated": lambda make: torch._neg_view(make.normal(3, 16)),
}


@each_op
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_strides(make, op, view):
    op.check(op.tensors(make, view(make)))


@each_norm
def test_strided_weights(make, op):
    op.check(op.tensors(make, make.normal(3, 40), view=View(step=3)))


@each_op
def test_the_gradient_of_a_sum(make, op):
    tensors = op.tensors(make, make.normal(5, 72))
    out = op.ours(*tensors)
    expanded = torch.autograd.grad(out.sum(), tensors, retain_graph=True)
    dense = torch.autograd.grad(out, tensors, torch.ones_like(out))
    for found, expected in zip(expanded, dense, strict=True):
        torch.testing.assert_close(found, expected)


@each_op
@pytest.mark.parametrize("shape", [(0, 24), (2, 0, 7)])
def test_no_rows(make, op, shape):
    tensors = op.tensors(make, make.normal(*shape))
    out = op.ours(*tensors)
    dx, *of_weights = torch.autograd.grad(out.sum(), tensors)
    assert dx.shape == shape and out.shape[: len(shape) - 1] == shape[:-1]
    assert all(x.tolist() == [0] * shape[-1] for x in of_weights)


@pytest.mark.parametrize("name", ["rmsnorm", "layernorm", "softmax"])
def test_no_columns(make, name):
    tensors = OPS[name].tensors(make, make.normal(3, 0))
    out = OPS[name].ours(*tensors)
    grads = torch.autograd.grad(out.sum(), tensors)
    assert [x.shape for x in (out, *grads)] == [x.shape for x in (tensors[0], *tensors)]


@each_op
@pytest.mark.parametrize("offset", [0, 1])
def test_a_row_stride_of_a_billion(make, op, offset):
    buffer = torch.empty(2**31 + 1024, dtype=BF16, device=make.device)  # three pages are touched
    x = buffer.as_strided((3, 128), (2**30, 1), offset).copy_(make.normal(3, 128))
    op.check(op.tensors(make, x))


@pytest.mark.gpu
@each_op
@pytest.mark.parametrize("n", [4096, 4097])
def test_over_2_to_the_31_elements(op, n):
    make, rows = Operands("cuda"), [0, -1]
    tensors = op.tensors(make, make.normal(2**19 + 8, n))
    out = op.ours(*tensors)
    (dx,) = torch.autograd.grad(out, tensors[0], out.detach())
    small = leaf(tensors[0][rows])
    small_out = op.ours(small, *tensors[1:])
    torch.testing.assert_close(out[rows], small_out)
    torch.testing.assert_close(dx[rows], torch.autograd.grad(small_out, small, out[rows])[0])


@pytest.mark.gpu
@each_op
@pytest.mark.parametrize("shape", [(65_537, 16), (4099, 1537), (300, 50_257), (3, 2**22 + 3)])
def test_more_rows_or_columns_than_the_chip_holds(op, shape):
    make = Operands("cuda")
    op.check(op.tensors(make, make.normal(*shape)))


@each_op
def test_the_order_of_calls_changes_nothing(make, op):
    buffer = make.normal(1024).clone()
    for shape in ((4, 128), (4, 256), (4, 128), (8, 64)):
        for dtype in (BF16, FP16):
            x = buffer.view(dtype)[: shape[0] * shape[1]].view(shape)
            op.check(op.tensors(make, x.copy_(make.normal(*shape))))


@each_op
@pytest.mark.parametrize("n", [264, 1027])
def test_under_batch_invariant_a_row_depends_on_no_other(make, op, n):
    x, *others = op.tensors(make, make.normal(41, n, dtype=FP32).clone())
    with batch_invariant(), torch.no_grad():
        for rows in (x, x[5:], x[38:]):
            assert torch.equal(op.ours(rows, *others)[0], op.ours(rows[:1].clone(), *others)[0])
