"""4-bit weights in a decode step's ops. `test_untuned_kernels` runs the kernels' edge cases."""

import pytest
import torch
from support import packs
from support.operands import Operands

from quack_aot import PackedWeight, batch_invariant, pack_weight, trace_kernel
from quack_aot.ops.decoding.linear import linear
from quack_aot.ops.experts.decode import decode_experts, is_decoding
from quack_aot.ops.experts.layer_spec import ExpertOptions
from quack_aot.runtime import launch
from quack_aot.runtime.chain import Chain, Steps
from quack_aot.runtime.device import get_device

pytestmark = packs.on_hopper
HIDDEN, WIDTH = 160, 32
on_kernels = pytest.mark.parametrize(
    "make", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


def gated(steps, t, _):
    weights, scales = ([t[name + kind] for name in ("gate", "up")] for kind in ("", "_scale"))
    options = {"biases": [None, t["bias"]], "activation": "reglu"}
    return {"out": linear(steps, t["x"], weights, scales=scales, **options).out}


GATED = Chain(gated)


def named(**weights):
    data = {name: x.data for name, x in weights.items()}
    return data | {f"{name}_scale": x.scale for name, x in weights.items()}


def gated_call(make, tokens, up_format="int4", **up_options):
    gate = pack_weight(make.normal(WIDTH, HIDDEN), "int4")
    up = pack_weight(make.normal(WIDTH, HIDDEN), up_format, **up_options)
    x, bias = make.normal(tokens, HIDDEN), 8 * make.normal(WIDTH)
    first, second = (x.float() @ y.dequantize(torch.float32).T for y in (gate, up))
    return named(gate=gate, up=up) | {"x": x, "bias": bias}, first.relu() * (second + bias)


@pytest.mark.parametrize(
    ("tokens", "up"),
    [
        (2, {}),
        (9, {}),
        (2, {"group_size": 64}),
        (2, {"zero_points": True}),
        (2, {"up_format": "mxfp4"}),
    ],
    ids=str,
)
def test_many_tokens_and_unlike_weights_take_other_kernels(make, tokens, up):
    inputs, expected = gated_call(make, tokens, **up)
    with trace_kernel("") as launches:
        found = launch.run(GATED, inputs, ())["out"]
    assert (found - expected).norm() < 0.006 * expected.norm()
    assert all(x.kernel.startswith("linear_") == (tokens == 2 and not up) for x in launches)


@on_kernels
def test_an_invariant_token_keeps_its_bits(make):
    t, _ = gated_call(make, 17)
    with batch_invariant():
        alone = launch.run(GATED, t | {"x": t["x"][-1:]}, ())["out"]
        assert torch.equal(launch.run(GATED, t, ())["out"][-1:], alone)


def launches_of(driver, tokens, width, hidden=4096, group_size=128):
    data = torch.empty(width, hidden // 2, dtype=torch.int8)
    scale, x = (
        torch.empty(y, dtype=torch.bfloat16)
        for y in ((width, hidden // group_size), (tokens, hidden))
    )
    weight = PackedWeight(data, scale)
    driver.launches.clear()
    launch.run(GATED, named(gate=weight, up=weight) | {"x": x, "bias": x.new_empty(width)}, ())
    return [x for x in driver.launches if x.kernel.name.startswith("linear_")]


def test_a_full_grid_gives_every_sm_as_many_blocks(driver, stand_in):
    gpu = get_device(0).gpu
    (paired,), (alone,) = launches_of(driver, 1, 14336), launches_of(driver, 1, 2048)
    assert paired.blocks == 2 * gpu.sms and 2 * (paired.smem_bytes + 1024) <= gpu.sm_smem_bytes
    assert alone.blocks <= gpu.sms and 2 * (alone.smem_bytes + 1024) > gpu.sm_smem_bytes
    with batch_invariant():
        assert launches_of(driver, 1, 14336)[0].blocks == gpu.sms


def test_large_weights_with_much_to_decode_take_the_wgmma_kernels(driver, stand_in):
    assert not launches_of(driver, 8, 14336) and not launches_of(driver, 1, 14336, group_size=32)
    with batch_invariant():
        assert launches_of(driver, 8, 14336) and launches_of(driver, 1, 14336, group_size=32)


def test_errors(make):
    t, _ = gated_call(make, 2)
    with pytest.raises(ValueError, match=r"x has shape \(2, 80\) and a weight \(32, 160\)"):
        launch.run(GATED, t | {"x": t["x"][:, :80]}, ())
    with pytest.raises(ValueError, match="scale"):
        launch.run(GATED, t | {"up_scale": t["up_scale"][:5]}, ())
    with pytest.raises(TypeError, match="some of the weights are in 4 bits"):
        launch.run(GATED, t | named(up=pack_weight(make.normal(WIDTH, HIDDEN), "fp8")), ())


def experts_call(make, second_format):
    first = pack_weight(make.normal(2, 2 * WIDTH, HIDDEN), "int4", 32, zero_points=True)
    second = pack_weight(make.normal(2, HIDDEN, WIDTH), second_format)
    x, weights = make.normal(2, HIDDEN), make.normal(2, 1)
    gate, up = (first.dequantize(torch.float32).flip(0) @ x.float()[..., None]).chunk(2, 1)
    out = (second.dequantize(torch.float32).flip(0) @ (gate.relu() * up))[..., 0] * weights
    routing = {
        "top_k_index": torch.tensor([[1], [0]], device=make.device),
        "top_k_weights": weights,
    }
    return named(weight1=first, weight2=second) | routing | {"x": x}, out


@pytest.mark.parametrize("second_format", ["mxfp4", "fp8"])
def test_each_of_an_experts_weights_has_its_own_format(make, second_format):
    t, expected = experts_call(make, second_format)
    options = ExpertOptions("reglu", None, True)
    found = decode_experts(Steps(t["x"].device, False), t, options)["out"]
    assert (found - expected).norm() < 0.008 * expected.norm()


def test_scales_that_the_kernels_cannot_read_are_refused(driver, stand_in):
    t, _ = experts_call(Operands("cpu"), "mxfp4")
    steps, scale = Steps(torch.device("cuda", 0), False), t["weight1_scale"]
    assert is_decoding(steps, t)
    shifted = torch.cat([scale.new_zeros(1), scale.flatten()])[1:].view(scale.shape)
    apart, gaps = scale.mT.contiguous().mT, scale.repeat_interleave(2, 2)[:, :, ::2]
    for other in shifted, apart, gaps, scale[:, :, :4], scale.float():
        assert not is_decoding(steps, t | {"weight1_scale": other})
