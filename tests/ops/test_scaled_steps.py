"""The FP8 GEMMs of a layer, as steps of a chain."""

import pytest
import torch
from support import packs
from support.groups import looped, offsets_of
from support.operands import assert_exact, exact
from support.scaled import operand

from quack_aot import batch_invariant
from quack_aot.ops.gemm import scaled_steps
from quack_aot.ops.gemm.grouped_steps import ActivationSpec
from quack_aot.ops.gemm.scaled_steps import Scaled
from quack_aot.runtime.chain import Chain
from quack_aot.runtime.launch import run

pytestmark = packs.on_hopper
SIZES = 0, 7, 131, 12
ROWS, WIDTH, DEPTH = sum(SIZES), 128, 144


def scaled(x, name):
    return Scaled(x[name], x[f"{name}_scale"]) if name in x else None


def with_residual(steps, x, dtype):
    weight, others = (
        scaled(x, "weight").transposed(),
        {y: x.get(y) for y in ("bias", "C", "offsets")},
    )
    return {"y": scaled_steps.product(steps, scaled(x, "a"), weight, dtype=dtype, **others)}


def gate_and_up(steps, x, options):
    halves, store_preact, fast_accum = options
    weight, up = (y and y.transposed() for y in (scaled(x, "weight"), scaled(x, "up")))
    found = scaled_steps.activated(
        steps,
        scaled(x, "a"),
        weight,
        ActivationSpec("reglu", halves=halves),
        weight_up=up,
        bias=x.get("bias"),
        offsets=x.get("offsets"),
        fast_accum=fast_accum,
        store_preact=store_preact,
    )
    return {name: y for name, y in found._asdict().items() if y is not None}


def inputs(make, kinds, grouped, **widths):
    """A chain's inputs, and the exact product with all the weights side by side."""
    experts = (len(SIZES),) * grouped
    a, a_scale, a_values = operand(make, ROWS, DEPTH, kind=kinds[0])
    x, weights = {"a": a, "a_scale": a_scale}, []
    for name, width in widths.items():
        x[name], x[f"{name}_scale"], values = operand(make, *experts, width, DEPTH, kind=kinds[1])
        weights.append(values)
    x["bias"], whole = make.ints(*experts, sum(widths.values())), torch.cat(weights, -2).mT
    if not grouped:
        return x, exact(a_values, whole, bias=x["bias"])
    x["offsets"] = offsets_of(make, SIZES)
    return x, looped(a_values, whole, x["bias"], x["offsets"])


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_residual(make, grouped, dtype):
    x, expected = inputs(make, ("lines", "blocks"), grouped, weight=WIDTH)
    x["C"] = make.ints(ROWS, WIDTH)
    found = run(Chain(with_residual), x, dtype)["y"]
    assert found.dtype == dtype
    assert_exact(found, expected + x["C"])


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("order", ["separate", "halves", "interleaved"])
@pytest.mark.parametrize("kinds", [("lines", "blocks"), ("rows", "rows")])
def test_gate_and_up(make, grouped, order, kinds):
    widths = {"weight": WIDTH, "up": WIDTH} if order == "separate" else {"weight": 2 * WIDTH}
    x, sums = inputs(make, kinds, grouped, **widths)
    if order != "interleaved":
        sums = torch.stack(sums.chunk(2, 1), 2).flatten(1)
    halves, fast_accum = ("B",) * (order == "halves"), kinds[0] == "rows"
    both, alone = (run(Chain(gate_and_up), dict(x), (halves, y, fast_accum)) for y in (True, False))
    assert_exact(both["preact"], sums)
    rounded = both["preact"].double()
    assert_exact(both["postact"], rounded[:, ::2].relu() * rounded[:, 1::2])
    assert "preact" not in alone and torch.equal(alone["postact"], both["postact"])


@pytest.mark.parametrize(
    ("kinds", "grouped", "order", "kernel"),
    [
        (("lines", "blocks"), False, "separate", "fp8_blocks_gated"),
        (("lines", "blocks"), True, "halves", "fp8_blocks_grouped_gated"),
        (("rows", "rows"), False, "interleaved", "fp8_fast_gated"),
        (("rows", "tensor"), False, "halves", "fp8_fast_gated"),
        (("lines", "blocks"), False, "interleaved", "reduce_gated"),
    ],
)
def test_one_kernel_takes_gate_and_up(make, request, kinds, grouped, order, kernel):
    """Inside `batch_invariant()`, it does for any number of rows."""
    widths = {"weight": WIDTH, "up": WIDTH} if order == "separate" else {"weight": 2 * WIDTH}
    x, sums = inputs(make, kinds, grouped, **widths)
    if order != "interleaved":
        sums = torch.stack(sums.chunk(2, 1), 2).flatten(1)
    halves = ("B",) * (order == "halves")
    with batch_invariant():
        both, alone = (run(Chain(gate_and_up), dict(x), (halves, y, True)) for y in (True, False))
    assert_exact(both["preact"], sums)
    seen = both["preact"].double() if kernel == "reduce_gated" else sums
    assert_exact(both["postact"], (seen[:, ::2].relu() * seen[:, 1::2]).float())
    assert torch.equal(alone["postact"], both["postact"])
    if "emulated" in request.node.name:
        driver = request.getfixturevalue("driver")
        driver.on_launch = driver.launches.append
        with batch_invariant():
            run(Chain(gate_and_up), dict(x), (halves, False, True))
        assert driver.launches[-1].kernel.name.startswith(kernel)
