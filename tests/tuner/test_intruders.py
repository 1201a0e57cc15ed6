"""A tuner on a GPU that another process uses."""

import itertools
import subprocess
import sys
from types import SimpleNamespace

import pytest

from quack_aot.generator.toolchain.pool import Failure
from quack_aot.generator.tuning.runner import intruders, records
from quack_aot.generator.tuning.runner.intruders import GpuInUseError, undisturbed

SHAPES = "gemm_bf16_nt_16x4096x4096", "gemm_bf16_nt_640x2048x1024"
IDLE, SLOW_CLOCK = [104.0] * 31 + [130.0], [580.0] * 32
SHARED = [104.0] * 31 + [2300.0]
HOG = """
import torch
x = torch.ones(4096, 4096, device="cuda").bfloat16()
(x @ x).sum().item()
print(flush=True)
while True:
    (x @ x @ x @ x).sum().item()
"""


@pytest.fixture(autouse=True)
def watchful(monkeypatch):
    monkeypatch.delenv("QUACK_AOT_SHARED_GPU")
    intruders.first_watch.cache_clear()


def measure_beside(monkeypatch, glances):
    """Two measurements, where a watch is 64 glances. Returns how many ran."""
    ticks, done = itertools.count(), []
    monkeypatch.setattr(intruders, "time", SimpleNamespace(monotonic=lambda: next(ticks) / 256))
    monkeypatch.setattr(intruders, "spin_times_us", iter(glances).__next__)
    for _ in range(2):
        with undisturbed(lambda step: None):
            done.append(None)
    return len(done)


@pytest.mark.parametrize(
    "glances",
    [
        [IDLE] * 66,
        [SLOW_CLOCK] * 30 + [IDLE] * 36,
        [[]] * 66,  # the host was always late
        [IDLE] * 64 + [SHARED] + [IDLE] * 65,
    ],
)
def test_a_changing_clock_a_late_host_or_a_blip_stops_nothing(monkeypatch, glances):
    assert measure_beside(monkeypatch, glances) == 2


@pytest.mark.parametrize("glances", [[SHARED] * 64, [IDLE] * 65 + [SHARED, IDLE, IDLE] * 22])
def test_lost_slices_stop_it_at_the_start_or_later(monkeypatch, glances):
    with pytest.raises(GpuInUseError, match=r"another process is using the GPU for \d+%"):
        measure_beside(monkeypatch, glances)
    monkeypatch.setenv("QUACK_AOT_SHARED_GPU", "1")
    assert measure_beside(monkeypatch, []) == 2


@pytest.mark.parametrize(("kind", "suspects"), [("time", 2), ("second", 50)])
def test_the_tuner_stops_and_drops_its_last_timings(tuner, monkeypatch, kind, suspects):
    monkeypatch.setattr(records, "SUSPECTS", suspects)
    tuner("gemm_bf16_nt_64x512x512")
    table, timings = tuner.table(), tuner.folders.timings(tuner.sim.gpu)
    earlier, start = timings.read(), len(tuner.sim.requests())
    readings = {x: x.read_bytes() for x in tuner.folders.build.glob("tune/*/[ps]*.jsonl")}

    def work(request, report):
        if request.kind == kind and len(tuner.sim.requests()) >= start + 3:
            reason = f"GpuInUseError: {intruders.IN_USE} for 48% of the time"
            return Failure(reason, next(iter(request.candidates)))
        return tuner.sim(request, report)

    with pytest.raises(GpuInUseError, match=r"^another process .* 48% .* has stopped"):
        tuner(*SHAPES, work=work)
    kept = timings.read()
    assert kept[: len(earlier)] == earlier and len(kept) == len(earlier) + (kind == "time")
    assert readings and readings == {x: x.read_bytes() for x in readings}
    assert tuner.table() == table
    tuner(*SHAPES)
    assert "Failed: nothing" in tuner.report()


@pytest.mark.gpu
def test_a_process_that_runs_kernels_is_noticed():
    with subprocess.Popen([sys.executable, "-c", HOG], stdout=subprocess.PIPE) as hog:
        try:
            assert hog.stdout.readline()
            with pytest.raises(GpuInUseError), undisturbed(lambda step: None):
                pytest.fail("it measured")
        finally:
            hog.kill()
