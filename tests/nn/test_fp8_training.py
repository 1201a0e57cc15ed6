"""`patch(model, fp8=True)`, beside FP8 written by hand and the unpatched model in fp32."""

import io
import runpy
from pathlib import Path

import pytest
import torch
from support import cards, packs, sparse_models, takeover
from support.decoders import (
    FAMILIES,
    LAYERS,
    WHOLE_STEP,
    assert_gradients_as_accurate,
    assert_identical,
    build,
    directions,
    gradients,
    step,
    tokens,
)
from support.fp8_training import BLOCKS, in_fp8, sides
from support.patching import DEVICES, error, traces_transformers
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from quack_aot import UnsupportedDeviceError, batch_invariant, patch, unpatch
from quack_aot.nn.blocks import fp8_input, fp8_training
from quack_aot.nn.blocks.kernels import Kernels
from quack_aot.ops.experts.layer_fp8 import LEAST_ROWS

install, with_packs = takeover.install, takeover.with_packs
pytestmark = [packs.on_hopper, pytest.mark.filterwarnings("error:fp8=True")]
ROOT = Path(__file__).parents[2]


def compare(original, shape=(6, 25), autocast=False):
    """150 tokens are two blocks of scales, and no multiple of 16."""
    model, by_hand, exact = sides(original)
    x = tokens(model.device, shape)
    assert_gradients_as_accurate(
        step(model, x, autocast), step(by_hand, x, autocast), step(exact, x)
    )


def adapted(model, **options):
    peft = pytest.importorskip("peft")
    usual = {"r": 8, "lora_alpha": 4, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(**usual | options))


def uneven(model):
    """Each block of each weight gets a size of its own, so that a scale out of place shows."""
    with torch.no_grad():
        for x in (x for x in model.model.layers.parameters() if x.ndim == 2):
            for block in (y for rows in x.split(128) for y in rows.split(128, 1)):
                block *= 2 ** (-3 * torch.rand(()).item())
    return model


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_as_accurate_as_fp8_by_hand(family, device, passes):
    compare(build(family, device, initializer_range=0.04))
    assert all(x.half.fp8 for x in passes) and directions(passes) == WHOLE_STEP


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_weights_of_several_blocks(dtype, device):
    model = uneven(build("llama", device, dtype, num_hidden_layers=1, **BLOCKS))
    compare(model, autocast=dtype == torch.float32)


@pytest.mark.parametrize("device", DEVICES)
def test_fp16(device):
    model, by_hand, exact = sides(build("qwen2", device, initializer_range=0.04))
    ours, theirs, exact = (x(tokens(device)).logits for x in (model.half(), by_hand, exact))
    assert ours.dtype == torch.float16 and error(ours, exact) < 1.5 * error(theirs, exact)


