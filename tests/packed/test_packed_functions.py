"""`PackedWeight`, and the functions that take one."""

import copy
import pickle

import pytest
import torch
from support import cards, packs
from support.decoders import assert_identical
from support.packed import E4M3, exact_input, exact_weight
from support.patching import DEVICES, error

from quack_aot import (
    PackedWeight,
    UnsupportedDeviceError,
    batch_invariant,
    experts_func,
    linear_func,
    mlp_func,
    pack_weight,
)
from quack_aot.packs.pack import shipped_packs

pytestmark = packs.on_hopper
BF16 = torch.bfloat16


def values(weight):
    return weight.dequantize(torch.float32) if isinstance(weight, PackedWeight) else weight.float()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(200, 300), (2, 128, 129)])
def test_each_element_is_rounded_under_its_own_blocks_scale(shape, device):
    weight = torch.randn(shape, device=device)
    weight[..., :128, 128:] *= 1000
    packed = pack_weight(weight.requires_grad_(), "fp8", 128)
    assert (packed.format, packed.shape, packed.data.dtype) == ("fp8", shape, E4M3)
    assert not (packed.data.requires_grad or packed.scale.requires_grad)
    scale = packed.scale.repeat_interleave(128, -1).repeat_interleave(128, -2)
    expected = packed.data.float() * scale[..., : shape[-2], : shape[-1]]
    assert (
        (expected - weight).abs() <= weight.abs() / 16 + expected[..., :1].abs().max() / 99
    ).all()
    for other in packed, copy.deepcopy(packed), pickle.loads(pickle.dumps(packed)):
        for dtype in BF16, torch.float16, torch.float32:
            assert_identical(other.dequantize(dtype), expected.to(dtype))


@pytest.mark.parametrize("name", ["bfloat16", "float8_e8m0fnu"])
def test_narrow_scales_keep_their_values(name):
    if not hasattr(torch, name):
        pytest.skip("this torch has no such dtype")
    weight = exact_weight(130, 256)
    narrow = PackedWeight.from_fp8(weight.data, weight.scale.to(getattr(torch, name)))
    assert_identical(narrow.scale, weight.scale)
    assert narrow.data.data_ptr() == weight.data.data_ptr()


W, X = exact_weight(136, 256), exact_input(2, 256)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pack_weight(X, "int3"), "format is 'int3', which this release does not run"),
        (lambda: pack_weight(X, "fp8", 64), "group_size is 64"),
        (lambda: pack_weight(X[0], "fp8"), r"weight has shape \(256,\)"),
        (lambda: pack_weight(W.data, "fp8"), "weight has dtype torch.float8_e4m3fn"),
        (lambda: PackedWeight.from_fp8(X, W.scale), "weight has dtype torch.bfloat16"),
        (lambda: PackedWeight.from_fp8(W.data, None), "weight_scale_inv must be a tensor"),
        (lambda: PackedWeight.from_fp8(W.data, W.scale[:1]), r"inv has shape \(1, 2\).*\(2, 2\)"),
        (lambda: PackedWeight.from_fp8(W.data, W.scale.byte()), "inv has dtype torch.uint8"),
        (lambda: W.to(BF16), "use dequantize"),
        (lambda: W.dequantize(torch.int8), "dtype is torch.int8"),
        (lambda: linear_func(X[:, :128], W), r"weight has shape \(136, 256\)"),
        (lambda: linear_func(X.float(), W), "x has dtype torch.float32"),
        (lambda: linear_func([1.0], W), "x must be a tensor"),
        (lambda: linear_func(X, W, X[0]), r"bias has shape \(256,\)"),
        (lambda: linear_func(X, W.to("meta")), "is on meta"),
        (lambda: mlp_func(X, W, W, "relu"), r"weight2 has shape \(136, 256\)"),
        (lambda: mlp_func(X, W, W, "relu", concat_layout=True), "need a gated activation"),
        (lambda: experts_func(X, X.long(), X, W, W), r"weight1 has shape \(136, 256\)"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((3, 7, 272), BF16), ((17, 272), torch.float16), ((272,), BF16), ((0, 272), BF16)],
)
def test_linear_is_exact_on_small_integers(shape, dtype, make):
    weight = exact_weight(136, 272, device=make.device)
    x = exact_input(*shape, device=make.device, dtype=dtype).requires_grad_()
    bias = exact_input(136, device=make.device, dtype=torch.float32).requires_grad_()
    out = linear_func(x, weight, bias)
    assert_identical(out, (x.float() @ values(weight).T + bias).to(dtype))
    with torch.no_grad():
        assert_identical(linear_func(x, weight, bias), out)
    grad = exact_input(*out.shape, device=make.device, dtype=dtype)
    out.mul_(1).backward(grad)
    assert_identical(x.grad, (grad.float() @ values(weight)).to(dtype))
    assert_identical(bias.grad, grad.float().reshape(-1, 136).sum(0))


