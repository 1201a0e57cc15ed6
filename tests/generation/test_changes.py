"""A change after `patch`, and after a first step, must never give a stale result."""

import copy
import gc
import io
import weakref
from collections import OrderedDict

import pytest
import torch
from support import packs
from support.decoders import LAYERS, transformers
from support.generation import (
    BY_LAYER,
    PROMPT,
    WHOLE,
    assert_steps_alike,
    next_ids,
    patched,
    prefilled,
    sides,
    step,
)
from support.patching import error
from torch import nn

from quack_aot import unpatch
from quack_aot.patching.generation import model_reading, reading

pytestmark = packs.on_hopper
ONE_LAYER, NONE = {"layer": LAYERS - 1}, {}


def negate(module, args, out):
    return -out


def hook(name):
    return lambda model: model.get_submodule(name).register_forward_hook(negate)


def setting(name, attribute, value):
    def change(model):
        owner = model.config if name == "config" else model.get_submodule(name)
        setattr(owner, attribute, value(getattr(owner, attribute)) if callable(value) else value)

    return change


def negated(x):
    return nn.Parameter(-x.detach())


def new_data(model):
    weight = model.model.layers[0].mlp.down_proj.weight
    weight.data = -weight.data


def transposed_in_memory(model):
    weight = model.model.layers[0].mlp.down_proj.weight
    weight.data = (-weight.data).T.contiguous().T


def transposed_in_place(model):
    weight = model.model.layers[0].self_attn.v_proj.weight
    weight.data = weight.data.T


def hook_in_a_new_table(model):
    model.model.layers[1].mlp._forward_hooks = OrderedDict()
    model.model.layers[1].mlp.register_forward_hook(negate)


def with_lora(model):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    peft.inject_adapter_in_model(
        peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False), model
    )


LAYER = "model.layers.1"
CHANGES = {
    "a new weight": (setting(f"{LAYER}.mlp.up_proj", "weight", negated), WHOLE),
    "a weight's new data": (new_data, WHOLE),
    "a weight's new strides": (transposed_in_memory, WHOLE),
    "new strides at one address": (transposed_in_place, WHOLE),
    "a new table of hooks": (hook_in_a_new_table, ONE_LAYER),
    "no bias": (setting(f"{LAYER}.self_attn.o_proj", "bias", None), WHOLE),
    "an untied head": (setting("lm_head", "weight", negated), WHOLE),
    "new frequencies": (setting("model.rotary_emb", "inv_freq", lambda x: 3 * x), WHOLE),
    "a rotary scale": (setting("model.rotary_emb", "attention_scaling", 3.0), WHOLE),
    "an attention's scale": (setting(f"{LAYER}.self_attn", "scaling", -1.0), WHOLE),
    "a scale in a tensor": (
        setting(f"{LAYER}.self_attn", "scaling", torch.tensor(-1.0)),
        ONE_LAYER,
    ),
    "a rotary scale in a tensor": (
        setting("model.rotary_emb", "attention_scaling", torch.tensor(3.0)),
        BY_LAYER,
    ),
    "a limit on the embedding": (setting("model.embed_tokens", "max_norm", 0.1), WHOLE),
    "fewer layers": (setting("config", "num_hidden_layers", 1), ONE_LAYER),
    "a norm's epsilon": (setting(f"{LAYER}.input_layernorm", "variance_epsilon", 9.0), ONE_LAYER),
    "an activation": (setting(f"{LAYER}.mlp", "act_fn", lambda _: nn.Tanh()), ONE_LAYER),
    "a child's forward": (setting(f"{LAYER}.mlp", "forward", lambda _: torch.neg), ONE_LAYER),
    "a hook in a layer": (hook(f"{LAYER}.self_attn.v_proj"), ONE_LAYER),
    "a hook on a layer": (hook(LAYER), BY_LAYER),
    "a hook on the embedding": (hook("model.embed_tokens"), BY_LAYER),
    "a hook on the norm": (hook("model.norm"), BY_LAYER),
    "a hook on the head": (hook("lm_head"), BY_LAYER),
    "an adapter": (with_lora, NONE),
}


def after_a_step(family, device, calls, **options):
    """The patched and the unpatched model, a cache, and what it gave for the next tokens."""
    model, original, _ = sides(family, device, **options)
    cache = prefilled(original)
    logits = step(model, copy.deepcopy(cache), next_ids(model)).logits
    assert calls.take() == WHOLE
    return model, original, cache, logits


def assert_changed(model, original, cache, before):
    after = assert_steps_alike(model, original, cache, next_ids(model))
    assert error(after, before) > 0.08 * before.float().norm()


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_the_model_counts(name, make, calls):
    """The reference is eager attention, as PyTorch's fused kernels need a positive scale."""
    model, original, cache, before = after_a_step("llama", make.device, calls, attention="eager")
    change, expected = CHANGES[name]
    change(model), change(original)
    assert_changed(model, original, cache, before)
    assert calls.take() == expected


def test_a_change_to_the_experts_counts(make, calls):
    model, original, cache, before = after_a_step("gpt_oss", make.device, calls)
    for x in model, original:
        setting(f"{LAYER}.mlp.experts", "limit", 0.01)(x)
    assert_changed(model, original, cache, before)
    assert calls.take() == WHOLE


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_new_dtype_counts(dtype, make, calls):
    model, original, _, _ = after_a_step("llama", make.device, calls)
    cache = prefilled(original.to(dtype))
    assert assert_steps_alike(model.to(dtype), original, cache, next_ids(model)).dtype == dtype
    assert calls.take() == (WHOLE if dtype == torch.float16 else NONE)


