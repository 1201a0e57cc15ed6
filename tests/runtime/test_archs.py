"""Which pack and table each card gets, and that its plans stay within what the card can do."""

import contextlib
import functools
import random
from dataclasses import replace

import pytest
import torch
from support import cards, packs
from support.fake_driver import Card
from support.operands import Operands, assert_exact, check, exact
from support.row_ops import OPS as ROW_OPS
from support.stand_in import forget_devices

from quack_aot import (
    SplitKMode,
    UnsupportedDeviceError,
    batch_invariant,
    explain,
    gemm,
    gemm_act,
    gemm_scaled,
    trace_kernel,
)
from quack_aot.core.archs import ARCHS, CARD_ARCHS, STAND_INS, arch_of
from quack_aot.core.problem import LAYOUTS, GemmProblem, parse_kernel_name
from quack_aot.generator.toolchain.bake import check_coverage, check_numbers, choose_archs
from quack_aot.generator.tuning.stages import verify
from quack_aot.ops import explanation
from quack_aot.packs.pack import shipped_packs
from quack_aot.runtime.device import get_device
from quack_aot.workloads.suites import benchmark_suite

OTHERS = [x for x in ARCHS if x != "sm_90a"]
each_card = pytest.mark.parametrize("card", cards.CARDS)


@pytest.fixture(scope="module")
def paper(tmp_path_factory):
    return functools.cache(functools.partial(cards.paper_pack, tmp_path_factory.mktemp("packs")))


@pytest.fixture
def install(driver, paper, monkeypatch):
    """GPU 0 becomes a card, in a wheel that also has the pack of an architecture."""

    def install(card, arch=None):
        driver.cards[0] = cards.CARDS.get(card, card)
        pack = paper(arch or arch_of(driver.cards[0].capability))
        monkeypatch.setitem(shipped_packs(), pack.arch, pack.folder)
        driver.know(pack.kernels.values())
        return pack

    yield install
    explanation._named_dispatcher.cache_clear()


def family_of(call):
    with trace_kernel("call") as launches:
        call()
    (name,) = (x.kernel for x in launches if x.kernel.startswith("gemm_"))
    return parse_kernel_name(name)[1].family


def large(**options):
    a = torch.empty(4096, 4096, dtype=torch.bfloat16)
    return lambda: gemm(a, a.T, **options)


@pytest.mark.parametrize(
    ("card", "arch", "table"),
    [
        ("a100", "sm_80", "a100"),
        ("3090", "sm_80", "4090"),
        ("4090", "sm_80", "4090"),
        (Card("NVIDIA A30", (8, 0), (56,), 167_936, 933), "sm_80", "a100"),
        (Card("NVIDIA L40S", (8, 9), (142,), 102_400, 864), "sm_80", "4090"),
        ("b200", "sm_100f", "b200"),
        ("b300", "sm_100f", "b200"),
        ("5090", "sm_120f", "5090"),
        ("gb10", "sm_120f", "5090"),
    ],
)
def test_each_card_gets_its_architecture_and_the_nearest_table(install, card, arch, table):
    install(card, arch)
    device, hopper = get_device(0), get_device(1)
    assert device.pack.arch == arch and device.dispatcher.table.gpu.is_named(table)
    assert device.dispatcher.own_table == (card == table)
    assert hopper.pack.arch == "sm_90a"


@pytest.mark.parametrize("capability", [(7, 5), (8, 7), (9, 1), (10, 1), (11, 0), (12, 2), (13, 0)])
def test_a_near_miss_is_refused(install, driver, capability):
    for arch in ("sm_80", "sm_100f", "sm_120f"):
        install(Card("NVIDIA Other", capability), arch)
    with pytest.raises(UnsupportedDeviceError, match=r"capability {}\.{};".format(*capability)):
        get_device(0)
    assert not driver.loaded


def test_a_card_that_the_wheel_left_out_is_told_what_to_build(driver, monkeypatch):
    monkeypatch.delitem(shipped_packs(), "sm_120f", raising=False)
    driver.cards[0] = cards.CARDS["5090"]
    with pytest.raises(UnsupportedDeviceError, match="Build with QUACK_AOT_ARCHS=sm_120f"):
        get_device(0)


def test_all_bakes_each_cards_architecture_and_a_stand_in_only_by_name(monkeypatch):
    monkeypatch.setenv("QUACK_AOT_ARCHS", "all")
    assert choose_archs() == ["sm_80", "sm_90a", "sm_100f", "sm_120f"]
    monkeypatch.setenv("QUACK_AOT_ARCHS", "sm_80-on-90, sm_120f")
    assert choose_archs() == ["sm_120f", "sm_80-on-90"]


