"""The norm and the activations that quantise, in chains."""

import pytest
import torch
from support import packs
from torch.nn import functional as F

from quack_aot.core.activations import GATED, activate
from quack_aot.ops.quantize import steps as fused
from quack_aot.ops.quantize.definition import dequantized, quantized
from quack_aot.ops.quantize.records import Wanted
from quack_aot.runtime import launch
from quack_aot.runtime.chain import Chain
from quack_aot.testing.checks import is_close

pytestmark = packs.on_hopper
EVERY_COPY = Wanted(transposed=True, values=True)


def run(function, **inputs):
    """`function` takes the steps and the inputs."""
    return launch.run(Chain(lambda steps, tensors, _: function(steps, **tensors)), inputs, ())


def assert_copies(found, name, expected, scaling):
    values = found[f"{name}_values"]
    assert is_close(values, expected)
    for form, source in ("rows", values), ("transposed", values.T):
        data, scale = quantized(source, scaling, EVERY_COPY.dtype)
        assert torch.equal(found[f"{name}_{form}"].float(), data.float())
        assert torch.equal(found[f"{name}_{form}_scale"], scale)


@pytest.mark.parametrize("scaling", ["row", "1x128", "128x128"])
def test_the_norm(make, scaling):
    def norm(steps, x, residual, weight):
        options = {"dtype": x.dtype, "eps": 0.1, "weight_offset": 1.0, "residual": residual}
        found = fused.rmsnorm(steps, x, weight, EVERY_COPY._replace(scaling=scaling), **options)
        alone = fused.rmsnorm(steps, x, weight, Wanted(scaling), **options)
        return found.out.arguments("out") | alone.out.arguments("alone") | {"total": found.total}

    x, residual, weight = (
        make.normal(5, 520),
        make.normal(5, 520, dtype=torch.float32),
        make.normal(520),
    )
    found, total = run(norm, x=x, residual=residual, weight=weight), x + residual
    assert_copies(
        found, "out", F.rms_norm(total.double(), (520,), weight.double() + 1, 0.1), scaling
    )
    assert torch.equal(found["total"], total)
    assert torch.equal(found["alone_rows"].float(), found["out_rows"].float())


@pytest.mark.parametrize("activation", GATED)
def test_an_activation_and_its_gradient(make, activation):
    """With 136 columns, a block of the gradient has both gates and ups."""
    wanted, limit = EVERY_COPY._replace(scaling="1x128"), 1.001
    width = 136 if activation == "swiglu" else 128

    def both(steps, x, grad):
        again = wanted._replace(scaling="128x128")
        back = fused.gated_gradient(steps, x, grad, activation, wanted, again, limit)
        found = fused.gated(steps, x, activation, wanted, limit).arguments("out")
        return found | back.d_preact.arguments("dx") | back.postact.arguments("again")

    x, grad = make.normal(3, 2 * width), make.normal(3, width)
    found, leaf = run(both, x=x, grad=grad), x.double().requires_grad_()
    result = activate(activation, leaf.chunk(2, 1), limit)
    (dx,) = torch.autograd.grad(result, leaf, grad.double())
    for name, expected in ("out", result.detach()), ("again", result.detach()), ("dx", dx):
        assert_copies(found, name, expected, "128x128" if name == "again" else "1x128")


def test_weights_go_into_one_tensor_and_back(make):
    def join(steps, first, second):
        wanted = Wanted("128x128")
        whole = wanted.allocate(steps, (136, 24), first.dtype)
        for weight, rows, blocks in (
            (first, slice(128), slice(1)),
            (second, slice(128, None), slice(1, 2)),
        ):
            part = whole.rows._replace(data=whole.rows.data[rows], scale=whole.rows.scale[blocks])
            fused.quantize(steps, weight, wanted, whole._replace(rows=part))
        return {"out": fused.dequantize(steps, whole.rows, torch.bfloat16)}

    first, second = make.normal(128, 24), make.normal(8, 24)
    expected = dequantized(quantized(torch.cat([first, second]), "128x128", EVERY_COPY.dtype))
    assert torch.equal(run(join, first=first, second=second)["out"], expected.bfloat16())
