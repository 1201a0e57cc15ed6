"""A quantised model's decode step, beside the same model with its weights dequantised, in fp32."""

import copy

import pytest
import torch
from support import packs
from support.generation import HEADS, WHOLE, Calls, next_ids, prefilled, step
from support.packed import build, dequantized
from support.patching import DEVICES, error

from quack_aot import quantize

pytestmark = packs.on_hopper


def quantized(family, device="cpu", skip=(), **options):
    torch.manual_seed(0)
    original = build(family, device, **HEADS | options).eval()
    quantize(model := copy.deepcopy(original), "fp8", skip=skip)
    return model, dequantized(model, original)


def step_error(model, exact):
    """Both start from the exact model's cache."""
    cache, ids = prefilled(exact), next_ids(model)
    rounded = copy.deepcopy(cache)
    for layer in rounded.layers:
        layer.keys, layer.values, layer.dtype = (
            layer.keys.bfloat16(),
            layer.values.bfloat16(),
            model.dtype,
        )
    expected = step(exact, cache, ids).logits
    return error(step(model, rounded, ids).logits, expected) / expected.norm()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_a_step_quantises_no_activation(family, device, monkeypatch):
    models, calls = quantized(family, device), Calls(monkeypatch)
    assert step_error(*models) < 0.015
    assert calls.take() == WHOLE


def test_the_launches_of_a_step_with_experts(request, monkeypatch):
    model, _ = quantized("qwen3_moe")
    request.getfixturevalue("stand_in")
    cache, calls = prefilled(model, "static"), Calls(monkeypatch)
    step(model, cache, next_ids(model))
    kinds = [name.partition("_fp8")[0] for name in calls.kernels if "fp8" in name]
    assert kinds == ["linear", "linear", "decode_up", "decode_down"] * 2


@pytest.mark.parametrize(
    ("family", "options"), [("llama", {"skip": ["*k_proj"]}), ("phi3", {"intermediate_size": 192})]
)
def test_scales_that_a_step_cannot_take_leave_it_to_the_halves(family, options, monkeypatch):
    models, calls = quantized(family, **options), Calls(monkeypatch)
    assert step_error(*models) < 0.1
    assert "layer" not in calls.take()
