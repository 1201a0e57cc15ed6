"""`tune --shapes`, on a simulated GPU."""

import errno
import os
import signal
from collections import Counter
from dataclasses import replace

import pytest
from support import packs

from quack_aot.core import files
from quack_aot.core.errors import QuackError
from quack_aot.generator.spaces.ops import gemm, op_of
from quack_aot.generator.spaces.ops.problems import timed_as
from quack_aot.generator.toolchain import cache
from quack_aot.generator.toolchain.pool import Failure
from quack_aot.generator.tuning.runner.workers import LocalWorker
from quack_aot.generator.tuning.stages.check import check
from quack_aot.generator.tuning.stages.space import space_of
from quack_aot.generator.tuning.tune import report, run
from quack_aot.packs.table import Provenance
from quack_aot.workloads.experts import ExpertsShape

DECODE, MID = "gemm_bf16_nt_16x4096x4096", "gemm_bf16_nt_640x2048x1024"
OTHERS = (
    "gemm_fp16_nn_100x333x77_general",
    "gemm_bf16_tn_64x64x64_l8",
    "gemm_gated_bf16_nt_512x1024x1024",
    "rows_rmsnorm_fp16_odd_512x4096_r2_w2_s0",
    "rows_softmax_backward_fp16_general_512x4096_r4_w2_s0",
)


def repeats(requests):
    return sum(count - 1 for count in Counter(requests).values())


def test_every_kind_of_shape_gets_a_checked_pin_and_a_rerun_measures_nothing(tuner, monkeypatch):
    monkeypatch.setenv("QUACK_AOT_PACKS", str(tuner.out))  # before it exists
    tuner.simulate(gpu=replace(packs.h100(), name="NVIDIA H800"))
    requests = tuner(DECODE, *OTHERS)

    table, rows, old, new = tuner.table(), tuner.rows(), tuner.choices(False), tuner.choices()
    assert not table.kernels and len(table.pins) == len(rows) == 6
    assert sum(x["outcome"] == "replaced" for x in rows.values()) >= 4
    for shape, row in rows.items():
        assert (row["before"], row["after"]) == (old(shape), new(shape))
        before_us, after_us = (tuner.sim.true_us(timed_as(shape), x(shape)) for x in (old, new))
        assert after_us <= before_us and float(row["after_us"]) == pytest.approx(after_us, rel=0.02)
    checked = {problem for kind, problem, _ in requests if kind == "check"}
    assert table.named_kernels() == set(table.verified) <= checked
    assert "with no compiler" in tuner.report() and "by registers" in tuner.report()

    assert tuner(DECODE, *OTHERS) == []
    assert tuner.table() == table
    assert tuner(DECODE, cold=True) and tuner.table().pins.keys() == table.pins.keys()


def test_a_layer_of_experts_gets_a_pin_for_each_of_its_gemms(tuner):
    shapes = list(map(str, ExpertsShape(512, 512, 128, 8, 2).problems().values()))
    tuner.simulate(gpu=replace(packs.h100(), name="NVIDIA H800"))
    tuner(*shapes)
    assert tuner.rows().keys() == set(shapes) and len(tuner.table().pins) == 6


@pytest.mark.parametrize(
    "shapes",
    [
        ("w4_int4_bf16_nt_24x1024x2880", "w4_mxfp4_grouped_fp16_nt_256x512x512_l8"),
        ("fp8_blocks_bf16_nt_4096x4096x2048", "fp8_fast_bf16_nt_4096x4096x1024"),
    ],
)
def test_gemms_in_4_bits_and_in_fp8_get_pins(shapes, tuner):
    tuner.simulate(gpu=replace(packs.h100(), name="NVIDIA H800"))
    tuner(*shapes)
    assert tuner.rows().keys() == set(shapes) and len(tuner.table().pins) == 2


