"""What release 0.1 wrote must open and run in every later one. See docs/formats.md."""

from dataclasses import replace

import pytest
import torch
from support import packs
from support.operands import Operands, assert_exact, check, exact
from support.stand_in import forget_devices

from quack_aot import GemmConfig, SplitKMode, explain, gemm_act, trace_kernel
from quack_aot.core.pack import Pack
from quack_aot.core.problem import GemmProblem
from quack_aot.core.rows import RowProblem
from quack_aot.core.shapes import read_shapes
from quack_aot.generator import autotune
from quack_aot.generator.autotuning import decorator
from quack_aot.runtime.device import use_pack

FOLDER = packs.OLD_RELEASE / "pack" / "sm_90a"
PERSISTENT = GemmConfig.parse("persistent_128x128x64_c2x2_s6_pingpong")
SPLIT = GemmConfig.parse("split_64x16x64_c1x1_s5_swap")
GEMV = GemmConfig.parse("gemv_8x8x2048_c1x1_s4_swap")
GATED = GemmConfig.parse("split_64x64x64_c1x1_s7")

pytestmark = [pytest.mark.filterwarnings("error:.*no longer"), packs.on_hopper]


@pytest.fixture(autouse=True)
def ahead(monkeypatch):
    monkeypatch.setenv("QUACK_AOT_PACKS", str(FOLDER.parent))
    forget_devices()
    yield
    forget_devices()


@pytest.mark.parametrize(
    "make", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize("alone", [False, True], ids=["ahead of the shipped", "alone"])
def test_each_kernel_runs(request, make, alone):
    if make.device == "cpu":
        request.getfixturevalue("driver").know(Pack(FOLDER).kernels.values())
    if alone:
        use_pack(0, FOLDER)
    with trace_kernel("old") as launches:
        for k in (1088, 1087):
            a, b = make.pair(72, 144, k)
            check(a, b, config=GEMV)
            for parts, mode in ((1, SplitKMode.SERIAL), *((16, x) for x in SplitKMode)):
                options = {"split_k": parts, "split_k_mode": mode}
                check(a, b, config=PERSISTENT, **options)
                check(a, b, config=SPLIT, **options)
                pre, post = gemm_act(a, b, activation="reglu", config=GATED, **options)
                assert_exact(pre, sums := exact(a, b))
                assert_exact(post, sums[:, ::2].relu() * sums[:, 1::2])
    assert {x.kernel for x in launches} == set(Pack(FOLDER).kernels)


def test_its_pins_and_its_model_choose():
    def chosen(m, n=1024, k=512, gpu="h100", **options):
        found = explain(m, n, k, gpu=gpu, **options)
        return found.config if found.pack == FOLDER else None

    assert chosen(4) == chosen(4, gpu="h200") == GEMV
    assert chosen(16, epilogue="gated") == replace(GATED, split_k=2)
    assert chosen(4096, 4096, 4096) == PERSISTENT and chosen(5).compiled() == SPLIT
    assert chosen(5, gpu="h200") is chosen(4, dtype=torch.half) is None


@pytest.mark.filterwarnings("error")
def test_its_function_gets_its_winners(driver, monkeypatch):
    def project(a, b, config=None):
        return config

    project.__module__, project.__qualname__ = "my_model", "project"
    project = autotune([SPLIT, PERSISTENT])(project)
    monkeypatch.setattr(decorator, "ordinal_of", lambda _: 0)
    winners = [project(*Operands("cpu").pair(m, 1024, 512)) for m in (16, 32)]
    assert winners == [replace(SPLIT, split_k=2), None]


def test_its_record_is_read():
    assert read_shapes(packs.OLD_RELEASE / "shapes.txt") == [
        GemmProblem(16, 1024, 512),
        GemmProblem(72, 264, 520, 3, "fp16", "tn"),
        GemmProblem.dense(8, 769, 64, layout="nn"),
        GemmProblem(16, 1024, 512, epilogue="gated"),
        RowProblem.plain("softmax", 8, 50_257),
        RowProblem.plain("rmsnorm", 512, 4096),
        RowProblem.plain("rmsnorm_backward", 512, 4096),
    ]
