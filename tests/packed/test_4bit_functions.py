"""`linear_func`, `mlp_func` and `experts_func` on 4-bit weights, beside their values in fp32."""

import re

import pytest
import torch
from support import packs, takeover
from support.decoders import assert_identical
from support.patching import DEVICES, assert_as_accurate
from torch.nn import functional as F

from quack_aot import (
    PackedWeight,
    UnsupportedDeviceError,
    batch_invariant,
    experts_func,
    linear_func,
    mlp_func,
    pack_weight,
    trace_kernel,
)
from quack_aot.bench import packed_bench
from quack_aot.ops.experts import layer_unpacking
from quack_aot.ops.experts.layer_definition import define
from quack_aot.ops.experts.layer_spec import ExpertOptions
from quack_aot.testing.w4_weights import Quantization

install = takeover.install
BF16, FP16 = torch.bfloat16, torch.float16
HIDDEN, WIDTH, EXPERTS = 128, 96, 5


def values(weight, dtype=torch.float32):
    return weight.dequantize(dtype) if isinstance(weight, PackedWeight) else weight.to(dtype)


def permuted(weight):
    *experts, _, inputs = weight.shape
    order = torch.rand(*experts, inputs).argsort().to(weight.device, torch.int32)
    return PackedWeight(weight.data, weight.scale, order)


def integers(*shape, device, dtype):
    return torch.randint(-2, 3, shape).to(device, dtype)


@pytest.mark.parametrize(
    ("rows", "dtype", "quantization", "is_permuted"),
    [
        ((3, 7), BF16, Quantization(), False),
        ((), FP16, Quantization("int4", 32, True, "fp16"), True),
        ((40,), BF16, Quantization("int4", 0), True),
        ((17,), FP16, Quantization("mxfp4"), False),
        ((0,), BF16, Quantization("mxfp4"), False),
    ],
)
def test_linear_is_exact_on_small_integers(
    rows, dtype, quantization, is_permuted, make, monkeypatch
):
    monkeypatch.setattr("quack_aot.testing.tensors.DEVICE", make.device)
    weight = PackedWeight(*quantization.weight((72, 160)))
    weight = permuted(weight) if is_permuted else weight
    x = integers(*rows, 160, device=make.device, dtype=dtype).requires_grad_()
    bias = integers(72, device=make.device, dtype=torch.float32).requires_grad_()
    out = linear_func(x, weight, bias)
    assert_identical(out, F.linear(x.float(), values(weight), bias).to(dtype))
    with torch.no_grad(), batch_invariant():
        assert_identical(linear_func(x, weight, bias), out)
    grad = integers(*out.shape, device=make.device, dtype=dtype)
    out.backward(grad)
    assert_identical(x.grad, (grad.float() @ values(weight)).to(dtype))
    assert_identical(bias.grad, grad.float().reshape(-1, 72).sum(0))


LAYOUTS = {
    # (the options, the format of each weight)
    "interleaved": ({"activation": "swiglu_oai"}, {"weight1": "mxfp4", "weight2": "mxfp4"}),
    "halves": (
        {"activation": "swiglu", "concat_layout": True, "recompute": True},
        {"weight1": "int4", "weight2": "int4"},
    ),
    "apart": ({"activation": "geglu"}, dict.fromkeys(("weight1", "weight_up", "weight2"), "int4")),
    "mixed": ({"activation": "swiglu"}, {"weight1": "int4", "weight_up": "mxfp4", "weight2": None}),
    "quick": ({"activation": "quick_gelu"}, {"weight1": "int4", "weight2": "mxfp4"}),
    "permuted": (
        {"activation": "swiglu", "concat_layout": True},
        {"weight1": "int4", "weight2": "int4"},
    ),
}


def layer(layout, device, *experts):
    """The arguments after x."""
    options, formats = LAYOUTS[layout]
    rows = WIDTH * (1 + ("glu" in options["activation"] and "weight_up" not in formats))
    found = dict(options)
    for name, format in formats.items():
        shape = (HIDDEN, WIDTH) if name == "weight2" else (rows, HIDDEN)
        weight = torch.randn(*experts, *shape, device=device, dtype=BF16) / 10
        found[name] = pack_weight(weight, format, 32) if format else weight
        found[name] = permuted(found[name]) if layout == "permuted" else found[name]
        bias = torch.randn(*experts, shape[0], device=device, dtype=BF16, requires_grad=True)
        found[name.replace("weight", "bias")] = bias
    return found