def test_the_pruned_winner_is_near_the_whole_spaces_for_a_tenth_of_its_measurements(
    tuner, monkeypatch
):
    space = [
        x for x, pruned in space_of(gemm, "sm_90a").items() if "gemm_bf16_tn" in x and not pruned
    ]
    shape, candidates = "gemm_bf16_tn_768x1024x4096", [y for x in space for y in gemm.candidates(x)]
    tuner.simulate(spread=0.05)
    compile_here, asked = cache.with_retries, []

    def all_but_the_first(*arguments):
        asked.extend(results := compile_here(*arguments))
        return [(x, Failure("no", None) if x == asked[0][0] else y) for x, y in results]

    monkeypatch.setattr(cache, "with_retries", all_but_the_first)
    tuner(shape, compiler=True)

    broken = asked[0][0].name
    times = [tuner.sim.true_us(shape, x) for x in candidates if gemm.kernel_of(shape, x) != broken]
    assert tuner.sim.true_us(shape, tuner.choices()(shape)) < 1.02 * min(times)
    assert int(tuner.rows()[shape]["options_raced"]) <= len(candidates) / 10 + 1
    assert f"{broken}: did not compile: no" in tuner.report()


def test_a_winner_by_luck_does_not_replace_the_old(tuner):
    tuner(DECODE)
    winner = tuner.choices()(DECODE)
    measured = [
        x for kind, _, candidates in tuner.sim.requests() if kind == "playoff" for x in candidates
    ]
    tuner.simulate(lucky=max(measured, key=lambda x: tuner.sim.true_us(DECODE, x)))
    tuner(DECODE, cold=True)
    row = tuner.rows()[DECODE]
    assert (row["outcome"], tuner.choices()(DECODE)) == ("kept", winner) and row["noise"]


def test_kernels_and_shapes_that_fail_are_reported_and_cost_only_themselves(tuner, monkeypatch):
    pytest.importorskip("matplotlib")
    tuner.simulate(gpu=replace(packs.h100(), name="NVIDIA H800"))
    _, _, measure_first = tuner.rehearse(DECODE)[0]  # no fault can keep these from running

    def fastest_kernels(candidates):
        ranked = sorted(candidates, key=lambda x: tuner.sim.true_us(DECODE, x))
        return list(dict.fromkeys(gemm.kernel_of(DECODE, x) for x in ranked))

    faults = dict(zip(fastest_kernels(measure_first), ("crash", "wrong"), strict=False))
    monkeypatch.setattr(run, "LocalWorker", LocalWorker)
    monkeypatch.setattr(report, "can_plot", lambda: True)
    tuner.simulate(faults=(*faults.items(), (MID, "memory")))
    tuner(DECODE, MID, OTHERS[1])

    candidates = [y for x in packs.baked() for y in gemm.candidates(f"gemm_bf16_nt_{x}")]
    sound = [x for x in fastest_kernels(candidates) if x not in faults]
    assert not set(faults) & set(tuner.pack().kernels)
    assert gemm.kernel_of(DECODE, tuner.choices()(DECODE)) in sound[:4]
    assert tuner.rows()[MID]["outcome"] == "failed" and OTHERS[1] in tuner.report("svg")
    for name, cause in zip([*faults, MID], ("crashed", "wrong,", "it does not fit"), strict=True):
        assert f"  {name}: {cause}" in tuner.report()


def test_a_winner_that_fails_its_edge_cases_is_not_written(tuner):
    tuner.simulate(gpu=replace(packs.h100(), name="NVIDIA H800"))
    tuner.rehearse(DECODE)
    (winner,) = (x[2][1] for x in tuner.sim.requests() if x[0] == "second")
    tuner.simulate(faults=((kernel := gemm.kernel_of(DECODE, winner), "edge"),))
    tuner(DECODE)
    assert kernel not in tuner.pack().kernels and f"  {kernel}: wrong\n" in tuner.report()


def stopping(tuner, count, how):
    """A GPU that does this in the middle of the request of that number."""

    def work(request, report):
        result = tuner.sim(request, report)
        if len(tuner.sim.requests()) == count:
            how()
        return result

    return work


def test_after_a_kill_only_the_measurement_in_flight_is_measured_again(tuner, forked):
    work = stopping(tuner, 2, lambda: os.kill(os.getpid(), signal.SIGKILL))
    (process := forked(lambda: tuner(DECODE, MID, work=work))).join()
    assert process.exitcode == -signal.SIGKILL

    (_, problem, saved), _ = tuner.sim.requests()
    later = [
        candidates for kind, x, candidates in tuner(DECODE, MID) if (kind, x) == ("time", problem)
    ]
    assert all(len(set(candidates) & set(saved)) <= 4 for candidates in later)  # the anchors
    assert repeats(tuner.sim.requests()) <= 1 and len(tuner.table().pins) == 2
    assert not list(tuner.folders.build.glob("tune/runs/run-*"))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_kernel_is_not_blamed_for_a_kill_of_its_worker(tuner, number):
    def killed(request, report):
        return Failure(f"crashed with exit code {-number}", next(iter(request.candidates)))

    tuner(DECODE, work=killed)
    assert tuner.rows()[DECODE]["outcome"] == "failed"
    tuner(DECODE)
    assert "Failed: nothing" in tuner.report() and tuner.table().pins


