"""Whole decoder layers of `transformers`, patched, beside the unpatched model in fp32."""

import contextlib
import copy
import pickle
import sys

import pytest
import torch
from support.decoders import (
    FAMILIES,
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
from support.patching import DEVICES, HOOKS, assert_as_accurate, traces_transformers
from torch.utils.flop_counter import FlopCounterMode

from quack_aot import patch, unpatch
from quack_aot.nn.blocks.definition import define
from quack_aot.nn.blocks.half_layer import half_layer
from quack_aot.nn.blocks.spec import Half, NormSpec
from quack_aot.runtime import launch

LLAMA = transformers.models.llama.modeling_llama
each_family = pytest.mark.parametrize("family", FAMILIES)
each_structure = pytest.mark.parametrize("family", ["llama", "gemma3_text", "phi3", "olmo2"])


@each_family
def test_the_report_names_each_layer(family):
    report = patch(build(family))
    assert [name for name, x in report.swapped.items() if x == "decoder layer"] == [
        f"model.layers.{i}" for i in range(LAYERS)
    ]
    assert not report.skipped


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("autocast", [False, True])
@each_family
def test_logits_and_gradients(family, autocast, device, passes):
    model, original, exact = sides(
        build(family, device, torch.float32 if autocast else torch.bfloat16)
    )
    assert_gradients_as_accurate(
        step(model, autocast=autocast), step(original, autocast=autocast), step(exact)
    )
    assert directions(passes) == WHOLE_STEP
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        found = [x(tokens(device)).logits for x in (model, original)]
        with torch.no_grad():
            assert_identical(model(tokens(device)).logits, found[0])
    assert_as_accurate(*found, exact(tokens(device)).logits)


@pytest.mark.parametrize("device", DEVICES)
def test_fp16(device, passes):
    assert_gradients_as_accurate(*map(step, sides(build("qwen3", device, torch.float16))))
    assert directions(passes) == WHOLE_STEP


@pytest.mark.parametrize(
    ("family", "autocast"),
    [("llama", False), ("gemma3_text", True), ("phi3", False), ("olmo2", True)],
)
def test_a_half_is_one_native_call_of_the_real_plans(family, autocast, emulated, monkeypatch):
    dtype = torch.float32 if autocast else torch.bfloat16
    options = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    model, original, exact = sides(build(family, dtype=dtype, **options))
    x = tokens(shape=(1, 8))
    assert_gradients_as_accurate(
        step(model, x, autocast), step(original, x, autocast), step(exact, x)
    )

    native, calls = launch.launch, []
    monkeypatch.setattr(launch, "launch", lambda *x: calls.append(x) or native(*x))
    h, rotation = torch.randn(1, 8, 64, dtype=dtype), torch.randn(2, 1, 8, 32, dtype=dtype)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        out = model.model.layers[0](h.requires_grad_(), position_embeddings=tuple(rotation))
    assert len(calls) == 2
    out.sum().backward()
    assert len(calls) == 4


def test_a_half_is_one_node():
    model = sides(build("qwen3"))[0]
    h, rotation = torch.randn(1, 8, 64).bfloat16(), torch.randn(2, 1, 8, 32).bfloat16()
    out = model.model.layers[0](h.requires_grad_(), position_embeddings=tuple(rotation))
    first, second = out.grad_fn.next_functions[0][0], out.grad_fn
    assert first.name() == second.name() == "HalfFunctionBackward"
    assert first.next_functions[0][0].variable is h


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("batch", ["padded", "packed"])
def test_masks_and_positions(batch, attention, device, passes):
    x, inputs = tokens(device), {}
    if batch == "padded":
        mask = torch.arange(12, device=device) >= torch.tensor([[0], [5]], device=device)
        inputs = {"attention_mask": mask.long(), "labels": x.where(mask.roll(1, 1) & mask, -100)}
    else:
        positions = [[*range(5), *range(7)], [*range(9), *range(3)]]
        inputs = {"position_ids": torch.tensor(positions, device=device)}
    models = sides(build("gemma3_text", device, attention=attention))
    assert_gradients_as_accurate(*(step(model, x, **inputs) for model in models))
    assert directions(passes) == WHOLE_STEP


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["qwen3", "mistral"])
def test_decoding_with_a_cache(family, cache, device, passes, no_decode_path):
    def decode(model):
        own = transformers.DynamicCache(config=model.config)
        own = (
            own if cache == "dynamic" else transformers.StaticCache(model.config, max_cache_len=12)
        )
        parts = tokens(device).split([9, 1, 1, 1], 1)
        return torch.cat([model.eval()(x, past_key_values=own).logits for x in parts], 1)

    with torch.no_grad():
        assert_as_accurate(*map(decode, sides(build(family, device))))
    assert directions(passes) == if_fused((4 * 2 * LAYERS, 0))


