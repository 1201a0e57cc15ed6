"""A layer's backward GEMMs are one native call, with the bits of the separate calls."""

import pytest
import torch
from support.layers import Seen, leaf
from support.operands import Operands

from quack_aot import linear_func, mlp_func
from quack_aot.nn import bias_grad, mlp, plain_norm
from quack_aot.ops.rows.norm import Formula
from quack_aot.runtime import launch

D, H = 16, 40
LAYERNORM = Formula(True, 1e-5, 0.0)
LAYERS = {
    # (the function, its weights' and biases' shapes)
    "linear": (linear_func, [(H, D), (H,)]),
    "transposed": (lambda x, w, b: linear_func(x, w.T, b), [(D, H), (H,)]),
    "ungated": (
        lambda x, v, w, a, b: mlp_func(x, v, w, "gelu", a, b),
        [(H, D), (D, H), (H,), (D,)],
    ),
    "quick": (lambda x, v, w: mlp_func(x, v.T, w.T, "quick_gelu"), [(D, H), (H, D)]),
    "concat": (
        lambda x, v, w, a: mlp_func(x, v, w, "geglu", a, concat_layout=True),
        [(2 * H, D), (D, H), (2 * H,)],
    ),
    "separate": (
        lambda x, u, v, w, a, b: mlp_func(x, u, w, "swiglu", a, weight_up=v, bias_up=b),
        [(H, D), (H, D), (D, H), (H,), (H,)],
    ),
    "norm": (lambda x, w, b: plain_norm.norm(x, w, b, LAYERNORM, x.dtype), [(D,), (D,)]),
}


def step(make, name, dtype=torch.bfloat16):
    """A function that runs the backward pass, and the layer's result."""
    function, shapes = LAYERS[name]
    tensors = [leaf(make.normal(*shape, dtype=dtype)) for shape in ((2, 5, D), *shapes)]
    with torch.autocast(make.device, torch.bfloat16, enabled=dtype == torch.float32):
        out = function(*tensors)
    grad = make.normal(*out.shape, dtype=out.dtype)
    return lambda: torch.autograd.grad(out, tensors, grad, retain_graph=True), out


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_the_bits_are_those_of_the_operators(make, name, dtype):
    backward, _ = step(make, name, dtype)
    with Seen() as seen:
        expected = backward()
    assert seen.names
    for found, wanted in zip(backward(), expected, strict=True):
        assert torch.equal(found, wanted) and found.is_contiguous()


def native_calls(function, monkeypatch):
    calls, native = [], launch.launch
    monkeypatch.setattr(launch, "launch", lambda *x: calls.append(x) or native(*x))
    function()
    return len(calls)


@pytest.mark.parametrize("name", LAYERS)
def test_one_node_and_one_native_call(stand_in, monkeypatch, name):
    backward, out = step(Operands("cpu"), name)
    assert hasattr(out.grad_fn, "saved_tensors") or name == "quick"
    assert native_calls(backward, monkeypatch) == 1


def test_a_large_mlp_frees_each_tensor_between_its_calls(stand_in, monkeypatch):
    monkeypatch.setattr(mlp, "MAX_PLANNED_ELEMENTS", 10 * H - 1)
    assert native_calls(step(Operands("cpu"), "ungated")[0], monkeypatch) == 6


@pytest.mark.parametrize("most", [64, 8])
@pytest.mark.parametrize("bias_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_biases_gradient_on_few_rows_and_on_many(make, monkeypatch, most, bias_dtype):
    monkeypatch.setattr(bias_grad, "MAX_OWN_ROWS", most)
    x, weight, bias = make.normal(3, 11, D), make.normal(H, D), make.normal(H, dtype=bias_dtype)
    grad = make.normal(3, 11, H).mul(2).round()
    (found,) = torch.autograd.grad(linear_func(x, weight, leaf_bias := leaf(bias)), leaf_bias, grad)
    assert found.dtype == bias_dtype and torch.equal(found.float(), grad.float().sum((0, 1)))
