"""Launches in order: graphs, streams, and kernels that start before the last one has ended."""

import itertools

import pytest
import torch
from support import packs
from support.operands import assert_exact, exact, only_on_cuda, slow_copy
from support.packs import each_way

from quack_aot import gemm, gemm_act, gemm_add, gemm_dact

pytestmark = only_on_cuda


@each_way
@pytest.mark.parametrize("k", [1088, 1087])
def test_a_replayed_graph_reads_the_new_inputs(make, way, k):
    (a, b), c, alpha = make.pair(72, 136, k), make.ints(72, 136), make.scalar(1)
    gemm_add(a, b, c, alpha=alpha, **way)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = [gemm_add(a, b, c, alpha=alpha, **way) for _ in range(3)]
    for scale in (2, -1):
        for x in (a, b, c):
            x.copy_(make.ints(*x.shape))
        alpha.fill_(scale)
        graph.replay()
        for out in outs:
            assert_exact(out, exact(a, b, c, alpha=scale))


@each_way
@pytest.mark.parametrize("name", ["A", "B", "C", "bias", "alpha", "beta", "unaligned A"])
def test_what_the_previous_kernel_writes_last_is_read(make, way, name):
    a, b = make.pair(256, 256, 256)
    call = {"A": a, "B": b, "C": make.ints(256, 256), "bias": make.ints(256)}
    target = make.out(256, 256, dtype=torch.float32 if name in ("alpha", "beta") else a.dtype)
    produce, values = slow_copy(make, target)

    def reading(x):
        if name == "unaligned A":
            return call | {"A": x[:, 1:], "B": b[1:]}
        return call | {name: {"A": x, "B": x.T, "C": x, "bias": x[-1]}.get(name, x[-1, -1])}

    arguments, terms = reading(target), reading(values)
    expected = exact(terms.pop("A"), terms.pop("B"), **terms)
    for _ in range(2):  # the first round makes the plans, so the second's launches are close
        target.fill_(torch.nan)
        produce()
        assert_exact(gemm_add(**arguments, **way), expected)


@each_way
def test_a_result_is_not_written_before_the_previous_kernels(make, way):
    (a, b), out = make.pair(256, 256, 256), make.out(256, 256)
    produce, _ = slow_copy(make, out)
    for _ in range(2):
        produce()
        assert_exact(gemm(a, b, out, **way), exact(a, b))


@each_way
def test_a_chain_of_calls_with_no_sync(make, way):
    x = make.ints(72, 1024)
    shift = torch.eye(1024, dtype=x.dtype, device=x.device).roll(1, 0).T
    expected = x.roll(100, 1)
    for _ in range(100):
        x = gemm(x, shift, **way)
    assert_exact(x, expected)


def test_the_current_stream_is_used(make):
    (a, b), side = make.pair(256, 256, 256), torch.cuda.Stream()
    target = make.out(256, 256)
    produce, values = slow_copy(make, target)
    gemm(a, b)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        produce()
        found = gemm(target.clone(), b)
        assert_exact(found, exact(values, b))


def test_blocks_that_share_tiles_outlive_each_others_signals(make):
    """Many short blocks under heavy loads: a late signal to one that has left would be a fault."""
    a, b = make.pair(1, 64128, 3072)
    expected = exact(a, b)
    for config in packs.baked(packs.SPLIT):
        if config.cluster_m * config.cluster_n > 1:
            outs = [gemm(a, b, config=config, split_k=1 + i % 2) for i in range(100)]
            assert_exact(torch.cat(outs), expected.expand(100, -1))


def each_family(epilogue, layout):
    return [packs.PINGPONG, packs.baked(packs.SPLIT, layout=layout, epilogue=epilogue)[0]]


@pytest.mark.parametrize("name", ["A", "B", "B_up", "C", "bias", "PreAct"])
def test_a_fused_gemm_reads_what_the_previous_kernel_writes_last(make, name):
    a, b = make.pair(256, 256, 256)
    target = make.out(256, 256)
    produce, values = slow_copy(make, target)

    def call(x, config):
        if name == "PreAct":
            return gemm_dact(a, a, x, "relu", config=config)
        given = {"A": a, "B": b, name: {"B": x.T, "B_up": x.T, "bias": x[-1]}.get(name, x)}
        return gemm_act(**given, activation="reglu", config=config)

    for config in each_family(*(("dact", "nn") if name == "PreAct" else ("gated", "nt"))):
        expected = call(values, config)
        for _ in range(2):
            target.fill_(torch.nan)
            produce()
            assert all(map(torch.equal, call(target, config), expected))


def test_fused_splits_on_two_streams_share_no_scratch(make):
    (a, b), streams = make.pair(16, 128, 16384), [torch.cuda.Stream() for _ in range(2)]
    sums, outs = exact(a, b), []
    torch.cuda.synchronize()
    for i, config in itertools.product(range(500), each_family("gated", "nt")):
        with torch.cuda.stream(streams[i % 2]):
            outs.append(gemm_act(a, b, activation="reglu", config=config, split_k=16)[1])
    torch.cuda.synchronize()
    assert_exact(torch.stack(outs), (sums[:, ::2].relu() * sums[:, 1::2]).expand(1000, -1, -1))


def test_fused_outputs_of_over_2_to_the_31_elements(make):
    (a, b), grad_weight = make.pair(2**15 + 8, 2**16, 16), make.ints(16, 2**15)
    rows = [0, 2**14, -9, -1]
    for config in each_family("gated", "nt"):
        pre, post = gemm_act(a, b, activation="reglu", config=config)
        small = gemm_act(a[rows], b, activation="reglu")
        assert torch.equal(pre[rows], small[0]) and torch.equal(post[rows], small[1])
    for config in each_family("dgated", "nn"):
        dx, _ = gemm_dact(a, grad_weight, pre, "reglu", config=config)
        assert torch.equal(dx[rows], gemm_dact(a[rows], grad_weight, small[0], "reglu")[0])