@each_structure
@pytest.mark.parametrize(
    "trained",
    ["layers.0.self_attn.o_proj", "layers.1.mlp.down", "norm", "k_proj|qkv", "up_proj", "embed"],
)
def test_only_some_parameters_train(family, trained):
    original = build(family, tie_word_embeddings=False)
    for name, x in original.named_parameters():
        x.requires_grad_(any(part in name for part in trained.split("|")))
    assert_gradients_as_accurate(*map(step, sides(original)))


def test_hidden_states_and_attention_weights_are_collected_and_the_layers_stay_fused(passes):
    wanted = {"output_attentions": True, "output_hidden_states": True}
    outputs = [x(tokens(), **wanted) for x in sides(build(attention="eager"))]
    assert directions(passes) == (2 * LAYERS, 0)
    for name in "attentions", "hidden_states":
        assert_as_accurate(*(torch.stack(x[name]) for x in outputs))


@each_structure
def test_a_second_derivative(family):
    def penalty_gradients(model):
        x = tokens()
        first = torch.autograd.grad(model(x, labels=x).loss, model.parameters(), create_graph=True)
        sum(y.float().square().sum() for y in first).backward()
        return gradients(model)

    assert_gradients_as_accurate(*map(penalty_gradients, sides(build(family, attention="eager"))))


def test_a_batch_of_gradients():
    def jacobian(model):
        out = model.model(tokens(), use_cache=False).last_hidden_state[0, -1, :3]
        weight, rows = model.model.layers[0].self_attn.q_proj.weight, torch.eye(3, dtype=out.dtype)
        return torch.autograd.grad(out, weight, rows, is_grads_batched=True)[0]

    assert_as_accurate(*map(jacobian, sides(build(attention="eager"))))


def test_a_layers_result_may_be_changed_in_place():
    models = sides(build())
    for model in models:
        model.model.layers[0].register_forward_hook(lambda _, __, out: out.mul_(0.5))
    assert_gradients_as_accurate(*map(step, models))


@pytest.mark.parametrize("offloaded", [False, True])
def test_an_input_that_is_changed_in_place_is_an_error_that_names_the_layer(offloaded):
    model = sides(build())[0]
    model.model.layers[1].register_forward_hook(lambda _, args, out: out + args[0].zero_())
    with torch.autograd.graph.save_on_cpu() if offloaded else contextlib.nullcontext():
        loss = model(tokens(), labels=tokens()).loss
    with pytest.raises(RuntimeError, match=r"skip=\['model.layers.1'\]"):
        loss.backward()


def test_a_default_device_does_not_unfuse_a_layer(passes):
    model = sides(build())[0]
    expected = step(model)
    with torch.device("cpu"):
        assert_identical(step(model), expected)
    assert directions(passes) == (4 * LAYERS, 4 * LAYERS)


PARTS = [
    "input_layernorm",
    "self_attn",
    "self_attn.k_norm",
    "self_attn.v_proj",
    "mlp",
    "mlp.act_fn",
]


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("part", PARTS)
def test_a_hook_on_a_part_is_called(part, hook, passes):
    model, seen = sides(build("qwen3"))[0], []
    child = model.model.layers[0].get_submodule(part)
    handle = getattr(child, f"register_{hook}")(lambda *_: seen.append(part))
    step(model)
    assert seen == [part] and directions(passes) == (2, 2)
    handle.remove()
    step(model)
    assert directions(passes) == WHOLE_STEP


def change_eps(layer, monkeypatch):
    layer.self_attn.k_norm.variance_epsilon = 3.0


def change_scaling(layer, monkeypatch):
    layer.self_attn.scaling = 0.7


def replace_activation(layer, monkeypatch):
    layer.mlp.act_fn = torch.nn.Tanh()


def replace_a_layer(layer, monkeypatch):
    layer.self_attn.o_proj = torch.nn.Sequential(layer.self_attn.o_proj, torch.nn.ReLU())