def test_the_default_bakes_for_the_cards_present(driver, monkeypatch):
    monkeypatch.delenv("QUACK_AOT_ARCHS", raising=False)
    driver.cards[:] = cards.CARDS["4090"], cards.CARDS["b300"], Card(capability=(7, 5))
    assert choose_archs() == ["sm_80", "sm_100f"]


@pytest.mark.parametrize("arch", OTHERS)
def test_each_table_covers_every_problem_and_says_whether_it_was_measured(arch):
    assert cards.tables_of(arch)
    for table in cards.tables_of(arch):
        check_coverage(table)
        check_numbers(table)
        was_timed = cards.FOLDERS.timings(table.gpu).exists()
        assert table.source == ("measured" if was_timed else "estimated")
        assert was_timed or (table.estimated == list(ARCHS[arch].ops) and not table.verified)


@pytest.mark.parametrize("arch", [x for x in CARD_ARCHS if x != "sm_90a"])
def test_a_stand_in_runs_every_kernel_that_is_not_opt_in(paper, arch):
    (twin,) = (x for x, y in STAND_INS.items() if y.source == ARCHS[arch].source)
    usual = {name for name, x in paper(arch).kernels.items() if not x.is_opt_in}
    assert usual <= {*paper(twin).kernels, *(packs.shipped().kernels if arch != "sm_80" else ())}


@each_card
def test_its_plans_compute_the_product(install, emulated, card):
    install(card)
    make, rng = Operands("cpu"), random.Random(card)
    for _ in range(12):
        m, n, k = (rng.randint(1, 2 ** rng.randint(1, x)) for x in (8, 8, 12))
        a, b = make.pair(m, 2 * n, k, rng.choice(LAYOUTS), batch=rng.choice([(), (3,)]))
        split = {"split_k": rng.choice([None, 5, 24]), "split_k_mode": rng.choice(list(SplitKMode))}
        check(a, b, bias=make.ints(2 * n), **split)
        pre, post = gemm_act(a, b, activation="reglu", **split)
        assert_exact(pre, sums := exact(a, b))
        assert_exact(post, sums[..., ::2].relu() * sums[..., 1::2])


@each_card
def test_the_driver_takes_every_launch(install, driver, stand_in, card):
    """It refuses too much shared memory; before Hopper, clusters, TMA and early starts too."""
    pack, make = install(card), Operands("cpu")
    for op in ROW_OPS.values():
        for shape in ((3, 200_001), (20_000, 8), (40, 16_384)):
            tensors = op.tensors(make, torch.empty(shape, dtype=torch.bfloat16))
            out = op.ours(*tensors)
            torch.autograd.grad(out, tensors, out)
    device = get_device(0)
    for _, problem in benchmark_suite():
        assert device.dispatcher.choose(problem).kernel.smem_bytes <= device.gpu.block_smem_bytes
    assert device.load_all() == len(pack.kernels) and not driver.refusals


def test_a_config_that_only_a_larger_card_holds_is_refused(install, stand_in):
    kernels = install("4090").kernels.values()
    name = next(x.name for x in kernels if x.smem_bytes > 101_376 and "gemm_bf16_nt" in x.name)
    with pytest.raises(ValueError, match=r"bytes of shared memory.*RTX 4090 has 101376"):
        large(config=parse_kernel_name(name)[1])()