@pytest.mark.parametrize(
    "make", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize(
    "sizes", [BLOCKS, {"hidden_size": 76, "intermediate_size": 133}], ids=["blocks", "odd"]
)
def test_the_real_plans(sizes, make):
    options = {"num_hidden_layers": 1, "initializer_range": 0.04} | sizes
    compare(uneven(build("llama", make.device, **options)), shape=(1, 21))


def test_every_gemm_of_a_layer_is_in_fp8_with_scales_by_blocks(monkeypatch):
    seen, product = [], fp8_input.product

    def noted(steps, a, b, **options):
        assert a.data.dtype == b.data.dtype == torch.float8_e4m3fn
        assert a.data.stride(1) == b.data.stride(0) == 1 and a.data.shape[1] % 16 == 0
        seen.append((*a.scale.shape, b.scale.shape[1]))
        return product(steps, a, b, **options)

    for module in fp8_input, fp8_training:
        monkeypatch.setattr(module, "product", noted)
    for name in "gemm", "side_by_side", "summed", "gated", "gated_gradient":
        monkeypatch.delattr(Kernels, name)
    step(in_fp8("mistral", num_hidden_layers=1, **BLOCKS), tokens(shape=(6, 25)))
    assert seen == [
        *((150, 2, 4), (150, 2, 2), (150, 2, 4), (150, 2, 2)),  # qkv, o, gate and up, down
        *((150, 2, 2), (256, 2, 2), (512, 2, 2), (150, 4, 2)),  # the MLP's gradients
        *((256, 2, 2), (150, 2, 2), (512, 2, 2), (150, 4, 2)),  # the attention's
    ]


@pytest.mark.parametrize("device", DEVICES)
def test_tiny_gradients_lose_nothing(device):
    model, x = in_fp8("qwen3", device, attention="eager"), tokens(device)
    expected = step(model, x)
    (model(x, labels=x).loss * 2.0**-50).backward()
    assert_identical({name: y * 2.0**50 for name, y in gradients(model).items()}, expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "trained", ["bias", "down_proj.weight", "up_proj.weight", "k_proj.weight", "norm", "embed"]
)
def test_what_is_frozen_changes_no_other_gradient(trained, device):
    model = in_fp8("llama", device, attention="eager")
    expected = {name: x for name, x in step(model).items() if trained in name}
    for name, x in model.named_parameters():
        x.requires_grad_(trained in name)
    found = step(model)
    assert found.keys() == expected.keys()
    for name, x in expected.items():
        assert error(found[name], x) < 0.01 * x.norm(), name


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"bias": "all"}),
        ("olmo2", {"r": 3}),
        ("phi3", {"target_modules": ["gate_up_proj", "o_proj"]}),
        ("qwen3", {"target_modules": ["down_proj", "v_proj"]}),
    ],
)
def test_lora(family, options, device, passes):
    compare(adapted(build(family, device, initializer_range=0.04), **options), autocast=True)
    assert all(x.half.fp8 for x in passes) and any(x.half.adapters for x in passes)


@pytest.mark.parametrize("device", DEVICES)
def test_lora_with_dropout_is_near_the_same_masks_in_16_bits(device):
    model = adapted(build("mistral", device, initializer_range=0.04), lora_dropout=0.5)
    found = []
    for fp8 in True, False:
        patch(model, fp8=fp8)
        torch.manual_seed(1)
        found.append(step(model, tokens(device, (6, 25))))
    for name, x in found[1].items():
        assert 0 < error(found[0][name], x) < 0.2 * x.norm(), name


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_the_report_says_what_a_layer_with_experts_keeps_in_16_bits(family, device, passes):
    model = sparse_models.build(family, device, initializer_range=0.04)
    expected = step(model)
    report = patch(model, fp8=True).swapped
    text, experts = report["model.layers.0"], report["model.layers.0.mlp.experts"]
    assert "in FP8, but for" in text and "router and some of its experts' GEMMs" in text
    assert f"in FP8 from {LEAST_ROWS} rows an expert" in experts
    assert ("attention's input layers" in text) == (family == "deepseek_v3")
    for name, x in step(model).items():
        assert error(x, expected[name]) < 0.25 * expected[name].norm(), name
    assert all(x.half.fp8 for x in passes) and passes


@pytest.mark.parametrize("device", DEVICES)
def test_experts_follow_the_latest_patch_and_keep_their_bits_under_a_checkpoint(device):
    model = sparse_models.build("qwen3_moe", device, initializer_range=0.04, attention="eager")
    experts, x = sparse_models.experts_of(model)[0], torch.randn(9, model.config.hidden_size)
    inputs = x.bfloat16(), torch.zeros(9, 1, dtype=torch.int64), torch.ones(9, 1)
    with batch_invariant():
        found = []
        for fp8 in True, False, True:
            patch(model, fp8=fp8)
            found.append(experts(*(y.to(device) for y in inputs)))
        assert 0.02 < error(found[0], found[1]) / found[1].norm() < 0.1
        assert_identical(found[0], found[2])
        expected = step(model)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        assert_identical(step(model), expected)


def saving_products():
    return create_selective_checkpoint_contexts([torch.ops.aten.mm.default])


