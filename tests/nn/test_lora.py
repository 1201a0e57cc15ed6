"""PEFT's LoRA inside fused decoder layers, beside the unpatched model in fp32."""

import copy

import pytest
import torch
from support import packs
from support.decoders import (
    LAYERS,
    WHOLE_STEP,
    assert_gradients_as_accurate,
    assert_identical,
    build,
    directions,
    sides,
    step,
    tokens,
)
from support.patching import DEVICES, assert_as_accurate, traces_transformers

from quack_aot import patch, trace_kernel
from quack_aot.dispatch import joined
from quack_aot.nn.blocks.kernels import Kernels
from quack_aot.patching.decoder.parts import Parts

peft = pytest.importorskip("peft")


def config(**options):
    usual = {"r": 8, "lora_alpha": 4, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.LoraConfig(**usual | options)


def adapted(model, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, config(**options))


def compare(models, autocast=True, sequences=16):
    """On few tokens, a low rank's error is that of one or two of them, and so a matter of luck."""
    model, original, exact = models
    x = tokens(model.device, (sequences, 12))
    assert_gradients_as_accurate(
        step(model, x, autocast), step(original, x, autocast), step(exact, x)
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("autocast", [True, False])
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "phi3", "olmo2"])
def test_patched_after_or_before(family, autocast, device, passes):
    models = sides(adapted(build(family, device)))
    compare(models, autocast)
    assert directions(passes) == WHOLE_STEP
    early = build(family, device)
    patch(early)
    if not packs.IS_HOPPER:  # outside fused layers, adapters that come later stay PyTorch's
        compare([adapted(early), *models[1:]], autocast)
        return
    assert_identical(step(adapted(early), autocast=autocast), step(models[0], autocast=autocast))
    assert directions(passes) == (4 * LAYERS, 4 * LAYERS)


CONFIGS = {
    "rank 1": {"r": 1},
    "odd ranks": {"r": 12, "rank_pattern": {"k_proj": 3, "up_proj": 70}, "use_rslora": True},
    "q and v": {"target_modules": ["q_proj", "v_proj"]},
    "up alone": {"target_modules": ["up_proj"]},
    "down and o": {"target_modules": ["down_proj", "o_proj"]},
    "biases too": {"bias": "all"},
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CONFIGS)
def test_any_rank_and_targets(name, device, passes):
    compare(sides(adapted(build(device=device), **CONFIGS[name])))
    assert directions(passes)[0] == WHOLE_STEP[0]


@pytest.mark.parametrize("name", ["odd ranks", "q and v"])
def test_the_real_plans(name, emulated):
    compare(sides(adapted(build("qwen3", num_hidden_layers=1), **CONFIGS[name])), sequences=2)


