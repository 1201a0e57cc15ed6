"""What each of two ranks runs to check the ops, the layers and patched models on DTensors."""

import collections
import copy
import datetime
import functools
import json
import os
import traceback

import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn import functional as F

import quack_aot
from quack_aot.runtime import launch

from .layers import Seen, activate, assert_near, interleave, leaf, wide
from .operands import Operands
from .patching import Gated, assert_as_accurate

R, P, S0, S1, S2 = Replicate(), Partial(), Shard(0), Shard(1), Shard(2)
CASES = {}
"""By name. Each takes the mesh and a folder that the ranks share."""
launched = []
"""The shapes of the tensors, by name, of each call that has reached this rank's launch path."""


def sharding_transformers():
    if torch.__version__ < "2.7":
        pytest.skip("transformers needs a newer torch to shard a model")
    return pytest.importorskip("transformers")


def check_expert_parallelism(patched, mesh, folder):
    """The same sharded model runs with transformers' experts, and with ours."""
    transformers = sharding_transformers()
    from . import decoders, sparse_models  # noqa: PLC0415  (they need transformers)

    exact, path = sparse_models.build(vocab_size=68), folder / f"experts {patched}"
    exact.save_pretrained(path)
    distributed.barrier()
    tokens, found = decoders.tokens(), []
    with pytest.MonkeyPatch.context() as monkeypatch:
        served = sparse_models.count_experts(monkeypatch)
        for is_ours in True, False:
            plan = {"tp_size": 2, "enable_expert_parallel": True}
            model = transformers.AutoModelForCausalLM.from_pretrained(
                path,
                distributed_config=transformers.distributed.DistributedConfig(**plan),
                experts_implementation="quack_aot" if is_ours else "grouped_mm",
            ).train()
            assert isinstance(sparse_models.experts_of(model)[0].down_proj, DTensor)
            if is_ours and patched:
                quack_aot.patch(model)
            found.append(gradients(model, model(tokens).logits))
    assert len(served) == decoders.LAYERS
    found.append(gradients(exact.float(), exact(tokens).logits))
    for triple in zip(*found, strict=True):
        assert_as_accurate(*triple)


CASES["expert parallelism"] = functools.partial(check_expert_parallelism, False)
CASES["expert parallelism, patched"] = functools.partial(check_expert_parallelism, True)


