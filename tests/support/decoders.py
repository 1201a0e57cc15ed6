"""Tiny models of each family whose decoder layers are fused, and how the tests compare them."""

import copy

import pytest
import torch

from quack_aot import patch
from quack_aot.nn.blocks import passes
from quack_aot.nn.blocks.spec import BACKWARD, FORWARD, START

from .packs import if_fused
from .patching import error

transformers = pytest.importorskip("transformers")

VOCABULARY, LAYERS = 67, 2
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.08,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
WINDOW = {"sliding_window": 5}
BOTH_KINDS = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": WINDOW,
    "qwen2": BOTH_KINDS | {"use_sliding_window": True},
    "qwen3": {},
    "gemma2": BOTH_KINDS | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0},
    "gemma3_text": BOTH_KINDS,
    "phi3": {"partial_rotary_factor": 0.5},
    "olmo2": {},
}


def build(family="llama", device="cpu", dtype=torch.bfloat16, attention=None, **options):
    """Its norms' weights and its biases are random too, so that a mix-up of them shows."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | options)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    with torch.no_grad():
        for x in model.parameters():
            x += 0.2 * torch.randn_like(x) * (x.ndim == 1)
    return model.to(device, dtype).train()


def sides(original, **options):
    """(patched, unpatched, unpatched in fp32)"""
    model, exact = copy.deepcopy(original), copy.deepcopy(original).float()
    patch(model, **options)
    return model, original, exact


def tokens(device="cpu", shape=(2, 12), seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(1, VOCABULARY, shape, generator=generator).to(device)


def gradients(model):
    found = {name: x.grad for name, x in model.named_parameters() if x.requires_grad}
    model.zero_grad()
    return found


def step(model, x=None, autocast=False, **inputs):
    """The gradients of one step, by name."""
    device = next(model.parameters()).device
    x = tokens(device) if x is None else x
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        loss = model(**{"input_ids": x, "labels": x, "use_cache": False} | inputs).loss
    loss.backward()
    return gradients(model)


def assert_gradients_as_accurate(ours, theirs, exact):
    """All together, ours are at most 1.5 times as far from fp32's. And none is left behind."""
    assert ours.keys() == theirs.keys()
    assert [x is None for x in ours.values()] == [x is None for x in theirs.values()]
    names = [name for name, x in theirs.items() if x is not None]
    errors = [torch.tensor([error(side[x], exact[x]) for x in names]) for side in (ours, theirs)]
    assert errors[0].norm() <= 1.5 * errors[1].norm()
    for name, own, usual in zip(names, *errors, strict=True):
        assert (ours[name].dtype, ours[name].shape) == (theirs[name].dtype, theirs[name].shape)
        assert own <= 3 * usual, name
    assert errors[1].norm() < 0.2 * torch.tensor([exact[x].norm() for x in names]).norm()


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def count_passes(monkeypatch):
    """The passes over half a layer that reach the kernels from now on."""
    calls, launch = [], passes.launch
    monkeypatch.setattr(passes, "launch", lambda call, x: calls.append(call) or launch(call, x))
    return calls


def directions(calls):
    """How many halves began to go forward, and how many went backward. The list is emptied."""
    kinds = [x.kind for x in calls]
    counts = kinds.count(FORWARD) + kinds.count(START), kinds.count(BACKWARD)
    calls.clear()
    return counts


WHOLE_STEP = if_fused((2 * LAYERS, 2 * LAYERS))
