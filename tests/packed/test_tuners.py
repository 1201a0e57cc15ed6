"""Each tuner of PEFT over packed weights is right, or says why it cannot run."""

import copy
import functools
import warnings

import pytest
import torch
from support import decoders
from support.packed import dequantized
from support.patching import error

from quack_aot import quantize
from quack_aot.nn.packed_adapters import CALLING_TUNERS
from quack_aot.nn.packed_modules import packed_names

peft = pytest.importorskip("peft")

TARGETS = ["v_proj", "down_proj"]
OPTIONS = {
    "adalora": {"total_step": 10, "lora_alpha": 256},
    "adaption_prompt": {"adapter_len": 4, "adapter_layers": 1, "target_modules": None},
    "c3a": {"block_size": 32, "init_weights": "gaussian"},
    "fourierft": {"n_frequency": 50},
    "ia3": {"feedforward_modules": ["down_proj"]},
    "shadow": {"target_modules": None},
    "trainable_tokens": {"target_modules": ["embed_tokens"], "token_indices": [*range(60)]},
    "vblora": {"vector_length": 32},
}
CONFIGS = {kind.value.lower(): x for kind, x in peft.PEFT_TYPE_TO_CONFIG_MAPPING.items()}
del CONFIGS["xlora"]  # it is made of saved adapters, and has a test of its own
VARIANTS = {
    "dora": ("lora", {"use_dora": True}),
    "pissa": ("lora", {"init_lora_weights": "pissa"}),
    "orthogonal": ("lora", {"init_lora_weights": "orthogonal"}),
    "bat": ("miss", {"init_weights": "bat"}),
}
MUST_RUN = *CALLING_TUNERS, "p_tuning", "prefix_tuning", "prompt_tuning", "trainable_tokens"
CAUSES = "packed weight was read as if", "but this one is packed", "PackedLinear("
"""The last is in PEFT's own refusal of a class that it does not know."""


@functools.cache
def sides(format):
    """(quantised, with the same values in 16 bits)"""
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_key_value_heads": 4}
    original = decoders.build(num_hidden_layers=1, use_cache=False, **sizes).eval()
    quantize(model := copy.deepcopy(original), format)
    return model, dequantized(model, original).bfloat16()


def config_of(name):
    tuner, variant = VARIANTS.get(name, (name, {}))
    if tuner not in CONFIGS:
        pytest.skip(f"this PEFT has no {tuner}")
    usual = {"target_modules": TARGETS, "num_virtual_tokens": 4, "task_type": "CAUSAL_LM"}
    known = {x: y for x, y in usual.items() if x in CONFIGS[tuner].__dataclass_fields__}
    return CONFIGS[tuner](**known | OPTIONS.get(tuner, {}) | variant)


def trained(model):
    return {name: x for name, x in model.named_parameters() if x.requires_grad}


def adapted(model, config):
    """Its adapter is far from the start, and has values that bf16 holds."""
    torch.manual_seed(1)
    model = peft.get_peft_model(copy.deepcopy(model), copy.deepcopy(config)).eval()
    for x in trained(model).values():
        x.data = (x + 0.25 * torch.randn(x.shape)).bfloat16().to(x.dtype)
    return model


def logits(model, name):
    """Of so few tokens that no input is rounded to FP8."""
    tasks = {"task_ids": torch.tensor([0])} if name in ("poly", "multitask_prompt_tuning") else {}
    with torch.no_grad():
        return model(input_ids=decoders.tokens(shape=(1, 8)), **tasks).logits.float()


@pytest.fixture(autouse=True)
def quiet_and_uncompiled(monkeypatch):
    monkeypatch.setattr(peft.tuners.boft.layer, "get_fbd_cuda", lambda: None)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@pytest.mark.parametrize("format", ["fp8", "int4"])
@pytest.mark.parametrize("adapter_first", [False, True])
@pytest.mark.parametrize("name", [*CONFIGS, *VARIANTS])
def test_a_tuner_is_right_or_refused(name, adapter_first, format):
    packed, plain = sides(format)
    try:
        expected = adapted(plain, config := config_of(name))
    except ImportError as missing:
        pytest.skip(str(missing))
    try:
        if adapter_first:
            quantize(model := copy.deepcopy(expected), format)
            expected = dequantized_in_place(expected, model)
        else:
            model = adapted(packed, config)
            for key, x in trained(model).items():
                x.data = expected.get_parameter(key).data.to(x.dtype)
        found = logits(model, name)
    except (RuntimeError, TypeError, ValueError) as refusal:
        if name in MUST_RUN or not any(x in str(refusal) for x in CAUSES):
            raise
        assert not adapter_first or name in ("dora", "bat")
        return
    assert trained(model).keys() == trained(expected).keys()
    assert any(map(packed_names, model.modules()))
    expected = logits(expected, name)
    assert error(found, expected) < 0.02 * expected.norm()


def dequantized_in_place(original, model):
    """Each of its parameters keeps its dtype."""
    for key, x in dequantized(model, original).named_parameters():
        own = original.get_parameter(key)
        own.data = x.data.to(own.dtype)
    return original


def test_layers_whose_adapter_reads_them_are_left_with_a_warning():
    model = adapted(sides("fp8")[1], config_of("hra"))
    with pytest.warns(UserWarning, match="v_proj.base_layer as it is, and 1 more: its adapter"):
        quantize(model, "fp8")
    assert sum(bool(packed_names(x)) for x in model.modules()) == 7 - len(TARGETS)


@pytest.mark.parametrize("format", ["fp8", "int4"])
@pytest.mark.parametrize("adapter_first", [False, True])
def test_a_mixture_of_saved_adapters(adapter_first, format, tmp_path):
    packed, plain = sides(format)
    adapted(plain, config_of("lora")).save_pretrained(tmp_path)
    folders = {"0": str(tmp_path), "1": str(tmp_path)}
    config = peft.XLoraConfig(task_type="CAUSAL_LM", hidden_size=128, adapters=folders)
    model, expected = adapted(plain if adapter_first else packed, config), adapted(plain, config)
    quantize(model, format)
    assert trained(model).keys() == trained(expected).keys()
    found, expected = logits(model, "xlora"), logits(expected, "xlora")
    assert error(found, expected) < 0.02 * expected.norm()
