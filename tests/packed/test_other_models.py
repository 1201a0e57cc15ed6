"""`quantize`, saving and loading on models that are built or stored unlike Llama."""

import pytest
import torch
from support import decoders
from support.decoders import assert_identical, tokens
from support.packed import bits, dequantized, transformers
from support.patching import error
from torch import nn

from quack_aot import load_pretrained, quantize
from quack_aot.nn.packed_modules import packed_names
from quack_aot.patching.packed import quantize as quantizing
from quack_aot.patching.packed.readers import children_read

pytestmark = pytest.mark.filterwarnings("error:quantize")
FORMATS = ["fp8", "int4"]
SIZES = {"vocab_size": decoders.VOCABULARY, "hidden_size": 128, "num_hidden_layers": 1}
ATTENTION = SIZES | {"num_attention_heads": 4, "intermediate_size": 128, "pad_token_id": 0}
SPARSE = ATTENTION | {"num_key_value_heads": 2, "head_dim": 32}
FAMILIES = {
    "llama": ATTENTION,
    "gpt2": SIZES | {"num_attention_heads": 4},
    "falcon": SIZES | {"num_attention_heads": 4},
    "llama4_text": SPARSE | {"num_local_experts": 2, "intermediate_size_mlp": 128},
    "mamba": SIZES | {"time_step_rank": 32},
    "nomic_bert": ATTENTION,
    "granitemoe": SPARSE | {"num_local_experts": 4},
    "hunyuan_v1_moe": SPARSE | {"num_experts": 4},
}


def build(family):
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family])
    auto = transformers.AutoModel if "bert" in family else transformers.AutoModelForCausalLM
    return auto.from_config(config, dtype=torch.bfloat16).eval()


def assert_loads_back(model, folder):
    model.save_pretrained(folder)
    assert_identical(bits(load_pretrained(folder).state_dict()), bits(model.state_dict()))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("family", ["nomic_bert", "granitemoe"])
def test_weights_that_transformers_stores_joined_or_renamed(family, format, tmp_path):
    build(family).save_pretrained(tmp_path / "plain")
    model = type(build(family)).from_pretrained(tmp_path / "plain")
    quantize(model, format)
    assert_loads_back(model, tmp_path / "first")
    assert_loads_back(load_pretrained(tmp_path / "first"), tmp_path / "second")


@pytest.mark.parametrize(
    ("family", "message"),
    [
        ("gpt2", "attn.c_attn as it is, and 3 more: a Conv1D cannot be packed"),
        ("falcon", "query_key_value as it is, and 3 more: a FalconLinear cannot"),
        ("llama4_text", "experts as it is: a Llama4TextExperts cannot"),
    ],
)
def test_layers_that_cannot_be_packed_are_named(family, message):
    with pytest.warns(UserWarning, match=message):
        quantize(build(family), "int4")


def test_a_router_of_several_modules_is_not_packed():
    quantize(model := build("hunyuan_v1_moe"), "fp8")
    mlp = model.model.layers[0].mlp
    assert packed_names(mlp.experts) and not packed_names(mlp.gate.wg)


class Reading(nn.Module):
    def forward(self, x):
        x = self.called(x.to(self.called.weight.device, self.called.weight.dtype))
        y = x @ self.optional.weight.T if self.is_sliced else x @ self.usual.weight.T
        return self.finish(y @ self.first.weight.float().T)

    def finish(self, x):
        return nn.functional.linear(x, self.last.weight)

    def reset_parameters(self):
        self.called.weight.data.zero_()


def test_the_weights_that_a_forward_reads():
    assert children_read(Reading) == {"usual", "first", "last"}


@pytest.mark.parametrize("format", FORMATS)
def test_a_weight_that_its_parent_reads_keeps_its_values(format):
    model, original = build("mamba"), build("mamba")
    with pytest.warns(UserWarning, match="dt_proj as it is: its parent reads its weight"):
        quantize(model, format)
    expected = dequantized(model, original)(tokens()).logits
    assert error(model(tokens()).logits, expected) < 0.1 * expected.norm()


@pytest.mark.parametrize("format", FORMATS)
def test_a_checkpoint_in_which_such_a_weight_is_packed(format, tmp_path, monkeypatch):
    monkeypatch.setattr(quantizing, "is_read_by_parent", lambda *_: False)
    quantize(model := build("mamba"), format)
    model.save_pretrained(tmp_path)
    if format == "fp8":
        with pytest.raises(ValueError, match=r"dt_proj.weight is in FP8, .* its parent reads"):
            load_pretrained(tmp_path)
    else:
        name = "backbone.layers.0.mixer.dt_proj.weight"
        expected = dequantized(model, build("mamba")).get_parameter(name).bfloat16()
        assert_identical(load_pretrained(tmp_path).get_parameter(name), expected)


@pytest.mark.parametrize("format", FORMATS)
def test_each_of_several_models_keeps_its_head_and_is_saved(format, tmp_path):
    quantize(models := nn.ModuleList([build("llama"), build("llama")]), format)
    assert not any(packed_names(x.lm_head) for x in models)
    assert_loads_back(models[1], tmp_path)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("part", ["model", "model.layers"])
def test_a_part_is_saved_only_with_its_model(part, format, tmp_path):
    model = build("llama")
    with pytest.warns(UserWarning, match="a part of a model of transformers"):
        quantize(model.get_submodule(part), format)
    quantize(model, format)
    assert_loads_back(model, tmp_path / "whole")
    with pytest.raises(ValueError, match="LlamaModel has packed weights as a part of a larger"):
        model.model.save_pretrained(tmp_path / "part")
    quantize(model.model, format)
    assert_loads_back(model.model, tmp_path / "part")


@pytest.mark.parametrize("format", FORMATS)
def test_a_model_whose_initialisation_converts_its_weights(format, tmp_path, monkeypatch):
    def initialise(self, module):
        if isinstance(module, nn.Linear):
            module.weight.float().normal_()

    quantize(model := build("llama"), format)
    monkeypatch.setattr(type(model.model), "_init_weights", initialise)
    assert_loads_back(model, tmp_path)
