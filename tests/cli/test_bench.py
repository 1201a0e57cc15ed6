import csv
import json
import weakref
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from support import fake_cublaslt, packs, pretend

from quack_aot.bench import gemm_bench as bench
from quack_aot.bench import host, plots
from quack_aot.bench.suites import suite_shapes
from quack_aot.cli.bench import run_shapes
from quack_aot.cli.bench_steps import print_new_size_times
from quack_aot.core.errors import QuackError
from quack_aot.core.problem import GemmProblem
from quack_aot.core.rows import RowProblem
from quack_aot.runtime.launch import prepare
from quack_aot.testing.gemm_trial import GemmTrial
from quack_aot.testing.trials import trial_of
from quack_aot.workloads.shapes import read_shapes, read_workload

GEMMS = [
    "gemm_bf16_nt_16x64x128",
    "gemm_bf16_nn_24x64x128_general",
    "gemm_fp16_tn_24x63x128_l3_general",
    "gemm_gated_bf16_nt_16x64x128",
    "gemm_act_fp16_nt_16x64x128_l2_general",
    "gemm_dgated_bf16_nn_16x64x128_general",
]
ROWS = ["rows_softmax_bf16_aligned_4x64_r2_w2_s0", "rows_rmsnorm_fp16_general_4x64_r4_w4_s0"]
FAR = "rows_rmsnorm_fp16_general_4x64_r6_w4_s0"


@pytest.fixture(autouse=True)
def in_a_new_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def record(*names):
    Path("record").write_text("".join(f"{x}\n" for x in names))


def texts(path):
    return {x.text for x in ElementTree.parse(path).findall(".//{*}text")}


has_rivals = pytest.mark.skipif(torch.__version__ < "2.8", reason="it has no such GEMMs to time")


