"""`load_pretrained` and saving in 4 bits, with each format's own tools as witnesses."""

import copy
import hashlib
import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from support import decoders, packs, sparse_models
from support.decoders import assert_identical, tokens
from support.packed import bits, dequantized, safetensors, transformers
from support.patching import DEVICES, error

from quack_aot import load_pretrained, quantize
from quack_aot.patching.packed.reading import Reader

WRITTEN = Path(__file__).parent / "written"
"""By scripts/write_4bit_fixtures.py."""
LAYER = "model.layers.0."
Q, EXPERT = LAYER + "self_attn.q_proj.", LAYER + "mlp.experts.1.up_proj."
SPARSE = "gptqmodel_v2_experts"


def small(family, **options):
    build = sparse_models.build if family in sparse_models.FAMILIES else decoders.build
    return build(family, num_hidden_layers=1, **options).eval()


def stored(folder):
    files = folder.glob("*.safetensors")
    return {key: x for path in files for key, x in safetensors.load(path.read_bytes()).items()}


def scheme_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def in_fp32(model):
    """A plain model with the same values."""
    config = copy.deepcopy(model.config)
    del config.quantization_config
    plain = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    return dequantized(model, plain).to(model.device).eval()


def assert_runs(model, exact):
    ids = tokens(model.device) % model.config.vocab_size
    with torch.no_grad():
        expected = exact(ids).logits
        assert error(model(ids).logits, expected) < 0.03 * expected.norm()


def rewritten(source, folder, change=lambda tensors: None, **fields):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    change(tensors := stored(source))
    tensors = {key: x.contiguous() for key, x in tensors.items()}
    safetensors.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= fields
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "name", ["auto_gptq", "autoawq", "gptqmodel_v1", packs.hopper_case(SPARSE)]
)
def test_what_a_tool_wrote_has_its_values_and_is_saved_as_it_was(name, device, tmp_path):
    model = load_pretrained(WRITTEN / name, device_map=device)
    exact = in_fp32(model)
    assert_runs(model, exact)
    exact.save_pretrained(tmp_path / "plain")
    values = stored(tmp_path / "plain")
    for layer, expected in json.loads((WRITTEN / name / "values.json").read_text()).items():
        raw = (values[f"{layer}.weight"].half() + 0).numpy().tobytes()
        assert hashlib.sha256(raw).hexdigest()[:16] == expected, layer
    model.save_pretrained(tmp_path / "ours", max_shard_size="10KB")
    assert_identical(stored(tmp_path / "ours"), stored(WRITTEN / name))
    assert scheme_of(tmp_path / "ours") == scheme_of(WRITTEN / name)
    again = load_pretrained(tmp_path / "ours", dtype=torch.bfloat16).state_dict()
    assert_identical(bits(again), bits(model.bfloat16().state_dict()))


@pytest.mark.parametrize(
    "weights",
    [
        {"group_size": 32},
        {"strategy": "channel", "symmetric": False},
        {"group_size": 32, "type": "float", "scale_dtype": torch.uint8},
    ],
)
def test_what_compressed_tensors_writes(weights, tmp_path):
    tool = pytest.importorskip("compressed_tensors.quantization")
    compressors = pytest.importorskip("compressed_tensors.compressors")
    arguments, theirs = tool.QuantizationArgs(num_bits=4, **weights), small("llama")
    groups = {"group_0": tool.QuantizationScheme(targets=["Linear"], weights=arguments)}
    config = tool.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    tool.apply_quantization_config(theirs, config)
    for x in theirs.model.modules():
        if isinstance(x, torch.nn.Linear):
            low, high = x.weight.detach().unflatten(1, (x.weight_scale.shape[1], -1)).aminmax(dim=2)
            scale, zero = tool.utils.calculate_qparams(low, high, arguments)
            x.weight_scale.data.copy_(scale)
            getattr(x, "weight_zero_point", zero).data.copy_(zero)
    compressor = compressors.ModelCompressor.from_pretrained_model(theirs)
    compressor.compress_model(theirs)
    theirs.save_pretrained(tmp_path / "theirs")
    compressor.update_config(tmp_path / "theirs")
    compressor.decompress_model(theirs)
    model = load_pretrained(tmp_path / "theirs")
    for name, x in in_fp32(model).state_dict().items():
        assert torch.equal(x.bfloat16(), theirs.state_dict()[name]), name
    model.save_pretrained(tmp_path / "ours")
    assert_identical(stored(tmp_path / "ours"), stored(tmp_path / "theirs"))


