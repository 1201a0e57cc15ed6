"""`gemm_scaled`."""

import math
from dataclasses import replace

import pytest
import torch
from support import interpreted, packs
from support.groups import looped, offsets_of
from support.operands import UNTOUCHED, Operands, View, assert_exact, exact
from support.scaled import E4M3, E5M2, SPANS, fp8, operand

from quack_aot import GemmConfig, SplitKMode, batch_invariant, explain, gemm, gemm_scaled
from quack_aot.testing.gemm_case import NARROW_SCALES

pytestmark = packs.on_hopper
WIDE = GemmConfig.parse("persistent_128x256x64_c2x1_s4")
"""Only the fp8 op has it."""


def check(a, b, bias=None, **options):
    found = gemm_scaled(a[0], b[0].mT, a[1], b[1].mT, bias=bias, **options)
    if (offsets := options.get("cu_seqlens_m")) is None:
        assert_exact(found, exact(a[2], b[2].mT, bias=bias))
    else:
        assert_exact(found, looped(a[2], b[2].mT, bias, offsets))
    return found


@pytest.mark.parametrize("a_kind", SPANS)
@pytest.mark.parametrize("b_kind", SPANS)
@pytest.mark.parametrize("m", [3, 300])
def test_every_kind_of_scale(make, a_kind, b_kind, m):
    found = check(operand(make, m, 400, kind=a_kind), operand(make, 264, 400, kind=b_kind))
    assert found.dtype == torch.bfloat16 and found.is_contiguous()


@pytest.mark.parametrize("types", [(E4M3, E4M3), (E4M3, E5M2), (E5M2, E4M3)])
@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("m", [5, 2000])
def test_types_and_a_bias(make, types, out_dtype, m):
    a, b = operand(make, m, 144, dtype=types[0]), operand(make, 1000, 144, dtype=types[1])
    bias = make.ints(1000, dtype=torch.float16 if out_dtype == torch.float32 else out_dtype)
    assert check(a, b, bias, out_dtype=out_dtype).dtype == out_dtype


@pytest.mark.parametrize("view", [View("t"), View(offset=1), View(step=2), View(pitch_multiple=16)])
@pytest.mark.parametrize("k", [1, 7, 130, 257])
def test_any_strides_and_sizes(make, view, k):
    a, b = (operand(make, x, k, kind=y, view=view) for x, y in ((9, "lines"), (131, "blocks")))
    out = make.out(9, 131, dtype=torch.float16)
    assert check(a, b, out=out) is out
    assert (out.fill_(UNTOUCHED)._base == UNTOUCHED).all()


@pytest.mark.parametrize("mode", SplitKMode)
@pytest.mark.parametrize("kind", ["rows", "lines"])
def test_a_split_k(make, mode, kind):
    a, b = operand(make, 16, 5000, kind=kind), operand(make, 128, 5000, kind=kind)
    check(a, b, make.ints(128), split_k=16, split_k_mode=mode)


def test_a_batch(make):
    a, b = operand(make, 3, 20, 256, kind="lines"), operand(make, 3, 136, 256, kind="blocks")
    check(a, b)
    check(a, [x[0] for x in b])


@pytest.mark.parametrize("kinds", [("rows", "rows"), ("lines", "blocks"), ("tensor", "tensor")])
def test_groups(make, kinds):
    a, b = operand(make, 150, 272, kind=kinds[0]), operand(make, 4, 200, 272, kind=kinds[1])
    check(a, b, make.ints(4, 200), cu_seqlens_m=offsets_of(make, (0, 7, 131, 9), start=1))


def test_scales_without_k_as_torch_takes_them_for_groups(make):
    (a, rows, _), (b, cols, _) = operands = operand(make, 20, 64), operand(make, 2, 24, 64)
    offsets = offsets_of(make, (9, 11))
    found = gemm_scaled(a, b.mT, rows[:, 0], cols[..., 0], cu_seqlens_m=offsets)
    assert torch.equal(found, check(*operands, cu_seqlens_m=offsets))


