"""`quack-aot soak`: it passes a sound library, and notices each kind of fault."""

import contextlib
import ctypes
import functools
import mmap
import os
import re
import sys

import pytest
import torch
from support import cards, interpreted, packs, soaking
from support.emulator import emulate

from quack_aot.cli import soak, stages
from quack_aot.core.archs import arch_of
from quack_aot.generator.toolchain.pool import Failure
from quack_aot.packs.pack import shipped_packs
from quack_aot.runtime import launch
from quack_aot.testing.patched import decoders
from quack_aot.testing.soak import memory, run

SMALL = {"largest": 24, "round_calls": 50}


@pytest.fixture
def cpu_as_cuda(driver, monkeypatch):
    soaking.pretend_cuda(monkeypatch)
    interpreted.let_cases_write(monkeypatch)
    monkeypatch.setattr(stages, "whole_turn", contextlib.nullcontext)
    monkeypatch.setenv(soak.LOADING, "")


@pytest.fixture
def soaked(cpu_as_cuda, command, monkeypatch, capsys):
    """The command in this process, on small shapes: its last words, and its complaints."""

    def soaked(arguments, **changes):
        def work(order, limit_s):
            outcome = run.soak(order._replace(**SMALL | changes))
            said.append(capsys.readouterr().err)
            return outcome

        said = []
        monkeypatch.setattr(soak, "in_a_worker", work)
        return command(f"soak {arguments}"), said[0]

    return soaked


def only(monkeypatch, *ops):
    monkeypatch.setattr(run, "SHARES", dict.fromkeys(ops, 1))


def test_every_op_is_right_in_the_emulator(emulated, soaked, monkeypatch):
    monkeypatch.setattr(
        run, "SHARES", {x: y for x, y in run.SHARES.items() if x not in run.PATCHED}
    )
    printed, complaints = soaked("--calls 402", largest=200)
    assert not complaints and printed.endswith("every call was right\n")
    counts = dict(re.findall(r"(\w+) (\d+)", re.search("402 of 402: (.*)", printed)[1]))
    assert counts.keys() == {*run.SHARES, "fused"}
    assert sum(map(int, counts.values())) == 402
    assert "cases    81, of which at least 81 are distinct" in printed
    assert "not judged" in printed


def test_the_layer_of_experts_is_right_and_a_fault_in_its_last_step_is_noticed(
    emulated, driver, soaked, monkeypatch
):
    only(monkeypatch, "experts")
    printed, complaints = soaked("--calls 15")
    assert not complaints and "experts 15" in printed
    damage_after(driver, "routing_sum_choices", lambda out: ctypes.memset(out, 0x7B, 2))
    assert re.search(r"(out|d_x) is wrong in 1 of", soaked("--calls 15")[1])


@pytest.mark.parametrize("op", run.PATCHED)
def test_a_patched_module_is_right_and_its_fault_is_found_again(
    emulated, driver, soaked, monkeypatch, op
):
    if op != run.LAYERS:
        pytest.importorskip("transformers")
    only(monkeypatch, op)
    printed, complaints = soaked("--calls 10")
    assert not complaints and f"{op} 10" in printed
    damage_after(driver, "", lambda out: ctypes.memset(out, 0x7B, 4))
    error, complaints = soaked("--calls 1 --first 7")
    assert error == "error: 1 calls went wrong" and "out is wrong" in complaints
    assert complaints.endswith("again: quack-aot soak --seed 0 --first 7 --calls 1\n")


def test_without_transformers_it_patches_only_single_layers(soaked, monkeypatch):
    only(monkeypatch, *run.PATCHED)
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.setattr(decoders, "version_of", lambda package: ())
    printed, complaints = soaked("--calls 50")
    assert not complaints and "50 of 50: layers 50\n" in printed


@pytest.mark.parametrize("card", ["a100", "4090", "b200", "5090"])
def test_a_card_gets_only_the_calls_that_it_can_run(
    emulated, driver, soaked, monkeypatch, tmp_path, card
):
    driver.cards[0] = cards.CARDS[card]
    pack = cards.paper_pack(tmp_path, arch_of(driver.cards[0].capability))
    monkeypatch.setitem(shipped_packs(), pack.arch, pack.folder)
    driver.know(pack.kernels.values())
    only(monkeypatch, "gemm", "grouped", "scaled", "layers")  # a paper pack has no PTX for the rows
    printed, complaints = soaked("--calls 200", largest=100)
    assert not complaints and "every call was right" in printed
    assert not any(op in printed for op in ("grouped", "scaled", "layers"))