def on_a_rank(rank, folder):
    """It writes each case's traceback, or nothing, to a file."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", WORLD_SIZE="2", RANK=str(rank), LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    wait, store = datetime.timedelta(seconds=60), f"file://{folder}/store"
    distributed.init_process_group("gloo", store, wait, world_size=2, rank=rank)
    mesh, describe, outcomes = init_device_mesh("cpu", (2,)), launch.describe, {}

    def spy(arguments):
        launched.append({k: tuple(x.shape) for k, x in arguments.items() if torch.is_tensor(x)})
        return describe(arguments)

    launch.describe = spy
    for name, case in CASES.items():
        torch.manual_seed(0)
        launched.clear()
        try:
            case(mesh, folder)
            outcomes[name] = ""
        except pytest.skip.Exception:
            outcomes[name] = None
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    distributed.destroy_process_group()


def case(function):
    CASES[function.__name__.replace("_", " ")] = function
    return function


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def check_op(ours, definition, inputs, placement, local, mesh, _):
    """`inputs` are (shape, placement). `local` has shapes that the first launch must see."""
    make, placement = Operands("cpu"), placement if isinstance(placement, list) else [placement]
    if len(placement) == 2:
        mesh = init_device_mesh("cpu", (1, 2))
    tensors = [leaf(make.ints(*shape) / 4) for shape, *_ in inputs]
    shards = [
        leaf(distribute_tensor(x.detach(), mesh, places))
        for x, (_, *places) in zip(tensors, inputs, strict=True)
    ]
    out, exact = ours(*shards), [wide(x) for x in tensors]
    assert list(out.placements) == placement
    if mesh.get_rank() == 0:
        assert local.items() <= launched[0].items(), launched[0]
    expected = definition(*exact)
    weights = make.ints(*out.shape).to(out.dtype) if out.dim() else torch.ones(())
    assert_near(out.full_tensor(), expected)
    grads = torch.autograd.grad(out.full_tensor(), shards, weights)
    wanted = torch.autograd.grad(expected, exact, weights.double())
    for grad, exact_grad in zip(grads, wanted, strict=True):
        assert_near(grad.full_tensor(), exact_grad)
    # In inference mode an older DTensor cannot redistribute a tensor that requires a gradient.
    with torch.inference_mode() if torch.__version__ >= "2.13" else torch.no_grad():
        assert torch.equal(ours(*shards).to_local(), out.to_local())


def op(name, ours, definition, inputs, placement, **local):
    CASES[name] = functools.partial(check_op, ours, definition, inputs, placement, local)


def affine(A, B, C, bias):
    return A @ B + 2 * C + bias


def gemm(A, B, C, bias):
    return quack_aot.gemm_add(A, B, C, bias=bias, beta=2.0)


for name, (a, b, c, bias), placement, local in (
    ("replicated", (R, R, R, R), R, {"A": (7, 16), "B": (16, 11)}),
    ("along M", (S0, R, S0, R), S0, {"A": (4, 16), "B": (16, 11)}),
    ("along N", (R, S1, S1, S0), S1, {"A": (7, 16), "B": (16, 6)}),
    ("along K", (S1, S0, R, R), P, {"A": (7, 8), "B": (8, 11)}),
):
    inputs = [((7, 16), a), ((16, 11), b), ((7, 11), c), ((11,), bias)]
    op(f"gemm {name}", gemm, affine, inputs, placement, **local)
op("gemm of a batch", quack_aot.gemm, torch.matmul, [((4, 6, 8), S0), ((8, 5), R)], S0, A=(2, 6, 8))
for name, activation, n, placement, columns in (
    ("gemm_act along N", "gelu", 12, S1, 6),
    ("gated gemm_act along N", "swiglu", 12, S1, 6),
    ("gated gemm_act with an odd width", "swiglu", 10, R, 10),
):
    op(
        name,
        lambda A, B, activation=activation: quack_aot.gemm_act(A, B, activation=activation)[1],
        lambda A, B, activation=activation: activate(activation, A @ B),
        [((1, 16), R), ((16, n), S1)],
        placement,
        B=(16, columns),
    )

for name, (x, weight, bias), placement, local in (
    ("column-parallel", (R, S0, S0), S2, {"A": (2, 5, 16), "B": (6, 16)}),
    ("column-parallel after a sharded sequence", (S1, S0, R), S2, {"A": (2, 5, 16), "B": (6, 16)}),
    ("row-parallel", (S2, S1, R), P, {"A": (2, 5, 8), "B": (11, 8)}),
    ("sequence-parallel", (S1, R, R), S1, {"A": (2, 3, 16), "B": (11, 16)}),
):
    inputs = [((2, 5, 16), x), ((11, 16), weight), ((11,), bias)]
    op(f"linear_func {name}", quack_aot.linear_func, F.linear, inputs, placement, **local)
op(
    "linear_func on a mesh of two dimensions",
    quack_aot.linear_func,
    F.linear,
    [((2, 5, 16), S0, S2), ((11, 16), R, S1), ((11,), R, R)],
    [S0, P],
    B=(11, 8),
)


def mlp(form, x, w1, w2, b1, b2, up=None):
    options = {"concat_layout": form == "concat", "weight_up": up}
    return quack_aot.mlp_func(x, w1, w2, "gelu" if form == "plain" else "swiglu", b1, b2, **options)


def mlp_definition(form, x, w1, w2, b1, b2, up=None):
    pre = F.linear(x, w1, b1)
    if form in ("separate", "concat"):
        pre = interleave(*(pre.chunk(2, -1) if up is None else (pre, F.linear(x, up))))
    return F.linear(activate("gelu" if form == "plain" else "swiglu", pre), w2, b2)


for form, width, placement, rows in (
    ("plain", 13, P, 7),
    ("separate", 13, P, 7),
    ("interleaved", 12, P, 12),
    ("interleaved", 13, R, 26),
    ("concat", 12, R, 24),
):
    first = width if form in ("plain", "separate") else 2 * width
    inputs = [((2, 5, 16), R), ((first, 16), S0), ((8, width), S1), ((first,), S0), ((8,), R)]
    inputs += [((width, 16), S0)] * (form == "separate")
    functions = functools.partial(mlp, form), functools.partial(mlp_definition, form)
    op(f"mlp_func {form} of width {width}", *functions, inputs, placement, B=(rows, 16))

ROWS, VECTOR = ((2, 5, 16), S1), ((16,), R)
op(
    "rmsnorm with a residual",
    lambda x, w, r: sum(quack_aot.rmsnorm(x, w, residual=r, prenorm=True)),
    lambda x, w, r: F.rms_norm(x + r, (16,), w, 1e-6) + x + r,
    [ROWS, VECTOR, ROWS],
    S1,
    x=(2, 3, 16),
)
for name, x, placement, local in (
    ("layernorm", ROWS, S1, (2, 3, 16)),
    ("layernorm of a sharded row", ((16,), S0), R, (16,)),
):
    functions = quack_aot.layernorm, lambda x, w, b: F.layer_norm(x, (16,), w, b, 1e-6)
    op(name, *functions, [x, VECTOR, VECTOR], placement, x=local)
op("softmax", quack_aot.softmax, lambda x: x.softmax(-1), [ROWS], S1, x=(2, 3, 16))
op(
    "topk",
    lambda x: quack_aot.topk(x, 3, softmax=True)[0],
    lambda x: x.sort(descending=True, stable=True).values[:, :3].softmax(1),
    [((6, 16), S0)],
    S0,
    logits=(3, 16),
)

TARGET = torch.tensor([[1, -100, -100, 15, 3], [0, 2, 9, 9, -100]])
CLASS_WEIGHTS = torch.linspace(0.5, 2, 16)


def loss(reduction, weight, smoothing, x):
    mesh = x.device_mesh
    weight = None if weight is None else distribute_tensor(weight, mesh, [R])
    target = distribute_tensor(TARGET, mesh, [R])
    return quack_aot.cross_entropy(
        x, target, None, weight, -100, reduction, label_smoothing=smoothing
    )


def loss_definition(reduction, weight, smoothing, x):
    weight = None if weight is None else weight.double()
    return F.cross_entropy(x.mT, TARGET, weight, reduction=reduction, label_smoothing=smoothing)


for name, options, x, placement, local in (
    ("mean", ("mean", None, 0.0), S1, R, (2, 3, 16)),
    ("weighted mean", ("mean", CLASS_WEIGHTS, 0.0), S1, R, (2, 3, 16)),
    ("smoothed mean", ("mean", CLASS_WEIGHTS, 0.2), S1, R, (2, 3, 16)),
    ("sum", ("sum", None, 0.0), S0, R, (1, 5, 16)),
    ("of each token", ("none", None, 0.0), S1, S1, (2, 3, 16)),
    ("of sharded classes", ("mean", None, 0.0), S2, R, (2, 5, 16)),
):
    functions = (functools.partial(f, *options) for f in (loss, loss_definition))
    op(f"cross_entropy {name}", *functions, [((2, 5, 16), x)], placement, x=local)


@case
def a_dtype_is_not_taken_from_an_earlier_call(mesh, _):
    A = distribute_tensor(torch.ones(8, 8).bfloat16(), mesh, [R])
    for dtype in torch.bfloat16, torch.float32:
        assert quack_aot.gemm(A, A, out_dtype=dtype).dtype == dtype


@case
def a_wrong_call_is_named(mesh, _):
    plain = torch.ones(8, 8).bfloat16()
    sharded = distribute_tensor(plain, mesh, [S1])
    with pytest.raises(TypeError, match="x is not a DTensor"):
        quack_aot.linear_func(plain, sharded)
    with pytest.raises(ValueError, match=r"weight has shape \(8, 7\)"):
        quack_aot.linear_func(sharded, distribute_tensor(plain[:, :7], mesh, [S1]))
    with pytest.raises(TypeError, match="target is not a DTensor"):
        quack_aot.cross_entropy(sharded, torch.zeros(8).long())


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp, self.last = nn.RMSNorm(32, 1e-6), Gated(bias=True), nn.LayerNorm(32)
        nn.init.normal_(self.last.bias)

    def forward(self, x):
        return self.last(self.mlp(self.norm(x)))


def plan(sequence):
    columns = {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel()}
    if not sequence:
        return columns | {"mlp.down_proj": RowwiseParallel()}
    return columns | {
        "norm": SequenceParallel(),
        "mlp": PrepareModuleInput(input_layouts=(S1,), desired_input_layouts=(R,)),
        "mlp.down_proj": RowwiseParallel(output_layouts=S1),
        "last": SequenceParallel(),
    }


def gradients(model, out):
    out = whole(out)
    out.float().mul(torch.linspace(-1, 2, out.shape[-1])).square().sum().backward()
    named = sorted(model.named_parameters())
    return out, torch.cat([whole(x.grad).flatten() for _, x in named])


def check_parallelised(sequence, when, mesh, _, autocast=False, run=lambda model: model):
    dtype = torch.float32 if autocast else torch.bfloat16
    original, x = Block().to(dtype), torch.randn(2, 6, 32, dtype=dtype)
    model, exact = copy.deepcopy(original), copy.deepcopy(original).float()
    for step in ("before", "shard", "after"):
        if step == "shard":
            parallelize_module(model, mesh, plan(sequence))
        elif step == when:
            assert not quack_aot.patch(model).skipped
    with torch.autocast("cpu", enabled=autocast):
        ours, theirs = run(model)(x.chunk(2, 1)[mesh.get_rank()] if sequence else x), original(x)
    shapes = collections.Counter(call.get("B") or call["x"] for call in launched)
    weights = shapes.pop((24, 32), 0) + shapes.pop((32, 24), 0)
    assert weights == 3 and shapes == {(2, 3 if sequence else 6, 32): 2}, launched
    found = gradients(model, ours), gradients(original, theirs), gradients(exact, exact(x.float()))
    for triple in zip(*found, strict=True):
        assert_as_accurate(*triple)


for when in "before", "after":
    for name, sequence in ("tensor", False), ("sequence", True):
        function = functools.partial(check_parallelised, sequence, when)
        CASES[f"a {name}-parallel model, patched {when}"] = function
CASES["a parallel model under autocast"] = functools.partial(function, autocast=True)


@case
def a_parallel_model_compiles_whole(mesh, folder):
    run = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")
    check_parallelised(True, "after", mesh, folder, run=run)


@case
def an_mlp_with_sharded_weights_and_no_hooks_is_fused(mesh, _):
    original, x = Gated().bfloat16(), torch.randn(2, 6, 32).bfloat16()
    model = copy.deepcopy(original)
    for layer, placement in (model.gate_proj, S0), (model.up_proj, S0), (model.down_proj, S1):
        layer.weight = nn.Parameter(distribute_tensor(layer.weight.detach(), mesh, [placement]))
    quack_aot.patch(model)
    with Seen() as seen:
        out = model(distribute_tensor(x, mesh, [R]))
    assert seen.names == ["gemm_act", "gemm"] and out.placements == (P,)
    assert_near(out.full_tensor(), original(x))


@case
def the_plan_of_transformers(mesh, folder):
    transformers = sharding_transformers()
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "vocab_size": 64}
    config = transformers.LlamaConfig(num_hidden_layers=1, initializer_range=0.1, **sizes)
    original = transformers.LlamaForCausalLM(config).bfloat16()
    original.save_pretrained(folder / "model")
    distributed.barrier()
    settings = transformers.distributed.DistributedConfig(tp_plan="auto", tp_size=2)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder / "model", distributed_config=settings
    )
    report, tokens = quack_aot.patch(model), torch.randint(64, (2, 6))
    assert report.swapped["model.layers.0.self_attn.o_proj"] == "linear"
    models = model, original, copy.deepcopy(original).float()
    expected = {(16, 32): 3, (32, 16): 1, (24, 32): 2, (32, 24): 1, (32, 32): 1, None: 3}
    for training in False, True:
        launched.clear()
        with torch.set_grad_enabled(training):
            logits = [x(tokens).logits for x in models]
        assert collections.Counter(call.get("B") for call in launched) == expected, launched
        assert_as_accurate(*logits)
    assert_as_accurate(*(gradients(*pair)[1] for pair in zip(models, logits, strict=True)))
    quack_aot.patch(model, logits=False)
    assert_near(*(x(tokens, labels=tokens).loss for x in (model, models[2])))
    quack_aot.unpatch(model)
    launched.clear()
    model(tokens)
    assert not launched
