"""Fused layers and LoRA over 4-bit weights, beside the same values in 16 bits and in fp32."""

import copy
import pickle

import pytest
import torch
from support import decoders, packs, sparse_models
from support.data_parallel import shard_packed
from support.decoders import (
    assert_gradients_as_accurate,
    assert_identical,
    count_passes,
    directions,
    step,
    tokens,
)
from support.packed import bits
from support.packs import if_fused
from support.patching import DEVICES, assert_as_accurate, mesh, traces_transformers  # noqa: F401

from quack_aot import PackedWeight, batch_invariant, load_pretrained, quantize, trace_kernel
from quack_aot.nn.packed_modules import hold, packed_names, packed_weight
from quack_aot.ops.gemm import nibble_steps
from quack_aot.patching.decoder import parts
from quack_aot.testing.dequantized import dequantized

peft = pytest.importorskip("peft")

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def adapted(model, **options):
    torch.manual_seed(1)
    options = {"r": 8, "target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(**options))


def sides(
    family="llama",
    device="cpu",
    format="int4",
    lora=None,
    dtype=torch.bfloat16,
    permuted=False,
    **options,
):
    """Of one layer: (quantised, its values in 16 bits, and in fp32)."""
    build = sparse_models.build if family in sparse_models.FAMILIES else decoders.build
    kinds = {"layer_types": ["sliding_attention"]} if family == "gemma2" else {}
    original = build(family, device, dtype, num_hidden_layers=1, **kinds)
    model = copy.deepcopy(original)
    quantize(model, format, group_size=32, **options)
    for module in model.modules() if permuted else ():
        for name in packed_names(module):
            weight = packed_weight(module, name)
            order = (
                torch.rand(*weight.shape[:-2], weight.shape[-1]).argsort().to(device, torch.int32)
            )
            hold(module, name, PackedWeight(weight.data, weight.scale, order))
    others = [dequantized(model, copy.deepcopy(original).to(x)) for x in (dtype, torch.float32)]
    return [x if lora is None else adapted(x, **lora) for x in (model, *others)]


def compare(models, x, autocast=False):
    steps = [step(y, x, autocast and y is not models[2]) for y in models]
    assert_gradients_as_accurate(
        steps[0], *[{name: y[name] for name in steps[0]} for y in steps[1:]]
    )
    logits = [y(x).logits for y in models]
    assert_as_accurate(*logits)
    with torch.no_grad():
        assert_identical(models[0](x).logits, logits[0])


@pytest.fixture(params=["kernel", "unpacking"])
def way(request, monkeypatch):
    """A layer's own choice depends on its sizes and on the device."""
    monkeypatch.setattr(nibble_steps, "unpacks", lambda *_: request.param == "unpacking")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"zero_points": True, "dtype": torch.float16}),
        ("phi3", {}),
        ("gemma2", {"format": "mxfp4"}),
        ("llama", {"skip": ["*.k_proj", "*.down_proj"]}),
        packs.hopper_case("qwen3_moe", {}),
        packs.hopper_case("gpt_oss", {"format": "mxfp4"}),
    ],
)
def test_fused_layers(family, options, device, monkeypatch):
    models = sides(family, device, **options)
    passes, x = count_passes(monkeypatch), tokens(device, (4, 12))
    step(models[0], x)
    assert directions(passes) == if_fused((2, 2))
    compare(models, x)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("length", [3, 24])
@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_lora_in_fused_layers(family, length, device, way, monkeypatch):
    models, x = sides(family, device, lora={}), tokens(device, (4, length))
    compare(models, x, autocast=True)
    passes = count_passes(monkeypatch)
    expected = step(models[0], x, autocast=True)
    assert directions(passes) == if_fused((2, 2))
    assert len(expected) == {"llama": 14, "phi3": 8}[family]
    for reentrant in False, True:
        models[0].gradient_checkpointing_enable({"use_reentrant": reentrant})
        assert_identical(step(models[0], x, autocast=True), expected)


