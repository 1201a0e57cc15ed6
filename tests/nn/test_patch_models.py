"""Real `transformers` models, patched. The unpatched model's own rounding error sets each bound."""

import copy
import pickle
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from support import packs
from support.decoders import count_passes
from support.patching import DEVICES, assert_as_accurate, count_calls, traces_transformers
from support.pretrained import load_pretrained

from quack_aot import patch, quantize
from quack_aot.patching.decoder.layer import DecoderLayer

transformers = pytest.importorskip("transformers")

EXAMPLES = Path(__file__).parents[2] / "examples"
VOCABULARY = 67
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.08,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
GATED = {"intermediate_size": 96, "num_key_value_heads": 1, "head_dim": 32}
EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 2,  # all of them: rounding must not decide which ones run
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 96,
    "experts_implementation": "eager",
}
BERT = {"intermediate_size": 96, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
FAMILIES = {
    # (options, the MLPs' activation, calls of linear_func, the ends of the skipped names)
    "llama": (GATED | {"mlp_bias": True, "tie_word_embeddings": True}, "swiglu", 9, set()),
    "mistral": (GATED, "swiglu", 9, set()),
    "qwen2": (GATED, "swiglu", 9, set()),
    "qwen3": (GATED, "swiglu", 9, set()),
    "gemma2": (GATED, "geglu", 9, set()),
    "phi3": (GATED, "swiglu", 5, set()),
    "qwen2_moe": (GATED | EXPERTS, "swiglu", 11, set()),
    "gpt2": (
        {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
        "gelu_tanh_approx",
        5,
        set(),
    ),
    "bert": (BERT | {"is_decoder": True}, "gelu", 10, set()),
}


@pytest.fixture
def by_parts(monkeypatch):
    """Decoder layers run their swapped parts, as they do whenever they cannot be fused."""
    monkeypatch.setattr(DecoderLayer, "run", lambda *_: None)


def build(family, device="cpu"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family][0])
    return transformers.AutoModelForCausalLM.from_config(config).to(device, torch.bfloat16).eval()


def sides(original):
    """(patched, unpatched, unpatched in fp32)"""
    model, exact = copy.deepcopy(original), copy.deepcopy(original).float()
    patch(model)
    return model, original, exact


def counting(device, seed=0):
    starts = torch.randint(VOCABULARY, (8, 1), generator=torch.Generator().manual_seed(seed))
    return ((starts + torch.arange(16)) % (VOCABULARY - 1) + 1).to(device)


def generate(model, prompt, tokens):
    mask = torch.ones_like(prompt)
    return model.generate(prompt, attention_mask=mask, max_new_tokens=tokens, do_sample=False)


@pytest.mark.parametrize("family", FAMILIES)
def test_what_is_swapped(family, by_parts, monkeypatch):
    _, activation, linears, skipped = FAMILIES[family]
    model, calls = build(family), count_calls(monkeypatch)
    report = patch(model)
    mlps = [text for text in report.swapped.values() if "MLP" in text]
    assert mlps == ([f"{activation} MLP"] * 2 if activation else [])
    assert {name.split(".")[-1] for name in report.skipped} == skipped
    norms = [x for x in model.modules() if type(x).__name__.endswith("Norm")]
    model(counting("cpu"))
    assert (calls["linear_func"], calls["mlp_func"]) == (linears, len(mlps))
    assert calls["norm"] == len(norms) >= 5


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_same_logits_gradients_loss_curve_and_text(family, device):
    models, tokens = sides(build(family, device)), counting(device)
    with torch.no_grad():
        assert_as_accurate(*(model(tokens).logits for model in models))
    gradients, curves = zip(*(train(model, device) for model in models), strict=True)
    assert_as_accurate(*gradients)
    assert_as_accurate(*curves)
    assert curves[0][-1].mean() < curves[0][0].mean() / 2

    # Until a model has learnt to count, its best tokens are so close that rounding picks one.
    model, original, _ = models
    train(model, device, 14)
    original.load_state_dict(model.state_dict())
    for side in model, original:
        assert torch.equal(generate(side, tokens[:2, :4], 6), tokens[:2, :10])


def train(model, device, steps=12):
    """The first step's gradients, and each step's loss on each token."""
    optimizer, curve = torch.optim.AdamW(model.train().parameters(), lr=5e-3), []
    for step in range(steps):
        tokens = counting(device, step)
        logits = model(tokens).logits[:, :-1].float()
        losses = torch.nn.functional.cross_entropy(logits.mT, tokens[:, 1:], reduction="none")
        losses.mean().backward()
        if step == 0:
            first = torch.cat([p.grad.flatten() for p in model.parameters()])
        optimizer.step()
        optimizer.zero_grad()
        curve.append(losses.detach())
    model.eval()
    return first, torch.stack(curve)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_a_patched_model_is_saved_and_pickled(family, tmp_path, monkeypatch):
    (model, original, _), tokens = sides(build(family)), counting("cpu")
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(loaded) is type(original)
    torch.testing.assert_close(loaded.state_dict(), original.state_dict(), rtol=0, atol=0)

    calls = count_calls(monkeypatch)
    twin = pickle.loads(pickle.dumps(model))
    expected, once = model(tokens).logits, calls.copy()
    assert torch.equal(twin(tokens).logits, expected) and calls == once + once
    assert twin.lm_head.weight is twin.get_input_embeddings().weight


@traces_transformers
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["gemma2", "gpt2"])
def test_a_patched_model_compiles_whole(family, device, by_parts):
    models, tokens, targets = sides(build(family, device)), counting(device), []

    def backend(graph, _):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(models[0], fullgraph=True, backend=backend)
    with torch.no_grad():
        assert_as_accurate(*(m(tokens, use_cache=False).logits for m in (compiled, *models[1:])))
    assert sum(x.startswith("quack_aot.linear") for x in targets) == FAMILIES[family][2]
    assert sum(x.startswith("quack_aot.mlp") for x in targets) == 2
    assert sum(x.startswith("quack_aot.norm") for x in targets) == (9 if family == "gemma2" else 5)


