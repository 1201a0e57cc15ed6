"""Decode steps under `torch.compile`, and in the caller's CUDA graph."""

import copy

import pytest
import torch
from support import packs
from support.decoders import tokens, transformers
from support.generation import (
    BY_LAYER,
    PROMPT,
    Calls,
    assert_as_accurate,
    contents,
    counters,
    feed,
    left_padding,
    new_cache,
    next_ids,
    patched,
    prefilled,
    sides,
    step,
)
from support.patching import DEVICES, traces_transformers

pytestmark = packs.on_hopper


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


@traces_transformers
@pytest.mark.parametrize(
    ("family", "kind"),
    [("gpt_oss", "static"), pytest.param("llama", "dynamic", marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("device", DEVICES)
def test_a_step_compiles_with_no_graph_break(family, kind, device, monkeypatch):
    """The second step finds a sliding layer full."""
    calls, models = Calls(monkeypatch), sides(family, device)
    compiled = torch.compile(models[0], backend="aot_eager", fullgraph=True)
    ids, caches = tokens(device, (2, PROMPT + 2)), [new_cache(x, kind) for x in models]
    mask = left_padding(ids, (0, 0))
    ours = feed(compiled, caches[0], ids, mask, prefill=models[1])
    assert calls.take(2) == (BY_LAYER if kind == "static" else {})
    others = [feed(x, y, ids, mask) for x, y in zip(models[1:], caches[1:], strict=True)]
    assert_as_accurate(ours, *others)
    assert_as_accurate(*map(contents, caches))
    assert counters(caches[0]) == counters(caches[1])


@traces_transformers
@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def test_under_inductor_every_layer_has_the_position_that_the_step_began_with(device):
    """With no `position_ids`, that is the first layer's length, which the step advances."""
    models = sides("llama", device)
    ids, caches = tokens(device, (1, PROMPT + 3)), [new_cache(x, "static") for x in models]
    ours = feed(torch.compile(models[0], fullgraph=True), caches[0], ids, prefill=models[1])
    assert_as_accurate(
        ours, *(feed(x, y, ids) for x, y in zip(models[1:], caches[1:], strict=True))
    )
    assert_as_accurate(*map(contents, caches))
    assert counters(caches[0]) == counters(caches[1])


def test_the_operator_writes_only_keys_and_values():
    """Inductor reads a written input again, after the write, for what was computed from it."""
    arguments = torch.ops.quack_aot.decode_layer.default._schema.arguments
    assert [x.name for x in arguments if x.alias_info] == ["keys", "values"]


@traces_transformers
@pytest.mark.parametrize("device", DEVICES)
def test_generate_compiles_a_static_cache_if_it_is_asked_to(device, monkeypatch):
    calls, (model, *others) = Calls(monkeypatch), sides("qwen3", device)
    options = {} if device == "cuda" else {"backend": "aot_eager", "mode": None}
    config = transformers.CompileConfig(fullgraph=True, **options)
    config._compile_all_devices = True
    found = model.generate(
        tokens(device, (2, PROMPT)),
        max_new_tokens=6,
        cache_implementation="static",
        compile_config=config,
        return_dict_in_generate=True,
        output_logits=True,
    )
    assert calls.take().keys() == {"layer"} and hasattr(model, "_compiled_call")
    expected = [feed(x, new_cache(x), found.sequences[:, :-1]).float() for x in others]
    assert_as_accurate(torch.stack(found.logits[1:], 1), *expected)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gemma3_text"])
def test_a_captured_step_follows_its_tokens_and_its_cache(family):
    layers = {"layer_types": ["full_attention"] * 2} if family == "gemma3_text" else {}
    model = patched(family, "cuda", **layers)
    cache, ids, graph = prefilled(model, "static"), next_ids(model), torch.cuda.CUDAGraph()
    eager = copy.deepcopy(cache)
    expected = [step(model, eager, next_ids(model, seed=i)).logits for i in range(3)]
    with torch.cuda.graph(graph):
        logits = step(model, cache, ids).logits
    for _ in range(2):
        for layer in cache.layers:
            layer.cumulative_length.fill_(PROMPT)
        for seed, wanted in enumerate(expected):
            ids.copy_(next_ids(model, seed=seed))
            graph.replay()
            assert logits.equal(wanted)
    assert contents(cache).equal(contents(eager)) and counters(cache) == counters(eager)
