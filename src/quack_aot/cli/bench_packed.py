"""What `bench` prints for layers on 4-bit weights. Importing this loads torch."""

import functools
from collections.abc import Callable, Mapping

from ..bench import packed_bench
from ..core.errors import QuackError
from ..testing.timer import release_memory
from .bench_experts import SHAPE
from .options import column_width, say

TITLES = "our us", "bf16 us", "ratio", "our TB/s", "our TFLOP/s"


def print_four_bits() -> None:
    linear = {
        " x ".join(map(str, x)): functools.partial(packed_bench.bench_linear, *x)
        for x in packed_bench.LINEAR_SHAPES
    }
    print_table("linear_func on int4, in groups of 128", "M x N x K", linear)
    experts = {
        str(x): functools.partial(packed_bench.bench_experts, x)
        for x in packed_bench.EXPERTS_SHAPES
    }
    print_table("experts_func on MXFP4, forward", SHAPE, experts)


def print_table(
    title: str, shape: str, runs: Mapping[str, Callable[[], packed_bench.PackedResult]]
) -> None:
    margin, titles = column_width((shape, *runs)), "".join(f"{x:>13}" for x in TITLES)
    say(f"\n{title}, beside ours on bf16. TB/s count the weights\n{shape:<{margin}}check{titles}")
    for name, run in runs.items():
        x = run()
        rates = (y / x.our_us / 1e6 for y in (x.read_bytes, x.flops))
        cells = "".join(f"{y:13.2f}" for y in (x.our_us, x.bf16_us, x.bf16_us / x.our_us, *rates))
        say(f"{name:<{margin}}{'right' if x.right else 'WRONG'}{cells}")
        if not x.right:
            raise QuackError(f"wrong results on {name}")
        release_memory()
