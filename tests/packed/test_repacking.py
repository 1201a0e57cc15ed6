"""Rounding to 4 bits, and `PackedWeight.from_*` against each format's definition."""

import pickle

import pytest
import torch
from support.patching import DEVICES

from quack_aot import PackedWeight, linear_func, pack_weight
from quack_aot.ops.packed import layouts, repacking, rounding

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
AWQ_ORDER = 0, 2, 4, 6, 1, 3, 5, 7


@pytest.fixture(autouse=True)
def in_many_pieces(monkeypatch):
    for module in repacking, rounding:
        monkeypatch.setattr(module, "ELEMENTS_AT_ONCE", 2000)


def words(codes, order=range(8)):
    """Along the last dimension."""
    codes = torch.nn.functional.pad(codes, (0, -codes.shape[-1] % 8))
    return sum(codes[..., x::8] << 4 * i for i, x in enumerate(order)).int()


def int4(shape, size, is_permuted=False, least_zero=0):
    """(codes, scales, zero points, each input's group, values)"""
    groups = torch.arange(shape[-1]) // size
    groups = groups[torch.randperm(shape[-1])] if is_permuted else groups
    scales = torch.randn(*shape[:-1], groups.max() + 1).half()
    codes, zeros = torch.randint(16, shape), torch.randint(16, scales.shape) + least_zero
    values = (codes - zeros[..., groups]) * scales[..., groups].float()
    return codes, scales, zeros, groups.int().expand(*shape[:-2], -1), values


def check(make, layout, tensors, values, device, **options):
    weight = make(**{name: x.to(device) for name, x in tensors.items()}, **options)
    assert (weight.shape, weight.device.type) == (values.shape, device)
    assert torch.equal(weight.dequantize(torch.float32).cpu(), values)
    assert torch.equal(pickle.loads(pickle.dumps(weight.to("cpu"))).dequantize(), values.bfloat16())
    if values.ndim == 2 or weight.order is None:
        again = repacking.published(layout, weight.data, weight.scale, weight.order)
        assert all(torch.equal(again[x], y) for x, y in tensors.items() if "g_idx" not in x)
    return weight


CASES = pytest.mark.parametrize(
    ("shape", "size"), [((40, 256), 128), ((24, 96), 32), ((3, 8, 160), 64), ((16, 288), 288)]
)


@CASES
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("version", "is_permuted"), [(1, False), (1, True), (2, True)])
def test_gptq(shape, size, device, version, is_permuted):
    codes, scales, zeros, groups, values = int4(shape, size, is_permuted, 2 - version)
    tensors = {"qweight": words(codes).mT, "scales": scales.mT, "g_idx": groups}
    tensors["qzeros"] = words(zeros.mT - (2 - version))
    layout = layouts.GPTQ if version == 1 else layouts.GPTQ_V2
    weight = check(PackedWeight.from_gptq, layout, tensors, values, device, version=version)
    assert (weight.order is not None) == (is_permuted and size < shape[-1])
    if len(shape) == 2:
        eye = torch.eye(shape[-1], dtype=torch.float16, device=device)
        assert torch.equal(linear_func(eye, weight).T.cpu(), values.half())


@CASES
@pytest.mark.parametrize("device", DEVICES)
def test_awq(shape, size, device):
    codes, scales, zeros, _, values = int4(shape, size)
    tensors = {"qweight": words(codes.mT, AWQ_ORDER), "qzeros": words(zeros.mT, AWQ_ORDER)}
    check(PackedWeight.from_awq, layouts.AWQ, tensors | {"scales": scales.mT}, values, device)


@CASES
@pytest.mark.parametrize("device", DEVICES)
def test_compressed_tensors_of_any_height(shape, size, device):
    codes, scales, zeros, groups, values = int4((*shape[:-2], shape[-2] - 3, shape[-1]), size, True)
    tensors = {"weight_packed": words(codes), "weight_scale": scales, "weight_g_idx": groups}
    tensors["weight_zero_point"] = words(zeros.mT).mT
    check(PackedWeight.from_compressed_tensors, layouts.COMPRESSED_INT4, tensors, values, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(1, 32), (2, 37, 96)])