@pytest.mark.parametrize("kind", ["time", "playoff"])
def test_ctrl_c_writes_what_there_is(tuner, capsys, kind):
    def work(request, report):
        result = tuner.sim(request, report)
        if request.kind == kind and [x[0] for x in tuner.sim.requests()].count(kind) == 1:
            os.kill(os.getpid(), signal.SIGINT)
        return result

    with pytest.raises(KeyboardInterrupt):
        tuner(DECODE, work=work)
    assert "stopping" in capsys.readouterr().err
    assert tuner.choices()(DECODE) == tuner.rows()[DECODE]["after"] and tuner.table().pins


def test_a_full_disk_keeps_the_old_pack_and_every_timing(tuner, monkeypatch):
    tuner(DECODE)
    table, write = tuner.table(), files.Path.write_bytes

    def fill(path, data):
        if tuner.out in path.parents and "manifest" in path.name:
            write(path, data[:10])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, data)

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space.*manifest\.json"):
        patch.setattr(files.Path, "write_bytes", fill)
        tuner(MID)
    assert tuner.table() == table
    assert [x.name for x in tuner.out.rglob(".*")] == [".sm_90a.lock"]
    assert tuner(MID) == [] and len(tuner.table().pins) == 2


@pytest.mark.parametrize(("objective", "time_power"), [("energy", 0), ("edp", 1)])
def test_energy_is_read_for_a_few_leaders_and_kept_apart(tuner, objective, time_power):
    requests, sim = tuner(DECODE, objective=objective), tuner.sim

    def score(candidate):
        return sim.true_uj(DECODE, candidate) * sim.true_us(DECODE, candidate) ** time_power

    (leaders,) = [candidates for kind, _, candidates in requests if kind == "energy"]
    assert 1 < len(leaders) <= 4
    assert tuner.choices()(DECODE) == min([*leaders, tuner.choices(False)(DECODE)], key=score)
    row = tuner.rows()[DECODE]
    assert float(row["after_uj"]) == pytest.approx(sim.true_uj(DECODE, row["after"]), rel=0.02)
    assert tuner.table().objective == objective and " J, and takes " in tuner.report()
    measurements = tuner.folders.timings(sim.gpu).read()
    assert len(measurements) == sum(kind == "time" for kind, *_ in requests)
    with pytest.raises(ValueError, match=f"tuned for {objective}; one for time needs another"):
        tuner(DECODE)


def test_a_checkouts_table_gains_only_pins(tuner):
    old = packs.h100_table(speedups={}, provenance={})
    record = Provenance([0], None, False, False, False)
    tuner.folders.save_table(replace(old, provenance={"gemm": record}))
    tuner(DECODE, out=None)
    with pytest.raises(QuackError, match="no record of what made it, for gemm"):
        check(tuner.folders, old.gpu)
    table = tuner.folders.table(old.gpu)
    (size, _, candidate), *rest = table.pins.pop(key := op_of(DECODE).pin(DECODE)[0])
    assert size == 16 and gemm.kernel_of(DECODE, candidate) in old.kernels
    assert sorted(rest) == sorted(x for x in old.pins.pop(key, []) if (x.low, x.high) != (16, 16))
    assert list(table.speedups) == [DECODE] and replace(table, speedups={}) == old


def test_a_card_with_the_same_name_and_other_sms_keeps_out_of_the_timings(tuner):
    tuner.folders.save_gpu(replace(packs.h100(), sms=114))
    with pytest.raises(QuackError, match="with 114 SMs, and this one has 132"):
        tuner(DECODE)


def test_with_no_time_the_pack_is_empty(tuner, capsys):
    assert tuner(DECODE, seconds=1e-3) == []
    assert tuner.rows()[DECODE]["outcome"] == "out of time"
    assert "Nothing was gained" in capsys.readouterr().out and not tuner.table().pins
