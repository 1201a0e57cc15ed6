"""The ways that people train a patched model, each beside the unpatched model in fp32."""

import copy
import functools

import pytest
import torch
from support import data_parallel, packs
from support.decoders import (
    LAYERS,
    WHOLE_STEP,
    assert_gradients_as_accurate,
    assert_identical,
    build,
    directions,
    gradients,
    sides,
    step,
    tokens,
    transformers,
)
from support.packs import if_fused
from support.patching import DEVICES, assert_as_accurate, count_calls, traces_transformers
from torch.utils.checkpoint import create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from quack_aot import patch, unpatch

accelerate = pytest.importorskip("accelerate")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("logits", [True, False])
def test_the_trainer_with_autocast_accumulation_and_checkpointing(logits, device, tmp_path, passes):
    rows = tokens(shape=(16, 12))
    data = [
        {"input_ids": x, "labels": x.where(torch.arange(12) > i % 7, -100)}
        for i, x in enumerate(rows)
    ]

    def change(model, bf16):
        accelerate.state.AcceleratorState._reset_state(True)
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            gradient_checkpointing=True,
            max_steps=2,
            optim="sgd",
            learning_rate=0.1,
            bf16=bf16,
            use_cpu=device == "cpu",
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        before = copy.deepcopy(model.state_dict())
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        trainer.train()
        assert trainer.evaluate(data[:4])["eval_loss"] > 0
        return {name: x.detach() - before[name] for name, x in model.named_parameters()}

    model, original, exact = sides(build("qwen3", device, torch.float32), logits=logits)
    assert_gradients_as_accurate(change(model, True), change(original, True), change(exact, False))
    assert directions(passes) == if_fused(((4 * 2 + 1) * 2 * LAYERS, 4 * 2 * LAYERS))
    accelerate.state.AcceleratorState._reset_state(True)


@pytest.mark.parametrize("device", DEVICES)
def test_gradient_accumulation(device, passes):
    def accumulated(model):
        for x in tokens(device, (3, 2, 12)):
            model(x, labels=x, num_items_in_batch=66).loss.backward()
        return gradients(model)

    assert_gradients_as_accurate(*map(accumulated, sides(build(device=device))))
    assert directions(passes) == if_fused((6 * LAYERS, 6 * LAYERS))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_changes_no_bit(reentrant, device, passes):
    model, original, exact = sides(build("gemma3_text", device, attention="eager"))
    expected = step(model)
    passes.clear()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_identical(step(model), expected)
    assert directions(passes) == if_fused((4 * LAYERS, 2 * LAYERS))
    assert_gradients_as_accurate(expected, step(original), step(exact))


@packs.on_hopper
@pytest.mark.parametrize(
    ("family", "adapters"), [("qwen3", False), ("qwen3", True), ("olmo2", False), ("olmo2", True)]
)
def test_a_checkpoint_does_not_repeat_a_layers_last_step(family, adapters, make, passes):
    model = build(family, make.device, num_hidden_layers=1)
    if adapters:
        peft = pytest.importorskip("peft")
        peft.get_peft_model(
            model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        )
    patch(model)
    expected = step(model, tokens(make.device, (1, 8)))
    passes.clear()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_identical(step(model, tokens(make.device, (1, 8))), expected)
    assert [x.kind for x in passes] == [
        "forward",
        "start",
        "end",
        "forward",
        "start",
        "backward",
        "backward",
    ]


def test_a_hook_that_goes_before_the_recomputation():
    def with_a_hook_in_the_forward_pass(model):
        model.gradient_checkpointing_enable({"use_reentrant": False})
        losses = [model(tokens(seed=1), labels=tokens()).loss]
        with model.model.layers[0].mlp.register_forward_hook(lambda *_: None):
            losses.append(model(tokens(), labels=tokens()).loss)
        sum(losses).backward()
        return gradients(model)

    assert_gradients_as_accurate(*map(with_a_hook_in_the_forward_pass, sides(build())))


def test_a_mode_that_comes_before_the_recomputation():
    model = sides(build(attention="eager"))[0]
    expected = step(model)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    loss = model(tokens(), labels=tokens()).loss
    with FlopCounterMode(display=False) as counter:
        loss.backward()
    assert_identical(gradients(model), expected)
    assert counter.get_total_flops()


def saving_products():
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    return {"use_reentrant": False, "context_fn": contexts}


def test_a_selective_policy_sees_each_gemm(monkeypatch):
    models, calls = sides(build("qwen3")), count_calls(monkeypatch)
    for model in models:
        model.gradient_checkpointing_enable(saving_products())
    assert_gradients_as_accurate(*map(step, models))
    assert calls["mlp_func"] >= LAYERS


@traces_transformers
@pytest.mark.parametrize(
    ("family", "selective"), [("qwen3", False), ("olmo2", False), ("qwen3", True)]
)
def test_under_the_compiler_a_checkpoint_recomputes_one_layer_at_a_time(family, selective, passes):
    models = sides(build(family))
    options = saving_products() if selective else {"use_reentrant": False}
    models[0].gradient_checkpointing_enable(options)
    torch.compiler.reset()
    models[0].compile(fullgraph=True, backend="aot_eager")
    assert_gradients_as_accurate(*map(step, models))
    kinds = [x.kind for x in passes if x.kind != "end"]
    repeated = [] if selective else ["forward", "start"]
    assert kinds == LAYERS * ["forward", "start"] + LAYERS * [*repeated, "backward", "backward"]


def dispatched(model, device, folder=None):
    """With a folder, the last layer's weights lie there, and are loaded for each call."""
    place = 0 if device == "cuda" else device
    places = dict.fromkeys(
        ("model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"), place
    )
    places |= {"model.layers.0": place, "model.layers.1": "disk" if folder else place}
    return accelerate.dispatch_model(model, places, place, offload_dir=folder, force_hooks=True)


@packs.on_hopper
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_device_map(when, device, passes):
    model, original, exact = sides(build("qwen3", device), logits=False)
    if when == "after":
        unpatch(model)
    dispatched(model, device)
    if when == "after":
        assert not patch(model, logits=False).skipped.keys() - {
            f"model.layers.{i}.mlp" for i in range(LAYERS)
        }
    assert "forward" in vars(model.model.layers[0].mlp.up_proj)
    assert_gradients_as_accurate(*map(step, (model, original, exact)))
    assert directions(passes) == WHOLE_STEP
    assert not torch.is_tensor(model(tokens(device), labels=tokens(device)).logits)
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    passes.clear()
    step(model)
    assert directions(passes) == WHOLE_STEP
    unpatch(model)
    assert_identical(model(tokens(device)).logits, original(tokens(device)).logits)


@packs.on_hopper
@pytest.mark.parametrize("device", DEVICES)
def test_offloaded_weights(device, tmp_path, passes, monkeypatch):
    model, original, exact = sides(build("qwen3", device))
    unpatch(model)
    patch(dispatched(model, device, tmp_path))
    calls = count_calls(monkeypatch)
    with torch.no_grad():
        assert_as_accurate(*(x(tokens(device)).logits for x in (model, original, exact)))
    assert directions(passes) == (2, 0) and calls["linear_func"] == 7 + 1


@pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="FSDP2 needs a GPU here")
@pytest.mark.parametrize("sparse", [False, True])
def test_ddp_and_fsdp2_on_two_ranks_patched_before_or_after(sparse, tmp_path):
    torch.multiprocessing.spawn(data_parallel.on_a_rank, (tmp_path / "store", sparse), 2)