@pytest.mark.parametrize(
    ("family", "steps"),
    [
        ("mixtral", [{"format": "int4", "group_size": 32}]),
        ("llama", [{"format": "mxfp4"}]),
        (
            "llama",
            [
                {"format": "int4", "group_size": 32, "zero_points": True, "skip": "*mlp*"},
                {"format": "int4", "group_size": -1, "skip": "*down_proj"},
            ],
        ),
    ],
)
def test_compressed_tensors_reads_what_we_write(family, steps, tmp_path):
    pytest.importorskip("compressed_tensors")
    model = small(family)
    for options in steps:
        quantize(model, **options)
    model.save_pretrained(tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    theirs(tokens())  # it unpacks on its first call
    for name, x in in_fp32(model).state_dict().items():
        assert torch.equal(x.bfloat16(), theirs.state_dict()[name]), name
    assert_identical(bits(load_pretrained(tmp_path).state_dict()), bits(model.state_dict()))


@packs.on_hopper
@pytest.mark.skipif(
    torch.__version__ < "2.7", reason="transformers' MXFP4 code needs a newer torch"
)
@pytest.mark.parametrize("device", DEVICES)
def test_gpt_oss_in_its_own_format(device, tmp_path):
    model = small("gpt_oss").to(device)
    quantize(model, "mxfp4", skip="*self_attn*")
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert scheme_of(tmp_path)["quant_method"] == "mxfp4"
    assert stored(tmp_path)[LAYER + "mlp.experts.down_proj_blocks"].shape == (8, 64, 3, 16)
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True)}
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options).float()
    ours = load_pretrained(tmp_path, device_map=device)
    assert_identical(bits(ours.state_dict()), bits(model.state_dict()))
    assert_identical(in_fp32(ours).cpu().state_dict(), theirs.cpu().state_dict())
    assert_runs(ours, theirs.to(device))


@pytest.mark.parametrize(
    ("family", "options", "key"),
    [
        ("mixtral", {"group_size": 32}, "block_sparse_moe.experts.7.w3.weight_packed"),
        ("gpt_oss", {"group_size": 32, "zero_points": True}, "mlp.experts.7.up_proj.weight_shape"),
        ("qwen3", {"group_size": 64}, "mlp.down_proj.g_idx"),
        ("qwen3", {"group_size": 64, "zero_points": True}, "mlp.down_proj.qzeros"),
    ],
)
def test_a_quantised_model_loads_back_to_the_same_bits(family, options, key, tmp_path):
    model = small(family)
    quantize(model, "int4", **options)
    pickle.loads(pickle.dumps(model)).save_pretrained(tmp_path)
    assert LAYER + key in stored(tmp_path)
    assert "quack" not in (tmp_path / "config.json").read_text()
    again = load_pretrained(tmp_path)
    assert_identical(bits(again.state_dict()), bits(model.state_dict()))
    assert_runs(again, in_fp32(model))


def test_a_mix_that_no_format_holds_is_not_saved(tmp_path):
    model = small("llama")
    quantize(model, "int4", skip="*mlp*")
    quantize(model, "fp8")
    with pytest.raises(ValueError, match="no public format"):
        model.save_pretrained(tmp_path)