def test_gradient_checkpointing_gives_the_same_gradients():
    model = sides(build("llama"))[0]
    twin = copy.deepcopy(model)
    twin.gradient_checkpointing_enable()
    assert torch.equal(train(model, "cpu", 1)[0], train(twin, "cpu", 1)[0])


@pytest.mark.parametrize("device", DEVICES)
def test_a_pretrained_model(device):
    tokenizer, original = load_pretrained()
    models = model, original, _ = sides(original.to(device))
    report = patch(model)
    unfused = 0 if packs.IS_HOPPER else 30 + 1  # the decoder layers and the loss
    assert (len(report.swapped), len(report.skipped)) == (30 * 11 + 3 - unfused, unfused)

    prompt = tokenizer("Monday, Tuesday, Wednesday,", return_tensors="pt").input_ids.to(device)
    ours, theirs = generate(model, prompt, 5), generate(original, prompt, 5)
    assert torch.equal(ours, theirs) and "Thursday, Friday" in tokenizer.decode(ours[0])
    with torch.no_grad():
        assert_as_accurate(*(m(ours).logits for m in models))

    curves = []
    for m in models:
        trained = m.requires_grad_(False).model.layers[-4:].requires_grad_()
        optimizer, curve = torch.optim.Adam(trained.parameters(), lr=1e-3), []
        for _ in range(3):
            logits = m(ours).logits[0, :-1].float()
            curve.append(torch.nn.functional.cross_entropy(logits, ours[0, 1:], reduction="none"))
            curve[-1].mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        curves.append(torch.stack(curve).detach())
    assert_as_accurate(*curves)
    assert curves[0][-1].mean() < curves[0][0].mean()


def run_example(name, device, monkeypatch, *arguments):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("the example would choose the GPU")
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    calls, passes = count_calls(monkeypatch), count_passes(monkeypatch)
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    assert bool(passes) == packs.IS_HOPPER and calls["linear_func"] and calls["norm"]


@pytest.mark.parametrize("device", DEVICES)
def test_the_training_example_learns(device, monkeypatch, capsys):
    run_example("train.py", device, monkeypatch)
    losses = [float(x) for x in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert losses[-1] < losses[0] / 3


def save_tokenizer(folder):
    """Its words are numbers."""
    tokenizers = pytest.importorskip("tokenizers")
    words = {str(i): i for i in range(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


@pytest.mark.parametrize("device", DEVICES)
def test_the_inference_example_continues_its_prompt(device, tmp_path, monkeypatch, capsys):
    save_tokenizer(tmp_path)
    model = build("llama")
    train(model, "cpu", 30)
    model.save_pretrained(tmp_path)
    run_example("infer.py", device, monkeypatch, str(tmp_path), "1 2 3", "--tokens", "3")
    assert capsys.readouterr().out.splitlines()[-1] == "1 2 3 4 5 6"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_packed", [False, True])
def test_the_4bit_example_learns_its_text(is_packed, device, tmp_path, monkeypatch, capsys):
    pytest.importorskip("peft")
    save_tokenizer(tmp_path)
    model, text = build("mistral"), "9 4 31 7 52 18"
    if is_packed:
        quantize(model, "int4", zero_points=True)
    model.save_pretrained(tmp_path)
    options = "--steps", "20", "--save", str(tmp_path / "adapter")
    run_example("finetune_4bit.py", device, monkeypatch, str(tmp_path), text, *options)
    assert capsys.readouterr().out.splitlines()[-1] == text
    assert (tmp_path / "adapter/adapter_model.safetensors").exists()
