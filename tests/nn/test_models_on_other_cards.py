"""Whole models on cards that have no fused layers, groups or FP8: each runs, or says why not.

The fake driver computes nothing, so these tests judge the launches. `pytest -m gpu` on a stand-in
judges the results.
"""

import copy

import pytest
import torch
from support import cards, decoders, packed, sparse_models, takeover
from support.decoders import assert_identical, step, tokens

from quack_aot import MoE, UnsupportedDeviceError, load_pretrained, patch, quantize
from quack_aot.nn.packed_modules import packed_names
from quack_aot.packs.pack import shipped_packs
from quack_aot.runtime import launch
from quack_aot.runtime.device import get_device

peft = pytest.importorskip("peft")

STAND_IN = "stand-in"
ONE_LAYER = {"num_hidden_layers": 1, "head_dim": 64}
HELPERS = {"clear", "repack", "reduce", "sum", "routing"}
"""They serve other kernels. One of those for routing also sums a bias's gradient."""
install = takeover.install
each_card = pytest.mark.parametrize("card", ["a100", "5090", STAND_IN], indirect=True)


@pytest.fixture(scope="module", autouse=True)
def twins_judged_on_the_cpu():
    """`patch` remembers its verdict on each tiny twin, which the fake driver would spoil."""
    for build in decoders.build, sparse_models.build, packed.build:
        assert not patch(build(**ONE_LAYER)).skipped


@pytest.fixture
def card(request, driver, stand_in, install, tmp_path, monkeypatch):
    """The CPU's tensors are on it. A stand-in takes every single layer, as a tuned card may."""
    on_any_device = launch.device_at
    for module in "ops.packed.formats", "patching.packed.quantize":  # they ask a weight's device
        monkeypatch.setattr(
            f"quack_aot.{module}.device_at",
            lambda place, name: on_any_device(torch.device("cuda", 0), name),
        )
    if request.param == STAND_IN:
        pack = cards.paper_pack(tmp_path, "sm_80-on-90")
        monkeypatch.setitem(shipped_packs(), pack.arch, pack.folder)
        monkeypatch.setenv("QUACK_AOT_STAND_IN", "sm_80")
        driver.know(pack.kernels.values())
    else:
        install(request.param)
    return request.param


def train_and_generate(model, driver):
    """The first word of the name of each kernel that ran."""
    driver.launches.clear()
    assert all(x is not None for x in step(model).values())
    for cache in "dynamic", "static":
        model.generate(tokens(shape=(1, 3)), max_new_tokens=2, cache_implementation=cache)
    assert not driver.refusals
    return {x.kernel.name.partition("_")[0] for x in driver.launches} - HELPERS


def packed_modules(model):
    return [name for name, x in model.named_modules() if packed_names(x)]


@each_card
@pytest.mark.parametrize("build", [decoders.build, sparse_models.build], ids=["dense", "experts"])
def test_patch_fuses_no_layers_experts_or_loss(card, build, driver):
    report = patch(model := build(**ONE_LAYER), logits=False)
    assert "only on Hopper" in report.skipped["model.layers.0"]
    assert not any("twin" in reason for reason in report.skipped.values())
    assert train_and_generate(model, driver) == ({"gemm", "rows"} if card == STAND_IN else set())
    assert torch.is_tensor(model(tokens(), labels=tokens()).logits)


@each_card
def test_a_4bit_model_unpacks_its_weights_for_lora_and_for_generating(card, driver, tmp_path):
    quantize(model := decoders.build(**ONE_LAYER), "int4", group_size=32)
    model.save_pretrained(tmp_path / "saved")
    loaded = load_pretrained(tmp_path / "saved")
    adapted = peft.get_peft_model(loaded, peft.LoraConfig(target_modules="all-linear"))
    assert train_and_generate(adapted, driver) - {"rows"} == {"unpack", "gemm"}


@each_card
def test_the_report_lists_a_packed_linear_layer_as_ours(card):
    report = quantize(decoders.build(**ONE_LAYER), "int4", group_size=32)
    assert report.swapped["model.layers.0.mlp.up_proj"] == "INT4 linear"


@each_card
@pytest.mark.parametrize("format", ["int4", "mxfp4"])
def test_quantize_keeps_the_16_bits_of_experts_that_could_not_run_packed(card, format, driver):
    for model in MoE(32, 32, 4, 2).bfloat16(), sparse_models.build(**ONE_LAYER):
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(UnsupportedDeviceError, match=r"no kernels for groups.*skip="):
            quantize(model, format)
        assert_identical(model.state_dict(), before)
    quantize(model, format, skip="*.experts")
    assert len(packed_modules(model)) == 4
    assert train_and_generate(model, driver) - {"rows"} == {"unpack", "gemm"}


@each_card
def test_fp8_is_refused_before_a_model_changes(card, driver):
    model = packed.build(**ONE_LAYER)
    classes = [type(x) for x in model.modules()]
    for call in lambda: quantize(model, "fp8"), lambda: patch(model, fp8=True):
        with pytest.raises(UnsupportedDeviceError, match="fp8"):
            call()
    assert [type(x) for x in model.modules()] == classes and not driver.launches


@pytest.mark.parametrize("format", [None, "int4", "mxfp4"])
@pytest.mark.parametrize("card", ["b200"], indirect=True)
def test_a_b200_runs_experts_once_its_grouped_kernels_are_verified(card, format, driver):
    layer = MoE(64, 32, 4, 2, bias=True).bfloat16()
    if format:
        quantize(layer, format)
    x = torch.randn(40, 64, dtype=torch.bfloat16, requires_grad=True)
    with pytest.raises(UnsupportedDeviceError, match="opt-in"):
        layer(x)
    device = get_device(0)
    hashes = {name: kernel.short_hash for name, kernel in device.pack.kernels.items()}
    device.dispatcher.table.verified.update(hashes)
    for rows in x, x[:2]:
        driver.launches.clear()
        layer(rows).sum().backward()
        kinds = {y.kernel.name.partition("_")[0] for y in driver.launches}
        assert "grouped" in kinds and ("unpack" in kinds) == bool(format)
    assert not driver.refusals
