"""Have GPTQ's and AWQ's own tools write the tiny checkpoints in tests/packed/written.

    python scripts/write_4bit_fixtures.py gptqmodel   # with gptqmodel 7.7.0
    python scripts/write_4bit_fixtures.py auto_gptq   # with auto-gptq 0.7.1
    python scripts/write_4bit_fixtures.py autoawq     # with autoawq 0.2.9

They are heavy or no longer maintained, and so are no dependencies of the tests. Each folder also
gets `values.json`: for each layer, a hash of the weight as that tool unpacks it, in fp16.
On two cores, gptqmodel needs GPTQMODEL_CPU_WORKERS=2.
"""

import hashlib
import importlib.util
import json
import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import safetensors.torch
import tokenizers
import torch
import transformers
from torch import Tensor, nn

FOLDER = Path(__file__).parent.parent / "tests" / "packed" / "written"
VOCABULARY, GROUP = 16, 32
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "initializer_range": 0.1,
}
SPARSE = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


def tiny(family: str = "llama", **options: Any) -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | options)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)


def write_values(folder: Path, values: dict[str, Tensor]) -> None:
    """Adding 0 takes the sign from -0."""
    raw = {name: (x.half() + 0).contiguous().numpy().tobytes() for name, x in values.items()}
    hashes = {name: hashlib.sha256(x).hexdigest()[:16] for name, x in sorted(raw.items())}
    (folder / "values.json").write_text(json.dumps(hashes, indent=2) + "\n")
    (folder / "generation_config.json").unlink(missing_ok=True)


def write_layers(name: str, quantised: Any, values_of: Any, config: dict[str, Any]) -> None:
    """For a tool whose layers work with today's transformers, though its models do not."""
    model, values = tiny(), {}
    for own, layer in list(model.model.named_modules(prefix="model")):
        if isinstance(layer, nn.Linear):
            model.set_submodule(own, packed := quantised(layer))
            values[own] = values_of(packed)
    model.config.quantization_config = config
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(FOLDER / name)
    state = {key: x.contiguous() for key, x in model.state_dict().items()}
    safetensors.torch.save_file(state, FOLDER / name / "model.safetensors", {"format": "pt"})
    write_values(FOLDER / name, values)


def auto_gptq() -> None:
    spec: Any = importlib.util.find_spec("auto_gptq")
    sys.modules["auto_gptq"] = importlib.util.module_from_spec(spec)  # its __init__ would fail
    solver = importlib.import_module("auto_gptq.quantization").GPTQ
    kind = importlib.import_module("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
    torch.cuda.synchronize = lambda: None  # the solver calls it, even on a CPU

    def quantised(layer: nn.Linear) -> nn.Module:
        gptq = solver(layer.float())
        gptq.quantizer.configure(4, perchannel=True, sym=False)
        x = torch.randn(256, layer.in_features) * (0.5 + torch.rand(layer.in_features))
        gptq.add_batch(x, layer(x))
        found = gptq.fasterquant(group_size=64, actorder=True)
        packed = kind(4, 64, layer.in_features, layer.out_features, bias=False)
        packed.pack(layer.half(), *found)
        return packed

    config = {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": True, "sym": False}
    write_layers("auto_gptq", quantised, lambda x: x(torch.eye(x.infeatures).half()).T, config)


def autoawq() -> None:
    rounding = importlib.import_module("awq.quantize.quantizer").AwqQuantizer.pseudo_quantize_tensor
    gemm = importlib.import_module("awq.modules.linear.gemm")

    def quantised(layer: nn.Linear) -> nn.Module:
        options = SimpleNamespace(group_size=GROUP, zero_point=True, w_bit=4)
        layer.weight.data, scales, zeros = rounding(options, layer.weight.data)
        return gemm.WQLinear_GEMM.from_linear(layer, 4, GROUP, scales=scales.T, zeros=zeros.T)

    def values_of(x: Any) -> Tensor:
        return gemm.dequantize_gemm(x.qweight, x.qzeros, x.scales, 4, GROUP).T

    config = importlib.import_module("awq.models._config").AwqConfig(q_group_size=GROUP)
    write_layers("autoawq", quantised, values_of, config.to_transformers_dict())


def gptqmodel() -> None:
    by_gptqmodel("gptqmodel_v1", tiny(), sym=False, desc_act=False, format="gptq")
    sparse = tiny("qwen3_moe", **SPARSE)
    by_gptqmodel("gptqmodel_v2_experts", sparse, sym=True, desc_act=True, format="gptq_v2")


def by_gptqmodel(name: str, model: Any, **options: Any) -> None:
    """It calibrates, saves, and loads again, as for a user."""
    tool, folder = importlib.import_module("gptqmodel"), FOLDER / name
    with torch.no_grad():
        model.model.layers[0].self_attn.q_proj.weight[::5].abs_()  # their zero points will be 0
    words = tokenizers.models.WordLevel({str(i): i for i in range(VOCABULARY)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", eos_token="1"
    )
    rows = torch.randint(2, VOCABULARY, (8, 1, 64))
    with tempfile.TemporaryDirectory() as plain, tempfile.TemporaryDirectory() as out:
        model.save_pretrained(plain)
        tokenizer.save_pretrained(plain)
        config = tool.QuantizeConfig(
            bits=4, group_size=GROUP, device="cpu", offload_to_disk=False, **options
        )
        whole = tool.GPTQModel.load(plain, config, dtype=torch.float16)
        whole.quantize([{"input_ids": x, "attention_mask": torch.ones_like(x)} for x in rows])
        whole.save(out)
        backend = tool.BACKEND.GPTQ_TORCH
        again = tool.GPTQModel.load(out, device="cpu", backend=backend, dtype=torch.float16).model
        folder.mkdir(parents=True, exist_ok=True)
        for path in Path(out, "config.json"), *Path(out).glob("*.safetensors*"):
            shutil.copy(path, folder)
    layers = {own: x for own, x in again.named_modules() if hasattr(x, "qweight")}
    write_values(folder, {own: x.dequantize_weight().T for own, x in layers.items()})


if __name__ == "__main__":
    {"auto_gptq": auto_gptq, "autoawq": autoawq, "gptqmodel": gptqmodel}[sys.argv[1]]()