CHECKPOINTS = [
    {"use_reentrant": True},
    {"use_reentrant": False},
    {"use_reentrant": False, "context_fn": saving_products},
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["qwen3", "gemma2", "adapted"])
def test_no_bit_changes_without_gradients_or_under_a_checkpoint(family, device):
    model = in_fp8(family.replace("adapted", "qwen3"), device, attention="eager")
    model = adapted(model) if family == "adapted" else model
    expected, logits = step(model), model(tokens(device)).logits
    with torch.no_grad():
        assert_identical(model(tokens(device)).logits, logits)
    for options in CHECKPOINTS:
        model.gradient_checkpointing_enable(options)
        assert_identical(step(model), expected)


def test_a_sequence_does_not_depend_on_its_batch():
    model, x = in_fp8("qwen3", attention="eager"), tokens(shape=(3, 16))
    with batch_invariant(), torch.no_grad():
        assert_identical(model(x[1:2]).logits, model(x).logits[1:2])


@traces_transformers
def test_the_compiler_has_no_break_and_follows_the_option(passes):
    model = in_fp8("qwen3", num_hidden_layers=1, attention="eager")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    expected = step(model)
    torch.compiler.reset()
    model.model.layers[0].compile(fullgraph=True, backend="aot_eager")
    for fp8 in False, True, False:
        patch(model, fp8=fp8)
        passes.clear()
        found = step(model)
        assert {x.half.fp8 for x in passes} == {fp8}
        assert not fp8 or all(torch.equal(found[name], x) for name, x in expected.items())


def test_the_latest_patch_decides_and_a_pickle_keeps_it():
    model, in_16_bits, x = in_fp8(), build(), tokens()
    expected, plain = model(x).logits, in_16_bits(x).logits
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    assert_identical(torch.load(file, weights_only=False)(x).logits, expected)
    patch(in_16_bits)
    assert "FP8" not in str(patch(model))
    assert_identical(model(x).logits, in_16_bits(x).logits)
    assert not torch.equal(model(x).logits, expected)
    report = patch(model, fp8=True, skip="model.layers.0").swapped
    assert [report[f"model.layers.{i}"] for i in range(LAYERS)] == [
        "decoder layer",
        "decoder layer in FP8",
    ]
    unpatch(model)
    assert_identical(model(x).logits, plain)
    assert not [name for y in model.modules() for name in vars(y) if "quack" in name]


def test_fp8_is_never_dropped_in_silence():
    model = in_fp8()
    model.model.layers[1].mlp.register_forward_hook(lambda *_: None)
    for unfused in model, in_fp8(dtype=torch.float32):
        with pytest.warns(UserWarning, match="ran in 16 bits"):
            unfused(tokens())
    with pytest.warns(UserWarning, match="changes nothing here"):
        patch(torch.nn.Linear(8, 8), fp8=True)
    with pytest.raises(TypeError, match="fp8 must be True or False, got 'row'"):
        patch(model, fp8="row")


@pytest.mark.filterwarnings("ignore:patch leaves")
def test_a_card_without_the_kernels_is_named(install, request):
    moved, model = in_fp8(), build()
    request.getfixturevalue("stand_in")
    install("a100")
    for call in lambda: patch(model, fp8=True), lambda: moved(tokens()):
        with pytest.raises(
            UnsupportedDeviceError, match=f"{cards.CARDS['a100'].name} cannot run fp8"
        ):
            call()
    assert type(model.lm_head) is torch.nn.Linear


def test_the_example_trains_both_ways(tmp_path, monkeypatch, capsys):
    example = runpy.run_path(str(ROOT / "examples/train_fp8.py"))["main"]
    for name, size in {"TEST_BATCHES": 1, "BATCH": 2, "LENGTH": 32}.items():
        monkeypatch.setitem(example.__globals__, name, size)
    example.__globals__["CONFIG"].update({"num_hidden_layers": 1, "intermediate_size": 256})
    curves = tmp_path / "curves.csv"
    monkeypatch.setattr("sys.argv", ["", str(ROOT / "LICENSE"), "--steps=4", f"--curves={curves}"])
    example()
    _, bf16, fp8 = map(float, curves.read_text().split()[-1].split(","))
    assert bf16 < 5 and 0 < abs(fp8 / bf16 - 1) < 0.01 and "FP8" in capsys.readouterr().out
