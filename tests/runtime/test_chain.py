"""Several ops as one plan."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.operands import Operands, assert_exact

from quack_aot.ops.gemm.plain import GEMM
from quack_aot.ops.rows import norm
from quack_aot.planning.launch import MAX_ARGUMENTS
from quack_aot.planning.scratch import ALIGNMENT, Lifetime, place_buffers
from quack_aot.runtime import launch
from quack_aot.runtime.chain import Chain
from quack_aot.runtime.launch import run
from quack_aot.testing.views import View


def product(steps, a, b, alpha=1.0, **more):
    return steps.run(GEMM.op, {"A": a, "B": b, "alpha": alpha, "beta": 1.0, **more}, ())["out"]


def through_weights(steps, tensors, count):
    x = tensors["x"]
    for i in range(count):
        x = product(steps, x, tensors[f"w{i}"].T, -1.0)
    return {"y": x}


THROUGH_WEIGHTS = Chain(through_weights)


def permutations(make, count):
    eye = torch.eye(16, dtype=torch.bfloat16, device=make.device)
    return {f"w{i}": eye.roll(i + 1, 0) for i in range(count)}


@pytest.mark.parametrize("count", [1, 5, MAX_ARGUMENTS - 2, MAX_ARGUMENTS - 1])
def test_a_chain_of_any_length_follows_each_calls_tensors(make, count):
    for _ in range(2):
        x, weights = make.ints(8, 16), permutations(make, count)
        y = run(THROUGH_WEIGHTS, {"x": x, **weights}, count)["y"]
        assert_exact(y, (-1) ** count * x.roll(count * (count + 1) // 2, 1))


def test_it_is_one_native_call_whose_buffers_share_the_scratch(stand_in, driver, monkeypatch):
    native, calls, make = launch.launch, [], Operands("cpu")
    monkeypatch.setattr(launch, "launch", lambda *x: calls.append(x) or native(*x))
    results = run(THROUGH_WEIGHTS, {"x": make.ints(8, 16), **permutations(make, 9)}, 9)
    assert (len(calls), len(driver.launches)) == (1, 9)
    assert results["scratch"].nbytes == 2 * results["y"].nbytes


@pytest.mark.parametrize("offset", [0, 1])
def test_views_of_inputs_and_of_results(make, offset):
    def halves_swapped(steps, tensors, _):
        out = steps.empty((8, 22), torch.float32)
        product(steps, tensors["x"][1:], tensors["w"][:, :11], out=out[:, 11:])
        product(steps, tensors["x"][1:], tensors["w"][:, 11:], out=out[:, :11])
        return {"y": out.T}

    x, w = make.ints(9, 24, view=View(offset=offset)), make.ints(24, 22)
    y = run(Chain(halves_swapped), {"x": x, "w": w}, None)["y"]
    assert_exact(y, (x[1:].double() @ w.double()).roll(11, 1).T)


def test_an_input_that_an_op_cannot_read_is_copied(make):
    def normalised(steps, tensors, _):
        arguments = {"x": tensors["x"], "weight": tensors["w"], "bias": None, "addend": None}
        options = False, 1e-6, 0.0, None, None, False
        return {"y": steps.run(norm.FORWARD, arguments, (options, None))["out"]}

    x, w = make.normal(2, 16), make.normal(32)[::2]
    assert_exact(run(Chain(normalised), {"x": x, "w": w}, None)["y"], norm.rmsnorm(x, w))


def test_tensors_on_two_devices_are_refused():
    x = torch.zeros(8, 16, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="w0 is on meta, but x is on cpu"):
        run(THROUGH_WEIGHTS, {"x": x, "w0": x.to("meta")}, 1)


@given(st.lists(st.tuples(st.integers(0, 2000), st.integers(0, 6), st.integers(0, 3)), max_size=12))
def test_buffers_that_live_together_never_overlap(drawn):
    buffers = [Lifetime(size, first, first + length) for size, first, length in drawn]
    offsets, total = place_buffers(buffers)
    placed = list(zip(offsets, buffers, strict=True))
    assert all(at % ALIGNMENT == 0 and at + x.size_bytes <= total for at, x in placed)
    for (at, x), (other_at, other) in itertools.combinations(placed, 2):
        if max(x.first_step, other.first_step) <= min(x.last_step, other.last_step):
            assert min(at + x.size_bytes, other_at + other.size_bytes) <= max(at, other_at)


def test_a_scalar_follows_each_call_and_makes_no_new_plan(make):
    def scaled(steps, tensors, _):
        return {"y": product(steps, tensors["x"], tensors["w"], tensors["factor"])}

    chain, x, w = Chain(scaled, ("factor",)), make.ints(8, 16), make.ints(16, 8)
    plans = set()
    for factor in 2.0, -1.0, 0.5:
        y = run(chain, {"x": x, "w": w, "factor": factor}, None)["y"]
        assert_exact(y, factor * x.double() @ w.double())
        plans.add(launch.prepare.cache_info().misses)
    assert len(plans) == 1
