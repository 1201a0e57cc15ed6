"""`tune` with no shapes, on a simulated GPU."""

import statistics
from dataclasses import replace

import pytest
from support import packs, workers
from support.simulated import Simulated

from quack_aot.generator.spaces.ops import OPS, gemm
from quack_aot.generator.toolchain.bake import check_coverage
from quack_aot.generator.tuning.stages.fit import extend
from quack_aot.generator.tuning.stages.network import MIN_MEASUREMENTS
from quack_aot.generator.tuning.stages.space import space_of
from quack_aot.generator.tuning.tune import for_model, models, plan_sample
from quack_aot.packs.pack import write_pack

H800 = replace(packs.h100(), name="NVIDIA H800")


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(models, "UNTIMED_PROBLEMS", 200)
    monkeypatch.setattr(for_model, "CHECKED_PROBLEMS", 48)


def gain(tuner, op, cost=Simulated.true_us):
    old, new = tuner.choices(False), tuner.choices()
    unseen = op.problems(60, seed=7)
    return statistics.geometric_mean(
        cost(tuner.sim, x, old(x)) / cost(tuner.sim, x, new(x)) for x in unseen
    )


def test_a_new_card_gets_a_faster_model_whose_every_kernel_is_checked(tuner):
    twin = gemm.required("gemm_fp16_nt")[0]
    tuner.simulate(gpu=H800, faults=((twin, "edge"),))
    requests = tuner(ops=["gemm"], max_problems=100)

    measured = [problem for kind, problem, _ in requests if kind == "time"]
    assert len(set(measured)) == len(measured) == 100
    timed = {x for x in gemm.VARIANTS if "bf16" in x}
    assert {gemm.variant(x) for x in measured[: len(timed)]} == timed
    table, new = tuner.table(), tuner.choices()
    assert {gemm.variant(x) for x in table.kernels} == set(
        gemm.VARIANTS
    ) and twin not in table.kernels
    assert table.named_kernels() <= {problem for kind, problem, _ in requests if kind == "check"}
    assert gain(tuner, gemm) > 1.05
    for problem, row in tuner.rows().items():
        before_us, after_us = (tuner.sim.true_us(problem, x) for x in (row["before"], new(problem)))
        assert after_us < 1.02 * before_us and problem not in measured


def test_a_model_that_loses_its_second_measurement_is_not_written(tuner):
    def work(request, report):
        result = tuner.sim(request, report)
        if request.kind == "second":
            old, new = result.results.values()
            new[:] = [x._replace(us=1.03 * x.us) for x in old]
        return result

    tuner(ops=["rows"], max_problems=24, work=work)
    assert any(kind == "second" for kind, *_ in tuner.sim.requests())
    assert "the old model stays" in tuner.report() and not tuner.table().kernels


def test_from_nothing_only_the_candidates_are_measured_and_twins_that_are_missing_fall_through(
    tuner,
):
    space = [x for x, pruned in space_of(gemm, "sm_90a").items() if not pruned]
    offered = [x for x in space if x not in packs.shipped().kernels][::60]
    write_pack(
        tuner.folder / "pack",
        "sm_90a",
        [workers.fake_kernel(gemm.spec(x, "sm_90a")) for x in offered],
    )
    requests = tuner(
        ops=["gemm"], max_problems=80, from_nothing=True, candidates=tuner.folder / "pack"
    )

    measured = {
        gemm.kernel_of(x, y)
        for kind, x, candidates in requests
        if kind == "time"
        for y in candidates
    }
    assert measured <= {*offered, *(x for variant in gemm.VARIANTS for x in gemm.required(variant))}
    table = tuner.table()
    assert set(table.kernels) & set(offered) and not table.networks
    assert not any(x.startswith("gemm_fp16_nt") for x in table.kernels)
    assert "left to the next pack" in tuner.report()