@pytest.mark.parametrize("kind", ["rows", "blocks"])
def test_empty_operands(make, kind):
    check(operand(make, 0, 16, kind=kind), operand(make, 8, 16, kind=kind))
    a, b = operand(make, 5, 0, kind=kind), operand(make, 2, 8, 0, kind=kind)
    check(a, b, make.ints(8))
    check(a, b, make.ints(2, 8), cu_seqlens_m=offsets_of(make, (2, 3)))


def test_wrong_calls(make):
    (a, rows, _), (b, cols, _) = operand(make, 6, 256), operand(make, 8, 256)
    right = {"A": a, "B": b.T, "scale_a": rows, "scale_b": cols.T}
    for change, message in (
        ({"A": a.bfloat16()}, "A has dtype torch.bfloat16; it must be torch.float8_e4m3fn"),
        ({"A": a.view(E5M2), "B": b.T.view(E5M2)}, "both have dtype torch.float8_e5m2"),
        ({"scale_a": 1.0}, "scale_a must be a tensor, got float"),
        ({"scale_b": None}, "scale_b must be a tensor, got NoneType"),
        ({"scale_a": rows.half()}, "scale_a has dtype torch.float16; it must be torch.float32"),
        ({"use_fast_accum": 1}, "use_fast_accum must be a bool, got 1"),
        ({"scale_b": cols}, r"scale_b has shape \(8, 1\); .* \(1, 8\), \(2, 8\) .* \(2, 1\)"),
        ({"scale_a": rows.to("meta")}, "scale_a is on meta"),
        ({"out_dtype": E4M3}, "out_dtype is torch.float8_e4m3fn"),
        ({"out": fp8(make, 6, 8)}, "out has dtype torch.float8_e4m3fn"),
        ({"out": make.out(6, 8), "out_dtype": torch.float16}, "out_dtype is torch.float16"),
        ({"bias": make.ints(8, dtype=torch.float16)}, "bias has dtype torch.float16"),
        ({"A_idx": offsets_of(make, [1])}, "does not support the argument 'A_idx'"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            gemm_scaled(**right | change)
    with pytest.raises(TypeError, match="FP8 goes to gemm_scaled"):
        gemm(a, b.T)


@pytest.mark.parametrize("batch", [4, 8])
@pytest.mark.parametrize(
    ("k", "name", "shape"),
    [(32, "scale_a", (8, 1)), (256, "scale_a", (8, 2)), (1024, "scale_b", (8, 2))],
)
def test_a_scale_that_lacks_the_batch_is_refused_whatever_the_batch(make, batch, k, name, shape):
    a, b, one = fp8(make, batch, 8, k), fp8(make, batch, 256, k).mT, make.scalar(1)
    scales = {"scale_a": one, "scale_b": one, name: one.new_ones(shape)}
    with pytest.raises(ValueError, match=rf"{name} has shape \(8, \d\); it must be"):
        gemm_scaled(a, b, **scales)


def test_it_compiles_and_refuses_only_a_backward_pass():
    make = Operands("cpu")
    (a, rows, _), (b, cols, _) = operands = operand(make, 6, 32), operand(make, 8, 32)
    compiled = torch.compile(gemm_scaled, backend="aot_eager", fullgraph=True, dynamic=True)
    assert torch.equal(compiled(a, b.T, rows, cols.T), check(*operands))
    found = gemm_scaled(a, b.T, rows, cols.T, bias=make.ints(8).clone().requires_grad_())
    with pytest.raises(NotImplementedError, match="gemm_scaled has no gradient"):
        found.sum().backward()


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(16, 512, 32768), (2048, 2048, 16384)])
@pytest.mark.parametrize("positive", [False, True])
def test_a_long_k_is_as_accurate_as_torch(shape, positive):
    """With positive terms the sums grow, and an accumulator that is never promoted loses most."""
    (m, n, k), make = shape, Operands("cuda")
    a, b = (make.normal(x, k).abs() if positive else make.normal(x, k) for x in (m, n))
    arguments = a.to(E4M3), b.to(E4M3).T, make.scalar(0.75), make.scalar(1.25)
    expected = exact(*arguments[:2], alpha=0.75 * 1.25)
    ours = gemm_scaled(*arguments, out_dtype=torch.float32)
    theirs = torch._scaled_mm(*arguments, out_dtype=torch.float32)
    errors = [float((x - expected).norm() / expected.norm()) for x in (ours, theirs)]
    print(shape, positive, errors)
    assert errors[0] <= 1.01 * errors[1]  # the two differ in the order of their fp32 sums


