"""`generate` and its options, and what else a caller may ask of a step."""

import copy
import functools

import pytest
import torch
from support import packs
from support.decoders import LAYERS, tokens, transformers
from support.generation import (
    BY_LAYER,
    PROMPT,
    WHOLE,
    assert_as_accurate,
    assert_steps_alike,
    contents,
    feed,
    left_padding,
    new_cache,
    next_ids,
    patched,
    prefilled,
    sides,
    step,
)

from quack_aot import batch_invariant
from quack_aot.patching.generation.uncompiled import COMPILES

NEW = 4
RESULTS = {"return_dict_in_generate": True, "output_logits": True}
LENGTH = {"min_new_tokens": NEW, "max_new_tokens": NEW}


@pytest.mark.parametrize(
    "options",
    [{}, {"do_sample": True}, packs.hopper_case({"cache_implementation": "static"})],
    ids=["greedy", "sampling", "static"],
)
def test_generate_scores_its_own_text_as_the_unpatched_model_does(options, make, calls):
    model, *others = sides("qwen2", make.device)
    ids = tokens(make.device, (2, PROMPT))
    mask = left_padding(ids, (0, 2))
    found = model.generate(ids, attention_mask=mask, **LENGTH, **RESULTS, **options)
    assert calls.take(NEW - 1) == WHOLE
    text = found.sequences[:, :-1]
    expected = [feed(x, new_cache(x), text, left_padding(text, (0, 2))).float() for x in others]
    assert_as_accurate(torch.stack(found.logits[1:], 1), *expected)


@pytest.mark.parametrize("case", ["usual", "config", "forward", "states", "batch", "hook", "heads"])
def test_generate_compiles_only_what_whole_steps_do_not_take(case, monkeypatch):
    """The CPU stands for a device on which transformers would compile."""
    model, compiled = patched(head_dim=40 if case == "heads" else 64), []
    monkeypatch.setattr(transformers.LlamaForCausalLM, COMPILES, lambda *_: True)
    monkeypatch.setattr(
        transformers.LlamaForCausalLM, "get_compiled_call", lambda x, _: compiled.append(x) or x
    )
    options = {
        "config": {"compile_config": transformers.CompileConfig()},
        "states": {"output_hidden_states": True, "return_dict_in_generate": True},
    }.get(case, {})
    if case == "forward":
        model.forward = functools.partial(model.forward)
    if case == "hook":
        model.model.norm.register_forward_hook(lambda *_: None)
    ids = tokens(shape=(65 if case == "batch" else 2, PROMPT))
    model.generate(ids, max_new_tokens=2, cache_implementation="static", **options)
    assert bool(compiled) == (case != "usual")


def test_beams_have_the_scores_that_their_texts_have(make, calls):
    model, _, exact = sides("llama", make.device)
    ids, beams = tokens(make.device, (1, PROMPT)), {"num_beams": 3, "num_return_sequences": 3}
    found = model.generate(ids, **beams, **LENGTH, **RESULTS, output_scores=True)
    assert calls.take(NEW - 1) == WHOLE
    text = found.sequences
    scores = step(exact, None, text[:, :-1]).logits.log_softmax(-1).gather(2, text[:, 1:, None])
    expected = scores[:, PROMPT - 1 :].mean((1, 2))
    torch.testing.assert_close(found.sequences_scores, expected, rtol=0, atol=0.02)


def test_a_conversation_goes_on_from_the_callers_cache(make, calls):
    model, *others = sides("llama", make.device)
    cache, text = new_cache(model), tokens(make.device, (1, PROMPT))
    for turn in range(2):
        text = torch.cat((text, tokens(make.device, (1, 2), turn)), 1)
        text = model.generate(text, past_key_values=cache, max_new_tokens=3)
    assert calls.take(4) == WHOLE
    expected = [new_cache(x) for x in others]
    for other, own in zip(others, expected, strict=True):
        step(other, own, text[:, :-1])
    assert_as_accurate(*map(contents, (cache, *expected)))


