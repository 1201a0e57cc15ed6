"""`bench`: our times beside cuBLAS's."""

import csv
import os
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..core.errors import QuackError
from ..core.problem import GemmProblem
from ..core.workloads import benchmark_suite
from . import options

if TYPE_CHECKING:
    from ..harness.bench import Conditions, Result

COLUMNS = "regime gpu m n k batch dtype layout config right cublas_us our_us best_config best_us"


def flag(name: str, text: str) -> typer.models.OptionInfo:
    return typer.Option(name, help=text)


def bench(
    m: options.M = None,
    n: options.N = None,
    k: options.K = None,
    batch: options.Batch = 1,
    layout: options.LayoutOption = options.Layout["nt"],
    dtype: options.Dtype = options.Dtype["bf16"],
    suite: Annotated[
        str, typer.Option(help="Without a shape: all, host, or regimes such as decode,deep.")
    ] = "all",
    between: Annotated[
        bool, flag("--between", "Run a small PyTorch kernel after each call.")
    ] = False,
    contended: Annotated[
        bool, flag("--contended", "Let another stream hold 1/4 of the SMs.")
    ] = False,
    dynamic: Annotated[bool, flag("--dynamic", "Use the dynamic scheduler.")] = False,
    regret: Annotated[bool, flag("--regret", "Also find the fastest baked kernel.")] = False,
    output: Annotated[Path | None, typer.Option("--csv", help="Also write the rows here.")] = None,
) -> None:
    """Check and time one shape, or a suite, beside cuBLAS."""
    if m or n or k:
        shapes = [("shape", GemmProblem.dense(*options.sizes(m, n, k), batch, layout=layout.value))]
    else:
        shapes = suite_shapes(suite)
    options.require_gpu("bench")
    from ..harness.bench import Conditions

    if shapes:
        shapes = [(regime, x._replace(dtype=dtype.value)) for regime, x in shapes]
        run_suite(shapes, Conditions(between, contended, dynamic, regret), output)
    if not (m or n or k) and {"all", "host"} & set(suite.split(",")):
        print_host_times()


def suite_shapes(suite: str) -> list[tuple[str, GemmProblem]]:
    shapes, wanted = benchmark_suite(), suite.split(",")
    known = ["all", *dict(shapes), "host"]
    if unknown := [name for name in wanted if name not in known]:
        raise ValueError(f"--suite names {unknown[0]!r}; it takes {', '.join(known)}")
    return [(regime, x) for regime, x in shapes if regime in wanted or "all" in wanted]


def run_suite(
    shapes: Sequence[tuple[str, GemmProblem]], conditions: "Conditions", output: Path | None = None
) -> None:
    import torch

    from ..harness.bench import bench

    gpu = torch.cuda.get_device_name()
    print(f"{gpu}, torch {torch.__version__}. A ratio is cuBLAS's time over ours.\n")
    print(f"{'':7}{'problem':<40}{'check':<6}{'cuBLAS us':>10}{'our us':>10}{'ratio':>7}  config")
    results = []
    # A row is written as it comes, so a run that is stopped keeps what it measured.
    with Path(output or os.devnull).open("w", buffering=1, newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(COLUMNS.split())
        for regime, problem in shapes:
            x = bench(problem, conditions)
            results.append((regime, x))
            times = f"{x.cublas_us:10.1f}{x.our_us:10.1f}{x.speedup:7.2f}"
            check = "exact" if x.right else "WRONG"
            print(f"{regime:<7}{problem!s:<40}{check:<6}{times}  {x.config}", flush=True)
            values = [f"{v:.2f}" if isinstance(v, float) else v for v in x[1:]]
            writer.writerow([regime, gpu, *x.problem[:6], *values])
    if len(results) > len(dict(results)):
        print_summary(results)
    if wrong := [str(x.problem) for _, x in results if not x.right]:
        raise QuackError(f"wrong results on {', '.join(wrong)}")


def print_summary(results: Sequence[tuple[str, "Result"]]) -> None:
    print(f"\n{'':7}{'shapes':>7}{'wrong':>7}{'geomean':>9}{'worst':>7}{'best':>7}")
    for regime in (*dict(results), "all"):
        own = [x for name, x in results if regime in (name, "all")]
        ratios, wrong = [x.speedup for x in own], sum(not x.right for x in own)
        spread = f"{statistics.geometric_mean(ratios):9.3f}{min(ratios):7.2f}{max(ratios):7.2f}"
        regrets = [max(0, x.our_us / x.best_us - 1) for x in own if x.best_us]
        regret = f"  mean regret {statistics.mean(regrets):.1%}" if regrets else ""
        print(f"{regime:<7}{len(own):7}{wrong:7}{spread}{regret}")


def print_host_times() -> None:
    from ..harness import host

    ours, theirs = host.repeated_call_us()
    print(f"\nrepeated call: {ours:.1f} us; torch.mm {theirs:.1f} us; ratio {theirs / ours:.2f}")
    print(f"call with a new M: {host.new_shape_us():.0f} us")
    print(f"import to first result: {host.first_result_s():.3f} s")