@pytest.mark.parametrize("family", ["llama", packs.hopper_case("qwen3_moe")])
def test_permuted_groups_are_fused_for_many_tokens(family, make, monkeypatch):
    monkeypatch.setattr(parts, "LEAST_PERMUTED_TOKENS", 8)
    models = sides(family, make.device, lora={"target_modules": ATTENTION[:2]}, permuted=True)
    passes, x = count_passes(monkeypatch), tokens(make.device, (1, 8))
    ours, *others = (step(y, x) for y in models)
    assert directions(passes) == if_fused((2, 2))
    assert_gradients_as_accurate(ours, *others)
    for few in x[:, :7], x.T:
        assert_as_accurate(*[y(few).logits for y in models])
    with batch_invariant():
        models[0](x)
    assert not passes


@packs.on_hopper
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("targets", [[], ["experts.gate_up_proj", "experts.down_proj"]])
@pytest.mark.parametrize(("family", "format"), [("qwen3_moe", "int4"), ("gpt_oss", "mxfp4")])
def test_lora_over_experts_and_on_them(family, format, targets, device):
    lora = {"target_modules": ATTENTION[:3], "target_parameters": targets, "lora_alpha": 0.1}
    models, x = sides(family, device, format, lora), tokens(device, (4, 12))
    for model in models[1:]:  # PEFT rounds a parameter's adapters to its dtype
        trained = {name: y for name, y in models[0].named_parameters() if y.requires_grad}
        assert not model.load_state_dict(trained, strict=False).unexpected_keys
    before = bits(models[0].state_dict())
    compare(models, x)
    expected = step(models[0], x)
    assert len(expected) == 2 * (3 + len(targets))
    models[0].gradient_checkpointing_enable({"use_reentrant": False})
    assert_identical(step(copy.deepcopy(models[0]), x), expected)
    assert_identical(bits(models[0].state_dict()), before)


@packs.on_hopper
@pytest.mark.parametrize("device", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("family", "length", "counts"),
    [("llama", 2, [3, 1, 4]), ("llama", 20, [0, 4, 4]), ("qwen3_moe", 20, [0, 4, 3])],
)
def test_only_the_backward_pass_unpacks(family, length, counts, device, request):
    lora = {"target_modules": ["k_proj", "o_proj", *["up_proj"] * (family == "llama")]}
    place = "cpu" if device == "emulated" else device
    (model, *others), x = sides(family, place, lora=lora), tokens(place, (1, length))
    expected = [step(y, x) for y in others]
    if device == "emulated":
        request.getfixturevalue("emulated")
    with trace_kernel("step") as launches, torch.autograd.set_multithreading_enabled(False):
        assert_gradients_as_accurate(step(model, x), *expected)
    kinds = [y.kernel.partition("_")[0] for y in launches]
    assert [kinds.count(y) for y in ("linear", "w4", "unpack")] == counts


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", packs.hopper_case("qwen3_moe")])
def test_inside_batch_invariant_the_other_sequences_change_no_bit(family):
    model = sides(family, "cuda", lora={"target_modules": ATTENTION})[0]
    x = tokens("cuda", (512, 1))  # over one token, attention gives its value
    with torch.no_grad(), batch_invariant():
        assert_identical(model(x[:1]).logits, model(x).logits[:1])


@traces_transformers
@pytest.mark.parametrize(("family", "permuted"), [("llama", False), ("qwen3_moe", True)])
def test_a_compiled_layer_keeps_the_bits(family, permuted, monkeypatch):
    monkeypatch.setattr(parts, "LEAST_PERMUTED_TOKENS", 8)
    model = sides(family, lora={"target_modules": ATTENTION}, permuted=permuted)[0]
    expected = step(model, autocast=True)
    model.get_base_model().model.layers[0].compile(backend="aot_eager", fullgraph=True)
    assert_identical(step(model, autocast=True), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_copies_and_casts_keep_the_bits(device):
    model, x = sides("llama", device, lora={}, zero_points=True)[0], tokens(device)
    expected = step(model, x)
    blank = sides("llama", device, lora={}, zero_points=True)[0]
    for module in blank.modules():
        for name in packed_names(module):
            getattr(module, name).zero_()
    blank.load_state_dict(model.state_dict())
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)), blank:
        assert_identical(step(other.cpu().to(device), x), expected)
    held = {name: y for name, y in model.state_dict().items() if "base_layer.weight" in name}
    before, after = bits(held), model.half().double().state_dict()
    assert_identical(bits({name: after[name] for name in held}), before)


