"""The layers under compile, CUDA graphs, export and checkpointing, against themselves in eager."""

import contextlib
import functools
import subprocess
import sys

import pytest
import torch
from support import layers
from support.layers import Seen, assert_near, leaf, results
from support.operands import Operands, assert_exact
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from quack_aot import MLP, Linear, mlp_func

real, compiled = layers.real, layers.compiled
D, H = 16, 40


class Model(torch.nn.Module):
    def __init__(self, device, dtype=torch.bfloat16):
        super().__init__()
        torch.manual_seed(0)
        options = {"device": device, "dtype": dtype, "fuse_grad_accum": True}
        self.gate, self.up = Linear(D, H, True, **options), Linear(D, H, **options)
        self.down = Linear(H, D, **options)
        self.mlp = MLP(D, H, D, True, True, "swiglu_oai", limit=7.0, recompute=True, **options)

    def forward(self, x):
        gate, up = self.gate, self.up
        x = mlp_func(x, gate.weight, self.down.weight, "geglu", gate.bias, weight_up=up.weight)
        return self.mlp(self.down(up(x).mul_(2)))


def assert_same_step(found, model, x, expected=None):
    tensors = leaf(x), *model.parameters()
    steps = [results(lambda x, *_, f=f: f(x), tensors) for f in (found, expected or model)]
    for ours, eager in zip(*steps, strict=True):
        assert ours.dtype == eager.dtype
        assert_near(ours, eager)


@pytest.mark.parametrize(
    ("device", "backend"),
    [("cpu", "aot_eager"), pytest.param("cuda", "inductor", marks=pytest.mark.gpu)],
)
def test_one_graph_trains_on_every_shape(compiled, device, backend):
    real, model = Operands(device), Model(device)
    ours = compiled(model, backend, dynamic=True)
    for shape in ((3, 9), (2, 2), (5, D)):
        assert_same_step(ours, model, real.normal(*shape, D).clone())


def test_a_compiled_result_is_changed_in_place_and_its_gradient_accumulated(real, compiled):
    layer = Linear(D, H, device=real.device, dtype=torch.bfloat16, fuse_grad_accum=True)
    ours, x = compiled(layer), real.ints(2, 3, D).clone()
    for _ in range(2):
        ours(x).mul_(2).sum().backward()
    assert_exact(layer.weight.grad, 4 * x.double().sum((0, 1)).expand(H, D))


def test_compiled_inference(real, compiled):
    model, x = Model(real.device), real.normal(2, 3, D).clone()
    with torch.inference_mode():
        assert_exact(compiled(model)(x), model(x))


def test_compiled_autocast(real, compiled):
    model = Model(real.device, torch.float32)

    def cast(x):
        with torch.autocast(real.device, torch.bfloat16):
            return model(x)

    assert_same_step(compiled(cast), model, real.normal(2, 3, D, dtype=torch.float32).clone(), cast)


@pytest.mark.gpu
def test_reduce_overhead(compiled):
    make, model = Operands("cuda"), Model("cuda")
    ours, counters = (
        compiled(model, "inductor", mode="reduce-overhead"),
        torch._dynamo.utils.counters,
    )
    skips = counters["inductor"]["cudagraph_skips"]
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        assert_same_step(ours, model, make.normal(3, 9, D).clone())
    assert counters["inductor"]["cudagraph_skips"] == skips


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_new_inputs():
    make, model, graph = Operands("cuda"), Model("cuda"), torch.cuda.CUDAGraph()
    x = make.normal(2, 1, D)
    with torch.no_grad():
        with torch.cuda.graph(graph):
            out = model(x)
        x.copy_(make.normal(2, 1, D))
        graph.replay()
        assert_exact(out, model(x))


def exported(model, x, strict):
    sizes = {
        i: torch.export.Dim(name, min=2, max=512) for i, name in enumerate(("batch", "tokens"))
    }
    return torch.export.export(model, (x.clone(),), dynamic_shapes=(sizes,), strict=strict)


@pytest.mark.parametrize("strict", [True, False])
def test_an_exported_program_trains(real, strict):
    model = Model(real.device)
    program = exported(model, real.normal(3, 9, D), strict)
    assert "quack_aot.mlp" in str(program.graph)
    assert_same_step(program.module(), model, real.normal(2, 5, D))


LOAD = """
import sys, torch
import quack_aot
program = torch.export.load(sys.argv[1] + "/model.pt2")
x, expected = torch.load(sys.argv[1] + "/example.pt")
assert torch.equal(program.module()(x), expected)
"""


def test_a_saved_program_loads_in_a_new_process(tmp_path):
    model, x = Model("cpu"), Operands("cpu").normal(3, 9, D)
    program = exported(model, x, False).run_decompositions()
    assert "quack_aot.gemm_act" in str(program.graph)
    torch.export.save(program, tmp_path / "model.pt2")
    torch.save((x[1:].clone(), model(x[1:]).detach()), tmp_path / "example.pt")
    subprocess.run([sys.executable, "-c", LOAD, tmp_path], check=True)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, Seen])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_under_autocast(real, reentrant, mode):
    model, x = Model(real.device, torch.float32), real.normal(2, 3, D, dtype=torch.float32)

    def gradients(function):
        model.zero_grad()
        with mode(), torch.autocast(real.device, torch.bfloat16):
            out = function(first := leaf(x))
        out.sum().backward()
        return [first.grad, *(p.grad for p in model.parameters())]

    found = gradients(functools.partial(checkpoint, model, use_reentrant=reentrant))
    for ours, expected in zip(found, gradients(model), strict=True):
        assert_near(ours, expected)


def test_selective_checkpointing_saves_the_operators_it_is_told_to(real):
    mlp, x = Model(real.device).mlp, real.normal(2, 3, D)
    mlp.recompute = False

    def run(saved, x):
        contexts = functools.partial(create_selective_checkpoint_contexts, saved)
        return checkpoint(mlp, x, use_reentrant=False, context_fn=contexts)

    for saved in ([], [torch.ops.quack_aot.gemm_act.default]):
        assert_same_step(functools.partial(run, saved), mlp, x)
        with Seen() as seen:
            run(saved, x).sum().backward()
        assert seen.names.count("gemm_act") == 2 - len(saved)


def test_compiled_checkpointing(real, compiled):
    model = Model(real.device)
    ours = compiled(lambda x: checkpoint(model, x, use_reentrant=False))
    assert_same_step(ours, model, real.normal(2, 3, D).clone())
