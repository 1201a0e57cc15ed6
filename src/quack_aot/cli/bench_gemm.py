"""The part of `bench` for GEMMs."""

import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..core.problem import GemmProblem
from .bench_report import Report

if TYPE_CHECKING:
    from ..harness.bench import Conditions, Result

COLUMNS = (
    "regime gpu m n k batch dtype layout epilogue config right cublas_us our_us "
    "best_config best_us compiled_us compiled_first_s store grouped gather fp8"
)


def run_gemms(
    shapes: Sequence[tuple[str, GemmProblem]], conditions: "Conditions", report: Report
) -> None:
    from ..harness.bench import bench

    print(f"{report.title}. A ratio is cuBLAS's time over ours.\n")
    if any(x.form != "gemm" for _, x in shapes):
        print("In its place, groups have torch._grouped_mm, and FP8 _scaled_mm by rows.\n")
    width = max(44, *(len(str(x)) + 1 for _, x in shapes))
    titles = f"{'check':<6}{'cuBLAS us':>10}{'our us':>10}{'ratio':>7}"
    print(f"{'':14}{'problem':<{width}}{titles}  config")
    results = []
    for regime, problem, x in report.measure(shapes, lambda x: bench(x, conditions)):
        results.append((regime, x))
        times = f"{x.cublas_us:10.1f}{x.our_us:10.1f}{x.speedup:7.2f}"
        check = "exact" if x.right else "WRONG"
        print(f"{regime:<14}{problem!s:<{width}}{check:<6}{times}  {x.config}", flush=True)
        if x.compiled_us:
            first = f"first result in {x.compiled_first_s:.1f} s"
            print(f"{'':14}torch.compile: {x.compiled_us:.1f} us; {first}")
        store = "plain" if problem.plain_store else "general"
        cells = regime, report.gpu, *problem[:6], problem.epilogue, *x[1:], store
        rival = "eager PyTorch" if problem.epilogue or problem.form != "gemm" else "cuBLAS"
        report.add(problem, COLUMNS, (*cells, *problem.form_options.values()), {rival: x.cublas_us})
    if len(results) > len(dict(results)):
        print_summary(results)


def print_summary(results: Sequence[tuple[str, "Result"]]) -> None:
    print(f"\n{'':14}{'shapes':>7}{'wrong':>7}{'geomean':>9}{'worst':>7}{'best':>7}")
    for regime in (*dict(results), "all"):
        own = [x for name, x in results if regime in (name, "all")]
        ratios, wrong = [x.speedup for x in own], sum(not x.right for x in own)
        spread = f"{statistics.geometric_mean(ratios):9.3f}{min(ratios):7.2f}{max(ratios):7.2f}"
        regrets = [max(0, x.our_us / x.best_us - 1) for x in own if x.best_us]
        regret = f"  mean regret {statistics.mean(regrets):.1%}" if regrets else ""
        print(f"{regime:<14}{len(own):7}{wrong:7}{spread}{regret}")
