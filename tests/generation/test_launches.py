"""Which kernels a step launches, on the fake driver and on a GPU."""

import pytest
import torch
from support import packs
from support.generation import (
    Calls,
    assert_steps_alike,
    compare,
    next_ids,
    patched,
    prefilled,
    sides,
    step,
)

from quack_aot.patching import cards

pytestmark = packs.on_hopper
DENSE = ["linear", "attention", "linear", "linear", "linear"]
LAUNCHES = {
    "llama": DENSE,
    "phi3": DENSE,
    "gemma3_text": [*DENSE, "linear"],
    "qwen3_moe": [*DENSE[:4], "routing", "decode", "decode"],
}


@pytest.fixture(params=["fake", pytest.param("cuda", marks=pytest.mark.gpu)])
def build(request):
    """The fake driver computes nothing, so it comes only after the checks of `patch`."""

    def build(family, **options):
        model = patched(family, "cpu" if request.param == "fake" else "cuda", **options)
        if request.param == "fake":
            request.getfixturevalue("stand_in")
        return model

    return build


@pytest.mark.parametrize("family", LAUNCHES)
def test_the_launches_of_a_step(family, build, monkeypatch):
    model, calls = build(family), Calls(monkeypatch)
    step(model, prefilled(model, "static"), next_ids(model))
    kinds = [name.partition("_")[0] for name in calls.kernels]
    assert kinds == ["prologue", *LAUNCHES[family] * 2, "linear"]


@pytest.mark.parametrize(
    ("family", "kind", "by_layer"),
    [("gemma3_text", "dynamic", False), ("gpt_oss", "static", True)],
)
def test_interpreted_steps(family, kind, by_layer, emulated, monkeypatch):
    compare(family, "cpu", kind, Calls(monkeypatch), True, by_layer, steps=2)


def test_interpreted_layers_share_their_buffers(emulated, monkeypatch):
    model, original, _ = sides("llama", num_hidden_layers=5)
    calls = Calls(monkeypatch)
    assert_steps_alike(model, original, prefilled(original), next_ids(model))
    assert calls.take()["layer"] == 5


def test_heads_that_have_no_kernel_take_the_two_halves(build, monkeypatch):
    model, calls = build("llama", head_dim=24), Calls(monkeypatch)
    step(model, cache := prefilled(model), next_ids(model))
    assert "layer" not in calls.take() and cache.get_seq_length() == 5


def test_a_card_whose_table_is_estimated_keeps_its_own_step(stand_in, monkeypatch):
    calls, model = Calls(monkeypatch), patched()
    cache = prefilled(model)
    monkeypatch.setattr(cards, "fuses_whole_layers", lambda gpu: False)
    step(model, cache, next_ids(model))
    assert not calls.take()


@pytest.mark.gpu
def test_a_step_launches_nothing_of_pytorchs():
    model = patched("qwen3", "cuda")
    cache, ids = prefilled(model, "static"), next_ids(model)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        step(model, cache, ids)
        torch.cuda.synchronize()
    assert sum(x.device_type.name == "CUDA" for x in trace.events()) == 12
