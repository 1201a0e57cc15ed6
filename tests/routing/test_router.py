"""`route`, against transformers' own routers."""

import importlib

import pytest
import torch
from support.layers import leaf

from quack_aot.ops.experts.router import Routing, route

EXPERTS, TOKENS = 48, 9
GROUPED = {"n_routed_experts": EXPERTS, "n_group": 6, "routed_scaling_factor": 2.5}
ROUTERS = {
    "qwen3": ("Qwen3MoeTopK", {"num_experts": EXPERTS}, Routing(5)),
    "olmoe": (
        "OlmoeTopK",
        {"num_experts": EXPERTS, "norm_topk_prob": True},
        Routing(5, renormalise=True),
    ),
    "mixtral": ("MixtralTopK", {"num_local_experts": EXPERTS}, Routing(2, renormalise=True)),
    "gpt-oss": ("GptOssTopK", {"num_local_experts": EXPERTS}, Routing(4, renormalise=True)),
    "deepseek": (
        "DeepseekV3Topk",
        GROUPED | {"topk_group": 2, "norm_topk_prob": True},
        Routing(8, "sigmoid", True, 6, 2, 2.5),
    ),
    "deepseek, all groups": (
        "DeepseekV3Topk",
        GROUPED | {"topk_group": 6, "norm_topk_prob": False},
        Routing(8, "sigmoid", False, 6, 6, 2.5),
    ),
}
each_router = pytest.mark.parametrize("name", ROUTERS)


def original(name, make):
    """The router with an identity for its weight, so that it takes logits; and its bias."""
    prefix, options, routing = ROUTERS[name]
    kind = getattr(pytest.importorskip("transformers"), f"{prefix[:-4]}Config")
    config = kind(hidden_size=EXPERTS, num_experts_per_tok=routing.top_k, **options)
    source = importlib.import_module(kind.__module__.replace("configuration_", "modeling_"))
    router = getattr(source, f"{prefix}Router")(config).to(make.device)
    torch.nn.init.eye_(router.weight)
    bias = getattr(router, "e_score_correction_bias", None)
    if bias is not None:
        bias.copy_(make.normal(EXPERTS, dtype=torch.float32) / 4 - 1)
    return lambda x: router(x)[1:], bias


def dense(weights, index):
    """The order of a token's choices is left out, as DeepSeek's has none."""
    return weights.new_zeros(len(index), EXPERTS).scatter(1, index, weights)


@each_router
def test_weights_and_two_derivatives(make, name):
    (theirs, bias), routing = original(name, make), ROUTERS[name][2]
    logits, factors = (make.normal(TOKENS, EXPERTS, dtype=torch.float32) for _ in range(2))

    def derivatives(function):
        x = leaf(2 * logits)
        weights = dense(*function(x))
        (first,) = torch.autograd.grad(weights, x, factors, retain_graph=True)
        (again,) = torch.autograd.grad(weights, x, factors, create_graph=True)
        return weights, first, again, torch.autograd.grad(again.square().sum(), x)[0]

    found = derivatives(lambda x: route(x, routing, bias))
    torch.testing.assert_close(found, derivatives(theirs), rtol=1e-4, atol=2e-6)


@each_router
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_16_bit_logits_are_scored_in_fp32(make, name, half):
    routing, logits = ROUTERS[name][2], make.normal(TOKENS, EXPERTS, dtype=half)
    exact, index = route(logits.float(), routing)
    assert index.dtype == torch.int64
    for dtype in None, torch.float32:
        found = route(logits, routing, dtype=dtype)
        torch.testing.assert_close(found, (exact.to(dtype or half), index), rtol=0, atol=0)


def test_sigmoids_that_vanish_give_no_nan(make):
    logits = leaf(torch.full((2, 8), -200.0, device=make.device))
    weights, index = route(logits, Routing(2, "sigmoid", True))
    weights.sum().backward()
    assert index.tolist() == [[0, 1]] * 2 and not weights.any() and not logits.grad.any()


def test_a_token_gets_the_same_bits_alone_and_with_a_gradient(make):
    logits = make.normal(TOKENS, 160, dtype=torch.float32)
    among, alone = route(leaf(logits), Routing(6)), route(logits[7:8], Routing(6))
    assert all(torch.equal(x[7:8], y) for x, y in zip(among, alone, strict=True))


def test_the_correction_bias_gets_no_gradient(make):
    logits, bias = make.normal(3, 8), leaf(make.normal(8))
    route(logits, Routing(2, "sigmoid"), bias)[0].sum().backward()
    assert bias.grad is None


@pytest.mark.parametrize(
    ("routing", "bias", "message"),
    [
        (Routing(2, "tanh"), None, "scoring is 'tanh'"),
        (Routing(2, "none", True), None, "can be renormalised"),
        (Routing(2), torch.zeros(66), "need scoring='sigmoid'"),
        (Routing(2, groups=2), None, "need scoring='sigmoid'"),
        (Routing(2, "sigmoid"), torch.zeros(65), r"correction_bias has shape \(65,\).*\(66\)"),
        (Routing(2, "sigmoid"), torch.zeros(66, device="meta"), "bias is on meta"),
        (Routing(2, "sigmoid", groups=4), None, "66 experts are in 4 groups"),
        (Routing(2, "sigmoid", groups=33), None, "66 experts are in 33 groups"),
        (Routing(2, "sigmoid", groups=2, top_groups=3), None, "top_groups is 3"),
    ],
)
def test_a_wrong_call_is_named(routing, bias, message):
    with pytest.raises(ValueError, match=message):
        route(torch.zeros(3, 66), routing, bias)
