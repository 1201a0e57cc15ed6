"""What release dfc304d wrote must open and run in every later one. See docs/formats.md.

That release's own code wrote every file in tests/fixtures/dfc304d. They must never be written
again. `pack` is a tuned pack with pins. `model_pack` has cost models, a function's winners and a
second card. `ptx` has the row kernels' instructions, for the interpreter.
"""

import itertools
import shutil
from dataclasses import replace

import pytest
import torch
from support import interpreted, packs
from support.layers import assert_near
from support.operands import Operands, assert_exact, check, exact
from support.row_ops import OPS, plain_losses, targets
from support.stand_in import forget_devices

from quack_aot import (
    GemmConfig,
    SplitKMode,
    cross_entropy,
    explain,
    gemm_act,
    gemm_dact,
    gemm_scaled,
    softmax,
    trace_kernel,
)
from quack_aot.core.problem import GemmProblem, parse_kernel_name
from quack_aot.core.rows import RowProblem
from quack_aot.generator import autotune
from quack_aot.generator.tuning.functions import decorator
from quack_aot.generator.tuning.runner.timings import Timings
from quack_aot.packs.pack import Pack, write_pack
from quack_aot.runtime.device import use_pack
from quack_aot.workloads.shapes import read_shapes, read_workload

TUNED, MODELLED = (packs.RELEASED / name / "sm_90a" for name in ("pack", "model_pack"))
PERSISTENT = GemmConfig.parse("persistent_128x128x64_c2x1_s6_pingpong")
SPLIT = GemmConfig.parse("split_64x16x64_c1x1_s7_swap")
GEMV = GemmConfig.parse("gemv_8x8x2048_c1x1_s8_swap")
GATED = GemmConfig.parse("split_64x8x64_c1x1_s8_swap")
PINS = {
    GemmProblem(16, 4096, 4096, layout="tn"): "split_64x128x64_c1x2_s9+k3",
    GemmProblem(1024, 16, 4096, layout="tn"): "split_64x32x128_c1x1_s9+k6",
    GemmProblem(40, 18000, 24): "split_128x144x64_c1x2_s6",
    GemmProblem(19728, 80, 1080, layout="tn"): "split_128x192x64_c1x2_s5_swap",
    GemmProblem(2400, 288, 1128, layout="tn"): "split_64x160x64_c4x2_s8",
    GemmProblem(777, 5120, 3072): "persistent_256x144x64_c1x1_s4_swap",
}
"""The shapes that `pack` was tuned for, with their winners."""
SPLITS = [
    {"split_k": parts, "split_k_mode": mode}
    for parts, mode in ((1, SplitKMode.SERIAL), *((16, x) for x in SplitKMode))
]

