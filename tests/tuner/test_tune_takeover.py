"""What the tuner and `select` record of PyTorch's speed, and what `patch` makes of it."""

from dataclasses import replace

import pytest
from support import cards, packs

from quack_aot.core.ops import parse_problem
from quack_aot.dispatch.dispatcher import Dispatcher
from quack_aot.dispatch.speedups import Speedups, parse_timed
from quack_aot.generator.spaces.ops.problems import Chooser
from quack_aot.generator.tuning.runner.timings import Measurement
from quack_aot.generator.tuning.stages import speedups
from quack_aot.generator.tuning.tune import for_model, for_shapes, models
from quack_aot.packs.pack import Pack, shipped_packs, write_pack
from quack_aot.packs.table import Table, Timing
from quack_aot.runtime.takeover import ModelLayer, verdict_of

DECODE, LARGE = "gemm_bf16_nt_16x4096x4096", "gemm_bf16_nt_2048x4096x4096"
NORM = "rows_rmsnorm_bf16_aligned_512x4096_r2_w2_s0"
LINEAR = ModelLayer("linear", "bf16", 4096, 4096)
PYTORCH_US = {DECODE: 100.0, LARGE: 10.0, NORM: 100.0}


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(models, "UNTIMED_PROBLEMS", 200)
    monkeypatch.setattr(for_model, "CHECKED_PROBLEMS", 24)


@pytest.fixture
def b200(tuner, monkeypatch):
    pack = cards.paper_pack(tuner.folder / "shipped", "sm_100f")
    monkeypatch.setitem(shipped_packs(), pack.arch, pack.folder)
    tuner.simulate(gpu=pack.gpus["b200"])


@pytest.fixture
def no_gains(monkeypatch):
    monkeypatch.setattr(for_shapes.ShapesGoal, "winner", lambda *_: None)


def verdict_after(tuner):
    gpu = tuner.sim.gpu
    return verdict_of(Dispatcher(Pack(shipped_packs()[gpu.arch]), gpu, [tuner.pack()]))


def takes(found, work, tokens):
    return any(low <= tokens <= high for low, high in found.token_ranges(work))


def assert_true_timings(tuner, table, choice):
    for name, (speedup, us) in table.speedups.items():
        true_us = tuner.sim.true_us(name, choice(name))
        assert us == pytest.approx(true_us, rel=0.02)
        assert speedup == pytest.approx(tuner.sim.pytorch_us(name) / true_us, rel=0.02)


def test_a_b200_is_taken_over_where_its_shapes_win(tuner, b200):
    tuner.simulate(pytorch_us=PYTORCH_US.get)
    tuner(DECODE, LARGE)
    tuner(NORM)
    assert set(tuner.table().speedups) == set(PYTORCH_US)
    assert_true_timings(tuner, tuner.table(), tuner.choices())
    found = verdict_after(tuner)
    assert [takes(found, LINEAR, x) for x in (16, 200, 2048)] == [True, False, False]
    assert takes(found, ModelLayer("rmsnorm", "bf16", 4096), 512)
    assert not found.token_ranges(ModelLayer("layernorm", "bf16", 4096))
    assert "of 3 problems timed beside PyTorch, ours win or tie 2 and lose 1" in tuner.report()
    assert "far from them it leaves the work to PyTorch" in tuner.report()


def test_a_run_that_gains_nothing_still_records_its_timings(tuner, no_gains, capsys):
    tuner.simulate(pytorch_us=PYTORCH_US.get)
    tuner(DECODE)
    assert "Nothing was gained" in capsys.readouterr().out and not tuner.table().pins
    assert list(tuner.table().speedups) == [DECODE] and verdict_after(tuner).always
    tuner(LARGE)
    assert_true_timings(tuner, tuner.table(), tuner.choices(False))
    assert [takes(verdict_after(tuner), LINEAR, x) for x in (16, 200, 2048)] == [True, True, False]
    assert "far from them it takes over" in tuner.report()


def test_a_checkouts_estimated_table_gains_timings_and_stays_estimated(tuner, b200, no_gains):
    tuner.folders.save_table(old := cards.FOLDERS.table(tuner.sim.gpu))
    tuner.simulate(pytorch_us=PYTORCH_US.get)
    tuner(DECODE, out=None)
    table = tuner.folders.table(old.gpu)
    assert list(table.speedups) == [DECODE] and table.source == "estimated"
    assert (table.kernels, table.pins) == (old.kernels, old.pins)
    assert_true_timings(tuner, table, tuner.choices(False))


