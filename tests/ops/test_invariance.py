"""Inside `batch_invariant`, a row's bits depend on that row alone."""

import pytest
import torch
from support import packs
from support.operands import Operands

from quack_aot import batch_invariant, explain, gemm, gemm_act, gemm_add, gemm_dact
from quack_aot.core.epilogues import EPILOGUES
from quack_aot.core.problem import LAYOUTS, Variant
from quack_aot.testing.functions import function_for

WIDE = {"out_dtype": torch.float32}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def make(request):
    with batch_invariant():
        yield Operands(request.param)


def test_a_row_is_the_same_alone_and_among_any_others(make):
    rows, n, k = (2100, 1024, 8200) if make.device == "cuda" else (70, 40, 2056)
    x, weight, bias = make.normal(rows, k), make.normal(n, k) / 64, make.normal(n)
    c = make.normal(rows, n)
    ops = [
        lambda at: gemm(x[at], weight.T, **WIDE),
        lambda at: gemm_add(x[at], weight.T, c[at], bias=bias, alpha=0.7, beta=0.3, **WIDE),
        lambda at: gemm_act(x[at], weight.T, c[at], bias, "swiglu", postact_dtype=torch.float32)[1],
        lambda at: gemm_act(x[at], weight.T, None, bias, "gelu")[1],
        lambda at: gemm_dact(x[at], weight.T, c[at], "gelu", **WIDE)[0],
    ]
    for op in ops:
        whole = op(slice(None))
        for count in (1, 2, 7, 16, 33, 64, 129, 500, 1025):
            assert torch.equal(op(slice(5, 5 + count)), whole[5 : 5 + count]), count


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_every_kernel_that_it_may_choose_gives_the_same_bits(dtype):
    make, kind = Operands("cuda"), {"bf16": torch.bfloat16, "fp16": torch.float16}[dtype]
    a, b = make.normal(136, 1096, dtype=kind), make.normal(1096, 272, dtype=kind) / 32
    c, bias = make.normal(136, 544, dtype=kind), make.normal(272, dtype=kind)
    terms = {"C": c[:, :272], "bias": bias, "alpha": 0.7, **WIDE}
    expected = gemm_add(a, b, beta=0.3, config=packs.PINGPONG, **terms)
    for layout in LAYOUTS:
        x, y = (
            z if order == "n" else z.T.contiguous().T
            for z, order in zip((a, b), layout, strict=True)
        )
        for config in packs.baked(None, dtype, layout):
            if config.sums_in_order:
                assert torch.equal(gemm_add(x, y, beta=0.3, config=config, **terms), expected), (
                    config
                )

    rstd = make.normal(136, dtype=torch.float32)
    inputs = {
        "act": terms,
        "gated": terms,
        "dact": {"PreAct": c[:, :272], **WIDE},
        "dgated": {"PreAct": c, **WIDE},
        "rms": {"C": c[:, :272], "norm_weight": bias, **WIDE},
        "norm_act": {"C": c[:, :272], "rstd": rstd, "store_preact": True, **WIDE},
        "norm_gated": {"C": c[:, :272], "rstd": rstd, "store_preact": True, **WIDE},
    }
    for epilogue, record in EPILOGUES.items():
        if not (variant := Variant(dtype, record.layout, epilogue)).has_kernels:
            continue  # only the `gather` op has it
        op = function_for(variant)
        configs = packs.baked(None, dtype, record.layout, epilogue)
        for activation in record.activations or [None]:
            options = dict(inputs[epilogue])
            if record.activations:
                options.update(activation=activation, postact_dtype=torch.float32)
            expected = op(a, b, config=packs.PINGPONG, **options)
            for config in configs:
                found = op(a, b, config=config, **options)
                assert all(map(torch.equal, found, expected)), (activation, config)
            narrow = {x: y for x, y in options.items() if x != "C" and not x.endswith("dtype")}
            first, *others = (op(a, b, config=x, **narrow) for x in configs)
            assert all(all(map(torch.equal, x, first)) for x in others), activation


def test_dispatch_splits_k_only_outside():
    shapes = [(1, 512, 32768), (4, 768, 3072), (128, 256, 32768), (2560, 5120, 16384)]
    assert not all(explain(*x, gpu="h100").config.sums_in_order for x in shapes)
    with batch_invariant(), batch_invariant():
        assert all(explain(*x, gpu="h100").config.sums_in_order for x in shapes)


def test_a_plan_from_outside_is_not_reused_inside(driver, stand_in):
    a, b = Operands("cpu").pair(8, 256, 16384)
    gemm(a, b)
    with pytest.raises(KeyError), batch_invariant():
        gemm(a, b)
        raise KeyError
    gemm(a, b)
    parts = [x.params["parts"] for x in driver.launches if x.kernel.name.startswith("gemm")]
    assert parts[0] == parts[2] > parts[1] == 1


def test_asking_for_a_split_inside_is_refused(driver, stand_in):
    a, b = Operands("cpu").pair(8, 256, 1024)
    with batch_invariant():
        for options in ({"split_k": 2}, {"config": packs.baked("gemv")[0]}):
            with pytest.raises(ValueError, match="batch_invariant"):
                gemm(a, b, **options)
