"""`bench`'s whole models, on tiny ones."""

import gc
import sys
import types
import weakref

import pytest
import torch
from support import packs
from support.model_benchmarks import tiny
from support.packs import if_fused
from support.patching import DEVICES, traces_transformers
from torch.utils._python_dispatch import TorchDispatchMode

from quack_aot.bench.models import sides
from quack_aot.bench.models.workloads import WORKLOADS
from quack_aot.patching.recipe import FP8, RECIPE

measure = pytest.importorskip("quack_aot.bench.models.measure", exc_type=ModuleNotFoundError)
steps = pytest.importorskip("quack_aot.bench.models.steps")
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def one_short_turn(monkeypatch):
    monkeypatch.setattr(measure, "TURNS", 1)
    monkeypatch.setattr(measure, "TURN_S", 0)
    monkeypatch.setattr(sides, "has_liger", lambda: False)


def run(name, compiles=False, device="cpu"):
    for package in WORKLOADS[name].packages:
        pytest.importorskip(package)
    return measure.Benchmark(tiny(name), compiles, device)()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", WORKLOADS)
def test_the_sides_of_each_workload_agree(name, device):
    result, job = run(name, device=device), WORKLOADS[name].job
    lean = ["ours_no_logits", *if_fused(["ours_fp8"])] * (job.trains and "bert" not in name)
    lean += if_fused(["ours_fp8", "ours_int4"]) * (name in ("prefill_llama", "decode_llama"))
    lean += if_fused(["ours_int4"]) * (name == "train_lora")
    assert (list(result.sides), result.failures) == (["eager", "ours", *lean], {})
    assert all(x.right and x.step_ms > 0 < x.first_step_s for x in result.sides.values())
    assert not job.trains or all(
        (x.added_bytes > 0) == (device == "cuda") for x in result.sides.values()
    )


def test_a_decode_step_reads_its_cache_and_all_weights_but_the_embedding():
    workload = tiny("decode_batch")
    model = steps.build_model(workload, CPU)
    weights, cache = model.num_parameters() - 96 * 128, 2 * 2 * 2 * 14 * 64
    assert steps.Decoding(workload, model).read_bytes() == 2 * (weights + cache)


def test_only_our_sides_are_patched_and_all_share_the_weights():
    workload = tiny("train_llama")
    model = steps.build_model(workload, CPU)
    made = {name: make() for name, make in sides.sides_of(workload, model, True).items()}
    for name, side in made.items():
        assert any(RECIPE in vars(x) for x in side.modules()) == name.startswith("ours")
        assert all(x is y for x, y in zip(side.parameters(), model.parameters(), strict=True))
    assert len(made) == 6 and FP8 in vars(made["ours_fp8"].model.layers[0])


@pytest.mark.parametrize("name", ["train_lora", "infer_bert", "decode_qwen", "generate"])
def test_a_wrong_layer_is_noticed(name, monkeypatch):
    def spoil(model, **options):
        for module in model.modules():
            if isinstance(module, torch.nn.Linear):
                module.register_forward_hook(lambda module, inputs, out: 4 * out.flip(-1))

    monkeypatch.setattr(sides, "patch", spoil)
    result = run(name)
    assert result.sides["eager"].right and not result.sides["ours"].right
    assert name != "train_lora" or not result.sides["ours_fp8"].right


def test_a_side_that_fails_leaves_no_gradient_to_the_next(monkeypatch):
    def fail_late(gradient):
        raise RuntimeError("too late")

    def spoil(model, **options):
        if not options:
            embedding = model.get_input_embeddings()
            embedding.register_forward_hook(lambda _, __, out: out.register_hook(fail_late) and out)

    monkeypatch.setattr(sides, "patch", spoil)
    result = run("train_llama")
    assert result.failures == {"ours": "RuntimeError: too late"}
    assert result.sides["ours_no_logits"].error == 0


@traces_transformers
@pytest.mark.parametrize(
    ("name", "graphs_a_side"), [("train_llama", 3), ("infer_bert", 1), ("decode_llama", 1)]
)
def test_a_compiled_side_is_traced_once(name, graphs_a_side, monkeypatch):
    """In training: a layer, the last norm and the loss."""
    graphs, real = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda x, mode=None, **k: real(x, backend=backend, **k))
    monkeypatch.setattr(sides, "patch", lambda model, **options: None)
    result = run(name, compiles=True)
    assert not result.failures
    assert result.sides["compiled"].right and result.sides["ours_compiled"].right
    assert graphs_a_side <= len(graphs) <= 2 * graphs_a_side


def test_ligers_edits_to_the_models_module_reach_only_its_own_side(monkeypatch):
    home = pytest.importorskip("transformers.models.llama.modeling_llama")
    original, calls = home.apply_rotary_pos_emb, []

    def apply(model):
        home.apply_rotary_pos_emb = lambda *x, **k: calls.append(model) or original(*x, **k)

    liger = types.SimpleNamespace(_apply_liger_kernel_to_instance=apply)
    monkeypatch.setitem(sys.modules, "liger_kernel.transformers", liger)
    monkeypatch.setattr(sides, "has_liger", lambda: True)
    benchmark = measure.Benchmark(tiny("train_llama"), False, "cpu")
    for name, side in benchmark.ready.items():
        calls.clear()
        side.step()
        assert len(calls) == (2 if name == "liger" else 0)
    assert "liger" in benchmark.ready and home.apply_rotary_pos_emb is original


def test_sides_take_sustained_turns_in_an_order_that_flips(monkeypatch):
    benchmark, clock, calls = measure.Benchmark(tiny("decode_llama"), False, "cpu"), [0.0], []

    def step_of(name, seconds):
        def step():
            calls.append(name)
            clock[0] += seconds

        return measure.ReadySide(step, 0, 0)

    monkeypatch.setattr(measure, "TURNS", 3)
    monkeypatch.setattr(measure, "TURN_S", 1.5)
    benchmark.now_s = lambda: clock[0]
    benchmark.ready = {"eager": step_of("e", 0.75), "ours": step_of("o", 0.375)}
    result = benchmark()
    assert "".join(calls) == "eeeooooo" + "oooooeee" + "eeeooooo"
    assert [x.step_ms for x in result.sides.values()] == [250, 125]  # each of 3 tokens


@packs.on_hopper
@pytest.mark.parametrize("device", DEVICES)
def test_a_decode_step_keeps_its_sides_weights(device):
    model = steps.build_model(workload := tiny("decode_llama"), torch.device(device))
    side = sides.quantized_twin(model, "fp8")
    step, held = steps.Decoding(workload, model).step_of(side), weakref.ref(side)
    del side
    gc.collect()
    assert held() is not None and step().isfinite().all()


def test_a_decode_step_reads_nothing_back_and_copies_nothing_from_the_host():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add(func.overloadpacket.__name__)
            return func(*args, **(kwargs or {}))

    workload, seen = tiny("decode_llama"), set()
    decoding = steps.Decoding(workload, model := steps.build_model(workload, CPU))
    with Recorder():
        decoding.run(model)
    assert "index_copy_" in seen
    assert not seen & {"_local_scalar_dense", "is_nonzero", "nonzero", "equal", "lift_fresh"}
