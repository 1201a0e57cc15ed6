"""`mlp_func` and `MLP` in eager mode."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from support import layers
from support.layers import (
    GATED,
    PLAIN,
    Peak,
    Seen,
    activate,
    compare,
    interleave,
    leaf,
    penalty_gradient,
)
from support.operands import Operands, View, assert_exact

from quack_aot import MLP, mlp_func

real = layers.real
D, H, OUT = 16, 40, 24
FORMS = ["plain", "interleaved", "concat", "separate"]


def case(make, form, activation=None, x=None, dtype=torch.bfloat16, **options):
    """Ours, its definition, and (x, weight1, weight2, bias1, bias2, weight_up, bias_up).

    The pre-activation is exact in bf16, so that both take the same side of a kink.
    """
    activation = activation or ("gelu" if form == "plain" else "swiglu")
    rows = H if form in ("plain", "separate") else 2 * H
    shapes = [(rows, D), (OUT, H), (rows,), (OUT,), *([(H, D), (H,)] if form == "separate" else [])]
    x = make.ints(2, 9, D, dtype=dtype) if x is None else x
    tensors = [leaf(x), *(leaf(make.ints(*shape, dtype=dtype) / 4) for shape in shapes)]

    def ours(x, w1, w2, b1, b2, up=None, b_up=None):
        more = {"concat_layout": form == "concat", "weight_up": up, "bias_up": b_up}
        return mlp_func(x, w1, w2, activation, b1, b2, **more, **options)

    def definition(x, w1, w2, b1, b2, up=None, b_up=None):
        pre = F.linear(x, w1, b1)
        if form == "separate":
            pre = interleave(pre, F.linear(x, up, b_up))
        elif form == "concat":
            pre = interleave(*pre.chunk(2, -1))
        return F.linear(activate(activation, pre, options.get("limit")), w2, b2)

    return ours, definition, tensors


@pytest.mark.parametrize("name", [*filter(None, PLAIN), *GATED])
def test_every_activation(real, name):
    limit = 1.125 if name == "swiglu_oai" else None
    compare(*case(real, "separate" if name in GATED else "plain", name, limit=limit))


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_with_and_without_biases_and_gradients(real, form, recompute):
    ours, definition, tensors = case(real, form, recompute=recompute)
    compare(ours, definition, tensors)
    compare(ours, definition, [x.detach() for x in tensors])
    compare(ours, definition, [x if x.dim() > 1 else None for x in tensors])


@pytest.mark.parametrize("missing", [3, 6])
def test_one_bias_of_gate_and_up(real, missing):
    ours, definition, tensors = case(real, "separate")
    tensors[missing] = None
    compare(ours, definition, tensors)


INPUTS = {
    "vector": lambda make: make.ints(D),
    "matrix": lambda make: make.ints(136, D),
    "no rows": lambda make: make.ints(3, 0, D),
    "a slice": lambda make: make.ints(2, 5, 3 * D)[:, :3, :D],
    "column-major": lambda make: make.ints(10, D, view=View("t")),
    "expanded": lambda make: make.ints(D).expand(2, 5, D),
}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, Seen])
@pytest.mark.parametrize("new_x", INPUTS.values(), ids=INPUTS)
def test_any_input(real, new_x, mode):
    ours, definition, tensors = case(real, "separate", x=new_x(real))
    with mode():
        compare(ours, definition, tensors)
        compare(ours, definition, [x.detach() for x in tensors])


@pytest.mark.parametrize("trained", range(7))
def test_one_trained_tensor(real, trained):
    ours, definition, tensors = case(real, "separate")
    compare(ours, definition, [x.requires_grad_(i == trained) for i, x in enumerate(tensors)])


def test_the_result_may_be_changed_in_place_and_its_gradient_expanded(real):
    ours, definition, tensors = case(real, "concat")
    compare(lambda *x: ours(*x).mul_(2), lambda *x: 2 * definition(*x), tensors)
    compare(lambda *x: ours(*x).sum((0, 1)), lambda *x: definition(*x).sum((0, 1)), tensors)


@pytest.mark.parametrize("form", FORMS)
def test_a_second_derivative(real, form):
    ours, definition, tensors = case(real, form)
    tensors[4] = None
    compare(penalty_gradient(ours), penalty_gradient(definition), tensors)


def test_a_kept_graph_runs_twice(real):
    ours, _, tensors = case(real, "interleaved")
    loss = ours(*tensors).sum()
    first = torch.autograd.grad(loss, tensors, retain_graph=True)
    for found, expected in zip(torch.autograd.grad(loss, tensors), first, strict=True):
        assert_exact(found, expected)


@pytest.mark.parametrize("recompute", [False, True])
def test_autocast_keeps_biases_and_fp32_gradients(real, recompute):
    ours, definition, tensors = case(real, "separate", dtype=torch.float32, recompute=recompute)
    cast = torch.autocast(real.device, torch.bfloat16)(ours)
    assert compare(cast, definition, tensors)[0].dtype == torch.bfloat16
    compare(cast, definition, [x.detach() for x in tensors])


@pytest.mark.parametrize("recompute", [False, True])
def test_what_is_saved_and_which_operators_run(recompute):
    ours, _, tensors = case(Operands("cpu"), "separate", recompute=recompute)
    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x)
    with hooks:
        out = ours(*tensors)
    made = [x.shape for x in saved if not any(x is given for given in tensors)]
    assert made == ([] if recompute else [(18, 2 * H)])
    with Seen() as seen:
        out.sum().backward()
    gemms = [name for name in seen.names if name != "bias_gradient"]
    assert gemms == ["gemm_act"] * recompute + ["gemm_dact"] + ["gemm"] * 5
    assert len(seen.names) - len(gemms) == 3


@pytest.mark.parametrize("rows", [D, 16 * D])
def test_a_step_needs_no_more_memory_than_eager(rows):
    make = Operands("cpu")
    ours, _, (x, gate, down, _, _, up, _) = case(make, "separate", x=make.ints(rows, D))

    def peak(function):
        with Peak() as mode:
            torch.autograd.grad(function().sum(), (x, gate, down, up))
        return mode.bytes

    eager = peak(lambda: F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down))
    assert peak(lambda: ours(x, gate, down, None, None, up)) <= eager


def test_the_module(real):
    options = {"device": real.device, "dtype": torch.bfloat16}
    mlp = MLP(D, 33, OUT, True, True, "swiglu", 8, concat_layout=True, **options)
    _, definition, (x, *tensors) = case(real, "concat")
    names = "fc1.weight", "fc2.weight", "fc1.bias", "fc2.bias"
    mlp.load_state_dict(dict(zip(names, tensors, strict=True)))
    with torch.inference_mode():
        layers.assert_near(mlp(x), definition(*map(layers.wide, (x, *tensors))))
    assert MLP(12).fc1.weight.shape == (48, 12)
    assert MLP(12, activation="geglu").fc1.weight.shape == (64, 12)
    with pytest.raises(ValueError, match="need a gated activation"):
        MLP(12, concat_layout=True)


WRONG = {
    "activation": (lambda x: {"activation": "elu"}, "activation is 'elu'"),
    "limit": (lambda x: {"limit": 7.0}, "swiglu has no clamp"),
    "ungated": (lambda x: {"activation": "relu", "concat_layout": True}, "need a gated"),
    "both": (lambda x: {"weight_up": x["weight1"], "concat_layout": True}, "weight_up is given"),
    "bias_up": (lambda x: {"bias_up": x["weight1"][0]}, "without weight_up"),
    "weight_up": (lambda x: {"weight_up": x["weight1"][1:]}, "weight_up has 79 rows"),
    "odd": (lambda x: {"weight1": x["weight1"][1:]}, "weight1 has 79 rows"),
    "batched": (lambda x: {"weight1": x["weight1"][..., None]}, r"weight1 .*\(80, 16, 1\)"),
    "weight2": (lambda x: {"weight2": x["weight2"].T}, r"weight2 has shape \(40, 24\)"),
    "bias1": (lambda x: {"bias1": x["weight1"][0]}, r"bias1 has shape \(16,\)"),
    "None": (lambda x: {"weight2": None}, "weight2 must be a tensor"),
    "fp32": (lambda x: {"x": x["x"].float()}, "x has dtype torch.float32"),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad, Seen])
@pytest.mark.parametrize(("change", "message"), WRONG.values(), ids=WRONG)
def test_a_wrong_call_is_named(change, message, mode):
    x, weight1, weight2, *_ = case(Operands("cpu"), "interleaved")[2]
    call = {"x": x, "weight1": weight1, "weight2": weight2, "activation": "swiglu"}
    with mode(), pytest.raises((TypeError, ValueError), match=message):
        mlp_func(**call | change(call))
