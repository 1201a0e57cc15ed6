"""The layer of experts in `explain`, records, shape files and `bench`."""

import re

import pytest
import torch
from support import packs
from support.experts_layer import operands, outcome
from support.operands import Operands
from support.pretend import pretend_gpu

from quack_aot import batch_invariant, explain, trace_kernel
from quack_aot.bench import experts_bench
from quack_aot.cli import bench_experts
from quack_aot.cli.tune import workload_of
from quack_aot.core.ops import OPS
from quack_aot.testing import tensors, timer
from quack_aot.workloads.experts import ExpertsShape
from quack_aot.workloads.shapes import read_shapes
from quack_aot.workloads.suites import experts_decode_suite, experts_suite, mxfp4_experts_suite

pytestmark = packs.on_hopper
needs_grouped_mm = pytest.mark.skipif(torch.__version__ < "2.9", reason="no _grouped_mm on a CPU")
SIZES = {"hidden": 256, "width": 64, "experts": 8, "top_k": 2}
SHEET = "op,M,N,K,batch,top_k\nexperts,300,64,256,8,2\n"


def explained(tokens):
    return explain(tokens, 64, 256, op="experts", batch=8, top_k=2, gpu="h100")


@pytest.mark.parametrize("concat_layout", [False, True])
def test_a_shape_files_row_is_what_a_step_records(stand_in, monkeypatch, tmp_path, concat_layout):
    record, sheet = tmp_path / "shapes.txt", tmp_path / "shapes.csv"
    monkeypatch.setenv("QUACK_AOT_RECORD", str(record))
    outcome(operands(Operands("cpu"), 300, **SIZES), concat_layout=concat_layout)
    sheet.write_text(SHEET)
    assert len(read_shapes(sheet)) == 6 and set(read_shapes(sheet)) == set(read_shapes(record))
    assert set(workload_of(sheet, list(OPS)).calls) == set(map(str, read_shapes(record)))


@pytest.mark.parametrize("title", ["Top K", "topk", "top-k"])
def test_top_k_may_be_spelt_otherwise(tmp_path, title):
    own, other = tmp_path / "own.csv", tmp_path / "other.csv"
    own.write_text(SHEET)
    other.write_text(SHEET.replace("top_k", title))
    assert read_shapes(other, pytest.fail) == read_shapes(own)


def test_a_shape_file_names_what_it_cannot_use(tmp_path):
    sheet, said = tmp_path / "shapes.csv", []
    sheet.write_text("op,M,N,K,batch,top_k,layout\nexperts,8,8,8,2,1,nn\ngemm,8,8,8,1,2,\n")
    assert len(read_shapes(sheet, said.append)) == 7
    assert "'layout'" in str(said) and "'top_k'" in str(said)
    for cell, message in (("", "this row has no top_k"), ("0", "at least 1")):
        sheet.write_text(SHEET.replace(",2\n", f",{cell}\n"))
        with pytest.raises(ValueError, match=f"line 2.*{message}"):
            read_shapes(sheet)


@needs_grouped_mm
def test_bench_times_each_gemm_of_a_shape_files_row(pretended, command, tmp_path):
    (sheet := tmp_path / "shapes.csv").write_text(SHEET)
    printed = command("bench --shapes", sheet, "--csv", tmp_path / "out.csv")
    configs = re.findall(r"persistent_\S+", printed)
    assert configs == [str(x.choice.config) for x in explained(300).gemms.values()]
    assert read_shapes(tmp_path / "out.csv") == read_shapes(sheet)


@pytest.mark.parametrize("tokens", [4, 300])
def test_explain_names_the_kernels_of_a_step(stand_in, tokens):
    with trace_kernel("step") as launches:
        outcome(operands(Operands("cpu"), tokens, **SIZES))
    found = explained(tokens)
    named = [*found.decode_kernels, *(x.choice.kernel.name for x in found.gemms.values())]
    main = [x.kernel for x in launches if re.search("_(nt|nn|tn)_", x.kernel)]
    assert len(named) == 6 and sorted(named) == sorted(main)
    assert ("few tokens" in str(found)) == (tokens == 4)
    with batch_invariant():
        assert not explained(tokens).decode_kernels


def test_explain_from_the_command_line_and_its_errors(command):
    printed = command("explain -m 300 -n 64 -k 256 --batch 8 --top-k 2 --gpu h100")
    assert printed == f"{explained(300)}\n" and "300 x 256 x 64, 2 of 8" in printed
    with pytest.raises(ValueError, match="top_k must be an int"):
        explain(8, 8, 8, op="experts", gpu="h100")
    with pytest.raises(ValueError, match='only op="experts"'):
        explain(8, 8, 8, top_k=2, gpu="h100")
    with pytest.raises(ValueError, match="split_k is 2, but experts takes only"):
        explain(8, 8, 8, op="experts", top_k=1, split_k=2, gpu="h100")


@pytest.mark.parametrize("shape", experts_suite(), ids=str)
def test_the_benchmarks_routings(monkeypatch, shape):
    monkeypatch.setattr(tensors, "DEVICE", "cpu")
    torch.manual_seed(0)
    shape = shape._replace(tokens=2048)
    for skew, most in ((experts_bench.EVEN, 1.4), (experts_bench.SKEWED, 3.02)):
        index = experts_bench.random_routing(shape, skew)
        assert (index.sort().values.diff() > 0).all()
        assert skew <= index.flatten().bincount().max() * shape.experts / index.numel() < most


def test_the_suites_have_the_models_sizes():
    assert ExpertsShape(16_384, 4096, 14_336, 8, 2) in experts_suite()
    assert ExpertsShape(16, 2048, 768, 128, 8) in experts_decode_suite()
    assert set(mxfp4_experts_suite()) < set(experts_decode_suite())
    assert ExpertsShape(24_576, 1536, 256, 128, 8).training_flops == 18 * 24_576 * 8 * 1536 * 256


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=needs_grouped_mm),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def tiny_suites(request, monkeypatch):
    if request.param == "cpu":
        pretend_gpu(monkeypatch)
    shape, effort = ExpertsShape(48, 64, 32, 8, 2), timer.Effort(graph_us=0.01, rounds=1)
    monkeypatch.setattr(bench_experts, "experts_suite", lambda: [shape])
    monkeypatch.setattr(bench_experts, "experts_decode_suite", lambda: [shape._replace(tokens=8)])
    monkeypatch.setattr(bench_experts, "mxfp4_experts_suite", lambda: [shape._replace(tokens=2)])
    for name in ("SUSTAINED", "BENCHMARK"):
        monkeypatch.setattr(experts_bench, name, effort)


def test_bench_checks_and_times_both_suites(tiny_suites, command):
    printed = command("bench --suite experts,experts-decode")
    rows = re.findall(r"^(\d+) x 64 x 32, 2 of 8(?:, (even|largest 3x))? +right", printed, re.M)
    assert rows == [("48", "even"), ("48", "largest 3x"), ("8", ""), ("2", "")]
    assert "TFLOP/s" in printed and "TB/s" in printed


def test_bench_fails_on_a_wrong_result(tiny_suites, command, monkeypatch):
    ours = experts_bench.SIDES["ours"]
    monkeypatch.setitem(experts_bench.SIDES, "ours", lambda *given: 1.05 * ours(*given))
    assert "wrong results on 8 x 64 x 32" in command("bench --suite experts-decode")