def test_pefts_preparation_for_training_changes_no_value(monkeypatch):
    """It casts every 16-bit parameter to fp32, behind its module's back."""
    model = sides()[0]
    expected = step(adapted(copy.deepcopy(model).float()), autocast=True)
    model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    passes = count_passes(monkeypatch)
    assert_identical(step(adapted(model), autocast=True), expected)
    assert directions(passes) == if_fused((2, 2))


@pytest.mark.parametrize("format", ["int4", "fp8"])
@pytest.mark.parametrize("adapters_first", [False, True])
def test_merging_is_refused_and_changes_nothing(adapters_first, format):
    model = decoders.build(num_hidden_layers=1)
    model = adapted(model) if adapters_first else model
    quantize(model, format)
    model = pickle.loads(pickle.dumps(model if adapters_first else adapted(model)))
    expected = step(model)
    for merge in model.merge_adapter, lambda: model.merge_and_unload(safe_merge=True):
        with pytest.raises(TypeError, match="an adapter cannot be merged into a packed weight"):
            merge()
    assert_identical(step(model), expected)


@pytest.mark.parametrize(("family", "format"), [("llama", "int4"), ("qwen3_moe", "mxfp4")])
def test_an_adapter_is_saved_loaded_and_taken_off(family, format, tmp_path):
    sides(family, format=format)[0].save_pretrained(tmp_path / "base")
    base, model, blank = (load_pretrained(tmp_path / "base") for _ in range(3))
    adapted(model).save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(blank, tmp_path / "adapter")
    assert_identical(again(tokens()).logits, model(tokens()).logits)
    assert not torch.equal(again(tokens()).logits, base(tokens()).logits)
    again.unload().save_pretrained(tmp_path / "again")
    assert_identical(
        bits(load_pretrained(tmp_path / "again").state_dict()), bits(base.state_dict())
    )


@pytest.mark.parametrize("format", ["int4", "fp8"])
def test_a_module_that_peft_trains_whole_is_never_packed(format):
    options = {"target_modules": ["q_proj"], "modules_to_save": ["k_proj"]}
    model = adapted(decoders.build(num_hidden_layers=1), **options)
    quantize(model, format)
    assert [x.any() for name, x in step(model).items() if "k_proj" in name] == [True, True]
    quantize(model := decoders.build(num_hidden_layers=1), format)
    with pytest.raises(TypeError, match="modules_to_save names a module with packed weights"):
        adapted(model, **options)


def test_an_adapter_on_a_skipped_layer_still_merges():
    model = sides(skip=["*.q_proj"], lora={"target_modules": ["q_proj"]})[0]
    expected = model(tokens()).logits.float()
    assert (model.merge_and_unload()(tokens()).logits - expected).norm() < 0.03 * expected.norm()


@pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="FSDP2 needs a GPU here")
def test_what_sharding_would_spoil_is_refused(mesh):  # noqa: F811
    fsdp = pytest.importorskip("torch.distributed.fsdp")
    parallel = pytest.importorskip("torch.distributed.tensor.parallel")
    model = sides(dtype=torch.float16)[0]
    shard_packed(model, mesh=mesh, mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16))
    with pytest.raises(TypeError, match=r"scales .* were rounded from torch.float16 to"):
        model(tokens())
    model = sides()[0]
    parallel.parallelize_module(model.model.layers[0].mlp.up_proj, mesh, parallel.ColwiseParallel())
    with pytest.raises(TypeError, match="no tensor parallelism"):
        model(tokens())
