import subprocess
import sys
from importlib import resources
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quack_aot import explain
from quack_aot.core.epilogues import EPILOGUES
from quack_aot.core.problem import GemmProblem
from quack_aot.core.rows import RowProblem
from quack_aot.planning.gemm.call import MAX_SIZE
from quack_aot.workloads import shapes, sheet
from quack_aot.workloads.suites import benchmark_suite, fused_suite

TWO = [GemmProblem(16, 4096, 14336), GemmProblem(512, 32000, 768)]
RECORDED = [
    GemmProblem(16, 4096, 512),
    GemmProblem(7, 4096, 512, 3, "fp16", "tn", False),
    GemmProblem(64, 512, 128, epilogue="dgated", layout="nn", plain_store=False),
    RowProblem.general("rmsnorm", 8, 4096),
]


@pytest.fixture
def said():
    return []


@pytest.fixture
def read(tmp_path, monkeypatch, said):
    monkeypatch.chdir(tmp_path)

    def read(text):
        path = Path("shapes")
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return shapes.read_shapes(path, said.append)

    return read


@pytest.mark.parametrize(
    "text",
    [
        "M,N,K\n16,4096,14336\n512,32000,768\n",
        "16,4096,14336\n512,32000,768\n16,4096,14336",
        "\ufeffk;note;m;n\r\n14336;a, b;16;4096\r\n768;;512;32000\r\n",
        "m\tn\tk\r16\t4096\t14336\r512\t32000\t768\r",
        "My shapes,,\n,,\n\n M , N , K \n16, 4096, 14336\n\n512, 32000, 768\n,,\n",
        "Our shapes\n\n16 4096  14336\n512 32000 768\n",
        "M N K\n16 4096 14336\n512 32000 768\n",
        "sep=;\nM (tokens);N;K\n16,0;4096,00;14336\n512;32000;768\n",
        ",m,n,k\n0,16.0,4096.0,14336.0\n1,512.000,32000.0,768.0\n",
        'm,n,k\n16,"4,096","14,336"\n512,"32,000",768\n',
        "m;n;k\n16;4.096;14.336\n512;32.000;768\n",
        "16\t4,096\t14,336\n512\t32,000\t768\n",
        "m;n;k\n16;4\xa0096;14'336\n512;32_000;768\n",
        "# m,n,k\n1.600000e+01,4.096000e+03,1.433600e+04\n# big\n512,32000,768\n",
        "name,m,n,k\na,16,4096,14336\nb,512,32000,768\nTotal,528,36096,15104\n",
        "m,n,k\n16,4096,14336\nk,n,m\n768,32000,512\n",
        'layer,m,n,k\n"down\nproj",16,4096,14336\nThe head:,,,\n#2,512,32000,768',
        "m,n,k,op,batch,dtype,layout\n16,4096,14336,down,,,\n512,32000,768,head,1,BFloat16,NT\n",
        "m,n,k,note\n16,4096,14336,caf\xe9\n512,32000,768\n".encode("cp1252"),
    ],
)
def test_a_csv_reads_the_same_however_it_was_saved(read, text):
    assert read(text) == TWO


@pytest.mark.parametrize(
    "name",
    ["B", "L", "bs", "batch_size", "Batch Size", "batchCount", "num-batches", "L (batch)"],
)
def test_a_batch_goes_by_many_names(read, said, name):
    assert read(f"{name},M,N,K\n16, 1, 1280, 8192\n") == [GemmProblem(1, 1280, 8192, 16)]
    assert said == []


@pytest.mark.parametrize("name", ["type", "precision", "Data Type", "in_dtype", "a_dtype"])
def test_a_dtype_goes_by_many_names(read, said, name):
    assert read(f"M,N,K,{name}\n8,8,8,torch.float16\n") == [GemmProblem(8, 8, 8, dtype="fp16")]
    assert said == []


