"""Operands for `experts_func`, and its formula in float64, an expert at a time."""

import torch

from quack_aot import experts_func
from quack_aot.core.activations import GATED
from quack_aot.ops.experts.layer_spec import Sizes
from quack_aot.testing import tensors as case_tensors
from quack_aot.testing.experts_case import ExpertsCase

from .layers import activate, assert_near, interleave, leaf, results, wide

MANY, FEW = 40, 8
"""Tokens for the grouped GEMMs, and for the kernels of decoding."""


def operands(make, tokens=MANY, optional=(), activation="swiglu", dtype=torch.bfloat16, **sizes):
    """By the names of the function's arguments. All that can require a gradient do."""
    sizes = {"hidden": 32, "width": 16, "experts": 5, "top_k": 2} | sizes
    hidden, width, experts, top_k = sizes.values()
    rows = 2 * width if activation in GATED and "weight_up" not in optional else width
    shapes = {
        "x": (tokens, hidden),
        "top_k_weights": (tokens, top_k),
        "weight1": (experts, rows, hidden),
        "weight2": (experts, hidden, width),
    }
    others = {
        "weight_up": shapes["weight1"],
        **dict.fromkeys(("bias1", "bias_up"), (experts, rows)),
        "bias2": (experts, hidden),
        "plus": shapes["x"],
    }
    shapes |= {name: others[name] for name in optional}
    found = {name: make.normal(*shape, dtype=dtype) for name, shape in shapes.items()}
    for x in (x for name, x in found.items() if name.startswith("weight")):
        x.mul_(x.shape[-1] ** -0.5)
    index = torch.randint(experts, (tokens, top_k), generator=make.generator, device=make.device)
    return {name: leaf(x) for name, x in found.items()} | {"top_k_index": index}


def exact_operands(make, tokens, monkeypatch):
    """With `reglu`, no step rounds but the last."""
    monkeypatch.setattr(case_tensors, "DEVICE", make.device)
    torch.manual_seed(0)
    case = ExpertsCase("bf16", Sizes(tokens, 2, 5, 32, 16), optional=("bias1", "bias2"))
    return {name: x.requires_grad_(x.is_floating_point()) for name, x in case.operands().items()}


def formula(x, top_k_index, top_k_weights, weight1, weight2, activation="swiglu", **given):
    """`multiply` takes rows, an expert's weight, and whether that is of the first layer."""
    multiply = given.get("multiply", lambda a, weight, is_first: a @ weight.T)
    rows, index = x.reshape(-1, x.shape[-1]), top_k_index.reshape(-1, top_k_index.shape[-1])
    total = torch.zeros_like(rows)
    for e in range(len(weight1)):
        bias = {y: given[y][e] if y in given else 0 for y in ("bias1", "bias_up", "bias2")}
        tokens, places = torch.where(index == e)
        pre = multiply(rows[tokens], weight1[e], True) + bias["bias1"]
        if "weight_up" in given:
            up = multiply(rows[tokens], given["weight_up"][e], True)
            pre = interleave(pre, up + bias["bias_up"])
        elif given.get("concat_layout"):
            pre = interleave(*pre.tensor_split(2, -1))
        if activation == "quick_gelu":
            post = pre * (1.702 * pre).sigmoid()
        else:
            post = activate(activation, pre, given.get("limit"))
        weights = top_k_weights.reshape(index.shape)[tokens, places, None]
        result = multiply(post, weight2[e], False) + bias["bias2"]
        total = total.index_add(0, tokens, weights * result)
    return total.view(x.shape) + given.get("plus", 0)


def outcome(tensors, function=experts_func, **options):
    """The result as `out`, and each gradient by its input's name."""

    def by_place(*values):
        return function(**dict(zip(tensors, values, strict=True)), **options)

    names = ["out", *(name for name, x in tensors.items() if x.requires_grad)]
    return dict(zip(names, results(by_place, list(tensors.values())), strict=True))


def check(tensors, function=experts_func, same=assert_near, **options):
    widened = {name: wide(x) if x.is_floating_point() else x for name, x in tensors.items()}
    found, expected = outcome(tensors, function, **options), outcome(widened, formula, **options)
    for name in expected:
        same(found[name], expected[name])
    return found


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    assert not [name for name in found if not torch.equal(found[name], expected[name])]
