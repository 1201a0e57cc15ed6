"""Patched mixtures of experts of `transformers`, beside each model's own loop in fp32."""

import copy
import pickle

import pytest
import torch
from support import packs
from support.decoders import (
    LAYERS,
    WHOLE_STEP,
    assert_gradients_as_accurate,
    assert_identical,
    directions,
    gradients,
    sides,
    step,
    tokens,
)
from support.packs import if_fused
from support.patching import DEVICES, HOOKS, assert_as_accurate, traces_transformers
from support.sparse_models import FAMILIES, WITH_AUXILIARY_LOSS, build, routers

from quack_aot import patch, trace_kernel, unpatch
from quack_aot.nn import experts
from quack_aot.ops.experts import layer_passes
from quack_aot.patching import cards
from quack_aot.patching.decoder.layer import DecoderLayer

each_family = pytest.mark.parametrize("family", FAMILIES)
each_device = pytest.mark.parametrize("device", DEVICES)
FUSED = if_fused([True] * LAYERS)
"""In every layer the experts ran our kernels, and added the residual."""


def assert_steps_as_accurate(models, x=None, autocast=False):
    """By default with too many tokens for the decode kernels."""
    *rounded, exact = models
    x = tokens(next(exact.parameters()).device, (2, 20)) if x is None else x
    found = [step(model, x, autocast, **WITH_AUXILIARY_LOSS) for model in rounded]
    assert_gradients_as_accurate(*found, step(exact, x, **WITH_AUXILIARY_LOSS))


def routed_in_halves(passes):
    return sum(bool(x.half.logits_dtype) and x.kind == "forward" for x in passes)


@each_family
def test_the_report_names_each_part(family):
    report = patch(build(family))
    assert not report.skipped
    texts = list(report.swapped.values())
    gate = "swiglu_oai" if family == "gpt_oss" else "swiglu"
    scoring = "sigmoid" if family == "deepseek_v3" else "softmax"
    for text in "decoder layer", f"{gate} experts", f"{scoring} router":
        assert texts.count(text) == LAYERS


@each_device
@pytest.mark.parametrize("autocast", [False, True])
@each_family
def test_outputs_and_gradients(family, autocast, device, passes, served):
    models = sides(build(family, device, torch.float32 if autocast else torch.bfloat16))
    assert_steps_as_accurate(models, autocast=autocast)
    assert served == FUSED and routed_in_halves(passes) == if_fused(LAYERS)
    halves = if_fused((LAYERS, LAYERS)) if family == "deepseek_v3" else WHOLE_STEP
    assert directions(passes) == halves

    x, (model, original, exact) = tokens(device), models
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        found = [side(x, **WITH_AUXILIARY_LOSS) for side in (model, original)]
        with torch.no_grad():
            assert_identical(model(x).logits, found[0].logits)
    found.append(exact(x, **WITH_AUXILIARY_LOSS))
    assert_as_accurate(*(y.logits for y in found))
    if getattr(found[1], "router_logits", None):
        assert_as_accurate(*(torch.stack(y.router_logits) for y in found))


@each_device
def test_fp16(device, served):
    assert_steps_as_accurate(sides(build("qwen3_moe", device, torch.float16)))
    assert served == FUSED


@pytest.mark.parametrize(
    ("family", "autocast"), [("qwen3_moe", False), ("gpt_oss", True), ("deepseek_v3", False)]
)
def test_the_real_plans(family, autocast, emulated, served):
    dtype = torch.float32 if autocast else torch.bfloat16
    models = sides(build(family, dtype=dtype, num_hidden_layers=1))
    assert_steps_as_accurate(models, tokens(shape=(1, 8 if autocast else 34)), autocast)
    assert served == [True]


@each_device
@pytest.mark.parametrize("logits", [True, False])
def test_the_auxiliary_loss_is_added_and_trains_the_routers(logits, device):
    x, found = tokens(device), []
    for model in sides(build("mixtral", device), logits=logits):
        out = model(x, labels=x, **WITH_AUXILIARY_LOSS)
        assert (out.loss - model(x, labels=x).loss).item() == pytest.approx(
            0.5 * out.aux_loss.item(), rel=0.01
        )
        weights = [router.weight for router in routers(model)]
        found.append(torch.stack(torch.autograd.grad(out.aux_loss, weights)))
    assert_as_accurate(*found)


@each_family
def test_without_logits(family):
    models = sides(build(family), logits=False)
    assert_steps_as_accurate(models)
    with pytest.raises(RuntimeError, match="logits=False"):
        models[0](tokens(), labels=tokens(), **WITH_AUXILIARY_LOSS).logits.sum()


@pytest.mark.parametrize(
    ("family", "options"),
    [("qwen3_moe", {"mlp_only_layers": [0]}), ("deepseek_v3", {"first_k_dense_replace": 1})],
)
def test_a_dense_layer_among_them(family, options, passes, served):
    assert_steps_as_accurate(sides(build(family, **options)))
    seconds = [x.half for x in passes if not x.half.is_first and x.kind == "forward"]
    assert [x.feeds_experts for x in seconds] == [False, True] and served == [True]


