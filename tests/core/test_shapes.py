import subprocess
import sys
from importlib import resources
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quack_aot import explain
from quack_aot.core import shapes, sheet
from quack_aot.core.problem import EPILOGUES, GemmProblem
from quack_aot.core.rows import RowProblem
from quack_aot.core.workloads import benchmark_suite, fused_suite
from quack_aot.ops.gemm_call import MAX_SIZE

TWO = [GemmProblem(16, 4096, 14336), GemmProblem(512, 32000, 768)]
RECORDED = [
    GemmProblem(16, 4096, 512),
    GemmProblem(7, 4096, 512, 3, "fp16", "tn", False),
    GemmProblem(64, 512, 128, epilogue="dgated", layout="nn", plain_store=False),
    RowProblem.general("rmsnorm", 8, 4096),
]


@pytest.fixture
def read(tmp_path):
    def read(text):
        path = tmp_path / "shapes"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return shapes.read_shapes(path)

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
        ("gemm_fp64_nt_8x8x8\n", "line 1: dtype is 'fp64'"),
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


def test_a_record_loses_its_repeats_and_its_empty_calls(read):
    lines = [*RECORDED, "", "gemm_bf16_nt_0x64x64", "# mine", *RECORDED[::-1]]
    assert read("".join(f"{x}\r\n" for x in lines)) == RECORDED


def test_a_records_torn_last_line_gets_a_warning(read):
    with pytest.warns(match="line 2: .* cut short; left out"):
        assert read(f"{TWO[0]}\n{str(TWO[1])[:20]}") == TWO[:1]
    with pytest.warns(match=f"line 2: .* cut short; read as {TWO[1]}"):
        assert read(f"{TWO[0]}\n{TWO[1]}") == TWO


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
@pytest.mark.filterwarnings("ignore:.*cut short")
def test_any_text_gives_shapes_or_a_message(tmp_path_factory, pieces):
    path = tmp_path_factory.getbasetemp() / "any"
    path.write_text("".join(pieces))
    try:
        assert all(min(x[:3]) > 0 for x in shapes.read_shapes(path))
    except ValueError as error:
        assert str(error).startswith(str(path))


def test_reading_shapes_needs_no_torch():
    code = "import sys, quack_aot.core.shapes; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
