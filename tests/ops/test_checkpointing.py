"""Selective activation checkpointing saves our GEMMs wherever it would save PyTorch's."""

import collections
import copy
import functools
import importlib
import sys

import pytest
import torch
import torch.nn.functional as F
from support.operands import Operands
from support.patching import DEVICES, assert_as_accurate, traces_transformers
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import quack_aot
from quack_aot import gemm, gemm_act, gemm_add, linear_func, mlp_func
from quack_aot.core.imports import after_import
from quack_aot.nn.launch import LayerGemm
from quack_aot.ops.checkpointing import PRODUCTS, counts_as, linear_product
from quack_aot.ops.gemm.op import GemmOp
from quack_aot.ops.gemm.plain import GEMM
from quack_aot.ops.registration import primitive
from quack_aot.runtime import launch
from quack_aot.runtime.chain import Chain

aten, ours = torch.ops.aten, torch.ops.quack_aot
MM, ADDMM, BMM = aten.mm.default, aten.addmm.default, aten.bmm.default
SAVE, RECOMPUTE = CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_RECOMPUTE


@pytest.fixture
def runs(monkeypatch):
    """Each op with GEMMs that has run, by whatever way it was called."""
    ops, real = [], launch.prepare

    def prepare(op, *key):
        if isinstance(op, (GemmOp, LayerGemm, Chain)):
            ops.append(op)
        return real(op, *key)

    prepare.cache_clear = real.cache_clear
    monkeypatch.setattr(launch, "prepare", prepare)
    for module in (quack_aot.nn.linear, quack_aot.nn.mlp):  # a plan would hide its GEMMs
        monkeypatch.setattr(module, "fits_a_plan", lambda *_: False)
    return ops


def selective(function, make_policy):
    """`make_policy` gives a list of ops or a function, anew for each pass."""

    def contexts():
        return create_selective_checkpoint_contexts(make_policy())

    return lambda *inputs: checkpoint(function, *inputs, use_reentrant=False, context_fn=contexts)


def backward_of(function, inputs, runs):
    """The gradients, and how many GEMMs the backward pass ran."""
    loss = function(*inputs).float().sum()
    runs.clear()
    return torch.autograd.grad(loss, inputs), len(runs)


def recomputed(function, inputs, make_policy, runs, wrap=lambda x: x):
    """How many GEMMs checkpointing adds to the backward pass. It must change no gradient."""
    expected, least = backward_of(wrap(function), inputs, runs)
    found, count = backward_of(wrap(selective(function, make_policy)), inputs, runs)
    assert all(map(torch.equal, found, expected))
    return count - least


def leaves(make, *shapes):
    return [make.ints(*shape).clone().requires_grad_() for shape in shapes]


def then_sine(function):
    """The sine saves its input, so the backward pass needs the result."""
    return lambda *inputs: function(*inputs).sin()


def swiglu(x, gate, up, down):
    return mlp_func(x, gate, down, "swiglu", weight_up=up)


def swiglu_in_pytorch(x, gate, up, down):
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


X, W, BATCH = (2, 5, 16), (24, 16), (2, 16, 24)
TWINS = {
    "gemm": (gemm, torch.matmul, [(5, 16), (16, 24)]),
    "shared B": (gemm, torch.matmul, [X, (16, 24)]),
    "batched": (gemm, torch.matmul, [X, BATCH]),
    "residual": (gemm_add, lambda a, b, c: a @ b + c, [(5, 16), (16, 24), (5, 24)]),
    "linear": (linear_func, F.linear, [X, W]),
    "linear with a bias": (linear_func, F.linear, [X, W, (24,)]),
    "mlp": (swiglu, swiglu_in_pytorch, [X, W, W, (16, 24)]),
}


@pytest.mark.parametrize("name", TWINS)
def test_a_policy_is_shown_the_products_that_pytorch_runs(name):
    def shown(function):
        def policy(context, op, *args, **kwargs):
            if op in (MM, ADDMM, BMM):
                out = getattr(context, "op_output", None)
                seen.append((op, [(x.shape, x.dtype) for x in (*args, out) if x is not None]))
            return RECOMPUTE

        seen = []
        selective(function, lambda: policy)(*leaves(Operands("cpu"), *shapes))
        return seen

    function, twin, shapes = TWINS[name]
    assert shown(function) == shown(twin) != []


