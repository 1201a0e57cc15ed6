"""`experts_func` under autocast, checkpoints, tracers and PyTorch's other modes."""

import contextlib
import functools
import io
from types import SimpleNamespace

import pytest
import torch
from support import layers, packs
from support.experts_layer import FEW, MANY, assert_same, check, formula, operands, outcome
from support.layers import Seen, assert_near, leaf, wide
from support.operands import Operands
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import checkpoint as checkpoints
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from quack_aot import MoE, experts_func
from quack_aot.nn import experts
from quack_aot.ops.experts import layer_passes
from quack_aot.runtime import collectives

pytestmark = packs.on_hopper
real, compiled = layers.real, layers.compiled
ALL = ("bias1", "bias2", "plus")
on_both_paths = pytest.mark.parametrize("tokens", [MANY, FEW])


@pytest.fixture
def kinds(monkeypatch):
    """Of the passes that run."""
    found, launch = [], layer_passes.launch
    monkeypatch.setattr(layer_passes, "launch", lambda x, y: found.append(x.kind) or launch(x, y))
    return found


def checkpointed(function=experts_func, **options):
    return lambda **given: checkpoint(function, use_reentrant=False, **options, **given)


@on_both_paths
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("recompute", [False, True])
def test_autocast_gives_fp32_weights_unrounded_gradients(real, recompute, dtype, tokens):
    tensors = operands(real, tokens, ALL, dtype=dtype)
    tensors = {y: leaf(x.float()) if x.requires_grad else x for y, x in tensors.items()}
    function = torch.autocast(real.device, dtype)(experts_func)
    found = check(tensors, function, recompute=recompute)
    assert not any(
        torch.equal(found[y], found[y].to(dtype).float()) for y in ("weight1", "weight2")
    )
    assert_same(outcome(tensors, checkpointed(function), recompute=recompute), found)
    del tensors["plus"]
    assert function(**tensors).dtype == dtype


@on_both_paths
def test_a_checkpoint_gives_the_same_bits_and_skips_the_second_gemm(real, kinds, tokens):
    tensors = operands(real, tokens, ALL)
    expected = outcome(tensors)
    kinds.clear()
    assert_same(outcome(tensors, checkpointed()), expected)
    assert kinds == ["start", "end", "start", "backward"]


@pytest.mark.parametrize("saves", [False, True])
def test_a_selective_policy_sees_pytorchs_grouped_gemm(kinds, saves):
    tensors, aten = operands(Operands("cpu")), torch.ops.aten
    saved = [getattr(aten, "_grouped_mm", aten.mm).default] if saves else [aten.bmm.default]
    contexts = functools.partial(checkpoints.create_selective_checkpoint_contexts, saved)
    found = outcome(tensors, checkpointed(context_fn=contexts))
    assert kinds.count("start") == (1 if saves else 2)
    assert_same(found, outcome(tensors))


@pytest.mark.parametrize(
    "frozen", [(), ("weight2", "bias2"), ("x", "weight1", "bias1", "top_k_weights")], ids=str
)
def test_a_large_backward_pass_in_parts_gives_the_same_bits(real, kinds, monkeypatch, frozen):
    tensors = {y: x.detach() if y in frozen else x for y, x in operands(real, optional=ALL).items()}
    expected = outcome(tensors)
    monkeypatch.setattr(experts, "MAX_PLANNED_ELEMENTS", 0)
    kinds.clear()
    assert_same(outcome(tensors), expected)
    assert kinds == ["forward", "inner", *["backward"] * (1 if frozen else 2)]


def test_a_large_backward_pass_is_compiled_and_counted(real, compiled, kinds, monkeypatch):
    tensors = operands(real, optional=ALL)
    expected = outcome(tensors)
    monkeypatch.setattr(experts, "MAX_PLANNED_ELEMENTS", 0)
    assert_same(outcome(tensors, compiled(experts_func, "aot_eager")), expected)
    assert "inner" in kinds
    with FlopCounterMode(display=False) as counter:
        outcome(tensors)
    assert counter.get_total_flops() == 9 * 2 * (MANY * 2) * 32 * 16


def test_a_large_backward_pass_frees_what_it_has_used(real, monkeypatch):
    storages, alive, launch = {}, [], layer_passes.launch

    def watched(call, tensors):
        alive.append({name for name, x in storages.items() if not x.expired()})
        results = launch(call, tensors)
        for name in results.keys() & {"preact", "d_preact"}:
            storages[name] = StorageWeakRef(results[name].untyped_storage())
        return results

    monkeypatch.setattr(layer_passes, "launch", watched)
    monkeypatch.setattr(experts, "MAX_PLANNED_ELEMENTS", 0)
    experts_func(**operands(real)).sum().backward()
    assert alive == [set(), {"preact"}, {"d_preact"}, set()]


def test_hooks_that_copy_what_is_saved(real):
    tensors = operands(real, optional=ALL)
    with torch.autograd.graph.save_on_cpu():
        found = outcome(tensors)
    assert_same(found, outcome(tensors))


