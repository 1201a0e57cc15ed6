"""Measuring and verifying, with workers that only pretend to have a GPU."""

from dataclasses import replace

import pytest
from support import packs, workers

from quack_aot.core.errors import QuackError
from quack_aot.generator.spaces.ops import gemm
from quack_aot.generator.tuning.runner import gpu_work
from quack_aot.generator.tuning.runner.gpu_work import CHECK, GpuRequest, run_request
from quack_aot.generator.tuning.runner.timings import current
from quack_aot.generator.tuning.stages import verify
from quack_aot.generator.tuning.stages.measure import measure
from quack_aot.packs.pack import write_pack
from quack_aot.testing import timer

PROBLEMS = ["gemm_bf16_nt_8x512x512", "gemm_bf16_nt_16x512x512", "gemm_bf16_nt_24x512x512"]
OPTIONS = [f"split_64x{n}x64_c1x1_s4_swap" for n in (8, 16, 32, 48)]
KERNELS = [f"gemm_bf16_nt_{option}" for option in OPTIONS]


def pack_candidates(folders, changed=None):
    built = [workers.fake_kernel(gemm.spec(name, "sm_90a")) for name in KERNELS]
    built = [(x._replace(cubin_sha256="f" * 64) if x.name == changed else x, y) for x, y in built]
    write_pack(folders.candidate_pack, "sm_90a", built)


@pytest.fixture
def run(folders):
    """Measures, and returns the faults and the new measurements."""
    folders.save("prune", {"arch": "sm_90a", "candidates": dict.fromkeys(PROBLEMS, OPTIONS)})
    pack_candidates(folders)

    def run(gpu=packs.h100(), **options):  # noqa: B008
        before = len(folders.timings(gpu).read())
        faults = measure(folders, gpu, work=workers.fake_measurement, limit_s=2, **options)
        return faults, folders.timings(gpu).read()[before:]

    return run


def test_wrong_hung_and_crashed_candidates_are_reported_and_the_rest_timed(run, monkeypatch):
    monkeypatch.setenv("FAULTS", f"{OPTIONS[0]}=wrong {OPTIONS[1]}=hang {OPTIONS[2]}=crash")
    faults, measurements = run()

    assert {name: fault.split()[0] for name, fault in faults.items()} == dict(
        zip(KERNELS, ("wrong,", "hung", "crashed"), strict=False)
    )
    assert {x.problem: list(x.times()) for x in measurements if x.times()} == {
        problem: OPTIONS[3:] for problem in PROBLEMS
    }
    assert run() == (faults, [])


def test_a_worker_that_is_killed_blames_no_kernel(run, monkeypatch):
    monkeypatch.setenv("FAULTS", f"{OPTIONS[1]}=kill")
    with pytest.raises(QuackError, match="exit code -9"):
        run()
    monkeypatch.delenv("FAULTS")
    faults, measurements = run()
    assert not faults and [list(x.times()) for x in measurements] == 3 * [OPTIONS]


def test_a_run_resumes_where_it_stopped_even_in_the_middle_of_a_line(run, folders, capsys):
    assert [x.problem for x in run(seconds=0)[1]] == PROBLEMS[:1]
    with folders.timings(packs.h100()).unsealed.open("ab") as file:
        file.write(b'{"problem":"gemm_bf16_nt_16x5')

    assert [x.problem for x in run()[1]] == PROBLEMS[1:]
    assert "line 1: not a whole measurement" in capsys.readouterr().err
    assert run()[1] == []


def test_cold_and_the_variable_ignore_cached_timings(run, monkeypatch):
    run()
    assert len(run(cold=True)[1]) == 3
    monkeypatch.setenv("QUACK_FORCE_CACHE_UPDATE", "1")
    assert len(run()[1]) == 3


