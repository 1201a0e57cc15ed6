"""`measure --hunt`, on a simulated GPU."""

import itertools
from types import SimpleNamespace

import pytest
from support import packs

from quack_aot.core.problem import LAYOUTS, GemmProblem
from quack_aot.generator.spaces.ops.gemm_shapes import anywhere
from quack_aot.generator.spaces.ops.problems import Chooser
from quack_aot.generator.tuning.stages import hunt, measure
from quack_aot.generator.tuning.tune import run


def is_weak_spot(name):
    return (x := GemmProblem.parse(name)).layout == "tt" and x.k <= 128


def test_the_whole_space_has_narrow_problems_of_each_layout_and_large_batches():
    names = anywhere(2000, 1)
    assert names[:50] == anywhere(50, 1) != anywhere(50, 2)
    problems = list(map(GemmProblem.parse, names))
    for layout, size in itertools.product(LAYOUTS, "mnk"):
        sizes = [getattr(x, size) for x in problems if x.layout == layout]
        assert min(sizes) == 8 and max(sizes) > 30_000 and not any(x % 8 for x in sizes)
    assert max(x.batch for x in problems) > 4000
    assert sum(x.k % 16 != 0 for x in problems) > len(problems) / 3


def test_it_closes_in_on_a_loss_to_cublas(tuner, monkeypatch, capsys):
    def cublas_us(name):
        return tuner.sim.true_us(name, choice(name)) * (0.4 if is_weak_spot(name) else 2)

    choice = Chooser(packs.h100_dispatcher())
    clock = SimpleNamespace(monotonic=lambda: len(tuner.sim.requests()))
    for module in (hunt, measure):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(measure, "LocalWorker", run.LocalWorker)
    monkeypatch.setattr(hunt, "WIDE_FIELD", hunt.Field(1, 1, 0))
    monkeypatch.setattr(hunt, "DRAWN", 300)
    monkeypatch.setattr(hunt, "MEASURED", 25)
    tuner.simulate(pytorch_us=cublas_us)
    assert not measure.hunt(tuner.folders, tuner.sim.gpu, packs.shipped(), 150, work=tuner.sim)

    timed = tuner.folders.timings(tuner.sim.gpu).read()
    assert len({x.problem for x in timed}) == 150 and all(
        choice(x.problem) in x.times() for x in timed
    )
    found = [is_weak_spot(x.problem) for x in timed]
    by_chance = sum(map(is_weak_spot, anywhere(1000, 0))) / 1000
    assert sum(found[50:]) / 100 > 3 * by_chance
    assert f"of 150 problems, {sum(found)} run under 0.95" in capsys.readouterr().err


def test_a_measurement_has_the_models_first_choices_and_many_other_kernels(tuner):
    store = SimpleNamespace(sound=lambda problem, candidates: dict.fromkeys(candidates))
    hunter = hunt.Hunt(store, packs.shipped(), packs.h100(), 0, "short")
    problem = GemmProblem.dense(2400, 24, 8, 300, layout="tn")
    candidates = list(hunter.request(problem).candidates)
    assert candidates[0] == str(hunter.dispatcher.choose(problem).config)
    assert len(candidates) == 20 and len({x.partition("+")[0] for x in candidates}) > 15


def test_under_sustained_load_it_times_a_few_kernels_on_the_gemms_of_training():
    store = SimpleNamespace(sound=lambda problem, candidates: dict.fromkeys(candidates))
    hunter = hunt.Hunt(store, packs.shipped(), packs.h100(), 0, "sustained")
    problems = list(hunter.next_round())
    assert {x.layout for x in problems} == {"nt", "nn", "tn"}
    assert all(x.m * x.n * x.k >= 6e10 and x.batch == 1 for x in problems)
    request = hunter.request(problems[0])
    assert request.effort == "sustained"
    assert len({x.partition("+")[0] for x in request.candidates}) >= 5 > len(request.candidates) - 2


@pytest.mark.parametrize("options", ["--hunt", "--hunt --seconds 5 --cold", "--seed 1"])
def test_options_that_do_not_go_together(command, options):
    assert "--hunt needs --seconds" in command(f"measure {options}")
