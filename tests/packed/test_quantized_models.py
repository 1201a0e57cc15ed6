"""`quantize`, beside the same model with its weights dequantised, in fp32."""

import copy
import pickle

import pytest
import torch
from support import packs
from support.decoders import (
    LAYERS,
    WHOLE_STEP,
    assert_identical,
    count_passes,
    directions,
    step,
    tokens,
)
from support.packed import E4M3, bits, build, dequantized
from support.patching import DEVICES, assert_as_accurate, error, traces_transformers
from torch import nn

from quack_aot import MLP, MoE, quantize, trace_kernel, unpatch

pytestmark = packs.on_hopper
peft = pytest.importorskip("peft")

NEAR = 0.1
"""Each FP8 GEMM's input is off by about 2.7%, and a logit lies behind 8 of them."""


def quantized(family="llama", device="cpu", skip=(), **options):
    original = build(family, device, **options)
    model = copy.deepcopy(original)
    quantize(model, "fp8", skip=skip)
    return model, dequantized(model, original)


def packed_in(model):
    return {name for name, x in model.named_parameters() if x.dtype == E4M3}


def assert_near(x, exact, bound=NEAR):
    assert error(x, exact) < bound * exact.norm()


def assert_gradients_near(ours, exact):
    assert ours
    for name, x in ours.items():
        assert_near(x, exact[name], 2 * NEAR)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["llama", "phi3", "gemma2", "qwen3_moe", "deepseek_v3"])