def test_a_long_measurement_stands_for_a_short_one_but_not_the_reverse(run):
    assert [x.long for x in run(seconds=0)[1]] == [False]
    assert [(x.long, len(x.us)) for x in run(effort="long")[1]] == 3 * [(True, 4)]
    assert run(effort="long")[1] == run()[1] == []


def test_only_a_sustained_measurement_stands_for_a_sustained_one(run):
    assert [x.sustained for x in run(effort="long", seconds=0)[1]] == [False]
    found = [(x.long, x.sustained, len(x.us)) for x in run(effort="sustained")[1]]
    assert found == 3 * [(True, True, 4)]
    assert run(effort="sustained")[1] == run(effort="long")[1] == []


def test_timings_belong_to_one_cubin_and_one_gpu(run, folders, monkeypatch):
    monkeypatch.setenv("FAULTS", f"{OPTIONS[0]}=wrong")
    assert list(run()[0]) == KERNELS[:1]
    monkeypatch.delenv("FAULTS")
    pack_candidates(folders, changed=KERNELS[0])

    faults, measurements = run()
    assert (faults, len(measurements)) == ({}, 3)
    kept = current(folders.timings(packs.h100()).read())
    assert [len(measurement.us) for measurement in kept] == [3, 3, 3, 4, 4, 4]
    assert len(run(replace(packs.h100(), name="NVIDIA H800"))[1]) == 3
    assert folders.find_gpu("h800").name == "NVIDIA H800"


def test_every_candidates_time_can_be_printed(run, monkeypatch, capsys):
    monkeypatch.setenv("QUACK_PRINT_AUTOTUNING", "1")
    measurements, printed = run()[1], capsys.readouterr().err
    assert len(measurements) == 3
    for measurement in measurements:
        assert all(
            f"{measurement.problem} {x}: {us:.2f} us" in printed
            for x, us in measurement.times().items()
        )


def test_verify_records_only_the_kernels_that_passed(folders, monkeypatch):
    wrong, crashed = packs.gemm_kernels()[:2]
    monkeypatch.setenv("FAULTS", f"{wrong}=wrong {crashed}=crash")
    pack = packs.shipped()
    faults = verify.verify(pack, packs.h100(), workers.fake_check)
    assert faults == {wrong: "wrong", crashed: "crashed with exit code -6"}

    folders.save_table(packs.h100_table())
    verify.record(folders, packs.h100(), pack, faults)
    table = folders.table(packs.h100())
    assert {x.name for x in pack.kernels.values() if not table.has_verified(x)} == set(faults)


def test_verifys_clock_starts_between_opening_the_gpu_and_running_the_kernel(monkeypatch):
    events, kernel = [], KERNELS[0]
    monkeypatch.setattr(gpu_work, "open_device", lambda pack: events.append("opened"))
    monkeypatch.setattr(gpu_work, "first_fault", lambda name: events.append("ran"))
    run_request(GpuRequest(None, kernel, {OPTIONS[0]: "abc"}, CHECK), events.append)
    assert events == ["opened", OPTIONS[0], "ran"]


@pytest.mark.parametrize(("two_gemms_us", "baseline_us"), [(7.0, 7.0), (12.0, 9.0)])
def test_pytorch_runs_a_gated_gemm_in_its_faster_way(
    pretended, monkeypatch, two_gemms_us, baseline_us
):
    def measurement(contestants, *_):
        for call in contestants.values():
            call(0)
        times = {timer.BASELINE: 9.0, "two GEMMs": two_gemms_us, option: 5.0}
        assert contestants.keys() == times.keys()
        return times

    option = str(packs.PINGPONG)
    monkeypatch.setattr(timer, "time_calls", measurement)
    monkeypatch.setattr(gpu_work, "open_device", lambda pack: None)
    request = GpuRequest(packs.shipped().folder, "gemm_gated_bf16_nt_8x64x64", {option: "abc"})
    found = run_request(request, lambda step: None)
    assert (found.baseline_us, found.us) == (baseline_us, {f"{option}@abc": 5.0})
