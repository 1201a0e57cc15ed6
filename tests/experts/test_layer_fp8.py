"""`experts_func(fp8=True)`, beside FP8 written by hand."""

import pytest
import torch
from support import layers, packs
from support.experts_layer import assert_same, formula, operands, outcome
from support.fp8_training import rounded
from support.layers import wide
from support.operands import Operands
from support.patching import error

from quack_aot import batch_invariant, experts_func
from quack_aot.ops.experts import layer_fp8
from quack_aot.ops.experts.layer_fp8 import LEAST_ROWS

real, compiled = layers.real, layers.compiled
pytestmark = packs.on_hopper
WAYS = {
    "halves": (("bias1", "bias2", "plus"), {"concat_layout": True}),
    "interleaved": (("bias1",), {"recompute": True}),
    "up apart": (("weight_up",), {"activation": "geglu"}),
    "ungated": ((), {"activation": "silu"}),
}


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return (rounded(x, 1) @ rounded(weight, 128).T).double()

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        return (rounded(dy, 1) @ rounded(weight, 128)).double(), dy.T @ x


def first_in_fp8(x, weight, is_first):
    """No gradient depends on how the second GEMM rounded."""
    return Product.apply(x, weight) if is_first else x @ weight.T


def assert_near_fp8_by_hand(tensors, **options):
    """Rounding to 16 bits between the GEMMs moves a few FP8 values to their neighbours."""
    widened = {name: wide(x) if x.is_floating_point() else x for name, x in tensors.items()}
    by_hand = outcome(widened, formula, multiply=first_in_fp8, **options)
    by_hand["out"] = formula(**widened, multiply=lambda x, w, _: Product.apply(x, w), **options)
    exact, found = outcome(widened, formula, **options), outcome(tensors, fp8=True, **options)
    for name, x in by_hand.items():
        assert error(found[name], x) < 0.4 * error(x, exact[name]) + 0.004 * x.norm(), name
    with torch.no_grad():
        assert torch.equal(experts_func(**tensors, fp8=True, **options), found["out"])


@pytest.mark.parametrize("way", WAYS)
def test_each_layout(real, way):
    optional, options = WAYS[way]
    activation = options.get("activation", "swiglu")
    tensors = operands(real, 40, optional, activation, hidden=144, width=128, experts=3)
    tensors["top_k_index"][::7, 0] = 3
    with batch_invariant():
        assert_near_fp8_by_hand(tensors, **options)


def test_the_joined_plans(emulated, monkeypatch):
    monkeypatch.setattr(layer_fp8, "LEAST_ROWS", 1)
    tensors = operands(Operands("cpu"), hidden=16, width=16, experts=2, top_k=1)
    assert_near_fp8_by_hand(tensors, concat_layout=True)


@pytest.mark.gpu
@pytest.mark.parametrize("way", WAYS)
def test_the_large_kernels(way):
    optional, options = WAYS[way]
    activation, sizes = options.get("activation", "swiglu"), {"hidden": 512, "width": 512}
    tensors = operands(Operands("cuda"), 2 * LEAST_ROWS, optional, activation, experts=4, **sizes)
    tensors["weight2"] = layers.leaf(tensors["weight2"].mT.contiguous().mT)
    assert_near_fp8_by_hand(tensors, **options)


def test_fewer_rows_stay_in_16_bits():
    few, enough = (operands(Operands("cpu"), x, experts=2) for x in (LEAST_ROWS - 1, LEAST_ROWS))
    assert_same(outcome(few, fp8=True), outcome(few))
    assert_near_fp8_by_hand(enough)


def test_the_compiler_keeps_the_option(compiled):
    tensors = operands(Operands("cpu"), LEAST_ROWS, experts=2)
    assert_same(outcome(tensors, compiled(experts_func), fp8=True), outcome(tensors, fp8=True))
