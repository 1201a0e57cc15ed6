"""FP8 weights in a decode step. `test_untuned_kernels` runs the kernels' edge cases."""

import pytest
import torch
from support import packs
from support.operands import Operands
from torch.nn import functional as F

from quack_aot import batch_invariant, quantize_fp8
from quack_aot.ops.decoding.linear import Norm, linear
from quack_aot.ops.experts.decode import decode_experts, is_decoding
from quack_aot.ops.experts.layer_spec import ExpertOptions
from quack_aot.ops.quantize.definition import weight_values
from quack_aot.runtime import launch
from quack_aot.runtime.chain import Chain, Steps

pytestmark = packs.on_hopper
HIDDEN, WIDTH = 144, 32
on_kernels = pytest.mark.parametrize(
    "make", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


def mlp(steps, t, _):
    def project(x, *names, **options):
        weights, scales = ([t[name + kind] for name in names] for kind in ("", "_scale"))
        return linear(steps, x, weights, scales=scales, **options).out

    inner = project(t["x"], "gate", "up", norm=Norm(t["norm"], 1e-6), activation="swiglu")
    return {"out": project(inner, "down", residual=t["x"], biases=[t["bias"]])}


MLP = Chain(mlp)


def in_fp8(make, name, *shape, scaling="128x128"):
    data, scale = quantize_fp8(make.normal(*shape) * shape[-1] ** -0.5, scaling)
    return {name: data, f"{name}_scale": scale}


def mlp_inputs(make, tokens):
    t = {"x": make.normal(tokens, HIDDEN), "norm": make.normal(HIDDEN), "bias": make.normal(HIDDEN)}
    t |= in_fp8(make, "gate", WIDTH, HIDDEN) | in_fp8(make, "up", WIDTH, HIDDEN, scaling="row")
    return t | in_fp8(make, "down", HIDDEN, WIDTH)


def error(found, expected):
    return (found.float() - expected).norm() / expected.norm()


@pytest.mark.parametrize(("tokens", "most_error"), [(2, 0.004), (17, 0.04)])
def test_few_tokens_stay_in_16_bits_and_more_are_quantised(make, tokens, most_error):
    t = mlp_inputs(make, tokens)
    gate, up, down = (weight_values(t[x], t[f"{x}_scale"]).T for x in ("gate", "up", "down"))
    x = F.rms_norm(t["x"].float(), (HIDDEN,), t["norm"].float(), 1e-6)
    expected = (F.silu(x @ gate) * (x @ up)) @ down + t["bias"] + t["x"]
    assert error(launch.run(MLP, t, ())["out"], expected) < most_error


@on_kernels
def test_an_invariant_token_keeps_its_bits(make):
    t = mlp_inputs(make, 17)
    with batch_invariant():
        alone = launch.run(MLP, t | {"x": t["x"][-1:]}, ())["out"]
        assert torch.equal(launch.run(MLP, t, ())["out"][-1:], alone)


def test_two_launches_that_prefetch_only_their_own_weights(driver, stand_in):
    inputs = mlp_inputs(Operands("cpu"), 2)
    driver.launches.clear()
    launch.run(MLP, inputs, ())
    assert [x.kernel.name for x in driver.launches] == ["linear_fp8_8_bf16"] * 2
    prefetches = [(x.params["own_pitch0"], x.params["own_bytes"]) for x in driver.launches]
    assert prefetches == [(HIDDEN, HIDDEN), (WIDTH, WIDTH)]


def test_a_misshapen_scale_is_named(make):
    t = mlp_inputs(make, 2)
    with pytest.raises(ValueError, match="scale_b has shape"):
        launch.run(MLP, t | {"down_scale": t["up_scale"]}, ())


def experts_inputs(make):
    t = {"x": make.normal(2, HIDDEN), "top_k_weights": make.normal(2, 1)}
    t["top_k_index"] = torch.tensor([[1], [0]], device=make.device)
    return (
        t
        | in_fp8(make, "weight1", 2, 2 * WIDTH, HIDDEN)
        | in_fp8(make, "weight2", 2, HIDDEN, WIDTH)
    )


def test_experts_equal_those_on_the_dequantised_weights(make):
    t, options = experts_inputs(make), ExpertOptions("swiglu", None, True)
    first, second = (weight_values(t[x], t[f"{x}_scale"]).flip(0) for x in ("weight1", "weight2"))
    gate, up = (first @ t["x"].float()[..., None]).chunk(2, 1)
    expected = (second @ (F.silu(gate) * up))[..., 0] * t["top_k_weights"]
    found = decode_experts(Steps(t["x"].device, False), t, options)["out"]
    assert error(found, expected) < 0.006


def test_experts_that_the_kernels_cannot_read_are_refused(driver, stand_in):
    t, steps = experts_inputs(Operands("cpu")), Steps(torch.device("cuda", 0), False)
    assert is_decoding(steps, t)
    transposed = t["weight2"].mT.contiguous().mT
    for change in {"weight2": transposed}, {"weight1_scale": t["weight1_scale"].bfloat16()}:
        assert not is_decoding(steps, t | change)
    assert not is_decoding(steps, {name: x for name, x in t.items() if name != "weight2_scale"})
