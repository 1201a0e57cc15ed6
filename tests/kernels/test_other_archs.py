"""A sample of every family, compiled for each architecture and run in the interpreter."""

import functools

import pytest
import torch
from support import cards, interpreted
from support.gemm_cases import (
    ADDED,
    ADDED_FP32,
    ALIGNED,
    ONE_ROW,
    PAIRS,
    PARALLEL,
    RAGGED,
    SEPARATE,
    SERIAL,
    fault_in,
    laps,
)

from quack_aot.runtime.device import use_pack
from quack_aot.testing import tensors
from quack_aot.testing.cases import edge_cases, first_fault, first_wrong

CARDS = {"sm_80": "4090", "sm_100f": "b200", "sm_120f": "5090"}
WARP = {
    "gemm_bf16_nt_{}_64x8x128_c1x1_s4_swap": [RAGGED, ONE_ROW, SERIAL, PARALLEL, PAIRS],
    "gemm_fp16_tn_{}_64x96x32_c1x1_s4": [RAGGED, ALIGNED, ADDED],
    "gemm_gated_bf16_nt_{}_32x16x64_c1x1_s5_swap": [RAGGED, ALIGNED, SEPARATE],
    "gemm_dact_bf16_nn_{}_32x32x64_c1x1_s3": [RAGGED, ADDED_FP32],
}
GEMV = {"gemm_bf16_nt_gemv_8x8x256_c1x1_s2_swap": [RAGGED]}
ROWS = {"rows_softmax_bf16_odd_t256_b4": None, "rows_rmsnorm_backward_bf16_general_t256_b2": None}
SAMPLES = {
    "sm_80": {x.format("warpcp"): y for x, y in WARP.items()} | GEMV | ROWS,
    "sm_120f": {x.format("warp"): y for x, y in WARP.items()} | GEMV | ROWS,
    "sm_100f": {"gemm_bf16_nt_warp_64x8x128_c1x1_s4_swap": [RAGGED]} | GEMV | ROWS,
}


@pytest.fixture(scope="module")
def pack_of(tmp_path_factory):
    pytest.importorskip("elftools", reason="needs the tune extra")
    folder = tmp_path_factory.mktemp("packs")
    return functools.cache(lambda arch: cards.compiled_pack(folder, arch, SAMPLES[arch]))


@pytest.fixture
def use(emulated, driver, monkeypatch):
    def use(pack, card=None):
        driver.cards[0] = cards.CARDS[card or CARDS[pack.arch]]._replace(gpcs=(8,))
        driver.know(pack.kernels.values())
        use_pack(0, pack.folder)

    monkeypatch.setattr(tensors, "DEVICE", "cpu")
    return use


def fault_of(name, cases):
    if name.startswith("gemm_"):
        return fault_in(name, [*cases, laps(name)] if cases else None)
    torch.manual_seed(0)
    return first_fault(name)


@pytest.mark.parametrize(("arch", "name"), [(x, y) for x in SAMPLES for y in SAMPLES[x]])
def test_a_sample(use, pack_of, arch, name):
    use(pack_of(arch))
    assert fault_of(name, SAMPLES[arch][name]) is None


LARGE = (
    "gemm_bf16_nn_{}_128x128x64_c1x1_s3",
    "gemm_bf16_tt_{}_96x128x32_c1x1_s5",
    "gemm_gated_bf16_nt_{}_128x96x32_c1x1_s5",
    "gemm_gated_bf16_nt_{}_64x8x256_c1x1_s2_swap",
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "name"),
    [
        *(("sm_80", x.format("warpcp")) for x in LARGE),
        *(("sm_120f", x.format("warp")) for x in LARGE),
        ("sm_80", "gemm_dgated_bf16_nn_warpcp_256x128x32_c1x1_s3"),
    ],
)
def test_larger_tiles(use, tmp_path, arch, name):
    use(cards.compiled_pack(tmp_path, arch, [name]), "a100" if arch == "sm_80" else None)
    assert fault_of(name, [RAGGED, ALIGNED, ONE_ROW, PARALLEL]) is None


UNTUNED = (
    "heads_rotary_wide_bf16",
    "heads_norm_rotary_backward_wide_bf16",
    "heads_norm_backward_general_bf16",
    "loss_forward_bf16",
    "loss_backward_bf16",
    "masked_add_bf16",
    "direct_4x4x4_bf16",
    "short_softmax_bf16",
    "columns_bf16",
    "routing_order",
    "routing_sum_choices_wide",
    "routing_topk_any",
)


@pytest.mark.slow
@pytest.mark.parametrize("arch", CARDS)
@pytest.mark.parametrize("name", UNTUNED)
def test_untuned_kernels(use, monkeypatch, tmp_path, arch, name):
    use(cards.compiled_pack(tmp_path, arch, [name]))
    interpreted.let_cases_write(monkeypatch)
    torch.manual_seed(0)
    with interpreted.gemms():
        assert first_wrong(edge_cases(name)[:3]) is None