@pytest.mark.parametrize(
    ("name", "op", "count"),
    [("gemm", MM, 1), ("batched", BMM, 1), ("linear with a bias", ADDMM, 1), ("mlp", MM, 2)],
)
def test_a_list_saves_the_gemms_that_it_would_in_pytorch(make, runs, name, op, count):
    function, _, shapes = TWINS[name]
    function, inputs = then_sine(function), leaves(make, *shapes)
    others = [x for x in (MM, ADDMM, BMM) if x is not op]
    assert recomputed(function, inputs, lambda: [op], runs) == 0
    assert recomputed(function, inputs, lambda: others, runs) == count


def layers(x, *weights):
    for weight in weights:
        x = linear_func(x, weight).sin()
    return x


THREE_LAYERS = X, (24, 16), (32, 24), (8, 32)


def every_other(*counted):
    def policy(context, op, *args, **kwargs):
        counts[context.is_recompute] += op in counted
        return op in counted and counts[context.is_recompute] % 2 == 1

    counts = collections.Counter()
    return policy


def but_for_shape(context, op, *args, **kwargs):
    return SAVE if op is MM and args[1].shape != (24, 32) else RECOMPUTE


def must_recompute_others(context, op, *args, **kwargs):
    return SAVE if op is MM else CheckpointPolicy.MUST_RECOMPUTE


def ours_apart(context, op, *args, **kwargs):
    return CheckpointPolicy.MUST_RECOMPUTE if op is ours.gemm.default else op is MM


POLICIES = {
    "a list": (lambda: [MM], 0),
    "an empty list": (list, 3),
    "every other mm": (lambda: every_other(MM), 1),
    "by the weight's shape": (lambda: but_for_shape, 1),
    "others must be recomputed": (lambda: must_recompute_others, 0),
    "all but mm": (lambda: lambda context, op, *args, **kwargs: op is not MM, 3),
    "a list of ours": (lambda: [ours.gemm.default], 0),
    "every other of either": (lambda: every_other(MM, ours.gemm.default), 1),
    "mm but not ours": (lambda: ours_apart, 3),
}


@pytest.mark.parametrize("name", POLICIES)
def test_each_kind_of_policy(runs, name):
    policy, count = POLICIES[name]
    assert recomputed(layers, leaves(Operands("cpu"), *THREE_LAYERS), policy, runs) == count


def compiled(function, **options):
    """With Inductor's partitioner, and none of its kernels."""
    backend = aot_autograd(
        fw_compiler=lambda graph, _: make_boxed_func(graph),
        partition_fn=min_cut_rematerialization_partition,
    )
    return torch.compile(function, backend=backend, fullgraph=True, **options)


@pytest.mark.parametrize(
    ("name", "dynamic"),
    [
        ("a list", True),
        ("an empty list", False),
        ("every other mm", False),
        ("a list of ours", False),
    ],
)
def test_policies_hold_under_the_compiler(runs, name, dynamic):
    def contexts():
        return create_selective_checkpoint_contexts(policy())

    def checkpointed(*inputs):
        return checkpoint(layers, *inputs, use_reentrant=False, context_fn=contexts)

    torch.compiler.reset()
    (policy, count), inputs = POLICIES[name], leaves(Operands("cpu"), *THREE_LAYERS)
    expected, least = backward_of(layers, inputs, runs)
    found, ran = backward_of(compiled(checkpointed, dynamic=dynamic), inputs, runs)
    assert ran - least == count and all(map(torch.equal, found, expected))


@pytest.mark.parametrize(("budget", "count"), [(1.0, 0), (0.5, 1)])
def test_the_compiler_recomputes_no_more_gemms_than_it_would_of_pytorchs(runs, budget, count):
    """The counts are those of `F.linear`."""
    torch.compiler.reset()
    inputs = leaves(Operands("cpu"), (512, 32), *[(32, 32)] * 6)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        assert backward_of(compiled(layers), inputs, runs)[1] == 2 * 6 + count


def test_a_fused_gemm_keeps_a_counting_policy_in_step(runs):
    """PyTorch would save the gate's product and down's, and recompute up's."""
    inputs = leaves(Operands("cpu"), *TWINS["mlp"][2])
    assert recomputed(then_sine(swiglu), inputs, lambda: every_other(MM), runs) == 0