@pytest.mark.parametrize(
    "text",
    [
        "B,L,m,n,k,a_dtype,b_dtype\n2,2.0,8,16,32,half,FP16\n,2,8,16,32,fp16,\n",
        "# dtype B M N K\nfp16 2 8 16 32\ndtype B K N M\nfp16 2 32 16 8\n",
        "| L | M | N | K | dtype |\n|---|--:|---|---|---|\n| 2 | 8 | 16 | 32 | fp16 |\n",
        "op,b,m,n,k,dtype,,\ngemm,2,8,16,32,fp16,,\n# and again\nk,n,m,l,type\n32,16,8,2,fp16\n",
        "Llama 3.1 8B\nm,n,k,bs,dtype\n8,16,32,2,fp16\nm,n,k,bs,dtype\n8,16,32,2,fp16\n",
    ],
)
def test_a_file_that_loses_nothing_gets_no_remark(read, said, text):
    assert read(text) == [GemmProblem(8, 16, 32, 2, "fp16")]
    assert said == []


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("M,N,K,q_dtype_w\n8,16,32,torch.int8", " 'q_dtype_w'"),
        ("M,N,K,transA,Out Type,config\n8,16,32,T,fp32,x", "s 'transA', 'Out Type', 'config'"),
        ("A,B,M,N,K\n3,4,8,16,32", "s 'A', 'B'"),
        ("B,M,N,K\n32x16,8,16,32", " 'B'"),
        ("B,M,N,K,type\nint8,8,16,32,qkv", "s 'B', 'type'"),
        ("L (layers),M,N,K\n80,8,16,32", " 'L (layers)'"),
        ("batch_size,seq_len,M,N,K\n2,4,8,16,32", "s 'batch_size', 'seq_len'"),
        ("L,batch,M,N,K\n80,1,8,16,32", " 'L'"),
        ("M,N,K,,\n8,16,32,,\n8,16,32,,4", " 5 (no name)"),
        ("M,N,K,x\n8,16,32,1\nM,N,K,y,x\n8,16,32,1,1", "s 'x', 'y'"),
        ("M,N,K,1,2\n8,16,32,5,5", "s '1', '2'"),
        ("layer M N K\nup 8 16 32", " 'layer'"),
    ],
)
def test_each_ignored_column_is_named(read, said, text, names):
    assert read(text) == [GemmProblem(8, 16, 32)]
    assert said == [f"shapes: ignored the column{names}"]


@pytest.mark.parametrize(
    ("column", "cell"),
    [
        *(("batch", 4), ("layout", "tn"), ("epilogue", "act"), ("store", "general")),
        *(("grouped", "true"), ("gather", "yes"), ("fp8", "rows"), ("form", "odd"), ("rows", 9)),
    ],
)
def test_a_cell_that_an_op_on_rows_does_not_take_is_named(read, said, column, cell):
    text = f"op,m,n,k,{column}\nsoftmax,8,64,,\nsoftmax,8,64,-,{cell}\n"
    assert read(text) == [RowProblem.plain("softmax", 8, 64)]
    (remark,) = said
    assert remark.startswith(f"shapes, line 3: ignored the column {column!r}")


@pytest.mark.parametrize(
    ("text", "remark"),
    [
        ("op,m,n,k\nsoftmax,8,16,32\n", "line 2: ignored the column 'op', as a row with a K"),
        ("form,m,n,k\ngeneral,8,16,32\n", "line 2: ignored the column 'form'"),
        ("op,m,n,k\n,8,16,32\nsum,9,9,9\n", "line 3: ignored as a total"),
        ("m,n,k\n8,16,32\n# 9,9,9\n# 7,7,7\n", "lines 3, 4: ignored as a comment"),
        ("op,m,n,k\n,8,16,32\nup;9;9;9\n", "line 3: ignored as a row with no M, N or K"),
        ("op,m,n,k\n,8,16,32\ngemm_bf16_nt_9x9x9,,,\n", "line 3: ignored as a row with no M"),
        ("9x9x9\n8,16,32\n", "line 1: ignored as a title"),
        ("M=9 N=9 K=9\nm,n,k\n8,16,32\n", "line 1: ignored as a title"),
        ("9,9\nm,n,k\n8,16,32\n", "line 1: ignored as a title"),
        ("in size,out size,tokens\n8,16,32\n", "line 1: ignored; with no header, the columns"),
        ("# in,out,tokens\n8,16,32\n", "line 1: ignored; with no header, the columns"),
        ("gemm_bf16_nt_8x16x32\ngemm_bf16_nt_9x9x9_l0\n", "line 2: ignored, as a size of 0"),
        ("gemm_bf16_nt_8x16x32\n# 9,9,9\n", "line 2: ignored as a comment"),
    ],
)
def test_sizes_and_cells_that_are_passed_over_get_their_line(read, said, text, remark):
    assert read(text) == [GemmProblem(8, 16, 32)]
    (only,) = said
    assert only.startswith(f"shapes, {remark}")


@pytest.mark.parametrize(
    ("text", "remark"),
    [
        ("# M N K us\n8 16 32 64\n", "one cell short, so the header's # is taken to be no column"),
        ("us M N K dtype\n64 8 16 32\n", "shorter than the header, whose last columns are taken"),
    ],
)
def test_a_short_row_between_spaces_says_how_it_was_read(read, said, text, remark):
    assert read(text) == [GemmProblem(8, 16, 32)]
    assert said[0] == "shapes: ignored the column 'us'"
    assert said[1].startswith(f"shapes, line 2: {remark}")


