"""Norms under `patch`: their formulas and dtypes, the near misses, and when the original runs."""

import copy
import importlib
import itertools
import pickle

import pytest
import torch
from support.patching import DEVICES, error
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.nn.utils import parametrize, prune

import quack_aot
from quack_aot import patch

N, EPS = 24, 0.25  # an eps so large that a wrong one shows
FLOATS = torch.bfloat16, torch.float16, torch.float32

pytestmark = pytest.mark.filterwarnings("ignore:Mismatch dtype", "ignore:.*nested tensors")


def theirs(family, name, *arguments, **options):
    def build():
        pytest.importorskip("transformers")
        source = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
        return getattr(source, name)(*(arguments or (N, EPS)), **options)

    return build


class Written(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.shift = nn.Parameter(torch.ones(N)), nn.Parameter(torch.zeros(N))
        self.eps = EPS

    def forward(self, x):
        wide = x.float()
        return (rms(wide, self.eps) * (1 + self.gain)).to(x.dtype)


def written(forward, **attributes):
    def build():
        module = type("SomeNorm", (Written,), {"forward": forward})()
        for name, value in attributes.items():
            setattr(module, name, value)
        return module

    return build


def rms(x, eps=EPS, dim=-1, keepdim=True):
    return x * torch.rsqrt(x.pow(2).mean(dim, keepdim=keepdim) + eps)


def standard(x, **options):
    return (x - x.mean(-1, keepdim=True)) / torch.sqrt(x.var(-1, keepdim=True, **options) + EPS)


PLUS_ONE = ", scaled by 1 + weight"
NORMS = {
    "nn.LayerNorm": ("LayerNorm", lambda: nn.LayerNorm(N, EPS)),
    "no bias": ("LayerNorm", lambda: nn.LayerNorm(N, EPS, bias=False)),
    "bare LayerNorm": ("LayerNorm", lambda: nn.LayerNorm(N, EPS, elementwise_affine=False)),
    "nn.RMSNorm": ("RMSNorm", lambda: nn.RMSNorm(N, EPS)),
    "bare RMSNorm": ("RMSNorm", lambda: nn.RMSNorm(N, EPS, elementwise_affine=False)),
    "llama": ("RMSNorm", theirs("llama", "LlamaRMSNorm")),
    "llama4": ("RMSNorm", theirs("llama4", "Llama4TextRMSNorm")),
    "gemma3": ("RMSNorm" + PLUS_ONE, theirs("gemma3", "Gemma3RMSNorm")),
    "olmo2": ("RMSNorm", theirs("olmo2", "Olmo2RMSNorm")),
    "t5": ("RMSNorm", theirs("t5", "T5LayerNorm")),
    "olmo": ("LayerNorm", theirs("olmo", "OlmoLayerNorm", N)),
    "cohere": ("LayerNorm", theirs("cohere", "CohereLayerNorm")),
    "nemotron": ("LayerNorm" + PLUS_ONE, theirs("nemotron", "NemotronLayerNorm1P")),
    "no casts": ("RMSNorm", written(lambda m, x: rms(x) * m.gain + m.shift)),
    "root": ("RMSNorm", written(lambda m, x: x / (EPS + (x * x).mean([-1], True)).sqrt())),
    "var": ("LayerNorm", written(lambda m, x: m.shift + m.gain * standard(x, correction=0))),
    "only a bias": ("LayerNorm", written(lambda m, x: standard(x, unbiased=False) + m.shift)),
    "weight's shape": ("LayerNorm", written(lambda m, x: F.layer_norm(x, m.gain.shape, m.gain))),
    "names that lie": (
        "RMSNorm, scaled by -0.5 + shift",
        written(lambda m, x: rms(x) * (m.shift + -0.5) + m.gain),
    ),
}


def pair(case, device="cpu", dtype=torch.float32):
    """(patched, original), with random parameters."""
    original = NORMS[case][1]() if isinstance(case, str) else case
    for parameter in original.parameters():
        nn.init.normal_(parameter)
    model = copy.deepcopy(original.to(device, dtype))
    patch(model)
    return model, original


def rows(*shape, device="cpu", dtype=torch.float32):
    return (torch.randn(shape or (3, 5, N)) + 0.5).to(device, dtype)


def results(model, x, run=None):
    """The output, and the gradients of a fixed weighting of it."""
    x = x.detach().requires_grad_()
    out = (run or model)(x)
    weights = (torch.arange(out.numel(), device=x.device) % 5 - 2).view(out.shape).to(out.dtype)
    grads = torch.autograd.grad(out, [x, *model.parameters()], weights, allow_unused=True)
    return [y for y in (out, *grads) if y is not None]


def assert_same(model, original, x):
    """Each result is that of the original in fp32, rounded once to the original's dtype."""
    exact = results(copy.deepcopy(original).float(), x.float())
    for ours, usual, wide in zip(results(model, x), results(original, x), exact, strict=True):
        assert (ours.shape, ours.dtype) == (usual.shape, usual.dtype)
        assert error(ours, wide) <= (torch.finfo(ours.dtype).eps / 2 + 1e-6) * error(0 * wide, wide)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", NORMS)
def test_results_and_gradients(case, device, calls):
    assert patch(NORMS[case][1]()).swapped == {"": NORMS[case][0]}
    for dtype in FLOATS:
        assert_same(*pair(case, device, dtype), rows(device=device, dtype=dtype))
    assert calls == {"norm": 3}


@pytest.mark.parametrize("case", ["nn.LayerNorm", "gemma3"])
def test_the_kernels_on_the_heads_of_a_fused_projection(case, make, calls):
    heads = make.normal(1, 3, 5, N)[:, :, :2].transpose(1, 2)
    assert_same(*pair(case, make.device, torch.bfloat16), heads)
    assert calls == {"norm": 1}


def outcome(model, x):
    try:
        return model(x).dtype
    except RuntimeError:
        return "an error"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", NORMS)
def test_every_mix_of_dtypes_gives_the_originals_dtype(case, device, calls):
    model, original = pair(case, device)
    for dtype, weights, autocast in itertools.product(FLOATS, FLOATS, (False, True)):
        x, before = rows(device=device, dtype=dtype), calls["norm"]
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            assert outcome(model.to(weights), x) == outcome(original.to(weights), x)
        if dtype == weights and not (case == "nemotron" and autocast and device == "cuda"):
            assert calls["norm"] == before + 1


@pytest.mark.parametrize("case", [x for x in NORMS if x != "nemotron"])
def test_cudas_autocast_gives_the_originals_dtype(case, calls):
    """Fake tensors pass through PyTorch's own autocast rules, with no GPU."""
    model, original = pair(case)
    mixes = [(torch.bfloat16, torch.bfloat16), (torch.float32, torch.float32)]
    if case != "nn.RMSNorm" or torch.__version__ >= "2.8":
        mixes.append((torch.bfloat16, torch.float32))
    torch.set_autocast_enabled("cuda", True)
    try:
        with FakeTensorMode(), torch.no_grad():
            for dtype, weights in mixes:
                x, weight = (torch.empty(N, dtype=d, device="cuda") for d in (dtype, weights))
                state = {name: weight for name, _ in model.named_parameters()}
                ours, usual = (torch.func.functional_call(m, state, x) for m in (model, original))
                assert ours.dtype == usual.dtype
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert calls == {"norm": len(mixes)}


@pytest.mark.parametrize(
    ("case", "dtype", "weights", "expected"),
    [
        ("llama", torch.bfloat16, torch.float32, torch.float32),
        ("gemma3", torch.bfloat16, torch.float32, torch.bfloat16),
        ("t5", torch.float32, torch.float16, torch.float16),
        ("nn.LayerNorm", torch.float16, torch.float32, torch.float16),
    ],
)
def test_mixed_dtypes_run_our_op(case, dtype, weights, expected, calls):
    model, x = pair(case, dtype=weights)[0], rows(dtype=dtype)
    exact = super(type(model), copy.deepcopy(model).float()).forward(x.float())
    torch.testing.assert_close(model(x), exact.to(expected))
    assert calls == {"norm": 1}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", FLOATS)
def test_an_eps_of_none_is_pytorchs(dtype, device, calls):
    model, original = pair(nn.RMSNorm(N), device, dtype)
    x = rows(device=device, dtype=dtype) * 2**-12
    usual = original(x)
    assert error(model(x), usual) <= 2 * torch.finfo(dtype).eps * error(0 * usual, usual)
    assert calls == {"norm": 1}


LAYOUTS = {
    "heads": (1, lambda: rows(2, 3, 4, N).transpose(1, 2)),
    "rotated": (1, lambda: rows(2, 3, 4, N).permute(2, 0, 1, 3)),
    "slice": (1, lambda: rows(2, 3, 2 * N)[..., :N]),
    "one row": (1, lambda: rows(N)),
    "channels": (0, lambda: rows(2, N, 3).mT),
    "expanded": (0, lambda: rows(3, N).expand(2, 3, N)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", ["nn.LayerNorm", "nn.RMSNorm", "llama"])
def test_the_result_lies_in_memory_as_the_originals_does(case, layout, calls):
    (model, original), (runs, build) = pair(case), LAYOUTS[layout]
    x = build()
    assert model(x).stride() == original(x).stride() and calls["norm"] == runs
    assert_same(model, original, x)


def in_place(m, x):
    x /= torch.sqrt(x.pow(2).mean(-1, keepdim=True) + EPS)
    return x


def catches(m, x):
    try:
        return unit(x).clamp(max=1)
    except:  # noqa: E722
        return unit(x)


def loops(m, x):
    while m.eps > 0:
        x = unit(x)


def square(x):
    return x.square().mean(-1, keepdim=True)


def unit(x):
    """`rms` with no options, which would themselves rule out a branch."""
    return x / (square(x) + EPS).sqrt()


OTHER = "neither RMSNorm's nor LayerNorm's"
REFUSED = {
    "another dim": ("other than mean(-1", written(lambda m, x: rms(x, dim=1))),
    "no keepdim": ("other than mean(-1", written(lambda m, x: rms(x, keepdim=False))),
    "unbiased": ("unbiased", written(lambda m, x: standard(x))),
    "corrected": ("unbiased", written(lambda m, x: standard(x, correction=1))),
    "eps outside": (OTHER, written(lambda m, x: x / (square(x).sqrt() + EPS))),
    "no root": (OTHER, written(lambda m, x: x / (square(x) + EPS))),
    "times the root": (OTHER, written(lambda m, x: x * (square(x) + EPS).sqrt())),
    "half centred": (OTHER, written(lambda m, x: (x - x.mean(-1, True)) / (square(x) + 1).sqrt())),
    "weight first": (OTHER, written(lambda m, x: rms(x * m.gain))),
    "bias first": (OTHER, written(lambda m, x: (rms(x) + m.shift) * m.gain)),
    "two weights": (OTHER, written(lambda m, x: rms(x) * m.gain * m.shift)),
    "scale": (OTHER, written(lambda m, x: 2 * rms(x) * m.gain)),
    "residual": (OTHER, written(lambda m, x: x + rms(x))),
    "sum": ("Tensor.sum", written(lambda m, x: x * (x.pow(2).sum(-1, True) + EPS).rsqrt())),
    "tuple": ("one tensor", written(lambda m, x: (rms(x), x))),
    "fp64 inside": ("casts to torch.float64", written(lambda m, x: rms(x.to(torch.float64)))),
    "quantises": ("casts to torch.float16", written(lambda m, x: rms(x).to(torch.float16))),
    "in place": ("overwrites", written(in_place)),
    "handler": ("branches", written(catches)),
    "loop": ("branches", written(loops)),
    "training": ("branches", written(lambda m, x: unit(x) if m.training else x)),
    "optional": ("branches", written(lambda m, x, y=None: unit(x) if y is None else y)),
    "identity": ("branches", written(lambda m, x: x if m.f is rms else unit(x), f=rms)),
    "equality": ("depends on rms", written(lambda m, x: x if m.f == rms else rms(x), f=rms)),
    "value": ("tensor's value", written(lambda m, x: x if m.gain == 0 else rms(x))),
    "child": ("children", written(lambda m, x: m.drop(rms(x)), drop=nn.Dropout())),
    "gated": ("cannot be followed", theirs("qwen3_next", "Qwen3NextRMSNormGated")),
    "a weight per head": ("last dimension", theirs("cohere", "CohereLayerNorm", (2, N))),
    "two dims": ("last dimension", lambda: nn.LayerNorm((2, N), elementwise_affine=False)),
    "broadcast bias": (
        "widths are [1, 24]",
        written(lambda m, x: rms(x) * m.gain + m.shift, shift=nn.Parameter(torch.ones(1))),
    ),
    "fp64": ("torch.float64", lambda: nn.LayerNorm(N).double()),
    "pruned": ("computes with", lambda: prune.identity(nn.RMSNorm(N), "weight")),
    "parametrized": (
        "parametrized",
        lambda: parametrize.register_parametrization(nn.LayerNorm(N), "weight", nn.Tanh()),
    ),
    "our RMSNorm": ("already", lambda: quack_aot.RMSNorm(N)),
    "our LayerNorm": ("already", lambda: quack_aot.LayerNorm(N)),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_near_miss_is_skipped(case):
    reason, build = REFUSED[case]
    model = build()
    kind, report = type(model), patch(model)
    assert reason in report.skipped[""] and not report.swapped and type(model) is kind


def test_other_kinds_of_norm_are_not_reported():
    report = patch(nn.Sequential(nn.BatchNorm1d(N), nn.GroupNorm(2, N), nn.InstanceNorm1d(N)))
    assert not report.swapped and not report.skipped


def test_norms_of_one_class_keep_their_own_settings(calls):
    norms = nn.LayerNorm(N, EPS), nn.LayerNorm(N, 2.0), nn.LayerNorm(N, 2.0, bias=False)
    for model, original in zip(*pair(nn.Sequential(*norms)), strict=True):
        assert_same(model, original, rows())
    assert calls == {"norm": 3}


def test_a_dtype_in_which_the_forward_is_no_norm_runs_the_original(calls):
    model = pair(written(lambda m, x: -x if x.dtype == torch.float16 else unit(x))())[0]
    x = rows(dtype=torch.float16)
    assert torch.equal(model(x), -x) and not calls
    model(x.bfloat16())
    assert calls == {"norm": 1}


class Marked(torch.Tensor):
    pass


def parameter(*shape):
    return nn.Parameter(torch.linspace(1, 2, torch.Size(shape).numel()).view(shape))


CHANGES = {
    "eps": ("llama", lambda m: setattr(m, "variance_epsilon", 2.0)),
    "method": ("gemma3", lambda m: setattr(m, "_norm", torch.neg)),
    "new bias": ("no bias", lambda m: setattr(m, "bias", parameter(N))),
    "no bias": ("nn.LayerNorm", lambda m: setattr(m, "bias", None)),
    "bias's dtype": ("no casts", lambda m: setattr(m.shift, "data", m.shift.data.double())),
    "weight per row": ("llama", lambda m: setattr(m, "weight", parameter(5, N))),
    "pruned": ("llama", lambda m: prune.l1_unstructured(m, "weight", 0.5)),
    "parametrized": (
        "llama",
        lambda m: parametrize.register_parametrization(m, "weight", nn.Tanh()),
    ),
    "subclass": (
        "llama",
        lambda m: setattr(m, "weight", nn.Parameter(m.weight.data.as_subclass(Marked))),
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_is_not_bypassed(change, calls):
    (case, alter), x = CHANGES[change], rows()
    model, original = pair(case)
    alter(model)
    alter(original)
    assert torch.equal(model(x), original(x)) and not calls


def test_inputs_that_the_kernels_do_not_take_behave_as_before(calls):
    model, original = pair("llama")
    for x in rows(dtype=torch.float64), rows(3, 1), rows().as_subclass(Marked), torch.tensor(2.0):
        assert torch.equal(model(x), original(x))
    model, original = pair("nn.LayerNorm")
    nested = torch.nested.nested_tensor([rows(2, N), rows(3, N)])
    assert all(map(torch.equal, model(nested).unbind(), original(nested).unbind()))
    model = pair("bare LayerNorm")[0]
    assert model(rows(device="meta")).is_meta
    with pytest.raises(RuntimeError, match="normalized_shape"):
        model(rows(3, N + 1))
    assert not calls


def test_a_second_argument_runs_the_original_forward(calls):
    model, x = pair(written(lambda m, x, eps=EPS: rms(x, eps))())[0], rows()
    assert torch.equal(model(x, 2.0), rms(x, 2.0)) and not calls
    torch.testing.assert_close(model(x=x), rms(x))
    assert calls == {"norm": 1}


def test_function_transforms_and_forward_mode_still_work():
    (model, original), x = pair(Written()), rows(3, N)
    assert torch.equal(*(torch.vmap(torch.func.jacrev(m))(x) for m in (model, original)))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, rows(3, N))
        assert torch.equal(*(forward_ad.unpack_dual(m(dual)).tangent for m in (model, original)))


def test_patching_again_judges_anew(calls):
    model, original = pair("nn.LayerNorm")
    model.eps = original.eps = 2.0
    assert patch(model).swapped == {"": "LayerNorm"} and type(model).__base__ is nn.LayerNorm
    assert_same(model, original, rows())
    assert calls == {"norm": 1}


def stack():
    return pair(nn.Sequential(Written(), nn.LayerNorm(N, bias=False), nn.RMSNorm(N)))[0]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_patched(clone, calls):
    model, x = stack(), rows()
    assert torch.equal(clone(model)(x), model(x)) and calls == {"norm": 6}


def count_norms(graph):
    return sum(str(node.target).startswith("quack_aot.norm") for node in graph.nodes)


@pytest.mark.parametrize("device", DEVICES)
def test_norms_compile_whole_for_any_length_and_notice_a_change(device):
    model, counts = stack().to(device), []

    def backend(graph, example_inputs):
        function = torch._dynamo.lookup_backend("aot_eager")(graph, example_inputs)
        counts.append(count_norms(graph.graph))  # last, as the line above may restart the trace
        return function

    torch.compiler.reset()
    run = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for length in 5, 7:
        x = rows(2, length, 3, N, device=device).transpose(1, 2)
        assert all(map(torch.equal, results(model, x, run), results(model, x)))
    x.requires_grad_()
    for index, name, value in (0, "eps", 2.0), (1, "bias", nn.Parameter(rows(N, device=device))):
        setattr(model[index], name, value)
        torch.testing.assert_close(run(x), model(x))
    assert counts == [3, 2, 1]


def test_norms_export():
    model, x = stack(), rows()
    program = torch.export.export(model, (x,))
    assert count_norms(program.graph) == 3 and torch.equal(program.module()(x), model(x))