def test_an_epilogue_with_no_product_is_no_gemm(runs):
    def activated(pre):
        return gemm_act(pre.new_empty(5, 0), pre.new_empty(0, 24), pre, activation="relu")[1].sin()

    assert recomputed(activated, leaves(Operands("cpu"), (5, 24)), lambda: [MM], runs) == 1


@pytest.mark.skipif(not hasattr(aten, "_grouped_mm"), reason="this torch has no grouped GEMM")
def test_groups_count_as_the_grouped_gemm(runs):
    function = then_sine(functools.partial(gemm, cu_seqlens_m=torch.tensor([0, 2, 5])))
    inputs = leaves(Operands("cpu"), (5, 16), BATCH)
    assert recomputed(function, inputs, lambda: [aten._grouped_mm.default], runs) == 0
    assert recomputed(function, inputs, lambda: [MM, BMM], runs) == 1


def test_a_gemm_that_writes_to_its_argument_is_never_skipped(runs):
    a, b = Operands("cpu").pair(5, 24, 16)

    def function(x):
        return x * gemm(a, b, out=torch.zeros_like(x))

    assert recomputed(function, leaves(Operands("cpu"), (5, 24)), lambda: [MM], runs) == 1
    with pytest.raises(ValueError, match="writes to an argument"):
        counts_as(GEMM.operators["gemm_out"], lambda given: [])


def test_another_operator_can_be_declared(runs):
    def real(x, weight):
        runs.append("projection")
        return F.linear(x, weight)

    schema = "projection_of_a_test(Tensor x, Tensor weight) -> Tensor"
    operator, make = primitive(schema, real=real, fake=F.linear), Operands("cpu")
    x, weight = make.ints(*X), make.ints(*W)
    test = lambda y: y * operator(x, weight), leaves(make, (2, 5, 24)), lambda: [MM], runs
    assert recomputed(*test) == 1
    counts_as(operator, lambda given: [linear_product(given["x"], given["weight"])])
    assert recomputed(*test) == 0


def test_a_rule_waits_for_its_module_to_be_imported(tmp_path, monkeypatch):
    (tmp_path / "imported_later.py").write_text("VALUE = 3")
    monkeypatch.syspath_prepend(tmp_path)
    seen = []
    after_import("imported_later", lambda module: seen.append(module.VALUE))
    assert not seen and "imported_later" not in sys.modules
    importlib.import_module("imported_later")
    after_import("imported_later", lambda module: seen.append(-module.VALUE))
    assert seen == [3, -3] and sys.modules.pop("imported_later")


@pytest.fixture
def side_effects():
    """The attention of newer transformers sets a global, which the compiler will not checkpoint."""
    config, flag = torch._dynamo.config, "skip_fwd_side_effects_in_bwd_under_checkpoint"
    with config.patch({flag: True} if hasattr(config, flag) else {}):
        yield


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=traces_transformers)])
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_a_patched_model(device, compiles, runs, side_effects):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        hidden_size=64,
        intermediate_size=96,
        num_attention_heads=2,
        num_hidden_layers=1,
        vocab_size=48,
    )
    torch.manual_seed(0)
    torch.compiler.reset()
    original = transformers.LlamaForCausalLM(config).to(device, torch.bfloat16).train()
    tokens = torch.randint(48, (2, 9), device=device)

    def step(model, saved=None):
        if saved is not None:
            contexts = functools.partial(create_selective_checkpoint_contexts, saved)
            model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
        call = compiled(model) if compiles and saved else model
        loss = call(input_ids=tokens, labels=tokens, use_cache=False).loss
        runs.clear()
        return torch.autograd.grad(loss, list(model.parameters())), len(runs)

    quack_aot.patch(patched := copy.deepcopy(original))
    least = step(patched, list(PRODUCTS))[1]  # every operator of ours that has a GEMM, by name
    assert step(patched, [])[1] > least > 0
    found, count = step(patched, [MM])
    assert count == least
    exact = step(copy.deepcopy(original).float())[0]
    for gradients in zip(found, step(original)[0], exact, strict=True):
        assert_as_accurate(*gradients)