def test_remarks_stay_short(read, said):
    names = ",".join(f"{i}{'c' * 100}" for i in range(300))
    read(f"m,n,k,{names}\n8,8,8\n" + "".join(f"# {i},8,8\n" for i in range(1000)))
    assert said[0].endswith("'... and 250 more") and len(said[0]) < 2500
    assert said[1].startswith("shapes, lines 3, 4, 5, 6, 7 and 995 more: ")


def test_a_repeated_row_is_read_by_the_header_above_it(read):
    text = "m,n,k\n8,16,32\nk,n,m\n8,16,32\nm,n,k\n8,16,64\n8,16,32\n"
    assert [x[:3] for x in read(text)] == [(8, 16, 32), (32, 16, 8), (8, 16, 64)]


def test_every_published_result_reads_with_no_remark(said):
    paths = list((Path(__file__).parents[2] / "docs/results").glob("*.csv"))
    assert paths and all(shapes.read_shapes(x, said.append) for x in paths)
    assert said == []


def test_a_csvs_optional_columns(read):
    assert read(
        "m,n,k,batch,dtype,layout,epilogue,store,op,form\n"
        "7,4096,512,3,torch.float16,tn,none,general\n64,512,128,,,,dgated\n"
        "8,4096,,,,,,,rmsnorm,general\n8,1001,512\n8,1001,,,half,,,,softmax\n"
    ) == [
        *RECORDED[1:],
        GemmProblem(8, 1001, 512, plain_store=False),
        RowProblem.plain("softmax", 8, 1001, "fp16"),
    ]


def test_the_shipped_suite_and_published_results_read():
    plain = [x for _, x in benchmark_suite()]
    results = Path(__file__).parents[2] / "docs/results"
    with pytest.warns(match="ignored the column 'regime'"):
        assert shapes.read_shapes(resources.files("quack_aot") / "workloads/gemm.csv") == plain
    assert shapes.read_shapes(results / "h100.csv") == plain
    assert set(shapes.read_shapes(results / "h100-swiglu.csv")) == {x for _, x in fused_suite()}


