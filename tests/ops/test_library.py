"""The operators in eager mode: opcheck, modes, autocast, and the calls that go around them."""

import json
import re
import subprocess
import sys

import pytest
import torch
from support import experts_layer, layers, packs
from support.layers import Seen, activate, assert_near, leaf
from support.operands import Operands, assert_exact, exact
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

import quack_aot
from quack_aot import (
    GemmConfig,
    SplitKMode,
    gemm,
    gemm_act,
    gemm_add,
    gemm_add_inplace,
    gemm_dact,
    pack_weight,
)
from quack_aot.nn.blocks import half_layer, passes  # noqa: F401  (each declares operators)
from quack_aot.nn.blocks.spec import END, START, Half, NormSpec, Pass
from quack_aot.nn.decoding.spec import LayerOptions, LayerSpec
from quack_aot.ops.experts import layer_passes, layer_spec
from quack_aot.ops.gemm.encoding import decode_request, encode_request
from quack_aot.planning.gemm.call import Request

real = layers.real
OPS = torch.ops.quack_aot
M, N, K = 24, 32, 16


def samples(make):
    """Each operator's arguments."""
    (a, b), c, bias = make.pair(M, N, K), make.ints(M, N), make.ints(N)
    a, b, c, bias, half = (x.clone() for x in (a, b, c, bias, make.ints(M, N // 2)))
    rows, pre = b.contiguous(), torch.cat((c, c), 1)
    terms = None, None, 0.5, 2.0, None, []
    act = None, 1.0, True, "swiglu", None, "B", None, None, []
    dact = "swiglu_oai", 7.0, "out", None, None, []
    scales = make.ints(M, dtype=torch.float32).clone()
    colvec, outputs = (True, *dact), (pre.clone(), c.clone(), scales.clone())
    mlp = None, leaf(bias), None, None, "swiglu", None, True, False
    gemms = {
        "gemm": (leaf(a), leaf(b), leaf(c), leaf(bias), make.scalar(2), *terms[1:]),
        "gemm_out": (c.clone(), a, b, c, bias, *terms),
        "gemm_add_inplace": (c.float(), a, b, None, *terms),
        "gemm_act": (leaf(a), leaf(b), None, leaf(c), leaf(bias), *act),
        "gemm_act_out": (None, half, a, b, None, c, bias, *act),
        "gemm_dact": (leaf(a), leaf(rows), leaf(pre), *dact),
        "gemm_dact_out": (pre.clone(), c, a, rows, pre, *dact),
        "gemm_colvec_dact": (leaf(a), leaf(rows), leaf(pre), leaf(scales), *colvec),
        "gemm_colvec_dact_out": (*outputs, a, rows, pre, scales, *colvec),
    }
    offsets = torch.tensor([2, 2, 20], device=a.device)
    grouping = offsets, None, torch.arange(M, device=a.device) // 2
    scale, rstd = make.scalar(2), make.ints(M, dtype=torch.float32).clone()
    narrow = (x.to(torch.float8_e4m3fn) for x in (a, b))
    fp8 = *narrow, scale, scale, bias, offsets, None, []
    return (
        row_samples(make, a, b.T, c, bias)
        | head_samples(c.view(2, -1, 2, N))
        | half_layer_samples(make)
        | routing_samples(c, bias)
        | gemms
        | {
            **{f"grouped_{name}": (*grouping, *x) for name, x in gemms.items()},
            "gathered_gradient": (a, c, offsets, grouping[2], None, 0.5),
            "gemm_rms": (leaf(a), leaf(b), leaf(c), leaf(bias), 1e-5, True, None, []),
            "gemm_rms_out": (c.float(), None, rstd.clone(), a, b, c, bias, 1e-5, False, None, []),
            "gemm_norm_act": (leaf(a), leaf(b), None, leaf(rstd), leaf(c), *act[2:]),
            "gemm_norm_act_out": (None, half.clone(), a, b, None, rstd, c, *act[2:]),
            "gemm_scaled": fp8,
            "gemm_scaled_out": (c.clone(), *fp8),
            "bias_gradient": (c, torch.float32),
            "linear": (leaf(a.view(2, -1, K)), leaf(b.T), leaf(bias)),
            "mlp": (leaf(a), leaf(b.T), leaf(half), *mlp),
        }
    )


def row_samples(make, a, weight, x, bias):
    target, formula = torch.arange(M, device=x.device), (False, 1e-5, 1.0)
    norm = leaf(x), leaf(bias), leaf(bias.float()), leaf(x.float()), *formula, None, x.dtype, True
    loss = leaf(x), target, bias.abs(), 3, "mean", False
    saved = OPS.norm(*norm)[2], OPS.cross_entropy(*loss)[1]
    regularisers = 0.1, 0.01, 5.0
    regularised = OPS.regularised_cross_entropy(*loss, *regularisers)[1]
    head, chunks = (a, weight, bias, target), (16, 3, "none", *regularisers, None, False)
    losses, *_, statistics = OPS.chunked_cross_entropy(*head, *chunks, False, False, False)
    return {
        "regularised_cross_entropy": (*loss, *regularisers),
        "regularised_cross_entropy_backward": (
            *(x, target, bias.abs(), regularised, make.scalar(2)[0], True),
            *regularisers,
        ),
        "chunked_cross_entropy": (*map(leaf, head[:3]), target, *chunks, True, True, True),
        "chunked_cross_entropy_backward": (*head, statistics, losses, *chunks, True, True),
        "norm": norm,
        "norm_backward": (x, x, None, bias, saved[0], *formula, x.dtype, None, x.dtype, None),
        "softmax": (leaf(x),),
        "softmax_backward": (x, x.flip(0)),
        "cross_entropy": loss,
        "cross_entropy_backward": (x, target, saved[1], make.scalar(2)[0], True),
        "linear_cross_entropy": (leaf(a), leaf(weight), target, 16, 3, True, None, True, True),
    }


def head_samples(x):
    weight, table, formula = x[0, 0].clone(), x.view(-1, N)[:, :8].clone(), (1e-5, 1.0)
    offsets = torch.arange(2, device=x.device)
    return {
        "rotary": (leaf(x), table, table.flip(0), offsets, None, True, False),
        "head_norm": (leaf(x), leaf(weight), None, leaf(x.float()), *formula, None, x.dtype),
        "head_norm_backward": (x, x, None, weight, *formula, x.dtype, None, x.dtype, None),
    }


def routing_samples(logits, bias):
    index = torch.arange(3, device=logits.device).repeat(M, 1)
    return {
        "route": (leaf(logits), bias, torch.float32, torch.int64, 3, "sigmoid", True, 4, 2, 2.5),
        "route_backward": (logits[:, :3], index, logits, logits.dtype, N, "softmax", False, 1.0),
    }


def experts_samples(make):
    given = experts_layer.operands(make, optional=("bias2", "plus"))
    tensors = {name: given[name].detach().clone() for name in layer_spec.INPUTS if name in given}
    options, names = layer_spec.ExpertOptions("swiglu"), tuple(tensors)
    start = layer_spec.ExpertsPass(options, names, layer_spec.START, ("x",))
    started = tensors | layer_passes.launch(start, tensors)
    end = layer_spec.ExpertsPass(options, tuple(started), layer_spec.END)
    leaves = {name: leaf(x) if x.is_floating_point() else x for name, x in tensors.items()}
    return {
        "experts": (*map(leaves.get, layer_spec.INPUTS), None, "swiglu", None, True, False, False),
        "experts_pass": (list(tensors.values()), start.to_text()),
        "experts_end": (list(started.values()), end.to_text()),
    }


def packed_samples(make):
    x, weight, bias = (make.ints(*shape).clone() for shape in ((M, K), (N, K), (N,)))
    packed, given = pack_weight(weight, "fp8"), experts_layer.operands(make)
    first, second = (pack_weight(given[name], "fp8") for name in ("weight1", "weight2"))
    routed = leaf(given["x"]), given["top_k_index"], leaf(given["top_k_weights"])
    experts = *routed, first.data, second.data, *[None] * 5, "swiglu", None, True, False, False
    return {
        "quantize_fp8": (x, "1x128", torch.float8_e4m3fn, True),
        "unpack_weight": (packed.data, packed.scale, None, x.dtype),
        "packed_linear": (leaf(x), packed.data, packed.scale, leaf(bias), None),
        "packed_experts": (first.scale, second.scale, *[None] * 4, *experts),
    }


def half_layer_samples(make):
    shapes = {"h": (2, 3, K), "attended": (2, 3, 2, 8), "o.weight": (K, K), "mlp_norm.weight": (K,)}
    shapes |= {"gate_up.weight": (2 * N, K), "down.weight": (K, N)}
    tensors, names = [make.normal(*x).clone() for x in shapes.values()], tuple(shapes)
    half = Half(False, "bfloat16", (NormSpec("mlp_norm", 1e-5, 0.0),), (), activation="swiglu")
    start = Pass(half, names, names, START)
    started = passes.launch(start, tensors)
    end = Pass(half, (*names, *started), kind=END)
    described = (
        " ".join(names),
        "mlp_norm",
        "",
        [1e-5, 0.0],
        False,
        "bfloat16",
        0,
        0,
        False,
        "swiglu",
        False,
        "",
    )
    return {
        "half_layer": ([leaf(x) for x in tensors], "", *described),
        "half_layer_fp8": ([leaf(x) for x in tensors], "", *described),
        "half_layer_pass": (tensors, start.to_text()),
        "half_layer_end": ([*tensors, *started.values()], end.to_text()),
        "decode_layer": decode_sample(make),
    }


def decode_sample(make):
    shapes = {"h": (2, 1, K), "cos": (1, 1, 64), "sin": (1, 1, 64), "qkv.weight": (3 * 64, K)}
    shapes |= {"o.weight": (K, 64), "gate_up.weight": (2 * N, K), "down.weight": (K, N)}
    tensors = [make.normal(*x).clone() for x in shapes.values()]
    cache = [make.normal(2, 1, 5, 64).clone() for _ in range(2)]
    spec = LayerSpec((), "swiglu", None, 64, 0.125, None, False, False, False)
    length, options = (
        torch.tensor(3, device=make.device),
        json.dumps(LayerOptions(spec, None, False)),
    )
    return tensors, *cache, length, None, " ".join(shapes), options


def registered():
    names = torch._C._dispatch_get_all_op_names()
    return sorted(name.split("::")[1] for name in names if name.startswith("quack_aot::"))


@pytest.mark.parametrize("name", registered())
def test_opcheck(real, name):
    if not packs.IS_HOPPER and re.search("grouped|gathered|scaled|fp8|pack|decode|experts", name):
        pytest.skip("only Hopper has its kernels")
    checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    checks += ["test_schema"] * (not re.search("scaled|fp8|pack", name))  # `allclose` takes no FP8
    usual = experts_samples if name.startswith("experts") else samples
    arguments = (packed_samples if re.search("pack|quantize", name) else usual)(real)[name]
    torch.library.opcheck(getattr(OPS, name).default, arguments, test_utils=checks)


def test_a_plain_call_goes_around_the_dispatcher_and_a_mode_sees_every_call(real):
    (a, b), c = real.pair(M, N, K), real.ints(M, N)
    calls = {
        "gemm": lambda: gemm_add(a, b, c),
        "gemm_out": lambda: gemm(a, b, real.out(M, N)),
        "gemm_add_inplace": lambda: gemm_add_inplace(a, b, c.clone()),
        "gemm_act": lambda: gemm_act(a, b, activation="relu", store_preact=False)[1],
        "gemm_act_out": lambda: gemm_act(a, b, activation="relu", preact_out=real.out(M, N))[0],
        "gemm_dact": lambda: gemm_dact(a, b.contiguous(), c, "relu")[0],
        "gemm_dact_out": lambda: gemm_dact(a, b.contiguous(), c, "relu", real.out(M, N))[1],
    }
    for name, call in calls.items():
        with Seen() as seen:
            found = call()
        assert seen.names == [name]
        with torch.autograd.profiler.profile() as profile:
            assert_exact(found, call())
        assert not [x for x in profile.function_events if x.name.startswith("quack_aot::")]


def test_a_function_mode_and_a_subclass_see_the_operator(make):
    class Listing(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    class Tagged(torch.Tensor):
        pass

    (a, b), seen = make.pair(M, N, K), []
    with Listing():
        gemm(a, b)
    assert OPS.gemm.default in seen
    found = gemm(a, b.as_subclass(Tagged))
    assert type(found) is Tagged
    assert_exact(found.as_subclass(torch.Tensor), exact(a, b))


@pytest.mark.parametrize(
    "request_",
    [
        (None, None, SplitKMode.SERIAL, False),
        (None, 3, SplitKMode.SEPARATE, True),
        (GemmConfig(), None, SplitKMode.SERIAL, False),
        (
            GemmConfig.parse("split_64x16x64_c2x1_s4_swap+k4+ck2+sep+rn8"),
            2,
            SplitKMode.SERIAL,
            True,
        ),
    ],
)
def test_options_survive_the_schema(request_):
    assert decode_request(*encode_request(Request(*request_))) == Request(*request_)


def test_options_reach_the_planner_through_the_dispatcher(stand_in):
    a, b = Operands("cpu").pair(M, N, K)
    with pytest.raises(ValueError, match="8x8_c1x1 is not baked"):
        gemm(leaf(a), b, config=GemmConfig(tile_m=8, tile_n=8))


WRONG = {
    "K": (lambda a, b: gemm(a, b[1:]), r"\(24, 16\).*\(15, 32\)"),
    "dtype": (lambda a, b: gemm(a, b.half()), "B .*float16"),
    "None": (lambda a, b: gemm(a, None), "B .*NoneType"),
    "bias": (lambda a, b: gemm(a, b, bias=1.0), "bias .*float"),
    "alpha": (lambda a, b: gemm(a, b, alpha="2"), "alpha .*str"),
    "split_k": (lambda a, b: gemm(a, b, split_k=0), "split_k .*0"),
    "activation": (lambda a, b: gemm_act(a, b, activation="elu"), "activation is 'elu'"),
    "odd": (lambda a, b: gemm_act(a, b[:, 1:], activation="glu"), "B has 31 columns"),
    "no PreAct": (lambda a, b: gemm_dact(a, b, None), "PreAct .*NoneType"),
    "PreAct": (lambda a, b: gemm_dact(a, b, a), r"PreAct .*\(24, 16\)"),
}


@pytest.mark.parametrize("route", ["direct", "gradient", "fake"])
@pytest.mark.parametrize(("call", "message"), WRONG.values(), ids=WRONG)
def test_a_wrong_call_is_named_on_every_route(call, message, route):
    a, b = Operands("cpu").pair(M, N, K)
    if route == "fake":
        a, b = map(torch._subclasses.FakeTensorMode().from_tensor, (a, b))
    with pytest.raises((TypeError, ValueError), match=message):
        call(a.requires_grad_(route == "gradient"), b)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_casts_operands_and_keeps_fp32_gradients(real, dtype):
    a, b = map(leaf, real.pair(M, N, K, dtype=torch.float32))
    bias, grad = leaf(real.ints(N, dtype=torch.float32)), real.ints(M, N, dtype=dtype)
    with torch.autocast(real.device, dtype):
        found = gemm(a, b, bias=bias)
        with torch.no_grad():
            pre, post = gemm_act(a, b, bias=bias.bfloat16(), activation="swiglu")
            dx, _ = gemm_dact(a, b.contiguous(), found, "relu")
    assert found.dtype == pre.dtype == post.dtype == dx.dtype == dtype
    assert_exact(found, exact(a, b, bias=bias))
    assert_near(post, activate("swiglu", found.double()))
    assert_exact(dx, exact(a, b) * (found > 0))
    found.backward(grad)
    assert a.grad.dtype == b.grad.dtype == bias.grad.dtype == torch.float32
    assert_exact(b.grad, exact(a.T, grad))


def test_inference_mode(real):
    a, b = real.pair(M, N, K)
    with torch.inference_mode():
        out = gemm(a, torch.nn.Parameter(b))
        with Seen() as seen:
            gemm_add_inplace(a, b, out)
            dx, _ = gemm_dact(a, b.contiguous(), out, "relu")
    assert seen.names == ["gemm_add_inplace", "gemm_dact"]
    assert_exact(out, 2 * exact(a, b))
    assert_exact(dx, exact(a, b).relu())


def test_a_tangent_is_never_dropped_silently():
    a, b = Operands("cpu").pair(M, N, K)
    with forward_ad.dual_level():
        assert_exact(gemm(a, b), exact(a, b))
        for call in (gemm, lambda a, b: quack_aot.linear_func(a, b.T)):
            with pytest.raises(NotImplementedError, match="forward-mode"):
                call(forward_ad.make_dual(a.clone(), a.clone()), b)


NEW_PROCESS = """
import sys, quack_aot.core.config
assert "torch" not in sys.modules
import torch
before = set(sys.modules)
from quack_aot import gemm
assert torch.ops.quack_aot.gemm and torch.ops.quack_aot.mlp
x = torch.ones(8, 8, dtype=torch.bfloat16)
quack_aot.gemm(x, x), quack_aot.mlp_func(x, x, x, "relu")
quack_aot.gemm(quack_aot.Linear(8, 8, dtype=x.dtype)(x), x).sum().backward()
slow = ("torch._dynamo", "torch._inductor", "torch.distributed.tensor", "sympy", "triton")
assert not [name for name in set(sys.modules) - before if name.startswith(slow)]
"""


def test_imports_are_lazy_and_one_op_registers_every_operator():
    subprocess.run([sys.executable, "-c", NEW_PROCESS], check=True)
