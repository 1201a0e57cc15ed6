"""`MoE`: a router and its experts."""

import copy
import pickle

import pytest
import torch
from support import layers, packs
from support.experts_layer import formula
from support.layers import assert_near, leaf
from support.operands import Operands

from quack_aot import MoE

pytestmark = packs.on_hopper
real = layers.real


@pytest.mark.parametrize(
    ("scoring", "renormalise"), [("softmax", True), ("softmax", False), ("sigmoid", True)]
)
def test_it_routes_and_trains_with_an_auxiliary_loss(real, scoring, renormalise):
    torch.manual_seed(0)
    options = {"activation": "geglu", "concat_layout": True}
    routing = {"router_bias": True, "scoring": scoring, "renormalise": renormalise}
    layer = MoE(32, 16, 6, 2, bias=True, device=real.device, **options, **routing).bfloat16()
    x, grad, twin = (
        leaf(real.normal(3, 20, 32)),
        real.ints(3, 20, 32),
        copy.deepcopy(layer).double(),
    )
    out, logits = layer(x, return_router_logits=True)
    assert torch.equal(out, layer(x)) and logits.shape == (3, 20, 6)

    wide_logits = x.double() @ twin.router.weight.T + twin.router.bias
    index = logits.sort(descending=True, stable=True).indices[..., :2]
    scores = wide_logits.softmax(-1) if scoring == "softmax" else wide_logits.sigmoid()
    weights = scores.gather(-1, index)
    weights = weights / weights.sum(-1, keepdim=True) if renormalise else weights
    expected = formula(
        x.double(), index, weights, **dict(twin.named_parameters(recurse=False)), **options
    )

    def gradients(module, out, logits):
        loss = (out * grad).sum() + logits.logsumexp(-1).sum()
        return out, *torch.autograd.grad(loss, [x, *module.parameters()])

    pairs = zip(gradients(layer, out, logits), gradients(twin, expected, wide_logits), strict=True)
    for found, wanted in pairs:
        assert_near(found, wanted)


def test_its_limit_clamps():
    layer, x = MoE(32, 16, 4, 2, "swiglu_oai", dtype=torch.bfloat16), Operands("cpu").normal(9, 32)
    clamped = MoE(32, 16, 4, 2, "swiglu_oai", dtype=torch.bfloat16, limit=0.01)
    clamped.load_state_dict(layer.state_dict())
    assert not torch.equal(clamped(x), layer(x))


def test_its_parameters():
    layer = MoE(64, 16, 4, 2, "relu", bias=True, device="meta", dtype=torch.float16)
    shapes = {name: tuple(x.shape) for name, x in layer.state_dict().items()}
    assert shapes == {
        "weight1": (4, 16, 64),
        "weight2": (4, 64, 16),
        "bias1": (4, 16),
        "bias2": (4, 64),
        "router.weight": (4, 64),
    }
    layer.to_empty(device="cpu").reset_parameters()
    for x, bound in ((layer.weight1, 1 / 8), (layer.bias1, 1 / 8), (layer.weight2, 1 / 4)):
        assert x.dtype == torch.float16 and 0.8 * bound < x.abs().max() <= bound
    assert "hidden=64, width=16, experts=4, top_k=2, activation=relu" in repr(layer)


def test_it_pickles_and_takes_no_tokens(real):
    layer, x = MoE(32, 16, 4, 2, device=real.device, dtype=torch.bfloat16), real.normal(9, 32)
    assert torch.equal(pickle.loads(pickle.dumps(layer))(x), layer(x))
    layer(x[:0]).sum().backward()
    assert not any(x.grad.any() for x in layer.parameters())


def test_a_hook_on_the_router_chooses_the_experts():
    layer = MoE(32, 16, 4, 1, dtype=torch.bfloat16)
    layer.router.register_forward_hook(lambda _, __, out: out + torch.tensor([0, 0, 99, 0]))
    layer(Operands("cpu").normal(9, 32)).sum().backward()
    assert layer.weight1.grad.flatten(1).any(1).tolist() == [False, False, True, False]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"top_k": 5}, "top_k is 5, but there are only 4 experts"),
        ({"width": 0}, "width must be a positive int, got 0"),
        ({"hidden": 8.0}, "hidden must be a positive int"),
        ({"activation": "swish"}, "activation is 'swish'"),
        ({"scoring": "tanh"}, "scoring is 'tanh'"),
    ],
)
def test_a_wrong_argument_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        MoE(**{"hidden": 8, "width": 8, "experts": 4, "top_k": 2} | changes)
