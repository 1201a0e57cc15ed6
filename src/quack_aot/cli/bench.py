"""`bench`: our times beside cuBLAS's, or PyTorch's."""

import importlib.util
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..core.errors import QuackError
from ..core.problem import GemmProblem
from ..core.rows import RowProblem
from ..core.workloads import benchmark_suite, fused_suite, row_suite
from . import options
from .bench_rows import print_linear_loss, run_row_suite

if TYPE_CHECKING:
    from ..harness.bench import Conditions, Result

COLUMNS = (
    "regime gpu m n k batch dtype layout epilogue config right cublas_us our_us "
    "best_config best_us compiled_us compiled_first_s"
)
OTHER_SUITES = ("host", "train", "infer", "linear-loss")
SUITE_HELP = (
    "Without a shape: all (the plain GEMMs and host), regimes such as decode,deep, "
    "or swiglu, swiglu-decode, host, train, infer, rows, rows-backward, rows-few, linear-loss."
)


def flag(name: str, text: str) -> typer.models.OptionInfo:
    return typer.Option(name, help=text)


def bench(
    m: options.M = None,
    n: options.N = None,
    k: options.K = None,
    batch: options.Batch = 1,
    layout: options.LayoutOption = None,
    dtype: options.Dtype = options.Dtype["bf16"],
    epilogue: options.EpilogueOption = None,
    op: Annotated[
        options.RowKind | None, typer.Option(help="An op on M rows of N, or only it of a suite.")
    ] = None,
    suite: Annotated[str, typer.Option(help=SUITE_HELP)] = "all",
    between: Annotated[
        bool, flag("--between", "Run a small PyTorch kernel after each call.")
    ] = False,
    contended: Annotated[
        bool, flag("--contended", "Let another stream hold 1/4 of the SMs.")
    ] = False,
    dynamic: Annotated[bool, flag("--dynamic", "Use the dynamic scheduler.")] = False,
    regret: Annotated[bool, flag("--regret", "Also find the fastest baked kernel.")] = False,
    invariant: Annotated[bool, flag("--invariant", "Run inside batch_invariant().")] = False,
    compiled: Annotated[bool, flag("--compile", "Also time torch.compile's max-autotune.")] = False,
    sustained: Annotated[bool, flag("--sustained", "Take turns of 300 ms, or 400 calls.")] = False,
    output: Annotated[Path | None, typer.Option("--csv", help="Also write the rows here.")] = None,
) -> None:
    """Check and time one shape, or a suite, beside cuBLAS or PyTorch."""
    conditions = between, contended, dynamic, regret, invariant, compiled, sustained
    shapes, row_shapes = [], []
    if op and (m or n or k):
        if not (m and n) or k or layout or epilogue or batch > 1:
            raise ValueError("the shape of an --op is just --M and --N")
        row_shapes, suite = [("shape", RowProblem.plain(op.value, m, n, dtype.value))], ""
    elif m or n or k:
        order = options.layout_for(layout, epilogue)
        problem = GemmProblem.dense(*options.sizes(m, n, k), batch, layout=order)
        shapes, suite = [("shape", problem._replace(epilogue=epilogue and epilogue.value))], ""
    else:
        suite = "rows,rows-backward,rows-few" if op and suite == "all" else suite
        shapes = suite_shapes(suite)
        row_shapes = [
            (regime, RowProblem.plain(x.group.kind, x.rows, x.n, dtype.value))
            for regime, x in row_suite()
            if regime in suite.split(",") and (op is None or x.group.kind == op.value)
        ]
    if op and not row_shapes:
        raise ValueError(f"--suite {suite} has no {op.value}")
    if row_shapes and (between or contended or dynamic or regret or invariant or sustained):
        raise ValueError("of the conditions, the ops on rows take only --compile")
    if output and shapes and row_shapes:
        raise ValueError("--csv takes GEMMs or ops on rows, not both: their columns differ")
    options.require_gpu("bench")
    from ..harness.bench import Conditions

    if shapes:
        shapes = [(regime, x._replace(dtype=dtype.value)) for regime, x in shapes]
        run_suite(shapes, Conditions(*conditions), output)
    if row_shapes:
        run_row_suite(row_shapes, compiled, output)
    if "linear-loss" in suite.split(","):
        print_linear_loss(compiled)
    if {"all", "host"} & set(suite.split(",")):
        print_host_times(compiled)
    if steps := [x for x in ("train", "infer") if x in suite.split(",")]:
        print_model_steps(steps, compiled)