def damage_after(driver, prefix, damage):
    def on_launch(launch):
        emulate(launch)
        out = launch.params.get("out") or launch.params.get("weight0_out")
        if launch.kernel.name.startswith(prefix) and out:
            damage(out)

    driver.on_launch = on_launch


@pytest.mark.parametrize("op", ["gemm", "grouped", "gather", "scaled", "fp8", "w4", "rows"])
def test_a_wrong_element_is_named_with_the_command_that_finds_it_again(
    emulated, driver, soaked, monkeypatch, op
):
    only(monkeypatch, op)
    damage_after(driver, op, lambda out: ctypes.memset(out, 0x7B, 2 if op != "rows" else 4))
    error, complaints = soaked("--calls 20 --seed 7")
    assert re.fullmatch(r"error: \d+ calls went wrong", error)
    *_, last = re.finditer(
        r"call \d+, .*is wrong in.*\n.*\n  again: quack-aot soak (.*)\n", complaints
    )
    assert re.fullmatch(r"--seed 7 --first \d+ --calls 1", last[1])
    assert soaked(last[1]) == ("error: 1 calls went wrong", last[0])


def test_a_call_that_writes_nothing_is_wrong_in_every_placement(stand_in, soaked):
    error, complaints = soaked("--calls 50")
    assert error == "error: 50 calls went wrong"
    assert set(re.findall(r"call \d+, (.*?): \w+ is wrong", complaints)) == {
        x.name for x in run.PLACEMENTS
    }


def test_it_stops_after_many_faults(stand_in, soaked):
    assert int(soaked("--calls 100000")[0].split()[1]) < run.MOST_FAULTS + SMALL["round_calls"]


@pytest.mark.parametrize("op", ["gemm", "rows", "untuned"])
def test_a_touched_guard_band_is_noticed(soaked, monkeypatch, op):
    make = run.SoakCall.make

    def overrun(call):
        make(call)
        if call.number == 11:
            out = call.case.outputs[-1].copies[1]
            last = sum((size - 1) * x for size, x in zip(out.shape, out.stride(), strict=True))
            out.as_strided((), (), out.storage_offset() + last + 1).zero_()

    only(monkeypatch, op)
    monkeypatch.setattr(run.SoakCall, "make", overrun)
    error, complaints = soaked("--calls 20")
    assert error == "error: 1 calls went wrong"
    assert re.match(r"call 11, [^:]*: the guard band of \w+ was written\n", complaints)


def test_a_refused_launch_is_a_fault(stand_in, driver, soaked):
    driver.on_launch = lambda launch: 1 / 0
    error, complaints = soaked("--calls 5")
    assert error == "error: 5 calls went wrong" and "it raised DriverError" in complaints


def test_seconds_end_it_after_a_round(soaked):
    assert "calls    50 of 100,000:" in soaked("--seconds 0")[0]


def test_plans_that_are_bounded_are_no_leak_and_others_are(soaked, monkeypatch):
    only(monkeypatch, "gemm")
    assert soaked("--calls 1500", reading_calls=300)[0].endswith("and memory was flat\n")
    monkeypatch.setattr(launch, "prepare", functools.cache(launch.prepare.__wrapped__))
    assert "a leak in Python's objects" in soaked("--calls 1500", reading_calls=300)[0]


@pytest.mark.parametrize(
    "gauge", ["resident memory", "tensors on the GPU", "all of the GPU's memory"]
)
def test_a_leak_is_named(soaked, monkeypatch, gauge):
    kept, make = [], run.SoakCall.make

    def leak(call):
        make(call)
        kept.append(mmap.mmap(-1, 2**20, mmap.MAP_PRIVATE | mmap.MAP_POPULATE))

    if gauge == "tensors on the GPU":
        monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: 512 * len(kept))
    elif gauge != "resident memory":
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (2**40 - 2**20 * len(kept), 2**40))
    monkeypatch.setattr(run.SoakCall, "make", leak)
    assert f"a leak in {gauge}" in soaked("--calls 100", round_calls=20, reading_calls=20)[0]


def columns(printed):
    """The table of readings, by its titles."""
    titles, *rows = re.findall(r"^ *(?:calls +objects.*|[\d, ]+)$", printed, re.MULTILINE)
    values = ([int(x.replace(",", "")) for x in row.split()] for row in rows)
    return dict(zip(titles.split(), map(list, zip(*values, strict=True)), strict=True))


