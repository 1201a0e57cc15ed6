"""`quantize_fp8`."""

import math

import pytest
import torch
from support import layers, packs

from quack_aot import UnsupportedDeviceError, gemm_scaled, quantize_fp8
from quack_aot.bench import quantize_bench
from quack_aot.core.quantize import SCALINGS
from quack_aot.ops.gemm.scaled_steps import Scaled
from quack_aot.ops.quantize.definition import dequantized
from quack_aot.runtime.device import get_device
from quack_aot.testing.views import View

pytestmark = packs.on_hopper
real, compiled = layers.real, layers.compiled
each_scaling = pytest.mark.parametrize("scaling", SCALINGS)
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def block_by_block(x, scaling, dtype):
    """Of a matrix, with none of the definition's code."""
    sides = {"row": (1, 10**9), "tensor": (10**9,) * 2, "1x128": (1, 128), "128x128": (128, 128)}
    (height, width), x, rows, scales = sides[scaling], x.cpu().float(), [], []
    for band in x.split(height):
        blocks = band.split(width, 1)
        scales.append([y.abs().max() / torch.tensor(torch.finfo(dtype).max) for y in blocks])
        rows.append(torch.cat([y * (1 / z) for y, z in zip(blocks, scales[-1], strict=True)], 1))
    return torch.cat(rows).to(dtype), torch.tensor(scales)


def assert_same(found, expected):
    for x, y in zip(found, expected, strict=True):
        assert x.dtype == y.dtype
        torch.testing.assert_close(x.cpu().float(), y.cpu().float(), rtol=0, atol=0, equal_nan=True)


@each_scaling
def test_each_block_has_its_own_scale(make, scaling):
    source, dtype = (torch.float16, E4M3) if "x" in scaling else (torch.float32, E5M2)
    x = make.normal(130, 136, dtype=source)
    expected = block_by_block(x, scaling, dtype)
    assert_same(quantize_fp8(x, scaling, dtype), expected)
    both = quantize_fp8(x, scaling, dtype, transposed=True)
    assert_same(both, expected + block_by_block(x.T, scaling, dtype))
    assert both[0].is_contiguous() and both[2].is_contiguous()


@each_scaling
def test_gemm_scaled_takes_the_results(real, scaling):
    x, weights = real.normal(2, 40, 272), real.normal(2, 144, 272, view=View("t"))
    (a, scale_a), (b, scale_b) = quantize_fp8(x, scaling), quantize_fp8(weights, scaling)
    error = gemm_scaled(a, b.mT, scale_a, scale_b.mT).float() - x.float() @ weights.float().mT
    assert 0 < error.std() < 0.05 * math.sqrt(272)


@each_scaling
def test_nan_and_inf_change_no_other_element(make, scaling):
    x = make.normal(8 if "x" in scaling else 4, 136)  # only 8 rows take the quick branch
    x[1], x[2, 5], x[3, 130] = 0, 0, 0
    clean = quantize_fp8(x, scaling, transposed=True)
    x[1], x[2, 5], x[3, 130] = math.nan, math.inf, -math.inf
    found = quantize_fp8(x, scaling, transposed=True)
    assert_same(quantize_fp8(x, scaling), found[:2])
    assert_same(found[1::2], clean[1::2])
    for ours, theirs, source in zip(found[::2], clean[::2], (x, x.T), strict=True):
        assert_same([ours.float()], [theirs.float().where(source.isfinite(), math.nan)])


@pytest.mark.parametrize("scaling", ["row", "1x128"])
def test_zeros_and_huge_and_tiny_values(make, scaling):
    x = make.normal(4, 16, dtype=torch.float32)
    x[0], x[1, 3], x[2] = 0, -torch.finfo().max, 2.0**-130
    data, scale = quantize_fp8(x, scaling)
    found = dequantized(Scaled(data, scale))
    assert data.float().isfinite().all() and (scale > 0).all() and scale.isfinite().all()
    assert torch.equal(found[::2], x[::2])
    assert data.float()[1, 3] == -448 and data.float()[1].count_nonzero() == 1