def test_the_cost_model_prices_scales_by_blocks_apart():
    rows, blocks = (explain(8192, 8192, 8192, fp8=x, gpu="h100") for x in ("rows", "blocks"))
    assert blocks.predicted_us > rows.predicted_us


def test_a_tail_keeps_even_parts_and_is_priced_so(stand_in, driver):
    """96 tiles on 132 SMs: two even parts take two waves, and so gain nothing."""
    whole = GemmConfig.parse("persistent_128x160x64_c1x1_s5")
    cut = replace(whole, split_k=2, split_tail=True)
    make, (m, n, k) = Operands("cpu"), (8 * 128, 12 * 160, 8192)
    (a, rows, _), (b, cols, _) = operand(make, m, k), operand(make, n, k)
    gemm_scaled(a, b.T, rows, cols.T, config=cut)
    params = driver.launches[-1].params
    assert (params["parts"], params["part_steps"], params["helpers"]) == (2, 32, 0)
    times = [explain(m, n, k, fp8="rows", config=x, gpu="h100").predicted_us for x in (whole, cut)]
    assert times[0] < times[1]


@pytest.mark.parametrize("dtype", NARROW_SCALES)
@pytest.mark.parametrize("kinds", [("tensor", "rows"), ("lines", "blocks")])
def test_scales_in_bf16_and_e8m0(make, dtype, kinds):
    a, b = operand(make, 2, 9, 300, kind=kinds[0]), operand(make, 2, 136, 300, kind=kinds[1])
    check(*((x, scale.to(dtype), values) for x, scale, values in (a, b)))


@pytest.mark.skipif(len(NARROW_SCALES) < 2, reason="this PyTorch has no e8m0")
def test_the_ends_of_e8m0(make):
    a, b = (torch.ones(x, 16, device=make.device).to(E4M3) for x in (4, 8))
    bits = torch.tensor([[0], [1], [127], [255]], dtype=torch.uint8, device=make.device)
    scales = bits.view(torch.float8_e8m0fnu), make.scalar(2.0**100)
    with interpreted.gemms():
        found = gemm_scaled(a, b.T, *scales, out_dtype=torch.float32)[:, 0].tolist()
    assert found[:3] == [2.0**-23, 2.0**-22, 2.0**104] and math.isnan(found[3])


@pytest.mark.parametrize(
    ("kinds", "config"),
    [
        (("lines", "blocks"), None),
        (("rows", "rows"), None),
        (("lines", "blocks"), WIDE),
        (("lines", "lines"), WIDE),
        (("rows", "rows"), WIDE),
    ],
)
def test_a_bad_row_spoils_no_other(make, kinds, config):
    """Rows 1 to 6: zeros with a scale of 0; a huge scale; NaN in the data; NaN or inf scales."""
    (a, scale, _), b = operand(make, 20, 256, kind=kinds[0]), operand(make, 136, 256, kind=kinds[1])
    options = {"config": config, "use_fast_accum": True, "out_dtype": torch.float32}
    clean = gemm_scaled(a, b[0].T, scale, b[1].T, **options)
    bits = a.view(torch.uint8)
    bits[1:3], scale[1] = 0, 0
    bits[2, 5], scale[2] = 0x7E, 2.0**100  # 448, which is the largest
    bits[3, 200], scale[4, -1], scale[5, 0], bits[6], scale[6] = (
        0x7F,
        math.nan,
        math.inf,
        0,
        math.inf,
    )
    with interpreted.gemms():
        found = gemm_scaled(a, b[0].T, scale, b[1].T, **options)
    assert torch.equal(found[7:], clean[7:]) and torch.equal(found[0], clean[0])
    assert not found[1].any()
    assert_exact(found[2], 448 * 2.0**100 * b[2][:, 5])
    assert found[[3, 4, 6]].isnan().all() and not found[5].isfinite().any()