def replace_a_forward(layer, monkeypatch):
    layer.mlp.forward = lambda x: x


def replace_the_rotation(layer, monkeypatch):
    home = sys.modules[type(layer.self_attn).__module__]
    monkeypatch.setattr(home, "rotate_half", lambda x: x.flip(-1))


def replace_the_attention_class_forward(layer, monkeypatch):
    monkeypatch.setattr(
        type(layer.self_attn), "forward", lambda _, hidden_states, **x: (hidden_states, None)
    )


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    "change",
    [
        change_eps,
        change_scaling,
        replace_activation,
        replace_a_layer,
        replace_a_forward,
        replace_the_rotation,
        replace_the_attention_class_forward,
    ],
)
def test_a_change_to_the_model_is_followed(change, when, monkeypatch):
    models = model, original, _ = sides(build("qwen3"))
    before = original(tokens()).logits
    if when == "before":
        unpatch(model)
    for side in models:
        change(side.model.layers[0], monkeypatch)
    if when == "before":
        patch(model)
    assert not torch.allclose(original(tokens()).logits, before, atol=0.05)
    assert_as_accurate(*(x(tokens()).logits for x in models))


def scale_the_result(forward):
    return lambda *args, **kwargs: 1.001 * forward(*args, **kwargs)


def stop_a_gradient(forward):
    return lambda self, h, **kwargs: forward(self, h.detach(), **kwargs) + 0 * h


def pass_another_keyword(forward):
    return lambda *args, **kwargs: forward(*args, **kwargs, is_causal=False)


@pytest.mark.parametrize("release", [scale_the_result, stop_a_gradient, pass_another_keyword])
def test_a_layer_that_differs_on_its_twin_gets_only_its_parts_swapped(release, monkeypatch):
    forward = LLAMA.LlamaDecoderLayer.forward
    changed = release(forward)
    changed.__wrapped__ = forward
    monkeypatch.setattr(LLAMA.LlamaDecoderLayer, "forward", changed)
    report = patch(build())
    assert "on a tiny twin, its forward differs" in report.skipped["model.layers.0"]
    assert report.swapped["model.layers.0.mlp"] == "swiglu MLP"


def test_the_check_leaves_no_trace_and_ignores_the_callers_modes():
    model = build(rms_norm_eps=3e-5)  # a config that no other test has had checked
    state, functions = torch.get_rng_state(), set(LLAMA.ALL_ATTENTION_FUNCTIONS)
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        assert not patch(model).skipped
    assert torch.equal(torch.get_rng_state(), state)
    assert set(LLAMA.ALL_ATTENTION_FUNCTIONS) == functions


@pytest.mark.parametrize(
    "building", ["accelerate.init_empty_weights", "transformers.initialization.no_init_weights"]
)
def test_the_twin_is_built_even_while_a_loader_builds_empty_models(building):
    home, _, name = building.rpartition(".")
    model = build(rms_norm_eps=1e-7 * len(building))  # a config that has not been checked
    with getattr(pytest.importorskip(home), name)():
        assert not patch(model).skipped


def test_an_attention_that_is_picky_about_types_and_returns_no_batch(passes, monkeypatch):
    """As flash attention is, over an fp32 cache; and as paged attention does."""

    def attend(module, q, k, v, mask, **options):
        q, k, v = (x.bfloat16() if q.dtype == torch.float32 else x for x in (q, k, v))
        assert q.dtype == k.dtype == v.dtype
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)
        return out.transpose(1, 2).flatten(0, 1), None

    def logits(model):
        cache = transformers.DynamicCache(config=model.config)
        for layer in range(LAYERS):
            cache.update(*torch.ones(2, 2, 2, 3, 32), layer)
        model.config._attn_implementation = "picky"
        with torch.autocast("cpu"):
            return model(tokens(), past_key_values=cache).logits.float()

    monkeypatch.setitem(LLAMA.ALL_ATTENTION_FUNCTIONS._global_mapping, "picky", attend)
    ours, theirs = map(logits, sides(build(dtype=torch.float32))[:2])
    assert (ours - theirs).norm() < 0.02 * theirs.norm()
    assert directions(passes) == (2 * LAYERS, 0)


def test_residual_dropout_is_fused_only_while_it_does_nothing(passes):
    model = sides(build("phi3", resid_pdrop=0.5))[0]
    model(tokens())
    assert directions(passes) == (0, 0)
    model.eval()(tokens())
    assert directions(passes) == (2 * LAYERS, 0)