@pytest.mark.parametrize("scaling", ["row", "tensor", "1x128"])
@pytest.mark.parametrize("shape", [(0, 8), (3, 0), (0, 2, 8), (5,), (2, 1, 3, 9)])
def test_any_shape(make, scaling, shape):
    x, options = make.normal(*shape), {"transposed": len(shape) > 1}
    found = quantize_fp8(x, scaling, **options)
    assert found[0].shape == shape and all(y.dim() == len(shape) for y in found)
    assert all((y > 0).all() for y in found[1::2])
    shapes = [y.shape for y in quantize_fp8(x.to("meta"), scaling, **options)]
    assert [y.shape for y in found] == shapes
    if x.numel():
        torch.testing.assert_close(found[0].float() * found[1], x.float(), rtol=2**-4, atol=1e-4)


def test_a_broadcast_row(make):
    x = make.normal(1, 24).expand(3, 24)
    assert_same(quantize_fp8(x), block_by_block(x, "row", E4M3))


def test_a_row_too_long_for_shared_memory_takes_two_passes(driver, stand_in):
    quantize_fp8(torch.empty(1, 60_000))
    assert [x.kernel.name for x in driver.launches] == ["clear", *["quantize_tiles_bf16"] * 2]


def test_a_card_without_the_kernels_is_named(driver, stand_in, monkeypatch):
    monkeypatch.delitem(get_device(0).dispatcher.pack.kernels, "quantize_tiles_bf16")
    with pytest.raises(UnsupportedDeviceError, match=r"H100.* has no FP8 kernels"):
        quantize_fp8(torch.empty(1, 8))


@pytest.mark.parametrize(
    ("scaling", "transposed", "kernels"),
    [
        ("row", False, ["rows"]),
        ("1x128", True, ["tiles"]),
        ("128x128", True, ["tiles"]),
        ("row", True, ["clear", "tiles", "tiles"]),
        ("tensor", False, ["clear", "tiles", "tiles"]),
    ],
)
def test_the_passes_over_memory(driver, stand_in, scaling, transposed, kernels):
    quantize_fp8(torch.empty(2, 256, 4096, dtype=torch.bfloat16), scaling, transposed=transposed)
    names = [x.kernel.name.removeprefix("quantize_").removesuffix("_bf16") for x in driver.launches]
    assert names == kernels


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x must be a tensor"),
        ({"x": torch.ones(2, 2, dtype=torch.float64)}, TypeError, "x is torch.float64"),
        ({"x": torch.ones(())}, ValueError, "at least 1 dimension"),
        ({"x": torch.ones(2), "transposed": True}, ValueError, "2 dimensions"),
        ({"scaling": "column"}, ValueError, "scaling is 'column'"),
        ({"dtype": torch.int8}, TypeError, "dtype is torch.int8"),
    ],
)
def test_a_wrong_call_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        quantize_fp8(**{"x": torch.ones(2, 2)} | arguments)


class EveryWay(torch.nn.Module):
    def forward(self, x):
        return *quantize_fp8(x, "1x128", E5M2, transposed=True), *quantize_fp8(x[None, None])


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_graph_serves_any_number_of_tokens(real, compiled, backend):
    ours = compiled(EveryWay(), backend, dynamic=True)
    for tokens in 130, 300:
        x = real.normal(tokens, 264).clone().requires_grad_()
        assert_same(ours(x), EveryWay()(x))
        assert not any(y.requires_grad for y in (*ours(x), *EveryWay()(x)))


@pytest.mark.parametrize("strict", [True, False])
def test_export_keeps_the_operator(real, strict):
    shapes, x = ({0: torch.export.Dim("tokens", min=129)},), real.normal(300, 264).clone()
    program = torch.export.export(EveryWay(), (x,), dynamic_shapes=shapes, strict=strict)
    assert "quack_aot.quantize_fp8." in str(program.graph)
    assert_same(program.module()(x[:140]), EveryWay()(x[:140]))


@each_scaling
def test_the_fake_has_the_real_strides(real, scaling):
    arguments = real.normal(2, 130, 136).clone(), scaling, E4M3, True
    torch.library.opcheck(torch.ops.quack_aot.quantize_fp8, arguments, test_utils="test_faketensor")


def test_bench_checks_and_times_it(command, pretended, monkeypatch):
    monkeypatch.setattr(quantize_bench, "SHAPES", [(3, 8)])
    monkeypatch.setattr(quantize_bench, "SCALINGS", ["1x128"])
    *_, plain, transposed = command("bench --suite quantize").splitlines()
    assert "right" in plain and transposed.startswith("1x128, transposed") and "right" in transposed
    monkeypatch.setattr(quantize_bench, "quantized", lambda x, *_: (x, x))
    assert "differs from its definition" in command("bench --suite quantize")
