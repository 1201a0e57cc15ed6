"""Where `patch` takes over on each card: by its timings beside PyTorch, else by its table."""

import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
from support import cards, packs, takeover
from support.fake_driver import INVALID_IMAGE, Card, has_real_driver, require

from quack_aot import PackError
from quack_aot.dispatch.speedups import Speedups
from quack_aot.packs.pack import shipped_packs
from quack_aot.packs.table import Table, Timing
from quack_aot.runtime.takeover import MAX_TOKENS, ModelLayer, Takeover, verdict

install, with_packs, timings = takeover.install, takeover.with_packs, takeover.timings

ALL = ((1, MAX_TOKENS),)
LINEAR, MLP = ModelLayer("linear", "bf16", 4096, 1024), ModelLayer("mlp", "bf16", 512, 1024, 4096)
WORKS = [
    LINEAR,
    MLP,
    ModelLayer("transposed", "fp16", 64, 96),
    ModelLayer("layernorm", "fp32", 768),
]
DECODE = "gemm_bf16_nt_16x4096x1024"


def judged(by_default, **speedups):
    return Takeover(by_default, Speedups(timings(**speedups)), "why")


def takes(found, work, tokens):
    return any(low <= tokens <= high for low, high in found.token_ranges(work))


def assert_leaves_all(found, *words):
    assert not found.always and [found.token_ranges(x) for x in WORKS] == [()] * len(WORKS)
    assert all(x in found.reason for x in words), found.reason


@pytest.mark.parametrize(
    "card", [Card(), Card("NVIDIA H200", memory_gbps=4814), Card("NVIDIA H20", gpcs=(13,) * 6)]
)
def test_hopper_with_its_own_or_a_borrowed_table_is_always_ours(driver, card):
    driver.cards[0] = card
    found = verdict(0)
    assert (found.always, found.reason) == (True, "") and found is verdict(0)
    assert [found.token_ranges(x) for x in WORKS] == [ALL] * len(WORKS)


@pytest.mark.parametrize("card", cards.CARDS)
def test_an_estimated_card_is_left_to_pytorch(install, card):
    install(card)
    assert_leaves_all(verdict(0), cards.CARDS[card].name, "`quack-aot tune`")
    assert verdict(1).always


def test_hopper_with_an_estimated_table_is_left_to_pytorch(driver, tmp_path, monkeypatch):
    folder = packs.user_pack(tmp_path, Table(packs.h100(), {}, source="estimated"))
    monkeypatch.setitem(shipped_packs(), "sm_90a", folder)
    assert_leaves_all(verdict(0), "H100", "`quack-aot tune`")


def test_a_card_with_no_kernels_is_left_to_pytorch(driver, monkeypatch):
    monkeypatch.delitem(shipped_packs(), "sm_100f", raising=False)
    driver.cards[:] = cards.CARDS["b200"], Card("Tesla T4", (7, 5))
    assert_leaves_all(verdict(0), "NVIDIA B200", "QUACK_AOT_ARCHS=sm_100f")
    assert_leaves_all(verdict(1), "Tesla T4", "compute capability 7.5")


def test_an_old_driver_leaves_it_to_pytorch(driver):
    driver.version = 11_080
    assert_leaves_all(verdict(0), "GPU 0", "CUDA 11.8", "newer driver")


def test_a_driver_that_cannot_load_our_kernels_leaves_it_to_pytorch(install, driver):
    install("5090")
    driver.cuLibraryLoadData = lambda *_: require(False, "a newer cubin", INVALID_IMAGE)
    assert_leaves_all(verdict(0), "RTX 5090", "CUDA_ERROR_INVALID_IMAGE", "newer driver")


@pytest.mark.skipif(has_real_driver(), reason="a driver is installed")
def test_it_needs_neither_a_driver_nor_torch():
    script = "import sys; from quack_aot.runtime.takeover import verdict; "
    script += "print(verdict(0).always, 'torch' in sys.modules, verdict(0).reason)"
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.startswith("False False GPU 0 is left to PyTorch, because no NVIDIA driver")