def test_an_activation_with_no_kernel_is_reported():
    assert "has no gated kernel" in patch(build(hidden_act="tanh")).skipped["model.layers.1"]


def test_skipping_a_part_leaves_its_layer_unfused(passes):
    model = build()
    assert "names a part" in patch(model, skip="*.0.mlp.up_proj").skipped["model.layers.0"]
    step(model)
    assert directions(passes) == (2, 2)


def test_copies_pickles_and_unpatch(passes):
    model, original, _ = sides(build("gemma2"), logits=False)
    expected, stored = step(model), pickle.dumps(model)
    assert b"quack_aot.p" not in stored.replace(b"quack_aot.pickling", b"")
    for twin in copy.deepcopy(model), pickle.loads(stored):
        passes.clear()
        assert_identical(step(twin), expected)
        assert directions(passes) == WHOLE_STEP
    unpatch(model)
    assert [type(x) for x in model.modules()] == [type(x) for x in original.modules()]
    assert_identical(step(model), step(original))


@traces_transformers
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "dynamic", "backend"),
    [("qwen3", False, "inductor"), ("olmo2", True, "aot_eager"), ("gemma2", False, "aot_eager")],
)
def test_compiled_by_layer_with_no_graph_break(family, dynamic, backend, device, passes):
    models = sides(build(family, device))
    torch.compiler.reset()
    for layer in models[0].model.layers:
        layer.compile(fullgraph=True, dynamic=dynamic, backend=backend)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    for shape in [(2, 12), (3, 7)][: 1 + dynamic]:
        assert_gradients_as_accurate(*(step(x, tokens(device, shape)) for x in models))
        assert directions(passes) == WHOLE_STEP
    kinds = len(set(getattr(models[0].config, "layer_types", None) or [None]))
    assert 0 < torch._dynamo.utils.counters["stats"]["unique_graphs"] - graphs <= kinds


@traces_transformers
@pytest.mark.parametrize("logits", [True, False])
def test_compiled_whole_with_no_graph_break(logits, passes):
    model, original, exact = sides(build("gemma2"), logits=logits)
    model(tokens(), output_hidden_states=True)  # which leaves a hook on each attention
    passes.clear()
    torch.compiler.reset()
    model.compile(fullgraph=True, backend="aot_eager")
    assert_gradients_as_accurate(*map(step, (model, original, exact)))
    assert directions(passes) == WHOLE_STEP


def test_a_compiled_halfs_operators_count_its_gemms():
    tensors = {
        "h": (2, 3, 8),
        "attended": (2, 3, 2, 8),
        "o.weight": (8, 16),
        "mlp_norm.weight": (8,),
    }
    tensors |= {"gate_up.weight": (48, 8), "down.weight": (8, 24)}
    tensors = {name: torch.randn(x).bfloat16().requires_grad_() for name, x in tensors.items()}
    half = Half(False, "bfloat16", (NormSpec("mlp_norm", 1e-5, 0.0),), (), activation="swiglu")
    totals = []
    for function in half_layer, define:
        with FlopCounterMode(display=False) as counter:
            function(half, tensors)[0].sum().backward()
        totals.append(counter.get_total_flops())
    assert totals[0] == totals[1] > 0


@traces_transformers
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_has_only_public_ops(strict):
    model, original, exact = sides(build().eval())
    program = torch.export.export(model, (tokens(),), {"use_cache": False}, strict=strict)
    assert "quack_aot.mlp" in str(program.graph) and "half_layer" not in str(program.graph)
    found = [x(tokens(), use_cache=False).logits for x in (program.module(), original, exact)]
    assert_as_accurate(*found)


@pytest.mark.parametrize("device", DEVICES)
def test_200_steps_follow_the_loss_curve(device):
    def curve(model, autocast):
        optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-3), []
        for seed in range(200):
            x = (tokens(device, (4, 1), seed) + torch.arange(8, device=device)) % 66 + 1
            with torch.autocast(device, torch.bfloat16, enabled=autocast):
                losses.append(model(x, labels=x, use_cache=False).loss)
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return torch.stack(losses).detach()

    model, original, exact = sides(build("qwen3", device, torch.float32, num_hidden_layers=1))
    curves = curve(model, True), curve(original, True), curve(exact, False)
    assert_as_accurate(*curves)
    assert curves[0][-1] < curves[0][0] / 10
