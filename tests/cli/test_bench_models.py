"""`bench` on whole models: the choice of workloads, their processes, the table and the CSV."""

import csv
import functools
import importlib.util
import multiprocessing
import os
import pickle
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.model_benchmarks import logged_task, tiny

from quack_aot.bench.models.processes import NotRun, in_processes
from quack_aot.bench.models.results import SideResult, WorkloadResult
from quack_aot.bench.models.workloads import WORKLOADS, workloads_in
from quack_aot.cli import bench_models


@pytest.fixture(autouse=True)
def in_a_new_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def test_train_and_infer_share_out_the_workloads():
    train, infer = ([x.name for x in workloads_in([name])] for name in ("train", "infer"))
    assert train + infer == list(WORKLOADS) and "small_batch" in train and "generate" in infer
    chosen = workloads_in(["generate", "decode", "train_lora", "generate"])
    assert [x.name for x in chosen] == ["train_lora", "generate"]


def tasks(log, *names):
    return [functools.partial(logged_task, log, name) for name in names]


def test_processes_get_ready_together_and_measure_in_order(tmp_path):
    pids = list(in_processes(tasks(tmp_path / "log", "a", "b", "c"), 2))
    lines = (tmp_path / "log").read_text().splitlines()
    assert sorted(lines[:2]) == ["prepare: a", "prepare: b"]
    assert lines[2:] == ["measure: a", "measure: b", "prepare: c", "measure: c"]
    assert len({*pids, os.getpid()}) == 4


def test_a_process_that_fails_stops_no_other(tmp_path):
    names = "raises in prepare", "raises in measure", "dies in prepare", "dies in measure", "fine"
    *failed, last = in_processes(tasks(tmp_path / "log", *names), 5)
    raised, died = NotRun("MemoryError: no room"), NotRun("its process ended with status 3")
    assert failed == [raised, raised, died, died] and isinstance(last, int)


def test_a_run_that_is_stopped_leaves_no_process(tmp_path):
    before = set(multiprocessing.active_children())
    results = in_processes(tasks(tmp_path / "log", "a", "b"), 2)
    next(results)
    assert set(multiprocessing.active_children()) - before
    results.close()
    assert not set(multiprocessing.active_children()) - before


def side(step_ms, error=0.01):
    return SideResult(first_step_s=0.5, error=error, step_ms=step_ms, added_bytes=3 * 2**20)


@pytest.fixture
def measured(pretended, monkeypatch):
    """The results that the processes are to give, and how many were to run at once."""
    pytest.importorskip("transformers")
    fake = SimpleNamespace(results=[], at_once=None)

    def in_processes(tasks, at_once):
        fake.at_once, fake.tasks = at_once, pickle.loads(pickle.dumps(tasks))
        yield from fake.results

    card = SimpleNamespace(total_memory=80 * 10**9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(bench_models, "in_processes", in_processes)
    return fake


def rows():
    return list(csv.DictReader(Path("x.csv").read_text().splitlines()))


def test_the_table_and_the_csv(command, measured):
    sides = {"eager": side(12, 0), "ours": side(8), "liger": side(1, 0.5), "compiled": side(10)}
    measured.results = [WorkloadResult(sides, {})]
    printed = command("bench --suite train_qwen --compile --csv x.csv")
    lines = [" ".join(x.split()) for x in printed.splitlines()]
    assert lines[1] == "train_qwen: forward, loss and backward; 4 x 2048 tokens"
    assert lines[4:6] == [
        "ours 8.000 1.500 1.250 3 0.50 0.0100",  # a wrong rival is not the best one
        "liger 1.000 12.000 10.000 3 0.50 0.5000 wrong",
    ]
    ours = "train_qwen,ours,NVIDIA H100 80GB HBM3,8.000,1.500,1.250,3,0.50,0.0100,True,,,"
    assert ",".join(rows()[1].values()) == ours and len(rows()) == 4
    assert measured.at_once == 9 and measured.tasks[0].args == (WORKLOADS["train_qwen"], True)


def test_a_decode_workload_has_its_tokens_a_second_and_its_share_of_the_bandwidth(
    command, measured
):
    measured.results = [WorkloadResult({"eager": side(4)}, {}, reading_ms=3.0)]
    printed = command("bench --suite decode_batch --csv x.csv")
    assert "4000 tokens/s, at 75% of the card's bandwidth" in printed
    assert (rows()[0]["tokens_per_s"], rows()[0]["bandwidth_share"]) == ("4000", "0.75")


@pytest.mark.parametrize(
    ("result", "ending"),
    [
        (NotRun("no room"), "train_qwen (all) could not run"),
        (WorkloadResult({"eager": side(2)}, {"ours": "no room"}), "(ours) could not run"),
        (WorkloadResult({"eager": side(2), "ours": side(1, torch.nan)}, {}), "differs from eager"),
        (WorkloadResult({"eager": side(2)}, {"liger": "no room"}), "could not run: no room"),
    ],
)
def test_only_a_fault_of_ours_fails_the_run_and_the_rest_is_kept(command, measured, result, ending):
    measured.results = [result, WorkloadResult({"eager": side(2), "ours": side(1)}, {})]
    printed = command("bench --suite train_qwen,generate --csv x.csv")
    assert ending in printed and printed.startswith("error") == ("liger" not in str(result))
    assert [x["side"] for x in rows() if x["workload"] == "generate"] == ["eager", "ours"]
    assert measured.at_once == 1


def test_beside_shapes_the_csv_is_theirs(command, measured):
    measured.results = [WorkloadResult({"eager": side(2)}, {})]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("quack_aot.cli.bench.run_shapes", lambda *_, csv, **__: csv.write_text("own"))
        assert "x.csv gets the shapes' rows" in command("bench --suite deep,generate --csv x.csv")
    assert Path("x.csv").read_text() == "own"


def test_a_missing_package_is_named_before_anything_runs(command, no_gpu, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "peft")
    assert "train_lora needs peft: pip install peft" in command("bench --suite train")
    assert "needs a GPU" in command("bench --suite infer")


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def test_a_model_is_measured_in_a_process_of_its_own(device):
    measure = pytest.importorskip("quack_aot.bench.models.measure", exc_type=ModuleNotFoundError)
    task = functools.partial(measure.Benchmark, tiny("infer_bert"), False, device)
    (result,) = in_processes([task], 1)
    assert result.sides["ours"].right and result.over_best_rival("eager") == 1
