"""Results of each op and option. `make` runs a test on the CPU, emulated, and on the GPU."""

import itertools
from dataclasses import replace

import pytest
import torch
from support import packs
from support.operands import Operands, View, assert_exact, check, exact
from support.packs import each_way

from quack_aot import SplitKMode, gemm, gemm_add, gemm_add_inplace, gemm_tuned
from quack_aot.core.problem import LAYOUTS

each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
each_mode = pytest.mark.parametrize("mode", SplitKMode, ids=lambda mode: mode.name)


@each_dtype
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_and_output_types(make, dtype, layout):
    for m, n, k in ((1, 512, 1024), (24, 264, 520), (264, 392, 136), (131, 67, 45)):
        a, b = make.pair(m, n, k, layout, dtype=dtype)
        for out_dtype in (dtype, torch.float32):
            check(a, b, out_dtype=out_dtype)
            check(a, b, out=make.out(m, n, dtype=out_dtype))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_config_of_one_layout_takes_single_rows_and_any_output(make, layout):
    others = {x for other in set(LAYOUTS) - {layout} for x in packs.baked(layout=other)}
    config = next(x for x in packs.baked(layout=layout) if x not in others)
    for m, n, k in itertools.product((1, 24), repeat=3):
        a, b = make.pair(m, n, k, layout)
        check(a, b, config=config)
        check(a, b, out=make.out(m, n, view=View("t")), config=config)


def test_sizes_that_grow_by_one(make):
    """All but the first few are planned by a replayed trace."""
    a, b = make.pair(80, 280, 64, "nt")
    for step in range(20):
        check(a[: 60 + step], b)
        check(a[:1], b[:, : 250 + step])


def test_gemm_tuned_takes_quacks_arguments(make):
    a, b = make.pair(40, 48, 56)
    found = gemm_tuned(a, b, out_dtype=torch.float32, tuned=False, cu_seqlens_m=None)
    assert found.dtype == torch.float32
    assert_exact(found, exact(a, b))


@each_way
def test_batches_with_shared_and_own_operands(make, way):
    a, b = make.pair(24, 72, 200, batch=(3,))
    for x, y, bias in itertools.product((a, a[1]), (b, b[2]), (make.ints(72), make.ints(3, 72))):
        if x.dim() + y.dim() > 4:
            check(x, y, make.ints(3, 24, 72), bias=bias, **way)
            check(x, y, out=make.out(3, 24, 72, view=View("b")), **way)
    check(a[:, :1], b[0], **way)
    check(a[:1], b[:1], **way)


@each_way
@pytest.mark.parametrize("n", [136, 37])
def test_bias_c_and_scales_in_each_type(make, way, n):
    a, b = make.pair(70, n, 1088)
    for bias_type, c_type, out_type in itertools.product((torch.bfloat16, torch.float32), repeat=3):
        bias, c = make.ints(n, dtype=bias_type), make.ints(70, n, dtype=c_type)
        check(a, b, c, bias=bias, alpha=0.5, beta=-3, out_dtype=out_type, **way)
    check(a, b, bias=bias, alpha=make.scalar(-2), **way)
    check(a, b, c, alpha=make.scalar(0.25)[0], beta=make.scalar(2).view(1, 1), **way)
    check(a, b, c, alpha=0, **way)


@each_way
def test_a_result_is_rounded_once(make, way):
    a, b = make.pair(70, 72, 1088)
    bias, c = (make.ints(*shape, dtype=torch.float32) for shape in ((72,), (70, 72)))
    check(a, b, -(65 * exact(a, b)).float() + c, bias=bias / 64, alpha=65.0, **way)


@each_way
@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_in_place(make, way, out_dtype):
    a, b = make.pair(136, 264, 1088)
    out, bias = make.ints(136, 264, dtype=out_dtype), make.ints(264)
    for terms in ({}, {"bias": bias, "alpha": 2.0, "beta": make.scalar(-1)}):
        expected, version = exact(a, b, out, **terms), out._version
        assert gemm_add_inplace(a, b, out, **terms, **way) is out
        assert_exact(out, expected)
        assert out._version > version


def test_inference_mode(make):
    with torch.inference_mode():
        a, b = make.pair(16, 24, 32)
        out = torch.full_like(a @ b, torch.nan)
        assert_exact(gemm(a, b, out), exact(a, b))


@each_mode
def test_any_number_of_parts(make, mode):
    a, b = make.pair(70, 136, 37 * 64 - 8)
    bias, c = make.ints(136), make.ints(70, 136)
    for config in (None, packs.COOPERATIVE, packs.PINGPONG, *packs.baked(packs.SPLIT)[:2]):
        for parts in (1, 2, 3, 7, 8, 12, 37, 1000):
            options = {"config": config, "split_k": parts, "split_k_mode": mode}
            check(a, b, c, bias=bias, alpha=2.0, **options)


@each_mode
@pytest.mark.parametrize("config", [packs.COOPERATIVE, packs.PINGPONG], ids=str)
def test_schedules_of_several_tiles_a_block(make, mode, config):
    a, b = make.pair(264, 136, 136, batch=(40,))
    tail = replace(config, split_k=3, split_tail=True)
    check(a, b, config=tail, split_k_mode=mode)
    check(a, b, config=tail, split_k_mode=mode, dynamic_scheduler=True)


@pytest.mark.parametrize("order", "mn")
def test_any_raster(make, order):
    a, b = make.pair(5 * 256 - 8, 7 * 128 - 8, 16)
    for group, dynamic in ((1, False), (3, True), (100, False)):
        config = replace(packs.PINGPONG, raster_order=order, raster_group=group)
        check(a, b, config=config, dynamic_scheduler=dynamic)


@each_dtype
@pytest.mark.parametrize("shape", [(1, 512, 4096), (48, 264, 4096), (520, 392, 1000)], ids=str)
def test_normal_data_is_within_rounding_of_float64(make, dtype, shape):
    m, n, k = shape
    a, b = make.normal(m, k, dtype=dtype), make.normal(n, k, dtype=dtype).T
    c, bias = make.normal(m, n, dtype=dtype), make.normal(n, dtype=dtype)
    expected = exact(a, b, c, bias, 0.7, 1.3)
    summing_error = 2**-17 * exact(a.abs(), b.abs())
    for out_dtype, split_k in itertools.product((dtype, torch.float32), (None, 5)):
        found = gemm_add(a, b, c, None, bias, 0.7, 1.3, out_dtype, split_k=split_k)
        rounding_error = torch.finfo(out_dtype).eps / 2 * expected.abs()
        assert ((found - expected).abs() <= rounding_error + summing_error).all()


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [SplitKMode.SERIAL, SplitKMode.SEPARATE], ids=lambda x: x.name)
def test_ordered_sums_give_the_same_bits_on_every_run(mode):
    make = Operands("cuda")
    a, b = make.normal(136, 8192), make.normal(520, 8192).T
    for config in (None, packs.COOPERATIVE, packs.PINGPONG, *packs.baked(packs.SPLIT)[:2]):
        for parts in (4, 11, 32):
            options = {"config": config, "split_k": parts, "split_k_mode": mode}
            runs = torch.stack([gemm(a, b, out_dtype=torch.float32, **options) for _ in range(20)])
            assert (runs == runs[0]).all(), options


def test_meta_tensors_give_the_results_shape():
    a, b = (torch.empty(x, dtype=torch.float16, device="meta") for x in ((3, 4, 5), (5, 6)))
    found = gemm_add(a, b, a @ b, out_dtype=torch.float32)
    assert (found.shape, found.dtype, found.is_meta) == ((3, 4, 6), torch.float32, True)