def test_a_damaged_pack_is_an_error(driver, with_packs, tmp_path):
    with_packs(Table(packs.h100(), {}))
    shutil.rmtree(tmp_path / "0" / "tables")
    with pytest.raises(PackError, match="cannot read"):
        verdict(0)


@pytest.mark.parametrize("timing", ["[0, 1]", "[NaN, 1]", '["1", 1]', "[1]", "2"])
def test_a_damaged_timing_is_an_error(timing):
    data = Table(packs.h100(), {}, speedups={DECODE: Timing(1.5, 2.5)}).to_json()
    assert Table.from_json(data, "it").speedups == {DECODE: (1.5, 2.5)}
    with pytest.raises(PackError, match="it is damaged"):
        Table.from_json(data.replace(b"[1.5, 2.5]", timing.encode()), "it")


def test_pins_and_a_cost_model_do_not_make_a_b200_ours(install, with_packs):
    pack = install("b200")
    table = pack.table("b200")
    option = next(x for x in table.kernels if "bf16_nt_warp" in x).partition("_nt_")[2]
    pins = {"gemm_bf16_nt_0x4096x1024": [(16, 16, option)]}
    kernels = [(x, pack.fatbin(name)) for name, x in pack.kernels.items()]
    with_packs(replace(table, source="measured", estimated=[], pins=pins), kernels=kernels)
    assert_leaves_all(verdict(0), "B200", "`quack-aot tune`")


def test_a_b200_is_ours_near_a_win_and_nowhere_else(install, with_packs):
    gpu = install("b200").gpus["b200"]
    with_packs(Table(gpu, {}, speedups=timings(gemm_bf16_nt_16x4096x1024=1.2)))
    found = verdict(0)
    assert not found.always and "B200" in found.reason and "`quack-aot tune`" in found.reason
    assert found.token_ranges(LINEAR) == found.token_ranges(LINEAR._replace(dtype="fp16"))
    assert found.token_ranges(LINEAR) == ((1, 53),)
    assert takes(found, LINEAR._replace(n=6144), 16)
    for other in ({"n": 16384}, {"k": 1028}, {"n": 4099}, {"kind": "transposed"}):
        assert found.token_ranges(LINEAR._replace(**other)) == ()


def test_hopper_gives_up_only_what_is_near_a_loss(driver, with_packs):
    with_packs(Table(packs.h100(), {}, speedups=timings(gemm_bf16_nt_512x4096x1024=0.9)))
    found = verdict(0)
    assert not found.always and "faster on 1 of 1" in found.reason
    assert found.token_ranges(LINEAR) == ((1, 215), (1723, MAX_TOKENS))
    assert found.token_ranges(LINEAR._replace(n=256)) == ALL


def test_the_first_pack_counts_and_only_on_its_own_model_of_card(driver, with_packs):
    driver.cards[1] = Card("NVIDIA H800")
    h100, h800 = packs.h100(), replace(packs.h100(), name="NVIDIA H800")
    layers = (h800, 0.5), (h100, 1.1), (h100, 0.5)
    with_packs(*(Table(gpu, {}, speedups={DECODE: Timing(x, 5)}) for gpu, x in layers))
    assert verdict(0).always and not takes(verdict(1), LINEAR, 16)


@pytest.mark.parametrize(("speedup", "ours"), [(1.0, True), (0.975, True), (0.96, False)])
@pytest.mark.parametrize("by_default", [False, True])
def test_a_tie_is_no_loss(by_default, speedup, ours):
    found = judged(by_default, **{DECODE: speedup})
    assert takes(found, LINEAR, 16) == ours and found.always == (ours and by_default)


def test_a_problems_own_timing_goes_before_its_neighbours():
    speedups = {f"gemm_bf16_nt_{m}x4096x1024": 0.5 if m == 100 else 2.0 for m in (99, 100, 101)}
    found = judged(True, gemm_fp16_nt_100x4096x1024=2.0, **speedups)
    assert [takes(found, LINEAR, m) for m in (99, 100, 101)] == [True, False, True]
    assert takes(found, LINEAR._replace(dtype="fp16"), 100)