@pytest.mark.parametrize("op", ["gemm", "rows"])
def test_a_models_measurements_are_recorded_with_its_final_choices(tuner, b200, op):
    tuner.simulate(pytorch_us=lambda name: 1e5 if parse_problem(name)[0] < 200 else 0.5)
    tuner(ops=[op], max_problems=60)
    table, choice = tuner.table(), tuner.choices()
    measurements = tuner.folders.timings(tuner.sim.gpu).read()
    timed = {
        x.problem for x in measurements if parse_timed(x.problem) and choice(x.problem) in x.times()
    }
    assert table.kernels and len(timed) > 15 and set(table.speedups) == timed
    assert_true_timings(tuner, table, choice)
    found = verdict_after(tuner)
    forward = [
        parse_problem(x) for x in timed if x.startswith(("gemm_bf16_nt", "rows_rmsnorm_bf16_al"))
    ]
    assert forward
    for x in forward:
        work = (
            ModelLayer("linear", "bf16", x.n, x.k)
            if op == "gemm"
            else ModelLayer("rmsnorm", "bf16", x.n)
        )
        assert takes(found, work, x[0]) == (x[0] < 200)


@pytest.mark.parametrize(("name", "stays_ours"), [(packs.h100().name, True), ("H800", False)])
def test_a_new_model_takes_no_layer_from_a_card_whose_own_table_won_them_all(
    tuner, name, stays_ours
):
    tuner.simulate(gpu=replace(packs.h100(), name=name))  # PyTorch wins every measurement
    tuner(ops=["rows"], max_problems=48, from_nothing=True)
    assert tuner.table().kernels and verdict_after(tuner).always == stays_ours


def test_an_earlier_timing_goes_only_if_its_choice_was_replaced(tuner, b200):
    norms = [NORM.replace("512x4096", f"{m}x{n}") for m in (3, 300, 30000) for n in (1000, 9000)]
    old = Table(tuner.sim.gpu, {}, speedups=dict.fromkeys([DECODE, *norms], Timing(2, 2)))
    write_pack(tuner.out / old.gpu.arch, old.gpu.arch, [], [old])
    tuner(ops=["rows"], max_problems=60)
    before, after = tuner.choices(False), tuner.choices()
    kept = {x for x in old.speedups if x in tuner.table().speedups}
    assert kept == {x for x in old.speedups if before(x) == after(x)}
    assert DECODE in kept and kept != set(old.speedups)


def test_a_whole_table_takes_the_measurements_of_its_own_choices():
    table = packs.h100_table()
    pinned = replace(table, pins={"gemm_bf16_nt_0x4096x4096": [(16, 16, str(packs.PINGPONG))]})
    usual = Chooser(packs.h100_dispatcher())(DECODE)
    measurements = [
        Measurement(DECODE, 12.0, {f"{usual}@a": 10.0, f"{packs.PINGPONG}@a": 24.0}),
        Measurement(DECODE, 28.0, {f"{usual}@a": 20.0}),
        Measurement(DECODE, None, {f"{usual}@a": "crashed"}),
        Measurement(LARGE, 1.0, {"split_64x8x64_c1x1_s8_swap@a": 1.0}),
        Measurement("gemm_bf16_tt_64x64x64", 1.0, {f"{usual}@a": 1.0}),
    ]
    assert speedups.speedups_of(table, measurements) == {DECODE: (1.3, 15.0)}
    assert speedups.speedups_of(pinned, measurements) == {DECODE: (0.5, 24.0)}


def test_a_large_sample_is_thinned_to_one_that_still_reaches_all_of_it():
    sizes = [8 * round(2 ** (i / 2)) for i in range(6, 20)]
    names = [f"gemm_bf16_nt_{m}x{n}x{k}" for m in sizes for n in sizes for k in sizes]
    kept = speedups.thinned(dict.fromkeys([*names, NORM], Timing(1, 1)), names[5:8])
    assert len(kept) == 256 + 1 and {NORM, *names[5:8]} <= set(kept)
    index = Speedups(kept)
    assert all(index.estimate(parse_problem(x)) for x in names)


def test_the_report_says_if_nothing_that_patch_follows_was_timed(tuner):
    tuner("scaled_bf16_nt_16x1024x1024")
    assert "patch: the table has no timings beside PyTorch, so it takes" in tuner.report()
