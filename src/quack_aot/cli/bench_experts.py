"""What `bench` prints for the layer of experts. Importing this loads torch."""

import functools
from collections.abc import Callable, Mapping

import torch

from ..bench.experts_bench import EVEN, SKEWED, ExpertsResult, bench_decoding, bench_training
from ..core.errors import QuackError
from ..testing.timer import release_memory
from ..workloads.suites import experts_decode_suite, experts_suite
from .options import column_width, say

SHAPE = "tokens x hidden x width"


def print_training() -> None:
    runs = {
        f"{shape}, {name}": functools.partial(bench_training, shape, skew)
        for shape in experts_suite()
        for name, skew in (("even", EVEN), (f"largest {SKEWED}x", SKEWED))
    }
    print_table("experts, forward and backward, sustained", "TFLOP/s", ".0f", runs)


def print_decoding() -> None:
    runs = {str(x): functools.partial(bench_decoding, x) for x in experts_decode_suite()}
    title = "experts in decoding. TB/s count the distinct chosen experts' weights"
    print_table(title, "TB/s", ".2f", runs)


def print_table(
    title: str, unit: str, form: str, runs: Mapping[str, Callable[[], ExpertsResult]]
) -> None:
    """A shape that is wrong, or that the GPU cannot hold, fails after the others have run."""
    margin, faults = column_width((SHAPE, *runs)), []
    titles = "".join(f"{x:>13}" for x in ("our us", f"our {unit}", "PyTorch's", "ratio"))
    say(f"\n{title}\n{SHAPE:<{margin}}check{titles}")
    for name, run in runs.items():
        try:
            x = run()
        except torch.OutOfMemoryError:
            say(f"{name:<{margin}}does not fit the GPU's free memory")
            faults.append(f"could not run {name}")
        else:
            rates = "".join(f"{rate:13{form}}" for rate in x.rates())
            check, ratio = "right" if x.right else "WRONG", x.pytorch_us / x.our_us
            say(f"{name:<{margin}}{check}{x.our_us:13.1f}{rates}{ratio:13.2f}")
            faults += [] if x.right else [f"wrong results on {name}"]
        release_memory()
    if faults:
        raise QuackError("; ".join(faults))
