"""`scripts/sanitize.py`: its verdicts under a mock sanitizer, and its cases on the emulator."""

import ctypes
import importlib.metadata
import itertools
import json
import os
import runpy
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import typer
from sanitizer import canary, races, worker
from sanitizer.cases import Check, checks_of
from sanitizer.families import families
from sanitizer.jobs import TOOLS, ToolRun, ToolRunner
from sanitizer.verdict import judge
from support import fake_driver, interpreted, mock_sanitizer, packs
from typer.testing import CliRunner

from quack_aot.core.archs import STAND_INS
from quack_aot.core.epilogues import EPILOGUES
from quack_aot.core.problem import parse_kernel_name
from quack_aot.core.rows import KINDS, RowVariant
from quack_aot.core.untuned import UNTUNED_FAMILIES
from quack_aot.packs.pack import Pack, shipped_packs
from quack_aot.testing import gemm_case

pytestmark = packs.on_hopper
GEMMS = ["cooperative", "pingpong", "split", "gemv", "fused", "grouped", "gather", "fp8", "w4"]
FAMILIES = [*GEMMS, *UNTUNED_FAMILIES, "rows", "rows-backward", "support"]
CLEAN = "========= COMPUTE-SANITIZER\n========= ERROR SUMMARY: 0 errors\n"


@pytest.fixture
def logs(tmp_path):
    return tmp_path / "100% logs"


@pytest.fixture
def sanitize(monkeypatch, logs):
    app = typer.Typer()
    app.command()(runpy.run_path(str(Path(__file__).parents[2] / "scripts/sanitize.py"))["main"])
    mock = shlex.join([sys.executable, mock_sanitizer.__file__])

    def sanitize(line, trouble=""):
        monkeypatch.setenv("MOCK_SANITIZER", trouble)
        arguments = ["--sanitizer", mock, "--logs", str(logs), *line.split()]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        return result.exit_code, [" ".join(x.split()) for x in result.output.splitlines()]

    return sanitize


def test_a_clean_run_has_each_tool_on_each_family(sanitize, logs, monkeypatch):
    monkeypatch.setenv("QUACK_AOT_STAND_IN", "sm_80")
    status, lines = sanitize("")
    assert status == 0
    stand_ins = {"warpcp": "sm_80", "warp": "sm_120f"}
    stand_ins = {k: x for k, x in stand_ins.items() if f"{x}-on-90" in shipped_packs()}
    for tool, family in itertools.product(TOOLS, ["canary", *FAMILIES, *stand_ins]):
        (row,) = (x for x in lines if x.startswith(f"{tool} {family} "))
        assert row.endswith(" caught" if family == "canary" else " 0 ok")
        call = json.loads((logs / f"{tool}-{family}.json").read_text())
        first_path = Path(call["env"]["PYTHONPATH"].split(os.pathsep)[0])
        assert first_path.joinpath(*call["module"].split(".")).with_suffix(".py").exists()
        assert call["options"]["--kernel-name"] == "kns=quack_aot_"
        assert call["env"]["QUACK_AOT_STAND_IN"] == stand_ins.get(family, "")
        assert ("PYTORCH_NO_CUDA_MEMORY_CACHING" in call["env"]) == (tool == "memcheck")


def test_reports_are_counted_by_kind(sanitize):
    status, lines = sanitize("--family gemv", "errors")
    first, *others = sorted(families(packs.shipped())["gemv"])
    count = 1 + len(others)
    assert status == 1
    assert f"memcheck gemv {count}/{count} {count}/{count + 1} {2 * count} FAILED" in lines
    for kind in (
        "Invalid __global__ write of size 16 bytes",
        "Error: Race reported between Write access and Read",
        "Barrier error detected. Invalid arguments",
    ):
        assert f"{2 * count} x {kind}, in {first} and {len(others)} more" in lines


SASS = """
        /*0060*/                   SYNCS.PHASECHK P0, [R3], RZ ;      /* 0x00000a00ff017b82 */
                                                                      /* 0x000e620000000800 */
        /*0070*/              @!P0 STS.64 [R3+0x10], R4 ;
        /*0080*/                   BAR.SYNC 0x0 ;
        /*0090*/                   LDS R2, [R3+0x10] ;
"""