def with_values(arguments, dtype):
    return {x: values(y, dtype) if "weight" in x else y for x, y in arguments.items()}


def exact_experts(x, index, weights, activation, concat_layout=False, recompute=False, **given):
    tensors = {"x": x, "top_k_index": index, "top_k_weights": weights, **given}
    if "bias_up" in given:
        tensors["bias1"] = torch.cat((given["bias1"], given["bias_up"]), -1)
    if activation != "quick_gelu":
        return define(tensors, ExpertOptions(activation, concat_layout=concat_layout))
    tensors |= {"bias1": 1.702 * given["bias1"].float(), "weight2": given["weight2"] / 1.702}
    return define(tensors, ExpertOptions("silu", alpha=1.702))


def exact_mlp(x, **given):
    one = {name: y[None] if isinstance(y, torch.Tensor) else y for name, y in given.items()}
    ones = torch.ones_like(x[..., :1]).detach()
    return exact_experts(x, 0 * ones.long(), ones, **one)


def results(function, inputs, arguments, grad):
    out = function(*inputs, **arguments)
    wanted = [x for x in (*inputs, *arguments.values()) if getattr(x, "requires_grad", False)]
    return out, *torch.autograd.grad(out, wanted, grad.to(out.dtype))


def compare(function, exact_function, inputs, ours):
    """The result and each gradient are as near as with the same values in 16 bits."""
    grad = torch.randn_like(inputs[0])
    found = results(function, inputs, ours, grad)
    usual = results(function, inputs, with_values(ours, BF16), grad)
    exact = results(exact_function, inputs, with_values(ours, torch.float32), grad)
    for own, plain, expected in zip(found, usual, exact, strict=True):
        assert own.dtype == plain.dtype
        assert (own - expected).norm() <= 2 * (plain - expected).norm() + expected.norm() / 250
    assert_as_accurate(found[0], usual[0], exact[0])
    with torch.no_grad():
        assert_identical(function(*inputs, **ours), found[0])


def routed(tokens, device):
    """Some choices name no expert."""
    x = torch.randn(tokens, HIDDEN, device=device, dtype=BF16, requires_grad=True)
    index = torch.rand(tokens, EXPERTS + 1, device=device).argsort(1)[:, :2].contiguous()
    return x, index, torch.rand(tokens, 2, device=device, requires_grad=True)


@pytest.fixture
def in_portions(monkeypatch):
    """Of one expert's first layer, or two experts' second."""
    monkeypatch.setattr(layer_unpacking, "MOST_VALUES", 2 * HIDDEN * WIDTH)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_mlp(layout, device):
    x = torch.randn(2, 20, HIDDEN, device=device, dtype=BF16, requires_grad=True)
    compare(mlp_func, exact_mlp, [x], layer(layout, device))


@packs.on_hopper
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("tokens", [3, 150])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_experts(layout, tokens, device, in_portions):
    compare(experts_func, exact_experts, routed(tokens, device), layer(layout, device, EXPERTS))


@pytest.mark.parametrize("layout", ["interleaved", "apart", "permuted"])
def test_the_experts_real_plans_unpack_a_few_at_a_time(layout, emulated, in_portions):
    inputs, ours = routed(3 if layout == "permuted" else 40, "cpu"), layer(layout, "cpu", EXPERTS)
    compare(experts_func, exact_experts, inputs, ours)
    out = experts_func(*inputs, **ours)
    with trace_kernel("backward") as launches:
        out.sum().backward()
    unpackings = [x for x in launches if "unpack" in x.kernel]
    assert (
        len(unpackings)
        == {"interleaved": 3 + EXPERTS, "apart": 3 * 3, "permuted": 3 + EXPERTS}[layout]
    )