@pytest.mark.parametrize("epilogue", [None, *EPILOGUES])
@pytest.mark.parametrize("n", [1002, 1000, 1008])
def test_a_row_is_the_problem_that_dispatch_sees(read, epilogue, n):
    (problem,) = read(f"m,n,k,epilogue\n64,{n},128,{epilogue}\n")
    seen = explain(64, n, 128, layout=problem.layout, epilogue=epilogue, gpu="h100").problem
    assert problem == seen


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("m,n,k\n\n8,8,8\n8,x,8\n", "line 4: N is 'x'"),
        ("m,n,k\n8,8\n", "line 2: K is empty"),
        ("m,n,k\n8,8,1.5\n", "line 2: K is '1.5'"),
        ("m,n,k\n8,1.28E+05,8\n", "line 2: N is '1.28E+05'"),
        ("m,n,k\n0,8,8\n", "line 2: M is 0"),
        ("m,n,k\n-8,8,8\n", "line 2: M is -8"),
        ("m;n;k\n8;32.000;8\n", "line 2: N is '32.000'; write 32 or 32000"),
        ("m,n,k\n8,1,280,8\n", "line 2: it has 4 cells, but the header has 3"),
        ("m,n,k,note\n8,4,096,8\n", "line 2: 096 seems to follow a thousands separator"),
        ("8,8,8\n8,8,8,2\n", "line 2: with no header, a row is M, N and K"),
        ("8,8,8\nx,y,z\n", "line 2: M is 'x'"),
        ("N,K,tokens\n8,8,8\n", "line 1: a header must name the columns M, N and K"),
        ("8,8,8\nm,n,k\n", "line 1: it holds sizes, but comes before the header"),
        ("m,n,k,M\n", "line 1: two columns are called m"),
        ('m,n,k,note\n8,8,8,"a\n9,9,9,b\n', "line 2: a quote opens here"),
        ("m,n,k,dtype\n8,8,8,fp32\n", "line 2: dtype is 'fp32'; it takes bf16, fp16"),
        ("m,n,k,layout\n8,8,8,row\n", "line 2: layout is 'row'"),
        ("m,n,k,epilogue\n8,9,8,gated\n", "line 2: N is 9; a gated epilogue needs"),
        ("op,m,n\ngemm,8,8\n", "line 2: op is 'gemm'"),
        ("m,n,k\n8,8,2147483647\n", f"line 2: K is 2147483647; it must be from 1 to {MAX_SIZE}"),
        ("m,n,k\n1000000,1000000,8\n", "1862 GiB of operands, which no GPU holds"),
        ("m,n,k\n8,8," + "9" * 200_000, "line 2: field larger"),
        ("gemm_bf16_nt_8x8x8\ngemm_bf16_nt_8x\ngemm_bf16_nt_8x8x9\n", "line 2: 'gemm_bf16_nt_8x'"),
        ("B,L,m,n,k\n2,2,8,8,8\n2,3,8,8,8\n", "line 3: 'B' is '2' and 'L' is '3', but both mean"),
        ("B,m,n,k\n2,8,8,8\n8x8,8,8,8\n", "line 3: batch is '8x8'"),
        ("B,m,n,k,b\n", "line 1: two columns are called 'b'"),
        ("m,n,k,data_type\n8,8,8,int8\n", "line 2: dtype is 'int8'"),
        ("M (x1000),n,k\n8,8,8\n", "line 1: 'M (x1000)' has a scale"),
        ("op,rows,n\nsoftmax,8,\n", "line 2: N is empty"),
        ("m,n,k\n# k,n,m\n8,16,32\n", "line 2: this comment names other columns"),
        ("m,n,k,x\n8,8,8,a\n8,8,8,b,2\n", "line 3: it has 5 cells"),
        ("gemm_bf16_nt_8x8x8\n16,8,8", "line 2: '16,8,8' is not a problem's name, as line 1 is"),
        ("m,n,k\n8,8,8\ngemm_bf16_nt_8x8x8\n", "line 1: 'm,n,k' is not a problem's name"),
        ("gemm_bf16_nt_8x8x8\ngemm_bf16_nt_8x8x" + "0" * 182 + "16384\n", "line 2: 'gemm_bf16"),
        ("gemm_fp64_nt_8x8x8\n", "line 1: 'gemm_fp64_nt' is no variant: the dtypes are bf16, fp16"),
        ("gemm_bf16_nt_8x8x8 1.5\n", "line 1: the count is '1.5'"),
        ("m,n,k,calls\n8,8,8,-2\n", "line 2: calls is -2"),
        ("", "holds no shapes"),
        ("m,n,k\n", "holds no shapes"),
        ("m,n,k\n8,8,8\n".encode("utf-16"), "UTF-8"),
    ],
    ids=lambda x: repr(x)[:30],
)
def test_a_bad_file_gets_its_line_and_cause(read, text, message):
    with pytest.raises(ValueError, match="shapes") as error:
        read(text)
    assert message in str(error.value)


RECORD = "gemm_bf16_nt_8x8x8\n"
ODD_FILES = {
    "almost a name": (lambda: "gemm_a" + "_1x1" * 250_000 + "!", "field larger"),
    "digits after a name": (lambda: "gemm_a_1x" + "1" * 80_000 + "!", "holds no shapes"),
    "a long line in a record": (lambda: RECORD + "gemm_" + "nt_1" * 10**6 + "\n", "not a problem"),
    "a huge size in a record": (lambda: f"{RECORD}{RECORD[:-1]}{'9' * 9000}\n", "not a problem"),
    "a huge size": (lambda: "m,n,k\n8,8," + "9" * 9000, "must be a whole number"),
    "a huge word": (lambda: "m,n,k,dtype\n8,8,8," + "x" * 9000, "it takes bf16"),
    "commas": (lambda: "," * 10**6, "the limit is 16384"),
    "blank lines": (lambda: "\n" * 2**22, "the limit of 3000000 lines"),
    "prose": (lambda: "".join(f"line {i}!\n" for i in range(10**5)), "holds no shape;"),
    "headers": (lambda: "m,n,k\nk,n,m\n" * 10**5, "holds no shape;"),
    "comments": (lambda: RECORD + "".join(f"#{i}\n" for i in range(10**5)), "holds no shape;"),
}


@pytest.mark.parametrize("kind", ODD_FILES)
def test_an_odd_file_gets_a_short_error(read, kind):
    text, message = ODD_FILES[kind]
    with pytest.raises(ValueError, match=message) as error:
        read(text())
    assert len(str(error.value)) < 200


def test_a_long_trace_of_few_shapes_reads(read):
    rows = (f"{i},{1 + i % 3},8,8\n" for i in range(200_000))
    assert [x.m for x in read("call,m,n,k\n" + "".join(rows))] == [1, 2, 3]


def test_a_record_loses_its_repeats_and_its_empty_calls(read):
    lines = [*RECORDED, "", "gemm_bf16_nt_0x64x64", "# mine", *RECORDED[::-1]]
    assert read("".join(f"{x}\r\n" for x in lines)) == RECORDED