@pytest.mark.parametrize("through_hooks", [False, True])
def test_a_changed_input_is_an_error_but_a_changed_plus_is_not(through_hooks):
    tensors = operands(Operands("cpu"), optional=("plus",))
    tensors |= {name: tensors[name] * 1 for name in ("x", "plus")}
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x)
    with hooks if through_hooks else contextlib.nullcontext():
        total = experts_func(**tensors).sum()
    tensors["plus"].add_(1)
    total.backward(retain_graph=True)
    tensors["x"].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_fused_accumulation_adds_in_place(make, dtype):
    tensors = operands(make, optional=("weight_up",), hidden=16, width=8, experts=2, top_k=1)
    names = "weight1", "weight_up", "weight2"
    tensors |= {name: leaf(tensors[name].to(dtype)) for name in names}

    def step():
        with torch.autocast(make.device, torch.bfloat16):
            experts_func(**tensors, fuse_grad_accum=True).sum().backward()

    step()
    once = {name: tensors[name].grad.clone() for name in names}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    for name in names:
        assert_near(tensors[name].grad, 2 * once[name])
    added = [x for x in profile.events() if x.name == "aten::add_" and x.cpu_parent]
    assert sum("AccumulateGrad" in x.cpu_parent.name for x in added) == 2  # x's and the router's


def test_a_second_derivative_and_a_batch_of_gradients(real):
    def penalty(function):
        def first_derivative(x, **others):
            out = function(x, **others)
            return torch.autograd.grad(out, x, torch.ones_like(out), create_graph=True)[0]

        return first_derivative

    tensors = operands(real, optional=("bias1",))
    widened = {y: wide(x) if x.requires_grad else x for y, x in tensors.items()}
    found, expected = outcome(tensors, penalty(experts_func)), outcome(widened, penalty(formula))
    for name in expected:
        assert_near(found[name], expected[name])
    out, grads = experts_func(**tensors), real.ints(2, MANY, 32)
    gradient = functools.partial(torch.autograd.grad, out, tensors["x"], retain_graph=True)
    assert_near(gradient(grads, is_grads_batched=True)[0][1], gradient(grads[1])[0])


@pytest.mark.parametrize(
    ("frozen", "recompute", "products"),
    [((), False, 9), ((), True, 11), (("weight1", "weight2"), False, 6)],
)
def test_flops_are_counted(frozen, recompute, products):
    tensors = {y: x.detach() if y in frozen else x for y, x in operands(Operands("cpu")).items()}
    with FlopCounterMode(display=False) as counter:
        outcome(tensors, recompute=recompute)
    assert counter.get_total_flops() == products * 2 * (MANY * 2) * 32 * 16


def test_a_mode_sees_only_our_operators_and_changes_no_bit(real):
    tensors = operands(real, optional=ALL)
    with Seen() as seen:
        found = outcome(tensors)
    assert seen.names == ["experts_pass", "experts_end", "experts_pass"]
    assert_same(found, outcome(tensors))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_compiled_graph_serves_any_number_of_tokens(real, compiled, backend):
    function, options = compiled(experts_func, backend), {"activation": "swiglu_oai", "limit": 2.0}
    for tokens in (MANY, FEW, 77):
        tensors = operands(real, tokens, ALL)
        tensors["weight2"] = leaf(tensors["weight2"].mT.contiguous().mT)
        for name in ("x", "top_k_index", "top_k_weights", "plus"):
            torch._dynamo.mark_dynamic(tensors[name], 0)
        assert_same(outcome(tensors, function, **options), outcome(tensors, **options))


def test_a_compiled_module_under_autocast_and_a_checkpoint(real, compiled):
    layer, x = MoE(32, 16, 4, 2, bias=True, device=real.device), real.normal(2, 20, 32).float()

    def step(x):
        with torch.autocast(real.device, torch.bfloat16):
            return checkpoint(layer, x, use_reentrant=False).float().square().sum()

    found, expected = (
        torch.autograd.grad(f(x), [*layer.parameters()]) for f in (compiled(step), step)
    )
    assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("decomposes", [False, True])
def test_an_exported_module_is_saved_and_loaded(decomposes):
    layer, x = MoE(32, 16, 4, 2, dtype=torch.bfloat16), Operands("cpu").normal(MANY, 32).clone()
    tokens, file = torch.export.Dim("tokens", min=2), io.BytesIO()
    program = torch.export.export(layer, (x,), dynamic_shapes=({0: tokens},))
    torch.export.save(program.run_decompositions() if decomposes else program, file)
    file.seek(0)
    assert torch.equal(torch.export.load(file).module()(x[:FEW]), layer(x[:FEW]))


def test_beside_collectives_its_gemms_take_the_dynamic_scheduler(stand_in, driver, monkeypatch):
    def tickets():
        driver.launches.clear()
        outcome(operands(Operands("cpu"), 2048, hidden=256, width=128, experts=8, top_k=1))
        return [bool(x.params["ticket"]) for x in driver.launches if "ticket" in x.params]

    alone = tickets()
    monkeypatch.setattr(collectives.C10D._world, "default_pg", SimpleNamespace(size=lambda: 2))
    assert not all(alone) and tickets() == [True] * 6
