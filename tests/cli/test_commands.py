import csv

import pytest
import torch
from support import packs
from support.fake_driver import Card

import quack_aot
from quack_aot.bench import row_bench
from quack_aot.cli.tune import workload_of
from quack_aot.core.ops import OPS
from quack_aot.core.rows import KINDS


def test_with_no_gpu_the_demo_says_so_and_shows_an_h100s_kernels(command, no_gpu):
    first, _, *rows = command("demo").splitlines()
    assert "no GPU" in first and "H100" in first
    assert len(rows) == 5
    for row in rows:
        assert f"gemm_bf16_nt_{row.split()[-1].partition('+')[0]}" in packs.shipped().kernels


def test_info_says_which_table_each_gpu_gets(command, driver, monkeypatch):
    driver.cards[1:] = [
        Card(name="NVIDIA H100 PCIe", gpcs=(18, 16, 16, 16, 16, 16, 16)),
        Card(capability=(7, 5)),
    ]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    lines = command("info").splitlines()[-6:]
    own, borrowed, unsupported = lines[::2]

    assert own.endswith("has its own table")
    assert "H100 PCIe with 114 SMs, has no table, and uses the nearest: NVIDIA H" in borrowed
    assert "cannot be used" in unsupported and "7.5" in unsupported
    assert lines[1] == lines[3] == "  patch: takes over at every size"
    assert lines[5].startswith("  patch: The NVIDIA H100 80GB HBM3 is left to PyTorch")


def test_info_lists_every_kernel(command, no_gpu):
    printed = command("info --kernels")
    assert all(f"  {name}: " in printed for name in packs.shipped().kernels)


def test_explain_shows_a_splits_scratch(command):
    printed = command("explain --M 16 --N 128 --K 16384 --split-k 32 --dtype fp16 --gpu h100")
    assert printed.startswith("gemm_fp16_nt_16x128x16384 on NVIDIA H100")
    assert "parts of K 32" in printed and "scratch    0 " not in printed


def test_explain_takes_an_op_on_rows(command):
    printed = command("explain --op softmax --M 8 --N 50257 --dtype fp16 --gpu h100")
    assert printed.startswith("rows_softmax_fp16_odd_8x50257") and "parts of K" not in printed


def test_explain_takes_a_fused_epilogue_in_its_own_layout(command):
    printed = command("explain --M 4096 --N 4096 --K 1024 --epilogue dgated --gpu h100")
    assert printed.startswith("gemm_dgated_bf16_nn_4096x4096x1024") and "repack" not in printed
    assert "repack" in command("explain -m 64 -n 64 -k 64 --epilogue act --layout nn --gpu h100")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bench --M 8 --N 8 --K 8", "bench needs a GPU"),
        ("bench --M 8", "a shape needs all of --M, --N and --K"),
        ("bench --suite huge", "--suite names 'huge'"),
        ("bench --op softmax --M 8 --N 8", "bench needs a GPU"),
        ("bench --op softmax --M 8 --N 8 --K 8", "the shape of an --op is just --M and --N"),
        ("bench --op softmax --suite rows-backward", "--suite rows-backward has no softmax"),
        ("bench --suite rows --regret", "the ops on rows take only --compile"),
        ("explain --M 8 --N 8 --K 8", "explain without --gpu needs a GPU"),
        ("explain --M 8 --N 8 --K 8 --gpu b200", "gpu is 'b200'"),
        ("explain --op softmax --M 8 --N 8 --K 8", "the shape of an --op is just --M and --N"),
        ("verify", "verify needs a GPU"),
        ("measure", "measure needs a GPU"),
        ("space --arch sm_75", "--arch is 'sm_75'"),
        ("prune --gpu h100", "gpu is 'h100'; the cards in tables are none"),
        ("compile", "run `quack-aot prune`"),
        ("bake", "tables has no table for sm_90a"),
    ],
)
def test_a_mistake_gets_a_message(command, no_gpu, monkeypatch, tmp_path, line, message):
    monkeypatch.chdir(tmp_path)
    assert message in command(line)


@pytest.mark.gpu
def test_the_demo_checks_and_times(command):
    assert command("demo").count(" exact ") == 5


@pytest.mark.gpu
def test_bench_writes_its_rows(command, tmp_path):
    command("bench --M 72 --N 264 --K 520 --batch 3 --layout tn --regret --csv", tmp_path / "x.csv")
    (row,) = csv.DictReader((tmp_path / "x.csv").read_text().splitlines())
    assert (row["m"], row["batch"], row["layout"], row["right"]) == ("72", "3", "tn", "True")
    assert row["best_config"] and min(float(row[x]) for x in ("cublas_us", "our_us")) > 0


