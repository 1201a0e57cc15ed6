"""The experts' decode path. `test_untuned_kernels` runs its kernels' edge cases."""

import itertools

import pytest
import torch
from support import packs
from support.operands import slow_copy

from quack_aot import batch_invariant, experts_func, trace_kernel
from quack_aot.core.decode import MAX_CHOICES, MAX_SUMS_BYTES
from quack_aot.ops.experts.decode import decode_experts
from quack_aot.ops.experts.layer_definition import define
from quack_aot.ops.experts.layer_spec import ExpertOptions
from quack_aot.ops.experts.order import order_by_expert
from quack_aot.planning.experts.decode import MAX_TOKENS, down_split
from quack_aot.runtime.chain import Steps
from quack_aot.testing import tensors
from quack_aot.testing.cases import edge_cases, first_wrong
from quack_aot.testing.views import View

if packs.ARCH != "sm_90a":
    pytest.skip("only Hopper has these kernels", allow_module_level=True)
SWIGLU = ExpertOptions("swiglu")
each_order = pytest.mark.parametrize("order", ["n", "t"])
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
on_cuda = pytest.mark.parametrize("make", [CUDA], indirect=True)


def layer(make, tokens, order="n", hidden=72, width=136, experts=4, top_k=3):
    """The arguments of `experts_func`."""
    index = torch.randint(experts, (tokens, top_k), generator=make.generator, device=make.device)
    return {
        "x": make.normal(tokens, hidden),
        "top_k_index": index,
        "top_k_weights": make.normal(tokens, top_k),
        "weight1": make.normal(experts, 2 * width, hidden, view=View(order)).mul_(hidden**-0.5),
        "weight2": make.normal(experts, hidden, width, view=View(order)).mul_(width**-0.5),
    }


def steps_of(make):
    return Steps(torch.device(make.device), invariant=False)


def decoded(make, inputs, store_preact=False):
    return decode_experts(steps_of(make), inputs, SWIGLU, store_preact)


def assert_near_definition(found, inputs):
    expected = define(inputs, SWIGLU) + inputs.get("plus", 0)
    assert (found - expected).abs().max() < 2**-6 * expected.abs().max()


def test_the_definition_passes_the_kernels_cases(monkeypatch):
    monkeypatch.setattr(tensors, "DEVICE", "cpu")
    torch.manual_seed(0)
    assert first_wrong(edge_cases("decode_up_nt_bf16")) is None


@pytest.mark.parametrize("make", ["emulated", CUDA], indirect=True)
@each_order
def test_a_tokens_bits_depend_on_no_other_token(make, order):
    """With the others, the last token is in its experts' second batch, beside rows of NaN."""
    inputs = layer(make, 11, order)
    inputs["plus"] = make.normal(11, 72, dtype=torch.float32)
    inputs["top_k_index"][:] = torch.tensor([2, 0, 3])
    inputs["x"][:-1] = torch.nan
    alone = {name: x if name.startswith("weight") else x[-1:] for name, x in inputs.items()}
    found = decoded(make, alone)["out"]
    assert_near_definition(found, alone)
    assert torch.equal(decoded(make, inputs)["out"][-1:], found)


def test_the_preact_lies_in_the_grouped_rows_and_changes_no_bit(make):
    inputs = layer(make, 6, hidden=16, width=8)
    inputs["top_k_index"][::2, 1] = torch.tensor([-1, 4, 2**32])
    inputs["x"], inputs["weight1"] = make.ints(6, 16), make.ints(4, 16, 16)
    index, found = inputs["top_k_index"], decoded(make, inputs, store_preact=True)
    assert torch.equal(found["out"], decoded(make, inputs)["out"])
    rows = order_by_expert(steps_of(make), index, inputs["top_k_weights"], 4).rows
    tokens, places = torch.where(rows >= 0)
    expected = (inputs["weight1"][index[tokens, places]] * inputs["x"][tokens, None]).sum(-1)
    assert len(tokens) == 15 and torch.equal(found["preact"][rows[tokens, places]], expected)