@has_rivals
@pytest.mark.parametrize("where", ["pretended", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bench_runs_every_kind_of_recorded_problem(command, request, monkeypatch, where):
    if where == "pretended":
        request.getfixturevalue(where)
        monkeypatch.setattr(torch, "mm", lambda a, b, **_: a @ b)  # the CPU has no out_dtype
    record(*GEMMS, *ROWS, FAR, *GEMMS)
    printed = command("bench --shapes record --csv x.csv --json x.json")

    assert f"{FAR} is timed as the nearest that bench can make, {ROWS[1]}" in printed
    saved = json.loads(Path("x.json").read_text())
    assert [x["problem"] for x in saved["rows"]] == GEMMS + ROWS and not saved["not_run"]
    assert all(x["right"] is True and x["our_us"] > 0 for x in saved["rows"])
    assert list(map(str, read_shapes("x.csv", pytest.fail))) == GEMMS + ROWS


def test_bench_weighs_the_shapes_by_their_calls(command, pretended):
    calls = {GEMMS[0]: 3000, ROWS[0]: 1000}
    record(*(f"{x} {count}" for x, count in calls.items()), "elapsed_ms 1000")
    printed = command("bench --shapes record --csv x.csv --json x.json")

    gemm, softmax = json.loads(Path("x.json").read_text())["rows"]
    ours_ms = 3 * gemm["our_us"] + softmax["our_us"]
    theirs_ms = 3 * gemm["cublas_us"] + softmax["eager_us"]
    gap_ms, run_ms = abs(theirs_ms - ours_ms), 1000 - ours_ms + theirs_ms
    assert gap_ms and f"4,000 calls of these shapes take {ours_ms:.2f} ms" in printed
    assert f"{gap_ms:.2f} ms {'less' if ours_ms < theirs_ms else 'more'}" in printed
    assert f"{gap_ms / theirs_ms:.1%} of their time and {gap_ms / run_ms:.1%} of the" in printed
    assert read_workload("x.csv", pytest.fail).renamed(str).calls == calls
    record(*calls)
    assert "workload" not in command("bench --shapes record")


def test_bench_takes_a_batch_and_names_what_it_ignores(command, pretended):
    Path("in.csv").write_text("B,M,N,K,q_dtype_w\n3, 16, 64, 128,torch.int8\n")
    printed = command("bench --shapes in.csv")
    assert printed.splitlines()[0] == "in.csv: ignored the column 'q_dtype_w'"
    assert "gemm_bf16_nt_16x64x128_l3 " in printed


SIDES = [
    "grouped_bf16_nt_40x64x128_l3_gather",
    "grouped_fp16_nn_40x63x70_l3_general",
    "grouped_bf16_tn_64x32x100_l4_gather",
    "grouped_bf16_tn_64x32x96",
    "grouped_gated_bf16_nt_40x64x128_l3",
    "grouped_dact_bf16_nn_40x64x128_general",
    "gather_gated_bf16_nn_40x64x128_l3_general",
    "gather_colvec_dgated_bf16_nn_40x64x128_l3_general",
    "gather_colvec_dact_fp16_nt_40x64x128_general",
    "gather_gated_bf16_nt_40x64x128_l3",
    "gather_bf16_tn_64x32x96_l4",
    "gather_transposed_bf16_tn_64x32x96_l4",
    "scaled_bf16_nt_24x64x272",
    "scaled_fp16_nt_24x130x300_l2_general_blocks",
    "scaled_grouped_bf16_nt_40x64x256_l3_blocks",
    "fp8_fast_bf16_nt_24x64x272",
    "w4_int4_bf16_nt_24x72x288",
    "w4_mxfp4_grouped_bf16_nt_40x64x256_l3",
    "fp8_lines_bf16_nt_24x144x272",
    "fp8_blocks_grouped_gated_bf16_nt_40x64x256_l3",
]


@packs.on_hopper
@has_rivals
@pytest.mark.parametrize("where", ["pretended", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bench_runs_groups_and_fp8(command, request, monkeypatch, where):
    if where == "pretended":
        request.getfixturevalue(where)
        for name in ("_scaled_mm", "_scaled_grouped_mm"):  # they take no such scales on the CPU
            monkeypatch.setattr(torch, name, lambda *_, **__: torch.ones(1))
    record(*SIDES)
    command("bench --shapes record --csv x.csv --json x.json")
    rows = json.loads(Path("x.json").read_text())["rows"]
    assert [x["problem"] for x in rows if x["right"]] == SIDES
    assert list(map(str, read_shapes("x.csv", pytest.fail))) == SIDES


def test_the_plot_has_each_shape_and_rival(command, pretended, monkeypatch):
    drawn = []
    monkeypatch.setattr(bench, "compile_now", lambda function, *_: (function, 1.0))
    monkeypatch.setattr("quack_aot.bench.report.save_ratios", lambda *x: drawn.extend(x[2]))
    record(GEMMS[0], GEMMS[4])
    command("bench --shapes record --compile --plot x.svg")
    assert drawn == [
        ("gemm", GEMMS[0], {"cuBLAS": 0.5, "torch.compile": 1.5}),
        ("fused", GEMMS[4], {"eager PyTorch": 0.5, "torch.compile": 1.5}),
    ]


@pytest.fixture
def lt(pretended, monkeypatch, tmp_path_factory):
    return fake_cublaslt.FakeLt(monkeypatch, tmp_path_factory)


def words(printed):
    return [" ".join(x.split()) for x in printed.splitlines()]


def test_cublaslt_has_its_columns_only_when_asked_for(command, lt):
    record(GEMMS[0], GEMMS[2], GEMMS[3], ROWS[0])
    assert "Lt" not in command("bench --shapes record --csv old.csv")
    lines = words(
        command("bench --shapes record --cublaslt --csv x.csv --json x.json --plot x.svg")
    )

    names = [f"cublaslt_{x}" for x in ("us", "rank", "exact", "offered")]
    old, new = (list(csv.reader(Path(x).read_text().splitlines())) for x in ("old.csv", "x.csv"))
    assert [x[:-4] for x in new] == old
    assert [x[-4:] for x in new] == [names, *[["30.00", "1", "2", "5"]] * 2, *[[""] * 4] * 2]
    saved = json.loads(Path("x.json").read_text())
    assert [saved["rows"][0][x] for x in names] == [30, 1, 2, 5] and saved["cublaslt"] == "13.1.2"
    assert "cuBLASLt" in texts("x.svg") and len(read_shapes("x.csv", pytest.fail)) == 4

    assert any(x.startswith(f"gemm {GEMMS[0]} exact 10.0 20.0 0.50 30.0 1.50 1/5 ") for x in lines)
    assert any(x.startswith(f"fused {GEMMS[3]}") and " - - - " in x for x in lines)
    assert "cuBLASLt: only 2 of 5 ran and were exact" in lines


def test_each_rival_has_its_means_over_the_shapes_that_it_ran(command, lt, monkeypatch):
    def time_calls(calls, *_, **__):
        lt_us = next(times) if "baseline" in calls else 1.0
        return {
            x: {"baseline": 20.0, "cublaslt": lt_us, "compiled": 30.0}.get(x, 10.0) for x in calls
        }

    times = iter([5.0, 80.0, None])
    monkeypatch.setattr(bench, "time_calls", time_calls)
    monkeypatch.setattr(bench, "compile_now", lambda function, *_: (function, 1.0))
    record(GEMMS[0], GEMMS[2], GEMMS[3])
    lines = words(command("bench --shapes record --cublaslt --compile"))
    for title, row in (
        ("cuBLASLt's best candidate", "2 1 2.000 0.50 8.00"),
        ("The faster of that and cuBLAS", "2 1 1.000 0.50 2.00"),
    ):
        assert lines[lines.index(f"{title}, over ours") + 2 :][:2] == [f"gemm {row}", f"all {row}"]
    assert lines[-1] == "all 3 0 3.000 3.00 3.00"


def test_columns_stay_apart_whatever_they_hold(lt, monkeypatch, capsys):
    label, rows = "a-regime-with-a-long-name", RowProblem.parse(ROWS[0])
    names = GEMMS[0], GEMMS[2]  # every torch has a rival for these
    gemms = [(label, GemmProblem.parse(x)) for x in names]
    monkeypatch.setattr(bench, "time_calls", lambda calls, *_, **__: dict.fromkeys(calls, 1e9))
    run_shapes([*gemms, (label, rows), ("rows", rows)], bench.Conditions(cublaslt=True))
    lines = capsys.readouterr().out.splitlines()
    own = [x for x in lines if x.startswith(label)]
    assert [x.split()[:2] for x in own] == [[label, x] for x in (*names, "2", "2", "2", "softmax")]
    assert own[0].split()[2:8] == ["exact", *["1000000000.0"] * 2, "1.00", "1000000000.0", "1.00"]
    (titles,) = (x for x in lines if " problem " in x)
    assert {x.index("exact") for x in own[:2]} == {titles.index("check")}


def test_a_shape_with_no_exact_candidate_has_no_time(command, lt):
    lt.offer(fake_cublaslt.WRONG)
    printed = command("bench -m 8 -n 16 -k 64 --cublaslt --json x.json")
    assert "only 0 of 1 ran and were exact" in printed
    assert json.loads(Path("x.json").read_text())["rows"][0]["cublaslt_us"] is None


def test_the_check_and_past_graphs_give_their_memory_back_before_a_race(pretended, monkeypatch):
    trial, events = trial_of(GemmProblem.parse(GEMMS[0])), []
    held = [*trial.exact.operands.values(), trial.exact.expected["out"].value]
    checked = [weakref.ref(x.untyped_storage()) for x in held]
    del held
    assert all(x() is not None for x in checked)

    def empty_cache():
        events.append(f"emptied, with {sum(x() is not None for x in checked)} held")

    monkeypatch.setattr(torch.cuda, "empty_cache", empty_cache)
    monkeypatch.setattr(pretend.GraphTimer, "renew_pool", lambda _: events.append("renewed"))
    monkeypatch.setattr(pretend.GraphTimer, "capture", lambda *_: events.append("captured") or 1.0)
    bench.run(trial, bench.Conditions())
    assert events == ["renewed", "emptied, with 0 held", "captured", "captured"]


def test_every_takes_each_nth_shape(command, pretended):
    record(*(f"gemm_bf16_nt_{m}x16x64" for m in range(1, 8)))
    command("bench --shapes record --every 3 --json x.json")
    assert [x["m"] for x in json.loads(Path("x.json").read_text())["rows"]] == [1, 4, 7]


def test_each_timed_call_on_new_sizes_is_planned_afresh(driver, stand_in, monkeypatch, capsys):
    pretend.pretend_gpu(monkeypatch)
    monkeypatch.setattr(host, "CALLS", 20)
    monkeypatch.setattr(host, "WIDTH", 64)
    host.growing_n_us()
    assert prepare.cache_info()[:2] == (0, 20) and len(driver.launches) >= 2 * 20

    print_new_size_times()
    rivals = [line.split("; ")[1].split()[0] for line in capsys.readouterr().out.splitlines()]
    assert rivals == ["torch.mm", "torch.mm", "torch.bmm", "F.rms_norm"]


def test_a_plots_text_stays_text():
    rows = [("<g>", r"$\frac$", {"_a": 0.5}), ("", "b", {"_a": 9.0, "c": 1.0})]
    plots.save_ratios(Path("x.svg"), "$1 & $2", rows)
    assert texts("x.svg") >= {"<g>", r"$\frac$", "_a", "b", "c", "$1 & $2"}


def failing_on_m_of_24(monkeypatch, error):
    def is_right(self, *_, **__):
        self.exact = None
        if self.problem.m == 24 and error:
            raise error
        return self.problem.m != 24

    monkeypatch.setattr(GemmTrial, "is_right", is_right)
    record(GEMMS[0], "gemm_bf16_nt_24x64x128", "gemm_bf16_nt_32x64x128")


@pytest.mark.parametrize(
    ("error", "ending", "kept"),
    [
        (torch.OutOfMemoryError(), "could not run gemm_bf16_nt_24x64x128", [16, 32]),
        (None, "wrong results on gemm_bf16_nt_24x64x128", [16, 24, 32]),
        (KeyboardInterrupt(), "130", [16]),
    ],
)
def test_a_run_that_fails_keeps_its_rows(command, pretended, monkeypatch, error, ending, kept):
    failing_on_m_of_24(monkeypatch, error)
    assert ending in str(command("bench --shapes record --csv x.csv --json x.json --plot x.svg"))
    assert [x["m"] for x in json.loads(Path("x.json").read_text())["rows"]] == kept
    assert [int(x["m"]) for x in csv.DictReader(Path("x.csv").read_text().splitlines())] == kept
    assert GEMMS[0] in texts("x.svg")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--shapes none", "No such file"),
        ("--shapes record --dtype fp16", "from the file alone"),
        ("--shapes record --op softmax", "record has no softmax"),
        ("--shapes record --csv ./record", "record is named twice"),
        ("--shapes record --csv old.csv --json no/x.json", "No such file"),
        ("--shapes record --json x.json --plot x.doc", "must end in one of .svg, .png, .pdf"),
        ("--shapes record --csv old.csv --json x.json", "bench needs a GPU"),
        ("--suite swiglu,rows,host --cublaslt", "--cublaslt times plain GEMMs"),
        ("--suite decode --M 8 --N 8 --K 8", "--suite has its own shapes"),
        ("--suite decode --layout tn", "describe the GEMM of --M, --N and --K"),
        ("--batch 4", "describe the GEMM of --M, --N and --K"),
        ("--suite host --json x.json", "--suite host has none"),
        ("--M 2000000000 --N 2000000000 --K 8", "which no GPU holds"),
    ],
)
def test_a_mistake_is_found_before_the_gpu_and_spoils_no_file(command, no_gpu, line, message):
    record(GEMMS[0])
    Path("old.csv").write_text("old")
    assert message in command(f"bench {line}")
    assert {x.name: x.read_text() for x in Path().iterdir()} == {
        "record": f"{GEMMS[0]}\n",
        "old.csv": "old",
    }


def test_a_plot_without_matplotlib_names_the_extra(command, no_gpu, monkeypatch):
    monkeypatch.setattr(plots, "can_plot", lambda: False)
    assert "pip install 'quack-aot[plot]'" in command("bench --plot x.svg")


@pytest.mark.parametrize(
    ("name", "lack"),
    [
        ("grouped_bf16_nt_64x64x64_l2", "groups"),
        ("gemm_bf16_nt_64x64x64_general", "an fp32 result"),
    ],
)
def test_an_old_torch_is_named_as_the_cause(monkeypatch, name, lack):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.7.1"))
    trial = trial_of(GemmProblem.parse(name))
    trial.sets = []
    with pytest.raises(QuackError, match=rf"torch 2\.7\.1 has no GEMM with {lack}.*2\.8"):
        trial.baseline()


@pytest.mark.parametrize(
    ("form", "others"), [("gemm", ["two GEMMs"]), ("fp8_blocks", []), ("fp8_fast", [])]
)
def test_only_a_gated_16_bit_weight_is_also_timed_as_two_gemms(pretended, form, others):
    trial = trial_of(GemmProblem.parse(f"{form}_gated_bf16_nt_16x256x128"))
    assert list(trial.other_baselines()) == others


def test_the_cliffs_are_a_suite_that_all_leaves_out(pretended):
    cliffs = {x for _, x in suite_shapes(["cliffs"], "bf16")}
    assert len(cliffs) == 11 and not cliffs & {x for _, x in suite_shapes(["all"], "bf16")}
    thin = GemmProblem.dense(1, 2049, 1025, layout="nn"), RowProblem.plain("softmax", 64, 3)
    run_shapes([("cliffs", x) for x in thin], csv=Path("times.csv"))
    rows = csv.DictReader(Path("times.csv").read_text().splitlines())
    assert [(x["config"], x["right"]) for x in rows] == [("direct", "True"), ("short", "True")]
