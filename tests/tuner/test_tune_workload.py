"""`tune --shapes` on a workload whose calls were counted, on a simulated GPU."""

import re
from collections import Counter
from dataclasses import dataclass, replace

import pytest
from support import packs
from support.simulated import Simulated

from quack_aot.generator.spaces.ops.problems import pin_place
from quack_aot.generator.tuning.runner.worker_pool import WorkerPool
from quack_aot.generator.tuning.tune import plan_shapes, report
from quack_aot.generator.tuning.tune.goal import with_pins
from quack_aot.packs.table import PinRange, Table
from quack_aot.workloads.workload import Workload

GEMM, ROWS = "gemm_bf16_nt_{}x2048x1024", "rows_softmax_bf16_aligned_{}x32768_r2_w2_s0"
VARYING = {m: 100 if m == 640 else 1 for m in range(545, 761, 5)}


@pytest.fixture(autouse=True)
def on_a_card_with_much_to_gain(tuner):
    tuner.simulate(gpu=replace(packs.h100(), name="NVIDIA H800"))


def tune(tuner, calls, elapsed_s=0, **options):
    return tuner(*calls, workload=Workload(calls, True, elapsed_s), **options)


def true_us(tuner, shape, choices):
    return tuner.sim.true_us(shape, choices(shape))


@pytest.mark.parametrize(("count", "first"), [(1, [2048, 640]), (100_000, [128, 128])])
def test_the_first_measurements_go_to_the_shape_that_takes_the_time(
    tuner, monkeypatch, count, first
):
    monkeypatch.setattr(WorkerPool, "measurements_in", lambda pool, seconds: 0)
    for name in "SETTLED", "MARGIN":  # so that no search ends with its first measurement
        monkeypatch.setattr(plan_shapes, name, 10)
    shapes = [GEMM.format(m) for m in (128, 640, 2048)]
    requests = tune(tuner, dict.fromkeys(shapes, 1) | {shapes[0]: count})
    timed = [problem for kind, problem, _ in requests if kind == "time"]
    assert timed[:2] == list(map(GEMM.format, first)) and set(timed) == set(shapes)


@pytest.mark.parametrize("name", [GEMM, ROWS])
def test_one_search_serves_the_sizes_beside_it_and_the_report_predicts_the_gain(tuner, name):
    calls = {name.format(m): count for m, count in VARYING.items()}
    requests = tune(tuner, calls, elapsed_s=0.01)

    assert {problem for kind, problem, _ in requests if kind == "time"} == {name.format(640)}
    own, (low, high, winner) = tuner.table().pins[name.format(0)]
    assert own == (640, 640, winner) and min(VARYING) <= low < high <= max(VARYING)
    seconds = {pin_place(problem)[1] for kind, problem, _ in requests if kind == "second"}
    assert {low, high} <= seconds and len(seconds) < len(calls) / 2
    old, new = tuner.choices(False), tuner.choices()
    for shape in map(name.format, range(500, 800)):
        assert true_us(tuner, shape, new) <= true_us(tuner, shape, old)
    rows = tuner.rows()
    assert {x: row["after"] for x, row in rows.items()} == {x: new(x) for x in calls}
    assert Counter(x["outcome"] for x in rows.values())["in range"] > 5
    assert sum(float(x["share"]) for x in rows.values()) == pytest.approx(1, abs=1e-3)

    before, after = (sum(n * true_us(tuner, x, y) for x, n in calls.items()) for y in (old, new))
    words = re.search(r"less, or (.*)% of their time and (.*)% of the whole", tuner.report())
    assert float(words[1]) == pytest.approx(100 * (1 - after / before), rel=0.15)
    assert float(words[2]) == pytest.approx(100 * (before - after) / 10_000, rel=0.15)

    table = tuner.table()
    assert not [x for x in tune(tuner, calls) if x[0] != "second"]
    assert set(table.pins[name.format(0)]) <= set(tuner.table().pins[name.format(0)])


@dataclass(frozen=True)
class WithCliff(Simulated):
    """One candidate is slow outside these sizes, which no cost model foresees."""

    candidate: str = ""
    sizes: range = range(0)

    def true_us(self, problem, candidate):
        is_slow = candidate == self.candidate and pin_place(problem)[1] not in self.sizes
        return super().true_us(problem, candidate) * (3 if is_slow else 1)


def test_a_pin_stops_short_of_the_sizes_on_which_it_loses(tuner):
    calls = {GEMM.format(m): count for m, count in VARYING.items()}
    tune(tuner, calls)
    _, whole = tuner.table().pins[GEMM.format(0)]
    assert whole.low < 580
    tuner.sim = WithCliff(
        tuner.sim.gpu, tuner.sim.log, candidate=whole.candidate, sizes=range(580, 641)
    )
    tuner.out = tuner.folder / "second"
    tune(tuner, calls, cold=True)
    _, (low, high, winner) = tuner.table().pins[GEMM.format(0)]
    assert 580 <= low < high == 640 and winner == whole.candidate
    assert tuner.rows()[GEMM.format(645)]["outcome"] == "left"


def test_sizes_that_are_far_apart_or_were_not_counted_each_get_a_search(tuner):
    shapes = [GEMM.format(m) for m in (64, 600, 640)]
    requests = tuner(*shapes)
    assert {problem for kind, problem, _ in requests if kind == "time"} == set(shapes)
    for low, high, _ in tuner.table().pins[GEMM.format(0)]:
        assert low == high or (600 <= low < high <= 640 and (low, high) != (600, 640))
    assert "the workload's gain is unknown" in tuner.report()


def test_a_new_range_goes_before_older_ones_and_after_single_sizes():
    old = [PinRange(90, 90, "own"), PinRange(65, 96, "old"), PinRange(65, 128, "older")]
    table, new = Table(packs.h100(), {}, {GEMM.format(0): old}), PinRange(80, 200, "new")
    pins = with_pins(table, {}, [(GEMM.format(0), new)]).pins
    assert pins == {GEMM.format(0): [old[0], new, *old[1:]]}


def test_the_printed_report_says_how_many_notes_it_leaves_out(tuner, monkeypatch, capsys):
    monkeypatch.setattr(report, "MAX_PRINTED", 1)
    tune(tuner, {x.format(m): count for x in (GEMM, ROWS) for m, count in VARYING.items()})
    printed = capsys.readouterr().out
    assert "is pinned for" not in printed and tuner.report().count("is pinned for") == 2
    assert "... and 2 more lines in the report" in printed