@pytest.mark.parametrize(
    "text",
    [
        "{0} 3\n{1} 7\n{0}\t1\n{0} 3\n{0}\n",
        "m,n,k,calls\n16,4096,14336,3\n512,32000,768,7\n16,4096,14336,3\n16,4096,14336,1\n",
        "Count;layer;m;n;k\n3,0;q;16;4096;14336\n7;head;512;32000;768\n3,0;o;16;4096;14336\n"
        "1;o;16;4096;14336\n14;Total;;;\n",
    ],
)
def test_the_calls_of_a_problem_add_up(read, text):
    read(text.format(*TWO))
    is_record = text.startswith("{0}")
    assert shapes.read_workload("shapes", str) == (dict.fromkeys(TWO, 7), True, 0, is_record)


def test_the_other_columns_add_to_a_form_or_are_named(read, said):
    header = "m,n,k,batch,form,grouped,gather,fp8\n"
    (found,) = read(f"{header}64,512,512,8,w4_int4,true\n")
    assert str(found) == "w4_int4_grouped_bf16_nt_64x512x512_l8" and not said
    (found,) = read(f"{header}64,512,512,1,w4_int4,false,true,rows\n")
    assert str(found) == "w4_int4_bf16_nt_64x512x512"
    assert said == [
        f"shapes, line 2: ignored the column {x!r}, as the form is w4_int4"
        for x in ("gather", "fp8")
    ]


def test_a_file_with_no_counts_says_so_whatever_it_repeats(read):
    for text in (f"{TWO[0]}\n" * 3, "m,n,k,count\n16,4096,14336,many\n"):
        read(text)
        assert shapes.read_workload("shapes", str) == ({TWO[0]: 1}, False, 0, "," not in text)


def test_a_count_that_is_missing_or_0_gets_a_remark(read, said):
    assert read(f"{TWO[0]} 5\nelapsed_ms 20\n{TWO[1]}\n{RECORD[:-1]} 0\n") == TWO
    assert said == [
        f"shapes: no calls are given for {TWO[1]}, so each counts once",
        "shapes: ignored gemm_bf16_nt_8x8x8, with 0 calls",
    ]


def test_a_records_torn_last_line_gets_a_remark(read, said):
    assert read(f"{TWO[0]}\n{str(TWO[1])[:20]}") == TWO[:1]
    assert read(f"{TWO[0]}\n{TWO[1]}") == TWO
    torn = "shapes, line 2: it has no line ending, so it may be cut short"
    assert said == [f"{torn}; left out", f"{torn}; read as {TWO[1]}"]


def test_a_file_past_the_limit_is_refused_unread():
    with pytest.raises(ValueError, match="over the limit of 16 MiB"):
        shapes.read_shapes("/dev/zero")


def test_a_csv_stops_at_its_limit_of_distinct_shapes(read, monkeypatch):
    monkeypatch.setattr(sheet, "MAX_ROWS", 2)
    with pytest.raises(ValueError, match="line 4: the limit is 2 distinct shapes"):
        read("1,8,8\n2,8,8\n1,8,8\n3,8,8\n")


@pytest.mark.parametrize(
    ("recorded", "timed"),
    [
        ("rows_softmax_fp16_odd_8x64_r2_w2_s0", "rows_softmax_fp16_aligned_8x64_r2_w2_s0"),
        ("rows_softmax_fp16_general_8x64_r2_w4_s0", "rows_softmax_bf16_general_8x64_r4_w4_s0"),
        ("rows_rmsnorm_fp16_general_8x64_r6_w6_s0", "rows_rmsnorm_fp16_general_8x64_r4_w4_s0"),
    ],
)
def test_a_recorded_row_problem_has_a_nearest_that_can_be_timed(recorded, timed):
    assert str(shapes.nearest_timed(RowProblem.parse(recorded))) == timed


@settings(max_examples=150)
@given(st.lists(st.sampled_from([*'mnk,;\t "\n.-e08\0', "m,n,k\n", "8,8,8\n", str(TWO[0])])))
@pytest.mark.filterwarnings("ignore:.*(cut short|ignored)")
def test_any_text_gives_shapes_or_a_message(tmp_path_factory, pieces):
    path = tmp_path_factory.getbasetemp() / "any"
    path.write_text("".join(pieces))
    try:
        assert all(min(x[:3]) > 0 for x in shapes.read_shapes(path))
    except ValueError as error:
        assert str(error).startswith(str(path))


def test_reading_shapes_needs_no_torch():
    code = "import sys, quack_aot.workloads.shapes; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
