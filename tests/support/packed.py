"""Packed weights and FP8 checkpoints for tests."""

import copy
import json
from types import SimpleNamespace

import pytest
import torch

from quack_aot import PackedWeight

from . import decoders, sparse_models

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

E4M3 = torch.float8_e4m3fn
SIZES = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "initializer_range": 0.03}
SPARSE = {
    "qwen3_moe": {"moe_intermediate_size": 128},
    "mixtral": {"intermediate_size": 128},
    "deepseek_v3": {"moe_intermediate_size": 128, "head_dim": 16, "kv_lora_rank": 128},
}
SCHEME = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}


def exact_weight(*shape, device="cpu"):
    """Small integers, and a power of two for each block."""
    data = torch.randint(-2, 3, shape).float().to(E4M3)
    blocks = *shape[:-2], *(-(-x // 128) for x in shape[-2:])
    return PackedWeight.from_fp8(data, 2.0 ** torch.randint(-2, 1, blocks)).to(device)


def exact_input(*shape, device="cpu", dtype=torch.bfloat16):
    """Each block's greatest magnitude is 7, so quantising changes no value."""
    x = torch.randint(-1, 2, shape).to(dtype)
    x[..., ::128] = 7
    return x.to(device)


def uneven(model):
    """Neighbouring blocks get unlike sizes, so that a mix-up of their scales shows."""
    with torch.no_grad():
        for name, x in model.named_parameters():
            if "_proj" in name and x.ndim > 1:
                for rows in x.split(128, -2):
                    for block in rows.split(128, -1):
                        block *= 0.4 + 1.2 * torch.rand(*x.shape[:-2], 1, 1)
    return model


def build(family="llama", device="cpu", **options):
    if family in SPARSE:
        model = sparse_models.build(family, **SIZES | SPARSE[family] | options)
    else:
        model = decoders.build(family, **SIZES | options)
    return uneven(model).to(device)


def dequantized(model, original):
    """A copy of `original` in fp32, with the values of the model's packed weights."""
    state = dict(model.state_dict())
    exact = copy.deepcopy(original).float()
    for key in [x for x in state if x.endswith("_scale_inv")]:
        name = key.removesuffix("_scale_inv")
        weight = PackedWeight(state[name], state.pop(key), state.pop(f"{name}_order", None))
        values, module = weight.dequantize(torch.float32), name.rpartition(".")[0]
        is_transposed = getattr(exact.get_submodule(module), "is_transposed", False)
        state[name] = values.mT if is_transposed else values
    exact.load_state_dict(state)
    return exact


def bits(state):
    return {name: x.flatten().view(torch.uint8).cpu() for name, x in state.items()}


def converted(tensors, scale_fmt="float"):
    """By the converter of transformers, which leaves a matrix with ragged blocks in 16 bits."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize  # noqa: PLC0415

    config = transformers.FineGrainedFP8Config(scale_fmt=scale_fmt)
    converter = Fp8Quantize(SimpleNamespace(quantization_config=config))
    layers = {x: y for x, y in tensors.items() if "_proj" in x or ".experts." in x}
    return tensors | converter.convert(layers)


def write_checkpoint(folder, model, change=lambda tensors: None, shards=1, **scheme):
    """As Qwen3 and DeepSeek publish theirs: each expert's matrices are tensors of their own."""
    model.save_pretrained(folder)
    tensors = safetensors.load((folder / "model.safetensors").read_bytes())
    tensors = converted(tensors, scheme.get("scale_fmt", "float"))
    change(tensors)
    (folder / "model.safetensors").unlink()
    names = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    names = names if shards > 1 else ["model.safetensors"]
    places = {key: names[i % shards] for i, key in enumerate(sorted(tensors))}
    for name in names:
        own = {key: x.contiguous() for key, x in tensors.items() if places[key] == name}
        safetensors.save_file(own, folder / name, {"format": "pt"})
    if shards > 1:
        index = {"metadata": {}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = SCHEME | {"activation_scheme": "dynamic"} | scheme
    (folder / "config.json").write_text(json.dumps(config))
    return tensors
