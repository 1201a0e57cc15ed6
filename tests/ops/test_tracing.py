"""A traced call means what an eager one does: its mode, its outputs, its dtypes and its FLOPs."""

import subprocess
import sys

import pytest
import torch
from support import layers, packs
from support.forms import each_form, forms_where
from support.layers import leaf
from support.operands import Operands, assert_exact, exact
from support.patching import DEVICES, Gated
from support.row_ops import targets
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import quack_aot
from quack_aot import batch_invariant, gemm, gemm_act, gemm_add_inplace, trace_kernel

real, compiled = layers.real, layers.compiled
launching = pytest.mark.parametrize(
    "make", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)

traces_with = pytest.mark.skipif(
    torch.__version__ < "2.7", reason="this torch breaks the graph at a `contextmanager`"
)


class EveryOp(nn.Module):
    """Inside the mode and then outside. Each op launches other kernels in the two."""

    def forward(self, x, weight, down):
        with batch_invariant():
            inside = self.calls(x, weight, down)
        return *inside, *self.calls(x, weight, down)

    def calls(self, x, weight, down):
        target = torch.zeros(len(x), dtype=torch.long, device=x.device)
        return (
            gemm(x, weight.T),
            gemm_act(x, weight.T, activation="swiglu")[1],
            quack_aot.linear_func(x, weight),
            quack_aot.mlp_func(x, weight, down, "swiglu"),
            quack_aot.rmsnorm(x),
            quack_aot.softmax(x),
            quack_aot.cross_entropy(x, target),
            quack_aot.chunked_linear_cross_entropy(x, weight, target),
        )


def every_ops_inputs(make):
    return tuple(make.normal(*shape) / 8 for shape in ((2, 16384), (64, 16384), (8, 32)))


def kernels(function, *tensors):
    with trace_kernel("test") as launches:
        function(*tensors)
    return [(x.kernel, x.blocks) for x in launches]


@traces_with
@launching
@pytest.mark.parametrize("way", ["compile", "export", "strict export", "decomposed"])
def test_a_mode_that_starts_inside_a_traced_function(make, compiled, way):
    model, tensors = EveryOp(), every_ops_inputs(make)
    if way == "compile":
        traced = compiled(model)
    else:
        program = torch.export.export(model, tensors, strict=way == "strict export")
        traced = (program.run_decompositions() if way == "decomposed" else program).module()
    expected, outside = kernels(model, *tensors), kernels(model.calls, *tensors)
    assert expected != 2 * outside
    assert kernels(traced, *tensors) == expected


@launching
@pytest.mark.parametrize("first_inside", [False, True])
def test_a_compiled_function_follows_the_mode_around_it(make, first_inside):
    torch.compiler.reset()
    calls, tensors = EveryOp().calls, every_ops_inputs(make)
    traced = torch.compile(calls, backend="aot_eager", fullgraph=True)
    for inside in first_inside, not first_inside, first_inside:
        with batch_invariant() if inside else torch.enable_grad():
            assert kernels(traced, *tensors) == kernels(calls, *tensors)


@traces_with
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_a_row_alone_has_its_bits_in_a_compiled_function(real, backend):
    def function(x, weight):
        with batch_invariant():
            return gemm(x, weight.T, out_dtype=torch.float32)

    torch.compiler.reset()
    traced = torch.compile(function, backend=backend, fullgraph=True)
    x, weight = real.normal(64, 4096).clone(), real.normal(64, 4096).clone()
    assert torch.equal(traced(x[:1], weight), traced(x, weight)[:1])


@pytest.mark.gpu
def test_cuda_graphs_of_a_compiled_function_follow_the_mode():
    def function(x, weight):
        return gemm(x, weight.T, out_dtype=torch.float32)

    torch.compiler.reset()
    traced, make = torch.compile(function, mode="reduce-overhead"), Operands("cuda")
    x, weight = make.normal(8, 16384).clone(), make.normal(256, 16384).clone()
    outside = [traced(x, weight).clone() for _ in range(3)][-1]
    with batch_invariant():
        assert torch.equal(traced(x, weight), function(x, weight))
        assert not torch.equal(outside, function(x, weight))


def test_inductor_keeps_the_clones_around_a_callers_output(real, compiled):
    def call(a, w, o, h):
        gemm(a, w, out=o)
        old = o.clone()
        gemm(a, w.T, out=o)
        gemm_add_inplace(h, w, h.clone())
        return old, gemm_add_inplace(h, w, h.clone())

    a, w, h = (real.ints(16, 16).clone() for _ in range(3))
    o, before = torch.empty_like(a), h.clone()
    old, total = compiled(call, "inductor")(a, w, o, h)
    assert_exact(old, exact(a, w))
    assert_exact(o, exact(a, w.T))
    assert_exact(total, exact(before, w, before))
    assert_exact(h, before)