def test_mxfp4(shape, device):
    codes = torch.randint(16, shape, dtype=torch.uint8)
    scales = torch.randint(110, 140, (*shape[:-1], shape[-1] // 32), dtype=torch.uint8)
    values = E2M1[codes.long()] * 2.0 ** (scales.float() - 127).repeat_interleave(32, -1)
    pairs = codes[..., ::2] | codes[..., 1::2] << 4
    tensors = {"blocks": pairs.unflatten(-1, (-1, 16)), "scales": scales}
    check(PackedWeight.from_mxfp4, layouts.GPT_OSS, tensors, values, device)
    tensors = {"weight_packed": pairs, "weight_scale": scales}
    check(PackedWeight.from_compressed_tensors, layouts.COMPRESSED_MXFP4, tensors, values, device)


def test_zero_points_of_8_are_dropped_and_wide_scales_narrowed():
    codes, scales, *_ = int4((8, 64), 32)
    weight = PackedWeight.from_gptq(words(codes).T, scales.T.float(), words(torch.full((2, 8), 7)))
    assert (weight.scale.dtype, weight.has_zero_points) == (torch.float16, False)
    values = (codes - 8) * scales.float().repeat_interleave(32, 1)
    assert torch.equal(weight.dequantize(torch.float32), values)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("int4", {}),
        ("int4", {"group_size": -1}),
        ("int4", {"group_size": 32, "zero_points": True}),
        ("mxfp4", {}),
    ],
)
def test_each_value_is_rounded_to_the_nearest(format, options, device):
    weight = (torch.randn(2, 19, 160) * torch.rand(2, 19, 1) + 0.2).bfloat16()
    weight[0, 3] = 0
    packed = pack_weight(weight.to(device), format, **options).to("cpu")
    size = 32 if format == "mxfp4" else options.get("group_size", 128) % 161
    scale = packed.scale.float()[:, :, torch.arange(160) // size, None]
    if format == "mxfp4":
        grid = E2M1 * 2 ** (scale - 127)
    elif packed.has_zero_points:
        grid = (torch.arange(16) - scale[..., 1]) * scale[..., 0]
    else:
        grid = (torch.arange(16) - 8) * scale
    error = (packed.dequantize(torch.float32) - weight).abs()
    assert torch.equal(error, (grid - weight[..., None]).abs().amin(-1))
    assert error.norm() < 0.13 * weight.float().norm()
    assert not error[0, 3].any()


@pytest.mark.parametrize("format", ["int4", "mxfp4"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_what_is_not_finite_spoils_its_own_group(format, bad):
    weight = torch.randn(2, 64)
    weight[1, 40] = bad
    is_finite = pack_weight(weight, format, 32).dequantize().isfinite()
    assert (is_finite[0].all(), is_finite[1, :32].all(), is_finite[1, 40]) == (True, True, False)


Q, S, Z = torch.zeros(8, 16).int(), torch.ones(2, 16).half(), torch.zeros(2, 2).int()
BYTES = torch.zeros(4, 2, 16, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: PackedWeight.from_gptq(Q, Z, S), "scales has dtype torch.int32"),
        (lambda: PackedWeight.from_gptq(Q, S, None), "qzeros must be a tensor"),
        (lambda: PackedWeight.from_gptq(Q, S.T, Z), r"scales has shape \(16, 2\); for a 4-bit"),
        (lambda: PackedWeight.from_gptq(Q, S, Z.repeat(1, 2)), r"qzeros .* must be \(2, 2\)"),
        (lambda: PackedWeight.from_gptq(Q[0], S, Z), "qweight .* must have 2 dimensions"),
        (lambda: PackedWeight.from_gptq(Q[:5], S, Z), "40 inputs; int4 takes a multiple of 32"),
        (lambda: PackedWeight.from_gptq(Q, S, Z, torch.ones(64).int()), "g_idx must put 32 inputs"),
        (lambda: PackedWeight.from_gptq(Q, S, Z, version=3), "version is 3"),
        (lambda: PackedWeight.from_gptq(Q, S.to("meta"), Z), "scales is on meta"),
        (lambda: PackedWeight.from_awq(Q.repeat(4, 1), S, Z), "scales has shape"),
        (lambda: PackedWeight.from_compressed_tensors(Q.char(), S), "weight_packed has dtype"),
        (lambda: PackedWeight.from_mxfp4(BYTES, BYTES[:, :1, 0]), r"scales .* must be \(4, 2\)"),
        (lambda: PackedWeight.from_mxfp4(BYTES.view(4, 4, 8), BYTES[..., 0]), "blocks has shape"),
        (lambda: pack_weight(torch.ones(4, 40), "mxfp4"), "40 inputs"),
        (lambda: pack_weight(torch.ones(4, 64), "int4", 16), "group_size is 16"),
        (lambda: pack_weight(torch.ones(4, 64), "mxfp4", zero_points=True), "no zero points"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