@packs.on_hopper
@pytest.mark.parametrize(
    "make", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize("adapters", [False, True])
def test_a_layer_that_is_large_enough_for_joined_gemms(adapters, make, monkeypatch, request):
    monkeypatch.setattr(joined, "MARGIN", 100.0)  # at this size, separate GEMMs might be quicker
    request.addfinalizer(joined.choose_joined.cache_clear)
    sizes = {"head_dim": 64, "num_hidden_layers": 1, "intermediate_size": 136}
    model = build("qwen2", make.device, layer_types=["full_attention"], **sizes)
    with trace_kernel("step") as launches:
        compare(sides(adapted(model) if adapters else model), sequences=11)
    variants = {x.kernel.partition("_bf16")[0] for x in launches if x.kernel.startswith("joined")}
    assert variants == {"joined_gemm", *["joined_gemm_gated", "joined_gemm_dgated"] * adapters}


@pytest.fixture
def fixed_masks(monkeypatch):
    """Dropout keeps the same elements in the fused layer and in PEFT's."""

    def mask(shape, p, device):
        return (torch.rand(shape, generator=torch.Generator().manual_seed(0)) > p).to(device)

    def dropout(self, x):
        return x * mask(x.shape, self.p, x.device) / (1 - self.p) if self.training else x

    monkeypatch.setattr(torch.nn.Dropout, "forward", dropout)
    monkeypatch.setattr(
        torch.Tensor, "bernoulli_", lambda x, p: x.copy_(mask(x.shape, 1 - p, x.device))
    )


@packs.on_hopper
@pytest.mark.parametrize("family", ["qwen3", "olmo2"])
def test_dropout(family, make, fixed_masks, passes):
    original = adapted(build(family, make.device, num_hidden_layers=1), lora_dropout=0.4, r=5)
    original.get_input_embeddings().requires_grad_()
    compare(sides(original), sequences=3)
    assert directions(passes) == (2, 2)


@packs.on_hopper
@pytest.mark.parametrize("device", DEVICES)
def test_dropout_draws_new_masks_which_checkpointing_repeats(device, monkeypatch):
    model, masks, draw = (
        sides(adapted(build(device=device), lora_dropout=0.25))[0],
        [],
        Parts.draw_masks,
    )

    def watched(parts):
        draw(parts)
        masks.extend(x for name, x in parts.tensors.items() if name.endswith("mask"))

    monkeypatch.setattr(Parts, "draw_masks", watched)
    torch.manual_seed(5)
    expected = step(model)
    assert len(masks) == 7 * LAYERS and not torch.equal(masks[0], masks[1])
    assert torch.cat([x.flatten() for x in masks]).float().mean().item() == pytest.approx(
        0.75, abs=0.02
    )
    model.gradient_checkpointing_enable()
    torch.manual_seed(5)
    assert_identical(step(model), expected)
    masks.clear()
    step(model.eval())
    assert not masks


def test_several_adapters_disabling_and_merging(passes):
    original = adapted(build())
    original.add_adapter("second", config(r=4, target_modules=["q_proj", "down_proj"]))
    models, seen = sides(original), []

    def check_logits():
        logits = [x(tokens()).logits for x in models]
        assert_as_accurate(*logits)
        assert directions(passes)[0] == 2 * LAYERS
        seen.append(logits[0].float())

    for active in ["second"], ["default", "second"]:
        for x in models:
            x.base_model.set_adapter(active)
        check_logits()
        compare(models)
        passes.clear()
    with models[0].disable_adapter(), models[1].disable_adapter(), models[2].disable_adapter():
        check_logits()
    for x in models:
        x.merge_adapter()
    check_logits()
    with models[0].disable_adapter():  # which unmerges them, in PEFT's own forward
        assert (models[0](tokens()).logits - seen[2]).norm() < 0.1 * (seen[1] - seen[2]).norm()
    passes.clear()
    models = [x.merge_and_unload() for x in sides(adapted(build()))]
    check_logits()


@pytest.mark.parametrize(("count", "fused"), [(6, True), (9, False)])
def test_more_adapters_than_a_native_call_takes(count, fused, fixed_masks, passes):
    options, names = {"lora_dropout": 0.1, "lora_alpha": 1}, [f"other{i}" for i in range(count - 1)]
    original = adapted(build(num_hidden_layers=1), **options)
    for name in names:
        original.add_adapter(name, config(**options))
    original.base_model.set_adapter(["default", *names])
    compare(sides(original))
    assert bool(passes) == fused


@pytest.mark.parametrize("options", [{"use_dora": True}, {"lora_bias": True}], ids=str)
def test_other_variants_run_as_they_are(options, passes):
    compare(sides(adapted(build(), **options)))
    assert not passes


def test_adapters_chosen_by_row_run_as_they_are():
    models = [x.eval() for x in sides(adapted(build()))]
    assert_as_accurate(*(x(tokens(), adapter_names=["default", "__base__"]).logits for x in models))


def test_a_changed_lora_forward_is_followed(monkeypatch):
    kind = peft.tuners.lora.layer.Linear
    models, forward = sides(adapted(build())), kind.forward
    monkeypatch.setattr(kind, "forward", lambda *x: 0.5 * forward(*x))
    compare(models)


def test_frozen_weights_get_no_gradient_gemm(monkeypatch):
    model, shapes, gemm = sides(adapted(build(), r=8))[0], [], Kernels.gemm

    def watched(*arguments, **options):
        shapes.append(tuple((out := gemm(*arguments, **options)).shape))
        return out

    monkeypatch.setattr(Kernels, "gemm", watched)
    weights = {tuple(x.shape) for x in model.parameters() if not x.requires_grad}
    step(model, tokens(shape=(1, 5)))
    assert shapes and weights.isdisjoint(shapes)
    step(copy.deepcopy(model).requires_grad_(), tokens(shape=(1, 5)))
    assert not weights.isdisjoint(shapes)


@traces_transformers
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_with_no_graph_break(dynamic, device, passes):
    models = sides(adapted(build(device=device), lora_dropout=1e-9))
    torch.compiler.reset()
    for layer in models[0].get_base_model().model.layers:
        layer.compile(fullgraph=True, dynamic=dynamic, backend="aot_eager")
    compare(models)
    assert directions(passes) == WHOLE_STEP
