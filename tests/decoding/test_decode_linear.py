"""The GEMMs of a decode layer. `test_untuned_kernels` runs their kernels' edge cases."""

import itertools

import pytest
import torch
from support import packs
from torch.nn import functional as F

from quack_aot import batch_invariant, trace_kernel
from quack_aot.core.linear import TOKEN_TILES, WARP_ROWS
from quack_aot.ops.decoding.linear import SCHEDULE, Branch, Norm, linear, normalise
from quack_aot.planning.decoding.linear import PREFETCH_BYTES, LinearOptions, LinearPlan
from quack_aot.planning.decoding.prefetch import prefetch_values
from quack_aot.planning.heads.layout import Placed
from quack_aot.planning.tensors import Layout
from quack_aot.runtime import launch
from quack_aot.runtime.chain import Chain, Steps
from quack_aot.testing import tensors
from quack_aot.testing.cases import edge_cases, first_wrong

if packs.ARCH != "sm_90a":
    pytest.skip("only Hopper has these kernels", allow_module_level=True)
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
on_kernels = pytest.mark.parametrize("make", ["emulated", CUDA], indirect=True)
on_cuda = pytest.mark.parametrize("make", [CUDA], indirect=True)
EPS = 1e-6


def steps_of(make):
    return Steps(make.ints(1).device, invariant=False)


def gemma_mlp(steps, t, schedule):
    """From the attention's output projection on, with a norm on each branch."""
    norms = [Norm(t[f"norm{i}"], EPS, 1.0) for i in range(3)]
    inner = linear(
        steps,
        t["x"],
        t["gate_up"].chunk(2),
        biases=[None, t["up_bias"]],
        branch=Branch(t["branch"], norms[0]),
        norm=norms[1],
        activation="swiglu",
        schedule=schedule,
    )
    down = linear(steps, inner.out, [t["down"]], advance=t["length"], schedule=schedule).out
    return {"out": normalise(steps, inner.hidden, branch=Branch(down, norms[2])).hidden}


GEMMA_MLP = Chain(gemma_mlp)


def mlp_inputs(make, tokens, hidden=72, width=24):
    return {
        "x": make.normal(tokens, hidden),
        "branch": make.normal(tokens, hidden),
        **{f"norm{i}": make.normal(hidden) / 4 for i in range(3)},
        "gate_up": make.normal(2 * width, hidden) * hidden**-0.5,
        "up_bias": make.normal(width),
        "down": make.normal(hidden, width) * width**-0.5,
        "length": torch.tensor(2**32 - 1, device=make.device),
    }


def run_mlp(inputs, **settings):
    schedule = SCHEDULE._replace(**{"least_columns": 24} | settings)
    return launch.run(GEMMA_MLP, dict(inputs), schedule)["out"]


def rmsnorm(x, weight):
    return x * (x.square().mean(1, keepdim=True) + EPS).rsqrt() * weight


def assert_mlp_is_right(found, inputs):
    t = {name: x.double() for name, x in inputs.items()}
    hidden = t["x"] + rmsnorm(t["branch"], 1 + t["norm0"])
    gate, up = (rmsnorm(hidden, 1 + t["norm1"]) @ t["gate_up"].T).chunk(2, 1)
    down = (F.silu(gate) * (up + t["up_bias"])) @ t["down"].T
    expected = hidden + rmsnorm(down, 1 + t["norm2"])
    assert (found - expected).abs().max() < 2**-6 * expected.abs().max()


def test_the_definition_passes_the_kernels_cases(monkeypatch):
    monkeypatch.setattr(tensors, "DEVICE", "cpu")
    torch.manual_seed(0)
    assert first_wrong(x for x in edge_cases("linear_8_bf16") if x.work < 10**6) is None


@pytest.mark.parametrize(
    "tokens, hidden, change",
    [(2, 72, None), (40, 72, None), (2, 68, None), (2, 72, "fp32 norms"), (2, 72, "columns")],
)
def test_a_chain_is_right_whichever_ops_serve_it(make, tokens, hidden, change):
    inputs = mlp_inputs(make, tokens, hidden)
    if change == "fp32 norms":
        inputs |= {name: x.float() for name, x in inputs.items() if name.startswith("norm")}
    if change == "columns":
        inputs["down"] = inputs["down"].T.contiguous().T
    assert_mlp_is_right(run_mlp(inputs), inputs)
    assert inputs["length"] == 2**32


@on_kernels
def test_a_norm_is_folded_while_x_is_small_and_that_changes_no_bit(make):
    inputs = mlp_inputs(make, 3)
    with trace_kernel("mlp") as folded:
        found = run_mlp(inputs)
    with trace_kernel("mlp") as apart:
        assert torch.equal(run_mlp(inputs, folded_bytes=0, stages=2), found)
    assert [x.kernel for x in folded] == ["linear_8_bf16"] * 3 and len(apart) == 4


@pytest.mark.parametrize("tokens", [9, 35])
def test_a_tokens_bits_depend_on_no_other_token(make, tokens):
    inputs = mlp_inputs(make, tokens, hidden=520)
    inputs["x"][:-1] = torch.nan
    alone = inputs | {name: inputs[name][-1:] for name in ("x", "branch")}
    with batch_invariant():
        found = run_mlp(alone, least_columns=130)
        assert torch.equal(run_mlp(inputs, least_columns=130)[-1:], found)
    assert_mlp_is_right(found, alone)


