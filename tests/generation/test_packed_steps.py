"""The decode step of a model whose weights are in 4 bits."""

import copy

import pytest
import torch
from support import packs
from support.decoders import tokens
from support.generation import (
    BY_LAYER,
    PROMPT,
    SPARSE,
    WHOLE,
    Calls,
    assert_as_accurate,
    build,
    feed,
    new_cache,
    next_ids,
    prefilled,
    step,
)
from support.packs import if_fused
from support.patching import DEVICES, traces_transformers

from quack_aot import PackedWeight, quantize
from quack_aot.nn.packed_modules import hold, packed_names, packed_weight

SIZES = {"hidden_size": 128, "intermediate_size": 160}
MODELS = {
    "llama": ("int4", {}),
    "qwen2": ("int4", {"group_size": 32, "zero_points": True}),
    "phi3": ("mxfp4", {}),
    "gemma3_text": ("int4", {"group_size": -1}),
    "qwen3_moe": ("int4", {"group_size": 64, "zero_points": True}),
    "gpt_oss": ("mxfp4", {}),
}


def sides(family, device, change=lambda model: None, **options):
    """(quantised, unpatched on its values, the same in fp32)"""
    format, own = MODELS[family]
    sizes = SIZES | ({"moe_intermediate_size": 96} if family == "qwen3_moe" else {})
    original = build(family, device, **sizes)
    quantize(model := copy.deepcopy(original), format, **own, **options)
    change(model)
    exact = copy.deepcopy(original).float()
    for path, module in model.named_modules():
        for name in packed_names(module):
            values = packed_weight(module, name).dequantize(torch.float32)
            for other in (x.get_submodule(path) for x in (original, exact)):
                is_transposed = getattr(other, "is_transposed", False)
                getattr(other, name).data.copy_(values.mT if is_transposed else values)
    return model, original, exact


def assert_steps(models, calls, expected, batch=2, runner=None):
    ids = tokens(models[0].device, (batch, PROMPT + 2))
    ours = feed(
        models[0] if runner is None else runner,
        new_cache(models[0], "static"),
        ids,
        prefill=models[1],
    )
    assert calls.take(2) == expected
    assert_as_accurate(ours, *(feed(x, new_cache(x, "static"), ids) for x in models[1:]))


@pytest.mark.parametrize("family", [packs.hopper_case(x) if x in SPARSE else x for x in MODELS])
def test_a_step_is_fused_and_as_accurate_as_one_on_the_values(family, make, calls):
    assert_steps(sides(family, make.device), calls, WHOLE)


@pytest.mark.parametrize("family", ["qwen2", packs.hopper_case("gpt_oss")])
def test_more_sequences_than_the_decode_kernels_take(family, make, calls):
    assert_steps(sides(family, make.device), calls, WHOLE, batch=33)


def test_generate(make, calls):
    model, *others = sides("llama", make.device)
    options = {"min_new_tokens": 3, "max_new_tokens": 3, "return_dict_in_generate": True}
    found = model.generate(tokens(make.device, (2, PROMPT)), output_logits=True, **options)
    assert calls.take(2) == WHOLE
    expected = [feed(x, new_cache(x), found.sequences[:, :-1]).float() for x in others]
    assert_as_accurate(torch.stack(found.logits[1:], 1), *expected)


@packs.on_hopper
@traces_transformers
@pytest.mark.parametrize("device", DEVICES)
def test_a_step_compiles_with_no_graph_break(device, monkeypatch):
    torch._dynamo.reset()
    models = sides("gpt_oss", device)
    compiled = torch.compile(models[0], backend="aot_eager", fullgraph=True)
    assert_steps(models, Calls(monkeypatch), BY_LAYER, runner=compiled)


@pytest.mark.parametrize(
    ("family", "path", "name"),
    [
        ("llama", "mlp.down_proj", "weight"),
        packs.hopper_case("gpt_oss", "mlp.experts", "gate_up_proj"),
    ],
)
def test_a_layer_with_permuted_groups_is_right_and_leaves_the_others_fused(
    family, path, name, make, calls
):
    def permute(model):
        module = model.model.layers[0].get_submodule(path)
        weight = packed_weight(module, name)
        order = torch.rand(*weight.shape[:-2], weight.shape[-1]).argsort().to(make.device).int()
        hold(module, name, PackedWeight(weight.data, weight.scale, order))

    assert_steps(sides(family, make.device, permute), calls, if_fused({"layer": 1}))


def test_a_layer_that_packs_only_some_of_its_weights(make, calls):
    """Those of one GEMM must all be packed, or none."""
    skip = "*.0.self_attn.k_proj", "*.1.mlp.down_proj"
    assert_steps(
        sides("llama", make.device, skip=skip), calls, if_fused({"prologue": 1, "layer": 1})
    )


def test_layers_that_differ_only_in_their_groups(make, calls):
    def pack_the_rest(model):
        quantize(model, "int4", group_size=64)

    assert_steps(sides("llama", make.device, pack_the_rest, skip=("*.1.*",)), calls, WHOLE)


@pytest.mark.parametrize(
    ("family", "kinds"),
    [
        ("llama", ["linear_int4g128"] * 4),
        ("qwen2", ["linear_int4g32"] * 4),
        ("gpt_oss", [*["linear_mxfp4"] * 2, "linear_8", "decode_up_mxfp4", "decode_down_mxfp4"]),
    ],
)
def test_the_kernels_of_a_layer(family, kinds, request, monkeypatch):
    model, original, _ = sides(family, "cpu")
    cache, calls = prefilled(original, "static"), Calls(monkeypatch)
    request.getfixturevalue("stand_in")
    step(model, cache, next_ids(model))
    found = [x for x in calls.kernels if x.startswith(("linear", "decode"))]
    expected = [*kinds * 2, "linear_8"]
    assert all(x.startswith(kind) for x, kind in zip(found, expected, strict=True)), found
