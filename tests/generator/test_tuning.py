"""Prune, fit and select, on a made-up GPU whose times are known."""

from dataclasses import replace

import numpy as np
import pytest
from support import packs

from quack_aot.core.errors import QuackError
from quack_aot.generator.ops import gemm
from quack_aot.generator.stages.bake import check_coverage
from quack_aot.generator.stages.fit import fit
from quack_aot.generator.stages.prune import cover, prune
from quack_aot.generator.stages.select import find_pins, select
from quack_aot.generator.stages.timings import Race, append_race

GPU = packs.h100()
pytestmark = pytest.mark.usefixtures("only_gemms")


@pytest.fixture
def kernels(folders, space):
    """A small space of GEMMs: every 25th kernel, and the required ones."""
    required = {name for group in gemm.GROUPS for name in gemm.required(group)}
    legal = [name for name, reason in space.items() if not reason and name.startswith("gemm")]
    names = [name for i, name in enumerate(legal) if i % 25 == 0 or name in required]
    folders.save("space", dict.fromkeys(names))
    return names


@pytest.fixture
def truth(kernels):
    """Coefficients that are far from the priors."""
    fitted, rng = fit(gemm, GPU, kernels, []), np.random.default_rng(0)
    rows, columns = fitted.coefficients.shape
    error = rng.lognormal(0, 0.4, columns) * rng.lognormal(0, 0.15, (rows, columns))
    return fitted._replace(coefficients=fitted.coefficients * error)


def price(fitted, problem, options):
    return fitted.price([problem], [(gemm.kernel_of(problem, x), x) for x in options])[0]


def races_of(folders, truth, problems, seed=0):
    prune(folders, GPU, problems, top_k=20, seed=seed)
    races = []
    for problem, options in folders.load("prune")["candidates"].items():
        times = zip(options, price(truth, problem, options).tolist(), strict=True)
        races.append(Race(problem, 1.0, {f"{option}@abc": us for option, us in times}))
    return races


def save(folders, races):
    for race in races:
        append_race(folders.timings(GPU), race)


