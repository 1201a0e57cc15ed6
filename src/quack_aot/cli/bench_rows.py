"""The part of `bench` for the ops on rows."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..core.errors import QuackError
from ..core.rows import RowProblem
from .options import csv_rows

if TYPE_CHECKING:
    from ..harness.row_bench import RowResult

COLUMNS = "regime gpu op rows n dtype config right bytes our_us eager_us compiled_us copy_tbps"


def run_row_suite(
    shapes: Sequence[tuple[str, RowProblem]], compiled: bool, output: Path | None
) -> None:
    import torch

    from ..harness.row_bench import bench_rows

    gpu = torch.cuda.get_device_name()
    print(f"{gpu}, torch {torch.__version__}. TB/s count what the op must read and write, once.\n")
    titles = "".join(f"{x:>9}" for x in ("our us", "eager", "compiled", "our TB/s", "copy"))
    print(f"{'':24}{'shape':<15}{'check':<6}{titles}  config")
    results: dict[tuple[str, str], list[RowResult]] = {}
    wrong = []
    with csv_rows(output, COLUMNS) as write:
        for regime, problem in shapes:
            x, (rows, n, (kind, dtype, _)) = bench_rows(problem, compiled), problem[:3]
            results.setdefault((regime, kind), []).append(x)
            wrong += [] if x.right else [str(problem)]
            times = "".join(f"{y:9.1f}" if y else f"{'-':>9}" for y in x[3:6])
            check, speeds = "right" if x.right else "WRONG", f"{x.tbps:9.2f}{x.copy_tbps:9.2f}"
            shape = f"{rows} x {n}"
            print(f"{kind:<24}{shape:<15}{check:<6}{times}{speeds}  {x.config}", flush=True)
            write([regime, gpu, kind, rows, n, dtype, *x])
    if len(shapes) > 1:
        print_summary(results)
    if wrong:
        raise QuackError(f"wrong results on {', '.join(wrong)}")


def print_summary(results: dict[tuple[str, str], list["RowResult"]]) -> None:
    print(f"\n{'':39}{'mean TB/s':>10}{'worst':>7}  geomean of their time over ours")
    for (regime, kind), own in results.items():
        speeds = [x.tbps for x in own]
        ratios = {
            "eager": [x.eager_us / x.our_us for x in own],
            "compiled": [x.compiled_us / x.our_us for x in own if x.compiled_us],
        }
        rivals = ", ".join(
            f"{k} {statistics.geometric_mean(x):.2f}" for k, x in ratios.items() if x
        )
        print(f"{regime:<15}{kind:<24}{statistics.mean(speeds):10.2f}{min(speeds):7.2f}  {rivals}")


def print_linear_loss(compiled: bool) -> None:
    from ..harness.row_bench import LOSS_SIZES, bench_linear_loss

    sides = bench_linear_loss(compiled, LOSS_SIZES)
    title = "linear cross-entropy, forward and backward: {} tokens, hidden {}, vocabulary {}"
    print(f"\n{title.format(*LOSS_SIZES)}\n{'':10}{'ms':>9}{'ratio':>7}{'peak MiB':>10}")
    for name, x in sides.items():
        ratio = sides["eager"].step_ms / x.step_ms
        print(f"{name:<10}{x.step_ms:9.2f}{ratio:7.3f}{x.peak_bytes / 2**20:10.0f}")
    if wrong := [name for name, x in sides.items() if not x.right]:
        raise QuackError(f"linear cross-entropy differs between eager PyTorch and {wrong[0]}")