@packs.on_hopper
@each_device
def test_an_fp32_router_is_not_rounded(device, passes, served):
    original = build("deepseek_v3", device)
    for router in routers(original):
        router.float().weight.data *= 1 + 2**-10
    models = sides(original)
    assert_steps_as_accurate(models)
    assert served == FUSED and not routed_in_halves(passes)
    assert patch(models[0]).swapped["model.layers.0"] == "decoder layer"
    x = torch.randn(5, 64, device=device).bfloat16()
    assert_identical(*(routers(model)[0](x)[0] for model in models[:2]))


def test_clipped_attention_keeps_its_own_forward(passes, served):
    assert_steps_as_accurate(sides(build("olmoe", clip_qkv=0.5)))
    assert directions(passes) == (LAYERS, LAYERS) and served == FUSED


def test_mixtrals_noise_is_drawn_as_before(served):
    model, original, _ = sides(build("mixtral", router_jitter_noise=0.3))
    found = []
    for side, seed in (model, 0), (original, 0), (original, 1):
        torch.manual_seed(seed)
        found.append(side(tokens()).logits)
    found[0].sum().backward()
    assert (found[0] - found[1]).norm() < 0.2 * (found[2] - found[1]).norm()
    model.eval()(tokens())
    assert served == [False] * LAYERS + FUSED


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize(
    ("family", "child"),
    [
        ("gpt_oss", "mlp"),
        ("qwen3_moe", "mlp.gate"),
        ("qwen3_moe", "mlp.experts"),
        ("deepseek_v3", "mlp.shared_experts.up_proj"),
    ],
)
def test_a_hook_in_the_block_runs_and_the_rest_stays_fused(family, child, hook, passes, served):
    models, seen = sides(build(family, num_hidden_layers=1)), []
    module = models[0].model.layers[0].get_submodule(child)
    getattr(module, f"register_{hook}")(lambda *_: seen.append(1))
    assert_steps_as_accurate(models)
    assert seen == [1] and passes and len(served) == 1


@pytest.mark.parametrize("trained", ["mlp.gate.", "experts.down", "shared", "embed", "o_proj"])
def test_frozen_parameters(trained):
    original = build("deepseek_v3")
    for name, x in original.named_parameters():
        x.requires_grad_(trained in name)
    assert_steps_as_accurate(sides(original))


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"])
def test_a_second_derivative(family):
    def penalised(model):
        weights = list(model.model.layers[0].parameters())
        loss = model(tokens()).logits.float().square().mean()
        slopes = torch.autograd.grad(loss, weights, create_graph=True)
        sum(x.float().square().sum() for x in slopes).backward()
        return gradients(model)

    model = build(family, attention="eager", num_hidden_layers=1)
    assert_gradients_as_accurate(*map(penalised, sides(model)))


@packs.on_hopper
@each_device
@pytest.mark.parametrize("reentrant", [False, True])
@each_family
def test_checkpointing_changes_no_bit(family, reentrant, device, served):
    """The reentrant kind records the routers' logits without their gradients, patched or not."""
    model, inputs = sides(build(family, device))[0], {} if reentrant else WITH_AUXILIARY_LOSS
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = step(model, **inputs)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        assert_identical(step(model, **inputs), expected)
    assert len(served) >= 2 * LAYERS and all(served)


@pytest.mark.parametrize("child", ["mlp", "mlp.gate"])
def test_a_recomputation_does_as_it_did_though_a_hook_has_gone(child):
    model = sides(build(num_hidden_layers=1))[0]
    hook = model.model.layers[0].get_submodule(child).register_forward_hook(lambda *_: None)
    expected = step(model)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    loss = model(tokens(), labels=tokens(), use_cache=False).loss
    hook.remove()
    loss.backward()
    assert_identical(gradients(model), expected)


@packs.on_hopper
@traces_transformers
@each_device
@each_family
def test_compiled_layers_share_one_graph(family, device):
    torch._dynamo.reset()
    options = {"layer_types": ["full_attention"] * LAYERS} if family == "gpt_oss" else {}
    models, graphs = sides(build(family, device, **options)), []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    for layer in models[0].model.layers:
        layer.compile(backend=backend, fullgraph=True)
    assert_gradients_as_accurate(*map(step, models))
    assert len(graphs) == 1
    for operator in "half_layer", "route", "experts":
        assert f"quack_aot.{operator}" in graphs[0]


@traces_transformers
def test_a_whole_model_compiles_with_its_auxiliary_loss():
    torch._dynamo.reset()
    model, *others = sides(build(num_hidden_layers=1), logits=False)
    model(tokens(), **WITH_AUXILIARY_LOSS)  # transformers adds its hooks outside a graph
    forward = model.forward

    def loss_only(**inputs):
        return forward(**inputs).loss

    compiled = torch.compile(loss_only, backend="aot_eager", fullgraph=True)
    compiled(input_ids=tokens(), labels=tokens(), use_cache=False, **WITH_AUXILIARY_LOSS).backward()
    assert_gradients_as_accurate(
        gradients(model), *(step(x, **WITH_AUXILIARY_LOSS) for x in others)
    )