pytestmark = [pytest.mark.filterwarnings("error:.*no longer"), packs.on_hopper]
on_each_device = pytest.mark.parametrize(
    "make", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
alone_or_ahead = pytest.mark.parametrize("alone", [False, True], ids=["ahead", "alone"])


@pytest.fixture
def install(monkeypatch):
    """Puts a pack ahead of the shipped one, or in its place."""

    def install(folder, alone=False):
        monkeypatch.setenv("QUACK_AOT_PACKS", str(folder.parent))
        if alone:
            use_pack(0, folder)

    forget_devices()
    yield install
    forget_devices()


@pytest.fixture
def runnable(request, make, monkeypatch):
    """The fake driver and the interpreter know the old kernels, whatever is shipped now."""

    def ptx_of(name, cubin_sha256):
        with monkeypatch.context() as patch:
            if (packs.RELEASED / "ptx" / f"{cubin_sha256}.ptx.gz").exists():
                patch.setattr(interpreted, "KEPT", packs.RELEASED / "ptx")
            return current(name, cubin_sha256)

    current = interpreted.ptx_of
    monkeypatch.setattr(interpreted, "ptx_of", ptx_of)
    for folder in (TUNED, MODELLED) if make.device == "cpu" else ():
        request.getfixturevalue("driver").know(Pack(folder).kernels.values())


def gemm_names(folder):
    return {name for name in Pack(folder).kernels if name.startswith("gemm_")}


@on_each_device
@alone_or_ahead
def test_each_tuned_kernel_runs(make, runnable, install, alone):
    install(TUNED, alone)
    with trace_kernel("old") as launches:
        for name, k, options in itertools.product(gemm_names(TUNED), (2176, 2175), SPLITS):
            variant, config = parse_kernel_name(name)
            check(*make.pair(72, 144, k, variant.layout), config=config, **options)
    assert {x.kernel for x in launches} == gemm_names(TUNED) | {"clear", "reduce_bf16", "repack"}


@on_each_device
@alone_or_ahead
def test_each_modelled_kernel_runs(make, runnable, install, alone):
    install(MODELLED, alone)
    with trace_kernel("old") as launches:
        for k in (1088, 1087):
            a, b = make.pair(72, 144, k)
            check(a, b, config=GEMV)
            for options in SPLITS:
                check(a, b, config=PERSISTENT, **options)
                check(a, b, config=SPLIT, **options)
                pre, post = gemm_act(a, b, activation="reglu", config=GATED, **options)
                assert_exact(pre, sums := exact(a, b))
                assert_exact(post, sums[:, ::2].relu() * sums[:, 1::2])
        if has_rows := make.device == "cpu" or "H200" not in torch.cuda.get_device_name():
            x = make.normal(3, 264)
            assert_near(softmax(x), x.double().softmax(-1))
    # The pack's table for the H200 has no cost model, and only GEMMs take a `config`.
    modelled = {x for x in Pack(MODELLED).kernels if has_rows or not x.startswith("rows_")}
    assert {x.kernel for x in launches} == modelled


@on_each_device
def test_each_support_kernel_runs(make, runnable, install, tmp_path):
    """Most serve kernels that the pack lacks, so here the shipped ones are put beside them."""
    old = Pack(TUNED)
    pack = old.joined([packs.shipped()])
    kernels = [(x, pack.fatbin(x.name)) for x in pack.kernels.values()]
    write_pack(tmp_path / "sm_90a", old.arch, kernels, [packs.h100_table()])
    install(tmp_path / "sm_90a", alone=True)
    with trace_kernel("old") as launches:
        for dtype in (torch.bfloat16, torch.float16):
            check_sums_of_parts(make, dtype)
            OPS["layernorm"].check(OPS["layernorm"].tensors(make, make.normal(9, 64, dtype=dtype)))
        x = make.normal(9, 64)
        assert_near(cross_entropy(x, targets(x)), plain_losses(x.double()).mean())
        a, b = make.pair(16, 32, 130)
        fp8, one = (x.to(torch.float8_e4m3fn) for x in (a, b)), make.scalar(1)
        assert_exact(gemm_scaled(*fp8, one, one), exact(a, b))
    assert {x.kernel for x in launches} >= set(old.kernels) - gemm_names(TUNED)


def check_sums_of_parts(make, dtype):
    a, b = make.pair(24, 32, 255, dtype=dtype)
    check(a, b, config=PERSISTENT, split_k=2)
    options = {"config": PERSISTENT, "split_k": 2, "split_k_mode": SplitKMode.SEPARATE}
    check(a, b, **options)

    sums = exact(a, b)
    assert_exact(gemm_act(a, b, activation="relu", **options)[1], sums.relu())
    gated = sums[:, ::2].relu() * sums[:, 1::2]
    assert_exact(gemm_act(a, b, activation="reglu", **options)[1], gated)

    pre = make.ints(24, 32, dtype=dtype)
    assert_exact(gemm_dact(a, b, pre, "relu", **options)[0], sums * (pre > 0))
    pre = make.ints(24, 64, dtype=dtype)
    gate, up = pre[:, ::2], pre[:, 1::2]
    gradient = torch.stack((sums * up * (gate > 0), sums * gate.relu()), -1).flatten(1)
    assert_exact(gemm_dact(a, b, pre, "reglu", **options)[0], gradient)


def test_its_pins_choose(install):
    install(TUNED)
    for x, config in PINS.items():
        found = explain(x.m, x.n, x.k, layout=x.layout, gpu="h100")
        assert (str(found.config), found.pack) == (config, TUNED)
        assert explain(x.m + 8, x.n, x.k, layout=x.layout, gpu="h100").pack != TUNED


def test_its_pins_come_before_its_model_and_hold_for_their_cards(install):
    def chosen(m, n=1024, k=512, gpu="h100", **options):
        found = explain(m, n, k, gpu=gpu, **options)
        return found.config if found.pack == MODELLED else None

    install(MODELLED)
    assert chosen(4) == chosen(4, gpu="h200") == GEMV
    assert chosen(16, epilogue="gated") == replace(GATED, split_k=2)
    assert chosen(4096, 4096, 4096) == PERSISTENT and chosen(5).compiled() == SPLIT
    assert chosen(5, gpu="h200") is chosen(4, dtype=torch.half) is None


@pytest.mark.parametrize(
    ("op", "sizes", "config", "time_us"),
    [
        ("gemm", (5, 1024, 512), f"{SPLIT}+k4", 1.818325),
        ("gemm", (16, 512, 8192), f"{SPLIT}+k8", 5.513194),
        ("gemm", (384, 1536, 4096), f"{PERSISTENT}+k2+tail", 19.79871),
        ("softmax", (8, 65536), "t256_b4", 10.35738),
        ("softmax", (32768, 256), "t256_b4", 101.1780),
    ],
)
def test_its_models_predict_what_they_did(install, op, sizes, config, time_us):
    install(MODELLED)
    found = explain(*sizes, op=op, gpu="h100")
    assert (str(found.config), found.pack) == (config, MODELLED)
    assert found.predicted_us == pytest.approx(time_us, rel=1e-5)


def test_its_pin_for_rows_chooses(install):
    install(MODELLED)
    found = explain(100, 4096, op="softmax", gpu="h100")
    assert (str(found.config), found.reason) == ("t256_b4+l64+r2", "pinned for 97 to 100 rows")


def test_a_config_that_it_lists_as_retired_is_an_error(driver, stand_in, install):
    install(MODELLED)
    with pytest.raises(ValueError, match="split_64x24x64_c1x1_s4 is not baked"):
        check(*Operands("cpu").pair(8, 8, 64), config=GemmConfig.parse("split_64x24x64_c1x1_s4"))


@pytest.mark.filterwarnings("error")
def test_its_function_gets_its_winners(driver, install, monkeypatch):
    def project(a, b, config=None):
        return config

    install(MODELLED)
    project.__module__, project.__qualname__ = "my_model", "project"
    project = autotune([SPLIT, PERSISTENT])(project)
    monkeypatch.setattr(decorator, "ordinal_of", lambda _: 0)
    winners = [project(*Operands("cpu").pair(m, 1024, 512)) for m in (16, 32)]
    assert winners == [replace(SPLIT, split_k=2), None]


def test_its_shapes_are_read():
    assert read_shapes(packs.RELEASED / "shapes.csv") == list(PINS)


def test_its_record_is_read():
    assert not read_workload(packs.RELEASED / "record.txt").is_counted
    assert read_shapes(packs.RELEASED / "record.txt") == [
        GemmProblem(16, 1024, 512),
        GemmProblem(72, 264, 520, 3, "fp16", "tn"),
        GemmProblem.dense(8, 769, 64, layout="nn"),
        GemmProblem(16, 1024, 512, epilogue="gated"),
        GemmProblem(512, 1024, 256, 8, form="grouped", feature="gather"),
        GemmProblem(512, 1024, 256, form="scaled", feature="blocks"),
        RowProblem.plain("softmax", 8, 50_257),
        RowProblem.plain("rmsnorm", 512, 4096),
        RowProblem.plain("rmsnorm_backward", 512, 4096),
    ]


def test_its_timings_are_read(tmp_path):
    shutil.copy(packs.RELEASED / "timings.jsonl", tmp_path)
    found = Timings(tmp_path).read()
    Timings(tmp_path).seal()
    assert Timings(tmp_path).shards() and Timings(tmp_path).read() == found
    assert len(found) == 13 and sum(len(x.us) for x in found) == 339
    assert {x.problem for x in found} == set(map(str, PINS))
    assert found[0].baseline_us == 6.032 and found[0].times()["split_64x160x64_c4x2_s8"] == 6.3