@pytest.mark.gpu
@pytest.mark.parametrize("epilogue", ["act", "gated", "dact", "dgated"])
def test_bench_checks_a_fused_gemm(command, epilogue):
    assert " exact " in command(f"bench --M 72 --N 272 --K 520 --invariant --epilogue {epilogue}")


@pytest.mark.gpu
@pytest.mark.parametrize("op", KINDS)
def test_bench_checks_an_op_on_rows(command, tmp_path, op):
    command(f"bench --op {op} --M 72 --N 769 --csv", tmp_path / "x.csv")
    (row,) = csv.DictReader((tmp_path / "x.csv").read_text().splitlines())
    assert (row["op"], row["rows"], row["n"], row["right"]) == (op, "72", "769", "True")
    assert min(float(row[x]) for x in ("our_us", "eager_us")) > 0


@pytest.mark.gpu
def test_bench_checks_linear_cross_entropy(command, monkeypatch):
    monkeypatch.setattr(row_bench, "LOSS_SIZES", (5000, 256, 1001))
    *_, eager, ours = command("bench --suite linear-loss").splitlines()
    assert eager.startswith("eager") and ours.startswith("ours")


def test_tune_takes_from_a_csv_what_the_same_calls_record(stand_in, monkeypatch, tmp_path, capsys):
    def empty(*shape):
        return torch.empty(shape, dtype=torch.bfloat16)

    record, sheet = tmp_path / "shapes.txt", tmp_path / "shapes.csv"
    monkeypatch.setenv("QUACK_AOT_RECORD", str(record))
    quack_aot.gemm(empty(1, 768), empty(768, 50257))
    quack_aot.gemm(empty(8192, 4, 4), empty(8192, 4, 4))
    quack_aot.softmax(empty(1000, 3))
    quack_aot.gemm_act(empty(16, 512), empty(512, 256), activation="relu", store_preact=False)
    quack_aot.gemm_act(empty(256, 512), empty(512, 256), activation="relu", store_preact=False)
    quack_aot.gemm(empty(2, 768), empty(768, 512))
    sheet.write_text(
        "op,M,N,K,batch,layout,epilogue\n,1,50257,768,,nn\n,4,4,4,8192,nn\nsoftmax,1000,3\n"
        ",16,256,512,,nn,act\n,256,256,512,,nn,act\n,2,512,768,,nn\n"
    )
    tuned = "nn_16x256x512_general", "nn_2x512x768"
    expected = {"gemm_act_bf16_nt_256x256x512", *(f"gemm_bf16_{x}" for x in tuned)}
    for path in record, sheet:
        assert set(workload_of(path, list(OPS)).calls) == expected
    (said,) = capsys.readouterr().out.splitlines()
    assert all(x in said for x in ("1x50257x768", "4x4x4", "1000x3", "no tuned kernel"))

    record.write_text("gemm_bf16_nn_1x50257x768_general 5\n")  # as with a padded weight
    assert workload_of(record, ["gemm"]).calls == {"gemm_bf16_nn_1x50257x768_general": 5}


@pytest.mark.parametrize("target", ["", "layers:f"])
def test_tune_names_what_it_ignores(command, no_gpu, capsys, monkeypatch, tmp_path, target):
    monkeypatch.chdir(tmp_path)
    text = "M,N,K,op,epilogue,q_dtype_w\n8,16,32,,act,torch.int8\n8,16,,softmax\n"
    (tmp_path / "in.csv").write_text(text)
    assert "tune needs a GPU" in command(f"tune {target} --shapes in.csv --cache cache")
    for_a_function = [
        "in.csv: a function is tuned on GEMMs, so this ignored "
        "rows_softmax_bf16_aligned_8x16_r2_w2_s0",
        "in.csv: a function gets plain A and B, without the epilogue, groups or FP8 of "
        "gemm_act_bf16_nt_8x16x32",
    ]
    assert capsys.readouterr().out.splitlines() == [
        "in.csv: ignored the column 'q_dtype_w'",
        *(for_a_function if target else []),
    ]


@pytest.mark.parametrize(
    ("line", "count", "message"),
    [
        ("tune --budget", 100_000, "is over 4096 characters"),
        ("tune --budget", 4000, "it takes a time such as 90s"),
        ("bench --N 8 --K 8 --M", 4000, "it must be from 1 to"),
    ],
)
def test_a_huge_argument_gets_a_short_error(command, line, count, message):
    error = command(line, "9" * count)
    assert message in error and len(error) < 1100