@each_device
@each_family
def test_generating(family, device, served, no_decode_path):
    model, *others = (x.eval() for x in sides(build(family, device)))
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    out = model.generate(tokens(device, (1, 6)), max_new_tokens=4, **options)
    assert served == 4 * FUSED
    with torch.no_grad():
        expected = [x(out.sequences[:, :-1]).logits[0, 5:].float() for x in others]
    assert_as_accurate(torch.cat(out.logits), *expected)


@packs.on_hopper
@each_device
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_one_token_takes_the_decode_kernels(family, device, request):
    models, x = sides(build(family, device, num_hidden_layers=1)), tokens(device, (1, 1))
    if device == "cpu":
        request.getfixturevalue("emulated")
    with torch.no_grad(), trace_kernel("one token") as launched:
        assert_as_accurate(*(model(x).logits for model in models))
    assert sum(y.kernel.startswith("decode_") for y in launched) == 2


def test_a_twin_that_shares_the_config_is_not_patched(served):
    original = build()
    model = copy.deepcopy(original, {id(original.config): original.config})
    expected = step(original)
    patch(model)
    assert_identical(step(original), expected)
    unpatch(model)
    assert_identical(step(model), expected)
    assert not served


@pytest.mark.parametrize(("skip", "calls"), [("*.experts", 0), ("*.gate", LAYERS)])
def test_skipping(skip, calls, served):
    models = sides(build(), skip=skip)
    assert_steps_as_accurate(models)
    assert len(served) == calls
    assert patch(models[0], skip=skip).skipped[f"model.layers.0.mlp{skip[1:]}"] == "skip= names it"


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_runs_as_its_original(copier, served):
    model = sides(build("deepseek_v3"))[0]
    assert_identical(step(copier(model)), step(model))
    assert served == 2 * FUSED


def test_a_card_without_measured_tables_keeps_pytorchs_experts(monkeypatch, served):
    monkeypatch.setattr(cards, "gpu_of", lambda x: 0)
    monkeypatch.setattr(cards, "is_fusing_card", lambda gpu: False)
    block = build().model.layers[0].mlp
    x = torch.randn(1, 5, 64).bfloat16()
    expected, report = block(x), patch(block)
    assert not report.swapped and report.skipped.keys() == {"experts", "gate"}
    assert_identical(block(x), expected)
    assert not served


def test_experts_with_lora(served):
    peft = pytest.importorskip("peft")
    targets = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    config = peft.LoraConfig(r=4, target_modules=["o_proj"], init_lora_weights=False, **targets)
    original = peft.get_peft_model(build(num_hidden_layers=1), config)
    for name, x in original.named_parameters():
        x.data *= 0.1 if "lora_B" in name else 1
    assert_steps_as_accurate(sides(original))
    assert served == [False]


@pytest.fixture
def late(monkeypatch):
    """Call it, and these small layers are large enough to put a gradient off."""

    def begin():
        monkeypatch.setattr(experts, "MAX_PLANNED_ELEMENTS", 0)
        monkeypatch.setattr(experts, "is_worth_keeping", lambda given: True)

    return begin


@packs.on_hopper
@each_device
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize(("family", "autocast"), [("qwen3_moe", False), ("gpt_oss", True)])
def test_the_second_weights_gradient_waits_for_the_attentions(
    family, autocast, reentrant, device, late, monkeypatch
):
    model, x = build(family, device, torch.float32 if autocast else torch.bfloat16), tokens(device)
    patch(model)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    expected, events = step(model, x, autocast), []
    launch, attend = layer_passes.launch, DecoderLayer.attend

    def attend_and_watch(self, attention, query, *others):
        query = query.view_as(query)  # the attention's first node, and so its last to run
        if query.requires_grad:
            query.grad_fn.register_hook(lambda *_: events.append("attention"))
        return attend(self, attention, query, *others)

    def watched(call, tensors):
        if call.kind == "backward" and call.wanted == ("weight2",):
            events.append("weight2")
        return launch(call, tensors)

    late()
    monkeypatch.setattr(DecoderLayer, "attend", attend_and_watch)
    monkeypatch.setattr(layer_passes, "launch", watched)
    found = step(model, x, autocast)
    assert events == ["attention", "weight2"] * LAYERS
    assert all(torch.equal(found[name], y) for name, y in expected.items())


def test_a_late_gradient_that_nobody_asks_for_is_not_kept(late):
    model, x = build(), tokens()
    patch(model)
    expected = step(model, x)
    late()
    loss = model(input_ids=x, labels=x, use_cache=False).loss
    for name in "model.embed_tokens.weight", "model.layers.1.mlp.experts.down_proj":
        (found,) = torch.autograd.grad(loss, model.get_parameter(name), retain_graph=True)
        assert torch.equal(found, expected[name])
    nodes, left = {loss.grad_fn}, [loss.grad_fn]
    while left:
        new = {node for node, _ in left.pop().next_functions if node is not None} - nodes
        nodes, left = nodes | new, [*left, *new]
    assert [node.handed_over for node in nodes if hasattr(node, "handed_over")] == [{}] * LAYERS