def test_explain_and_info_say_that_a_table_is_estimated(install, command, monkeypatch):
    install("5090")
    for found in (explain(8, 8, 8, gpu="5090"), explain(8, 80, op="softmax", gpu="5090")):
        assert found.estimated and "estimated, not measured" in str(found)
    assert "estimated" not in str(explain(8, 8, 8, gpu="h100"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    printed = command("info")
    assert "RTX 5090 (estimated)" in printed and "own table, which is estimated" in printed


def test_a_stand_in_runs_as_the_other_architecture(install, driver, stand_in, monkeypatch):
    install(Card(), "sm_80-on-90")
    monkeypatch.setenv("QUACK_AOT_STAND_IN", "sm_80")
    assert family_of(large()) == "warpcp" and get_device(0).dispatcher.own_table
    assert not any(x.overlaps_previous for x in driver.launches)
    monkeypatch.setenv("QUACK_AOT_STAND_IN", "sm_100f")
    with pytest.raises(ValueError, match="QUACK_AOT_STAND_IN is 'sm_100f'; it takes sm_80 or"):
        get_device(1)


class TestOptIn:
    @pytest.fixture
    def verified(self, install, stand_in, tmp_path, monkeypatch):
        """As after `verify` on a B200, where the kernels `found` went wrong."""
        pack = install("b200")

        def verified(found=(), pack=pack):
            verify.opt_in(tmp_path, get_device(0).gpu, pack, dict.fromkeys(found, "wrong"))
            monkeypatch.setenv("QUACK_AOT_PACKS", str(tmp_path))
            forget_devices()
            return get_device(0).dispatcher

        return verified

    def test_only_its_name_reaches_a_kernel_that_has_not_passed(self, install, driver, stand_in):
        install("b200")
        baked = get_device(0).dispatcher.baked(GemmProblem(1, 1, 1).variant)
        config = next(x for x in baked if x.pair)
        assert family_of(large()) == "warp"
        assert family_of(large(config=config)) == "tmem"
        with pytest.raises(ValueError, match="is not baked"):
            large(config=replace(config, family=None))()

    def test_dispatch_takes_it_once_it_has(self, verified):
        verified()
        assert family_of(large()) == "tmem"
        with batch_invariant():
            assert family_of(large()) == "warp"

    def test_groups_run_once_their_kernels_have_passed(self, verified, driver):
        verified()
        in_groups()
        assert driver.launches[-1].kernel.name.startswith("grouped_bf16_nt_tmem_")

    def test_one_that_fails_later_is_left_out(self, verified):
        problem = GemmProblem.dense(4096, 4096, 4096)
        first = verified().choose(problem).kernel
        second = verified([first.name]).choose(problem).kernel
        assert first.is_opt_in and second.is_opt_in and second != first

    def test_another_build_of_it_has_not_passed(self, verified, paper):
        older = paper.__wrapped__("sm_100f")
        older.kernels = {x: y._replace(cubin_sha256="0" * 64) for x, y in older.kernels.items()}
        verified(pack=older)
        assert family_of(large()) == "warp"

    def test_another_model_of_card_has_not_passed(self, verified, driver):
        verified()
        driver.cards[0] = cards.CARDS["b300"]
        forget_devices()
        with pytest.warns(UserWarning, match="no table for GPU 0"):
            assert family_of(large()) == "warp"

    def test_the_command_reports_a_fault_and_opts_the_rest_in(
        self, install, command, tmp_path, monkeypatch
    ):
        hung, *others = (x for x in install("b200").kernels.values() if x.is_opt_in)
        monkeypatch.setattr(verify, "verify", lambda *_: {hung.name: "hung for 60 s"})
        monkeypatch.setattr("quack_aot.cli.options.require_gpu", lambda _: None)
        monkeypatch.setattr("quack_aot.cli.stages.whole_turn", contextlib.nullcontext)
        assert "1 of " in command("verify --out", tmp_path)
        monkeypatch.setenv("QUACK_AOT_PACKS", str(tmp_path))
        forget_devices()
        may_choose = get_device(0).dispatcher.may_choose
        assert all(map(may_choose, others)) and not may_choose(hung)

    def test_the_dynamic_scheduler_gets_a_cluster_a_job_and_no_counter(self, verified, driver):
        config = verified().choose(GemmProblem.dense(4096, 4096, 4096)).config.compiled()
        large(config=config, dynamic_scheduler=True)()
        (launch,) = driver.launches
        assert launch.blocks == launch.params["work"] * launch.cluster > 148
        assert launch.params["steals"] and not launch.params["ticket"]


def in_groups():
    a = torch.empty(64, 64, dtype=torch.bfloat16)
    return gemm(a, a.T, cu_seqlens_m=torch.tensor([0, 64]))


@pytest.mark.parametrize("card", ["a100", "5090", "b200"])
def test_a_card_with_no_kernel_for_an_op_says_so(install, stand_in, card):
    arch, a = install(card).arch, torch.empty(64, 64, dtype=torch.float8_e4m3fn)
    with pytest.raises(
        UnsupportedDeviceError, match=f"{arch}, which has no kernels for FP8; .*90a$"
    ):
        gemm_scaled(a, a.T, torch.ones(1), torch.ones(1))
    cause = "are opt-in: run `quack-aot verify" if card == "b200" else "no kernels for groups"
    with pytest.raises(UnsupportedDeviceError, match=cause):
        in_groups()
