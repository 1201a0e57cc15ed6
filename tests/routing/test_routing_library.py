"""`topk` and `route` under `torch.compile`, export, autocast and checkpointing."""

import pytest
import torch
from support import layers
from support.layers import leaf, results
from torch.utils.checkpoint import checkpoint

from quack_aot import topk
from quack_aot.ops.experts.router import Routing, route

real, compiled = layers.real, layers.compiled


class EveryWay(torch.nn.Module):
    def forward(self, x, bias):
        weights, index = route(x, Routing(3, "sigmoid", True, 4, 2, 2.5), bias, dtype=torch.float32)
        values, places = topk(x[None], 5)
        return weights * index, values * places, topk(x, 2, softmax=True)[0]


def inputs(make, tokens):
    return [leaf(make.normal(tokens, 24, dtype=torch.float16).clone()), make.normal(24).clone()]


def assert_as_eager(function, tensors):
    expected = results(EveryWay(), tensors)
    torch.testing.assert_close(results(function, tensors), expected, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_graph_serves_any_number_of_tokens(real, compiled, backend):
    ours = compiled(EveryWay(), backend, dynamic=True)
    for tokens in 6, 11:
        assert_as_eager(ours, inputs(real, tokens))


@pytest.mark.parametrize("strict", [True, False])
def test_export_keeps_the_operator_and_its_gradient(real, strict):
    shapes, example = ({0: torch.export.Dim("tokens")}, None), [x.detach() for x in inputs(real, 6)]
    program = torch.export.export(EveryWay(), (*example,), dynamic_shapes=shapes, strict=strict)
    assert "quack_aot.route." in str(program.graph)
    assert_as_eager(program.module(), inputs(real, 9))


def test_autocast_rounds_nothing(real):
    x = leaf(real.normal(5, 24, dtype=torch.float32))
    expected = results(EveryWay(), [x, None])
    with torch.autocast(real.device, torch.bfloat16):
        torch.testing.assert_close(results(EveryWay(), [x, None]), expected, rtol=0, atol=0)


def test_checkpointing_gives_the_same_bits(real):
    tensors = inputs(real, 5)
    found = results(lambda *x: checkpoint(EveryWay(), *x, use_reentrant=False), tensors)
    assert all(map(torch.equal, found, results(EveryWay(), tensors)))


def test_logits_that_changed_before_the_backward_pass_are_noticed(real):
    logits = 2 * inputs(real, 5)[0]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
        values, _ = topk(logits, 2, softmax=True)
    logits.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        values.sum().backward()


def test_inference_mode_and_the_meta_device(real):
    tensors = inputs(real, 5)
    expected = EveryWay()(*tensors)
    with torch.inference_mode():
        assert all(map(torch.equal, EveryWay()(*tensors), expected))
    found = EveryWay()(*(x.to("meta") for x in tensors))
    assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in expected]