@each_form
def test_every_output_is_written_as_in_eager_mode(real, compiled, form):
    """Rows in no group too, which are left alone."""
    call = form.guarded(real, form.arguments(real, 24, 32, 128))
    if form.varlen == "m":
        call["cu_seqlens_m"] = call["cu_seqlens_m"].clamp(2, 20)
    found = []
    for function in form.run, compiled(form.run):
        outputs = {name: torch.full_like(call[name], 7) for name in form.outputs}
        function({name: x.clone() for name, x in call.items()} | outputs)
        found.append(list(outputs.values()))
    assert all(map(torch.equal, *found)) and all((x != 7).any() for x in found[0])


def test_a_compiled_output_of_the_wrong_shape_is_refused(compiled):
    a, b = Operands("cpu").pair(1, 8, 8)
    with pytest.raises(Exception, match=r"out has shape \(4, 8\)"):
        compiled(gemm)(a.clone(), b.clone(), a.new_empty(4, 8))


class Packaged(nn.Module):
    """It has every argument that AOTInductor has to pass: no request, one, a mode and dtypes."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), Gated(), nn.RMSNorm(32))

    def forward(self, x):
        h = self.layers(x)
        with batch_invariant():
            wide = gemm(h, h.T, out_dtype=torch.float32, split_k=1)
        return h, wide, *quack_aot.rmsnorm(h, residual=x, out_dtype=torch.float32, prenorm=True)


@pytest.mark.skipif(torch.__version__ < "2.8", reason="its AOTInductor takes no dtype at all")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_aot_inductor(device, dtype, tmp_path):
    model, x = Packaged().to(device, dtype), Operands(device).normal(8, 32, dtype=dtype).clone()
    quack_aot.patch(model)
    program, path = torch.export.export(model, (x,)), str(tmp_path / "model.pt2")
    torch._inductor.aoti_compile_and_package(program, package_path=path)
    for found, expected in zip(torch._inductor.aoti_load_package(path)(x), model(x), strict=True):
        assert found.dtype == expected.dtype and torch.equal(found, expected)


def flops(function, *tensors):
    with FlopCounterMode(display=False) as counter:
        out = function(*tensors)
        if isinstance(out, torch.Tensor) and out.requires_grad:
            out.sum().backward()
    return counter.get_total_flops()


@each_form
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_each_form_counts_its_flops(real, form, mode):
    call = form.arguments(real, 24, 32, 128)
    expected = 2 * 24 * 32 * 128 * (1 + ("B_up" in call))
    guarded = form.guarded(real, call)
    with mode():
        assert flops(form.run, call) == flops(form.run, guarded) == expected


@forms_where(lambda x: not x.varlen)
def test_a_batch_counts_each_entry(real, form):
    one, three = (form.arguments(real, 24, 32, 128, batch) for batch in ((), (3,)))
    assert flops(form.run, three) == 3 * flops(form.run, one)


@packs.on_hopper
def test_a_gather_counts_its_rows(real):
    (a, b), index = real.pair(24, 32, 16), torch.arange(5, device=real.device)
    assert flops(lambda: gemm(a, b, A_idx=index)) == 2 * 5 * 32 * 16


def test_patch_and_the_fused_loss_change_no_count(real):
    model = nn.Sequential(nn.RMSNorm(32), Gated(), nn.Linear(32, 9)).to(real.device, torch.bfloat16)
    x, head = leaf(real.normal(3, 5, 32)), model[2].weight
    before = flops(model, x)
    quack_aot.patch(model)
    assert flops(model, x) == before > 0
    loss = flops(quack_aot.chunked_linear_cross_entropy, x, head, targets(x))
    assert loss == flops(nn.functional.linear, x, head)


COUNT_AFTER_IMPORT = """
import sys, torch, quack_aot
assert "torch.utils.flop_counter" not in sys.modules
from torch.utils.flop_counter import FlopCounterMode
x = torch.ones(8, 8, dtype=torch.bfloat16)
with FlopCounterMode(display=False) as counter:
    quack_aot.gemm(x, x)
assert counter.get_total_flops() == 1024
"""
COUNT_BEFORE_IMPORT = """
import torch
from torch.utils.flop_counter import FlopCounterMode
import quack_aot
""" + COUNT_AFTER_IMPORT.partition("import FlopCounterMode")[2]


@pytest.mark.parametrize(
    "script", [COUNT_AFTER_IMPORT, COUNT_BEFORE_IMPORT], ids=["after", "before"]
)
def test_the_counter_may_be_imported_at_any_time(script):
    subprocess.run([sys.executable, "-c", script], check=True)