def test_few_rows_are_not_quantised_unless_the_batch_must_not_matter(make):
    weight = exact_weight(136, 256, device=make.device)
    x = torch.randint(-40, 40, (3, 256), device=make.device).to(BF16)
    x[:, ::128] = 448  # so each scale is 1
    assert_identical(linear_func(x, weight), (x.float() @ values(weight).T).to(BF16))
    with batch_invariant():
        assert_identical(linear_func(x, weight), (x.to(E4M3).float() @ values(weight).T).to(BF16))


def test_linear_under_autocast_and_twice_differentiated():
    x = exact_input(5, 256, dtype=torch.float32).requires_grad_()
    with torch.autocast("cpu", BF16):
        out = linear_func(x, W)
    assert_identical(out, linear_func(x.to(BF16), W))
    grad = torch.ones_like(out, requires_grad=True)
    (d_x,) = torch.autograd.grad(out, x, grad, create_graph=True)
    d_x.sum().backward()
    assert_identical(grad.grad, values(W).sum(1).to(BF16).expand(5, -1))


LAYOUTS = {
    "interleaved": (2, {"activation": "swiglu"}),
    "halves": (2, {"activation": "swiglu_oai", "concat_layout": True, "limit": 4.0}),
    "apart": (1, {"activation": "geglu", "recompute": True}),
    "quick": (1, {"activation": "quick_gelu"}),
    "mixed": (1, {"activation": "relu"}),
}


def layer(layout, device, *experts):
    """The arguments after x, with packed weights and with their values."""
    factor, options = LAYOUTS[layout]

    def packed(*shape):
        weight = exact_weight(*experts, *shape, device=device)
        return PackedWeight(weight.data, weight.scale / 16)

    ours = {"weight1": packed(factor * 192, 256), "weight2": packed(256, 192)}
    ours |= {"weight_up": packed(192, 256)} if layout == "apart" else {}
    plain = {name: values(x).to(BF16) for name, x in ours.items()}
    ours |= {"weight2": plain["weight2"]} if layout == "mixed" else {}
    options = options | {"bias1": torch.randn(*experts, factor * 192, device=device, dtype=BF16)}
    return ours | options, plain | options


def compare(function, inputs, ours, plain):
    """Each of the two layers' inputs is rounded to 4 bits of precision, which costs about 2.7%."""
    found, grad = [], function(*inputs, **plain).detach()  # under which no sum cancels
    for arguments in ours, plain:
        out = function(*inputs, **arguments)
        wanted = [x for x in inputs if x.requires_grad]
        found.append((out, *torch.autograd.grad(out, wanted, grad)))
    with torch.no_grad():
        assert_identical(function(*inputs, **ours), found[0][0])
    is_smooth = ours["activation"] != "relu" and "limit" not in ours
    for i, (x, y) in enumerate(zip(*found, strict=True)):
        assert error(x, y) < (0.06 if is_smooth or not i else 0.2) * y.float().norm()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_mlp(layout, device):
    x = torch.randn(2, 40, 256, device=device, dtype=BF16, requires_grad=True)
    compare(mlp_func, [x], *layer(layout, device))


def routed(tokens, device):
    """Some choices name no expert."""
    x = torch.randn(tokens, 256, device=device, dtype=BF16, requires_grad=True)
    index = torch.rand(tokens, 4, device=device).argsort(1)[:, :2].contiguous()
    return x, index, torch.rand(tokens, 2, device=device, requires_grad=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("tokens", [4, 150])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_experts(layout, tokens, device):
    compare(experts_func, routed(tokens, device), *layer(layout, device, 3))


def test_experts_under_autocast_and_twice_differentiated():
    (x, index, weights), (ours, plain) = routed(9, "cpu"), layer("interleaved", "cpu", 3)
    with torch.autocast("cpu", BF16):
        out = experts_func(x.float(), index, weights, **ours)
    assert_identical(out, experts_func(x, index, weights, **ours))
    outs = out, experts_func(x, index, weights, **plain)
    found = [torch.autograd.grad(y.sum(), x, create_graph=True)[0] for y in outs]
    assert_identical(*found)


def test_a_card_without_the_kernels_is_named(stand_in, driver, monkeypatch, tmp_path):
    driver.cards[0] = cards.CARDS["a100"]
    pack = cards.paper_pack(tmp_path, "sm_80")
    monkeypatch.setitem(shipped_packs(), pack.arch, pack.folder)
    driver.know(pack.kernels.values())
    experts = exact_weight(3, 256, 256)
    calls = [
        lambda: pack_weight(X, "fp8"),
        W.dequantize,
        lambda: linear_func(X, W),
        lambda: experts_func(*routed(2, "cpu"), experts, experts, "relu"),
    ]
    for call in calls:
        with pytest.raises(UnsupportedDeviceError, match=r"(?i)A100.*has no.*fp8"):
            call()
    assert not driver.launches


def test_compiled():
    inputs, experts, mlp = routed(9, "cpu"), layer("apart", "cpu", 3)[0], layer("apart", "cpu")[0]

    def function(x, index, weights):
        return linear_func(mlp_func(experts_func(x, index, weights, **experts), **mlp), W)

    outs = function(*inputs), torch.compile(function, backend="aot_eager", fullgraph=True)(*inputs)
    assert_identical(*[(y, torch.autograd.grad(y.sum(), inputs[0])) for y in outs])