@pytest.mark.parametrize("works", [True, False])
def test_each_race_is_printed_and_saved(sanitize, logs, tmp_path, monkeypatch, works):
    script = f'test -f "$2" && echo "{SASS}"' if works else "echo no nvdisasm >&2; exit 1"
    (tmp_path / "cuobjdump").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "cuobjdump").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    status, lines = sanitize("--tool racecheck --family gemv", "errors")
    told = [
        "Error: Race reported",
        "Write +0x70 @!P0 STS.64 [R3+0x10], R4",
        "after +0x60 SYNCS.PHASECHK P0, [R3], RZ; before +0x80 BAR.SYNC 0x0",
        "and Read +0x90 LDS R2, [R3+0x10] [512 hazards]",
        "after +0x80 BAR.SYNC 0x0",
    ]
    if not works:
        told = [
            "no instructions: no nvdisasm",
            told[0],
            "Write +0x70",
            "and Read +0x90 [512 hazards]",
        ]
    kernels = sorted(families(packs.shipped())["gemv"])
    saved = [x.strip() for x in (logs / "races.txt").read_text().splitlines()]
    assert saved == [y for x in kernels for y in (f"{x}, of gemv", *told)]
    assert status == 1 and "\n".join(saved) in "\n".join(lines)
    assert len(list(logs.glob("*.sass"))) == len(kernels) * works


@pytest.mark.parametrize(
    "family, write, passes",
    [("fp8", "LDGSTS.E", True), ("fp8", "STS.64", False), ("gemv", "LDGSTS.E", False)],
)
def test_only_races_on_fp8s_scales_are_taken_as_false(
    sanitize, tmp_path, monkeypatch, family, write, passes
):
    (tmp_path / "cuobjdump").write_text(f'#!/bin/sh\necho "{SASS.replace("STS.64", write)}"\n')
    (tmp_path / "cuobjdump").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    status, lines = sanitize(f"--tool racecheck --family {family}", "errors")
    assert (status == 0) is passes is any("of the false kind" in x for x in lines)


def test_the_summary_of_races_loses_no_access():
    log = """\
Warning: Race reported between Read access at {0}+0x10 in a.py:3
    and Write access at {0}+0x30 in a.py:9 [4 hazards]
Warning: Race reported between Read access at 0x20 in {0}
    and Write access at 0x30 in {0} [1 hazard]
Error: Race reported between Write access at {0}+0x30
    and Read access at {0}+0x10 [2 hazards]
    and Read access at {0}+0x50 [8 hazards]
Potential invalid __shared__ write of size 8 bytes
    at {0}+0x30
    by thread (0,0,0) in block (1,0,0)
    Address 0x1000400 is located in a block that might not have entered yet
    Device Frame: {0}+0x40
RACECHECK SUMMARY: 4 hazards displayed (2 errors, 2 warnings)"""
    log = "".join(f"========= {x}\n" for x in log.format("quack_aot_k_0").splitlines())
    code = {0x10: "LDS R1", 0x20: "@P0 LDS R2", 0x30: "STS R3", 0x50: "LDS.64 R4"}
    assert list(races.summary(races.races_in(log), code)) == [
        "Error: Race reported",
        "  Write +0x30 STS R3",
        "  and Read +0x10 LDS R1 [2 hazards]",
        "  and Read +0x50 LDS.64 R4 [8 hazards]",
        "Potential invalid __shared__ write of size 8 bytes; "
        "the address is located in a block that might not have entered yet",
        "  Access +0x30 STS R3",
        "Warning: Race reported",
        "  Read +0x10 LDS R1; also +0x20",
        "  and Write +0x30 STS R3 [5 hazards]",
    ]


@pytest.mark.parametrize(
    ("trouble", "said"),
    [
        ("blind", "racecheck missed a planted error"),
        ("blind", "0 unproven"),
        ("cannot patch", "racecheck missed a planted error"),
        ("refuses", "Device not supported"),
        ("renamed", "of its kernels finished no case"),
        ("cut short", "printed no summary"),
        ("miscounts", "the summary counts 1 errors"),
        ("wrong", "wrong on "),
        ("crashes", "status 1: RuntimeError: CUDA error: an illegal instruction"),
        ("hangs", "it ran out of time"),
    ],
)
def test_a_run_with_no_report_is_not_yet_a_pass(sanitize, trouble, said):
    limit = " --timeout 1" * (trouble == "hangs")
    status, lines = sanitize(f"--tool racecheck --family gemv{limit}", trouble)
    assert status == 1 and any(said in x for x in lines)
    assert not any(x.endswith(" ok") for x in lines)


@pytest.mark.parametrize("line", ["--tool none", "--family none", "--sanitizer none"])
def test_a_mistake_runs_nothing(sanitize, logs, line):
    status, lines = sanitize(line)
    assert status == 2 and "none" in " ".join(lines) and not logs.exists()


