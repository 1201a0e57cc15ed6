"""QUACK_AOT_RECORD."""

import contextlib
import functools
import multiprocessing
import resource
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support.operands import Operands
from support.stand_in import StandIn, forget_devices

import quack_aot
from quack_aot.core.problem import GemmProblem
from quack_aot.nn.launch import LAYER
from quack_aot.ops.gemm.op import run_step
from quack_aot.runtime import launch, record
from quack_aot.runtime.chain import Chain
from quack_aot.workloads.shapes import read_workload

FIRST = "gemm_bf16_nt_8x16x32"


@pytest.fixture
def path(monkeypatch, tmp_path):
    monkeypatch.setenv("QUACK_AOT_RECORD", str(tmp_path / "shapes.txt"))
    forget_devices()
    yield tmp_path / "shapes.txt"
    forget_devices()


def counts(path):
    record.tally_of(str(path)).write()
    return read_workload(path, pytest.fail).renamed(str).calls


def call(m=8):
    return quack_aot.gemm(torch.ones(m, 32).bfloat16(), torch.ones(16, 32).bfloat16().T)


def workload(make):
    a, b = make.pair(8, 16, 32)
    quack_aot.gemm(a, b)
    quack_aot.gemm(a, b, split_k=2)
    quack_aot.linear_func(a.view(2, 4, 32), b.T)
    quack_aot.gemm(a[:0], b)
    quack_aot.gemm(a[:, :0], b[:0])
    quack_aot.gemm(*make.pair(8, 16, 32, "tn", (3,), torch.half), out_dtype=torch.float32)
    quack_aot.gemm_act(a, b, activation="swiglu", store_preact=False)
    quack_aot.softmax(a[:0])
    quack_aot.softmax(a[:, :3])  # no tuned kernel runs this, or the next
    quack_aot.gemm(*make.pair(1, 1, 2**20))
    quack_aot.softmax(make.normal(2, 3, 4, 32).transpose(0, 1))
    weight = make.normal(32).requires_grad_()
    quack_aot.rmsnorm(a, weight).backward(a)
    return [
        FIRST,
        "gemm_fp16_tn_8x16x32_l3_general",
        "gemm_gated_bf16_nt_8x16x32",
        "rows_softmax_bf16_aligned_24x32_r2_w2_s0",
        "rows_rmsnorm_bf16_aligned_8x32_r2_w2_s0",
        "rows_rmsnorm_backward_bf16_aligned_8x32_r4_w2_s1",
    ]