@pytest.mark.parametrize(
    ("shape", "options", "start"),
    [
        ((4096, 7168, 16384), {"fp8": "blocks"}, "fp8_blocks_bf16"),
        ((512, 7168, 2048), {"fp8": "blocks"}, "fp8_blocks_bf16"),
        ((128, 32768, 2048), {"fp8": "blocks"}, "scaled_bf16"),
        ((1024, 1024, 2048), {"fp8": "blocks"}, "scaled_bf16"),
        ((32768, 384, 2048), {"fp8": "blocks"}, "scaled_bf16"),
        ((4096, 4096, 8192), {"fp8": "lines"}, "fp8_lines_bf16"),
        ((4096, 12288, 4096), {"fp8": "fast", "dtype": torch.float16}, "fp8_fast_fp16"),
        ((4096, 12288, 4096), {"fp8": "rows"}, "scaled_bf16"),
        ((16, 12288, 4096), {"fp8": "fast"}, "scaled_bf16"),
        ((4096, 4096, 4096), {"fp8": "fast", "epilogue": "gated"}, "fp8_fast_gated"),
        ((8192, 2048, 768), {"fp8": "blocks", "grouped": True, "batch": 8}, "fp8_blocks_grouped"),
        ((8192, 2048, 768), {"fp8": "blocks", "grouped": True, "batch": 64}, "scaled_grouped"),
        ((4096, 4096, 4096), {"fp8": "blocks", "config": GemmConfig(tile_n=192)}, "scaled_bf16"),
    ],
)
def test_only_a_large_call_takes_the_fp8_op(shape, options, start):
    assert explain(*shape, **options, gpu="h100").launches[-1].startswith(start)


def test_under_batch_invariance_fast_accumulation_takes_any_number_of_rows():
    with batch_invariant():
        assert explain(1, 256, 256, fp8="fast", gpu="h100").launches[-1].startswith("fp8_fast")


def test_fast_accumulation_passes_through_the_operator(stand_in, driver):
    make = Operands("cpu")
    (a, rows, _), (b, cols, _) = operand(make, 6, 32), operand(make, 8, 32)
    bias = make.ints(8).clone().requires_grad_()
    gemm_scaled(a, b.T, rows, cols.T, bias=bias, config=WIDE, use_fast_accum=True)
    assert driver.launches[-1].kernel.name.startswith("fp8_fast")


@pytest.mark.gpu
@pytest.mark.parametrize("b_kind", ["blocks", "lines"])
def test_scales_by_blocks_give_the_same_bits_on_both_ops(b_kind):
    make = Operands("cuda")
    (a, rows, _), (b, cols, _) = (operand(make, 2000, 2000, kind=x) for x in ("lines", b_kind))
    a, b = (make.normal(2000, 2000).to(E4M3) for _ in range(2))
    arguments = a, b.T, rows * torch.rand_like(rows), (cols * torch.rand_like(cols)).T
    configs = WIDE, GemmConfig.parse("persistent_128x192x64_c2x1_s5")
    assert torch.equal(
        *(gemm_scaled(*arguments, out_dtype=torch.float32, config=x) for x in configs)
    )


@pytest.mark.gpu
def test_fast_accumulation_is_as_accurate_as_in_torch():
    make = Operands("cuda")
    a, b = (make.normal(2048, 8192).to(E4M3) for _ in range(2))
    arguments = a, b.T, make.scalar(0.75), make.scalar(1.25)
    expected = exact(a, b.T, alpha=0.75 * 1.25)
    options = {"out_dtype": torch.float32, "use_fast_accum": True}
    results = (x(*arguments, **options) for x in (gemm_scaled, torch._scaled_mm))
    ours, theirs = (float((x - expected).norm()) for x in results)
    assert ours <= 1.1 * theirs