def test_a_quantised_router_is_held_in_16_bits(tmp_path):
    def add_router(tensors):
        del tensors[LAYER + "mlp.router.weight"]
        tensors[LAYER + "mlp.router.weight_packed"] = torch.full((8, 8), 0x77777777).int()
        tensors[LAYER + "mlp.router.weight_scale"] = scale

    model, scale = small("gpt_oss"), torch.rand(8, 2).bfloat16()
    quantize(model, "int4", group_size=32)
    model.save_pretrained(tmp_path / "a")
    model = load_pretrained(rewritten(tmp_path / "a", tmp_path / "b", add_router, ignore=[]))
    assert torch.equal(model.model.layers[0].mlp.router.weight, -scale.repeat_interleave(32, 1))
    assert LAYER + "mlp.router" in model.config.quantization_config["ignore"]


@pytest.mark.parametrize(
    ("name", "place", "weights"),
    [
        ("auto_gptq", "quantize_config.json", "gptq_model-4bit-64g.safetensors"),
        ("auto_gptq", "quantization_config", "gptq_model-4bit-64g.safetensors"),
        ("autoawq", "quant_config.json", "model.safetensors"),
        ("autoawq", "compression_config", "model.safetensors"),
    ],
)
def test_the_other_places_where_tools_put_the_scheme_and_the_weights(
    name, place, weights, tmp_path
):
    config = json.loads((WRITTEN / name / "config.json").read_text())
    scheme = config.pop("quantization_config")
    if place.endswith(".json"):
        del scheme["quant_method"]
        (tmp_path / place).write_text(json.dumps(scheme))
    else:
        config[place] = scheme
    (tmp_path / "config.json").write_text(json.dumps(config))
    shutil.copy(WRITTEN / name / "model.safetensors", tmp_path / weights)
    load_pretrained(tmp_path).save_pretrained(tmp_path / "ours")
    assert_identical(stored(tmp_path / "ours"), stored(WRITTEN / name))
    assert scheme_of(tmp_path / "ours") == scheme_of(WRITTEN / name)
    load_pretrained(tmp_path / "ours")


def test_settings_for_what_is_not_packed_here(tmp_path):
    """The cache's scales are not loaded, so the saved config does not name them."""
    fields = {"dynamic": {"-:lm_head": {"bits": 16}}, "kv_cache_scheme": {"num_bits": 8}}
    model = load_pretrained(rewritten(WRITTEN / "auto_gptq", tmp_path / "a", **fields))
    model.save_pretrained(tmp_path / "b")
    assert scheme_of(tmp_path / "b") == scheme_of(tmp_path / "a") | {"kv_cache_scheme": None}


def without(*keys):
    return lambda tensors: [tensors.pop(x) for x in list(tensors) if x.startswith(keys)]


def changed(key, change):
    return lambda tensors: tensors.update({key: change(tensors[key])})


def embedding_packed(tensors):
    del tensors["model.embed_tokens.weight"]
    for name, size in {"qweight": 16, "scales": 16, "qzeros": 2, "g_idx": 64}.items():
        tensors[f"model.embed_tokens.{name}"] = tensors[Q + name][..., :size].clone()


