"""QUACK_AOT_RECORD."""

import multiprocessing
import resource
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.operands import Operands
from support.stand_in import StandIn, forget_devices

import quack_aot
from quack_aot.runtime import record
from quack_aot.runtime.record import record_problem

FIRST = "gemm_bf16_nt_8x16x32"


@pytest.fixture
def path(monkeypatch, tmp_path):
    monkeypatch.setenv("QUACK_AOT_RECORD", str(tmp_path / "shapes.txt"))
    forget_devices()
    yield tmp_path / "shapes.txt"
    forget_devices()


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
    quack_aot.softmax(make.normal(2, 3, 4, 8).transpose(0, 1))
    weight = make.normal(32).requires_grad_()
    quack_aot.rmsnorm(a, weight).backward(a)
    return [
        FIRST,
        "gemm_fp16_tn_8x16x32_l3_general",
        "gemm_gated_bf16_nt_8x16x32",
        "rows_softmax_bf16_aligned_24x8_r2_w2_s0",
        "rows_rmsnorm_bf16_aligned_8x32_r2_w2_s0",
        "rows_rmsnorm_backward_bf16_aligned_8x32_r4_w2_s1",
    ]


@pytest.mark.parametrize("place", ["cpu", "stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_distinct_problem_is_one_line(request, monkeypatch, path, place):
    if place == "stand-in":
        request.getfixturevalue("driver")
        StandIn(monkeypatch)
    make = Operands("cuda" if place == "cuda" else "cpu")
    lines = workload(make)
    forget_devices()  # as when plans are evicted
    workload(make)
    assert path.read_text().splitlines() == lines


def in_forks(function, count=1):
    children = [multiprocessing.get_context("fork").Process(target=function) for _ in range(count)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * count


def test_threads_and_forks_write_whole_lines_once_a_process(path):
    names = [f"gemm_bf16_nt_{m}x16x32" for m in range(8, 2008)]

    def four_threads():
        barrier = threading.Barrier(4)

        def record_all(_):
            barrier.wait()
            for name in names:
                record_problem(str(path), name)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(record_all, range(4)))

    call()
    in_forks(four_threads, 3)
    assert sorted(path.read_text().splitlines()) == sorted([FIRST, *names[1:] * 3])


def test_a_last_line_with_no_end_is_kept_apart(path):
    path.write_text("gemm_bf16_nn_1x2x3")
    call()
    assert path.read_text() == f"gemm_bf16_nn_1x2x3\n{FIRST}\n"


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
            record_problem(str(path), "gemm_bf16_nt_9x16x32")

    call()
    in_forks(fill)
    assert path.read_text() == f"{FIRST}\n"


def test_a_process_remembers_only_so_many_problems(monkeypatch, path):
    monkeypatch.setattr(record, "MAX_REMEMBERED", 4)
    monkeypatch.setattr(record, "_done", {})
    for problem in (0, 1, 2, 3, 0, 3, 4, 4, 0):
        record_problem(str(path), problem)
        assert len(record._done) <= 4
    assert path.read_text().split() == list("012340")