def test_a_change_to_a_class_counts(make, calls, monkeypatch):
    model, original, cache, before = after_a_step("llama", make.device, calls)
    monkeypatch.setattr(type(original.model.layers[0].mlp.act_fn), "forward", lambda _, x: -x)
    assert_changed(model, original, cache, before)
    assert calls.take() == NONE


@pytest.mark.parametrize("name", ["sdpa", "mine"])
def test_another_attention_function_is_called(name, make, calls, monkeypatch):
    model, original, cache, before = after_a_step("llama", make.device, calls)
    registry = transformers.AttentionInterface._global_mapping
    usual = registry["sdpa"]
    monkeypatch.setitem(registry, name, lambda *x, **y: (-usual(*x, **y)[0], None))
    for x in model, original:
        x.config._attn_implementation = name
    assert_changed(model, original, cache, before)
    assert calls.take() == NONE


def test_a_hook_on_every_module_counts(make, calls):
    model, _, cache, _ = after_a_step("llama", make.device, calls)
    seen = set()
    with nn.modules.module.register_module_forward_hook(lambda x, *_: seen.add(x)):
        step(model, cache, next_ids(model))
    assert model.model.layers[0].self_attn.q_proj in seen and calls.take() == NONE


def test_frequencies_that_grow_keep_the_models_preamble(make, calls):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model, original, _ = sides(
        "llama", make.device, rope_parameters=rope, max_position_embeddings=4
    )
    assert_steps_alike(model, original, prefilled(original), next_ids(model))
    assert calls.take() == BY_LAYER


def test_a_base_model_that_does_more_keeps_its_preamble(make, calls, monkeypatch):
    model, original, cache, before = after_a_step("llama", make.device, calls)
    forward = type(model.model).forward

    def shifted(self, position_ids, **inputs):
        return forward(self, position_ids=inputs["input_ids"], **inputs)

    monkeypatch.setattr(type(model.model), "forward", shifted)
    assert_changed(model, original, cache, before)
    assert calls.take() == BY_LAYER


def test_latent_attention_and_large_batches_are_not_taken(make, calls):
    heads = {"head_dim": 16, "num_key_value_heads": 2}
    for family, batch, options in ("deepseek_v3", 2, heads), ("llama", 65, {}):
        model, original, _ = sides(family, make.device, **options)
        assert_steps_alike(
            model, original, prefilled(original, batch=batch), next_ids(model, batch)
        )
    assert calls.take() == NONE


def test_autocast_and_a_default_device_change_nothing(make, calls):
    model, _, cache, before = after_a_step("qwen3_moe", make.device, calls)
    for context in torch.device(make.device), torch.autocast(make.device, torch.bfloat16):
        ids = next_ids(model)
        with context:
            assert step(model, copy.deepcopy(cache), ids).logits.equal(before)
    assert calls.take(2) == WHOLE


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_a_default_dtype_changes_nothing(dtype, make, calls):
    model, _, cache, before = after_a_step("gpt_oss", make.device, calls)
    mask = torch.ones(2, PROMPT + 1, dtype=torch.int64, device=make.device)
    torch.set_default_dtype(dtype)
    try:
        found = step(copy.deepcopy(model), cache, next_ids(model), attention_mask=mask).logits
    finally:
        torch.set_default_dtype(torch.float32)
    assert found.equal(before) and calls.take() == WHOLE


def test_a_kept_activation_or_another_experts_implementation_is_no_change(monkeypatch):
    model = patched("qwen3_moe")
    layer, cache = model.model.layers[0], prefilled(model)
    layer.register_forward_hook(lambda module, args, out: setattr(module, "kept", (out, None)))
    for _ in range(2):
        step(model, cache, next_ids(model))
    for home in reading, model_reading:
        monkeypatch.setattr(home, "read", None)
    model.set_experts_implementation("batched_mm")
    kept = weakref.ref(layer.kept[0])
    step(model, cache, next_ids(model))
    assert kept() is None
    del layer.kept
    layer.note = "in its place"
    with pytest.raises(TypeError, match="not callable"):
        step(model, cache, next_ids(model))


def test_an_unchanged_model_is_read_once(monkeypatch):
    model = patched()
    model.generate(next_ids(model), max_new_tokens=2)
    for home in reading, model_reading:
        monkeypatch.setattr(home, "read", None)
    model.generate(next_ids(model), max_new_tokens=3)


def test_a_step_keeps_nothing_alive_and_leaves_nothing_behind():
    model = patched()
    step(model, prefilled(model), next_ids(model))
    torch.save(model, file := io.BytesIO())
    assert b"generation.memo" not in file.getvalue()
    mlp = model.model.layers[0].mlp
    replaced = [weakref.ref(x.weight) for x in (mlp.up_proj, mlp.down_proj)]
    last = weakref.ref(model.model.layers[1].mlp.up_proj.weight)
    gc.disable()
    try:
        mlp.up_proj.weight, mlp.down_proj = negated(mlp.up_proj.weight), nn.Identity()
        assert [x() for x in replaced] == [None, None]
        unpatch(other := copy.deepcopy(model))
        assert not any("quack" in name for x in other.modules() for name in vars(x))
        del model
        assert last() is None
    finally:
        gc.enable()
