"""`cu_seqlens_m`, `cu_seqlens_k` and `A_idx`."""

import math
import re
import runpy
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import layers, packs
from support.groups import looped, offsets_of, random_index
from support.operands import UNTOUCHED, Operands, View, assert_exact, poison_free_blocks, slow_copy

import quack_aot
from quack_aot import gemm, gemm_act, gemm_add, gemm_add_inplace, gemm_dact
from quack_aot.generator.tuning.runner.gpu_work import first_fault

pytestmark, compiled = packs.on_hopper, layers.compiled
SIZES = (0, 8, 0, 131, 1, 64, 0)
TOTAL, L, N, K = sum(SIZES), len(SIZES), 136, 72
ODD = View("n", offset=1)


def check(a, b, **options):
    grouping = {x: y for x, y in options.items() if x in ("cu_seqlens_m", "cu_seqlens_k", "A_idx")}
    expected = looped(a, b, options.get("bias"), **grouping)
    poison_free_blocks(expected, a.dtype)
    found = gemm(a, b, **options)
    assert found.is_contiguous()
    assert_exact(found, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("layout", ["nt", "nn", "tn", "tt"])
@pytest.mark.parametrize("gathers", [False, True])
def test_both_cuts_in_every_layout(make, dtype, layout, gathers):
    def ints(*shape, order):
        return make.ints(*shape, dtype=dtype, view=View(layout[order], pitch_multiple=8))

    offsets, rows = offsets_of(make, SIZES), 50 if gathers else TOTAL
    shared = {"A_idx": random_index(make, TOTAL, rows) if gathers else None}
    shared["bias"] = make.ints(L, N, dtype=dtype)
    check(ints(rows, K, order=0), ints(L, K, N, order=1), cu_seqlens_m=offsets, **shared)
    check(ints(K, rows, order=0), ints(TOTAL, N, order=1), cu_seqlens_k=offsets, **shared)


@pytest.mark.parametrize(("n", "k"), [(1, 1), (7, 9), (769, 130)])
def test_odd_sizes_and_unaligned_tensors(make, n, k):
    offsets = offsets_of(make, SIZES, dtype=torch.int64).repeat_interleave(2)[::2]
    index = random_index(make, 3 * TOTAL, 40, torch.int64)[1::3]
    a, b = make.ints(40, k, view=ODD), make.ints(L, k, n, view=ODD)
    check(a, b, cu_seqlens_m=offsets, A_idx=index, bias=make.ints(n, dtype=torch.float32))
    check(a.T, make.ints(TOTAL, n, view=ODD), cu_seqlens_k=offsets, A_idx=index)


def test_a_shared_weight_one_group_and_a_gather_alone(make):
    a, b = make.pair(TOTAL, N, K)
    check(a, b, cu_seqlens_m=offsets_of(make, SIZES), bias=make.ints(L, N))
    check(a, b[None], cu_seqlens_m=offsets_of(make, [TOTAL]))
    check(a, b, A_idx=random_index(make, 300, TOTAL))
    check(a, b, cu_seqlens_k=offsets_of(make, [K]))


def test_more_groups_than_rows(make):
    sizes = [int(i % 37 == 5) * (i % 3 + 1) for i in range(300)]
    a, offsets = make.ints(sum(sizes), 16), offsets_of(make, sizes)
    check(a, make.ints(300, 16, 24), cu_seqlens_m=offsets)
    check(a.T, make.ints(sum(sizes), 24), cu_seqlens_k=offsets)


def test_empty_groups_have_weight_gradients_of_exactly_zero(make):
    a, b = make.pair(64, 64, 16, "tn")
    found = gemm(a, b, make.out(5, 64, 64), cu_seqlens_k=offsets_of(make, (0, 8, 0, 8, 0)))
    assert not found[::2].any() and found[1].any() and found[3].any()


def test_clusters_do_not_straddle_groups(make):
    config = quack_aot.GemmConfig(cluster_m=2)
    check(
        *make.pair(1408, 1408, 640, "tn"), cu_seqlens_k=offsets_of(make, (384, 256)), config=config
    )


def test_rows_in_no_group_enter_no_sum_and_are_zeros_or_left_alone(make):
    a, b, offsets = make.ints(35, K), make.ints(2, K, N), offsets_of(make, (7, 9), start=3)
    a[:3] = a[19:] = math.nan
    check(a, b, cu_seqlens_m=offsets, bias=make.ints(N))
    check(a, b[..., :7], cu_seqlens_m=offsets)
    check(a.T, a, cu_seqlens_k=offsets)
    out = gemm(a, b, make.out(35, N).fill_(UNTOUCHED), cu_seqlens_m=offsets)
    assert_exact(out[3:19], looped(a, b, cu_seqlens_m=offsets)[3:19])
    out[3:19] = UNTOUCHED
    assert (out._base == UNTOUCHED).all()
    for x in gemm_act(a, b, activation="swiglu", cu_seqlens_m=offsets):
        assert not x[:3].any() and not x[19:].any() and x[3:19].isfinite().all()


def test_an_index_out_of_range_reads_zeros(make):
    index = torch.tensor([0, -1, 9, 10, 2**32 + 1, -(2**32), 2**31 - 1, 3], device=make.device)
    a, offsets = make.ints(10, K), offsets_of(make, (3, 5))
    check(a, make.ints(2, K, N), cu_seqlens_m=offsets, A_idx=index)
    check(a.T, make.ints(8, N), cu_seqlens_k=offsets, A_idx=index)


@pytest.mark.parametrize(
    "offsets", [(-5, 10, 2**31 - 1), (40, 3, 20), (-(2**40), 2**32 + 1, 7), (100, 200, 300)]
)
def test_wild_offsets_stay_inside_the_tensors(make, offsets):
    offsets, a = torch.tensor(offsets, device=make.device), make.ints(32, K)
    rows = gemm(a, make.ints(2, K, N), make.out(32, N).zero_(), cu_seqlens_m=offsets)
    matrices = gemm(a.T, make.ints(32, N), make.out(2, K, N), cu_seqlens_k=offsets)
    for out in (rows, matrices):
        assert out.isfinite().all()
        assert (out.fill_(UNTOUCHED)._base == UNTOUCHED).all()


def test_offsets_past_the_ends_are_clamped(make):
    a, b, offsets = make.ints(32, K), make.ints(2, K, N), torch.tensor([-5, 10, 99]).to(make.device)
    assert_exact(gemm(a, b, cu_seqlens_m=offsets), looped(a, b, cu_seqlens_m=offsets.clamp(0, 32)))


@pytest.mark.parametrize("order", "nt")
def test_empty_tensors(make, order):
    offsets, bias, none = offsets_of(make, (2, 3)), make.ints(2, N), offsets_of(make, (0, 0))
    index, view = random_index(make, 5, 3), View(order)
    check(make.ints(5, 0), make.ints(2, 0, N, view=view), cu_seqlens_m=offsets, bias=bias)
    check(make.ints(3, 0), make.ints(2, 0, N, view=view), cu_seqlens_m=offsets, A_idx=index)
    check(
        make.ints(0, K), make.ints(2, K, N, view=view), cu_seqlens_m=offsets, A_idx=index, bias=bias
    )
    check(make.ints(K, 0), make.ints(5, N), cu_seqlens_k=offsets, A_idx=index, bias=bias)
    check(make.ints(0, K), make.ints(2, K, N, view=view), cu_seqlens_m=none)
    check(make.ints(5, K), make.ints(0, K, N, view=view), cu_seqlens_m=none[:1])
    check(make.ints(K, 0), make.ints(0, N), cu_seqlens_k=none, bias=bias)
    assert gemm(make.ints(K, 5), make.ints(5, N), cu_seqlens_k=none[:1]).shape == (0, K, N)


def test_c_and_scales(make):
    offsets, (a, b) = offsets_of(make, SIZES), (make.ints(TOTAL, K), make.ints(L, K, N))
    c, alpha = make.ints(TOTAL, N, dtype=torch.float32), make.scalar(2)
    found = gemm_add(a, b, c, alpha=alpha, beta=-3.0, cu_seqlens_m=offsets, dynamic_scheduler=True)
    assert_exact(found, 2 * looped(a, b, cu_seqlens_m=offsets) - 3 * c)
    total, d = make.ints(L, K, N, dtype=torch.float32), make.ints(TOTAL, N)
    expected = total + looped(a.T, d, cu_seqlens_k=offsets)
    assert_exact(gemm_add_inplace(a.T, d, total, cu_seqlens_k=offsets), expected)


@pytest.mark.parametrize("cut", "mk")
@pytest.mark.parametrize("holding", ["interleaved", "concatenated", "apart"])
def test_a_gated_activation(make, cut, holding):
    side = {f"cu_seqlens_{cut}": offsets_of(make, SIZES), "A_idx": random_index(make, TOTAL, 50)}
    a, bias = make.ints(50, K), make.ints(L, N)
    a, b = (a, make.ints(L, K, N, view=View("t"))) if cut == "m" else (a.T, make.ints(TOTAL, N))
    pre, halves = 0.5 * looped(a, b, 2 * bias, **side), (b[..., ::2], b[..., 1::2])
    if holding == "concatenated":
        b, side["concat_layout"] = torch.cat(halves, -1), ("B",)
    elif holding == "apart":
        b, side["B_up"] = halves
    found = gemm_act(a, b, None, bias, "reglu", 0.5, **side)
    assert_exact(found[0], pre)
    assert_exact(found[1], pre[..., ::2].relu() * pre[..., 1::2])


@pytest.mark.parametrize("cut", "mk")
def test_an_activation_and_its_derivative(make, cut):
    side, a = {f"cu_seqlens_{cut}": offsets_of(make, SIZES)}, make.ints(TOTAL, K)
    a, b = (a, make.ints(L, K, N)) if cut == "m" else (a.T, make.ints(TOTAL, N))
    product = looped(a, b, **side)
    assert_exact(gemm_act(a, b, activation="relu", store_preact=False, **side)[1], product.relu())
    pre = make.ints(*product.shape)
    dx, post = gemm_dact(a, b, pre, "relu", **side)
    assert_exact(dx, product * (pre > 0))
    assert_exact(post, pre.relu())


def gradients(function, inputs, grad):
    leaves = [x.detach().requires_grad_() for x in inputs]
    result = function(*leaves)
    return torch.autograd.grad(result, leaves, grad.to(result.dtype))


@pytest.mark.parametrize("gathers", [False, True])
@pytest.mark.parametrize("kind", ["nt", "nn", "shared", "k"])
def test_gradients(make, kind, gathers):
    """Four rows are in no group, and two indices are out of range."""
    offsets, rows = offsets_of(make, (0, 5, 0, 7), start=1), 16
    side = {"cu_seqlens_k" if kind == "k" else "cu_seqlens_m": offsets}
    if gathers:
        side["A_idx"] = torch.randperm(rows, generator=make.generator, device=make.device) - 1
        side["A_idx"][3:5] = 2
    a, bias = make.ints(rows, 24), make.ints(4, 8, dtype=torch.float32)
    shape = {"k": (rows, 8), "shared": (24, 8)}.get(kind, (4, 24, 8))
    inputs = a.T if kind == "k" else a, make.ints(*shape, view=View("nt"[kind == "nt"])), bias
    grad = make.ints(*((4, 24, 8) if kind == "k" else (rows, 8)))
    expected = gradients(lambda *x: looped(*x, **side), [x.double() for x in inputs], grad)
    found = gradients(lambda a, b, bias: gemm(a, b, bias=bias, **side), inputs, grad)
    for x, y in zip(found, expected, strict=True):
        assert_exact(x, y)


def test_nan_past_the_last_group_reaches_no_gradient(make):
    a, b, c, grad = make.ints(32, K), make.ints(2, K, N), make.ints(32, N), make.ints(32, N)
    a[16:] = c[16:] = grad[16:] = math.nan
    side = {"activation": "silu", "cu_seqlens_m": offsets_of(make, (8, 8))}
    found = gradients(lambda *x: gemm_act(*x, **side)[1], (a, b, c, make.ints(N)), grad)
    assert all(x.isfinite().all() and x.any() for x in found)
    assert not found[0][16:].any() and not found[2][16:].any()


def test_the_gradient_of_a_gather_alone(make):
    index, inputs, grad = random_index(make, 20, 9), make.pair(9, 8, 16), make.ints(20, 8)
    expected = gradients(lambda *x: looped(*x, A_idx=index), [x.double() for x in inputs], grad)
    found = gradients(lambda *x: gemm(*x, A_idx=index), inputs, grad)
    for x, y in zip(found, expected, strict=True):
        assert_exact(x, y)


def test_normal_data_under_autocast(make):
    a, b = (make.normal(*x, dtype=torch.float32) for x in ((TOTAL, K), (L, K, N)))
    offsets = offsets_of(make, SIZES)
    with torch.autocast(make.device, torch.bfloat16):
        found = gemm_act(a, b.requires_grad_(), activation="swiglu", cu_seqlens_m=offsets)[1]
    pre = looped(a.bfloat16(), b.bfloat16(), cu_seqlens_m=offsets)
    expected = F.silu(pre[:, ::2]) * pre[:, 1::2]
    torch.testing.assert_close(found.double(), expected, rtol=2**-7, atol=1e-3)
    assert torch.autograd.grad(found.sum(), b)[0].dtype == torch.float32


def test_compiled_with_dynamic_sizes(compiled):
    def layer(a, b, offsets, index):
        return gemm_act(a, b, activation="reglu", cu_seqlens_m=offsets, A_idx=index)[1]

    make, whole = Operands("cpu"), compiled(layer, dynamic=True)
    for sizes in ((3, 0, 8), (5, 6, 2)):
        side = {"offsets": offsets_of(make, sizes), "index": random_index(make, sum(sizes), 7)}
        inputs = make.ints(7, 16).clone(), make.ints(3, 16, 24).clone()
        grad = make.ints(sum(sizes), 12)
        found, expected = (gradients(partial(f, **side), inputs, grad) for f in (whole, layer))
        assert all(map(torch.equal, found, expected))


def wrong_calls(make):
    a, b, offsets = make.ints(8, 16), make.ints(2, 16, 24), offsets_of(make, (3, 5))
    yield {"cu_seqlens_k": offsets}, "cu_seqlens_m and cu_seqlens_k are both given"
    yield {"cu_seqlens_m": [0, 3, 8]}, "cu_seqlens_m must be a tensor, got list"
    yield {"cu_seqlens_m": offsets.float()}, "cu_seqlens_m has dtype torch.float32"
    yield {"cu_seqlens_m": offsets[1:]}, "B has 2 matrices, so cu_seqlens_m needs 3 offsets, not 2"
    yield {"cu_seqlens_m": offsets[:0]}, r"cu_seqlens_m has shape \(0,\)"
    yield {"cu_seqlens_m": offsets.to("meta")}, "cu_seqlens_m is on meta"
    yield {"A_idx": offsets[None]}, r"A_idx has shape \(1, 3\)"
    yield {"A": a[None]}, "with cu_seqlens_m it must have 2 dimensions"
    yield {"cu_seqlens_m": None, "cu_seqlens_k": offsets}, r"B has shape \(2, 16, 24\)"
    yield (
        {"cu_seqlens_m": None, "cu_seqlens_k": offsets, "B": b[0], "A_idx": offsets},
        "K is 3 and 16",
    )
    yield {"bias": make.ints(3, 24)}, r"it must be \(24,\) or \(2, 24\)"
    yield {"out": make.out(2, 8, 24)}, r"out has shape \(2, 8, 24\)"
    yield {"concat_layout": ("out",)}, "concat_layout names 'out'"


def test_wrong_calls(make):
    right = {
        "A": make.ints(8, 16),
        "B": make.ints(2, 16, 24),
        "cu_seqlens_m": offsets_of(make, (3, 5)),
    }
    for change, message in wrong_calls(make):
        with pytest.raises((TypeError, ValueError), match=message):
            gemm(**right | change)


def test_one_launch_serves_all_groups_and_k_is_not_split(stand_in, driver):
    make = Operands("cpu")
    arguments = make.ints(50, K), make.ints(L, K, N)
    side = {"cu_seqlens_m": offsets_of(make, SIZES), "A_idx": random_index(make, TOTAL, 50)}
    gemm(*arguments, **side)
    assert [x.kernel.name[:15] for x in driver.launches] == ["grouped_bf16_nn"]
    with pytest.raises(ValueError, match="split_k is 2, but K is not split with groups"):
        gemm(*arguments, split_k=2, **side)


@pytest.mark.parametrize("groups", [2, 200])
def test_waves_of_groups_are_dynamic(stand_in, driver, groups):
    make, config, rows = Operands("cpu"), quack_aot.GemmConfig(tile_m=128, tile_n=256), 32
    a, b, offsets = make.ints(groups * rows, 8), make.ints(groups, 8, 8), [rows] * groups
    gemm(a, b, cu_seqlens_m=offsets_of(make, offsets), config=config)
    params = driver.launches[-1].params
    assert bool(params["ticket"]) == (groups == 200)


@pytest.mark.gpu
@pytest.mark.parametrize("name", packs.side_kernels())
def test_every_baked_kernel_on_its_edges(name):
    assert first_fault(name) is None


@pytest.mark.gpu
def test_a_graph_follows_the_offsets_and_the_indices():
    make = Operands("cuda")
    a, b, d = make.ints(50, K), make.ints(L, K, N), make.ints(TOTAL, N)
    offsets, index = offsets_of(make, SIZES), random_index(make, TOTAL, 50)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        rows = gemm(a, b, cu_seqlens_m=offsets, A_idx=index)
        matrices = gemm(a.T, d, cu_seqlens_k=offsets, A_idx=index)
    for sizes in (SIZES[::-1], (0,) * L, (1,) * L):
        offsets.copy_(offsets_of(make, sizes))
        index.copy_(random_index(make, TOTAL, 50))
        graph.replay()
        assert_exact(rows, looped(a, b, cu_seqlens_m=offsets, A_idx=index))
        assert_exact(matrices, looped(a.T, d, cu_seqlens_k=offsets, A_idx=index))


@pytest.mark.gpu
@pytest.mark.parametrize("cut", "mk")
def test_offsets_that_the_previous_kernel_writes_late(cut):
    """As 16-bit values, the words of these offsets are 0, 1.0 and 2.0: 0, 16256 and 16384."""
    make, a = Operands("cuda"), Operands("cuda").ints(16384, 8)
    words = torch.zeros(1, 8, dtype=torch.bfloat16, device="cuda")
    write, _ = slow_copy(make, words, torch.tensor([[0, 0, 1, 0, 2, 0, 2, 0]]))
    a, b = (a, make.ints(3, 8, 8)) if cut == "m" else (a.T, make.ints(16384, 8))
    side = {f"cu_seqlens_{cut}": words[0].view(torch.int32)}
    for _ in range(3):
        words.zero_()
        write()
        found = gemm(a, b, out_dtype=torch.float32, **side)
        assert side[f"cu_seqlens_{cut}"].tolist() == [0, 16256, 16384, 16384]
        assert_exact(found, looped(a, b, **side))


@pytest.mark.gpu
@pytest.mark.parametrize("cut", "mk")
def test_indices_that_the_previous_kernel_writes_late(cut):
    make = Operands("cuda")
    words, a = make.out(1, 8), make.ints(16385, 8)
    write, _ = slow_copy(make, words, torch.tensor([[1, 0, 2, 0, 0, 0, 1, 0]]))
    a, b = (a, make.ints(2, 8, 8)) if cut == "m" else (a.T, make.ints(4, 8))
    side = {f"cu_seqlens_{cut}": offsets_of(make, (1, 3)), "A_idx": words[0].view(torch.int32)}
    for _ in range(3):
        words.zero_()
        write()
        found = gemm(a, b, **side)
        assert side["A_idx"].tolist() == [16256, 16384, 0, 16256]
        assert_exact(found, looped(a, b, **side))


@pytest.mark.gpu
@pytest.mark.parametrize("gathers", [False, True])
def test_a_layer_of_many_experts(gathers):
    make, sizes = Operands("cuda"), [i * 37 % 301 for i in range(128)]
    a, b, d = (
        make.ints(sum(sizes), 512),
        make.ints(128, 512, 768, view=View("t")),
        make.ints(sum(sizes), 768),
    )
    offsets, index = (
        offsets_of(make, sizes),
        random_index(make, sum(sizes), sum(sizes), torch.int64),
    )
    source, side = (a[index], {"A_idx": index}) if gathers else (a, {})
    forward = [gemm(a, b, cu_seqlens_m=offsets, **side) for _ in range(20)]
    backward = [gemm(a.T, d, cu_seqlens_k=offsets, **side) for _ in range(5)]
    assert_exact(forward[0], looped(source, b, cu_seqlens_m=offsets))
    assert_exact(backward[0], looped(source.T, d, cu_seqlens_k=offsets))
    assert all(torch.equal(x, runs[0]) for runs in (forward, backward) for x in runs)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_example_matches_its_loop_and_learns(device, monkeypatch, capsys):
    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    runpy.run_path(str(Path(__file__).parents[2] / "examples/experts.py"))
    error, *losses = map(float, re.findall(r"(?:most|loss) (\S+)", capsys.readouterr().out))
    assert error < 0.02 and losses[-1] < losses[0] / 3


@pytest.mark.parametrize(("shared", "traced"), [(False, False), (True, False), (False, True)])
def test_a_transposed_weights_gradient_needs_no_gathered_copy(
    make, monkeypatch, compiled, shared, traced
):
    a, grad = make.ints(50, K), make.ints(TOTAL, N)
    weight = make.ints(*(L,) * (not shared), N, K).clone().requires_grad_()
    side = {"cu_seqlens_m": offsets_of(make, SIZES), "A_idx": random_index(make, TOTAL, 50)}
    side["A_idx"][::2] = -1
    monkeypatch.setattr("quack_aot.ops.gemm.products.gathered", None)

    def product(weight):
        return gemm(a, weight.mT, **side)

    (found,) = torch.autograd.grad((compiled(product) if traced else product)(weight), weight, grad)
    wide = weight.detach().double().requires_grad_()
    assert found.is_contiguous()
    assert_exact(found, torch.autograd.grad(looped(a, wide.mT, **side), wide, grad.double())[0])


@pytest.mark.parametrize(
    ("activation", "backward", "order", "variant"),
    [
        ("reglu", False, "n", "gather_gated_bf16_nn"),
        ("relu", False, "n", "gather_act_bf16_nn"),
        ("reglu", True, "t", "gather_dgated_bf16_nt"),
        ("relu", True, "t", "gather_dact_bf16_nt"),
        ("reglu", False, "t", "grouped_gated_bf16_nt"),
        ("reglu", True, "n", "grouped_dgated_bf16_nn"),
    ],
)
def test_a_fused_weight_is_read_in_either_order(
    stand_in, driver, activation, backward, order, variant
):
    make = Operands("cpu")
    a, b = make.ints(TOTAL, K), make.ints(L, K, N, view=View(order))
    preact = [make.ints(TOTAL, N * (1 + (activation == "reglu")))] * backward
    function = partial(gemm_dact if backward else gemm_act, a, b, *preact, activation=activation)
    function(cu_seqlens_m=offsets_of(make, SIZES))
    assert [x.kernel.name.partition("_persistent")[0] for x in driver.launches] == [variant]

    driver.launches.clear()  # a config that only the epilogue's own layout has still holds
    config = quack_aot.GemmConfig.parse("persistent_128x128x64_c1x2_s6_pingpong")
    function(cu_seqlens_m=offsets_of(make, SIZES), config=config)
    assert driver.launches[-1].kernel.name.startswith("grouped_")
