"""Greedy text from a real model."""

import copy

import pytest
import torch
from support.generation import Calls
from support.packs import if_fused
from support.patching import DEVICES
from support.pretrained import load_pretrained

from quack_aot import patch

PROMPTS = "Monday, Tuesday, Wednesday,", "The capital of France is a city that is called"
NEW, NEAR_TIE = 8, 0.25
"""Its logits are about 20, where bf16 has steps of 0.125."""


@pytest.mark.parametrize("device", DEVICES)
def test_greedy_text_is_the_unpatched_models_but_for_near_ties(device, monkeypatch):
    (tokenizer, original), calls = load_pretrained(), Calls(monkeypatch)
    patch(model := copy.deepcopy(original.to(device)))
    inputs = tokenizer(PROMPTS, return_tensors="pt", padding=True, padding_side="left").to(device)
    text = model.generate(**inputs, max_new_tokens=NEW, min_new_tokens=NEW, do_sample=False)
    assert calls.take(NEW - 1) == if_fused({"prologue": 1, "layer": 30, "head": 1})
    assert "Thursday, Friday" in tokenizer.decode(text[0]) and "Paris" in tokenizer.decode(text[1])

    mask = torch.nn.functional.pad(inputs.attention_mask, (0, NEW), value=1)
    with torch.no_grad():
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        logits = original(text, mask, positions).logits[:, -NEW - 1 : -1].float()
    logits[..., tokenizer.eos_token_id] = -torch.inf
    assert (logits.amax(2) - logits.gather(2, text[:, -NEW:, None])[..., 0]).max() <= NEAR_TIE
