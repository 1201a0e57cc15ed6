"""`bench`: our times beside cuBLAS's, or PyTorch's."""

from pathlib import Path
from typing import Annotated

import typer

from ..bench.conditions import Conditions
from ..bench.models.workloads import WORKLOADS, workloads_in
from ..bench.plots import check_plot
from ..bench.suites import Shapes, file_workload, of_op, suite_shapes, with_regimes
from ..core.problem import GemmProblem
from ..core.rows import RowProblem
from ..workloads.shapes import check_problem, is_plain_gemm
from ..workloads.workload import Workload
from . import options
from .bench_models import check_packages, print_models
from .bench_steps import run_steps

SUITE_HELP = (
    "Without a shape: all (the plain GEMMs and host; the default), regimes such as decode,deep, "
    "or swiglu, swiglu-decode, grouped, grouped-weights, fp8, fp8-large, fp8-blocks, fp8-fast, "
    "fp8-lines, host, rows, rows-backward, rows-few, cliffs, linear-loss, quantize, 4bit, "
    "experts, experts-decode. Whole models: train, infer, "
    f"or any of {', '.join(WORKLOADS)}."
)


def flag(name: str, text: str) -> typer.models.OptionInfo:
    return typer.Option(name, help=text)


def bench(
    m: options.M = None,
    n: options.N = None,
    k: options.K = None,
    batch: options.Batch = 1,
    layout: options.LayoutOption = None,
    dtype: Annotated[options.Dtype | None, typer.Option(help="Default: bf16.")] = None,
    epilogue: options.EpilogueOption = None,
    grouped: options.Grouped = False,
    gather: options.Gather = False,
    fp8: options.Fp8Option = None,
    op: Annotated[
        options.RowKind | None, typer.Option(help="An op on M rows of N, or only it of many.")
    ] = None,
    suite: Annotated[str | None, typer.Option(help=SUITE_HELP)] = None,
    file: Annotated[Path | None, flag("--shapes", "A record, or a CSV of M, N and K.")] = None,
    every: Annotated[
        int, typer.Option(min=1, metavar="N", help="Take only every N-th shape, from the first.")
    ] = 1,
    between: Annotated[
        bool, flag("--between", "Run a small PyTorch kernel after each call.")
    ] = False,
    contended: Annotated[
        bool, flag("--contended", "Let another stream hold 1/4 of the SMs.")
    ] = False,
    dynamic: Annotated[bool, flag("--dynamic", "Use the dynamic scheduler.")] = False,
    regret: Annotated[bool, flag("--regret", "Also find the fastest baked kernel.")] = False,
    invariant: Annotated[bool, flag("--invariant", "Run inside batch_invariant().")] = False,
    compiled: Annotated[bool, flag("--compile", "Also time torch.compile; it is slow.")] = False,
    cublaslt: Annotated[
        bool, flag("--cublaslt", "Also time the best of cuBLASLt's candidates, on plain GEMMs.")
    ] = False,
    sustained: Annotated[bool, flag("--sustained", "Take turns of 300 ms, or 400 calls.")] = False,
    csv: Annotated[Path | None, flag("--csv", "Also write the rows here.")] = None,
    json: Annotated[Path | None, flag("--json", "Also write shapes' rows as JSON.")] = None,
    plot: Annotated[Path | None, flag("--plot", "Draw them, as .svg, .png or .pdf.")] = None,
) -> None:
    """Check and time one shape, a file of them or a suite, beside cuBLAS or PyTorch."""
    conditions = Conditions(
        between=between,
        contended=contended,
        dynamic_scheduler=dynamic,
        regret=regret,
        invariant=invariant,
        compiled=compiled,
        sustained=sustained,
        cublaslt=cublaslt,
    )
    kind, suites = dtype.value if dtype else "bf16", []
    shapes: Shapes
    workload = None
    if (grouped or gather or fp8) and (file or op or not (m or n or k)):
        raise ValueError("--grouped, --gather and --fp8 describe the GEMM of --M, --N and --K")
    if file:
        if m or n or k or batch > 1 or layout or dtype or epilogue or suite:
            raise ValueError("--shapes takes its sizes, types and layouts from the file alone")
        workload = file_workload(file, options.say)
        shapes = with_regimes(workload.calls)
    elif suite and (m or n or k):
        raise ValueError("--suite has its own shapes: give it, or --M, --N and --K")
    elif op and (m or n or k):
        if not (m and n) or k or layout or epilogue or batch > 1:
            raise ValueError("the shape of an --op is just --M and --N")
        shapes = [("shape", check_problem(RowProblem.plain(op.value, m, n, kind)))]
    elif m or n or k:
        order = options.layout_for(layout, epilogue)
        problem = GemmProblem.dense(*options.sizes(m, n, k), batch, kind, order)
        problem = problem._replace(epilogue=epilogue and epilogue.value)
        shapes = [("shape", check_problem(problem.formed(grouped, gather, fp8 and fp8.value)))]
    elif batch > 1 or layout or epilogue:
        raise ValueError("--batch, --layout and --epilogue describe the GEMM of --M, --N and --K")
    else:
        suite = "rows,rows-backward,rows-few" if op and suite in (None, "all") else suite
        shapes = suite_shapes(suites := (suite or "all").split(","), kind)
    if op:
        shapes = of_op(shapes, op.value, str(file or f"--suite {suite}"))
    shapes = shapes[::every]
    if cublaslt and not any(is_plain_gemm(x) for _, x in shapes):
        raise ValueError("--cublaslt times plain GEMMs, and none is among these shapes")
    if (json or plot) and not shapes:
        raise ValueError(f"--json and --plot hold the times of shapes; --suite {suite} has none")
    if between or contended or dynamic or regret or invariant or sustained:
        only_gemms(shapes)
    check_files(file, csv, json, plot)
    check_packages(workloads := workloads_in(suites))
    options.require_gpu("bench")
    if csv and shapes and workloads:
        print(f"{csv} gets the shapes' rows. For the models', run those alone.")
    if shapes:
        run_shapes(shapes, conditions, workload, csv=csv, json=json, plot=plot)
    run_steps(suites, compiled)
    if workloads:
        print_models(workloads, compiled, None if shapes else csv)