def test_an_expert_that_nobody_chose_is_not_read(make):
    inputs = layer(make, 2, hidden=16, width=8)
    inputs["top_k_index"][:] = torch.tensor([1, -1, 2])
    for name in "weight1", "weight2":
        inputs[name][::3] = torch.nan
    assert_near_definition(decoded(make, inputs)["out"], inputs)


@pytest.mark.parametrize("make", ["cpu"], indirect=True)
class TestPlans:
    @staticmethod
    def decodes(inputs):
        with trace_kernel("layer") as launched:
            experts_func(**inputs)
        return [x.kernel.split("_")[:2] for x in launched] == [["decode", "up"], ["decode", "down"]]

    def test_few_tokens_take_two_launches_and_many_do_not(self, stand_in, make):
        assert self.decodes(layer(make, 1)) and self.decodes(layer(make, MAX_TOKENS, experts=24))
        assert not self.decodes(layer(make, MAX_TOKENS + 1, experts=64))
        assert not self.decodes(layer(make, 2, top_k=MAX_CHOICES // 2 + 1))

    def test_few_experts_or_transposed_weights_change_paths_sooner(self, stand_in, make):
        assert self.decodes(layer(make, 16)) and not self.decodes(layer(make, 17))
        assert self.decodes(layer(make, 2, "t")) and not self.decodes(layer(make, 3, "t"))

    def test_an_unaligned_input_is_copied_but_never_a_weight(self, stand_in, make):
        inputs = layer(make, 2)
        assert self.decodes(inputs | {"x": make.normal(2, 72, view=View(offset=1))})
        assert not self.decodes(inputs | {"weight2": make.normal(4, 72, 136, view=View(offset=1))})
        assert not self.decodes(layer(make, 2, width=12))

    def test_the_number_of_tokens_decides_nothing_when_batch_invariant(self, stand_in, make):
        with batch_invariant():
            assert not self.decodes(layer(make, 1))

    def test_too_many_tokens_are_refused(self, stand_in, make):
        with pytest.raises(ValueError, match="no decode kernel for 300 choices"):
            decoded(make, layer(make, 100))


@pytest.mark.parametrize("layout", ["nt", "nn"])
def test_the_second_kernels_sums_fit_its_shared_memory(layout):
    kernel = packs.shipped().kernels[f"decode_down_{layout}_bf16"]
    for hidden, top_k in itertools.product((8, 2048, 2880, 4096, 16384), range(1, MAX_CHOICES + 1)):
        split = down_split(packs.h100(), kernel, hidden, 2**16, top_k)
        choices = min(MAX_TOKENS, MAX_CHOICES // top_k) * top_k
        share = kernel.metadata["tile_n"] // split.cluster
        assert 4 * choices * split.parts * share <= MAX_SUMS_BYTES


@on_cuda
@each_order
def test_a_replayed_graph_follows_the_routing(make, order):
    inputs, graph = layer(make, 16, order, 2048, 768, 16, 8), torch.cuda.CUDAGraph()
    decoded(make, inputs)
    with torch.cuda.graph(graph):
        results = [decoded(make, inputs)["out"] for _ in range(3)]
    for low, high in (0, 16), (5, 6), (-16, 32):
        inputs["top_k_index"].random_(low, high, generator=make.generator)
        graph.replay()
        assert_near_definition(results[0], inputs)
        assert all(torch.equal(x, results[0]) for x in results)


@on_cuda
def test_what_the_previous_kernel_writes_last_is_read(make):
    inputs = layer(make, 8, hidden=256)
    produce, _ = slow_copy(make, inputs["x"])
    for _ in range(2):  # the first round makes the plans, so the second's launches are close
        inputs["x"].fill_(torch.nan)
        produce()
        found = decoded(make, inputs)["out"]
    assert_near_definition(found, inputs)