@pytest.mark.parametrize("card", ["a100", "4090", "b200", "5090"])
def test_other_cards_unpack_a_dense_weight_and_refuse_experts(card, stand_in, install):
    install(card)
    for tokens, layout in (3, "interleaved"), (40, "permuted"):
        with trace_kernel("step") as launches:
            mlp_func(routed(tokens, "cpu")[0], **layer(layout, "cpu")).sum().backward()
        kinds = [x.kernel.partition("_")[0] for x in launches]
        assert kinds.count("unpack") == 4 and not {"w4", "linear"}.intersection(kinds)
        with pytest.raises(UnsupportedDeviceError, match="groups"):
            experts_func(*routed(tokens, "cpu"), **layer(layout, "cpu", EXPERTS))


@packs.on_hopper
@pytest.mark.gpu
def test_many_experts_take_little_scratch():
    """In 16 bits the first layer's weights would take 768 MiB."""
    data = torch.empty(96, 2048, 1024, dtype=torch.uint8, device="cuda").random_()
    first = PackedWeight(data, torch.full_like(data[..., :64], 120))
    second = PackedWeight(data[..., :512].contiguous(), first.scale[..., :32].contiguous())
    x = torch.randn(2048, 2048, device="cuda", dtype=BF16, requires_grad=True)
    index, weights = torch.rand(2048, 96, device="cuda").topk(2)[::-1]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    experts_func(x, index, weights, first, second).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 384 * 2**20


@pytest.mark.parametrize("layout", ["interleaved", "permuted"])
def test_no_weights_values_are_kept_for_the_backward_pass(layout):
    inputs, experts, mlp = routed(9, "cpu"), layer(layout, "cpu", EXPERTS), layer(layout, "cpu")
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        mlp_func(experts_func(*inputs, **experts), **mlp)
    assert max(x.numel() for x in saved if x.is_floating_point()) < HIDDEN * WIDTH


@pytest.mark.parametrize("layout", ["apart", pytest.param("permuted", marks=pytest.mark.slow)])
def test_compiled_and_under_autocast(layout):
    inputs, experts, mlp = routed(9, "cpu"), layer(layout, "cpu", EXPERTS), layer(layout, "cpu")

    def function(x, index, weights):
        return mlp_func(experts_func(x, index, weights, **experts), **mlp)

    outs = [
        function(*inputs),
        torch.compile(function, backend="aot_eager", fullgraph=True)(*inputs),
    ]
    with torch.autocast("cpu", BF16):
        outs.append(function(inputs[0].float(), *inputs[1:]))
    first, *others = [(y, torch.autograd.grad(y.sum(), inputs[0])) for y in outs]
    assert_identical(others, [first, first])


def test_errors_give_the_weights_own_shape():
    (x, *routing), w = routed(3, "cpu"), pack_weight(torch.randn(EXPERTS, 64, 64), "int4")
    matrix = PackedWeight(w.data[0], w.scale[0])
    calls = [
        (lambda w: linear_func(x, w), matrix, r"weight has shape \(64, 64\); .*, 128\)"),
        (lambda w: mlp_func(x, w, w, "relu"), matrix, r"weight1 has shape \(64, 64\)"),
        (lambda w: experts_func(x, *routing, w, w), w, r"weight1 has shape \(5, 64, 64\)"),
        (lambda w: experts_func(x[:, :64], *routing, w, w), w, r"weight2 has shape \(5, 64, 64\)"),
    ]
    for call, weight, message in calls:
        for each in weight, permuted(weight):
            with pytest.raises(ValueError, match=message):
                call(each)
    with pytest.raises(ValueError, match=r"order is \(5,\) in torch.int64; it must be \(64,\)"):
        linear_func(x[:, :64], PackedWeight(matrix.data, matrix.scale, torch.arange(5)))


def test_the_benchmark(pretended, command, monkeypatch):
    monkeypatch.setattr(packed_bench, "SHAPES", [(3, 8, 32)])
    monkeypatch.setattr(packed_bench, "COLD_BYTES", 1)
    assert re.search("^3 x 8 x 32 +right", command("bench --suite 4bit"), re.M)
    monkeypatch.setattr(packed_bench, "linear_func", lambda *given: 1.05 * linear_func(*given))
    assert "wrong results on 3 x 8 x 32" in command("bench --suite 4bit")
