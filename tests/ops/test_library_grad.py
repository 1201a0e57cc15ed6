"""The fused GEMMs' gradients, against autograd in float64."""

import pytest
import torch
from support import layers
from support.layers import GATED, PLAIN, activate, compare, interleave, leaf, penalty_gradient

from quack_aot import gemm, gemm_act, gemm_dact

real = layers.real
M, N, K = 24, 32, 16


def operands(make, layout, m=M, batch=()):
    """Their product is exact in bf16, so that both sides take the same side of a kink."""
    return leaf(make.ints(*batch, m, K) / 4), leaf(make.pair(m, N, K, layout)[1])


def from_halves(x):
    return interleave(*x.chunk(2, -1))


@pytest.mark.parametrize("name", [*PLAIN, *GATED])
def test_both_results_of_gemm_act_carry_gradients(real, name):
    limit = 1.0625 if name == "swiglu_oai" else None

    def definition(a, b, c, bias):
        pre = 0.5 * a @ b + c + bias
        return pre, activate(name, pre, limit)

    tensors = *operands(real, "nt"), leaf(real.ints(M, N)), leaf(real.ints(N, dtype=torch.float32))
    compare(lambda *x: gemm_act(*x, name, 0.5, limit=limit), definition, tensors)


@pytest.mark.parametrize(("m", "batch"), [(M, ()), (M, (3,)), (0, ())], ids=str)
@pytest.mark.parametrize("concat", [("B",), ("bias",), ("B", "C", "bias")], ids=str)
def test_halves_get_their_gradients_as_halves(real, concat, m, batch):
    def definition(a, *others):
        names = zip(("B", "C", "bias"), others, strict=True)
        b, c, bias = (from_halves(x) if name in concat else x for name, x in names)
        return activate("swiglu", 2 * a @ b + c + bias)

    def ours(*x):
        pre, post = gemm_act(*x, "swiglu", real.scalar(2), concat_layout=concat, store_preact=False)
        assert pre is None
        return post

    tensors = *operands(real, "nt", m, batch), leaf(real.ints(*batch, m, N)), leaf(real.ints(N))
    compare(ours, definition, tensors)


@pytest.mark.parametrize("result", [0, 1])
def test_a_separate_up_weight(real, result):
    def definition(a, gate, up):
        pre = interleave(a @ gate, a @ up)
        return (pre, activate("geglu", pre))[result]

    tensors = *operands(real, "nt"), operands(real, "nt")[1]
    compare(
        lambda a, b, up: gemm_act(a, b, B_up=up, activation="geglu")[result], definition, tensors
    )


@pytest.mark.parametrize("store", [True, False])
def test_a_second_derivative_of_gemm_act(real, store):
    ours = penalty_gradient(
        lambda a, b: gemm_act(a, b, None, None, "swiglu", store_preact=store)[1]
    )
    compare(ours, penalty_gradient(lambda a, b: activate("swiglu", a @ b)), operands(real, "nt"))


@pytest.mark.parametrize(
    ("name", "concat"), [(None, ()), ("relu", ()), ("gelu", ()), ("swiglu", ()), ("glu", ("out",))]
)
def test_both_results_of_gemm_dact_carry_gradients(real, name, concat):
    def definition(a, b, pre):
        post = activate(name, pre)
        (dx,) = torch.autograd.grad(post, pre, a @ b, create_graph=True)
        return torch.cat((dx[:, ::2], dx[:, 1::2]), 1) if concat else dx, post

    tensors = *operands(real, "nn"), leaf(real.normal(M, 2 * N if name in GATED else N))
    compare(lambda *x: gemm_dact(*x, name, concat_layout=concat), definition, tensors)


def test_an_output_of_the_callers_records_no_gradient(real):
    with pytest.raises(ValueError, match="out= records no gradient"):
        gemm_act(*operands(real, "nt"), postact_out=real.out(M, N))
    with pytest.raises(ValueError, match="alpha requires a gradient"):
        gemm_act(*operands(real, "nt"), alpha=leaf(real.scalar(1)))


def test_a_transposed_weight_gets_a_gradient_that_needs_no_copy(make):
    a, b = operands(make, "nt")
    assert torch.autograd.grad(gemm(a, b).sum(), b)[0].stride() == b.stride()
