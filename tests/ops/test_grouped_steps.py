"""The grouped GEMMs of a layer of experts, as steps of a chain."""

import math

import pytest
import torch
from support import packs
from support.groups import looped, offsets_of, random_index
from support.operands import Operands, assert_exact

from quack_aot.ops.gemm import grouped_steps
from quack_aot.ops.gemm.grouped_steps import ActivationSpec
from quack_aot.runtime.chain import Chain
from quack_aot.runtime.launch import run

pytestmark = packs.on_hopper
SIZES, SPARE_ROWS = (0, 8, 131, 1, 0, 64), 20
E, GROUPED, TOKENS, HIDDEN, WIDTH = len(SIZES), sum(SIZES), 50, 72, 40


def six_gemms(steps, x, concatenated):
    offsets, index, w1, w2 = x["offsets"], x["index"], x["w1"], x["w2"]
    forward, backward = (ActivationSpec("reglu", halves=(y,) * concatenated) for y in ("B", "out"))
    first = grouped_steps.activated(steps, x["x"], w1, offsets, index, forward, store_preact=True)
    saved = {"preact": first.preact, "scales": x["scales"]}
    grads = grouped_steps.activation_gradients(
        steps, x["dout"], w2.mT, offsets, index, backward, **saved
    )
    found = {
        "y": grouped_steps.product(steps, first.postact, w2, offsets),
        "dx": grouped_steps.product(steps, grads.d_preact, w1.mT, offsets),
        "d_scales": grads.d_scales,
    }
    for name, rows, other in ("w1", "x", grads.d_preact), ("w2", "dout", grads.scaled_postact):
        shape, is_transposed = x[name].shape, x[name].stride(1) == 1
        out = steps.empty((shape[0], *shape[:0:-1]) if is_transposed else shape, torch.float32)
        found[f"d_{name}"] = out = out.mT if is_transposed else out
        out = out.mT if name == "w2" else out
        grouped_steps.weight_gradient(steps, x[rows], other, offsets, index, out=out)
    return found


SIX_GEMMS = Chain(six_gemms)


def operands(make, k_major):
    """Few of the elements are not 0, so that every intermediate result is exact in 16 bits."""

    def sparse(*shape):
        return (make.ints(*shape).sign() * (make.normal(*shape) > 0.9)).contiguous()

    def weight(k, n):
        return sparse(E, n, k).mT if k_major else sparse(E, k, n)

    index = random_index(make, GROUPED + SPARE_ROWS, TOKENS)
    scales = make.ints(len(index), dtype=torch.float32).sign() * 2
    index[GROUPED:], scales[GROUPED:] = -1, math.nan
    return {
        "x": sparse(TOKENS, HIDDEN),
        "dout": sparse(TOKENS, HIDDEN),
        "w1": weight(HIDDEN, 2 * WIDTH),
        "w2": weight(WIDTH, HIDDEN),
        "offsets": offsets_of(make, SIZES),
        "index": index,
        "scales": scales,
    }


@pytest.mark.parametrize("k_major", [True, False])
@pytest.mark.parametrize("concatenated", [True, False])
def test_the_six_gemms_give_the_layers_gradients(make, k_major, concatenated):
    x = operands(make, k_major)
    found = run(SIX_GEMMS, dict(x), concatenated)

    index, offsets = x["index"][:GROUPED].long(), x["offsets"]
    leaves = x["x"][index], x["w1"], x["w2"], x["scales"][:GROUPED]
    rows, w1, w2, scales = leaves = [y.double().requires_grad_() for y in leaves]
    preact = looped(rows, w1, cu_seqlens_m=offsets)
    gate, up = preact.chunk(2, 1) if concatenated else (preact[:, ::2], preact[:, 1::2])
    y = looped(gate.relu() * up, w2, cu_seqlens_m=offsets)
    grads = torch.autograd.grad(y * scales[:, None], leaves, x["dout"][index].double())
    for name, expected in zip(("y", "dx", "d_w1", "d_w2", "d_scales"), (y, *grads), strict=True):
        assert expected.any()
        assert_exact(found[name][: len(expected)], expected.detach())


@pytest.mark.parametrize("k_major", [True, False])
def test_nothing_is_copied_or_zeroed(stand_in, driver, k_major):
    run(SIX_GEMMS, operands(Operands("cpu"), k_major), k_major)
    names = [x.kernel.name for x in driver.launches]
    assert sum("_persistent_" in x for x in names) == 6 and len(names) == 7
    for launch in driver.launches:
        assert not any(value for name, value in launch.params.items() if name.endswith("blank"))