def offer(tuner, lone=()):
    """A pack of candidates: the shipped kernels, and made-up `lone` ones with no fp16 twins."""
    shipped = packs.shipped()
    baked = [(x, shipped.fatbin(name)) for name, x in shipped.kernels.items()]
    made_up = [workers.fake_kernel(gemm.spec(x, "sm_90a")) for x in lone]
    write_pack(tuner.folder / "pack", "sm_90a", baked + made_up)
    return tuner.folder / "pack"


def test_from_nothing_every_variant_gets_a_model_even_if_a_few_twins_are_missing(tuner):
    space = [x for x, pruned in space_of(gemm, "sm_90a").items() if not pruned]
    lone = [x for x in space if x.startswith("gemm_bf16_nt") and x not in packs.shipped().kernels]
    tuner.simulate(spread=0.05)
    tuner(max_problems=72, from_nothing=True, candidates=offer(tuner, lone := lone[::100]))
    kernels = tuner.table().kernels
    assert set(kernels) & set(lone) and "left to the next pack" not in tuner.report()
    assert set(map(gemm.variant, kernels)) == {x for op in OPS.values() for x in op.VARIANTS}


def test_from_nothing_no_time_is_kept_for_checks_that_have_passed(tuner, monkeypatch):
    kept_s = []
    monkeypatch.setattr(
        for_model, "search", lambda session, _, until: kept_s.append(session.budget.end - until)
    )
    tuner(ops=["rows"], from_nothing=True, candidates=offer(tuner), seconds=300)
    assert kept_s == [pytest.approx(for_model.FINISH_FROM_NOTHING_S)]


def test_a_short_budget_gives_the_grouped_gemms_enough_for_a_network():
    weights = {name: plan_sample.weight_of(op) for name, op in OPS.items()}
    counts = {name: 4500 * x / sum(weights.values()) for name, x in weights.items()}
    assert counts["gemm"] > 1500 and counts["fp8"] < 150
    assert min(counts["grouped"], counts["scaled"], counts["rows"]) > MIN_MEASUREMENTS


def test_with_a_compiler_a_checkouts_table_is_whole_and_keeps_the_other_op(tuner, monkeypatch):
    tuner.simulate(gpu=H800, spread=0.3)
    monkeypatch.setattr(plan_sample, "COMPILING_ROUNDS", 2)
    monkeypatch.setattr(plan_sample, "WISH_PROBLEMS", 4)
    tuner(ops=["rows"], max_problems=144, compiler=True, out=None)
    table = tuner.folders.table(H800)
    check_coverage(table)
    assert table.estimated == ["gemm", "grouped", "scaled", "gather", "fp8", "w4"]
    assert table.networks == packs.h100_table().networks
    assert set(table.kernels) - set(packs.shipped().kernels)
    assert all(x in table.verified for x in table.kernels if x.startswith("rows"))


def test_a_model_for_energy_saves_energy(tuner):
    tuner.simulate(spread=0.02)
    tuner(ops=["gemm"], max_problems=100, objective="energy")
    assert tuner.table().objective == "energy" and gain(tuner, gemm, Simulated.true_uj) > 1.03


@pytest.mark.parametrize("name", OPS)
def test_a_tables_model_extends_to_kernels_that_it_lacks(name):
    op, gpu = OPS[name], packs.h100()
    kernels = [x for x, pruned in space_of(op, gpu.arch).items() if not pruned]
    # With fewer than it has features, a fit is luck. So a small space is taken whole.
    kernels = kernels[:: max(1, len(kernels) // 300)]
    truth = extend(op, gpu, kernels, {}, []).coefficients * 1.5
    known = {
        x: dict(zip(op.COEFFICIENTS, y, strict=True))
        for x, y in zip(kernels[::2], truth[::2], strict=True)
    }
    ratios = extend(op, gpu, kernels, known, []).coefficients / truth
    assert ratios[::2] == pytest.approx(1) and abs(ratios[1::2] - 1).mean() < 0.01