def test_top_k_is_a_count_or_a_share(folders, kernels):
    def kept(top_k):
        prune(folders, GPU, 30, top_k)
        candidates = folders.load("prune")["candidates"]
        return min(len(x) for problem, x in candidates.items() if "gemm_bf16_nt_" in problem)

    options = sum(len(gemm.options(name)) for name in kernels if "gemm_bf16_nt_" in name)
    assert kept(7) == 7
    assert kept(0.05) == -(-options // 20)
    with pytest.raises(ValueError, match="top_k"):
        kept(0)


def test_a_pattern_keeps_only_its_problems(folders, kernels):
    prune(folders, GPU, 100, 5, only="gemm_*gated_*")
    assert {x.split("_")[1] for x in folders.load("prune")["candidates"]} == {"gated", "dgated"}
    with pytest.raises(ValueError, match="none of the 100 problems drawn matches 'softmax"):
        prune(folders, GPU, 100, 5, only="softmax*")


def test_a_cap_on_kernels_still_serves_a_rare_kind_of_problem():
    common, rare = [1.0, 1.01, 1.02, 1.03, 9.0], [9.0, 9.0, 9.0, 9.0, 1.0]
    assert set(cover(np.array([common] * 50 + [rare]), list("abcde"), 4)) == set("abce")


def test_the_fit_predicts_problems_that_it_did_not_see(folders, kernels, truth):
    def error(fitted):
        ratios = [price(fitted, x.problem, x.times()) / list(x.times().values()) for x in unseen]
        return np.abs(np.log(np.concatenate(ratios))).mean()

    unseen = races_of(folders, truth, 50, seed=1)
    assert error(fit(gemm, GPU, kernels, [])) > 0.1
    assert error(fit(gemm, GPU, kernels, races_of(folders, truth, 300))) < 0.025


@pytest.mark.parametrize("long", [False, True])
def test_a_long_race_outweighs_some_short_ones(folders, kernels, truth, long):
    (race,) = races_of(folders, truth, 1)
    first, second = list(race.us)[:2]
    short = race._replace(us={first: 20.0, second: 21.0})
    other = race._replace(us={first: 21.0, second: 20.0}, long=long)
    times = price(fit(gemm, GPU, kernels, [*5 * [short], other]), race.problem, short.times())
    assert times.argmin() == long


@pytest.mark.parametrize("others", [100, 300])
def test_select_passes_over_a_kernel_that_has_hardly_raced(folders, kernels, others):
    required = gemm.required(gemm.group("gemm_bf16_nt_8x8x8"), GPU.arch)
    usual = [x for x in kernels if x.startswith("gemm_bf16_nt_split") and x not in required]
    slow, fast = (f"{x[13:]}@abc" for x in usual[:2])
    race = Race("gemm_bf16_nt_64x512x512", 1.0, {slow: 100.0})
    save(folders, [race._replace(us={slow: 100.0, fast: 1.0}), *others * [race]])
    assert (usual[1] in select(folders, GPU, op_names=["gemm"]).kernels) == (others < 200)


def test_select_keeps_within_its_budget_and_leaves_out_a_wrong_kernel(folders, truth):
    races = races_of(folders, truth, 200)
    save(folders, races)
    table = select(folders, GPU, max_kernels=60)
    check_coverage(table)
    assert 16 < len(table.kernels) <= 60
    assert table.to_json() == folders.table(GPU).to_json()

    name = next(x for x in table.kernels if "bf16_nt_split" in x)
    twin = name.replace("bf16", "fp16")
    assert table.kernels[twin] == table.kernels[name]
    assert name in table.verified and twin not in table.verified

    save(folders, [Race("gemm_bf16_nt_8x8x8", 1.0, {f"{name[13:]}@abc": "wrong"})])
    table = select(folders, GPU, max_kernels=60)
    assert not {name, twin} & set(table.kernels)
    assert {name, twin} <= set(table.retired)


def test_a_clear_win_that_the_model_misses_is_pinned(folders, truth):
    races = races_of(folders, truth, 200)
    problem, surprise = "gemm_bf16_nt_3x1024x1000", str(packs.PINGPONG)
    options = [x for name in truth.rows if "gemm_bf16_nt_" in name for x in gemm.options(name)]
    times = dict(zip(options, price(truth, problem, options).tolist(), strict=True))
    times[surprise] = min(times.values()) / 2
    save(folders, [*races, Race(problem, 1.0, {f"{x}@abc": us for x, us in times.items()})])

    pins = select(folders, GPU).pins
    assert pins["gemm_bf16_nt_0x1024x1000"] == pins["gemm_fp16_nt_0x1024x1000"]
    assert pins["gemm_bf16_nt_0x1024x1000"] == [(1, 3, surprise)]


@pytest.mark.parametrize(("k", "is_pinned"), [(1024, True), (2048, False)])
def test_a_heavy_problem_is_never_pinned_to_a_kernel_with_no_multicast(truth, k, is_pinned):
    problem = f"gemm_bf16_nt_8192x8192x{k}"
    lone = next(x for x in truth.rows if "gemm_bf16_nt_split" in x and "c1x1" in x)
    menu = [(x, gemm.options(x)[0]) for x in (gemm.required("gemm_bf16_nt")[0], lone)]
    race = Race(problem, 1.0, {f"{menu[0][1]}@abc": 200.0, f"{menu[1][1]}@abc": 100.0})
    assert bool(find_pins(truth, menu, [race])) == is_pinned


def test_a_shared_table_adds_no_kernel_to_the_wheel(folders, truth):
    save(folders, races_of(folders, truth, 100))
    with pytest.raises(QuackError, match="no other table"):
        select(folders, GPU, shared=True)
    other = replace(select(folders, GPU, max_kernels=60), gpu=replace(GPU, name="NVIDIA H800"))
    folders.save_gpu(other.gpu)
    folders.save_table(other)
    assert set(select(folders, GPU, shared=True).kernels) <= set(other.kernels)


def test_select_needs_timings(folders):
    with pytest.raises(QuackError, match="has no timings: run `quack-aot measure`"):
        select(folders, GPU)