@pytest.mark.parametrize("place", ["cpu", "stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_call_of_each_problem_is_counted(request, monkeypatch, path, place):
    if place == "stand-in":
        request.getfixturevalue("driver")
        StandIn(monkeypatch)
    make = Operands("cuda" if place == "cuda" else "cpu")
    lines = workload(make)
    forget_devices()  # as when plans are evicted
    workload(make)
    assert list(counts(path).items()) == [(x, 6 if x == FIRST else 2) for x in lines]


def in_forks(function, count=1):
    children = [multiprocessing.get_context("fork").Process(target=function) for _ in range(count)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * count


def test_threads_and_forks_lose_no_call_while_the_file_is_merged(path, monkeypatch):
    monkeypatch.setattr(record, "MERGE_BYTES", 0)
    names = [f"gemm_bf16_nt_{m}x16x32" for m in range(8, 108)]

    def four_threads():
        barrier = threading.Barrier(4)

        def record_all(_):
            barrier.wait()
            for name in names:
                count = record.counting(str(path), [name], False, None)
                count({}), count({})

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(record_all, range(4)))

    call(), call()  # the second is still unwritten, and no child may write it
    path.chmod(0o640)
    in_forks(four_threads, 3)
    assert counts(path) == dict.fromkeys(names, 24) | {FIRST: 26}
    assert len(path.read_text().splitlines()) <= len(names) + 1
    assert path.stat().st_mode & 0o777 == 0o640


def test_a_process_that_is_killed_leaves_its_problems_and_its_earlier_counts(path, monkeypatch):
    monkeypatch.setattr(record, "WRITE_S", 0.01)

    def die():
        call(), call(), call()
        while read_workload(path).calls[GemmProblem.parse(FIRST)] < 3:
            time.sleep(0.01)
        call(9)
        signal.raise_signal(signal.SIGKILL)

    (child := multiprocessing.get_context("fork").Process(target=die)).start()
    child.join(60)
    child.kill()
    assert counts(path) == {FIRST: 3, "gemm_bf16_nt_9x16x32": 1}


def test_a_chain_counts_each_of_its_steps_on_each_call(path, make):
    x, (first, second) = make.normal(8, 32), make.normal(2, 32, 32)
    layer = Chain(two_gemms)
    for _ in range(3):
        launch.run(layer, {"x": x, "first": first, "second": second}, None)
    assert counts(path) == {"gemm_bf16_nt_8x32x32": 6}


def two_gemms(steps, tensors, options):
    hidden = run_step(steps, LAYER, {"A": tensors["x"], "B": tensors["first"]})["out"]
    return {"y": run_step(steps, LAYER, {"A": hidden, "B": tensors["second"]})["out"]}


def test_a_call_that_is_refused_is_not_counted(path):
    a = torch.ones(32, 32).bfloat16()
    quack_aot.gemm(a, a.T, torch.empty_like(a))
    with pytest.raises(ValueError, match="overlap"):
        quack_aot.gemm(a, a.T, a)
    assert counts(path) == {"gemm_bf16_nt_32x32x32": 1}


def test_with_no_record_nothing_runs_before_a_call(stand_in):
    a, b = Operands("cpu").pair(8, 16, 32)
    assert launch.look_up(LAYER, {"A": a, "B": b.T}, ()).claim is None


@pytest.mark.parametrize("place", ["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_graph_counts_its_capture_and_each_replay(request, monkeypatch, path, place):
    capture = torch.cuda.graph
    if place == "stand-in":
        request.getfixturevalue("stand_in")
        methods = dict.fromkeys(("capture_end", "replay"), lambda graph: None)
        monkeypatch.setattr(torch.cuda, "CUDAGraph", type("Graph", (), methods))

        @contextlib.contextmanager
        def capture(graph):
            with mock.patch.object(record, "is_capturing", lambda: True):
                yield
            graph.capture_end()

    for name in ("capture_end", "replay"):  # so that they are put back
        monkeypatch.setattr(torch.cuda.CUDAGraph, name, getattr(torch.cuda.CUDAGraph, name))
    monkeypatch.setattr(
        record, "captured_calls", functools.cache(record.captured_calls.__wrapped__)
    )
    a, b = Operands("cuda" if place == "cuda" else "cpu").pair(16, 16, 32)
    quack_aot.gemm(a[:8], b), quack_aot.gemm(a, b)
    with capture(twice := torch.cuda.CUDAGraph()):
        quack_aot.gemm(a[:8], b), quack_aot.gemm(a[:8], b)
    with capture(other := torch.cuda.CUDAGraph()):
        quack_aot.gemm(a, b)
    for graph in [twice] * 10 + [other]:
        graph.replay()
    assert counts(path) == {FIRST: 1 + 2 + 20, "gemm_bf16_nt_16x16x32": 3}


def test_the_time_between_calls_on_a_gpu_is_recorded(path, monkeypatch):
    clock = iter([100.0, 100.5, 102.25])
    monkeypatch.setattr(record, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    for on_gpu in (True, False, True, True):
        record.counting(str(path), [FIRST], on_gpu, None)({})
    assert read_workload(path).elapsed_s == 2.25


def test_a_last_line_with_no_end_is_kept_apart(path):
    path.write_text("gemm_bf16_nn_1x2x3")
    call()
    assert path.read_text() == f"gemm_bf16_nn_1x2x3\n{FIRST} 1\n"


def test_a_relative_name_outlasts_a_change_of_folder(monkeypatch, path):
    monkeypatch.setenv("QUACK_AOT_RECORD", f"../{path.parent.name}/{path.name}")
    monkeypatch.chdir(path.parent)
    call()
    monkeypatch.chdir("/")
    call(9)
    assert len(path.read_text().splitlines()) == 2


@pytest.mark.parametrize(
    ("name", "cause"), [("shapes.txt/a/b", "Not a dir"), ("", "Is a directory")]
)
def test_a_file_that_cannot_be_written_warns_once_and_the_ops_run(monkeypatch, path, name, cause):
    path.touch()
    monkeypatch.setenv("QUACK_AOT_RECORD", str(path.parent / name))
    with pytest.warns(RuntimeWarning, match=f"QUACK_AOT_RECORD's {path.parent}.*{cause}") as caught:
        assert (call() == 32).all() and (call(9) == 32).all()
    assert len(caught) == 1


def test_a_full_disk_leaves_no_part_of_a_line(path):
    def fill():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2 * len(FIRST), 2 * len(FIRST)))
        with pytest.warns(RuntimeWarning, match="too large"):
            call(9)

    call()
    in_forks(fill)
    assert path.read_text() == f"{FIRST} 1\n"
