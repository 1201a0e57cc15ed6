"""`load_pretrained`, saving, and the FP8 layers of `transformers`."""

import json

import pytest
import torch
from support import packs
from support.decoders import assert_identical, count_passes, directions, step, tokens
from support.packed import (
    E4M3,
    bits,
    build,
    dequantized,
    safetensors,
    transformers,
    write_checkpoint,
)
from support.patching import DEVICES
from torch.utils._python_dispatch import TorchDispatchMode

from quack_aot import load_pretrained, pack_weight, patch, quantize, unpatch

pytestmark = packs.on_hopper
Q, EXPERT = "model.layers.0.self_attn.q_proj.weight", "model.layers.0.mlp.experts.3.up_proj.weight"
SCALE = "_scale_inv"


def small(family):
    return build(family, num_hidden_layers=1)


def their_values(folder):
    """The model as transformers dequantises it."""
    options = {"dtype": torch.float32}
    options["quantization_config"] = transformers.FineGrainedFP8Config(dequantize=True)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).float().state_dict()


def saved(model, folder):
    model.save_pretrained(folder)
    return safetensors.load_file(folder / "model.safetensors")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "shards"), [("llama", 1), ("qwen3_moe", 3), ("mixtral", 1), ("deepseek_v3", 2)]
)
def test_loading_and_saving_again(family, shards, device, tmp_path):
    original = small(family)
    tensors = write_checkpoint(tmp_path / "a", original, shards=shards)
    model = load_pretrained(tmp_path / "a", device_map=device, attn_implementation="eager")
    assert (model.dtype, model.config._attn_implementation) == (torch.bfloat16, "eager")
    assert not any(x.requires_grad for x in model.parameters() if x.dtype == E4M3)
    assert_identical(dequantized(model, original).state_dict(), their_values(tmp_path / "a"))
    again = saved(model, tmp_path / "b")
    assert_identical(bits({x: y.to(tensors[x].dtype) for x, y in again.items()}), bits(tensors))
    assert all(x.dtype == E4M3 for name, x in again.items() if name + SCALE in again)
    assert model(tokens(device)).logits.isfinite().all()


@pytest.mark.parametrize(
    ("family", "was_loaded"), [("llama", False), ("qwen3_moe", False), ("mixtral", True)]
)
def test_a_quantised_model_is_saved_in_the_public_format(family, was_loaded, tmp_path):
    original = model = small(family)
    public = write_checkpoint(tmp_path / "public", original)
    if was_loaded:
        original.save_pretrained(tmp_path / "plain")
    model = type(model).from_pretrained(tmp_path / "plain") if was_loaded else small(family)
    quantize(model.eval(), "fp8")
    tensors = saved(model, tmp_path / "ours")
    assert {x: (y.shape, y.dtype) for x, y in tensors.items()} == {
        x: (y.shape, y.dtype) for x, y in public.items()
    }
    assert "quack_aot" not in (tmp_path / "ours" / "config.json").read_text()
    assert_identical(their_values(tmp_path / "ours"), dequantized(model, original).state_dict())
    assert_identical(
        bits(load_pretrained(tmp_path / "ours").state_dict()), bits(model.state_dict())
    )


def test_ragged_blocks_load_back(tmp_path):
    """As in DeepSeek's attention."""
    model = small("deepseek_v3").eval()
    quantize(model, "fp8")
    assert model.model.layers[0].self_attn.kv_a_proj_with_mqa.weight_scale_inv.shape == (2, 2)
    tensors = saved(model, tmp_path / "a")
    again = saved(load_pretrained(tmp_path / "a"), tmp_path / "b")
    assert_identical(bits({x: y.to(tensors[x].dtype) for x, y in again.items()}), bits(tensors))


@pytest.mark.parametrize("name", ["bfloat16", "float8_e8m0fnu"])
def test_narrow_scales(name, tmp_path):
    if not hasattr(torch, "float8_e8m0fnu"):
        pytest.skip("transformers needs that dtype to write such scales")

    def narrow(tensors):
        tensors.update({x: y.to(getattr(torch, name)) for x, y in tensors.items() if SCALE in x})

    tensors = write_checkpoint(tmp_path, small("qwen3_moe"), narrow, scale_fmt="ue8m0")
    experts = load_pretrained(tmp_path).model.layers[0].mlp.experts
    assert_identical(experts.gate_up_proj_scale_inv[3, 1:], tensors[EXPERT + SCALE].float())


def test_no_weight_is_ever_in_16_bits(tmp_path, monkeypatch):
    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **kwargs or {})
            if isinstance(out, torch.Tensor) and not out.is_meta:
                sizes[out.dtype] = max(sizes.get(out.dtype, 0), out.numel())
            return out

    sizes = {}
    write_checkpoint(tmp_path, small("qwen3_moe"))
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # a mode sees only its own thread
    with Sizes():
        load_pretrained(tmp_path)
    smallest_weight = 128 * 256
    assert sizes.pop(E4M3) > smallest_weight
    assert max(y for x, y in sizes.items() if x.is_floating_point) < smallest_weight