@pytest.mark.parametrize("most_tokens", [0, 8])
def test_three_weights_with_biases_and_a_residual_are_exact(make, most_tokens):
    x, residual = make.ints(3, 40), make.ints(3, 29)
    weights, biases = ([make.ints(n, *k) for n in (16, 8, 5)] for k in ((40,), ()))
    count = torch.tensor([6], dtype=torch.int32, device=make.device)
    options = {"advance": count, "schedule": SCHEDULE._replace(most_tokens=most_tokens)}
    found = linear(
        steps_of(make), x, weights, biases=biases, residual=residual, out_fp32=True, **options
    )
    expected = x.float() @ torch.cat(weights).float().T + torch.cat(biases) + residual
    assert torch.equal(found.out, expected) and found.hidden is x and count == 7


def test_fp16_does_not_overflow_where_the_normed_row_does_not(make):
    x, weight = (make.normal(n, 64).half() for n in (2, 8))
    x, scales = x.clamp(-2, 2) * 30_000, torch.full_like(x[0], 200)
    found = linear(steps_of(make), x, [weight], norm=Norm(scales, EPS), store_normed=True)
    normed = rmsnorm(x.double(), scales.double())
    torch.testing.assert_close(found.normed, normed.half())
    torch.testing.assert_close(found.out, (found.normed.double() @ weight.double().T).half())


def matrix(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"weights": [matrix(4, 8)] * 4}, "there are 4 weights"),
        ({"weights": [matrix(4, 16)]}, r"must be \(T, K\) and \(N, K\)"),
        ({"weights": [matrix(4, 8).half()]}, "a weight has dtype torch.float16"),
        ({"biases": [matrix(5)]}, "a bias has shape"),
        ({"biases": [None, None]}, "2 biases for 1 weights"),
        ({"residual": matrix(2, 5)}, "residual has shape"),
        ({"norm": Norm(matrix(9), EPS)}, "the norm's weight has shape"),
        ({"branch": Branch(matrix(1, 8), Norm(matrix(8), EPS))}, "the branch has shape"),
        ({"activation": "silu"}, "activation is 'silu'"),
        ({"activation": "swiglu"}, "takes two weights"),
        ({"limit": 7.0}, "has no clamp"),
        ({"advance": torch.zeros(())}, "must be one int32 or int64"),
    ],
)
def test_bad_input_is_named(arguments, message):
    steps = Steps(torch.device("cpu"), invariant=False)
    with pytest.raises((TypeError, ValueError), match=message):
        linear(steps, matrix(2, 8), **{"weights": [matrix(4, 8)]} | arguments)


def layout(*shape):
    return Layout.dense(shape, torch.bfloat16, None)


@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_the_tiles_cover_the_columns_and_only_few_tokens_leave_half_an_sm_free(activation):
    gpu, options = packs.h100(), LinearOptions(activation)
    for n, k, tokens in itertools.product((1, 128, 576, 6144, 152_000), (576, 8192), (1, 4, 64)):
        weights = {f"weight{i}": layout(n, k) for i in range(2 if activation else 1)}
        plan = LinearPlan(gpu, {"x": layout(tokens, k), **weights}, options, invariant=False)
        tiling = plan.tiling
        assert tiling.blocks * tiling.waves * tiling.row_warps * WARP_ROWS >= n * len(weights)
        assert tiling.blocks == gpu.sms or n <= 576
        assert plan.block_tokens <= TOKEN_TILES[-1]
        launched = plan.launch({}, dict.fromkeys(plan.layouts, 0))
        if tokens == 1 or tiling.blocks == gpu.sms:
            assert gpu.occupancy(2, launched.smem_bytes) == (2 if tokens == 1 else 1)


def test_a_prefetch_stays_inside_its_weights():
    """The interpreter does not check those addresses."""
    gpu = packs.h100()
    for rows, k in itertools.product([(3,), (2048, 1024, 1024), (152_000,)], (8, 576, 8192)):
        values = prefetch_values(gpu, [Placed(layout(n, k), 0) for n in rows], PREFETCH_BYTES)
        counts = [values[f"own_rows{i}"] for i in range(3)]
        assert all(0 < x <= n for x, n in zip(counts, rows, strict=False))
        assert not any(counts[len(rows) :]) and values["own_bytes"] in range(16, 2 * k + 1, 16)
        assert sum(counts) * values["own_bytes"] <= PREFETCH_BYTES


@on_cuda
@pytest.mark.parametrize("tokens", [1, 4, 16, 32, 64])
def test_a_models_sizes_give_the_same_bits_in_a_graph(make, tokens):
    inputs = mlp_inputs(make, tokens, hidden=2048, width=6144)
    found, graph = run_mlp(inputs, least_columns=4), torch.cuda.CUDAGraph()
    assert_mlp_is_right(found, inputs)
    with torch.cuda.graph(graph):
        replayed = [run_mlp(inputs, least_columns=4) for _ in range(8)]
    graph.replay()
    assert all(torch.equal(x, found) for x in replayed)