def test_hidden_states_come_from_fused_layers(make, calls):
    models = sides("qwen3", make.device)
    caches, ids = [prefilled(x) for x in models], next_ids(models[0])
    outputs = [step(*x, ids, output_hidden_states=True) for x in zip(models, caches, strict=True)]
    assert calls.take() == BY_LAYER
    assert len(outputs[0].hidden_states) == LAYERS + 1
    assert_as_accurate(*(torch.stack(x.hidden_states) for x in outputs))
    assert step(models[0], caches[0], ids).hidden_states is None
    assert calls.take() == WHOLE  # though the hooks that collected them are still there


@pytest.mark.parametrize("by_config", [False, True])
@pytest.mark.parametrize(
    ("family", "name"), [("llama", "attentions"), ("qwen3_moe", "router_logits")]
)
def test_what_lies_inside_a_layer_can_be_asked_for(family, name, by_config, make, calls):
    models, option = sides(family, make.device, attention="eager"), {f"output_{name}": True}
    caches, ids = [prefilled(x) for x in models], next_ids(models[0])
    for model in models if by_config else ():
        model.config.update(option)
    outputs = [
        step(*x, ids, **{} if by_config else option) for x in zip(models, caches, strict=True)
    ]
    assert not calls.take()
    assert_as_accurate(*(torch.stack(x[name]) for x in outputs))


def test_the_forwards_own_options_work(make, calls):
    model, original, _ = sides("gemma2", make.device)
    cache, ids = prefilled(original), next_ids(model)
    logits = assert_steps_alike(model, original, copy.deepcopy(cache), ids, logits_to_keep=1)
    assert step(model, copy.deepcopy(cache), ids, return_dict=False)[0].equal(logits)
    twice = torch.zeros(2, dtype=torch.int64, device=make.device)
    assert_steps_alike(model, original, copy.deepcopy(cache), ids, logits_to_keep=twice)
    assert_steps_alike(model, original, copy.deepcopy(cache), ids, cache_position=twice[:1])
    assert calls.take(4) == WHOLE
    embeddings = original.get_input_embeddings()(ids).detach()
    assert_steps_alike(model, original, cache, None, inputs_embeds=embeddings)
    assert calls.take() == BY_LAYER


@packs.on_hopper
@pytest.mark.parametrize("family", ["mistral", "qwen3_moe"])
def test_a_sequence_has_the_same_bits_in_any_batch(family, make, calls):
    """The prompt's keys are the same: the model's own attention makes no such promise."""
    model = patched(family, make.device)
    alone, ids = prefilled(model, "whole", 1), next_ids(model, 1)
    with batch_invariant():
        expected = step(model, copy.deepcopy(alone), ids).logits[0]
        for batch, pads in (3, 0), (3, 3), *[(70, 19)] * (not calls.kernels or ids.is_cuda):
            cache = prefilled(model, "whole", batch, PROMPT + pads)
            for layer, own in zip(cache.layers, alone.layers, strict=True):
                layer.keys[-1:, :, pads:], layer.values[-1:, :, pads:] = own.keys, own.values
            mask = left_padding(ids.expand(batch, PROMPT + pads + 1), [0] * (batch - 1) + [pads])
            inputs = {"attention_mask": mask, "position_ids": mask.sum(1, keepdim=True) - 1}
            all_ids = torch.cat((next_ids(model, batch - 1, 2), ids))
            assert step(model, cache, all_ids, **inputs).logits[-1].equal(expected)


@packs.on_hopper
@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_logits_stay_close_to_fp32_over_256_steps(family, kind):
    sizes = {"hidden_size": 512, "intermediate_size": 1408, "initializer_range": 0.03}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128}
    models = sides(family, "cuda", **sizes, **heads)
    ids = tokens("cuda", (2, 40 + 256))
    ours, theirs = (feed(x, new_cache(x, kind, 300), ids, prompt=40) for x in models[:2])
    exact = step(models[2], None, ids).logits[:, 40:]
    for part in slice(None), slice(-32, None):
        assert_as_accurate(ours[:, part], theirs[:, part], exact[:, part])