def test_the_readings_show_when_memory_grew_and_where(soaked, driver, monkeypatch):
    gpu, make = {"tensors": 0, "spare": 0, "driver": 0}, run.SoakCall.make

    def grow(call):
        make(call)
        if part := {25: "tensors", 45: "spare", 65: "driver"}.get(call.number):
            gpu[part] += call.number * 2**30
        driver.stack_bytes += 16 * (call.number == 65)

    monkeypatch.setattr(run.SoakCall, "make", grow)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: gpu["tensors"])
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: gpu["tensors"] + gpu["spare"])
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (2**40 - sum(gpu.values()), 2**40))
    found = columns(soaked("--calls 80", round_calls=20, reading_calls=20)[0])
    assert {x: [y // 2**30 for y in found[x]] for x in (*gpu, "GPU")} == {
        "tensors": [0, 25, 25, 25],
        "spare": [0, 0, 45, 45],
        "driver": [0, 0, 0, 65],
        "GPU": [0, 25, 70, 135],
    }
    assert found["calls"] == [20, 40, 60, 80] and found["local"] == [1024] * 3 + [1040]
    assert all(x < y for x, y in zip(found["files"], found["resident"], strict=True))


def test_a_reading_has_every_kernel_and_no_pool_of_past_graphs(soaked, driver, monkeypatch):
    held, capture = {"live": 0, "dead": 0}, soaking.GraphTimer.capture

    def grow(*arguments):
        held["live"] += 2**30
        return capture(*arguments)

    def used():
        assert {x.name for x in driver.loaded} == set(packs.shipped().kernels)
        return 2**40 - sum(held.values()), 2**40

    monkeypatch.setattr(soaking.GraphTimer, "capture", grow)
    monkeypatch.setattr(
        soaking.GraphTimer, "renew_pool", lambda _: held.update(live=0, dead=sum(held.values()))
    )
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: held.update(dead=0))
    monkeypatch.setattr(torch.cuda, "mem_get_info", used)
    assert columns(soaked("--calls 40", round_calls=20, reading_calls=20)[0])["GPU"] == [0, 0]


@pytest.mark.parametrize(
    ("calls", "asked", "given"),
    [(50_000, "", "EAGER"), (49_999, "", "LAZY"), (50_000, "LAZY", "LAZY")],
)
def test_a_run_that_judges_memory_loads_all_code_at_its_start(
    cpu_as_cuda, command, monkeypatch, calls, asked, given
):
    monkeypatch.setenv(soak.LOADING, asked)
    monkeypatch.setattr(soak, "in_a_worker", lambda *_: run.SoakResult(os.environ[soak.LOADING], 0))
    assert command(f"soak --calls {calls}").startswith(f"{given}, seed 0")


def test_memory_that_grows_now_and_then_is_no_leak():
    meter = memory.MemoryMeter()
    meter.readings = [[x * 2**30] * len(memory.GAUGES) for x in (0, 1, 2, 2, 3, 3, 3, 4, 4, 4)]
    assert [x.leaks for x in meter.growths()] == [False] * len(memory.GAUGES)


def test_a_hang_is_ended_and_traced_to_its_call(cpu_as_cuda, command, monkeypatch):
    monkeypatch.setattr(run, "soak", soaking.soak_that_hangs)
    monkeypatch.setenv("HANG", "13")
    assert command("soak --seed 3 --first 5 --calls 20 --hang-seconds 8") == (
        "error: call 13: hung for 8 s\n  again: quack-aot soak --seed 3 --first 13 --calls 1"
    )


def test_a_crash_that_no_call_has_alone_names_its_round(cpu_as_cuda, command, monkeypatch):
    results = iter([Failure("it crashed", range(200, 400)), run.SoakResult("", 0)])
    monkeypatch.setattr(soak, "in_a_worker", lambda *_: next(results))
    assert command("soak") == (
        "error: calls 200 to 399: it crashed\n"
        "  again: quack-aot soak --seed 0 --first 200 --calls 200"
    )


def test_it_needs_a_gpu(command, no_gpu):
    assert "soak needs a GPU" in command("soak")


@pytest.mark.gpu
def test_a_short_soak(command):
    assert str(command("soak --calls 2000 --seed 1")).endswith("every call was right\n")


@pytest.mark.gpu
@packs.on_hopper
def test_a_short_soak_of_patched_modules(monkeypatch):
    only(monkeypatch, *run.PATCHED)
    outcome = run.soak(run.SoakOptions(range(400), round_calls=100))
    assert outcome.faults == 0 and outcome.calls.keys() == set(run.PATCHED)