def without(*keys):
    return lambda tensors: [tensors.pop(x) for x in keys]


def changed(key, change):
    return lambda tensors: tensors.update({key: change(tensors[key])})


@pytest.fixture(scope="module")
def sparse():
    return small("qwen3_moe")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without(Q + SCALE), f"lacks {Q}{SCALE}, the scale of {Q} in model.safetensors"),
        (without(EXPERT + SCALE), f"lacks {EXPERT}{SCALE}"),
        (without(Q), f"lacks {Q}, the weight of"),
        (without(Q, Q + SCALE), f"lacks {Q}"),
        (without(EXPERT, EXPERT + SCALE), r"0.mlp.experts.gate_up_proj has shape .* has 15 parts"),
        (changed(EXPERT + SCALE, torch.t), rf"{EXPERT}{SCALE} in .* shape \(2, 1\).* be \(1, 2\)"),
        (changed(Q + SCALE, torch.Tensor.byte), f"{Q}{SCALE} in .* has dtype U8"),
        (changed(Q, torch.Tensor.bfloat16), f"{Q} in .* has dtype BF16"),
        (changed(Q, lambda x: x.to(torch.float8_e5m2)), f"{Q} in .* has dtype F8_E5M2"),
        (changed(Q, lambda x: x[:200]), rf"{Q} in .* has shape \(200, 256\), which does not fit"),
        (changed("model.embed_tokens.weight", lambda x: x.to(E4M3)), "embed_tokens.weight is in"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_its_tensor(change, message, sparse, tmp_path):
    write_checkpoint(tmp_path, sparse, change)
    with pytest.raises(ValueError, match=message):
        load_pretrained(tmp_path)


def test_a_packed_head_must_not_be_tied(tmp_path):
    def add_head(tensors):
        head = pack_weight(tensors["model.embed_tokens.weight"], "fp8")
        tensors.update({"lm_head.weight": head.data, "lm_head.weight" + SCALE: head.scale})

    write_checkpoint(tmp_path, small("llama"), add_head)
    with pytest.raises(ValueError, match=r"lm_head.weight in .* is packed, but the config ties"):
        load_pretrained(tmp_path)
    assert load_pretrained(tmp_path, tie_word_embeddings=False).lm_head.weight.dtype == E4M3


def test_other_schemes_and_cut_files_are_refused_by_name(sparse, tmp_path):
    write_checkpoint(tmp_path, sparse)
    weights, path = tmp_path / "model.safetensors", tmp_path / "config.json"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model\.safetensors is no whole safetensors file"):
        load_pretrained(tmp_path)
    with pytest.raises(TypeError, match="takes no quantization_config"):
        load_pretrained(tmp_path, quantization_config={})
    config = json.loads(path.read_text())
    scheme = config.pop("quantization_config")
    others = {"quant_method": "bitsandbytes", "activation_scheme": "static", "fmt": "e5m2"}
    for field, value in (
        *others.items(),
        ("weight_block_size", [1, 32]),
        ("weight_block_size", None),
    ):
        path.write_text(json.dumps(config | {"quantization_config": scheme | {field: value}}))
        with pytest.raises(ValueError, match=f"quantised with {field}=") as refusal:
            load_pretrained(tmp_path)
        assert repr(value) in str(refusal.value)
    path.write_text(json.dumps(config))
    with pytest.raises(ValueError, match="has no quantization_config"):
        load_pretrained(tmp_path)


@pytest.fixture
def load_theirs(monkeypatch):
    """With no GPU, transformers would dequantise."""
    pytest.importorskip("accelerate")
    quantizer = transformers.quantizers.auto.AUTO_QUANTIZER_MAPPING["fp8"]
    monkeypatch.setattr(quantizer, "validate_environment", lambda *args, **kwargs: None)
    return transformers.AutoModelForCausalLM.from_pretrained


@pytest.mark.parametrize("device", DEVICES)
def test_patch_takes_over_their_fp8_layers(device, sparse, load_theirs, tmp_path, monkeypatch):
    write_checkpoint(tmp_path, sparse)
    model, ours = load_theirs(tmp_path).to(device), load_pretrained(tmp_path).to(device)
    before, report = bits(model.state_dict()), patch(model)
    assert report.swapped[Q.removesuffix(".weight")] == "FP8 linear"
    assert report.swapped["model.layers.0.mlp.experts"] == "FP8 swiglu experts"
    passes = count_passes(monkeypatch)
    found = step(model.to(torch.bfloat16))
    assert directions(passes) == (2, 2)
    assert_identical(found, step(ours.to(torch.bfloat16)))
    unpatch(model)
    assert_identical(bits(model.state_dict()), before)


def test_patch_leaves_their_other_schemes():
    layer = transformers.integrations.finegrained_fp8.FP8Linear
    assert "'static'" in patch(layer(128, 128, (128, 128), "static")).skipped[""]
    assert "weight_block_size is None" in patch(layer(128, 128)).skipped[""]
