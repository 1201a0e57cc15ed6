"""`linear_func` and `Linear` in eager mode. Small integers make every result exact."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from support import layers
from support.layers import Seen, compare, leaf, penalty_gradient
from support.operands import Operands, View, assert_exact

from quack_aot import Linear, linear_func

real = layers.real
N, K = 24, 16
INPUTS = {
    "matrix": lambda make: make.ints(10, K),
    "vector": lambda make: make.ints(K),
    "four dimensions": lambda make: make.ints(2, 1, 5, K),
    "no rows": lambda make: make.ints(0, K),
    "no rows within": lambda make: make.ints(3, 0, K),
    "last tokens": lambda make: make.ints(3, 5, K)[:, -1:],
    "a slice": lambda make: make.ints(2, 5, 3 * K)[:, :3, :K],
    "permuted": lambda make: make.ints(3, 5, K).transpose(0, 1),
    "column-major": lambda make: make.ints(10, K, view=View("t")),
    "every second column": lambda make: make.ints(2, 5, K, view=View(step=2)),
    "expanded": lambda make: make.ints(K).expand(2, 5, K),
    "unaligned": lambda make: make.ints(2, 5, K, view=View(offset=1)),
}


def operands(make, dtype=torch.bfloat16):
    return [leaf(make.ints(*shape, dtype=dtype)) for shape in ((2, 5, K), (N, K), (N,))]


@pytest.mark.parametrize("new_x", INPUTS.values(), ids=INPUTS)
def test_any_input_with_and_without_gradients(make, new_x):
    x, weight, bias = new_x(make), make.ints(N, K), make.ints(N)
    for tensors in ((x, weight, None), (x, weight, bias), (leaf(x), leaf(weight), leaf(bias))):
        found = compare(linear_func, F.linear, tensors, assert_exact)
        assert found[0].is_contiguous() and found[0].dtype == x.dtype
    with Seen() as seen:
        found = linear_func(x, weight, bias)
    assert seen.names == ["gemm"]
    assert_exact(found, linear_func(x, weight, bias))


@pytest.mark.parametrize(("n", "k"), [(7, 9), (1, 1), (0, K), (N, 0)])
def test_any_weight(make, n, k):
    weight, bias = make.ints(n, k, view=View("t")), make.ints(n, dtype=torch.float32)
    compare(
        linear_func, F.linear, [leaf(x) for x in (make.ints(2, 3, k), weight, bias)], assert_exact
    )


@pytest.mark.parametrize("trained", range(3))
def test_frozen_tensors_are_not_differentiated_or_saved(make, trained):
    tensors = [x.requires_grad_(i == trained) for i, x in enumerate(operands(make, torch.float16))]
    compare(linear_func, F.linear, tensors, assert_exact)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape), lambda x: x):
        linear_func(*tensors)
    assert saved == [[(N, K)], [(2, 5, K)], []][trained]


@pytest.mark.parametrize("mode", [contextlib.nullcontext, Seen])
def test_the_result_may_be_changed_in_place_and_summed(make, mode):
    def doubled(function):
        return lambda *x: function(*x).mul_(2).sum(0, dtype=torch.float32).sum()

    with mode():
        compare(doubled(linear_func), doubled(F.linear), operands(make), assert_exact)


def test_a_second_derivative(make):
    def squared(function):
        return penalty_gradient(lambda *x: function(*x) ** 2)

    compare(squared(linear_func), squared(F.linear), operands(make))


def test_a_call_with_no_gradient_makes_no_view(stand_in, driver):
    x, weight, bias = operands(Operands("cpu"))
    with torch.no_grad(), torch.autograd.profiler.profile() as profile:
        linear_func(x, torch.nn.Parameter(weight), bias)
    names = {event.name for event in profile.function_events}
    assert len(driver.launches) == 1
    assert not names & {
        "aten::view",
        "aten::reshape",
        "aten::permute",
        "aten::t",
        "quack_aot::gemm",
    }


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_gives_unrounded_fp32_gradients(real, dtype):
    x, weight, bias = operands(real, torch.float32)
    x = leaf(x * 32 + 1)
    with torch.autocast(real.device, dtype):
        out, _, d_weight, d_bias = layers.results(linear_func, (x, weight, bias))
        with torch.no_grad():
            assert_exact(linear_func(x, weight, bias), out)
    expected = layers.results(F.linear, [layers.wide(t) for t in (x, weight, bias)])
    assert out.dtype == dtype
    for found, i in ((out, 0), (d_weight, 2), (d_bias, 3)):
        assert_exact(found, expected[i])
    assert not torch.equal(d_weight, d_weight.bfloat16().float())


def test_state_dicts_load_both_ways(real):
    options = {"device": real.device, "dtype": torch.bfloat16}
    ours, theirs = Linear(K, N, True, **options), torch.nn.Linear(K, N, **options)
    x, weight, bias = operands(real)
    theirs.load_state_dict({"weight": weight, "bias": bias})
    ours.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())
    with torch.inference_mode():
        assert_exact(ours(x), F.linear(x.double(), weight.double(), bias.double()))
    assert Linear(K, N).bias is None


def test_the_meta_device():
    layer = Linear(K, N, device="meta", dtype=torch.bfloat16)
    assert layer(torch.empty(2, 3, K, device="meta", dtype=torch.bfloat16)).shape == (2, 3, N)


WRONG = {
    "fp32": (lambda x, w, b: (x.float(), w.float()), "x has dtype torch.float32.*autocast"),
    "scalar": (lambda x, w, b: (x[0, 0, 0], w), r"x has shape \(\)"),
    "K": (lambda x, w, b: (x, w.T), r"weight has shape \(16, 24\).*16"),
    "batched": (lambda x, w, b: (x, w[None]), r"weight has shape \(1, 24, 16\)"),
    "dtype": (lambda x, w, b: (x, w.half()), "weight has dtype torch.float16"),
    "device": (lambda x, w, b: (x, w.to("meta")), "weight is on meta"),
    "bias": (lambda x, w, b: (x, w, b[1:]), r"bias has shape \(23,\)"),
    "None": (lambda x, w, b: (x, None), "weight must be a tensor, got NoneType"),
    "float": (lambda x, w, b: (x, w, 1.0), "bias must be a tensor, got float"),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad, Seen])
@pytest.mark.parametrize(("change", "message"), WRONG.values(), ids=WRONG)
def test_a_wrong_call_is_named(change, message, mode):
    with mode(), pytest.raises((TypeError, ValueError), match=message):
        linear_func(*change(*operands(Operands("cpu"))))
