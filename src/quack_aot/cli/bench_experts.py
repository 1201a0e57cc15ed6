"""What `bench` prints for the layer of experts. Importing this loads torch."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..bench.experts_bench import (
    EVEN,
    SKEWED,
    DecodingBench,
    ExpertsResult,
    bench_training,
    decoding_sides,
    mxfp4_sides,
)
from ..core.errors import QuackError
from ..testing.timer import release_memory
from ..workloads.experts import ExpertsShape
from ..workloads.suites import experts_decode_suite, experts_suite, mxfp4_experts_suite
from .options import column_width, say

SHAPE = "tokens x hidden x width"
Runs = Mapping[str, Callable[[], ExpertsResult]]


def print_training() -> None:
    runs = {
        f"{shape}, {name}": functools.partial(bench_training, shape, skew)
        for shape in experts_suite()
        for name, skew in (("even", EVEN), (f"largest {SKEWED}x", SKEWED))
    }
    print_table("experts, forward and backward, sustained", "TFLOP/s", ".0f", runs)


def print_decoding() -> None:
    title = "experts in decoding. TB/s count the distinct chosen experts' weights"
    print_table(title, "TB/s", ".2f", decoding_runs(decoding_sides, experts_decode_suite()))
    title = "gpt-oss-20b's experts in MXFP4, beside our own kernels on their values"
    print_table(title, "TB/s", ".2f", decoding_runs(mxfp4_sides, mxfp4_experts_suite()), "bf16's")


def decoding_runs(make_sides: Callable[..., Any], shapes: Sequence[ExpertsShape]) -> Runs:
    bench = DecodingBench(make_sides)
    return {str(x): functools.partial(bench, x) for x in shapes}


def print_table(title: str, unit: str, form: str, runs: Runs, rival: str = "PyTorch's") -> None:
    """A shape that is wrong, or that the GPU cannot hold, fails after the others have run."""
    margin, faults = column_width((SHAPE, *runs)), []
    titles = "".join(f"{x:>13}" for x in ("our us", f"our {unit}", rival, "ratio"))
    say(f"\n{title}\n{SHAPE:<{margin}}check{titles}")
    for name, run in runs.items():
        try:
            x = run()
        except torch.OutOfMemoryError:
            say(f"{name:<{margin}}does not fit the GPU's free memory")
            faults.append(f"could not run {name}")
        else:
            rates = "".join(f"{rate:13{form}}" for rate in x.rates())
            check, ratio = "right" if x.right else "WRONG", x.rival_us / x.our_us
            say(f"{name:<{margin}}{check}{x.our_us:13.1f}{rates}{ratio:13.2f}")
            faults += [] if x.right else [f"wrong results on {name}"]
        release_memory()
    if faults:
        raise QuackError("; ".join(faults))
