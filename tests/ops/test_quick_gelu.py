"""`quick_gelu` in `gemm_act`, `gemm_dact` and the MLPs."""

import pytest
import torch
from support import layers, packs
from support.layers import assert_near, compare, leaf, penalty_gradient
from support.operands import Operands
from torch.nn import functional as F

from quack_aot import MLP, gemm_act, gemm_dact, mlp_func

compiled, real = layers.compiled, layers.real
M, N, K = 10, 24, 16
NAME = "quick_gelu"


def quick(x):
    return x * torch.sigmoid(1.702 * x)


def tensors(make, *shapes):
    return [leaf(make.ints(*shape) / 4) for shape in shapes]


def assert_rounded_once(found, exact):
    torch.testing.assert_close(found.double(), exact, rtol=2**-8 + 1e-5, atol=1e-5)


def test_gemm_act(make):
    given = tensors(make, (M, K), (K, N), (M, N), (N,))

    def definition(A, B, C, bias):
        return (pre := 0.5 * A @ B + C + bias), quick(pre)

    found = compare(lambda *x: gemm_act(*x, NAME, 0.5), definition, given)
    for ours, exact in zip(found, definition(*map(layers.wide, given)), strict=False):
        assert ours.dtype == torch.bfloat16
        assert_rounded_once(ours, exact)
    pre, post = gemm_act(*given, NAME, 0.5, store_preact=False, postact_dtype=torch.float32)
    assert pre is None and post.dtype == torch.float32 and torch.equal(post.bfloat16(), found[1])


def test_gemm_dact(make):
    A, B, pre = (x.detach() for x in tensors(make, (M, K), (K, N), (M, N)))
    post = quick(wide := leaf(pre.double()))
    expected = torch.autograd.grad(post, wide, A.double() @ B.double())[0], post
    for found in gemm_dact(A, B, pre, NAME), gemm_dact(A, B, pre, NAME, dx_out=pre):
        for ours, exact in zip(found, expected, strict=True):
            assert ours.dtype == torch.bfloat16
            assert_rounded_once(ours, exact)
    assert found[0] is pre


@packs.on_hopper
def test_an_output_keeps_its_rows_in_no_group(real):
    A, B = (x.detach() for x in tensors(real, (M, K), (2, K, N)))
    offsets, out = torch.tensor([0, 3, 8], device=real.device), A.new_full((M, N), 7)
    assert gemm_act(A, B, activation=NAME, postact_out=out, cu_seqlens_m=offsets)[1] is out
    assert_rounded_once(out[3:8], quick(A[3:8].double() @ B[1].double()))
    assert (out[8:] == 7).all()


def test_autocast_and_compile(compiled):
    A, B = (x.detach() for x in tensors(Operands("cpu"), (M, K), (K, N)))
    expected = gemm_act(A, B, activation=NAME)
    with torch.autocast("cpu", torch.bfloat16):
        cast = gemm_act(A.float(), B.float(), activation=NAME)
    for found in cast, compiled(gemm_act)(A, B, activation=NAME):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


WRONG = {
    "limit": (lambda A: {"limit": 1.0}, "quick_gelu has no clamp"),
    "layout": (lambda A: {"concat_layout": ("B",)}, "with quick_gelu it takes nothing"),
    "bias": (lambda A: {"bias": A.new_ones(N).half()}, "bias has dtype torch.float16"),
    "dtype": (lambda A: {"out_dtype": torch.float16}, "out_dtype is torch.float16"),
    "output": (lambda A: {"postact_out": A.new_ones(2, M, N)}, "postact_out has shape"),
    "gradient": (lambda A: {"postact_out": leaf(A.new_ones(M, N))}, "records no gradient"),
    "alpha": (lambda A: {"alpha": "1"}, "alpha must be a float or a tensor"),
}


@pytest.mark.parametrize(("change", "message"), WRONG.values(), ids=WRONG)
def test_a_wrong_call_is_named(change, message):
    A, B = (x.detach() for x in tensors(Operands("cpu"), (M, K), (K, N)))
    with pytest.raises((TypeError, ValueError), match=message):
        gemm_act(A, B, activation=NAME, **change(A))


@pytest.mark.parametrize("recompute", [False, True])
def test_mlp_func(make, recompute):
    given = tensors(make, (2, 5, K), (N, K), (K, N), (N,), (K,))

    def ours(x, w1, w2, b1, b2=None):
        return mlp_func(x, w1, w2, NAME, b1, b2, recompute=recompute)

    def definition(x, w1, w2, b1, b2=None):
        return F.linear(quick(F.linear(x, w1, b1)), w2, b2)

    out = compare(ours, definition, given)[0]
    compare(penalty_gradient(ours), penalty_gradient(definition), given[:4])
    only_second = [x.detach().requires_grad_(i == 2) for i, x in enumerate(given)]
    assert torch.equal(compare(ours, definition, only_second)[0], out)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_module_whose_layer_is_hooked(dtype):
    model, x = MLP(K, activation=NAME, dtype=dtype), torch.randn(M, K, dtype=dtype)
    model.fc1.register_forward_hook(lambda *_: None)
    assert_near(model(x), model.fc2(quick(model.fc1(x))))
