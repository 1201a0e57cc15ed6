"""The ops under `torch.compile` and `torch.export`."""

import pytest
import torch
from support import layers, packs
from support.layers import assert_near, leaf, results
from support.operands import Operands, assert_exact, exact

import quack_aot
from quack_aot import GemmConfig, SplitKMode, gemm, gemm_act, gemm_add, gemm_add_inplace, gemm_dact

real, compiled = layers.real, layers.compiled
N, K = 32, 16


def functional(a, b, bias, rows):
    c = gemm_add(a, b, gemm(a, b, alpha=0.5), bias=bias, beta=2, concat_layout=("bias",))
    pre, post = gemm_act(a, b, c, bias, "swiglu_oai", 0.25, concat_layout=["B"], limit=7.0)
    nothing, plain = gemm_act(a, b, activation="silu", store_preact=False)
    assert nothing is None
    return c, pre, post, *gemm_dact(a, rows, plain, "gelu")


def functional_inputs(make, m):
    a, b = make.pair(m, N, K)
    return [leaf(x.clone()) for x in (a, b, make.ints(N), make.ints(K, N))]


def mutating(a, b, rows, out, total, post):
    gemm(a, b, out)
    gemm_add_inplace(a, b, total, alpha=2.0)
    pre, _ = gemm_act(a, b, activation="relu", postact_out=post)
    return gemm_dact(a, rows, pre, "relu", dx_out=pre)


def test_one_graph_serves_every_m_forward_and_backward(real, compiled):
    ours = compiled(functional, dynamic=True)
    for m in (24, 7, N, K, 200):
        tensors = functional_inputs(real, m)
        for found, expected in zip(
            results(ours, tensors), results(functional, tensors), strict=True
        ):
            assert_near(found, expected)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_the_callers_outputs_are_written(real, compiled, backend):
    ours = compiled(mutating, backend, dynamic=True)
    for m in (24, 40):
        a, b, _, rows = (x.detach() for x in functional_inputs(real, m))
        out, post, before = real.out(m, N).clone(), real.out(m, N).clone(), real.ints(m, N)
        dx, again = ours(a, b, rows, out, total := before.float(), post)
        assert_exact(out, exact(a, b))
        assert_exact(total, exact(a, b, before, alpha=2))
        assert_exact(post, exact(a, b).relu())
        assert_exact(again, post)
        assert_exact(dx, exact(a, rows) * (out > 0))


def test_a_config_and_a_split_reach_the_launch(stand_in, driver, compiled):
    def call(a, b, config, parts):
        return gemm(a, b, config=config, split_k=parts, split_k_mode=SplitKMode.SEPARATE)

    a, b = (x.clone() for x in Operands("cpu").pair(24, N, 1024))
    call(a, b, packs.PINGPONG, 2)
    launches = len(driver.launches)
    assert launches > 1
    compiled(call, dynamic=True)(a, b, packs.PINGPONG, 2)
    assert len(driver.launches) == 2 * launches
    torch.compiler.reset()
    with pytest.raises(ValueError, match=r"8x8_c1x1\+k2 is not baked"):
        compiled(call)(a, b, GemmConfig(tile_m=8, tile_n=8), 2)


def test_a_number_of_rows_that_depends_on_data(real, compiled):
    a, b, bias, _ = (x.detach() for x in functional_inputs(real, 24))
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        found = compiled(lambda a: gemm(a[a[:, 0] > 0], b, bias=bias))(a)
    assert_exact(found, exact(a[a[:, 0] > 0], b, bias=bias))


def test_a_name_may_first_be_used_in_a_compiled_function(compiled, monkeypatch):
    monkeypatch.delitem(vars(quack_aot), "gemm")
    a, b = Operands("cpu").pair(24, N, K)
    assert_exact(compiled(lambda: quack_aot.gemm(a, b))(), exact(a, b))


def test_a_wrong_call_is_named_while_compiling(compiled):
    a, b = Operands("cpu").pair(24, N, K)
    with pytest.raises(Exception, match=r"K is 16 and 15"):
        compiled(gemm, dynamic=True)(a, b[1:])


class Functional(torch.nn.Module):
    def forward(self, a, b, bias, rows):
        return functional(a, b, bias, rows)


@pytest.mark.parametrize("strict", [True, False])
def test_export_keeps_the_operators_and_their_gradients(real, strict):
    shapes = {0: torch.export.Dim("m", min=2, max=4096)}, None, None, None
    example = tuple(x.detach() for x in functional_inputs(real, 24))
    program = torch.export.export(Functional(), example, dynamic_shapes=shapes, strict=strict)
    assert "quack_aot.gemm_dact" in str(program.graph)
    tensors = functional_inputs(real, 7)
    pairs = zip(results(program.module(), tensors), results(functional, tensors), strict=True)
    for found, expected in pairs:
        assert_near(found, expected)