def suite_shapes(suite: str) -> list[tuple[str, GemmProblem]]:
    shapes, wanted = benchmark_suite() + fused_suite(), suite.split(",")
    known = ["all", *dict(shapes), *dict(row_suite()), *OTHER_SUITES]
    if unknown := [name for name in wanted if name not in known]:
        raise ValueError(f"--suite names {unknown[0]!r}; it takes {', '.join(known)}")
    return [
        (name, x) for name, x in shapes if name in wanted or ("all" in wanted and not x.epilogue)
    ]


def run_suite(
    shapes: Sequence[tuple[str, GemmProblem]], conditions: "Conditions", output: Path | None = None
) -> None:
    import torch

    from ..harness.bench import bench

    gpu = torch.cuda.get_device_name()
    print(f"{gpu}, torch {torch.__version__}. A ratio is cuBLAS's time over ours.\n")
    print(f"{'':14}{'problem':<44}{'check':<6}{'cuBLAS us':>10}{'our us':>10}{'ratio':>7}  config")
    results = []
    with options.csv_rows(output, COLUMNS) as write:
        for regime, problem in shapes:
            x = bench(problem, conditions)
            results.append((regime, x))
            times = f"{x.cublas_us:10.1f}{x.our_us:10.1f}{x.speedup:7.2f}"
            check = "exact" if x.right else "WRONG"
            print(f"{regime:<14}{problem!s:<44}{check:<6}{times}  {x.config}", flush=True)
            if x.compiled_us:
                first = f"first result in {x.compiled_first_s:.1f} s"
                print(f"{'':14}torch.compile: {x.compiled_us:.1f} us; {first}")
            write([regime, gpu, *x.problem[:6], problem.epilogue, *x[1:]])
    if len(results) > len(dict(results)):
        print_summary(results)
    if wrong := [str(x.problem) for _, x in results if not x.right]:
        raise QuackError(f"wrong results on {', '.join(wrong)}")


def print_summary(results: Sequence[tuple[str, "Result"]]) -> None:
    print(f"\n{'':14}{'shapes':>7}{'wrong':>7}{'geomean':>9}{'worst':>7}{'best':>7}")
    for regime in (*dict(results), "all"):
        own = [x for name, x in results if regime in (name, "all")]
        ratios, wrong = [x.speedup for x in own], sum(not x.right for x in own)
        spread = f"{statistics.geometric_mean(ratios):9.3f}{min(ratios):7.2f}{max(ratios):7.2f}"
        regrets = [max(0, x.our_us / x.best_us - 1) for x in own if x.best_us]
        regret = f"  mean regret {statistics.mean(regrets):.1%}" if regrets else ""
        print(f"{regime:<14}{len(own):7}{wrong:7}{spread}{regret}")


def print_host_times(compiled: bool) -> None:
    from ..harness import host

    ours, theirs = host.repeated_call_us()
    print(f"\nrepeated call: {ours:.1f} us; torch.mm {theirs:.1f} us; ratio {theirs / ours:.2f}")
    for shape, bias in (((256, 256), False), ((4, 64, 256), False), ((4, 64, 256), True)):
        ours, theirs, *more = host.linear_us(shape, bias, compiled and len(shape) == 2)
        times = f"{ours:.1f} us; F.linear {theirs:.1f} us; ratio {theirs / ours:.2f}"
        rival = "; torch.compile {:.1f} us, first result in {:.1f} s".format(*more) if more else ""
        print(f"linear_func on {shape}{' with a bias' if bias else ''}: {times}{rival}")
    print(f"call with a new M: {host.new_shape_us(1):.0f} us")
    print(f"call with a new M that shares no choice: {host.new_shape_us(8):.0f} us")
    print(f"import to first result: {host.first_result_s():.3f} s")


def print_model_steps(steps: Sequence[str], compiled: bool) -> None:
    if not importlib.util.find_spec("transformers"):
        raise QuackError(f"--suite {steps[0]} needs transformers: pip install transformers")
    from ..harness import model

    llama = model.llama()
    runs = [("training step", model.training_step, 4)] if "train" in steps else []
    runs += [("decode step", model.decode_step, x) for x in (1, 16) if "infer" in steps]  # type: ignore[misc]
    for title, run, batch in runs:
        sides = run(llama, batch, compiled=compiled)
        print(
            f"\n{title}, batch {batch}\n{'':10}{'ms':>9}{'ratio':>7}{'peak MiB':>10}  first result"
        )
        for name, x in sides.items():
            ratio, peak = sides[model.UNPATCHED].step_ms / x.step_ms, x.peak_bytes / 2**20
            print(f"{name:<10}{x.step_ms:9.3f}{ratio:7.3f}{peak:10.1f}  {x.first_result_s:.2f} s")
        if wrong := [name for name, x in sides.items() if not x.right]:
            raise QuackError(f"the {wrong[0]} model's {title} differs from the unpatched one's")