@pytest.fixture
def nothing_is_loaded(monkeypatch):
    for owner, name in (transformers.PreTrainedModel, "_load_pretrained_model"), (Reader, "fill"):
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: pytest.fail("it began to load"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without(Q + "scales"), f"lacks {Q}scales, which belongs with {Q}qweight in model.safet"),
        (without(Q + "qzeros"), f"lacks {Q}qzeros"),
        (without(Q + "qweight"), f"lacks {Q}qweight"),
        (without(Q + "g_idx"), f"lacks {Q}g_idx"),
        (without(Q), f"lacks {Q}weight"),
        (without(EXPERT), f"lacks {EXPERT}qweight"),
        (without("model.norm"), "lacks model.norm.weight"),
        (changed("model.norm.weight", lambda x: x[1:]), r"norm.weight in .* shape \(63,\)"),
        (changed(Q + "qweight", lambda x: x.repeat(2, 1)), rf"{Q}qweight in .* must be \(8, 64\)"),
        (changed(Q + "qweight", torch.Tensor.char), f"{Q}qweight in .* has dtype torch.int8"),
        (changed(EXPERT + "scales", lambda x: x[:1]), rf"{EXPERT}scales in .* must be \(2, 64\)"),
        (changed(EXPERT + "scales", torch.Tensor.bfloat16), f"{EXPERT}scales in .* differs from"),
        (changed(Q + "scales", torch.Tensor.double), f"{Q}scales in .* has dtype F64"),
        (changed(Q + "g_idx", lambda x: x + 1), f"{Q}g_idx in .* must put 32 inputs in each"),
        (changed(EXPERT + "g_idx", lambda x: 1 - x), "gate and up must share it"),
        (
            lambda x: x.update({"act.scales": torch.ones(4)}),
            "act.scales in .* belongs to no packed",
        ),
        (embedding_packed, "embed_tokens.qweight in .* is in 4 bits, which cannot be run"),
    ],
)
@pytest.mark.usefixtures("nothing_is_loaded")
def test_a_damaged_checkpoint_is_refused_by_its_tensor(change, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_pretrained(rewritten(WRITTEN / SPARSE, tmp_path, change))


def compressed(weights, **others):
    groups = {"g": {"weights": {"num_bits": 4} | weights, **others}}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": groups,
    }


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"bits": 8}, "bits=8"),
        ({"group_size": 256}, "group_size=256"),
        ({"dynamic": {"+:down": {"bits": 3}}}, r"dynamic\.\+:down\.bits=3"),
        ({"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        ({"quant_method": "hqq"}, "quant_method='hqq'"),
        ({"quant_method": "awq", "version": "GEMV"}, "version='GEMV'"),
        ({"quant_method": "mxfp4"}, "has no blocks for any weight"),
        (compressed({"num_bits": 8}), "config_groups.g.weights.num_bits=8"),
        (compressed({}, input_activations={"num_bits": 8}), "input_activations="),
        (compressed({}) | {"format": "nvfp4-pack-quantized"}, "format='nvfp4"),
    ],
)
@pytest.mark.usefixtures("nothing_is_loaded")
def test_other_schemes_are_refused_by_name(fields, message, tmp_path):
    with pytest.raises(ValueError, match=message) as refusal:
        load_pretrained(rewritten(WRITTEN / "auto_gptq", tmp_path, **fields))
    assert str(tmp_path) in str(refusal.value)


@pytest.mark.usefixtures("nothing_is_loaded")
def test_a_cut_file_and_the_disk_are_refused(tmp_path):
    path = rewritten(WRITTEN / "autoawq", tmp_path) / "model.safetensors"
    with pytest.raises(ValueError, match="offloads to the disk"):
        load_pretrained(tmp_path, device_map={"model": "disk", "lm_head": "cpu"})
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model\.safetensors is no whole safetensors file"):
        load_pretrained(tmp_path)
    path.rename(tmp_path / "model.safetensors.index.json").write_text('{"weight_map": ')
    with pytest.raises(ValueError, match=r"the index of the shards of .* is no JSON"):
        load_pretrained(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text("{}")
    with pytest.raises(ValueError, match=r"the index of the shards of .* has no 'weight_map'"):
        load_pretrained(tmp_path)


@packs.on_hopper
@pytest.mark.gpu
@pytest.mark.parametrize(("family", "format"), [("mixtral", "int4"), ("gpt_oss", "mxfp4")])
def test_peak_memory(family, format, tmp_path):
    with torch.device("cuda"):
        sizes = {"hidden_size": 2048, "intermediate_size": 2048, "num_local_experts": 8}
        model = decoders.build(family, "cuda", **sizes)
    quantize(model, format, skip="*self_attn*")
    model.save_pretrained(tmp_path)
    del model
    torch.cuda.reset_peak_memory_stats()
    before, matrix = torch.cuda.memory_allocated(), 2 * 4096 * 2048
    load_pretrained(tmp_path, device_map="cuda")
    size = (tmp_path / "model.safetensors").stat().st_size
    tensor = matrix * (8 if family == "gpt_oss" else 1 / 2)
    assert torch.cuda.max_memory_allocated() - before < 1.1 * size + tensor
