"""Prune, fit and select, on a made-up GPU whose times are known."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from support import packs
from support.timed_gpu import GPU, measurements_of, price, save

from quack_aot.core.errors import QuackError
from quack_aot.core.problem import GemmProblem
from quack_aot.generator.spaces.ops import gemm
from quack_aot.generator.spaces.ops.gemm_shapes import anywhere
from quack_aot.generator.toolchain.bake import check_coverage
from quack_aot.generator.tuning.runner.timings import Measurement
from quack_aot.generator.tuning.stages.fit import fit
from quack_aot.generator.tuning.stages.kernel_set import find_pins
from quack_aot.generator.tuning.stages.prune import cover, prune
from quack_aot.generator.tuning.stages.select import select

pytestmark = pytest.mark.usefixtures("only_gemms")


def test_top_k_is_a_count_or_a_share(folders, kernels):
    def kept(top_k):
        prune(folders, GPU, 30, top_k)
        candidates = folders.load("prune")["candidates"]
        return min(len(x) for problem, x in candidates.items() if "gemm_bf16_nt_" in problem)

    total = sum(len(gemm.candidates(name)) for name in kernels if "gemm_bf16_nt_" in name)
    assert kept(7) == 7
    assert kept(0.05) == -(-total // 20)
    with pytest.raises(ValueError, match="top_k"):
        kept(0)


def test_a_pattern_keeps_only_its_problems(folders, kernels):
    prune(folders, GPU, 100, 5, only="gemm_*gated_*")
    kept = {GemmProblem.parse(x).epilogue for x in folders.load("prune")["candidates"]}
    assert kept == {"gated", "dgated", "norm_gated"}
    with pytest.raises(ValueError, match="none of the 100 problems drawn matches 'softmax"):
        prune(folders, GPU, 100, 5, only="softmax*")


def test_problems_can_be_drawn_from_the_whole_space(folders, kernels):
    prune(folders, GPU, 40, 5, seed=3, anywhere=True)
    kept = folders.load("prune")["candidates"]
    assert list(kept) == anywhere(40, 3) and all(kept.values())


def test_a_cap_on_kernels_still_serves_a_rare_kind_of_problem():
    common, rare = [1.0, 1.01, 1.02, 1.03, 9.0], [9.0, 9.0, 9.0, 9.0, 1.0]
    assert set(cover(np.array([common] * 50 + [rare]), list("abcde"), 4)) == set("abce")


def test_the_fit_predicts_problems_that_it_did_not_see(folders, kernels, truth):
    def error(fitted):
        ratios = [price(fitted, x.problem, x.times()) / list(x.times().values()) for x in unseen]
        return np.abs(np.log(np.concatenate(ratios))).mean()

    unseen = measurements_of(folders, truth, 50, seed=1)
    assert error(fit(gemm, GPU, kernels, [])) > 0.1
    assert error(fit(gemm, GPU, kernels, measurements_of(folders, truth, 300))) < 0.025


@pytest.mark.parametrize("long", [False, True])
def test_a_long_measurement_outweighs_some_short_ones(folders, kernels, truth, long):
    (measurement,) = measurements_of(folders, truth, 1)
    first, second = list(measurement.us)[:2]
    short = measurement._replace(us={first: 20.0, second: 21.0})
    other = measurement._replace(us={first: 21.0, second: 20.0}, long=long)
    times = price(
        fit(gemm, GPU, kernels, [*5 * [short], other]), measurement.problem, short.times()
    )
    assert times.argmin() == long


@pytest.mark.parametrize("others", [100, 300])
def test_select_passes_over_a_kernel_that_has_hardly_measured(folders, kernels, others):
    required = gemm.required(gemm.variant("gemm_bf16_nt_8x8x8"), GPU.arch)
    usual = [x for x in kernels if x.startswith("gemm_bf16_nt_split") and x not in required]
    slow, fast = (f"{x[13:]}@abc" for x in usual[:2])
    measurement = Measurement("gemm_bf16_nt_64x512x512", 1.0, {slow: 100.0})
    save(folders, [measurement._replace(us={slow: 100.0, fast: 1.0}), *others * [measurement]])
    assert (usual[1] in select(folders, GPU, op_names=["gemm"]).kernels) == (others < 200)


def test_select_keeps_within_its_budget_and_leaves_out_a_wrong_kernel(folders, truth):
    measurements = measurements_of(folders, truth, 200)
    save(folders, measurements)
    table = select(folders, GPU, max_kernels=60)
    check_coverage(table)
    counts = Counter(map(gemm.variant, table.kernels))
    required = {x: len(gemm.required(x)) for x in gemm.VARIANTS}
    assert all(counts[x] <= max(60 * share, required[x]) for x, share in gemm.VARIANTS.items())
    assert counts.total() > sum(required.values())
    assert table.to_json() == folders.table(GPU).to_json()

    name = next(x for x in table.kernels if "bf16_nt_split" in x)
    twin = name.replace("bf16", "fp16")
    assert table.kernels[twin] == table.kernels[name]
    assert name in table.verified and twin not in table.verified

    save(folders, [Measurement("gemm_bf16_nt_8x8x8", 1.0, {f"{name[13:]}@abc": "wrong"})])
    table = select(folders, GPU, max_kernels=60)
    assert not {name, twin} & set(table.kernels)


def test_a_clear_win_that_the_model_misses_is_pinned(folders, truth):
    measurements = measurements_of(folders, truth, 200)
    problem, surprise = "gemm_bf16_nt_3x1024x1000", str(packs.PINGPONG)
    candidates = [
        x for name in truth.rows if "gemm_bf16_nt_" in name for x in gemm.candidates(name)
    ]
    times = dict(zip(candidates, price(truth, problem, candidates).tolist(), strict=True))
    times[surprise] = min(times.values()) / 2
    save(
        folders,
        [*measurements, Measurement(problem, 1.0, {f"{x}@abc": us for x, us in times.items()})],
    )

    pins = select(folders, GPU).pins
    assert pins["gemm_bf16_nt_0x1024x1000"] == pins["gemm_fp16_nt_0x1024x1000"]
    assert pins["gemm_bf16_nt_0x1024x1000"] == [(1, 3, surprise)]


@pytest.mark.parametrize(("k", "is_pinned"), [(1024, True), (2048, False)])
def test_a_heavy_problem_is_never_pinned_to_a_kernel_with_no_multicast(truth, k, is_pinned):
    problem = f"gemm_bf16_nt_8192x8192x{k}"
    lone = next(x for x in truth.rows if "gemm_bf16_nt_split" in x and "c1x1" in x)
    candidates = [(x, gemm.candidates(x)[0]) for x in (gemm.required("gemm_bf16_nt")[0], lone)]
    measurement = Measurement(
        problem, 1.0, {f"{candidates[0][1]}@abc": 200.0, f"{candidates[1][1]}@abc": 100.0}
    )
    assert bool(find_pins(truth, candidates, [measurement])) == is_pinned


def test_a_shared_table_adds_no_kernel_to_the_wheel(folders, truth):
    save(folders, measurements_of(folders, truth, 100))
    with pytest.raises(QuackError, match="no other table"):
        select(folders, GPU, shared=True)
    other = replace(select(folders, GPU, max_kernels=60), gpu=replace(GPU, name="NVIDIA H800"))
    folders.save_gpu(other.gpu)
    folders.save_table(other)
    assert set(select(folders, GPU, shared=True).kernels) <= set(other.kernels)


def test_select_needs_timings(folders):
    with pytest.raises(QuackError, match="has no timings: run `quack-aot measure`"):
        select(folders, GPU)


def test_select_records_pytorchs_time_over_that_of_its_choice(folders, truth):
    measurements = [x._replace(baseline_us=50.0) for x in measurements_of(folders, truth, 100)]
    save(folders, measurements)
    assert not select(folders, GPU, speedups=False).speedups
    speedups = select(folders, GPU).speedups
    assert len(speedups) > 20 and folders.table(GPU).speedups == speedups
    for measurement in (x for x in measurements if x.problem in speedups):
        speedup, us = speedups[measurement.problem]
        assert us in [float(f"{x:.3g}") for x in measurement.times().values()]
        assert speedup == pytest.approx(50 / us, rel=0.011)