def only_gemms(shapes: Shapes) -> None:
    rows, limit = [isinstance(x, RowProblem) for _, x in shapes], "the ops on rows take only"
    if rows and all(rows):
        raise ValueError(f"of the conditions, {limit} --compile")
    if any(rows):
        print(f"The conditions hold for the GEMMs; {limit} --compile.")


def check_files(
    source: Path | None, csv: Path | None, json: Path | None, plot: Path | None
) -> None:
    outputs = [x for x in (csv, json, plot) if x]
    paths = [x.resolve() for x in (*outputs, source) if x]
    if twice := [x for x in paths if paths.count(x) > 1]:
        raise ValueError(f"{twice[0]} is named twice; each output needs a file of its own")
    if plot:
        check_plot(plot)
    for path in outputs:
        options.check_writable(path)


def run_shapes(
    shapes: Shapes,
    conditions: Conditions | None = None,
    workload: Workload | None = None,
    **files: Path | None,
) -> None:
    from ..bench import gemm_bench, row_bench
    from ..bench.report import Report, ReportFiles
    from .bench_gemm import print_gemms
    from .bench_rows import print_rows
    from .bench_workload import print_gain

    conditions = conditions or Conditions()
    gemms = [(name, x) for name, x in shapes if isinstance(x, GemmProblem)]
    rows = [(name, x) for name, x in shapes if isinstance(x, RowProblem)]
    columns = f"{gemm_bench.COLUMNS * bool(gemms)} {row_bench.COLUMNS * bool(rows)}"
    columns += f" {gemm_bench.LT_COLUMNS}" * conditions.cublaslt
    calls = workload.calls if workload and workload.is_counted else {}
    with Report(ReportFiles(**files), columns, conditions._asdict(), calls) as report:
        if gemms:
            print_gemms(gemms, conditions, report)
        if rows:
            print(end="\n" if gemms else "")
            print_rows(rows, conditions.compiled, report)
        if workload and calls and report.rows:
            print_gain(workload.renamed(str), report.rows)
