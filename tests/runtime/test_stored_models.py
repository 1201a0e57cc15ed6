"""Models that release dfc304d stored open, and give the results that they gave then."""

import pytest
import torch
from support import packs
from support.patching import count_calls
from torch import nn

from quack_aot import GemmConfig, unpatch


def load(name):
    return torch.load(packs.RELEASED / name, weights_only=False)


def test_our_layers_and_a_config():
    (layers, config), results = load("layers.pt"), load("results.pt")
    assert torch.equal(layers(results["x"]), results["layers"])
    assert config == GemmConfig(tile_m=128, tile_n=256, cluster_m=2)


def test_a_patched_model(monkeypatch):
    model, results, calls = load("patched.pt"), load("results.pt"), count_calls(monkeypatch)
    if model[0].eps is None and nn.RMSNorm(1).bfloat16()(torch.full((1,), 0.01).bfloat16()) < 0.5:
        pytest.skip("this torch's RMSNorm has another default eps, which a patched one follows")
    assert torch.equal(model(results["x"]), results["patched"])
    assert calls == {"norm": 2, "linear_func": 1}
    unpatch(model)
    assert list(map(type, model)) == [nn.RMSNorm, nn.Linear, nn.LayerNorm]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.13 exported it")
def test_an_exported_program():
    program, results = torch.export.load(packs.RELEASED / "layers.pt2"), load("results.pt")
    assert torch.equal(program.module()(results["x"]), results["layers"])