def test_fused_layers(family, device, monkeypatch):
    model, exact = quantized(family, device)
    layers = {x for x, y in model.named_parameters() if "_proj" in x and y.ndim > 1}
    assert packed_in(model) == {x for x in layers if not x.endswith("_scale_inv")}
    passes, x = count_passes(monkeypatch), tokens(device, (8, 12))
    assert_gradients_near(step(model, x), step(exact, x))
    assert directions(passes) == ((LAYERS, LAYERS) if family == "deepseek_v3" else WHOLE_STEP)
    logits = model(x).logits
    assert_near(logits, exact(x).logits)
    with torch.no_grad():
        assert_identical(model(x).logits, logits)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_checkpointing_keeps_the_bits(family, device):
    model, _ = quantized(family, device, num_hidden_layers=1)
    expected = step(model)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_identical(step(model), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_skipped_weights_stay_inside_fused_layers(device, monkeypatch):
    model, exact = quantized(device=device, skip=["*.0.*.k_proj", "*.1.*.down_proj"])
    assert len(packed_in(model)) == 7 * LAYERS - 2
    assert model.config.quantization_config["modules_to_not_convert"] == [
        *("model.layers.0.self_attn.k_proj", "model.layers.1.mlp.down_proj", "lm_head")
    ]
    passes = count_passes(monkeypatch)
    found = step(model)
    assert "model.layers.0.self_attn.k_proj.weight" in found
    assert_gradients_near(found, step(exact))
    assert directions(passes) == WHOLE_STEP


def adapted(model, **options):
    torch.manual_seed(1)
    options = {"r": 8, "target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(**options))


@pytest.mark.parametrize("device", DEVICES)
def test_lora_over_the_frozen_model(device, monkeypatch):
    model, exact = map(adapted, quantized(device=device))
    passes, x = count_passes(monkeypatch), tokens(device, (8, 12))
    found = step(model, x, autocast=True)
    assert len(found) == 2 * 7 * LAYERS
    assert_gradients_near(found, step(exact, x))
    assert directions(passes) == WHOLE_STEP
    before = bits(model.state_dict())
    with pytest.raises(TypeError, match="cannot be merged"):
        model.merge_adapter()
    assert_identical(bits(model.state_dict()), before)


@pytest.mark.parametrize("device", DEVICES)
def test_a_few_tokens_are_as_accurate_as_in_16_bits(device):
    model, exact = map(adapted, quantized(device=device))
    x, plain = tokens(device, (1, 9)), copy.deepcopy(exact).bfloat16()
    assert_as_accurate(*(side(x).logits for side in (model, plain, exact)))
    expected = step(model, x)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_identical(step(model, x), expected)


def test_lora_on_the_experts_themselves():
    names = ["experts.gate_up_proj", "experts.down_proj"]
    options = {"target_modules": [], "target_parameters": names, "lora_alpha": 1}
    model, exact = (adapted(x, **options) for x in quantized("qwen3_moe", num_hidden_layers=1))
    with torch.no_grad():  # PEFT has rounded the first's to FP8
        for name, x in exact.named_parameters():
            x.copy_(model.get_parameter(name) if x.requires_grad else x)
    found = step(model)
    assert len(found) == 4
    assert_gradients_near(found, step(exact))


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_the_real_plans(family, request):
    model = quantized(family, num_hidden_layers=1, hidden_size=128, num_attention_heads=2)[0]
    model = adapted(model, target_modules=["k_proj", "o_proj", *["up_proj"] * (family == "llama")])
    x = tokens(shape=(1, 20))
    expected = step(model, x)
    request.getfixturevalue("emulated")
    with trace_kernel("step") as launches:
        assert_gradients_near(step(model, x), {name: y.float() for name, y in expected.items()})
    assert any(x.kernel.startswith("scaled") for x in launches)


@traces_transformers
def test_a_compiled_layer_keeps_the_bits():
    model = quantized("qwen3_moe", num_hidden_layers=1)[0]
    expected = step(model)
    model.model.layers[0].compile(backend="aot_eager", fullgraph=True)
    assert_identical(step(model), expected)


def test_adapters_that_came_first_stay_in_fp32():
    model = adapted(build(num_hidden_layers=1))
    quantize(model, "fp8")
    assert {x.split(".")[-2] for x in packed_in(model)} == {"base_layer"}
    assert model.config.quantization_config["modules_to_not_convert"] == ["lm_head"]
    assert all(x.any() for x in step(model).values())


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_nothing_spoils_the_weights(family):
    model, exact = quantized(family, num_hidden_layers=1)
    keys = {x + end for x in packed_in(model) for end in ("", "_scale_inv")}
    expected, logits = bits({x: model.state_dict()[x] for x in keys}), model(tokens()).logits
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_identical(other(tokens()).logits, logits)
    changes = [
        lambda: model.float().to("cpu", torch.float64).type(torch.bfloat16),
        model.requires_grad_,
        lambda: unpatch(model),
        lambda: quantize(model, "fp8"),
        lambda: model.load_state_dict(copy.deepcopy(model.state_dict())),
        model.half,
    ]
    for change in changes:
        change()
        assert_identical(bits({x: model.state_dict()[x] for x in keys}), expected)
        assert_near(model(tokens()).logits, logits.float())
    assert not keys & {
        name for name, x in step(model.bfloat16().requires_grad_()).items() if x is not None
    }
    with pytest.raises(TypeError, match=r"q_proj.weight has dtype torch.float32, but .* packed"):
        model.load_state_dict(exact.state_dict(), strict=False)


def test_our_own_layers():
    model = nn.Sequential(MLP(128, 96, activation="swiglu"), MoE(128, 64, 2, 2), nn.Linear(128, 8))
    original = copy.deepcopy(model.bfloat16())
    report = quantize(model, "fp8")
    assert report.swapped["2"] == "FP8 linear"
    assert packed_in(model) == {
        "0.fc1.weight",
        "0.fc2.weight",
        "1.weight1",
        "1.weight2",
        "2.weight",
    }
    x = torch.randn(70, 128, dtype=torch.bfloat16)
    for ours, plain in zip(model, dequantized(model, original).bfloat16(), strict=True):
        assert_near(ours(x), plain(x).float())


def test_what_cannot_be_packed():
    model = build("qwen3_moe", moe_intermediate_size=96, num_hidden_layers=1)
    with pytest.warns(UserWarning, match="experts as it is: its width, 96, is no multiple of 128"):
        quantize(model, "fp8")
    assert (
        "model.layers.0.mlp.experts" in model.config.quantization_config["modules_to_not_convert"]
    )
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8, device="meta"))
    with pytest.raises(ValueError, match=r"1\.weight has no values"):
        quantize(model, "fp8")
    with pytest.raises(ValueError, match="format is 'nvfp4'"):
        quantize(model, "nvfp4")
    assert not packed_in(model)