def test_the_largest_timing_speaks_for_all_larger_sizes():
    found = judged(False, gemm_bf16_nt_16384x4096x1024=1.1)
    assert found.token_ranges(LINEAR) == ((4872, MAX_TOKENS),)


def test_an_odd_k_takes_the_timing_of_the_problem_that_the_planner_turned():
    assert takes(judged(False, gemm_bf16_nn_64x4096x1001=1.1), LINEAR._replace(k=1001), 64)


@pytest.mark.parametrize(
    ("work", "names"),
    [
        (LINEAR, ("nt_{}x4096x1024", "nn_{}x1024x4096", "tn_4096x1024x{}")),
        (
            LINEAR._replace(kind="transposed"),
            ("nn_{}x4096x1024", "nt_{}x1024x4096", "tn_1024x4096x{}"),
        ),
    ],
)
@pytest.mark.parametrize(
    ("tokens", "figures", "ours"),
    [
        (2048, [(1.2, 10), (0.9, 10), (0.9, 10)], True),
        (2048, [(1.2, 10), (0.9, 10), (0.9, 40)], False),
        (2048, [(1.2, 10), (0.5, 10)], False),
        (2048, [(0.9, 10), (2.0, 10), (2.0, 10)], False),
        (16, [(1.2, 10), (0.5, 10), (0.5, 10)], True),
    ],
)
def test_with_many_tokens_the_backward_pass_counts(work, names, tokens, figures, ours):
    speedups = {f"gemm_bf16_{x.format(tokens)}": y for x, y in zip(names, figures, strict=False)}
    assert takes(judged(False, **speedups), work, tokens) == ours


@pytest.mark.parametrize("store", ["", "_general"])
def test_an_mlps_gemms_count_together(store):
    gated, down = f"gemm_gated_bf16_nt_512x8192x1024{store}", "gemm_bf16_nt_512x512x4096"
    forward = {gated: (1.2, 40), down: (0.8, 10)}
    assert takes(judged(False, **forward), MLP, 512)
    assert not takes(judged(False, **forward | {down: (0.8, 80)}), MLP, 512)
    assert not takes(judged(False, **{gated: 1.2}), MLP, 512)
    assert not takes(judged(True, **{down: 0.8}), MLP, 512)
    for name in ("dgated_bf16_nn_512x4096x512_general", "bf16_tn_512x4096x512"):
        assert not takes(judged(False, **forward, **{f"gemm_{name}": (0.5, 20)}), MLP, 512)
    for name in ("nn_512x1024x{}", "tn_{}x1024x512"):  # one for both weights, or one for each
        for width, ours in ((8192, True), (4096, False)):
            slow = {f"gemm_bf16_{name.format(width)}": (0.5, 10)}
            assert takes(judged(False, **forward, **slow), MLP, 512) == ours


def test_a_norm_is_judged_by_its_own_kind_and_type():
    found = judged(
        False,
        rows_layernorm_bf16_aligned_512x768_r2_w2_s0=1.1,
        rows_rmsnorm_bf16_aligned_512x768_r2_w2_s0=1.1,
        rows_rmsnorm_backward_bf16_aligned_512x768_r4_w2_s1=0.6,
        rows_layernorm_bf16_general_512x8192_r4_w4_s0=1.1,
        rows_rmsnorm_bf16_general_512x8192_r4_w4_s0=1.1,
    )
    works = [
        ModelLayer(x, y, n)
        for x in ("layernorm", "rmsnorm")
        for y in ("fp16", "fp32")
        for n in (768, 8192)
    ]
    expected = [ModelLayer("layernorm", "fp16", 768), ModelLayer("layernorm", "fp32", 8192)]
    assert [x for x in works if takes(found, x, 512)] == expected


def test_a_layer_with_no_elements_gets_the_default_and_a_wrong_one_an_error():
    assert judged(True, **{DECODE: 0.5}).token_ranges(LINEAR._replace(k=0)) == ALL
    for wrong in ({"kind": "conv"}, {"dtype": "fp32"}):
        with pytest.raises(ValueError, match="must be one of"):
            judged(True).token_ranges(LINEAR._replace(**wrong))
