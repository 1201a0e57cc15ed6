"""The soak's cases of patched modules: they run our kernels, pass, and notice planted faults."""

import dataclasses

import pytest
import torch
from support.emulator import emulate, memory
from support.patching import count_calls

from quack_aot.nn.blocks import passes
from quack_aot.nn.blocks.spec import BACKWARD
from quack_aot.patching.decoder import layer, twin
from quack_aot.patching.recipe import RECIPE
from quack_aot.testing import tensors
from quack_aot.testing.patched import decoders
from quack_aot.testing.patched.case import Packing, is_near
from quack_aot.testing.patched.decoders import DecodingCase, Heads, Lora, TrainingCase
from quack_aot.testing.patched.layers import LinearCase, MlpCase, NormCase
from quack_aot.testing.soak import patched
from quack_aot.testing.soak.draws import Draw

needs_models = pytest.mark.skipif(
    not (decoders.has_transformers() and decoders.has_peft()),
    reason="needs transformers and peft",
)
INPUT = {"dtype": "bf16", "shape": (2, 5, 64)}
DECODER = {"family": "qwen3.Qwen3DecoderLayer", "heads": Heads(2, 1, 64, 64), "width": 96}
LINEAR, MLP = LinearCase(**INPUT, outputs=72, bias=True), MlpCase(**INPUT, width=96)
TRAINING = TrainingCase(**INPUT, **DECODER)
QLORA = dataclasses.replace(
    TRAINING,
    packing=Packing("int4"),
    lora=Lora(16, ("q_proj", "down_proj")),
    checkpointing="reentrant",
)
DECODING = DecodingCase(**INPUT | {"shape": (2, 1, 64)}, **DECODER, context=9)


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(tensors, "DEVICE", "cpu")
    torch.manual_seed(0)


def wrong_outputs(built):
    built.run()
    return {x.name for x in built.outputs if not x.verdicts()[0].all()}


def drawn(function, subjects, count):
    for number in range(count):
        yield function(Draw(0, number, 100), subjects[number % len(subjects)])


def test_drawn_layers_are_swapped_whole_and_right(monkeypatch):
    calls = count_calls(monkeypatch)
    for case in drawn(patched.draw_layer, patched.LAYER_KINDS, 150):
        calls.clear()
        assert not wrong_outputs(case.build()), case
        if not case.packing:
            function = {LinearCase: "linear_func", MlpCase: "mlp_func", NormCase: "norm"}
            assert set(calls) == {function[type(case)]}, case


@needs_models
def test_drawn_decoder_layers_are_fused_and_right(monkeypatch):
    fused, choose = [], layer.DecoderLayer.choose
    monkeypatch.setattr(
        layer.DecoderLayer, "choose", lambda *x: fused.append(choose(*x)) or fused[-1]
    )
    cases = list(drawn(patched.draw_training, decoders.DENSE_FAMILIES, 96))
    for case in cases:
        fused.clear()
        assert not wrong_outputs(case.build()), case
        assert fused and all(x and x.first for x in fused), case
    for option in "lora", "checkpointing", "packing", "fp8", "autocast", "frozen":
        assert {bool(getattr(x, option)) for x in cases} == {False, True}
    assert any(x.lora and x.packing for x in cases)


@needs_models
def test_drawn_steps_take_the_decode_path_and_are_right(monkeypatch):
    monkeypatch.setattr(layer.DecoderLayer, "choose", lambda *_: pytest.fail("it ran the halves"))
    for case in drawn(patched.draw_decoding, decoders.DENSE_FAMILIES, 48):
        assert RECIPE in vars(case.modules()[0]), case
        assert not wrong_outputs(case.build()), case


@needs_models
def test_layers_that_differ_only_in_size_share_a_twin():
    """Otherwise each case would run one, and leave its verdict in memory."""
    TRAINING.modules()
    known = len(twin.known)
    dataclasses.replace(TRAINING, shape=(1, 1, 80), width=72, heads=Heads(4, 2, 96, 96)).modules()
    assert len(twin.known) == known


def backward_result(launch):
    """The first elements of its result, if it is a GEMM of a backward pass."""
    is_gemm = launch.kernel.name.startswith(("gemm_", "joined_", "direct_"))
    if is_gemm and torch._C._current_graph_task_id() != -1 and launch.params["out"]:
        return memory(launch.params["out"], (32,), (2,), torch.bfloat16)
    return None


@pytest.mark.parametrize(
    "case",
    [LINEAR, MLP, *(pytest.param(x, marks=needs_models) for x in (TRAINING, QLORA))],
    ids=["linear", "mlp", "decoder", "qlora"],
)
def test_a_backward_gemm_that_loses_part_of_a_row_is_noticed(emulated, driver, case):
    assert not wrong_outputs(case.build())

    def lose(launch):
        emulate(launch)
        if (corner := backward_result(launch)) is not None:
            corner.zero_()

    driver.on_launch = lose
    wrong = wrong_outputs(case.build())
    assert "d_x" in wrong and "out" not in wrong


@needs_models
@pytest.mark.parametrize(
    ("changes", "factor"), [({}, 1.08), ({"dtype": "fp16"}, 1.01), ({"fp8": True}, 1.6)]
)
def test_one_gradient_that_is_always_too_large_is_named(monkeypatch, changes, factor):
    launch, case = passes.launch, dataclasses.replace(TRAINING, **changes)

    def scaled(call, inputs):
        results = launch(call, inputs)
        for name in results if call.kind == BACKWARD else ():
            results[name] *= factor if name.endswith(" o.weight") else 1
        return results

    monkeypatch.setattr(passes, "launch", scaled)
    assert wrong_outputs(case.build()) == {"d_self_attn.o_proj.weight"}


def test_a_call_that_differs_from_the_first_in_one_bit_is_noticed(emulated, driver):
    built = LINEAR.build()
    assert not wrong_outputs(built)

    def flip(launch):
        emulate(launch)
        if (corner := backward_result(launch)) is not None:
            corner.view(torch.int16)[0] ^= 1

    driver.on_launch = flip
    assert wrong_outputs(built) >= {"d_x", "d_weight"}


@needs_models
def test_a_step_whose_attention_is_skipped_is_noticed(emulated, driver):
    assert not wrong_outputs(DECODING.build())
    driver.on_launch = lambda x: None if x.kernel.name.startswith("attention_") else emulate(x)
    assert wrong_outputs(DECODING.build()) == {"out", "keys", "values"}


@pytest.mark.parametrize("stray", [0.0, torch.nan, torch.inf])
def test_one_stray_element_in_a_million_is_the_one_named(stray):
    exact = torch.ones(1000, 1000, dtype=torch.float64)
    found = exact.bfloat16()
    found[7, 9] = stray
    assert (~is_near(found, exact, LINEAR.tolerance)).nonzero().tolist() == [[7, 9]]