def test_the_chosen_kernels_have_every_trait():
    found = families(packs.shipped())
    assert sorted(found) == sorted(FAMILIES)
    assert max(map(len, found.values())) <= 2 * len(EPILOGUES) + 2
    parsed = {x: list(map(parse_kernel_name, found[x])) for x in GEMMS}
    for family in GEMMS[:3]:
        assert {x.swap_ab for _, x in parsed[family]} == {False, True}
        assert {x.cluster_m * x.cluster_n > 1 for _, x in parsed[family]} == {False, True}
    assert {x.cluster_m * x.cluster_n for _, x in parsed["split"]} == {1, 2, 4, 8}
    assert {x.epilogue for x, _ in parsed["fused"]} == set(packs.DENSE_EPILOGUES)
    assert {x.varlen for x, _ in parsed["grouped"]} == {"m", "k"}
    rows = found["rows"] + found["rows-backward"]
    assert {RowVariant.split(x)[0].kind for x in rows} == set(KINDS)
    labels = [x.label for x in checks_of(packs.shipped(), found["grouped"]) if x.required]
    assert sum("gathered" in x for x in labels) >= len(found["grouped"])


def work(kernels, capsys, budget_s=0.0):
    worker.run(kernels, budget_s)
    return judge(ToolRun("memcheck", "any", packs.ARCH, kernels), CLEAN, capsys.readouterr().out, 0)


@pytest.mark.parametrize("family", [*FAMILIES, "warp", "warpcp"])
def test_the_required_cases_launch_every_kernel(family, pretended, driver, monkeypatch, capsys):
    pack = packs.shipped()
    for arch in (
        x for x in STAND_INS if family not in FAMILIES and family in STAND_INS[x].families
    ):
        if arch not in shipped_packs():
            pytest.skip(f"needs the pack of {arch}")
        pack = Pack(shipped_packs()[arch])
        driver.know(pack.kernels.values())
        monkeypatch.setenv("QUACK_AOT_STAND_IN", arch.removesuffix("-on-90"))
    interpreted.let_cases_write(monkeypatch)
    kernels = families(pack)[family]
    verdict = work(kernels, capsys)
    assert verdict.faults == [] and verdict.kernels == len(kernels)


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_the_worker_reads_its_command_line(pretended, monkeypatch, capsys, logs):
    job, alarms = ToolRun("memcheck", "gemv", packs.ARCH, families(packs.shipped())["gemv"]), []
    command = ToolRunner([], logs, budget_s=0, timeout_s=7).command(job, 1)
    monkeypatch.setattr(sys, "argv", command[command.index("-m") + 1 :])
    monkeypatch.setattr(signal, "setitimer", lambda _, seconds: alarms.append(seconds))
    runpy.run_module(sys.argv[0], run_name="__main__")
    monkeypatch.undo()
    assert judge(job, CLEAN, capsys.readouterr().out, 0).passed and alarms == [7]


def test_a_wrong_result_fails_its_job(pretended, monkeypatch, capsys):
    monkeypatch.setattr(gemm_case, "function_for", lambda _: lambda **_: ())
    assert work(families(packs.shipped())["gemv"], capsys).faults[0].startswith("wrong on gemm_")


@pytest.mark.parametrize(
    ("works", "budget_s", "ran"),
    [([1] * 9, 0, 2), ([1] * 9, 5, 5), ([1] * 9, 99, 9), ([1, 1, 2, 50], 9, 3)],
)
def test_the_budget_cuts_only_optional_cases(pretended, monkeypatch, capsys, works, budget_s, ran):
    done = []
    checks = [Check("", x, lambda x=x: done.append(x), i < 2) for i, x in enumerate(works)]
    monkeypatch.setattr(worker, "checks_of", lambda *_: checks)
    monkeypatch.setattr(worker, "time", SimpleNamespace(monotonic=lambda: sum(done)))
    assert work([], capsys, budget_s).cases == f"{ran}/{len(works)}"


def test_each_canary_is_launched_with_its_error(pretended, driver, monkeypatch):
    def load(result, image, *options):
        if ctypes.string_at(image) != canary.PTX.encode():
            return real(result, image, *options)
        driver._handles[1] = canary.KERNEL
        return fake_driver.write(result, "P", 1)

    real, driver.on_launch = driver.cuLibraryLoadData, driver.launches.append
    monkeypatch.setattr(driver, "cuLibraryLoadData", load)
    for tool in ("memcheck", "racecheck", "synccheck"):
        canary.provoke(tool)
    memory, race, sync = driver.launches
    assert (memory.kernel.name, memory.params["units"]) == ("clear", 2)
    assert (race.params["callers"], sync.params["callers"]) == (canary.NAMED, canary.NAMED + 1)


def test_the_canary_assembles(tmp_path):
    pytest.importorskip("nvidia.cuda_nvcc")
    package = importlib.metadata.distribution("nvidia-cuda-nvcc-cu12")
    (tmp_path / "x.ptx").write_text(canary.PTX)
    ptxas = package.locate_file("nvidia/cuda_nvcc/bin/ptxas")
    subprocess.run([ptxas, "-arch", "sm_90", "x.ptx", "-o", "x.cubin"], check=True, cwd=tmp_path)
    assert canary.KERNEL.entry.encode() in (tmp_path / "x.cubin").read_bytes()
